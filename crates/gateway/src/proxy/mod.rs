//! The proxy for the engines' inference routes, which `docs/proxy.md` describes.

mod access_log;
mod blame;
mod client;
mod delivery;
mod exchange;
mod hand_off;
mod headers;
mod http1;
mod keys;
mod models;
mod pool;
mod settings;
mod upstream;
mod warming;

use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use hyper::body::Incoming;
use hyper::header::{self, HeaderMap, HeaderValue};
use hyper::http::request::Parts;
use hyper::http::uri::PathAndQuery;
use hyper::{Method, Request, Version};
use kvatlas_dispatcher::counters::{Counters, Page};
use kvatlas_dispatcher::registry::Registry;
use kvatlas_route::FlowKey;
use kvatlas_wire::{Route, stored_response_in_path};
use tower::retry::budget::TpsBudget;

pub use self::access_log::ACCESS_LOG;
use self::access_log::Entry;
use self::client::ClientRequest;
use self::keys::Keys;
use self::pool::Pool;
pub(crate) use self::settings::ProxySettings;
use self::upstream::MODELS_PATH;
use self::warming::Warming;
use crate::body::{self, MAX_JSON_BYTES};
use crate::connection::Handler;
use crate::error::{ApiError, Code};
use crate::intake::{Head, Intake, KEY_HEADERS};
use crate::memory::{READ_BUFFER_BYTES, REQUEST_BYTES, Share};
use crate::traffic::HEALTH_PATHS;

/// About how long a further attempt counts against the budget.
const RETRY_WINDOW_SECONDS: u32 = 50;
const RETRIES_PER_ANSWER: f32 = 0.2;

pub(crate) struct Proxy {
    settings: ProxySettings,
    registry: Arc<Registry>,
    intake: Arc<Intake>,
    pub(crate) keys: Option<Arc<Keys>>,
    pool: Pool,
    /// For all requests together, so that failures cannot multiply the load.
    retries: TpsBudget,
    warming: Warming,
    outcomes: Counters,
    faults: Counters,
    attempts: Counters,
}

enum Admitted {
    /// By the proxy itself.
    Answered(Response),
    Forwarded(Arc<ClientRequest>, Share),
}

impl Proxy {
    pub(crate) fn new(settings: ProxySettings, intake: Arc<Intake>, page: &mut Page) -> anyhow::Result<Self> {
        let rate = settings.retry_budget.div_ceil(RETRY_WINDOW_SECONDS);
        let window = Duration::from_secs((settings.retry_budget / rate).into());
        Ok(Self {
            registry: intake.registry.clone(),
            keys: settings.proxy_keys.clone().map(Keys::load).transpose()?.map(Arc::new),
            pool: Pool::new(intake.registry.tls.clone()),
            intake,
            retries: TpsBudget::new(window, rate, RETRIES_PER_ANSWER),
            settings,
            warming: Warming::new(page),
            outcomes: Counters::register(page, "proxy_requests", "Requests that have ended", "outcome"),
            faults: Counters::register(page, "proxy_faults", "Attempts that failed", "fault"),
            attempts: Counters::register(page, "proxy_recoveries", "What was done about them", "action"),
        })
    }

    fn health(&self) -> Result<Response, ApiError> {
        if let Some(why) = self.registry.readiness.obstacle() {
            return Err(Code::WarmingUp.with(why));
        }
        let has_worker = self.registry.router.has_usable_url();
        has_worker
            .then(|| ().into_response())
            .ok_or_else(|| Code::NoHealthyWorker.with("no worker is healthy"))
    }

    /// With keys of its own, the proxy gives the workers the engines' key in place of the client's.
    fn authorize(&self, method: &Method, headers: &mut HeaderMap) -> Result<FlowKey, ApiError> {
        let Some(keys) = &self.keys else { return Ok(FlowKey::default()) };
        // A browser's preflight has no credentials.
        let flow = (method != Method::OPTIONS).then(|| keys.flow_of(headers)).transpose()?;
        KEY_HEADERS.iter().for_each(|&name| drop(headers.remove(name)));
        headers.extend(
            self.registry.engine_key.clone().filter(|_| flow.is_some()).map(|it| (header::AUTHORIZATION, it)),
        );
        Ok(flow.unwrap_or_default())
    }

