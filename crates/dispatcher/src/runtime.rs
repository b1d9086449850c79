//! A runtime on a thread of its own.

use std::cell::Cell;
use std::io;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;

/// The most that batching adds to an event's age.
const ROUND: Duration = Duration::from_millis(2);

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
        Self::with(name, Builder::new_current_thread())
    }

    /// For ingest. While events come close together, it reads them in rounds, since being woken for each batch
    /// costs more than applying it. A batch that follows a pause is still read at once.
    pub(crate) fn batching(name: String) -> io::Result<Self> {
        thread_local! {
            /// When its last wait for the sockets began and ended.
            static WAIT: Cell<(Instant, Instant)> = Cell::new((Instant::now(), Instant::now()));
        }
        let mut builder = Builder::new_current_thread();
        builder.on_thread_unpark(|| WAIT.set((WAIT.get().0, Instant::now())));
        builder.on_thread_park(|| {
            let (began, ended) = WAIT.get();
            if ended - began < ROUND {
                std::thread::sleep(ROUND.saturating_sub(ended.elapsed()));
            }
            WAIT.set((Instant::now(), ended));
        });
        Self::with(name, builder)
    }

    fn with(name: String, mut builder: Builder) -> io::Result<Self> {
        let (_keep_alive, released) = oneshot::channel();
        let (started, handle) = std::sync::mpsc::channel();
        // Built on its own thread, because a runtime must not be dropped inside another.
        std::thread::Builder::new().name(name).spawn(move || match builder.enable_all().build() {
            Ok(runtime) => {
                started.send(Ok(runtime.handle().clone())).unwrap_or_default();
                runtime.block_on(released).unwrap_or_default();
                runtime.shutdown_background();
            }
            Err(error) => started.send(Err(error)).unwrap_or_default(),
        })?;
        Ok(Self { handle: handle.recv().map_err(io::Error::other)??, _keep_alive })
    }
}
