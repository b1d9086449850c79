//! `GET /v1/snapshot`, from which other replicas start.

use std::io::{self, BufWriter, Write};
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::State;
use axum::http::header;
use axum::response::IntoResponse;
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tracing::warn;

use super::Shared;
use crate::error::{ApiError, Code};

pub(super) const MAX_AT_ONCE: usize = 4;
const CHUNK_BYTES: usize = 64 << 10;
const QUEUED_CHUNKS: usize = 4;
/// A reader that takes nothing for this long is given up.
const STALL_TIMEOUT: Duration = Duration::from_secs(30);

/// Stream a snapshot.
#[utoipa::path(get, path = "/v1/snapshot",
    responses((status = 200, description = "As in a state folder", content_type = "application/octet-stream"), ApiError))]
pub(super) async fn snapshot(State(shared): State<Arc<Shared>>) -> Result<impl IntoResponse, ApiError> {
    shared.require_warm()?;
    let busy = |_| Code::Overloaded.with(format!("{MAX_AT_ONCE} snapshots are being sent already"));
    let turn = shared.snapshots.clone().try_acquire_owned().map_err(busy)?;
    let (chunks, mut queue) = mpsc::channel(QUEUED_CHUNKS);
    let output = BufWriter::with_capacity(CHUNK_BYTES, Upload { chunks, runtime: Handle::current() });
    tokio::task::spawn_blocking(move || {
        // The reader notices too, since the end marker is missing.
        if let Err(error) = kvatlas_dispatcher::snapshots::save(&shared.registry, output) {
            warn!(%error, "a snapshot was not sent whole");
        }
        drop(turn);
    });
    let stream = futures_util::stream::poll_fn(move |context| queue.poll_recv(context));
    Ok(([(header::CONTENT_TYPE, "application/octet-stream")], Body::from_stream(stream)))
}

struct Upload {
    chunks: mpsc::Sender<io::Result<Vec<u8>>>,
    runtime: Handle,
}

impl Write for Upload {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let chunk = &bytes[..bytes.len().min(CHUNK_BYTES)];
        let sent = self.runtime.block_on(self.chunks.send_timeout(Ok(chunk.to_vec()), STALL_TIMEOUT));
        sent.map(|()| chunk.len()).map_err(|_| io::Error::other("its reader has left or stalled"))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
