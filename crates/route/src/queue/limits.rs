//! Which request is refused when too many wait.

use std::collections::{BTreeMap, BTreeSet};

use super::WaiterId;
use crate::FlowKey;

/// For all pools together.
#[derive(Clone, Copy, Debug)]
pub struct QueueLimits {
    pub requests: usize,
    pub bytes: usize,
}

/// A flow, and the pool for which its request first waited.
pub(super) type BacklogKey = (FlowKey, usize);

#[derive(Debug, Default)]
struct Backlog {
    waiters: BTreeSet<WaiterId>,
    bytes: usize,
}

#[derive(Debug, Default)]
pub(super) struct Backlogs {
    all: BTreeMap<BacklogKey, Backlog>,
    requests: usize,
    bytes: usize,
}

impl Backlogs {
    pub(super) fn add(&mut self, key: BacklogKey, id: WaiterId, bytes: usize) {
        let backlog = self.all.entry(key).or_default();
        backlog.waiters.insert(id);
        backlog.bytes += bytes;
        self.requests += 1;
        self.bytes += bytes;
    }

    /// It does nothing for one that is not counted.
    pub(super) fn remove(&mut self, key: &BacklogKey, id: WaiterId, bytes: usize) {
        let Some(backlog) = self.all.get_mut(key) else { return };
        if backlog.waiters.remove(&id) {
            backlog.bytes -= bytes;
            self.requests -= 1;
            self.bytes -= bytes;
        }
        if backlog.waiters.is_empty() {
            self.all.remove(key);
        }
    }

    /// Past a limit, the latest request of the largest backlog in the lowest class.
    pub(super) fn excess(&self, limits: QueueLimits) -> Option<WaiterId> {
        let lacks_bytes = self.bytes > limits.bytes;
        let (lowest, _) =
            self.all.keys().next().filter(|_| lacks_bytes || self.requests > limits.requests)?;
        let backlogs = self.all.iter().take_while(|((flow, _), _)| flow.priority == lowest.priority);
        let size = |it: &Backlog| if lacks_bytes { it.bytes } else { it.waiters.len() };
        backlogs.filter_map(|(_, it)| Some((size(it), *it.waiters.last()?))).max().map(|(_, id)| id)
    }
}
