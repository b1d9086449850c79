//! `GET /metrics`. What concerns a stream is read from it at each scrape, so it ends with the stream.

use std::fmt::{self, Debug};
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::extract::State;
use axum::http::{HeaderMap, header};
use axum::response::IntoResponse;
use kvatlas_events::SkipReason;
use kvatlas_fleet::Report;
use kvatlas_route::{Health, Load};
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric, MetricEncoder, text};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};

use super::Shared;
use super::error::{ApiError, Code};
use crate::registry::Registry;
use crate::reuse::ReuseMetrics;
use crate::worker::Slot;

pub(crate) type Page = prometheus_client::registry::Registry;

/// Counters that one label tells apart.
pub(crate) struct Counters(&'static str, Family<[(&'static str, &'static str); 1], Counter>);

impl Counters {
    pub(crate) fn register(page: &mut Page, name: &str, help: &str, label: &'static str) -> Self {
        let family = Family::default();
        page.register(name, help, family.clone());
        Self(label, family)
    }

    pub(crate) fn count(&self, value: &'static str) {
        self.1.get_or_create(&[(self.0, value)]).inc();
    }
}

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
        all.register_collector(Box::new(ReuseMetrics(registry.clone())));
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
        text::encode(&mut page, &shared.metrics.all)
            .map(|()| if is_open { page } else { in_older_format(&page) })
    });
    let page = encoded
        .await
        .map_err(|error| Code::Internal.with(error))?
        .map_err(|error| Code::Internal.with(error))?;
    let kind =
        if is_open { "application/openmetrics-text; version=1.0.0" } else { "text/plain; version=0.0.4" };
    Ok(([(header::CONTENT_TYPE, format!("{kind}; charset=utf-8"))], page))
}

/// There a counter is described under the name of its samples.
fn in_older_format(page: &str) -> String {
    let (mut older, mut lines) = (String::with_capacity(page.len()), page.split_inclusive('\n').peekable());
    while let Some(line) = lines.next().filter(|&line| line != "# EOF\n") {
        let is_counter = |next: &&str| next.starts_with("# TYPE ") && next.ends_with(" counter\n");
        match line.strip_prefix("# HELP ").and_then(|rest| rest.split_once(' ')) {
            Some((name, help)) if lines.next_if(is_counter).is_some() => {
                older += &format!("# HELP {name}_total {help}# TYPE {name}_total counter\n");
            }
            _ => older += line,
        }
    }
    older
}

/// A value, and the label that sets it apart from the stream's others of that name.
type Sample = (Option<(&'static str, &'static str)>, u64);
type StreamMetric = (&'static str, &'static str, fn(&Report) -> Vec<Sample>);

fn only(value: u64) -> Vec<Sample> {
    vec![(None, value)]
}

const GAUGES: &[StreamMetric] = &[
    ("stream_state", "1 for the stream's state", |report| vec![(Some(("state", report.state.name())), 1)]),
    ("stream_caveat", "1 for each of the stream's caveats", |report| {
        report.caveats.iter().map(|caveat| (Some(("caveat", caveat.name())), 1)).collect()
    }),
    ("stream_blocks", "Blocks known", |report| {
        let kinds = [
            ("gpu", report.blocks),
            ("offloaded", report.offloaded_blocks),
            ("orphan", report.orphan_blocks),
        ];
        kinds.map(|(kind, blocks)| (Some(("kind", kind)), blocks as u64)).into()
    }),
];

const COUNTERS: &[StreamMetric] = &[
    ("stream_connections", "Handshakes with the engine", |report| only(report.counters.connections)),
    ("stream_batches", "Batches applied", |report| only(report.counters.batches)),
    ("stream_replayed_batches", "Those that came by replay", |report| only(report.counters.replayed_batches)),
    ("stream_duplicate_batches", "Batches that came again", |report| only(report.counters.duplicate_batches)),
    ("stream_unreadable_batches", "Batches not understood", |report| {
        only(report.counters.unreadable_batches)
    }),
    ("stream_skipped_events", "Events not understood", |report| {
        let counts =
            SkipReason::ALL.iter().zip(report.counters.skipped_events).filter(|&(_, count)| count > 0);
        counts.map(|(reason, count)| (Some(("reason", reason.name())), count)).collect()
    }),
    ("stream_gaps", "Losses that made the stream forget its blocks", |report| only(report.counters.gaps)),
    ("stream_restarts", "Restarts of the engine", |report| only(report.counters.restarts)),
    ("stream_stored_blocks", "Blocks announced", |report| only(report.counters.stored_blocks)),
    ("stream_removed_blocks", "Evictions announced", |report| only(report.counters.removed_blocks)),
    ("stream_hash_checks", "Blocks whose hash was to be checked", |Report { hashes, .. }| {
        let results = [
            ("verified", hashes.verified),
            ("mismatched", hashes.mismatched),
            ("unverifiable", hashes.unverifiable),
        ];
        results.map(|(result, blocks)| (Some(("result", result)), blocks)).into()
    }),
    ("stream_dropped_blocks", "Blocks that the engine holds and the index does not", |report| {
        let counters = &report.counters;
        let reasons = [
            ("unplaced", counters.unplaced_blocks),
            ("memory_limit", counters.shed_blocks),
            ("tier_expired", counters.expired_blocks),
        ];
        reasons.map(|(reason, blocks)| (Some(("reason", reason)), blocks)).into()
    }),
];

