//! What it costs to send a request to a candidate. `docs/routing.md` gives the reasons.

use std::fmt;
use std::str::FromStr;

use kvatlas_fleet::Hit;

use crate::Load;

fn knob(name: &str, default: f32) -> f32 {
    std::env::var(name).map_or(default, |it| it.parse().unwrap())
}
use std::sync::LazyLock as L;
/// Computing a token also delays every later request, so it counts for more than waiting for one.
static COMPUTE_WEIGHT: L<f32> = L::new(|| knob("KW", 2.0));
/// And it pushes another out of the cache.
static EVICTION_WEIGHT: L<f32> = L::new(|| knob("KV", 1.0));
/// What a request under way counts for, in tokens.
static REQUEST_TOKENS: L<f32> = L::new(|| knob("KR", 128.0));
/// Replicas see nearly the same, and would otherwise all send their next request to one worker.
static JITTER: L<f32> = L::new(|| knob("KJ", 0.02));
/// The share of a prefill that loading its blocks saves.
const CPU_HIT_WORTH: f32 = 0.75;
const STORAGE_HIT_WORTH: f32 = 0.25;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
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
        match self {
            Self::Default => "default",
            Self::RoundRobin => "round-robin",
            Self::LeastLoad => "least-load",
        }
    }

    /// The lowest wins.
    #[inline]
    pub(crate) fn cost(self, Prospect { tokens, load, pressure, turns_away, luck }: Prospect) -> f32 {
        let requests = load.leases as f32 + load.other_requests as f32;
        match self {
            Self::Default => {
                let weight = *COMPUTE_WEIGHT + *EVICTION_WEIGHT * pressure + *JITTER * luck;
                load.queued_tokens as f32 + *REQUEST_TOKENS * requests + weight * tokens + luck
            }
            Self::RoundRobin => turns_away as f32,
            Self::LeastLoad => requests + luck / 2.0,
        }
    }
}

impl fmt::Display for Policy {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for Policy {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        let known = Self::ALL.into_iter().find(|policy| policy.name() == name);
        known.ok_or("it must be default, round-robin or least-load")
    }
}

/// One candidate, for one request.
#[derive(Clone, Copy)]
pub(crate) struct Prospect {
    /// What it would compute.
    pub(crate) tokens: f32,
    pub(crate) load: Load,
    pub(crate) pressure: f32,
    /// How many seats after round robin's next it sits.
    pub(crate) turns_away: usize,
    /// At random from 0 to 1.
    pub(crate) luck: f32,
}

/// How many tokens' computing a hit saves.
#[inline]
pub(crate) fn worth(Hit { gpu, cpu, storage }: Hit) -> f32 {
    gpu as f32 + CPU_HIT_WORTH * cpu as f32 + STORAGE_HIT_WORTH * storage as f32
}
