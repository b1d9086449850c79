//! Another replica's snapshot, read as it arrives.

use std::io::{self, Read};
use std::time::Duration;

use futures_util::TryStreamExt;
use kvatlas_engines::HttpUrl;
use kvatlas_engines::client::root_cause;
use reqwest::{Client, Response, StatusCode};
use tokio::net::lookup_host;
use tokio::time::{Instant, timeout};
use tokio_util::io::{StreamReader, SyncIoBridge};
use tracing::info;

const TOO_SLOW: &str = "it did not come within --peer-timeout";

/// A headless Service's name has an address for each replica. They come in random order, so that
/// replicas which start together do not all ask one.
pub(super) async fn replicas_behind(peers: &[HttpUrl], patience: Duration) -> Vec<HttpUrl> {
    let look_up = |peer| async move {
        let found = timeout(patience, lookup_host((HttpUrl::host(peer), peer.port()))).await;
        let found = found.unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into()));
        let found = found.inspect_err(|cause| info!(%peer, %cause, "no replica has this name"));
        let mut replicas: Vec<_> = found.into_iter().flatten().map(|address| peer.at(address)).collect();
        fastrand::shuffle(&mut replicas);
        // A name with one address may be that of a proxy, which needs it.
        if replicas.len() == 1 { vec![peer.clone()] } else { replicas }
    };
    futures_util::future::join_all(peers.iter().map(look_up)).await.concat()
}

/// The answer must begin within `patience`, and end by `deadline`.
pub(super) async fn download(
    client: &Client,
    peer: &HttpUrl,
    token: Option<&str>,
    patience: Duration,
    deadline: Instant,
) -> Result<Box<dyn Read + Send>, String> {
    let request = client.get(peer.join("/v1/snapshot")).timeout(deadline - Instant::now());
    let request = token.into_iter().fold(request, |request, token| request.bearer_auth(token));
    let sent = timeout(patience, request.send()).await.map_err(|_| TOO_SLOW)?;
    let response = sent.map_err(|error| explain(&error))?;
    match response.status() {
        StatusCode::OK => Ok(body_of(response)),
        StatusCode::UNAUTHORIZED => Err("it refuses our --token; replicas must share one".to_owned()),
        status => Err(format!("the answer is {status}")),
    }
}

/// Blocks the thread that reads it.
fn body_of(response: Response) -> Box<dyn Read + Send> {
    let chunks = response.bytes_stream().map_err(|error| io::Error::other(explain(&error)));
    Box::new(SyncIoBridge::new(StreamReader::new(chunks)))
}

fn explain(error: &reqwest::Error) -> String {
    if error.is_timeout() && !error.is_connect() { TOO_SLOW.into() } else { root_cause(error) }
}
