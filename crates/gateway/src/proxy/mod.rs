//! The OpenAI-compatible proxy, which `docs/proxy.md` describes.

mod budget;
mod exchange;
mod headers;
mod incoming;
mod models;
mod sending;
mod settings;
mod upstream;
mod warming;

use std::sync::Arc;

use axum::response::{IntoResponse, Response};
use hyper::body::Incoming;
use hyper::{Method, Request};
use kvatlas_dispatcher::counters::{Counters, Page};
use kvatlas_dispatcher::registry::Registry;
use kvatlas_dispatcher::text::Text;
use kvatlas_openai::Operation;

use self::budget::RetryBudget;
use self::exchange::Exchange;
use self::incoming::ClientRequest;
pub use self::settings::{ProxySettings, Resume, WarmBy};
use self::warming::Warming;
use crate::body::BodyBudget;
use crate::error::{ApiError, Code};
use crate::http::Handler;

/// A body is kept until its answer ends, for a retry.
const BODY_BUDGET_BYTES: usize = 1 << 30;

pub(crate) struct Proxy {
    settings: ProxySettings,
    registry: Arc<Registry>,
    text: Arc<Text>,
    bodies: BodyBudget,
    retries: RetryBudget,
    warming: Warming,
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
            registry,
            text,
            bodies: BodyBudget::new(BODY_BUDGET_BYTES),
            retries: RetryBudget::new(settings.retry_budget),
            settings,
            warming: Warming::new(page),
            outcomes: Counters::register(page, "proxy_requests", "Requests that have ended", "outcome"),
            faults: Counters::register(page, "proxy_faults", "Attempts that failed", "fault"),
            attempts: Counters::register(page, "proxy_recoveries", "What was done about them", "action"),
        }
    }

    async fn dispatch(self: &Arc<Self>, request: Request<Incoming>) -> Result<Response, ApiError> {
        let (method, path) = (request.method(), request.uri().path());
        let operation = Operation::ALL.into_iter().find(|it| it.path() == path);
        match (method, operation) {
            (&Method::POST, Some(operation)) => {
                Exchange::new(self.clone(), ClientRequest::read(self, operation, request).await?)
                    .answer()
                    .await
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
