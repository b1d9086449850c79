//! Another replica's snapshot, read as it arrives.

use std::io::{self, Read};
use std::time::Duration;

use bytes::{Buf, Bytes};
use kvatlas_engines::HttpUrl;
use kvatlas_engines::url::root_cause;
use reqwest::{Client, Response, StatusCode};
use tokio::net::lookup_host;
use tokio::runtime::Handle;
use tokio::time::{Instant, timeout, timeout_at};
use tracing::info;

const TOO_SLOW: &str = "it did not come within --peer-timeout";

/// Blocks the thread that reads it.
pub(super) struct Download {
    response: Response,
    chunk: Bytes,
    deadline: Instant,
    runtime: Handle,
}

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
) -> Result<Download, String> {
    let request = client.get(peer.join("/v1/snapshot"));
    let request = token.into_iter().fold(request, |request, token| request.bearer_auth(token));
    let sent = timeout(patience, request.send()).await.map_err(|_| TOO_SLOW)?;
    let response = sent.map_err(|error| root_cause(&error))?;
    match response.status() {
        StatusCode::OK => {
            Ok(Download { response, chunk: Bytes::new(), deadline, runtime: Handle::current() })
        }
        StatusCode::UNAUTHORIZED => Err("it refuses our --token; replicas must share one".to_owned()),
        status => Err(format!("the answer is {status}")),
    }
}

impl Read for Download {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.chunk.is_empty() {
            let next =
                self.runtime.block_on(async { timeout_at(self.deadline, self.response.chunk()).await });
            match next.map_err(|_| io::Error::other(TOO_SLOW))? {
                Ok(Some(chunk)) => self.chunk = chunk,
                Ok(None) => return Ok(0),
                Err(error) => return Err(io::Error::other(root_cause(&error))),
            }
        }
        (&mut self.chunk).reader().read(buffer)
    }
}
