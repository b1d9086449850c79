//! What it costs to send a request to a candidate. `docs/routing.md` gives the reasons.

use kvatlas_fleet::Hit;

use crate::Load;

/// Computing a token also delays every later request, so it counts for more than waiting for one.
const COMPUTE_WEIGHT: f32 = 2.0;
/// And it pushes another out of the cache.
const EVICTION_WEIGHT: f32 = 2.0;
/// A prefix that several workers hold is in demand, so later requests repay one more copy.
const COMMON_WEIGHT: f32 = 0.5;
/// What a request under way counts for, in tokens.
pub(crate) const REQUEST_TOKENS: f32 = 128.0;
/// A worker's live sessions will be back for its time and its cache.
const LIVE_WEIGHT: f32 = 0.03;
/// Replicas see nearly the same, and would otherwise all send their next request to one worker.
const JITTER: f32 = 0.02;
/// The share of a prefill that loading its blocks saves.
const CPU_HIT_WORTH: f32 = 0.75;
const STORAGE_HIT_WORTH: f32 = 0.25;

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, strum::EnumString, strum::IntoStaticStr, strum::VariantNames,
)]
#[strum(serialize_all = "kebab-case")]
#[non_exhaustive]
pub enum Policy {
    /// Weighs hits, queues and what a worker would evict.
    #[default]
    Default,
    RoundRobin,
    /// The fewest requests under way.
    LeastLoad,
}

impl Policy {
    pub const ALL: [Self; 3] = [Self::Default, Self::RoundRobin, Self::LeastLoad];

    pub fn name(self) -> &'static str {
        self.into()
    }

    /// The lowest wins.
    #[inline]
    pub(crate) fn cost(
        self,
        Prospect { tokens, common_tokens, load, live_tokens, pressure, turns_away, luck }: Prospect,
    ) -> f32 {
        let requests = load.leases as f32 + load.other_requests as f32;
        match self {
            Self::Default => {
                let weight = COMPUTE_WEIGHT + EVICTION_WEIGHT * pressure + JITTER * luck;
                load.queued_tokens as f32
                    + REQUEST_TOKENS * requests
                    + LIVE_WEIGHT * live_tokens
                    + weight * (tokens - common_tokens)
                    + COMMON_WEIGHT * common_tokens
                    + luck
            }
            Self::RoundRobin => turns_away as f32,
            Self::LeastLoad => requests + luck / 2.0,
        }
    }
}

/// One candidate, for one request.
#[derive(Clone, Copy)]
pub(crate) struct Prospect {
    /// What it would compute.
    pub(crate) tokens: f32,
    /// Those of them that several other workers hold.
    pub(crate) common_tokens: f32,
    pub(crate) load: Load,
    /// Of the sessions that are live on it.
    pub(crate) live_tokens: f32,
    pub(crate) pressure: f32,
    /// How many seats after round robin's next it sits.
    pub(crate) turns_away: usize,
    /// At random from 0 to 1.
    pub(crate) luck: f32,
}

/// How many tokens' computing a hit saves.
#[inline]
pub(crate) fn worth(Hit { gpu, cpu, storage }: Hit) -> f32 {
    // Converting a 64-bit number without a sign takes a branch.
    let [gpu, cpu, storage] = [gpu, cpu, storage].map(|tokens| tokens as u32 as f32);
    gpu + CPU_HIT_WORTH * cpu + STORAGE_HIT_WORTH * storage
}
