//! Asking an engine over HTTP, within limits.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::time::Duration;

use reqwest::header::HeaderMap;
use reqwest::{Client, RequestBuilder, Response, StatusCode};
use serde::de::DeserializeOwned;
use serde_json::Value;
use thiserror::Error;

use crate::HttpUrl;
use crate::client::{io_causes, is_own_shortage, root_cause};

const MAX_ANSWER_BYTES: usize = 16 << 20;
const DRAIN_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_DRAINED_BYTES: usize = 256 << 20;

#[derive(Debug, Error)]
#[error("asking {address} failed: {cause}")]
pub struct RequestError {
    address: String,
    cause: String,
    /// `None` if no answer came.
    pub status: Option<StatusCode>,
    /// Why none came.
    pub miss: Option<Miss>,
    pub has_connected: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Miss {
    /// Nothing came back in time, or no route leads there.
    Silence,
    /// The connection was refused or closed, or the name is unknown.
    Refusal,
    OwnShortage,
}

#[derive(Clone, Copy)]
pub struct EngineApi<'a> {
    pub url: &'a HttpUrl,
    pub client: &'a Client,
}

impl EngineApi<'_> {
    /// `None` if there is no such route.
    pub async fn get(&self, route: &str) -> Result<Option<Vec<u8>>, RequestError> {
        self.read(route, self.client.get(self.url.join(route)), MAX_ANSWER_BYTES).await
    }

    /// Reads only the status. `reached` is told where the URL led, whatever the answer.
    pub async fn check(&self, route: &str, reached: impl FnOnce(SocketAddr)) -> Result<(), RequestError> {
        let sent = self.client.get(self.url.join(route)).send().await;
        let response = sent.map_err(|error| self.missed(route, &error))?;
        if let Some(address) = response.remote_addr() {
            reached(address);
        }
        match response.status() {
            StatusCode::OK => Ok(()),
            status => Err(self.failure(route, Some(status), format!("the answer is {status}"))),
        }
    }

    /// For a route whose answer is lost if it is not read.
    pub async fn drain(&self, route: &str) -> Result<Vec<u8>, RequestError> {
        let request = self.client.post(self.url.join(route)).timeout(DRAIN_TIMEOUT);
        let absent = || self.failure(route, Some(StatusCode::NOT_FOUND), "there is no such route".into());
        self.read(route, request, MAX_DRAINED_BYTES).await?.ok_or_else(absent)
    }

    async fn read(
        &self,
        route: &str,
        request: RequestBuilder,
        limit: usize,
    ) -> Result<Option<Vec<u8>>, RequestError> {
        let broken = |error: reqwest::Error| self.missed(route, &error);
        let response = request.send().await.map_err(broken)?;
        match response.status() {
            StatusCode::OK => {}
            StatusCode::NOT_FOUND => return Ok(None),
            status => return Err(self.failure(route, Some(status), format!("the answer is {status}"))),
        }
        let body = read_body(response, limit).await.map_err(broken)?;
        let too_long =
            || self.failure(route, Some(StatusCode::OK), format!("the answer is longer than {limit} bytes"));
        body.map(Some).ok_or_else(too_long)
    }

    pub(crate) async fn get_json<T: DeserializeOwned>(&self, route: &str) -> Result<Option<T>, RequestError> {
        self.get_json_as(route, HeaderMap::new()).await
    }

    pub(crate) async fn get_json_as<T: DeserializeOwned>(
        &self,
        route: &str,
        credentials: HeaderMap,
    ) -> Result<Option<T>, RequestError> {
        self.read_json(route, self.client.get(self.url.join(route)).headers(credentials)).await
    }

    pub(crate) async fn read_json<T: DeserializeOwned>(
        &self,
        route: &str,
        request: RequestBuilder,
    ) -> Result<Option<T>, RequestError> {
        // The parser's message may quote the answer at any length.
        let unreadable = |error: serde_json::Error| {
            self.failure(route, Some(StatusCode::OK), format!("{:.200}", error.to_string()))
        };
        self.read(route, request, MAX_ANSWER_BYTES)
            .await?
            .map(|body| serde_json::from_slice(&body).map_err(unreadable))
            .transpose()
    }

    /// A route that is absent or refused tells nothing. Any other failure spoils the whole answer.
    pub async fn page(&self, route: &str) -> Result<String, RequestError> {
        match self.get(route).await {
            Err(RequestError { status: Some(status), .. }) if status.is_client_error() => Ok(String::new()),
            answer => Ok(String::from_utf8_lossy(&answer?.unwrap_or_default()).into_owned()),
        }
    }

    /// The same, with null for what is not JSON.
    pub async fn json(&self, route: &str) -> Result<Value, RequestError> {
        Ok(serde_json::from_str(&self.page(route).await?).unwrap_or_default())
    }

    fn failure(&self, route: &str, status: Option<StatusCode>, cause: String) -> RequestError {
        RequestError { address: self.url.join(route), cause, status, miss: None, has_connected: true }
    }

    fn missed(&self, route: &str, error: &reqwest::Error) -> RequestError {
        let is_unroutable = io_causes(error)
            .any(|it| matches!(it.kind(), ErrorKind::HostUnreachable | ErrorKind::NetworkUnreachable));
        let miss = match is_own_shortage(error) {
            true => Miss::OwnShortage,
            false if error.is_timeout() || is_unroutable => Miss::Silence,
            false => Miss::Refusal,
        };
        let has_connected = !error.is_connect();
        RequestError { miss: Some(miss), has_connected, ..self.failure(route, None, root_cause(error)) }
    }
}

/// `None` if it is longer than `limit`.
pub async fn read_body(mut response: Response, limit: usize) -> reqwest::Result<Option<Vec<u8>>> {
    let mut body = Vec::new();
    while body.len() <= limit
        && let Some(chunk) = response.chunk().await?
    {
        body.extend_from_slice(&chunk);
    }
    Ok(Some(body).filter(|body| body.len() <= limit))
}
