//! What is noted of each request when it ends. Nothing of its prompt or its answer is.

use std::sync::Arc;
use std::time::{Duration, Instant};

use hyper::Method;
use hyper::header::HeaderValue;
use hyper::http::request::Parts;
use kvatlas_dispatcher::Leg;
use kvatlas_dispatcher::trace::{Span, count, text};
use kvatlas_route::FlowKey;
use kvatlas_wire::Route;
use tracing::info;

use super::Proxy;
use crate::error::ApiError;
use crate::traffic::UnderWay;

/// The target of its lines, which are written at any log level.
pub const ACCESS_LOG: &str = "access";
const MAX_TEXT_CHARS: usize = 200;

pub(super) struct Entry {
    proxy: Arc<Proxy>,
    /// `None` for a request that the metrics leave out.
    pub(super) outcome: Option<&'static str>,
    pub(super) span: Span,
    /// `None` without `--access-log`.
    line: Option<Box<Line>>,
    _under_way: UnderWay,
}

struct Line {
    began: Instant,
    request_id: String,
    method: Method,
    path: String,
    flow: FlowKey,
    queued_since: Option<Instant>,
    /// `None` while it still waits.
    queued: Option<Duration>,
    status: Option<u16>,
    model: Option<String>,
    worker: Option<String>,
    prompt_tokens: Option<usize>,
    cached_tokens: Option<usize>,
    attempts: usize,
    first_byte: Option<Duration>,
}

impl Entry {
    pub(super) fn new(
        proxy: &Arc<Proxy>,
        request_id: &HeaderValue,
        Parts { method, uri, headers, .. }: &Parts,
    ) -> Self {
        let path = uri.path();
        let clip = |text: &str| -> String { text.chars().take(MAX_TEXT_CHARS).collect() };
        let line = proxy.settings.access_log.then(|| Line {
            began: Instant::now(),
            request_id: clip(&String::from_utf8_lossy(request_id.as_bytes())),
            method: method.clone(),
            path: clip(path),
            flow: FlowKey::default(),
            queued_since: None,
            queued: None,
            status: None,
            model: None,
            worker: None,
            prompt_tokens: None,
            cached_tokens: None,
            attempts: 0,
            first_byte: None,
        });
        // Any other path is a client's own text.
        let route = || Some(path).filter(|path| Route::at(path).is_some());
        let span =
            Span::of_request(headers, || route().map_or("request".into(), |it| format!("POST {it}").into()));
        span.record(|| {
            [
                text("http.request.method", clip(method.as_str())),
                route().and_then(|it| text("http.route", it)),
            ]
        });
        Self {
            proxy: proxy.clone(),
            outcome: Some("cancelled"),
            span,
            line: line.map(Box::new),
            _under_way: proxy.intake.traffic.begin(),
        }
    }

    pub(super) fn note_flow(&mut self, flow: &FlowKey) {
        self.line.iter_mut().for_each(|line| line.flow = flow.clone());
    }

    /// Call it with each decision of the queue.
    pub(super) fn note_waiting(&mut self, is_waiting: bool) {
        let Some(line) = &mut self.line else { return };
        match is_waiting {
            true => line.queued_since = line.queued_since.or(Some(Instant::now())),
            false => line.queued = line.queued_since.map(|since| since.elapsed()),
        }
    }

    pub(super) fn note_attempt(&mut self, leg: &Leg, prompt_tokens: usize) {
        let Some(line) = &mut self.line else { return };
        line.model = Some(leg.decision.stream.model().into());
        line.worker = Some(leg.worker().into());
        line.prompt_tokens = Some(prompt_tokens);
        line.cached_tokens = Some(leg.predicted_hit());
        line.attempts += 1;
    }

    /// The client is being given the head of its answer.
    pub(super) fn note_head(&mut self, status: u16) {
        self.span.record(|| [count("http.response.status_code", status)]);
        if let Some(line) = self.line.as_mut().filter(|it| it.status.is_none()) {
            line.status = Some(status);
            line.first_byte = Some(line.began.elapsed());
        }
    }

    pub(super) fn note_error(&mut self, error: &ApiError) {
        self.outcome = Some(error.code.name());
        self.note_head(error.code.status().as_u16());
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        if let Some(outcome) = self.outcome {
            self.proxy.outcomes.count(outcome);
            self.span.record(|| [text("kvatlas.outcome", outcome)]);
            if !matches!(outcome, "answered" | "refused" | "cancelled") {
                self.span.fail(outcome);
            }
        }
        let Some(line) = &self.line else { return };
        let millis = |time: Duration| time.as_millis() as u64;
        info!(
            target: ACCESS_LOG,
            request_id = line.request_id,
            tenant = Some(&*line.flow.tenant).filter(|it| !it.is_empty()),
            priority = Some(line.flow.priority).filter(|&it| it != 0),
            method = line.method.as_str(),
            path = line.path,
            status = line.status,
            outcome = self.outcome,
            model = line.model,
            worker = line.worker,
            attempts = line.attempts,
            prompt_tokens = line.prompt_tokens,
            cached_tokens = line.cached_tokens,
            queued_ms = line.queued.or(line.queued_since.map(|since| since.elapsed())).map(millis),
            first_byte_ms = line.first_byte.map(millis),
            total_ms = millis(line.began.elapsed()),
            "request"
        );
    }
}
