//! A runtime on a thread of its own.

use std::io;
use std::sync::atomic::{AtomicUsize, Ordering};

use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;

#[derive(Debug)]
pub(crate) struct Runtimes {
    /// They read the streams, and do nothing else.
    pub(crate) ingest: Vec<Handle>,
    next_ingest: AtomicUsize,
    /// Discovery, probes, Kubernetes, the store, snapshots and upkeep.
    pub(crate) control: Handle,
}

impl Runtimes {
    pub(crate) fn new(ingest: Vec<Handle>, control: Handle) -> Self {
        Self { ingest, next_ingest: 0.into(), control }
    }

    /// Each in turn.
    pub(crate) fn next_ingest(&self) -> &Handle {
        &self.ingest[self.next_ingest.fetch_add(1, Ordering::Relaxed) % self.ingest.len()]
    }
}

/// The thread and its tasks end when this is dropped.
#[derive(Debug)]
pub struct RuntimeThread {
    pub handle: Handle,
    _keep_alive: oneshot::Sender<()>,
}

impl RuntimeThread {
    pub fn start(name: String) -> io::Result<Self> {
        let (_keep_alive, released) = oneshot::channel();
        let (started, handle) = std::sync::mpsc::channel();
        // Built on its own thread, because a runtime must not be dropped inside another.
        std::thread::Builder::new().name(name).spawn(move || {
            match Builder::new_current_thread().enable_all().build() {
                Ok(runtime) => {
                    started.send(Ok(runtime.handle().clone())).unwrap_or_default();
                    runtime.block_on(released).unwrap_or_default();
                    runtime.shutdown_background();
                }
                Err(error) => started.send(Err(error)).unwrap_or_default(),
            }
        })?;
        Ok(Self { handle: handle.recv().map_err(io::Error::other)??, _keep_alive })
    }
}
