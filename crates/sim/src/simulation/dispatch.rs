//! One interface to the real router and to the baselines.

use std::sync::Arc;
use std::time::{Duration, Instant};

use kvatlas_fleet::{Scores, Stream};
use kvatlas_route::{Demand, Ending, EngineLoad, LeaseId, Policy, Router, Settings};
use strum::VariantArray;

use super::Setup;
use super::baseline::{self, Baseline, Rival};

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

pub(super) enum Dispatcher {
    Ours { replicas: Vec<Router>, turn: usize },
    Rival(Rival),
}

pub(super) enum Booking {
    Lease(usize, LeaseId),
    Rival(baseline::Booking),
}

impl Dispatcher {
    pub(super) fn new<'a>(rule: Rule, setup: &Setup, streams: impl Iterator<Item = &'a Arc<Stream>>) -> Self {
        let policy = match rule {
            Rule::Ours(policy) => policy,
            Rule::Baseline(baseline) => return Self::Rival(Rival::new(baseline, setup)),
        };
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
        let replicas: Vec<_> = (0..setup.replicas.get()).map(start).collect();
        for stream in streams {
            replicas.iter().for_each(|router| router.enrol(stream, Arc::default()));
        }
        Self::Ours { replicas, turn: 0 }
    }

    fn replicas(&self) -> &[Router] {
        match self {
            Self::Ours { replicas, .. } => replicas,
            Self::Rival(_) => &[],
        }
    }

    /// The store takes no time.
    fn exchange_bulletins(&self, now: Instant) {
        for bulletin in self.replicas().iter().filter_map(Router::take_bulletin) {
            self.replicas().iter().for_each(|router| router.hear(&bulletin, now));
        }
    }

    /// With the worker's seat.
    pub(super) fn book(&mut self, scores: &Scores, now: Instant) -> Option<(usize, Booking)> {
        match self {
            Self::Ours { replicas, turn } => {
                *turn = (*turn + 1) % replicas.len();
                let decision = replicas[*turn].submit(scores, Demand::default(), now).ok()?.answers;
                let booking = Booking::Lease(*turn, decision.lease);
                self.exchange_bulletins(now);
                Some((decision.stream.seat(), booking))
            }
            Self::Rival(rival) => rival.book(scores).map(|booking| (booking.worker, Booking::Rival(booking))),
        }
    }

    pub(super) fn first_token(&mut self, booking: &Booking, now: Instant) {
        match (self, booking) {
            (Self::Rival(rival), Booking::Rival(booking)) => rival.first_token(booking),
            (ours, &Booking::Lease(replica, lease)) => {
                ours.replicas()[replica].first_token(lease, now);
                ours.exchange_bulletins(now);
            }
            _ => {}
        }
    }

    pub(super) fn release(&mut self, booking: Booking, now: Instant) {
        match (self, booking) {
            (Self::Rival(rival), Booking::Rival(booking)) => rival.release(booking),
            (ours, Booking::Lease(replica, lease)) => {
                ours.replicas()[replica].release(lease, Ending::Served, now);
                ours.exchange_bulletins(now);
            }
            _ => {}
        }
    }

    pub(super) fn report_load(&self, stream: &Stream, load: EngineLoad, now: Instant) {
        self.replicas().iter().for_each(|router| router.report_load(stream, load, now));
    }

    pub(super) fn upkeep(&self, now: Instant) {
        self.exchange_bulletins(now);
        self.replicas().iter().for_each(|router| router.upkeep(now));
    }
}
