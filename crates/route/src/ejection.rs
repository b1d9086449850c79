//! Taking traffic away from a target whose requests fail, whatever its health check says.

use std::time::{Duration, Instant};

use crate::{Decision, Health, Router};

const FAILURES_IN_A_ROW: u32 = 3;
/// Each trial that fails doubles it.
const FIRST_PAUSE: Duration = Duration::from_secs(5);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

/// What a request has shown of its worker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Success,
    /// Of a request that had been reported as hanging. The worker was only slow.
    LateSuccess,
    Failure,
    /// An error that the request itself may have caused, and that no other worker was asked about.
    Doubtful,
    /// Nothing, as when the client left or was refused.
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    Ejected,
    Readmitted,
}

#[derive(Debug, Default)]
pub(crate) struct Record {
    failures: u32,
    /// When they became enough for an ejection, which the last workers are spared.
    failing_since: Option<Instant>,
    ejection: Option<Ejection>,
}

#[derive(Debug)]
struct Ejection {
    /// The latest failure that counted. Requests that were booked before it show nothing new.
    since: Instant,
    pause: Duration,
    /// `None` while the target waits for a request to be tried with.
    next_trial: Option<Instant>,
}

impl Record {
    #[inline]
    pub(crate) fn is_ejected(&self) -> bool {
        self.ejection.as_ref().is_some_and(|it| it.next_trial.is_some())
    }

    /// With whether it has been ejected. It lasts until a request succeeds, also while the target waits for a trial.
    pub(crate) fn failing_since(&self) -> Option<(Instant, bool)> {
        self.failing_since.map(|since| (since, self.ejection.is_some()))
    }

    /// Returns whether the request that is being booked is a trial. No other follows it for a while.
    pub(crate) fn begin_trial(&mut self, now: Instant) -> bool {
        let waiting = self.ejection.as_mut().filter(|it| it.next_trial.is_none());
        waiting.map(|it| it.next_trial = Some(now + it.pause)).is_some()
    }

    pub(crate) fn upkeep(&mut self, now: Instant) {
        if let Some(ejection) = &mut self.ejection {
            ejection.next_trial.take_if(|at| now >= *at);
        }
    }

    fn note(
        &mut self,
        outcome: Outcome,
        decision: &Decision,
        may_eject: bool,
        now: Instant,
    ) -> Option<Change> {
        match (outcome, &mut self.ejection) {
            (Outcome::Success, Some(ejection)) if decision.booked < ejection.since => {}
            (Outcome::Success | Outcome::LateSuccess, _) => {
                return std::mem::take(self).ejection.map(|_| Change::Readmitted);
            }
            (_, Some(ejection)) if decision.booked < ejection.since => {}
            (Outcome::Unknown, Some(ejection)) if decision.is_trial => ejection.next_trial = None,
            (Outcome::Unknown, _) => {}
            (_, Some(ejection)) => {
                ejection.since = now;
                ejection.pause = LONGEST_PAUSE.min(ejection.pause * 2);
                ejection.next_trial = Some(now + ejection.pause);
            }
            (_, None) => {
                self.failures = self.failures.saturating_add(1);
                self.failing_since =
                    self.failing_since.or((self.failures >= FAILURES_IN_A_ROW).then_some(now));
                if self.failing_since.is_some() && may_eject {
                    let next_trial = Some(now + FIRST_PAUSE);
                    self.ejection = Some(Ejection { since: now, pause: FIRST_PAUSE, next_trial });
                    return Some(Change::Ejected);
                }
            }
        }
        None
    }
}

impl Router {
    /// It may come after the lease has ended.
    pub fn report_outcome(&self, decision: &Decision, outcome: Outcome, now: Instant) -> Option<Change> {
        let state = &mut *self.state.lock();
        let stream = &decision.stream;
        let pool = &state.pools[*state.models.get(stream.model())?];
        let peers = || pool.targets.iter().flatten().filter(|it| it.profile.role == decision.profile.role);
        let well =
            || peers().filter(|it| it.health() < Health::Ejected && it.record.ejection.is_none()).count();
        let may_eject = match outcome {
            Outcome::Failure => well() > 1,
            // One client's bad requests must not take a whole fleet out, worker by worker.
            Outcome::Doubtful => well() > peers().count().div_ceil(2),
            Outcome::Success | Outcome::LateSuccess | Outcome::Unknown => false,
        };
        state.target_of(stream)?.record.note(outcome, decision, may_eject, now)
    }
}
