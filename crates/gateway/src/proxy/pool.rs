//! Connections to workers.
//!
//! Each thread keeps its own, so that a request never changes threads and takes no lock. Dropping a reply before its
//! end closes the connection, which is how engines learn that a request is cancelled.

use std::cell::RefCell;
use std::collections::HashMap;
use std::error::Error;
use std::future::poll_fn;
use std::io::IoSlice;
use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use hyper::Uri;
use hyper::http::response::Parts;
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder, MaybeHttpsStream};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioIo;
use kvatlas_engines::client::{CONNECT_TIMEOUT, IDLE_LIMIT, is_own_shortage, root_cause};
use kvatlas_wire::{Failure, Fault};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep, timeout};
use tokio_rustls::rustls::ClientConfig;
use tower::Service;

use super::headers;
use super::http1::{AnswerParser, Call};

/// A machine that has lost power closes no connection, and may no longer be probed. TCP notices after four of these.
const KEEPALIVE: Duration = Duration::from_secs(4);
const KEEPALIVE_RETRIES: u32 = 3;
const READ_BUFFER_BYTES: usize = 64 << 10;

/// By the worker's URL.
type IdleConnections = HashMap<String, Vec<(Box<Connection>, Instant)>>;

thread_local! {
    /// `None` while no task looks after them.
    static IDLE: RefCell<Option<IdleConnections>> = RefCell::default();
    /// Shared by a thread's connections, so that it stays in the processor's cache.
    static READ_BUFFER: RefCell<Vec<u8>> = RefCell::new(vec![0; READ_BUFFER_BYTES]);
}

pub(super) struct Pool(HttpsConnector<HttpConnector>);

struct Connection {
    socket: TokioIo<MaybeHttpsStream<TokioIo<TcpStream>>>,
    url: String,
    host: String,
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
        let mut connection = match take_idle(call.url) {
            Some(connection) => connection,
            None => Box::pin(self.connect(call.url)).await.map_err(|it| failure(Fault::Unreachable, &*it))?,
        };
        let head = call.head(&connection.host, &connection.prefix);
        let mut upload = Upload::Under([&head, call.body]);
        let (mut parser, mut rest) = (AnswerParser::default(), Vec::new());
        // A worker may refuse a request before it has read all of it.
        let answered = poll_fn(|context| {
            _ = upload.advance(&mut connection, context);
            loop {
                let read = |input: &[u8]| match input {
                    [] => parser.end().map(|()| None),
                    _ => parser.read_head(input, &mut rest),
                };
                if let Some(head) = ready!(connection.poll_read(context, read))?.map_err(broken)? {
                    return Poll::Ready(Ok::<_, Failure>(head));
                }
            }
        });
        let mut head = answered.await?;
        if head.status.is_success() && !parser.is_done() {
            poll_fn(|context| upload.advance(&mut connection, context)).await;
        }
        head.headers = headers::for_client(head.headers);
        let mut reply = Reply {
            connection: Some(connection),
            is_request_whole: matches!(upload, Upload::Whole),
            parser,
            unread: Vec::with_capacity(rest.len()),
            fault: None,
        };
        let outcome = reply.parser.read_body(&rest, &mut reply.unread);
        reply.note(outcome);
        Ok((head, reply))
    }

    async fn connect(&self, url: &str) -> Result<Box<Connection>, Box<dyn Error + Send + Sync>> {
        let uri: Uri = url.parse()?;
        let host = uri.authority().map_or("", |it| it.as_str()).into();
        let prefix = uri.path().trim_end_matches('/').into();
        let socket = TokioIo::new(timeout(CONNECT_TIMEOUT, self.0.clone().call(uri)).await??);
        Ok(Box::new(Connection { socket, url: url.into(), host, prefix }))
    }
}

