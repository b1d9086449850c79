//! What is spoken on one connection: HTTP/1 or HTTP/2, with or without TLS.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::response::Response;
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use hyper::Request;
use hyper::body::Incoming;
use hyper::header::{self, HeaderValue};
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::{Notify, mpsc, watch};
use tokio::time::timeout;

use crate::error::Code;
use crate::tls::Tls;

/// For a request's head to arrive, and so also for an idle connection.
const HEAD_TIMEOUT: Duration = Duration::from_secs(120);
/// For a client that has stopped reading.
pub(crate) const SEND_TIMEOUT: Duration = Duration::from_secs(60);
const LINGER: Duration = Duration::from_secs(2);
/// A gateway opens another connection for more.
const MAX_STREAMS: u32 = 4096;
const STREAM_WINDOW_BYTES: u32 = 128 << 10;
const PIECE_BYTES: usize = 16 << 10;
/// A gateway that has vanished must not keep its leases.
const KEEPALIVE: Duration = Duration::from_secs(20);
const TLS_HANDSHAKE_BYTE: u8 = 0x16;

pub(crate) trait Handler: Send + Sync + 'static {
    /// It speaks only HTTP/2, and its callers read at their own clients' pace.
    const IS_GRPC: bool = false;
    /// A connection may keep a buffer of this size for as long as it is open.
    const READ_BUFFER_BYTES: usize = 400 << 10;

    fn answer(self: &Arc<Self>, request: Request<Incoming>) -> impl Future<Output = Response> + Send;
}

pub(crate) async fn when_stopping(mut stopping: watch::Receiver<bool>) {
    stopping.wait_for(|&stopping| stopping).await.map(drop).unwrap_or_default()
}

pub(crate) async fn serve<H: Handler>(
    socket: TcpStream,
    handler: &Arc<H>,
    tls: Option<&Tls>,
    stopping: watch::Receiver<bool>,
) {
    let mut start = [0; 3];
    tokio::select! {
        biased;
        peeked = timeout(if H::IS_GRPC { KEEPALIVE } else { HEAD_TIMEOUT }, socket.peek(&mut start)) => {
            let Ok(Ok(1..)) = peeked else { return };
        }
        () = when_stopping(stopping.clone()) => return,
    }
    match tls.filter(|tls| tls.is_required() || start[0] == TLS_HANDSHAKE_BYTE) {
        None if H::IS_GRPC || &start == b"PRI" => Box::pin(serve_http2(socket, handler, stopping)).await,
        None => serve_http1(socket, handler, stopping).await,
        Some(tls) => Box::pin(serve_tls(socket, handler, tls, stopping)).await,
    }
}

async fn serve_tls<H: Handler>(
    socket: TcpStream,
    handler: &Arc<H>,
    tls: &Tls,
    stopping: watch::Receiver<bool>,
) {
    let Some(socket) = tls.accept(socket).await else { return };
    if H::IS_GRPC || socket.get_ref().1.alpn_protocol() == Some(b"h2") {
        serve_http2(socket, handler, stopping).await
    } else {
        serve_http1(socket, handler, stopping).await
    }
}

async fn serve_http1<H: Handler>(
    mut socket: impl AsyncRead + AsyncWrite + Unpin,
    handler: &Arc<H>,
    stopping: watch::Receiver<bool>,
) {
    let service = service_fn(|request| async {
        let mut response = handler.answer(request).await;
        // An unread body ends the connection. A client that is not told would lose its next request.
        if response.extensions().get::<Code>().is_some_and(|code| code.comes_early()) {
            response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
        }
        Ok::<_, Infallible>(response)
    });
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(HEAD_TIMEOUT).max_buf_size(H::READ_BUFFER_BYTES);
    {
        let mut connection = std::pin::pin!(builder.serve_connection(TokioIo::new(&mut socket), service));
        tokio::select! {
            biased;
            _ = connection.as_mut() => {}
            () = when_stopping(stopping) => {
                connection.as_mut().graceful_shutdown();
                return connection.await.unwrap_or_default();
            }
        }
    }
    // Closing with a refused body still unread would reset the connection, and lose the refusal.
    if socket.shutdown().await.is_ok() {
        timeout(LINGER, tokio::io::copy(&mut socket, &mut tokio::io::sink())).await.ok();
    }
}

