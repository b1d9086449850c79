//! Predictions beside what the engines delivered.

use kvatlas_route::Forecast;
use serde::Serialize;
use utoipa::ToSchema;

/// Of the requests whose prompt was known whole and whose answer told its usage.
#[derive(Clone, Copy, Debug, Default, Serialize, ToSchema)]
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
}
