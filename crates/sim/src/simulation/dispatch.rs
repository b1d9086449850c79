//! One interface to the real router and to the baselines.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hashbrown::HashMap;
use kvatlas_fleet::{Fleet, Prompt, Scores, Stream};
use kvatlas_route::{Demand, Ending, EngineLoad, LeaseId, Policy, Router, Settings};
use strum::VariantArray;

use super::baseline::{Baseline, Rival};
use super::programs::{Programs, SessionRule};
use super::worker::Worker;
use super::{MODEL, Setup};
use crate::Arrival;

/// Every simulated request reports its end, so no lease needs to expire.
const LEASE_TIMEOUT: Duration = Duration::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rule {
    Ours(Policy),
    Baseline(Baseline),
    WithSessionIds(SessionRule),
}

impl Rule {
    pub fn all() -> impl Iterator<Item = Self> {
        let baselines = Baseline::VARIANTS.iter().copied().map(Self::Baseline);
        let with_ids = SessionRule::VARIANTS.iter().copied().map(Self::WithSessionIds);
        Policy::ALL.map(Self::Ours).into_iter().chain(baselines).chain(with_ids)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Ours(policy) => policy.name(),
            Self::Baseline(baseline) => baseline.into(),
            Self::WithSessionIds(rule) => rule.into(),
        }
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
    fn report_load(&self, _stream: &Stream, _load: EngineLoad, _now: Instant) {}
    fn upkeep(&mut self, _now: Instant) {}
}

/// Real routers, which take turns.
struct Replicas {
    routers: Vec<Router>,
    turn: usize,
    submitted: VecDeque<(usize, Arc<Arrival>)>,
    /// Each with the number of its router.
    leases: HashMap<usize, (usize, LeaseId)>,
}

impl Replicas {
    fn new<'a>(policy: Policy, setup: &Setup, streams: impl Iterator<Item = &'a Arc<Stream>>) -> Self {
        let mut seeds = fastrand::Rng::with_seed(setup.seed);
        let start = |_| {
            let router = Router::new(Settings {
                policy,
                lease_timeout: LEASE_TIMEOUT,
                enforces_compat: true,
                seed: seeds.u64(..),
            });
            if setup.shares_leases { router.sharing(setup.seed, || ()) } else { router }
        };
        let routers: Vec<_> = (0..setup.replicas.get()).map(start).collect();
        for stream in streams {
            routers.iter().for_each(|router| router.enrol(stream, Arc::default()));
        }
        Self { routers, turn: 0, submitted: VecDeque::new(), leases: HashMap::new() }
    }

    /// The store takes no time.
    fn exchange_bulletins(&self, now: Instant) {
        for bulletin in self.routers.iter().filter_map(Router::take_bulletin) {
            self.routers.iter().for_each(|router| router.hear(&bulletin, now));
        }
    }
}

impl Dispatcher for Replicas {
    fn submit(&mut self, key: usize, arrival: Arc<Arrival>, _: Scene) {
        self.submitted.push_back((key, arrival));
    }

    fn poll(&mut self, scene: Scene) -> Option<(usize, usize)> {
        let (key, arrival) = self.submitted.pop_front()?;
        self.turn = (self.turn + 1) % self.routers.len();
        let plan = scene
            .score(&arrival, |scores| self.routers[self.turn].submit(&scores, Demand::default(), scene.now));
        let decision = plan.expect("the workers are healthy").answers;
        self.exchange_bulletins(scene.now);
        self.leases.insert(key, (self.turn, decision.lease));
        Some((key, decision.stream.seat()))
    }

    fn first_token(&mut self, key: usize, now: Instant) {
        let (router, lease) = self.leases[&key];
        self.routers[router].first_token(lease, now);
        self.exchange_bulletins(now);
    }

    fn release(&mut self, key: usize, now: Instant) {
        let Some((router, lease)) = self.leases.remove(&key) else { return };
        self.routers[router].release(lease, Ending::Served, now);
        self.exchange_bulletins(now);
    }

    fn report_load(&self, stream: &Stream, load: EngineLoad, now: Instant) {
        self.routers.iter().for_each(|router| router.report_load(stream, load, now));
    }

    fn upkeep(&mut self, now: Instant) {
        self.exchange_bulletins(now);
        self.routers.iter().for_each(|router| router.upkeep(now));
    }
}
