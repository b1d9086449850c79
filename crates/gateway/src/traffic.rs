//! Whether the proxy and the picker have requests. A lease may end before its request does, so leases do not tell.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

/// Balancers go on asking for these while a pod drains.
pub(crate) const HEALTH_PATHS: [&str; 4] = ["/health", "/ping", "/health_generate", "/ready"];

#[derive(Default)]
pub(crate) struct Traffic {
    begun: AtomicU64,
    ended: AtomicU64,
}

/// A request is under way until this is dropped.
pub(crate) struct UnderWay(Arc<Traffic>);

impl Traffic {
    pub(crate) fn begin(self: &Arc<Self>) -> UnderWay {
        self.begun.fetch_add(1, SeqCst);
        UnderWay(self.clone())
    }

    /// How many requests there have been, if all have ended.
    pub(crate) fn idle_after(&self) -> Option<u64> {
        Some(self.ended.load(SeqCst)).filter(|&ended| ended == self.begun.load(SeqCst))
    }
}

impl Drop for UnderWay {
    fn drop(&mut self) {
        self.0.ended.fetch_add(1, SeqCst);
    }
}
