//! Where requests have failed, so that a gateway's retry goes elsewhere. A retry has its request's id.

use std::net::SocketAddr;

use hyper::HeaderMap;
use kvatlas_dispatcher::trace::{Parent, Span, TRACEPARENT};
use quick_cache::sync::Cache;

const MAX_REMEMBERED: usize = 4096;
const MAX_ID_BYTES: usize = 128;
const MAX_FAILURES: usize = 16;

pub(super) struct Retries(Cache<String, Attempts>);

/// The earlier attempts of one request.
#[derive(Clone, Default)]
pub(super) struct Attempts {
    request_id: String,
    pub(super) failed: Vec<SocketAddr>,
    first_span: Parent,
}

impl Default for Retries {
    fn default() -> Self {
        Self(Cache::new(MAX_REMEMBERED))
    }
}

impl Retries {
    /// Each failure stands for one retry, since clients may choose their ids.
    pub(super) fn take(&self, request_id: &str) -> Attempts {
        if request_id.is_empty() || request_id.len() > MAX_ID_BYTES {
            return Attempts::default();
        }
        let first = || Attempts { request_id: request_id.into(), ..Attempts::default() };
        self.0.remove(request_id).map_or_else(first, |(_, earlier)| earlier)
    }

    pub(super) fn note_failure(&self, mut attempts: Attempts, at: Option<SocketAddr>) {
        attempts.failed.extend(at);
        if !attempts.request_id.is_empty() && attempts.failed.len() <= MAX_FAILURES {
            self.0.insert(attempts.request_id.clone(), attempts);
        }
    }
}

impl Attempts {
    /// A retry stays in the trace that the first attempt began.
    pub(super) fn begin_span(&mut self, headers: &HeaderMap) -> Span {
        if self.first_span.is_on() && !headers.contains_key(TRACEPARENT) {
            return self.first_span.child("pick");
        }
        let span = Span::of_request(headers, || "pick".into());
        self.first_span = span.as_parent().clone();
        span
    }
}