fn failure(fault: Fault, error: &(dyn Error + 'static)) -> Failure {
    if is_own_shortage(error) { Fault::Overloaded } else { fault }.with(root_cause(error))
}

fn broken(cause: &str) -> Failure {
    Fault::Broken.with(cause)
}

enum Upload<'a> {
    /// With what is left of the head and the body.
    Under([&'a [u8]; 2]),
    Whole,
    /// Reading then gives the worker's answer, or the cause.
    Failed,
}

impl Upload<'_> {
    fn advance(&mut self, connection: &mut Connection, context: &mut Context) -> Poll<()> {
        while let Self::Under(parts) = self {
            let socket = Pin::new(&mut connection.socket);
            let step = match parts {
                [[], []] => socket.poll_flush(context).map_ok(|()| None),
                _ => socket.poll_write_vectored(context, &parts.map(IoSlice::new)).map_ok(Some),
            };
            match step {
                Poll::Pending => return Poll::Pending,
                Poll::Ready(Ok(None)) => *self = Self::Whole,
                Poll::Ready(Ok(Some(0)) | Err(_)) => *self = Self::Failed,
                Poll::Ready(Ok(Some(written))) => {
                    let [head, body] = *parts;
                    let of_head = written.min(head.len());
                    *parts = [&head[of_head..], &body[written - of_head..]];
                }
            }
        }
        Poll::Ready(())
    }
}

impl Connection {
    /// `take` gets no bytes once the worker has closed it.
    #[inline]
    fn poll_read<T>(
        &mut self,
        context: &mut Context,
        take: impl FnOnce(&[u8]) -> T,
    ) -> Poll<Result<T, Failure>> {
        READ_BUFFER.with_borrow_mut(|buffer| {
            let mut read = ReadBuf::new(buffer);
            let outcome = ready!(Pin::new(&mut self.socket).poll_read(context, &mut read));
            Poll::Ready(outcome.map(|()| take(read.filled())).map_err(|error| failure(Fault::Broken, &error)))
        })
    }
}

/// A connection on which anything has arrived since its last answer has been closed, or is out of step.
fn take_idle(url: &str) -> Option<Box<Connection>> {
    IDLE.with_borrow_mut(|idle| {
        let all = idle.as_mut()?.get_mut(url)?;
        let if_quiet = |(mut connection, _): (Box<Connection>, _)| {
            connection
                .poll_read(&mut Context::from_waker(Waker::noop()), |_| ())
                .is_pending()
                .then_some(connection)
        };
        std::iter::from_fn(|| all.pop()).find_map(if_quiet)
    })
}

fn keep_idle(connection: Box<Connection>) {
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
    /// `None` once all has arrived, or something has failed.
    connection: Option<Box<Connection>>,
    is_request_whole: bool,
    parser: AnswerParser,
    unread: Vec<u8>,
    /// It comes after what is unread.
    fault: Option<&'static str>,
}

impl Reply {
    /// `None` at its end.
    pub(super) async fn next(&mut self) -> Result<Option<Vec<u8>>, Failure> {
        poll_fn(|context| self.poll_next(context)).await
    }

    #[inline]
    fn poll_next(&mut self, context: &mut Context) -> Poll<Result<Option<Vec<u8>>, Failure>> {
        while self.unread.is_empty() {
            let Some(connection) = &mut self.connection else {
                return Poll::Ready(self.fault.map_or(Ok(None), |cause| Err(broken(cause))));
            };
            let read = |input: &[u8]| {
                self.unread.reserve_exact(input.len());
                if input.is_empty() {
                    self.parser.end()
                } else {
                    self.parser.read_body(input, &mut self.unread)
                }
            };
            let outcome = ready!(connection.poll_read(context, read))?;
            self.note(outcome);
        }
        Poll::Ready(Ok(Some(std::mem::take(&mut self.unread))))
    }

    #[inline]
    fn note(&mut self, outcome: Result<(), &'static str>) {
        self.fault = outcome.err();
        if self.fault.is_some() || self.parser.is_done() {
            let is_usable = self.is_request_whole && self.parser.leaves_connection_usable();
            self.connection.take().filter(|_| is_usable).into_iter().for_each(keep_idle);
        }
    }

    pub(super) fn has_arrived(&self) -> bool {
        self.connection.is_none()
    }

    /// Reads it to its end, so that the connection can be used again.
    pub(super) async fn discard(mut self) -> Result<(), Failure> {
        while self.next().await?.is_some() {}
        Ok(())
    }
}
