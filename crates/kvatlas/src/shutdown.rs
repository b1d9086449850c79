//! The signals that end the process.

use std::io;

use tokio::signal::unix::{SignalKind, signal};

/// Ready at SIGTERM or SIGINT. They are caught from this call on, not from the first poll.
pub(crate) fn requested() -> io::Result<impl Future<Output = ()>> {
    // Once it has a handler, a file that outgrows `ulimit -f` fails as on a full disk, and the process lives.
    drop(signal(SignalKind::from_raw(libc::SIGXFSZ))?);
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}
