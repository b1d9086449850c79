//! Signs that a worker is alive and at work, by which a long answer is told from a hung one.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::worker::Worker;

/// After so long without a waiting request, earlier waits say nothing of the worker.
const WAITS_ARE_REMEMBERED: Duration = Duration::from_secs(30);

#[derive(Debug)]
pub(crate) struct Activity {
    origin: Instant,
    /// Of its last token, answer, event or change in its counters, since `origin`.
    progress_millis: AtomicU64,
    /// A sum of its streams' sequence numbers.
    batches: AtomicU64,
    /// When requests began to wait for it, and when one was last seen to.
    waits: Mutex<Option<(Instant, Instant)>>,
    /// Its load has a counter that has been seen to move while it computes.
    pub(crate) tells_progress: AtomicBool,
    /// Its probes get no reply of any kind, not even a refusal.
    pub(crate) is_silent: AtomicBool,
}

impl Default for Activity {
    fn default() -> Self {
        Self {
            origin: Instant::now(),
            progress_millis: 0.into(),
            batches: 0.into(),
            waits: Mutex::default(),
            tells_progress: false.into(),
            is_silent: false.into(),
        }
    }
}

impl Activity {
    pub(crate) fn note_progress(&self, now: Instant) {
        let millis = now.saturating_duration_since(self.origin).as_millis() as u64;
        self.progress_millis.fetch_max(millis, Ordering::Relaxed);
    }

    /// Returns since when it has had waiting requests, although their clients may have given up one after another.
    pub(crate) fn note_wait(&self, since: Instant, now: Instant) -> Instant {
        let mut waits = self.waits.lock();
        let earlier = waits.filter(|&(_, seen)| now.saturating_duration_since(seen) < WAITS_ARE_REMEMBERED);
        waits.insert((earlier.map_or(since, |(began, _)| began.min(since)), now)).0
    }
}

impl Worker {
    /// A batch of events counts from when it is noticed here, so that ingest has nothing to note.
    pub(crate) fn last_progress(&self) -> Instant {
        let activity = &self.activity;
        let numbers = self.streams().into_iter().filter_map(|it| it.report().last_seq);
        let batches = numbers.fold(0, |sum: u64, seq| sum.wrapping_add(seq).wrapping_add(1));
        if activity.batches.swap(batches, Ordering::Relaxed) != batches {
            activity.note_progress(Instant::now());
        }
        activity.origin + Duration::from_millis(activity.progress_millis.load(Ordering::Relaxed))
    }
}
