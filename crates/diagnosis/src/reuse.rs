//! What the comparisons of predictions with the engine's answers show.

use serde::Deserialize;

use super::Finding;
use super::symptoms::SAME_TOKENS;

/// Fewer may differ by chance, as when two requests race.
const LEAST_REQUESTS: u64 = 20;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Reuse {
    exact: u64,
    too_high: u64,
    too_low: u64,
    other_length: u64,
    available_tokens: u64,
    chosen_tokens: u64,
    delivered_tokens: u64,
}

impl Reuse {
    pub(crate) fn finding(&self) -> Option<Finding> {
        let Self {
            exact,
            too_high,
            too_low,
            other_length,
            available_tokens,
            chosen_tokens,
            delivered_tokens,
        } = *self;
        let requests = exact.saturating_add(too_high).saturating_add(too_low);
        let tokens = format!(
            "{available_tokens} tokens were available, {chosen_tokens} chosen and {delivered_tokens} delivered"
        );
        let (code, cause, fix) = if other_length > 0 {
            (
                "prompt_lengths_differ",
                format!("the engine counted other prompt tokens than kvatlas for {other_length} requests"),
                SAME_TOKENS,
            )
        } else if requests < LEAST_REQUESTS {
            return None;
        } else if delivered_tokens < chosen_tokens / 5 * 4 {
            let fix = "blocks go while requests queue, so add workers or cache; or the engine drops them without an event";
            (
                "hits_not_delivered",
                format!("{too_high} of {requests} predictions were too high: {tokens}"),
                fix,
            )
        } else if chosen_tokens < delivered_tokens / 2 {
            (
                "hits_not_predicted",
                format!("{too_low} of {requests} predictions were too low: {tokens}"),
                SAME_TOKENS,
            )
        } else if chosen_tokens < available_tokens / 2 {
            (
                "hits_not_chosen",
                tokens,
                "use --policy default; with it, the workers that hold the prefixes are too busy, so add workers",
            )
        } else {
            return None;
        };
        Some(Finding::new(code, cause, fix))
    }
}
