//! Giving streams their signals, and telling operators what comes of them.

use std::time::Instant;

use kvatlas_events::{Signal, Wants};
use kvatlas_fleet::{CacheLoss, State, Stream};
use tracing::{debug, info, warn};

use crate::incidents::Incident;
use crate::registry::Registry;

impl Registry {
    #[inline]
    pub(crate) fn deliver(&self, stream: &Stream, signal: Signal, now: Instant) -> Wants {
        let before = stream.state();
        let wants = self.fleet.handle(stream, signal, now);
        if stream.state() != before {
            self.note_state(stream, before);
        }
        wants
    }

    #[cold]
    fn note_state(&self, stream: &Stream, before: State) {
        let report = stream.report();
        let (worker, rank, state, cause) = (stream.worker(), report.rank, report.state.name(), report.error);
        match (before, report.state) {
            (_, State::Down) => {
                // An engine that dies closes its event sockets.
                self.get(worker).inspect(|worker| worker.check_now.notify_one());
                self.incidents.note(Incident::EventsBroken, worker, Some(rank), cause.as_deref())
            }
            (State::Down, _) => self.incidents.note(Incident::EventsResumed, worker, Some(rank), None),
            (_, State::Partial) => warn!(worker, rank, state, cause, "the stream's scores are lower bounds"),
            (State::Connecting, _) => info!(worker, rank, state, "the stream is connected"),
            // A lossy link goes through these all the time.
            _ => debug!(worker, rank, state, "the stream is replaying or has caught up"),
        }
    }

    pub(crate) fn note_cache_loss(&self, CacheLoss { stream, restarts, new_resets }: CacheLoss) {
        let name = stream.worker();
        if self.get(name).is_some_and(|worker| worker.restarts.lock().note_in_events(restarts)) {
            self.incidents.note(Incident::Restart, name, None, None);
        }
        (0..new_resets)
            .for_each(|_| self.incidents.note(Incident::CacheReset, name, Some(stream.rank()), None));
    }
}
