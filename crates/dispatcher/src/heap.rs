//! The memory that the process may take, and giving it back, which glibc does by itself only at the top of its heap.

use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

const USUAL_LIMIT: u64 = 1 << 30;
const WORTHWHILE_BYTES: usize = 1 << 20;

#[derive(Default)]
pub(crate) struct HeapTrimmer {
    peak: usize,
}

impl HeapTrimmer {
    /// Trims once the index has shrunk by a quarter since its peak.
    pub(crate) fn observe(&mut self, index_bytes: usize) {
        self.peak = self.peak.max(index_bytes);
        if self.peak - index_bytes >= WORTHWHILE_BYTES.max(self.peak / 4) {
            self.peak = index_bytes;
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
