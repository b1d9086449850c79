//! The metrics of each model's queue. They are read at each scrape, so that they end with their model.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::Instant;

use kvatlas_dispatcher::registry::Registry;
use kvatlas_route::{QueueReport, Reason};
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::gauge::ConstGauge;
use strum::VariantArray;

/// Tenants come from outside, so only those with the most waiting requests get series of their own.
const MAX_FLOWS: usize = 32;

type ModelMetric = (&'static str, &'static str, fn(&QueueReport) -> Option<f32>);

const GAUGES: &[ModelMetric] = &[
    ("saturation", "The demand for prefill or for cache, as a share of what the workers can give", |it| {
        Some(it.saturation)
    }),
    ("thrashing", "1 while sessions lose their caches, so that new ones wait for room", |it| {
        Some(it.is_thrashing.into())
    }),
    ("live_sessions", "Sessions that are under way or about to return", |it| Some(it.live_sessions as f32)),
    ("live_tokens", "What they need of the caches", |it| Some(it.live_tokens as f32)),
    ("capacity_tokens", "What the caches hold, once one has been full", |it| {
        Some(it.capacity_tokens? as f32)
    }),
    ("session_horizon_seconds", "For how long an idle session is live", |it| Some(it.horizon_seconds)),
    ("queue_longest_wait_seconds", "Of the requests that are queued now", |it| {
        Some(it.waiting.iter().map(|it| it.longest_wait_seconds).fold(0.0, f32::max))
    }),
];

#[derive(Debug)]
pub(super) struct QueueMetrics(pub(super) Arc<Registry>);

impl Collector for QueueMetrics {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let reports = self.0.router.queue_reports(Instant::now());
        for (name, help, read) in GAUGES {
            let mut family = encoder.encode_descriptor(name, help, None, MetricType::Gauge)?;
            for (report, value) in reports.iter().filter_map(|it| Some((it, read(it)?))) {
                ConstGauge::new(f64::from(value))
                    .encode(family.encode_family(&[("model", &*report.model)])?)?;
            }
        }
        let mut family = encoder.encode_descriptor(
            "queue_waiting",
            "Requests that are queued",
            None,
            MetricType::Gauge,
        )?;
        for report in &reports {
            for ((reason, priority, tenant), requests) in waiting(report) {
                let priority = priority.map(|it| it.to_string()).unwrap_or_default();
                let labels = [
                    ("model", &*report.model),
                    ("reason", reason.into()),
                    ("priority", &priority),
                    ("tenant", tenant),
                ];
                ConstGauge::new(requests).encode(family.encode_family(&labels)?)?;
            }
        }
        Ok(())
    }
}

/// The flows that have no series of their own share one with empty labels, which is always there.
fn waiting(report: &QueueReport) -> BTreeMap<(Reason, Option<i32>, &str), u64> {
    let mut series: BTreeMap<_, _> = Reason::VARIANTS.iter().map(|&reason| ((reason, None, ""), 0)).collect();
    let mut flows: Vec<_> = report.waiting.iter().collect();
    flows.sort_by_key(|it| std::cmp::Reverse(it.requests));
    for (rank, it) in flows.into_iter().enumerate() {
        let labels = if rank < MAX_FLOWS {
            (it.reason, Some(it.flow.priority), &*it.flow.tenant)
        } else {
            (it.reason, None, "")
        };
        *series.entry(labels).or_default() += it.requests;
    }
    series
}
