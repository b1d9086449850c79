//! The tree's lock.

use parking_lot::{RwLock, RwLockReadGuard, RwLockWriteGuard};

/// Some tens of microseconds, which is longer than either side holds the lock.
const SPINS: usize = 1000;

/// Spins before it sleeps. A writer that sleeps also keeps new readers out until it has woken, which
/// takes far longer than the reader that it waited for.
#[derive(Debug, Default)]
pub(crate) struct BriefLock<T>(RwLock<T>);

impl<T> BriefLock<T> {
    #[inline]
    pub(crate) fn read(&self) -> RwLockReadGuard<'_, T> {
        self.0.try_read().or_else(|| spin(|| self.0.try_read())).unwrap_or_else(|| self.0.read())
    }

    #[inline]
    pub(crate) fn write(&self) -> RwLockWriteGuard<'_, T> {
        let try_write = || if self.0.is_locked() { None } else { self.0.try_write() };
        self.0.try_write().or_else(|| spin(try_write)).unwrap_or_else(|| self.0.write())
    }
}

#[cold]
fn spin<G>(attempt: impl Fn() -> Option<G>) -> Option<G> {
    (0..SPINS).find_map(|_| {
        std::hint::spin_loop();
        attempt()
    })
}
