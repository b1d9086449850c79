//! What becomes of a request once it is booked, whether a ticket or a caller of the API tells it.

use std::time::Instant;

use kvatlas_capture::{Lengths, Recorder};
use kvatlas_route::{Change, Decision, Ending, Forecast, LeaseId, Outcome};

use crate::incidents::Incident;
use crate::registry::Registry;
use crate::reuse::Reuse;

impl Registry {
    pub fn first_token(&self, lease: LeaseId) {
        let now = Instant::now();
        self.router.first_token(lease, now);
        self.recorder_of(lease).inspect(|it| it.first_token(lease.number(), now));
        self.call_waiters();
    }

    /// Takes what the engine says of a request, and counts it against any forecast.
    pub fn compare(&self, lease: LeaseId, forecast: Option<(&str, Forecast)>, told: Lengths) {
        self.recorder_of(lease).inspect(|it| it.lengths(lease.number(), told));
        if let Some((worker, forecast)) =
            forecast.filter(|_| told.prompt_tokens.or(told.cached_tokens).is_some())
        {
            let (request, now) =
                (Reuse::of_request(forecast, told.prompt_tokens, told.cached_tokens), Instant::now());
            self.get(worker).inspect(|worker| worker.reuse.lock().add(request, now));
            self.history.lock().reuse.add(request, now);
        }
    }

    pub fn release(&self, lease: LeaseId, ending: Ending) {
        let now = Instant::now();
        self.router.release(lease, ending, now);
        self.recorder_of(lease).inspect(|it| it.end(lease.number(), ending == Ending::Served, now));
        self.call_waiters();
    }

    pub fn report_outcome(&self, decision: &Decision, outcome: Outcome) {
        let incident = match self.router.report_outcome(decision, outcome, Instant::now()) {
            Some(Change::Ejected) => Incident::Ejection,
            Some(Change::Readmitted) => Incident::Readmission,
            None => return,
        };
        self.incidents.note(incident, decision.stream.worker(), Some(decision.stream.rank()), None);
    }

    /// Another replica's lease may have the number of one of ours.
    fn recorder_of(&self, lease: LeaseId) -> Option<&Recorder> {
        self.recorder.as_deref().filter(|_| self.router.has_given(lease))
    }
}
