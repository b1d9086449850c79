//! One interface to the real router and to the baselines.

use std::sync::Arc;
use std::time::{Duration, Instant};

use kvatlas_fleet::{Scores, Stream};
use kvatlas_route::{Demand, Ending, EngineLoad, LeaseId, Policy, Router, Settings};
use slab::Slab;
use strum::VariantArray;

use super::baseline::Baseline;
use super::{Setup, Worker};

/// Every simulated request reports its end, so no lease needs to expire.
const LEASE_TIMEOUT: Duration = Duration::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rule {
    Ours(Policy),
    Baseline(Baseline),
}

impl Rule {
    pub fn all() -> impl Iterator<Item = Self> {
        let baselines = Baseline::VARIANTS.iter().copied().map(Self::Baseline);
        Policy::ALL.map(Self::Ours).into_iter().chain(baselines)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Ours(policy) => policy.name(),
            Self::Baseline(baseline) => baseline.into(),
        }
    }
}

/// A booking is the key under which it keeps a request until that is released.
pub(super) trait Dispatcher {
    /// Returns the worker's seat and the booking.
    fn book(&mut self, scores: &Scores, now: Instant) -> Option<(usize, usize)>;
    fn first_token(&mut self, booking: usize, now: Instant);
    fn release(&mut self, booking: usize, now: Instant);
    fn report_load(&self, _stream: &Stream, _load: EngineLoad, _now: Instant) {}
    fn upkeep(&self, _now: Instant) {}
}

/// Real routers, which take turns.
pub(super) struct Replicas {
    routers: Vec<Router>,
    turn: usize,
    /// Each with the number of its router.
    leases: Slab<(usize, LeaseId)>,
}

impl Replicas {
    pub(super) fn new(policy: Policy, setup: &Setup, workers: &[Worker]) -> Self {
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
        for worker in workers {
            routers.iter().for_each(|router| router.enrol(&worker.stream, Arc::default()));
        }
        Self { routers, turn: 0, leases: Slab::new() }
    }

    /// The store takes no time.
    fn exchange_bulletins(&self, now: Instant) {
        for bulletin in self.routers.iter().filter_map(Router::take_bulletin) {
            self.routers.iter().for_each(|router| router.hear(&bulletin, now));
        }
    }
}

impl Dispatcher for Replicas {
    fn book(&mut self, scores: &Scores, now: Instant) -> Option<(usize, usize)> {
        self.turn = (self.turn + 1) % self.routers.len();
        let decision = self.routers[self.turn].submit(scores, Demand::default(), now).ok()?.answers;
        self.exchange_bulletins(now);
        Some((decision.stream.seat(), self.leases.insert((self.turn, decision.lease))))
    }

    fn first_token(&mut self, booking: usize, now: Instant) {
        let (router, lease) = self.leases[booking];
        self.routers[router].first_token(lease, now);
        self.exchange_bulletins(now);
    }

    fn release(&mut self, booking: usize, now: Instant) {
        let (router, lease) = self.leases.remove(booking);
        self.routers[router].release(lease, Ending::Served, now);
        self.exchange_bulletins(now);
    }

    fn report_load(&self, stream: &Stream, load: EngineLoad, now: Instant) {
        self.routers.iter().for_each(|router| router.report_load(stream, load, now));
    }

    fn upkeep(&self, now: Instant) {
        self.exchange_bulletins(now);
        self.routers.iter().for_each(|router| router.upkeep(now));
    }
}
