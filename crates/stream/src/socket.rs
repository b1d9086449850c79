//! Byte streams over TCP and Unix sockets.

use std::io;
use std::time::Duration;

use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, UnixStream};

use crate::Endpoint;

/// Finds a vanished host within 11 s even if it speaks ZMTP 3.0, which has no heartbeats.
const KEEPALIVE: TcpKeepalive = TcpKeepalive::new()
    .with_time(Duration::from_secs(5))
    .with_interval(Duration::from_secs(2))
    .with_retries(3);

pub(crate) trait Duplex: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Duplex for T {}

pub(crate) type Socket = Box<dyn Duplex>;

/// A name is resolved anew each time, since a restarted pod has a new address.
pub(crate) async fn connect(endpoint: &Endpoint) -> io::Result<Socket> {
    match endpoint {
        Endpoint::Tcp { host, port } => {
            let stream = TcpStream::connect((host.as_str(), *port)).await?;
            // Dialling a free local port can connect a socket to itself, and keep the engine from binding it.
            if stream.local_addr()? == stream.peer_addr()? {
                SockRef::from(&stream).set_linger(Some(Duration::ZERO))?;
                return Err(io::ErrorKind::ConnectionRefused.into());
            }
            tune(stream)
        }
        Endpoint::Ipc(path) => Ok(Box::new(UnixStream::connect(path).await?)),
    }
}

pub(crate) fn tune(stream: TcpStream) -> io::Result<Socket> {
    stream.set_nodelay(true)?;
    SockRef::from(&stream).set_tcp_keepalive(&KEEPALIVE)?;
    Ok(Box::new(stream))
}
