//! Connections to the API, the proxy and the picker, and the threads that serve them.
//!
//! Each thread has a runtime of its own, and a connection stays on one. Nothing is handed between
//! threads for a request, which would cost more than scoring it.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use kvatlas_dispatcher::runtime::RuntimeThread;
use kvatlas_dispatcher::supervisor::Supervisor;
use rlimit::Resource;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::runtime::Handle;
use tokio::sync::{Semaphore, watch};
use tokio::time::{sleep, timeout};
use tracing::warn;

use crate::connection::{self, Handler, SEND_TIMEOUT, when_stopping};
use crate::tls::Tls;

/// Further clients wait in the listen queue.
const MAX_CONNECTIONS: u32 = 4096;
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// A proxied request takes two descriptors, and the workers' streams and probes need theirs too.
/// A request that waits in the queue takes one. `queue_limit` is the one that was given.
pub(crate) fn connection_limit(queue_limit: Option<usize>) -> anyhow::Result<u32> {
    let descriptors = Resource::NOFILE.get_soft().unwrap_or(u64::MAX).min(u32::MAX.into());
    let waiting = queue_limit.unwrap_or(0) as u64;
    anyhow::ensure!(
        waiting <= descriptors / 3,
        "--queue-limit is more than a third of the {descriptors} files that may be open; raise that limit with ulimit -n"
    );
    Ok(((descriptors / 3).clamp(1, MAX_CONNECTIONS.into()) + waiting) as u32)
}

/// What each server may use.
#[derive(Clone, Copy)]
pub(crate) struct Capacity {
    pub(crate) threads: usize,
    pub(crate) connection_limit: u32,
}

pub(crate) struct HttpServer {
    address: SocketAddr,
    stopping: watch::Sender<bool>,
    connections: Arc<Semaphore>,
    connection_limit: u32,
    pub(crate) runtimes: Vec<Handle>,
    _threads: Vec<RuntimeThread>,
}

impl HttpServer {
    pub(crate) fn start(
        address: SocketAddr,
        Capacity { threads, connection_limit }: Capacity,
        handler: impl Handler,
        tls: Option<Tls>,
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
        let connections = Arc::new(Semaphore::new(connection_limit as usize));
        let protocol = Arc::new((Arc::new(handler), tls));
        let (all, places, signal) = (runtimes.clone(), connections.clone(), stopping.subscribe());
        first.spawn(async move {
            tokio::select! {
                never = supervisor.keep("listener", || accept(&listener, &all, &protocol, &places, &signal)) => match never {},
                () = when_stopping(signal.clone()) => {}
            }
        });
        Ok(Self { address, stopping, connections, connection_limit, runtimes, _threads })
    }

    pub(crate) fn address(&self) -> SocketAddr {
        self.address
    }

    pub(crate) async fn stop(self, patience: Duration) {
        self.stopping.send_replace(true);
        if timeout(patience, self.connections.acquire_many(self.connection_limit)).await.is_err() {
            warn!("closing connections whose requests have not ended");
        }
    }
}

async fn accept(
    listener: &TcpListener,
    runtimes: &[Handle],
    protocol: &Arc<(Arc<impl Handler>, Option<Tls>)>,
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
                        let (handler, tls) = &*protocol;
                        connection::serve(socket, handler, tls.as_ref(), stopping).await;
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
