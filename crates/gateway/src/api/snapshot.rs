//! `GET /v1/snapshot`, from which other replicas start.

use std::io::BufWriter;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use axum::http::header;
use axum::response::IntoResponse;
use tokio_util::io::{ReaderStream, SyncIoBridge};
use tracing::warn;

use super::Shared;
use crate::error::{ApiError, Code};

pub(super) const MAX_AT_ONCE: usize = 4;
const CHUNK_BYTES: usize = 64 << 10;

/// Stream a snapshot.
#[utoipa::path(get, path = "/v1/snapshot",
    responses((status = 200, description = "As in a state folder", content_type = "application/octet-stream"), ApiError))]
pub(super) async fn snapshot(State(shared): State<Arc<Shared>>) -> Result<impl IntoResponse, ApiError> {
    shared.registry.readiness.is_restored().then_some(()).ok_or_else(ApiError::warming_up)?;
    let busy = |_| Code::Overloaded.with(format!("{MAX_AT_ONCE} snapshots are being sent already"));
    let turn = shared.snapshots.clone().try_acquire_owned().map_err(busy)?;
    // The connection's own time limit gives up a reader that takes nothing.
    let (writer, reader) = tokio::io::duplex(4 * CHUNK_BYTES);
    let output = BufWriter::with_capacity(CHUNK_BYTES, SyncIoBridge::new(writer));
    tokio::task::spawn_blocking(move || {
        // The reader notices too, since the end marker is missing.
        if let Err(error) = kvatlas_dispatcher::snapshots::save(&shared.registry, output) {
            warn!(%error, "a snapshot was not sent whole");
        }
        drop(turn);
    });
    let body = Body::from_stream(ReaderStream::with_capacity(reader, CHUNK_BYTES));
    Ok(([(header::CONTENT_TYPE, "application/octet-stream")], body))
}
