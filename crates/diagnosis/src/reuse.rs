//! What the comparisons of predictions with the engine's answers show.

use kvatlas_dispatcher::reuse::Reuse;

use crate::Severity::Degraded;
use crate::{Finding, SAME_TOKENS};

/// Fewer may differ by chance, as when two requests race.
const LEAST_REQUESTS: u64 = 20;

pub fn of_requests(reuse: Reuse) -> Option<Finding> {
    let Reuse { too_high, too_low, other_length, available_tokens, chosen_tokens, delivered_tokens, .. } =
        reuse;
    let requests = reuse.exact + too_high + too_low;
    let tokens = format!(
        "{available_tokens} tokens were available, {chosen_tokens} chosen and {delivered_tokens} delivered"
    );
    if other_length > 0 {
        let cause = format!(
            "the engine counted other prompt tokens than kvatlas for {other_length} of the latest requests"
        );
        Some(Degraded.finding("prompt_lengths_differ", cause, SAME_TOKENS))
    } else if requests < LEAST_REQUESTS {
        None
    } else if delivered_tokens < chosen_tokens / 5 * 4 {
        let cause = format!("{too_high} of the last {requests} predictions were too high: {tokens}");
        let fix = "blocks go while requests queue, so add workers or cache; or the engine drops them without an event";
        Some(Degraded.finding("hits_not_delivered", cause, fix))
    } else if chosen_tokens < delivered_tokens / 2 {
        let cause = format!("{too_low} of the last {requests} predictions were too low: {tokens}");
        Some(Degraded.finding("hits_not_predicted", cause, SAME_TOKENS))
    } else {
        let fix =
            "use --policy default; with it, the workers that hold the prefixes are too busy, so add workers";
        (chosen_tokens < available_tokens / 2).then(|| Degraded.finding("hits_not_chosen", tokens, fix))
    }
}
