//! The metrics of the workers. They are read at each scrape, so that they end with their stream.

use std::fmt;
use std::sync::Arc;
use std::time::Instant;

use kvatlas_dispatcher::registry::Registry;
use kvatlas_dispatcher::reuse::Reuse;
use kvatlas_dispatcher::worker::Slot;
use kvatlas_events::SkipReason;
use kvatlas_fleet::Report;
use kvatlas_route::{Health, Load, Standing};
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric, MetricEncoder};
use prometheus_client::metrics::MetricType::{self, Counter, Gauge};
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;
use strum::VariantArray;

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
            SkipReason::VARIANTS.iter().zip(report.counters.skipped_events).filter(|&(_, count)| count > 0);
        counts.map(|(reason, count)| (Some(("reason", reason.name())), count)).collect()
    }),
    ("stream_gaps", "Losses that made the stream forget its blocks", |report| only(report.counters.gaps)),
    ("stream_restarts", "Restarts of the engine", |report| only(report.counters.restarts)),
    ("stream_cache_resets", "Times that the engine emptied its cache", |report| {
        only(report.counters.cache_resets)
    }),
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
    ("stream_leases", "Requests under way, of this replica and the others", |_, load| {
        (None, load.leases.into())
    }),
    ("stream_other_requests", "Those that the engine reports besides", |_, load| {
        (None, load.other_requests.into())
    }),
    ("stream_queued_tokens", "An estimate of the prefill that is left", |_, load| (None, load.queued_tokens)),
];

type ReuseMetric = (&'static str, &'static str, &'static str, fn(Reuse) -> [(&'static str, u64); 4]);

const REUSE_COUNTERS: &[ReuseMetric] = &[
    ("predictions", "Requests by how their prediction compared", "result", |it| {
        [
            ("exact", it.exact),
            ("too_high", it.too_high),
            ("too_low", it.too_low),
            ("other_length", it.other_length),
        ]
    }),
    ("reuse_tokens", "The tokens of those requests", "kind", |it| {
        [
            ("prompt", it.prompt_tokens),
            ("available", it.available_tokens),
            ("chosen", it.chosen_tokens),
            ("delivered", it.delivered_tokens),
        ]
    }),
];

#[derive(Debug)]
pub(super) struct FleetMetrics(pub(super) Arc<Registry>);

impl Collector for FleetMetrics {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let workers = self.0.workers();
        let fleet = &self.0.fleet;
        let views: Vec<_> = workers.iter().map(|worker| worker.view()).collect();
        let routed = self.0.router.totals();
        let recorded = self.0.recorder.as_ref().map(|it| it.tally());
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
            (
                "other_replicas",
                "Other replicas that are heard through the store",
                routed.other_replicas as usize,
            ),
            ("tasks", "Connections, subscriptions and other work under way", self.0.tasks()),
            ("index_bytes", "Heap that all blocks take, at most", fleet.memory_bytes()),
            ("index_limit_bytes", "The memory limit", fleet.limits().memory_bytes),
        ] {
            ConstGauge::new(value as u64).encode(encoder.encode_descriptor(name, help, None, Gauge)?)?;
        }
        let help = "0 while something that the service relies on has a fault";
        let mut family = encoder.encode_descriptor("dependency_up", help, None, Gauge)?;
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
            ConstCounter::new(value).encode(encoder.encode_descriptor(name, help, None, Counter)?)?;
        }
        let reuses: Vec<_> = workers.iter().map(|it| (&*it.name, it.reuse.lock().total)).collect();
        for &(name, help, label, counts) in REUSE_COUNTERS {
            let mut family = encoder.encode_descriptor(name, help, None, Counter)?;
            for &(worker, reuse) in reuses.iter().filter(|(_, it)| it.prompt_tokens + it.other_length > 0) {
                for (value, count) in counts(reuse) {
                    ConstCounter::new(count)
                        .encode(family.encode_family(&[("worker", worker), (label, value)])?)?;
                }
            }
        }
        let reports: Vec<_> = slots().map(|(&number, slot)| (number, slot, slot.stream.report())).collect();
        for (kind, table) in [(Gauge, GAUGES), (Counter, COUNTERS)] {
            for (name, help, samples) in table {
                let mut family = encoder.encode_descriptor(name, help, None, kind)?;
                for (number, slot, report) in &reports {
                    for sample in samples(report) {
                        encode_sample(&mut family, kind, *number, slot, sample)?;
                    }
                }
            }
        }
        let standing = |slot: &Slot| self.0.router.standing(&slot.stream, Instant::now());
        let standings: Vec<_> = slots().filter_map(|(&rank, it)| Some((rank, it, standing(it)?))).collect();
        for (name, help, sample) in TARGET_GAUGES {
            let mut family = encoder.encode_descriptor(name, help, None, Gauge)?;
            for &(number, slot, Standing { health, load, .. }) in &standings {
                encode_sample(&mut family, Gauge, number, slot, sample(health, load))?;
            }
        }
        Ok(())
    }
}

fn encode_sample(
    family: &mut MetricEncoder,
    kind: MetricType,
    rank: u32,
    Slot { stream, .. }: &Slot,
    (label, value): Sample,
) -> fmt::Result {
    let rank = rank.to_string();
    let mut labels = vec![("worker", stream.worker()), ("rank", &rank), ("model", stream.model())];
    labels.extend(label);
    let series = family.encode_family(&labels)?;
    match kind {
        Gauge => ConstGauge::new(value).encode(series),
        _ => ConstCounter::new(value).encode(series),
    }
}
