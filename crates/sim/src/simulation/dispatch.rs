//! One interface to the real router and to the baselines.

use std::sync::Arc;
use std::time::Instant;

use kvatlas_fleet::{Fleet, Prompt, Scores, Stream};
use kvatlas_route::{EngineLoad, Policy};
use strum::VariantArray;

use super::baseline::{Baseline, Rival};
use super::programs::{Programs, SessionRule};
use super::replicas::Replicas;
use super::worker::Worker;
use super::{MODEL, Setup};
use crate::Arrival;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rule {
    Ours(Policy),
    /// The default policy with its queue off.
    NoQueue,
    /// The default policy with neither a tokenizer nor events.
    AffinityOnly,
    Baseline(Baseline),
    WithSessionIds(SessionRule),
}

impl Rule {
    pub fn all() -> impl Iterator<Item = Self> {
        let baselines = Baseline::VARIANTS.iter().copied().map(Self::Baseline);
        let with_ids = SessionRule::VARIANTS.iter().copied().map(Self::WithSessionIds);
        let [default, others @ ..] = Policy::ALL.map(Self::Ours);
        [default, Self::NoQueue, Self::AffinityOnly]
            .into_iter()
            .chain(others)
            .chain(baselines)
            .chain(with_ids)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Ours(policy) => policy.name(),
            Self::NoQueue => "no-queue",
            Self::AffinityOnly => "affinity-only",
            Self::Baseline(baseline) => baseline.into(),
            Self::WithSessionIds(rule) => rule.into(),
        }
    }

    /// Whether `serve` can be set to follow it.
    pub fn is_served(self) -> bool {
        matches!(self, Self::Ours(_) | Self::NoQueue)
    }

    pub fn needs_sessions(self) -> bool {
        matches!(self, Self::WithSessionIds(_))
    }

    pub(super) fn start<'a>(
        self,
        setup: &Setup,
        streams: impl Iterator<Item = &'a Arc<Stream>>,
    ) -> Box<dyn Dispatcher> {
        match self {
            Self::Ours(policy) => Box::new(Replicas::new(policy, setup, streams)),
            Self::NoQueue => {
                Box::new(Replicas::new(Policy::Default, &Setup { queue_timeout: None, ..*setup }, streams))
            }
            Self::AffinityOnly => {
                Box::new(Replicas::new(Policy::Default, setup, streams).without_tokenizer())
            }
            Self::Baseline(baseline) => Box::new(Rival::new(baseline, setup)),
            Self::WithSessionIds(rule) => Box::new(Programs::new(rule, setup)),
        }
    }
}

/// What a router can look at.
#[derive(Clone, Copy)]
pub(super) struct Scene<'a> {
    pub(super) fleet: &'a Fleet,
    /// Only for a baseline that reads the engines' metrics so often that they are as good as current.
    pub(super) workers: &'a [Worker],
    pub(super) now: Instant,
}

impl Scene<'_> {
    pub(super) fn score<T>(self, arrival: &Arrival, read: impl FnOnce(Scores) -> T) -> T {
        let prompt = Prompt { tokens: &arrival.tokens, ..Prompt::default() };
        self.fleet.score(MODEL, prompt, read).expect("the model has workers")
    }
}

/// A request goes by its key until it is released.
pub(super) trait Dispatcher {
    fn submit(&mut self, key: usize, arrival: Arc<Arrival>, scene: Scene);
    /// Books a request that is to be sent now. Returns its key and its worker's seat.
    fn poll(&mut self, scene: Scene) -> Option<(usize, usize)>;
    fn first_token(&mut self, key: usize, now: Instant);
    fn release(&mut self, key: usize, now: Instant);
    /// How often it has answered 429.
    fn refusals(&self) -> usize {
        0
    }

    fn report_load(&self, _stream: &Stream, _load: EngineLoad, _now: Instant) {}
    fn upkeep(&mut self, _now: Instant) {}
}