    async fn admit(
        &self,
        Parts { method, uri, version, mut headers, .. }: Parts,
        body: Incoming,
        request_id: &HeaderValue,
        entry: &mut Entry,
    ) -> Result<Admitted, ApiError> {
        let mut flow = self.authorize(&method, &mut headers)?;
        self.intake.flows.apply(&mut flow, |name| Some(headers.get_all(name).iter().next_back()?.as_bytes()));
        entry.note_flow(&flow);
        let path = uri.path();
        let model_in_path =
            path.strip_prefix(MODELS_PATH).filter(|rest| rest.is_empty() || rest.starts_with('/'));
        if let Some(rest) = model_in_path.filter(|_| method == Method::GET) {
            return Box::pin(models::answer(self, &headers, rest)).await.map(Admitted::Answered);
        }
        let route = route_of(&method, path)?;
        // A preflight has shown no key, so it gets no memory for a body.
        let body = if method == Method::OPTIONS { Body::empty() } else { Body::new(body) };
        // A connection of HTTP/1 keeps the buffer in which it has read the body.
        let most = if version == Version::HTTP_2 { 0 } else { Self::READ_BUFFER_BYTES };
        let buffer = body.size_hint().upper().map_or(most, |length| length.min(most as u64) as usize);
        let memory = &self.intake.memory;
        let share = memory.take(REQUEST_BYTES + buffer).await?;
        let body = Bytes::from_owner(body::read(memory, body, MAX_JSON_BYTES).await?);
        let head = Head { route, path, headers: &headers, flow: &flow, span: entry.span.as_parent() };
        let mut parsed = self.intake.read(head, body).await?;
        if parsed.model.is_empty() && method != Method::OPTIONS && Route::at(path).is_some() {
            return Err(self.lack_of_model(parsed.unreadable));
        }
        self.intake.complete(&mut parsed, head).await?;
        // An engine would take the header in place of the id that the client gave in the body.
        if !parsed.members.has("request_id") {
            headers.entry(headers::REQUEST_ID).or_insert_with(|| request_id.clone());
        }
        let needs_key_check = self.keys.is_none() && !path.starts_with("/v1/") && method != Method::OPTIONS;
        let target = uri.into_parts().path_and_query.unwrap_or(PathAndQuery::from_static("/"));
        let request = ClientRequest { route, method, target, headers, needs_key_check, parsed };
        Ok(Admitted::Forwarded(request.into(), share))
    }

    fn lack_of_model(&self, unreadable: Option<String>) -> ApiError {
        match unreadable {
            Some(why) => Code::InvalidRequest.with(why),
            None if self.registry.fleet.models().is_empty() => {
                Code::NoHealthyWorker.with("no worker has told its model")
            }
            None => Code::InvalidRequest.with("`model` is missing, or is not a string"),
        }
    }
}

/// Only what is known to be an inference route is forwarded.
fn route_of(method: &Method, path: &str) -> Result<Route, ApiError> {
    let is_stored =
        || stored_response_in_path(path).is_some_and(|id| path.starts_with(&format!("/v1/responses/{id}")));
    let (route, takes) = match Route::at(path) {
        Some(route) => (route, Method::POST),
        None if is_stored() && path.matches('/').count() == 3 => (Route::Auxiliary, Method::GET),
        None if is_stored() && path.matches('/').count() == 4 => (Route::Auxiliary, Method::POST),
        None if path == MODELS_PATH || path == "/api/tags" => (Route::Auxiliary, Method::GET),
        None => {
            return Err(
                Code::UnknownRoute.with(format!("{path} is not one of the engines' inference routes"))
            );
        }
    };
    match *method {
        Method::OPTIONS => Ok(Route::Auxiliary),
        // SGLang takes it on its own routes.
        Method::PUT if Route::at(path).is_some() => Ok(route),
        _ if *method == takes => Ok(route),
        _ => Err(Code::WrongMethod.with(format!("{path} does not take {method}"))),
    }
}

impl Handler for Proxy {
    const READ_BUFFER_BYTES: usize = READ_BUFFER_BYTES;

    async fn answer(self: &Arc<Self>, request: Request<Incoming>) -> Response {
        let (mut head, body) = request.into_parts();
        let path = head.uri.path();
        if HEALTH_PATHS.contains(&path) {
            return self.health().into_response();
        }
        let shape = Route::at(path).unwrap_or_default();
        head.headers = headers::for_worker(head.headers, &self.intake);
        let request_id = headers::request_id(&head.headers);
        let mut entry = Entry::new(self, &request_id, &head);
        let answered = match self.admit(head, body, &request_id, &mut entry).await {
            Ok(Admitted::Forwarded(request, share)) => {
                let answered = exchange::answer(self.clone(), request, share, entry).await;
                // The body has been read, so no error needs to end the connection.
                Ok(answered.unwrap_or_else(|error| {
                    let mut response = error.into_response_for(shape);
                    response.extensions_mut().clear();
                    response
                }))
            }
            Ok(Admitted::Answered(response)) => {
                entry.outcome = None;
                entry.note_head(response.status().as_u16());
                Ok(response)
            }
            Err(error) => {
                entry.note_error(&error);
                Err(error)
            }
        };
        let mut response = answered.unwrap_or_else(|error| error.into_response_for(shape));
        response.headers_mut().insert(headers::REQUEST_ID, request_id);
        // A client that keeps its connection would otherwise come back here until the port closes.
        if self.registry.readiness.is_stopping() {
            response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
        }
        response
    }
}
