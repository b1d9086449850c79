//! The signals that end the process.

use std::io;

use tokio::signal::unix::{SignalKind, signal};

/// Ready at SIGTERM or SIGINT. They are caught from this call on, not from the first poll.
pub(crate) fn requested() -> io::Result<impl Future<Output = ()>> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}
