//! The signals that end the process.

use std::io;

use tokio::signal::unix::{Signal, SignalKind, signal};

#[derive(PartialEq, Eq)]
pub(crate) enum Request {
    Terminate,
    Interrupt,
}

pub(crate) struct Signals {
    terminate: Signal,
    interrupt: Signal,
}

impl Signals {
    /// They are caught from this call on.
    pub(crate) fn catch() -> io::Result<Self> {
        // Once it has a handler, a file that outgrows `ulimit -f` fails as on a full disk, and the process lives.
        drop(signal(SignalKind::from_raw(libc::SIGXFSZ))?);
        Ok(Self { terminate: signal(SignalKind::terminate())?, interrupt: signal(SignalKind::interrupt())? })
    }

    pub(crate) async fn next(&mut self) -> Request {
        tokio::select! {
            _ = self.terminate.recv() => Request::Terminate,
            _ = self.interrupt.recv() => Request::Interrupt,
        }
    }
}

/// Ready at the first of them.
pub(crate) fn requested() -> io::Result<impl Future<Output = ()>> {
    let mut signals = Signals::catch()?;
    Ok(async move { _ = signals.next().await })
}
