//! The OpenAI-compatible proxy, which `docs/proxy.md` describes.

mod client;
mod exchange;
mod hand_off;
mod headers;
mod models;
mod settings;
mod upstream;
mod warming;

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use hyper::body::Incoming;
use hyper::{Method, Request};
use kvatlas_dispatcher::counters::{Counters, Page};
use kvatlas_dispatcher::registry::Registry;
use kvatlas_wire::Route;
use tower::retry::budget::TpsBudget;

use self::client::ClientRequest;
pub(crate) use self::settings::ProxySettings;
use self::warming::Warming;
use crate::body::{BodyBudget, MAX_JSON_BYTES};
use crate::error::{ApiError, Code};
use crate::http::Handler;
use crate::request::ParsedRequest;

/// A body is kept until its answer ends, for a retry.
const BODY_BUDGET_BYTES: usize = 1 << 30;
/// About how long a further attempt counts against the budget.
const RETRY_WINDOW_SECONDS: u32 = 50;
const RETRIES_PER_ANSWER: f32 = 0.2;

pub(crate) struct Proxy {
    settings: ProxySettings,
    registry: Arc<Registry>,
    bodies: BodyBudget,
    /// For all requests together, so that failures cannot multiply the load.
    retries: TpsBudget,
    warming: Warming,
    outcomes: Counters,
    faults: Counters,
    attempts: Counters,
}

impl Proxy {
    pub(crate) fn new(settings: ProxySettings, registry: Arc<Registry>, page: &mut Page) -> Self {
        let rate = settings.retry_budget.div_ceil(RETRY_WINDOW_SECONDS);
        let window = Duration::from_secs((settings.retry_budget / rate).into());
        Self {
            registry,
            bodies: BodyBudget::new(BODY_BUDGET_BYTES, 0),
            retries: TpsBudget::new(window, rate, RETRIES_PER_ANSWER),
            settings,
            warming: Warming::new(page),
            outcomes: Counters::register(page, "proxy_requests", "Requests that have ended", "outcome"),
            faults: Counters::register(page, "proxy_faults", "Attempts that failed", "fault"),
            attempts: Counters::register(page, "proxy_recoveries", "What was done about them", "action"),
        }
    }

    async fn dispatch(self: &Arc<Self>, request: Request<Incoming>) -> Result<Response, ApiError> {
        let (head, body) = request.into_parts();
        let method = &head.method;
        let path = head.uri.path();
        match (method, Route::find(|it| it == path)) {
            (&Method::POST, Some(route)) => {
                let body = Bytes::from_owner(self.bodies.read(Body::new(body), MAX_JSON_BYTES).await?);
                let mut parsed = ParsedRequest::read(body, Some(route), &self.registry)?;
                parsed.tokenize(route, &self.registry).await?;
                let headers = headers::for_worker(head.headers);
                exchange::answer(self.clone(), ClientRequest { route, headers, parsed }).await
            }
            (&Method::GET, None) if path == models::PATH => models::list(self, head.headers).await,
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