type TargetMetric = (&'static str, &'static str, fn(Health, Load) -> Sample);

const TARGET_GAUGES: &[TargetMetric] = &[
    ("stream_health", "1 for the worker's health", |health, _| (Some(("health", health.name())), 1)),
    ("stream_leases", "Requests under way, of this replica and its siblings", |_, load| {
        (None, load.leases.into())
    }),
    ("stream_other_requests", "Those that the engine reports besides", |_, load| {
        (None, load.other_requests.into())
    }),
    ("stream_queued_tokens", "An estimate of the prefill that is left", |_, load| (None, load.queued_tokens)),
];

#[derive(Debug)]
struct FleetMetrics(Arc<Registry>);

impl Collector for FleetMetrics {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let (workers, fleet) = (self.0.workers(), &self.0.fleet);
        let views: Vec<_> = workers.iter().map(|worker| worker.view()).collect();
        let (routed, recorded) = (self.0.router.totals(), self.0.recorder.as_ref().map(|it| it.tally()));
        let slots = || views.iter().flat_map(|view| &view.slots);
        for (name, help, value) in [
            ("workers", "Workers known", workers.len()),
            (
                "undiscovered_workers",
                "Workers whose HTTP routes did not tell what was asked",
                views.iter().filter(|view| view.discovery_error.is_some()).count(),
            ),
            (
                "streams_hashing_differently",
                "Streams that give equal blocks other hashes than a sibling",
                slots().filter_map(|(_, slot)| fleet.sibling_with_other_hashes(&slot.stream)).count(),
            ),
            ("leases", "Requests booked and not yet released", routed.leases as usize),
            ("shared_leases", "Those of the other replicas", routed.shared_leases as usize),
            ("siblings", "Other replicas that are heard through the store", routed.siblings as usize),
            ("tasks", "Connections, subscriptions and other work under way", self.0.tasks()),
            ("index_bytes", "Heap that all blocks take, at most", fleet.memory_bytes()),
            ("index_limit_bytes", "The memory limit", fleet.limits().memory_bytes),
        ] {
            ConstGauge::new(value as u64).encode(encoder.encode_descriptor(
                name,
                help,
                None,
                MetricType::Gauge,
            )?)?;
        }
        let help = "0 while something that the service relies on has a fault";
        let mut family = encoder.encode_descriptor("dependency_up", help, None, MetricType::Gauge)?;
        for (name, fault) in self.0.dependencies.all() {
            ConstGauge::new(u64::from(fault.is_none()))
                .encode(family.encode_family(&[("dependency", name)])?)?;
        }
        let hashing = *self.0.hashing.lock();
        for (name, help, value) in [
            ("cpu_hashed_blocks", "Blocks that verification hashed on the CPU", hashing.cpu_blocks),
            ("gpu_hashed_blocks", "Blocks that verification hashed on the GPU", hashing.gpu_blocks),
            ("gpu_errors", "Device errors, after which the CPU took over", hashing.device_errors),
            ("route_prompt_tokens", "Tokens of the prompts routed", routed.prompt_tokens),
            ("route_available_tokens", "Those that the best candidate had cached", routed.available_tokens),
            ("route_chosen_tokens", "Those that the chosen one had cached", routed.chosen_tokens),
            ("expired_leases", "Leases that nobody released", routed.expired_leases),
            ("record_losses", "Times that the capture lost records", recorded.map_or(0, |it| it.losses)),
        ] {
            ConstCounter::new(value).encode(encoder.encode_descriptor(
                name,
                help,
                None,
                MetricType::Counter,
            )?)?;
        }
        let reports: Vec<_> = slots().map(|(&number, slot)| (number, slot, slot.stream.report())).collect();
        for (kind, table) in [(MetricType::Gauge, GAUGES), (MetricType::Counter, COUNTERS)] {
            for (name, help, samples) in table {
                let mut family = encoder.encode_descriptor(name, help, None, kind)?;
                for (number, slot, report) in &reports {
                    let mut samples = samples(report).into_iter();
                    samples
                        .try_for_each(|sample| encode_sample(&mut family, kind, (*number, slot), sample))?;
                }
            }
        }
        let standing = |(&number, slot): (&u32, _)| Some((number, slot, self.standing(slot)?));
        let standings: Vec<_> = slots().filter_map(standing).collect();
        for (name, help, sample) in TARGET_GAUGES {
            let mut family = encoder.encode_descriptor(name, help, None, MetricType::Gauge)?;
            for &(number, slot, (health, load)) in &standings {
                encode_sample(&mut family, MetricType::Gauge, (number, slot), sample(health, load))?;
            }
        }
        Ok(())
    }
}

impl FleetMetrics {
    fn standing(&self, slot: &Slot) -> Option<(Health, Load)> {
        self.0.router.standing(&slot.stream, Instant::now())
    }
}

fn encode_sample(
    family: &mut MetricEncoder,
    kind: MetricType,
    (rank, Slot { stream, .. }): (u32, &Slot),
    (label, value): Sample,
) -> fmt::Result {
    let rank = rank.to_string();
    let mut labels = vec![("worker", stream.worker()), ("rank", &rank), ("model", stream.model())];
    labels.extend(label);
    let series = family.encode_family(&labels)?;
    match kind {
        MetricType::Gauge => ConstGauge::new(value).encode(series),
        _ => ConstCounter::new(value).encode(series),
    }
}
