//! What befalls workers and their streams. Each incident is counted, and logged unless there are too many of its kind.

use std::time::{Duration, Instant};

use parking_lot::Mutex;
use strum::{EnumCount, EnumMessage, IntoStaticStr, VariantArray};
use tracing::{info, warn};

use crate::counters::{Counters, Page};

/// For each kind, so that a flapping worker or a fleet that fails as a whole cannot drown the other lines.
const LINES_PER_PERIOD: u64 = 10;
const PERIOD: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, EnumCount, EnumMessage, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum Incident {
    #[strum(message = "the engine has restarted")]
    Restart,
    #[strum(message = "the engine's cache was reset")]
    CacheReset,
    #[strum(message = "the worker is unhealthy, and gets no requests")]
    Outage,
    #[strum(message = "the worker is healthy again")]
    Recovery,
    #[strum(message = "the worker's requests fail, so it is ejected and tried again later")]
    Ejection,
    #[strum(message = "the worker answers again, and gets its traffic back")]
    Readmission,
    #[strum(message = "the event stream is broken, and is not scored")]
    EventsBroken,
    #[strum(message = "the event stream is connected again")]
    EventsResumed,
    #[strum(message = "an answer has broken off")]
    AnswerBroken,
    #[strum(message = "a broken answer is resumed")]
    AnswerResumed,
}

impl Incident {
    fn is_good_news(self) -> bool {
        matches!(self, Self::Recovery | Self::Readmission | Self::EventsResumed | Self::AnswerResumed)
    }
}

#[derive(Debug)]
pub struct Incidents {
    counters: Counters,
    /// When the period began, and the incidents of each kind since.
    period: Mutex<(Instant, [u64; Incident::COUNT])>,
}

impl Incidents {
    pub(crate) fn new(page: &mut Page) -> Self {
        let counters =
            Counters::register(page, "incidents", "What has befallen workers and their streams", "kind");
        // An alert on an increase would miss the first of a series that begins at 1.
        Incident::VARIANTS.iter().for_each(|kind| counters.begin_at_zero(kind.into()));
        Self { counters, period: Mutex::new((Instant::now(), Default::default())) }
    }

    /// `cause` must hold nothing of a prompt.
    #[cold]
    pub fn note(&self, incident: Incident, worker: &str, rank: Option<u32>, cause: Option<&str>) {
        let kind: &str = incident.into();
        self.counters.count(kind);
        let count = {
            let count = &mut self.period.lock().1[incident as usize];
            *count += 1;
            *count
        };
        let message = incident.get_message().unwrap_or_default();
        match count <= LINES_PER_PERIOD {
            true if incident.is_good_news() => info!(incident = kind, worker, rank, "{message}"),
            true => warn!(incident = kind, worker, rank, cause, "{message}"),
            false => {}
        }
    }

    pub(crate) fn upkeep(&self, now: Instant) {
        let mut period = self.period.lock();
        if now.saturating_duration_since(period.0) < PERIOD {
            return;
        }
        let (_, counts) = std::mem::replace(&mut *period, (now, Default::default()));
        drop(period);
        for (kind, count) in Incident::VARIANTS.iter().zip(counts).filter(|it| it.1 > LINES_PER_PERIOD) {
            let (incident, count): (&str, _) = (kind.into(), count - LINES_PER_PERIOD);
            warn!(incident, count, "more such incidents of the last minute were not logged");
        }
    }
}

/// A restart may show in each rank's events and in the engine's metrics, and is still one incident.
#[derive(Debug, Default)]
pub(crate) struct Restarts {
    in_events: u64,
    in_metrics: u64,
}

impl Restarts {
    /// Takes one stream's total. Returns whether that tells of a new restart, as does the next.
    pub(crate) fn note_in_events(&mut self, total: u64) -> bool {
        let is_new = total > self.in_events.max(self.in_metrics);
        self.in_events = self.in_events.max(total);
        is_new
    }

    pub(crate) fn note_in_metrics(&mut self) -> bool {
        self.in_metrics += 1;
        self.in_metrics > self.in_events
    }
}

#[cfg(test)]
mod tests {
    use super::Restarts;

    #[test]
    fn a_restart_counts_once_wherever_it_shows_first() {
        let mut it = Restarts::default();
        assert_eq!([it.note_in_metrics(), it.note_in_events(1), it.note_in_events(1)], [true, false, false]);
        assert_eq!([it.note_in_events(2), it.note_in_metrics(), it.note_in_metrics()], [true, false, true]);
    }
}
