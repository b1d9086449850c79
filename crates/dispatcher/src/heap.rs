//! Giving freed memory back to the system, which glibc does by itself only at the top of its heap.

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
            #[cfg(target_env = "gnu")]
            #[expect(unsafe_code)]
            // SAFETY: it takes the allocator's own locks, and touches only memory that is free.
            unsafe {
                libc::malloc_trim(0)
            };
        }
    }
}
