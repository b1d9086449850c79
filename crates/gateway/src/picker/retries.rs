//! Where requests have failed, so that a gateway's retry goes elsewhere. A retry has its request's id.

use std::net::SocketAddr;

use quick_cache::sync::Cache;

const MAX_REMEMBERED: usize = 4096;
const MAX_ID_BYTES: usize = 128;
const MAX_FAILURES: usize = 16;

pub(super) struct Retries(Cache<String, Vec<SocketAddr>>);

/// The earlier attempts of one request.
#[derive(Default)]
pub(super) struct Attempts {
    request_id: String,
    pub(super) failed: Vec<SocketAddr>,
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
        let (request_id, failed) =
            self.0.remove(request_id).unwrap_or_else(|| (request_id.into(), Vec::new()));
        Attempts { request_id, failed }
    }

    pub(super) fn note_failure(&self, Attempts { request_id, mut failed }: Attempts, at: Option<SocketAddr>) {
        failed.extend(at);
        if !request_id.is_empty() && failed.len() <= MAX_FAILURES {
            self.0.insert(request_id, failed);
        }
    }
}