async fn serve_http2<H: Handler>(
    socket: impl AsyncRead + AsyncWrite + Unpin,
    handler: &Arc<H>,
    stopping: watch::Receiver<bool>,
) {
    let has_asked = Notify::new();
    let first_request = has_asked.notified();
    let service = service_fn(|mut request: Request<Incoming>| {
        has_asked.notify_waiters();
        if let Some(host) = request.uri().authority().and_then(|it| HeaderValue::from_str(it.as_str()).ok()) {
            request.headers_mut().entry(header::HOST).or_insert(host);
        }
        let handler = handler.clone();
        async move {
            let mut response = handler.answer(request).await;
            let length = response.body().size_hint().exact();
            if H::IS_GRPC || length.is_some_and(|it| it <= PIECE_BYTES as u64) {
                return Ok::<_, Infallible>(response);
            }
            response.headers_mut().extend(length.map(|it| (header::CONTENT_LENGTH, it.into())));
            Ok(response.map(with_send_timeout))
        }
    });
    let mut builder = http2::Builder::new(TokioExecutor::new());
    builder.timer(TokioTimer::new()).max_concurrent_streams(MAX_STREAMS).keep_alive_interval(KEEPALIVE);
    // One connection carries everybody's requests. So neither those that leave nor those that are slow may spend it.
    builder.max_pending_accept_reset_streams(MAX_STREAMS as usize).max_local_error_reset_streams(None);
    builder.initial_stream_window_size(STREAM_WINDOW_BYTES).max_send_buf_size(STREAM_WINDOW_BYTES as usize);
    builder.initial_connection_window_size(STREAM_WINDOW_BYTES * MAX_STREAMS);
    let mut connection = std::pin::pin!(builder.serve_connection(TokioIo::new(socket), service));
    tokio::select! {
        _ = connection.as_mut() => return,
        // hyper would wait for ever for the preface.
        Err(_) = timeout(KEEPALIVE, first_request) => return,
        () = when_stopping(stopping) => {}
        () = when_unused(&has_asked), if !H::IS_GRPC => {}
    }
    connection.as_mut().graceful_shutdown();
    connection.await.unwrap_or_default();
}

async fn when_unused(has_asked: &Notify) {
    while timeout(HEAD_TIMEOUT, has_asked.notified()).await.is_ok() {}
}

/// A client of HTTP/2 can stop reading one stream without TCP noticing, and would then hold its worker for ever.
fn with_send_timeout(body: Body) -> Body {
    let (sender, mut receiver) = mpsc::channel(1);
    tokio::spawn(async move {
        // Copies, so that what waits in the connection keeps no long piece and its share of the budget.
        let in_copies = |mut rest: Bytes| {
            let next = move || Some(rest.split_to(rest.len().min(PIECE_BYTES))).filter(|it| !it.is_empty());
            stream::iter(std::iter::from_fn(next).map(|piece| Ok(Bytes::copy_from_slice(&piece))))
        };
        let mut pieces = body.into_data_stream().map_ok(in_copies).try_flatten();
        let pass_on = async {
            loop {
                let piece = pieces.next().await;
                let is_end = piece.is_none();
                if sender.send_timeout(piece, SEND_TIMEOUT).await.is_err() || is_end {
                    break;
                }
            }
        };
        tokio::select! {
            () = pass_on => {}
            () = sender.closed() => {}
        }
    });
    let cut_off = || Some(Err(axum::Error::new("the client has stopped reading")));
    Body::from_stream(stream::poll_fn(move |context| {
        receiver.poll_recv(context).map(|it| it.unwrap_or_else(cut_off))
    }))
}
