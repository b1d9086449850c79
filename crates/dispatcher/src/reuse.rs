//! Predictions beside what the engines delivered.

use std::sync::Arc;

use kvatlas_route::Forecast;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::ConstCounter;
use serde::Serialize;
use utoipa::ToSchema;

use crate::registry::Registry;

/// Of the requests whose prompt was known whole and whose answer told its usage.
#[derive(Clone, Copy, Debug, Default, Serialize, ToSchema)]
pub struct Reuse {
    /// Requests whose `cached_tokens` was the predicted one.
    exact: u64,
    too_high: u64,
    too_low: u64,
    /// Requests for which the engine counted another number of prompt tokens.
    other_length: u64,
    pub prompt_tokens: u64,
    /// What the best candidate had.
    available_tokens: u64,
    /// What the chosen one was predicted to have.
    pub chosen_tokens: u64,
    pub(crate) delivered_tokens: u64,
}

impl Reuse {
    pub fn count(&mut self, predicted: Forecast, prompt_tokens: Option<usize>, delivered: Option<usize>) {
        self.other_length +=
            u64::from(prompt_tokens.is_some_and(|tokens| tokens != predicted.prompt as usize));
        let Some(delivered) = delivered.map(|tokens| u32::try_from(tokens).unwrap_or(u32::MAX)) else {
            return;
        };
        self.exact += u64::from(predicted.chosen == delivered);
        self.too_high += u64::from(predicted.chosen > delivered);
        self.too_low += u64::from(predicted.chosen < delivered);
        self.prompt_tokens += u64::from(predicted.prompt);
        self.available_tokens += u64::from(predicted.available);
        self.chosen_tokens += u64::from(predicted.chosen);
        self.delivered_tokens += u64::from(delivered);
    }

    fn requests(&self) -> [(&'static str, u64); 4] {
        [
            ("exact", self.exact),
            ("too_high", self.too_high),
            ("too_low", self.too_low),
            ("other_length", self.other_length),
        ]
    }

    fn tokens(&self) -> [(&'static str, u64); 4] {
        [
            ("prompt", self.prompt_tokens),
            ("available", self.available_tokens),
            ("chosen", self.chosen_tokens),
            ("delivered", self.delivered_tokens),
        ]
    }
}

#[derive(Debug)]
pub struct ReuseMetrics(pub Arc<Registry>);

impl Collector for ReuseMetrics {
    fn encode(&self, mut encoder: DescriptorEncoder) -> std::fmt::Result {
        let workers: Vec<_> = self.0.workers().iter().map(|it| (it.name.clone(), *it.reuse.lock())).collect();
        for (name, help, label, counts) in [
            (
                "predictions",
                "Requests by how their prediction compared",
                "result",
                Reuse::requests as fn(&_) -> _,
            ),
            ("reuse_tokens", "The tokens of those requests", "kind", Reuse::tokens),
        ] {
            let mut metric = encoder.encode_descriptor(name, help, None, MetricType::Counter)?;
            for (worker, reuse) in workers.iter().filter(|(_, it)| it.prompt_tokens + it.other_length > 0) {
                for (value, count) in counts(reuse) {
                    ConstCounter::new(count)
                        .encode(metric.encode_family(&[("worker", &**worker), (label, value)])?)?;
                }
            }
        }
        Ok(())
    }
}

impl Registry {
    /// Counts what an engine says of a request against what was predicted.
    pub fn compare(
        &self,
        worker: &str,
        forecast: Forecast,
        prompt_tokens: Option<usize>,
        delivered: Option<usize>,
    ) {
        self.get(worker).inspect(|worker| worker.reuse.lock().count(forecast, prompt_tokens, delivered));
        self.history.lock().reuse.count(forecast, prompt_tokens, delivered);
    }
}
