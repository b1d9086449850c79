//! Connections to workers.
//!
//! Each thread keeps its own, so that a request never changes threads. Dropping a reply before
//! its end closes the connection, which is how engines learn that a request is cancelled.

use std::cell::RefCell;
use std::collections::HashMap;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::client::conn::http1::{self, SendRequest};
use hyper::header::{self, HeaderMap, HeaderValue};
use hyper::http::response::Parts;
use hyper::{Method, Request};
use hyper_util::rt::TokioIo;
use kvatlas_openai::{Failure, Fault};
use tokio::net::TcpStream;
use tokio::task::AbortHandle;
use tokio::time::{Instant, sleep, timeout};

use crate::HttpUrl;
use crate::url::{CONNECT_TIMEOUT, root_cause};

/// Engines close an idle connection after 5 s.
const IDLE_LIMIT: Duration = Duration::from_secs(2);
const MAX_WHOLE_BYTES: usize = 256 << 20;

type IdleLinks = HashMap<String, Vec<(Link, Instant)>>;

thread_local! {
    /// By the worker's address. `None` while no task looks after them.
    static IDLE: RefCell<Option<IdleLinks>> = RefCell::default();
}

struct Link {
    sender: SendRequest<Full<Bytes>>,
    task: AbortHandle,
    host: HeaderValue,
    /// The path that the worker's routes are under.
    prefix: String,
}

impl Drop for Link {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl Link {
    async fn open(url: &str) -> Result<Self, Failure> {
        let connect = async {
            let parsed: HttpUrl = url.parse()?;
            let socket =
                timeout(CONNECT_TIMEOUT, TcpStream::connect((parsed.host(), parsed.port()))).await??;
            socket.set_nodelay(true)?;
            let (sender, connection) = http1::handshake(TokioIo::new(socket)).await?;
            let rest = url.trim_start_matches("http://");
            let (host, prefix) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
            let (host, prefix) = (host.parse()?, prefix.into());
            Ok::<_, Box<dyn std::error::Error + Send + Sync>>(Self {
                sender,
                task: tokio::spawn(connection).abort_handle(),
                host,
                prefix,
            })
        };
        connect.await.map_err(|error| Fault::Unreachable.with(error))
    }

    fn take_idle(url: &str) -> Option<Self> {
        IDLE.with_borrow_mut(|idle| {
            let links = idle.as_mut()?.get_mut(url)?;
            std::iter::from_fn(|| links.pop()).map(|(link, _)| link).find(|link| !link.sender.is_closed())
        })
    }

    fn keep_idle(self, url: &str) {
        IDLE.with_borrow_mut(|idle| {
            let idle = idle.get_or_insert_with(|| {
                tokio::spawn(close_idle_links());
                HashMap::new()
            });
            match idle.get_mut(url) {
                Some(links) => links.push((self, Instant::now())),
                None => drop(idle.insert(url.into(), vec![(self, Instant::now())])),
            }
        });
    }
}

async fn close_idle_links() {
    let sweep = |idle: &mut IdleLinks| {
        idle.values_mut().for_each(|links| links.retain(|(_, since)| since.elapsed() < IDLE_LIMIT));
        idle.retain(|_, links| !links.is_empty());
        idle.is_empty()
    };
    while IDLE.with_borrow_mut(|idle| idle.take_if(sweep).is_none()) {
        sleep(IDLE_LIMIT / 2).await;
    }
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
    pub(super) async fn send(&self) -> Result<(Parts, Reply), Failure> {
        let idle = Link::take_idle(self.url);
        if let Some(link) = idle
            && let Some(answer) = self.send_on(link).await?
        {
            return Ok(answer);
        }
        let answer = self.send_on(Box::pin(Link::open(self.url)).await?).await?;
        answer.ok_or_else(|| Fault::Unreachable.with("it closed the connection at once"))
    }

    /// `None` if the connection closed before the request went out.
    async fn send_on(&self, mut link: Link) -> Result<Option<(Parts, Reply)>, Failure> {
        let mut request = Request::new(Full::new(self.body.clone()));
        *request.method_mut() = self.method.clone();
        *request.uri_mut() =
            [&link.prefix, self.path].concat().try_into().map_err(|error| Fault::Unreachable.with(error))?;
        *request.headers_mut() = self.headers.clone();
        request.headers_mut().insert(header::HOST, link.host.clone());
        request.headers_mut().extend(self.rank.map(|rank| (super::headers::RANK, HeaderValue::from(rank))));
        if link.sender.ready().await.is_err() {
            return Ok(None);
        }
        let (head, body) = match link.sender.try_send_request(request).await {
            Ok(response) => response.into_parts(),
            Err(error) if error.message().is_some() => return Ok(None),
            Err(error) => return Err(broken(error.into_error())),
        };
        Ok(Some((head, Reply { body, link: Some((link, self.url.into())) })))
    }
}

fn broken(error: hyper::Error) -> Failure {
    Fault::Broken.with(root_cause(&error))
}

pub(super) struct Reply {
    body: Incoming,
    link: Option<(Link, String)>,
}

impl Reply {
    /// `None` at its end.
    pub(super) async fn next(&mut self) -> Result<Option<Bytes>, Failure> {
        while let Some(frame) = self.body.frame().await {
            if let Ok(data) = frame.map_err(broken)?.into_data() {
                return Ok(Some(data));
            }
        }
        if let Some((link, url)) = self.link.take() {
            link.keep_idle(&url);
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
