//! Connections to the API, the proxy and the picker, and the threads that serve them.
//!
//! Each thread has a runtime of its own, and a connection stays on one. Nothing is handed between
//! threads for a request, which would cost more than scoring it.

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::response::Response;
use hyper::Request;
use hyper::body::Incoming;
use hyper::header::{self, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use kvatlas_dispatcher::runtime::RuntimeThread;
use kvatlas_dispatcher::supervisor::Supervisor;
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::runtime::Handle;
use tokio::sync::{Semaphore, watch};
use tokio::time::{sleep, timeout};
use tracing::warn;

use crate::error::Code;

/// Further clients wait in the listen queue.
const MAX_CONNECTIONS: u32 = 4096;
/// For a request's head to arrive, and so also for an idle connection.
const HEAD_TIMEOUT: Duration = Duration::from_secs(120);
/// For a client that has stopped reading.
const SEND_TIMEOUT: Duration = Duration::from_secs(60);
const LINGER: Duration = Duration::from_secs(2);
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// What is spoken on a connection.
pub(crate) trait Protocol: Send + Sync + 'static {
    fn serve(
        self: &Arc<Self>,
        socket: TcpStream,
        stopping: watch::Receiver<bool>,
    ) -> impl Future<Output = ()> + Send;
}

impl<H: Handler> Protocol for H {
    async fn serve(self: &Arc<Self>, socket: TcpStream, stopping: watch::Receiver<bool>) {
        serve_http1(socket, self, stopping).await
    }
}

/// Of HTTP/1 requests.
pub(crate) trait Handler: Send + Sync + 'static {
    fn answer(self: &Arc<Self>, request: Request<Incoming>) -> impl Future<Output = Response> + Send;
}

pub(crate) struct HttpServer {
    address: SocketAddr,
    stopping: watch::Sender<bool>,
    connections: Arc<Semaphore>,
    pub(crate) runtimes: Vec<Handle>,
    _threads: Vec<RuntimeThread>,
}

impl HttpServer {
    pub(crate) fn start(
        address: SocketAddr,
        threads: usize,
        protocol: impl Protocol,
        supervisor: Supervisor,
    ) -> io::Result<Self> {
        let start = |number| RuntimeThread::start(format!("http-{number}"));
        let _threads = (0..threads).map(start).collect::<io::Result<Vec<_>>>()?;
        let runtimes: Vec<_> = _threads.iter().map(|thread| thread.handle.clone()).collect();
        let first = runtimes[0].clone();
        let _inside = first.enter();
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        // Accepted sockets inherit it.
        socket2::SockRef::from(&socket).set_tcp_user_timeout(Some(SEND_TIMEOUT))?;
        socket.bind(address)?;
        let listener = socket.listen(MAX_CONNECTIONS)?;
        let address = listener.local_addr()?;
        let stopping = watch::Sender::new(false);
        let connections = Arc::new(Semaphore::new(MAX_CONNECTIONS as usize));
        let protocol = Arc::new(protocol);
        let (all, places, signal) = (runtimes.clone(), connections.clone(), stopping.subscribe());
        first.spawn(async move {
            tokio::select! {
                never = supervisor.keep("listener", || accept(&listener, &all, &protocol, &places, &signal)) => match never {},
                () = when_stopping(signal.clone()) => {}
            }
        });
        Ok(Self { address, stopping, connections, runtimes, _threads })
    }

    pub(crate) fn address(&self) -> SocketAddr {
        self.address
    }

    pub(crate) async fn stop(self, patience: Duration) {
        self.stopping.send_replace(true);
        if timeout(patience, self.connections.acquire_many(MAX_CONNECTIONS)).await.is_err() {
            warn!("closing connections whose requests have not ended");
        }
    }
}

pub(crate) async fn when_stopping(mut stopping: watch::Receiver<bool>) {
    stopping.wait_for(|&stopping| stopping).await.map(drop).unwrap_or_default()
}

async fn accept(
    listener: &TcpListener,
    runtimes: &[Handle],
    protocol: &Arc<impl Protocol>,
    connections: &Arc<Semaphore>,
    stopping: &watch::Receiver<bool>,
) {
    for runtime in runtimes.iter().cycle() {
        let Ok(permit) = connections.clone().acquire_owned().await else { return };
        match listener.accept().await.and_then(|(socket, _)| socket.into_std()) {
            Ok(socket) => {
                let (protocol, stopping) = (protocol.clone(), stopping.clone());
                runtime.spawn(async move {
                    if let Ok(socket) = socket.set_nodelay(true).and_then(|()| TcpStream::from_std(socket)) {
                        protocol.serve(socket, stopping).await;
                    }
                    drop(permit);
                });
            }
            Err(error) => {
                warn!(%error, "cannot accept a connection");
                sleep(ACCEPT_PAUSE).await;
            }
        }
    }
}

async fn serve_http1(mut socket: TcpStream, handler: &Arc<impl Handler>, stopping: watch::Receiver<bool>) {
    let service = service_fn(|request| async {
        let mut response = handler.answer(request).await;
        // An unread body ends the connection. A client that is not told would lose its next request.
        if response.extensions().get::<Code>().is_some_and(|code| code.comes_early()) {
            response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
        }
        Ok::<_, Infallible>(response)
    });
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(HEAD_TIMEOUT);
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
