//! What the failed attempts of one request say of their workers.

use std::sync::Arc;

use kvatlas_dispatcher::registry::Registry;
use kvatlas_route::{Decision, Outcome};
use kvatlas_wire::Fault;

pub(super) struct Blame {
    registry: Arc<Registry>,
    /// The request is not sent to these again.
    shunned: Vec<String>,
    /// Either of a pair may be why its transfer failed. They are taken again, in this order, if there are no others.
    suspects: Vec<String>,
    /// Attempts that ended in an error which the request itself may have caused.
    undecided: Vec<Decision>,
}

impl Blame {
    pub(super) fn new(registry: Arc<Registry>) -> Self {
        Self { registry, shunned: Vec::new(), suspects: Vec::new(), undecided: Vec::new() }
    }

    pub(super) fn suspects(&self) -> usize {
        self.suspects.len()
    }

    /// Whether a worker may have the next attempt, if the first suspects are `spared`.
    pub(super) fn admits(&self, worker: &str, spared: usize) -> bool {
        self.shunned.iter().chain(&self.suspects[spared..]).all(|it| it != worker)
    }

    /// `partner` is the worker that prefilled for it.
    pub(super) fn avoid(&mut self, worker: String, partner: Option<String>, fault: Fault) {
        match partner {
            Some(partner) if fault == Fault::Failed && partner != worker => {
                let pair = [worker, partner];
                pair.iter().filter_map(|name| self.registry.get(name)).for_each(|it| it.doubt_identity());
                self.suspects.extend(pair);
            }
            _ => self.shunned.push(worker),
        }
    }

    pub(super) fn judge(&mut self, decision: Decision, fault: Fault) {
        match fault {
            Fault::Broken | Fault::Malformed | Fault::Stalled => {
                self.registry.report_outcome(&decision, Outcome::Failure)
            }
            Fault::Failed | Fault::Unavailable | Fault::TimedOut => self.undecided.push(decision),
            _ => self.registry.report_outcome(&decision, Outcome::Unknown),
        }
    }

    /// Another worker is answering, so the request was not at fault.
    pub(super) fn confirm(&mut self) {
        for decision in self.undecided.drain(..) {
            let is_one_of_a_pair = self.suspects.iter().any(|it| it == decision.stream.worker());
            self.registry.report_outcome(
                &decision,
                if is_one_of_a_pair { Outcome::Doubtful } else { Outcome::Failure },
            );
        }
    }
}

impl Drop for Blame {
    fn drop(&mut self) {
        // An error that several workers gave is the request's own.
        let outcome = if self.undecided.len() == 1 { Outcome::Doubtful } else { Outcome::Unknown };
        self.undecided.iter().for_each(|decision| self.registry.report_outcome(decision, outcome));
    }
}
