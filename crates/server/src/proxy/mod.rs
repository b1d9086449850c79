//! The OpenAI-compatible proxy, which `docs/proxy.md` describes.

mod asked;
mod budget;
mod exchange;
mod headers;
mod leg;
mod models;
mod upstream;

use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use axum::response::{IntoResponse, Response};
use hyper::body::Incoming;
use hyper::{Method, Request};
use kvatlas_openai::Endpoint;

use self::asked::Asked;
use self::budget::RetryBudget;
use self::exchange::Exchange;
use crate::api::body::BodyBudget;
use crate::api::error::{ApiError, Code};
use crate::api::metrics::{Counters, Page};
use crate::http::Handler;
use crate::registry::Registry;
use crate::text::Text;

/// A body is kept until its answer ends, for a retry.
const BODY_BUDGET_BYTES: usize = 1 << 30;

/// How far the proxy goes when a worker fails.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resume {
    Off,
    /// Tries another worker while nothing has reached the client.
    Retry,
    /// Also continues a broken stream.
    Tokens,
}

impl FromStr for Resume {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        match name {
            "off" => Ok(Self::Off),
            "retry" => Ok(Self::Retry),
            "tokens" => Ok(Self::Tokens),
            _ => Err("it must be off, retry or tokens"),
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct ProxySettings {
    pub listen: std::net::SocketAddr,
    pub resume: Resume,
    pub max_attempts: usize,
    pub retry_budget: usize,
    pub answer_timeout: Duration,
    pub stall_timeout: Duration,
    pub drain_timeout: Duration,
}

pub(crate) struct Proxy {
    settings: ProxySettings,
    registry: Arc<Registry>,
    text: Arc<Text>,
    bodies: BodyBudget,
    retries: RetryBudget,
    outcomes: Counters,
    faults: Counters,
    attempts: Counters,
}

impl Proxy {
    pub(crate) fn new(
        settings: ProxySettings,
        registry: Arc<Registry>,
        text: Arc<Text>,
        page: &mut Page,
    ) -> Self {
        Self {
            settings,
            registry,
            text,
            bodies: BodyBudget::new(BODY_BUDGET_BYTES),
            retries: RetryBudget::new(settings.retry_budget),
            outcomes: Counters::register(page, "proxy_requests", "Requests that have ended", "outcome"),
            faults: Counters::register(page, "proxy_faults", "Attempts that failed", "fault"),
            attempts: Counters::register(page, "proxy_recoveries", "What was done about them", "action"),
        }
    }

    async fn dispatch(self: &Arc<Self>, request: Request<Incoming>) -> Result<Response, ApiError> {
        let (method, path) = (request.method(), request.uri().path());
        let endpoint = [Endpoint::Chat, Endpoint::Completions].into_iter().find(|it| it.path() == path);
        match (method, endpoint) {
            (&Method::POST, Some(endpoint)) => {
                Exchange::new(self.clone(), Asked::read(self, endpoint, request).await?).answer().await
            }
            (&Method::GET, None) if path == models::PATH => {
                models::list(self, request.into_parts().0.headers).await
            }
            (_, None) if path != models::PATH => Err(Code::UnknownRoute.with(format!(
                "there is no route {path}; the proxy has /v1/chat/completions, /v1/completions and /v1/models"
            ))),
            _ => Err(Code::WrongMethod.with(format!("{path} does not take {method}"))),
        }
    }
}

impl Handler for Proxy {
    async fn answer(self: &Arc<Self>, request: Request<Incoming>) -> Response {
        self.dispatch(request).await.unwrap_or_else(|error| {
            self.outcomes.count(error.code.name());
            error.into_response()
        })
    }
}
