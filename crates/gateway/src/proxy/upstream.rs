//! Connections to workers.
//!
//! Each thread keeps its own, so that a request never changes threads. Dropping a reply before
//! its end closes the connection, which is how engines learn that a request is cancelled.

use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::header::{self, HeaderMap, HeaderValue};
use hyper::http::response::Parts;
use hyper::{Method, Request};
use hyper_timeout::TimeoutConnector;
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use kvatlas_engines::url::{CONNECT_TIMEOUT, root_cause};
use kvatlas_openai::{Failure, Fault};

/// Engines close an idle connection after 5 s.
const IDLE_LIMIT: Duration = Duration::from_secs(2);
const MAX_WHOLE_BYTES: usize = 256 << 20;

thread_local! {
    static CLIENT: Client<TimeoutConnector<HttpConnector>, Full<Bytes>> = {
        let mut connector = HttpConnector::new();
        connector.set_nodelay(true);
        // The connector's own limit would leave out the lookup of the name.
        let mut connector = TimeoutConnector::new(connector);
        connector.set_connect_timeout(Some(CONNECT_TIMEOUT));
        let mut builder = Client::builder(TokioExecutor::new());
        builder.pool_idle_timeout(IDLE_LIMIT).pool_timer(TokioTimer::new()).build(connector)
    };
}

pub(super) struct Call<'a> {
    pub(super) url: &'a str,
    pub(super) method: Method,
    pub(super) path: &'a str,
    pub(super) headers: &'a HeaderMap,
    pub(super) rank: Option<u32>,
    pub(super) body: Bytes,
}

impl Call<'_> {
    pub(super) async fn send(self) -> Result<(Parts, Reply), Failure> {
        let mut request = Request::new(Full::new(self.body));
        *request.method_mut() = self.method;
        *request.uri_mut() =
            [self.url, self.path].concat().try_into().map_err(|error| Fault::Unreachable.with(error))?;
        *request.headers_mut() = self.headers.clone();
        request.headers_mut().remove(header::HOST);
        request.headers_mut().extend(self.rank.map(|rank| (super::headers::RANK, HeaderValue::from(rank))));
        let response = CLIENT.with(|client| client.request(request)).await.map_err(|error| {
            if error.is_connect() { Fault::Unreachable } else { Fault::Broken }.with(root_cause(&error))
        })?;
        let (head, body) = response.into_parts();
        Ok((head, Reply(body)))
    }
}

pub(super) struct Reply(Incoming);

impl Reply {
    /// `None` at its end.
    pub(super) async fn next(&mut self) -> Result<Option<Bytes>, Failure> {
        while let Some(frame) = self.0.frame().await {
            if let Ok(data) = frame.map_err(|error| Fault::Broken.with(root_cause(&error)))?.into_data() {
                return Ok(Some(data));
            }
        }
        Ok(None)
    }

    pub(super) async fn whole(mut self) -> Result<Bytes, Failure> {
        let (first, mut joined) = (self.next().await?.unwrap_or_default(), Vec::new());
        while let Some(data) = self.next().await? {
            if joined.is_empty() {
                joined.extend_from_slice(&first);
            }
            joined.extend_from_slice(&data);
            if joined.len() > MAX_WHOLE_BYTES {
                return Err(
                    Fault::Malformed.with(format!("the answer is longer than {MAX_WHOLE_BYTES} bytes"))
                );
            }
        }
        Ok(if joined.is_empty() { first } else { joined.into() })
    }
}
