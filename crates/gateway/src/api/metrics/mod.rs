//! `GET /metrics`, and the API's own counts.

mod fleet;
mod queue;

use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use axum::http::{HeaderMap, header};
use axum::response::IntoResponse;
use kvatlas_dispatcher::counters::{Counters, Page};
use kvatlas_dispatcher::registry::Registry;
use prometheus_client::encoding::{prometheus_text, text};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};

use self::fleet::FleetMetrics;
use self::queue::QueueMetrics;
use super::Shared;
use crate::error::{ApiError, Code};

pub(super) struct Metrics {
    all: Page,
    score_seconds: Histogram,
    route_seconds: Histogram,
    prompt_tokens: Counter,
    cached_tokens: Counter,
    errors: Counters,
}

impl Metrics {
    pub(super) fn new(registry: Arc<Registry>, mut all: Page) -> Self {
        let [score_seconds, route_seconds] =
            [(); 2].map(|()| Histogram::new(exponential_buckets(4e-6, 4.0, 9)));
        let (prompt_tokens, cached_tokens) = (Counter::default(), Counter::default());
        all.register("score_seconds", "Time to parse, score and answer a prompt", score_seconds.clone());
        all.register("route_seconds", "Time to parse, route and answer a prompt", route_seconds.clone());
        all.register("score_prompt_tokens", "Tokens of the prompts scored", prompt_tokens.clone());
        all.register("score_cached_tokens", "Those that the best worker had cached", cached_tokens.clone());
        let errors = Counters::register(&mut all, "api_errors", "Requests refused", "code");
        all.register_collector(Box::new(QueueMetrics(registry.clone())));
        all.register_collector(Box::new(FleetMetrics(registry)));
        Self { all, score_seconds, route_seconds, prompt_tokens, cached_tokens, errors }
    }

    #[inline]
    pub(super) fn count_score(&self, took: Duration, prompt_tokens: usize, cached_tokens: usize) {
        self.score_seconds.observe(took.as_secs_f64());
        self.prompt_tokens.inc_by(prompt_tokens as u64);
        self.cached_tokens.inc_by(cached_tokens as u64);
    }

    #[inline]
    pub(super) fn count_route(&self, took: Duration) {
        self.route_seconds.observe(took.as_secs_f64());
    }

    pub(super) fn count_error(&self, code: Code) {
        self.errors.count(code.name());
    }
}

/// Metrics for Prometheus.
#[utoipa::path(get, path = "/metrics", responses((status = 200, description = "OpenMetrics if it is accepted, or else text"), ApiError))]
pub(super) async fn metrics(
    State(shared): State<Arc<Shared>>,
    headers: HeaderMap,
) -> Result<impl IntoResponse, ApiError> {
    let mut accepted = headers.get_all(header::ACCEPT).iter().filter_map(|kinds| kinds.to_str().ok());
    let is_open = accepted.any(|kinds| kinds.contains("application/openmetrics-text"));
    // A large fleet takes milliseconds, for which scoring should not wait.
    let encoded = tokio::task::spawn_blocking(move || {
        let mut page = String::new();
        let encode = if is_open { text::encode } else { prometheus_text::encode };
        encode(&mut page, &shared.metrics.all).map(|()| page).map_err(|error| Code::Internal.with(error))
    });
    let page = encoded.await.map_err(|error| Code::Internal.with(error))??;
    let open = "application/openmetrics-text; version=1.0.0; charset=utf-8";
    Ok(([(header::CONTENT_TYPE, if is_open { open } else { prometheus_text::CONTENT_TYPE })], page))
}
