//! Whether a model's caches are too small for its sessions, and what size would do.

use kvatlas_route::{QueueReport, Reason, Returned};

use crate::Finding;
use crate::Severity::Degraded;

/// A few sessions may just have stayed away for long.
const LEAST_TURNS: u64 = 20;
/// Prompts leave out the replies that follow them, sessions grow, and they never fill all workers evenly.
const HEADROOM: f64 = 1.25;

pub fn thrashing(report: &QueueReport) -> Option<Finding> {
    let QueueReport { model, ranks, returned: Returned { turns, history_tokens, lost_tokens }, .. } = report;
    let capacity = report.capacity_tokens?.max(1);
    let needed = report.needed_tokens as f64 * HEADROOM;
    let waiting: u64 =
        report.waiting.iter().filter(|it| it.reason == Reason::Room).map(|it| it.requests).sum();
    let symptom = if *turns >= LEAST_TURNS && lost_tokens * 3 > *history_tokens {
        let share = 100 * lost_tokens / history_tokens.max(&1);
        format!("{share}% of the history that the last {turns} turns brought back had been evicted")
    } else if waiting > 0 {
        format!(
            "the queue holds requests back ({waiting} now), since they would evict sessions that are about to return"
        )
    } else {
        return None;
    };
    // Otherwise the histories were lost in another way, as to a restart.
    if needed <= capacity as f64 {
        return None;
    }
    let ranks = *ranks.max(&1) as f64;
    let each = round_up(needed / ranks);
    let cause = format!(
        "the caches of the model {model:?} are too small for its sessions: {symptom}; the sessions need about {} \
         tokens, and the caches hold {capacity}",
        round_up(needed)
    );
    let fix = format!(
        "give each worker {each} tokens of cache, on the GPU or in an offload tier, or run {} workers of the present \
         size in place of {ranks}",
        (needed * ranks / capacity as f64).ceil()
    );
    Some(Degraded.finding("thrashing", cause, fix))
}

/// To two significant digits, since it is an estimate.
fn round_up(tokens: f64) -> u64 {
    let unit = 10_f64.powf((tokens.log10().floor() - 1.0).max(0.0));
    ((tokens / unit).ceil() * unit) as u64
}
