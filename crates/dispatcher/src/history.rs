//! The last minutes' hits, for the status page.

use std::collections::VecDeque;
use std::time::{Duration, Instant, UNIX_EPOCH};

use kvatlas_route::Totals;
use serde::Serialize;
use utoipa::ToSchema;

use crate::reuse::Comparisons;

const STEP: Duration = Duration::from_secs(2);
const SAMPLES: usize = 300;

/// Tokens since the service began.
#[derive(Clone, Copy, Debug, Serialize, ToSchema)]
pub struct Sample {
    /// Milliseconds since 1970.
    time: u64,
    /// Of all prompts that were routed, and those predicted to hit.
    routed: u64,
    routed_predicted: u64,
    /// Of the prompts whose hit the engine told.
    compared: u64,
    predicted: u64,
    delivered: u64,
}

#[derive(Debug, Default)]
pub struct History {
    /// Of all workers, also those that are gone.
    pub reuse: Comparisons,
    samples: VecDeque<Sample>,
    sampled: Option<Instant>,
}

impl History {
    pub fn upkeep(&mut self, routed: Totals, now: Instant) {
        if self.sampled.is_none_or(|then| now - then >= STEP) {
            self.sampled = Some(now);
            self.samples.drain(..self.samples.len().saturating_sub(SAMPLES - 1));
            self.samples.push_back(self.sample(routed));
        }
    }

    /// The last is of this moment.
    pub fn samples(&self, routed: Totals) -> Vec<Sample> {
        self.samples.iter().copied().chain([self.sample(routed)]).collect()
    }

    fn sample(&self, routed: Totals) -> Sample {
        Sample {
            time: UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64,
            routed: routed.prompt_tokens,
            routed_predicted: routed.chosen_tokens,
            compared: self.reuse.total.prompt_tokens,
            predicted: self.reuse.total.chosen_tokens,
            delivered: self.reuse.total.delivered_tokens,
        }
    }
}
