//! The thread that checks hashes.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::time::Duration;

use kvatlas_hash::Backend;
use tracing::warn;

use crate::registry::Registry;

/// How long stores gather into one batch.
const BATCH_DEADLINE: Duration = Duration::from_millis(100);

/// What the back end has done so far.
#[derive(Clone, Copy, Debug, Default)]
pub struct HashingTotals {
    pub cpu_blocks: u64,
    pub gpu_blocks: u64,
    pub device_errors: u64,
}

/// The thread ends when the result is dropped.
pub(crate) fn start(registry: Arc<Registry>, backend: Backend) -> io::Result<Sender<()>> {
    let (keep_alive, released) = channel();
    let mut verifier = registry.fleet.verifier(backend);
    std::thread::Builder::new().name("verify".into()).spawn(move || {
        while released.recv_timeout(BATCH_DEADLINE) == Err(RecvTimeoutError::Timeout) {
            match catch_unwind(AssertUnwindSafe(|| verifier.drain())) {
                Ok(true) => log_mismatches(&registry),
                Ok(false) => {}
                Err(_) => registry.supervisor.note_failure("verification"),
            }
            let Backend { cpu_blocks, gpu_blocks, device_errors, .. } = verifier.backend;
            *registry.hashing.lock() = HashingTotals { cpu_blocks, gpu_blocks, device_errors };
        }
    })?;
    Ok(keep_alive)
}

fn log_mismatches(registry: &Registry) {
    let slots = registry.workers().into_iter().flat_map(|worker| worker.view().slots.into_values());
    let mut flagged: Vec<_> = slots.filter(|slot| slot.stream.report().hashes.mismatched > 0).collect();
    flagged.dedup_by(|slot, before| slot.stream.worker() == before.stream.worker());
    let workers: Vec<_> = flagged.iter().take(20).map(|slot| slot.stream.worker()).collect();
    warn!(?workers, "some block hashes do not follow from their tokens; run kvatlas doctor");
}
