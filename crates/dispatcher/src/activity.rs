//! Signs that a worker is alive and at work, by which a long answer is told from a hung one.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

#[derive(Debug)]
pub(crate) struct Activity {
    origin: Instant,
    /// Of its last token, event or change in its counters, since `origin`.
    progress_millis: AtomicU64,
    /// Its load has a counter that moves while it computes.
    pub(crate) tells_progress: AtomicBool,
    /// Its probes get no reply of any kind, not even a refusal.
    pub(crate) is_silent: AtomicBool,
}

impl Default for Activity {
    fn default() -> Self {
        Self {
            origin: Instant::now(),
            progress_millis: 0.into(),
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

    pub(crate) fn last_progress(&self) -> Instant {
        self.origin + Duration::from_millis(self.progress_millis.load(Ordering::Relaxed))
    }
}
