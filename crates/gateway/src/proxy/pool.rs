//! Connections to workers.
//!
//! Each thread keeps its own, so that a request never changes threads and takes no lock. Dropping a reply before its
//! end closes the connection, which is how engines learn that a request is cancelled.

use std::cell::RefCell;
use std::collections::HashMap;
use std::error::Error;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::client::conn::http1::{self, SendRequest};
use hyper::header::{self, HeaderMap, HeaderValue};
use hyper::http::response::Parts;
use hyper::{Method, Request, Uri};
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::connect::HttpConnector;
use kvatlas_engines::client::{CONNECT_TIMEOUT, IDLE_LIMIT, is_own_shortage, root_cause};
use kvatlas_wire::{Failure, Fault};
use tokio::task::AbortHandle;
use tokio::time::{Instant, sleep, timeout};
use tokio_rustls::rustls::ClientConfig;
use tower::Service;

use super::headers;

/// A machine that has lost power closes no connection, and may no longer be probed. TCP notices after four of these.
const KEEPALIVE: Duration = Duration::from_secs(4);
const KEEPALIVE_RETRIES: u32 = 3;
const READ_BUFFER_BYTES: usize = 64 << 10;

/// By the worker's URL.
type IdleConnections = HashMap<String, Vec<(Connection, Instant)>>;

thread_local! {
    /// `None` while no task looks after them.
    static IDLE: RefCell<Option<IdleConnections>> = RefCell::default();
}

pub(super) struct Pool(HttpsConnector<HttpConnector>);

pub(super) struct Call<'a> {
    pub(super) method: Method,
    /// The worker's.
    pub(super) url: &'a str,
    /// With its query.
    pub(super) path: &'a str,
    pub(super) headers: HeaderMap,
    pub(super) body: Bytes,
}

struct Connection {
    sender: SendRequest<Full<Bytes>>,
    task: AbortHandle,
    url: String,
    host: HeaderValue,
    /// The path that the worker's routes are under.
    prefix: String,
}

impl Pool {
    pub(super) fn new(tls: ClientConfig) -> Self {
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_keepalive(Some(KEEPALIVE));
        tcp.set_keepalive_interval(Some(KEEPALIVE));
        tcp.set_keepalive_retries(Some(KEEPALIVE_RETRIES));
        Self(
            HttpsConnectorBuilder::new()
                .with_tls_config(tls)
                .https_or_http()
                .enable_http1()
                .wrap_connector(tcp),
        )
    }

    /// The head is as a client may get it.
    pub(super) async fn send(&self, call: Call<'_>) -> Result<(Parts, Reply), Failure> {
        let mut request = Request::new(Full::new(call.body));
        *request.method_mut() = call.method;
        *request.headers_mut() = call.headers;
        loop {
            let (mut connection, is_new) = match take_idle(call.url) {
                Some(connection) => (connection, false),
                None => (
                    Box::pin(self.connect(call.url)).await.map_err(|it| failure(Fault::Unreachable, &*it))?,
                    true,
                ),
            };
            let path = [&connection.prefix, call.path].concat();
            *request.uri_mut() = path.try_into().map_err(|error| Fault::Refused.with(error))?;
            request.headers_mut().insert(header::HOST, connection.host.clone());
            // If it has closed, sending gives the request back.
            connection.sender.ready().await.unwrap_or_default();
            let mut error = match connection.sender.try_send_request(request).await {
                Ok(response) => {
                    let (theirs, body) = response.into_parts();
                    let (mut head, ()) = hyper::Response::new(()).into_parts();
                    head.status = theirs.status;
                    head.headers = headers::for_client(theirs.headers);
                    return Ok((head, Reply { body, connection: Some(connection) }));
                }
                Err(error) => error,
            };
            request = match error.take_message() {
                Some(_) if is_new => return Err(Fault::Unreachable.with("it closed the connection at once")),
                Some(unsent) => unsent,
                None => return Err(failure(Fault::Broken, &error.into_error())),
            };
        }
    }

    async fn connect(&self, url: &str) -> Result<Connection, Box<dyn Error + Send + Sync>> {
        let uri: Uri = url.parse()?;
        let host = uri.authority().map_or("", |it| it.as_str()).parse()?;
        let prefix = uri.path().trim_end_matches('/').into();
        let socket = timeout(CONNECT_TIMEOUT, self.0.clone().call(uri)).await??;
        let (sender, driver) =
            http1::Builder::new().max_buf_size(READ_BUFFER_BYTES).handshake(socket).await?;
        Ok(Connection { sender, task: tokio::spawn(driver).abort_handle(), url: url.into(), host, prefix })
    }
}

fn failure(fault: Fault, error: &(dyn Error + 'static)) -> Failure {
    if is_own_shortage(error) { Fault::Overloaded } else { fault }.with(root_cause(error))
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.task.abort();
    }
}

fn take_idle(url: &str) -> Option<Connection> {
    IDLE.with_borrow_mut(|idle| {
        let all = idle.as_mut()?.get_mut(url)?;
        std::iter::from_fn(|| all.pop()).map(|(connection, _)| connection).find(|it| !it.sender.is_closed())
    })
}

fn keep_idle(connection: Connection) {
    IDLE.with_borrow_mut(|idle| {
        let idle = idle.get_or_insert_with(|| {
            tokio::spawn(close_idle_connections());
            HashMap::new()
        });
        match idle.get_mut(&connection.url) {
            Some(all) => all.push((connection, Instant::now())),
            None => drop(idle.insert(connection.url.clone(), vec![(connection, Instant::now())])),
        }
    });
}

async fn close_idle_connections() {
    let sweep = |idle: &mut IdleConnections| {
        idle.values_mut().for_each(|all| all.retain(|(_, since)| since.elapsed() < IDLE_LIMIT));
        idle.retain(|_, all| !all.is_empty());
        idle.is_empty()
    };
    while IDLE.with_borrow_mut(|idle| idle.take_if(sweep).is_none()) {
        sleep(IDLE_LIMIT / 2).await;
    }
}

pub(super) struct Reply {
    body: Incoming,
    connection: Option<Connection>,
}

impl Reply {
    /// `None` at its end.
    pub(super) async fn next(&mut self) -> Result<Option<Bytes>, Failure> {
        while let Some(frame) = self.body.frame().await {
            if let Ok(data) = frame.map_err(|error| failure(Fault::Broken, &error))?.into_data() {
                return Ok(Some(data));
            }
        }
        self.connection.take().into_iter().for_each(keep_idle);
        Ok(None)
    }

    /// Reads it to its end, so that the connection can be used again.
    pub(super) async fn discard(mut self) -> Result<(), Failure> {
        while self.next().await?.is_some() {}
        Ok(())
    }
}
