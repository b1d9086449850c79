//! Predictions beside what the engines delivered.

use std::time::Instant;

use derive_more::AddAssign;
use kvatlas_route::{Forecast, Recent};
use serde::Serialize;
use utoipa::ToSchema;

/// Of the requests whose prompt was known whole and whose answer told its usage.
#[derive(Clone, Copy, Debug, Default, AddAssign, Serialize, ToSchema)]
pub struct Reuse {
    /// Requests whose `cached_tokens` was the predicted one.
    pub exact: u64,
    pub too_high: u64,
    pub too_low: u64,
    /// Requests for which the engine counted another number of prompt tokens.
    pub other_length: u64,
    pub prompt_tokens: u64,
    /// What the best candidate had.
    pub available_tokens: u64,
    /// What the chosen one was predicted to have.
    pub chosen_tokens: u64,
    pub delivered_tokens: u64,
}

impl Reuse {
    pub fn of_request(predicted: Forecast, prompt_tokens: Option<usize>, delivered: Option<usize>) -> Self {
        let other_length = u64::from(prompt_tokens.is_some_and(|tokens| tokens != predicted.prompt as usize));
        let Some(delivered) = delivered.map(|tokens| u32::try_from(tokens).unwrap_or(u32::MAX)) else {
            return Self { other_length, ..Self::default() };
        };
        let delivered = delivered.min(predicted.prompt);
        Self {
            exact: u64::from(predicted.chosen == delivered),
            too_high: u64::from(predicted.chosen > delivered),
            too_low: u64::from(predicted.chosen < delivered),
            other_length,
            prompt_tokens: predicted.prompt.into(),
            available_tokens: predicted.available.into(),
            chosen_tokens: predicted.chosen.into(),
            delivered_tokens: delivered.into(),
        }
    }
}

/// Metrics show the total, and findings go by the latest requests.
#[derive(Debug, Default)]
pub struct Comparisons {
    pub total: Reuse,
    pub recent: Recent<Reuse>,
}

impl Comparisons {
    pub(crate) fn add(&mut self, request: Reuse, now: Instant) {
        self.total += request;
        self.recent.add(request, now);
    }
}
