//! `GET /idlez`, by which a gateway's pod can wait for its requests before it stops.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::extract::{Query, State};
use axum::http::Uri;
use serde::Deserialize;
use utoipa::IntoParams;

use super::Shared;
use crate::error::{ApiError, Code};

const LOOK_INTERVAL: Duration = Duration::from_millis(250);
/// The route needs no token, so its callers must not be able to take the API's connections.
pub(super) const MAX_AT_ONCE: usize = 16;

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct Quiet {
    /// For how long no request must have been under way. By default 20, and at most 255.
    seconds: Option<u8>,
}

/// Wait until the proxy and the picker have had no request for a while. Health checks do not count.
#[utoipa::path(get, path = "/idlez", security(()), params(Quiet), responses((status = 200, description = "It is idle"), ApiError))]
pub(super) async fn idlez(State(shared): State<Arc<Shared>>, uri: Uri) -> Result<&'static str, ApiError> {
    let Query(Quiet { seconds }) =
        Query::try_from_uri(&uri).map_err(|error| Code::InvalidRequest.with(error))?;
    let _place = shared
        .idle_waits
        .try_acquire()
        .map_err(|_| Code::Overloaded.with("too many callers wait already"))?;
    let quiet = Duration::from_secs(seconds.unwrap_or(20).into());
    let (mut since, mut before) = (Instant::now(), None);
    loop {
        let requests = shared.traffic.idle_after();
        if std::mem::replace(&mut before, requests) != requests || requests.is_none() {
            since = Instant::now();
        } else if since.elapsed() >= quiet {
            return Ok("ok\n");
        }
        tokio::time::sleep(LOOK_INTERVAL).await;
    }
}
