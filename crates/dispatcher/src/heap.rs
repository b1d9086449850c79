//! The memory that the process may take, and giving it back, which glibc does by itself only at the top of its heap.

use std::time::{Duration, Instant};

use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

const USUAL_LIMIT: u64 = 1 << 30;
const WORTHWHILE_BYTES: usize = 1 << 20;
const WORTHWHILE_CLIENTS: usize = 64;
/// Threads that allocate wait while their part of the heap is trimmed.
const TRIM_PAUSE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(crate) struct HeapTrimmer {
    peak_bytes: usize,
    peak_clients: usize,
    trimmed: Option<Instant>,
}

impl HeapTrimmer {
    /// Trims once the index has shrunk by a quarter since its peak, or the open connections and requests by a third.
    pub(crate) fn observe(&mut self, index_bytes: usize, clients: usize, now: Instant) {
        self.peak_bytes = self.peak_bytes.max(index_bytes);
        self.peak_clients = self.peak_clients.max(clients);
        let has_shrunk = self.peak_bytes - index_bytes >= WORTHWHILE_BYTES.max(self.peak_bytes / 4)
            || self.peak_clients - clients >= WORTHWHILE_CLIENTS.max(self.peak_clients / 3);
        if has_shrunk && self.trimmed.is_none_or(|then| now - then >= TRIM_PAUSE) {
            *self = Self { peak_bytes: index_bytes, peak_clients: clients, trimmed: Some(now) };
            trim();
        }
    }
}

pub(crate) fn trim() {
    #[cfg(target_env = "gnu")]
    #[expect(unsafe_code)]
    // SAFETY: it takes the allocator's own locks, and touches only memory that is free.
    unsafe {
        libc::malloc_trim(0)
    };
}

/// 1 GiB, or so many times less than the process may have under its cgroup, if that is less.
pub fn default_limit(divisor: u64) -> usize {
    container_memory().map_or(USUAL_LIMIT, |allowed| USUAL_LIMIT.min(allowed / divisor)) as usize
}

fn container_memory() -> Option<u64> {
    let own = sysinfo::get_current_pid().ok()?;
    let mut system = System::new().ok()?;
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[own]), false, ProcessRefreshKind::nothing());
    Some(system.process(own)?.cgroup_limits()?.total_memory)
}
