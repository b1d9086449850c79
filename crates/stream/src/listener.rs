//! A bound SUB socket, for engines that dial in.

use std::future::poll_fn;
use std::io;
use std::os::unix::fs::FileTypeExt;
use std::path::Path;
use std::pin::pin;
use std::task::{Poll, ready};

use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream};
use tokio::time::{Instant, sleep_until};

use crate::socket::{self, Socket};
use crate::zmtp::{Connection, Role};
use crate::{Endpoint, LinkError, Published};

/// Accepts publishers. Unlike a ZMQ socket, it keeps each one's messages and departure apart.
#[derive(Debug)]
pub struct Listener {
    bound: Bound,
    endpoint: Endpoint,
}

#[derive(Debug)]
enum Bound {
    Tcp(TcpListener),
    Ipc(UnixListener),
}

impl Listener {
    pub async fn bind(endpoint: &Endpoint) -> io::Result<Self> {
        match endpoint {
            Endpoint::Tcp { host, port } => {
                let listener = TcpListener::bind((if host == "*" { "0.0.0.0" } else { host }, *port)).await?;
                let endpoint = Endpoint::Tcp { host: host.clone(), port: listener.local_addr()?.port() };
                Ok(Self { bound: Bound::Tcp(listener), endpoint })
            }
            Endpoint::Ipc(path) => {
                remove_stale_socket(path).await?;
                Ok(Self { bound: Bound::Ipc(UnixListener::bind(path)?), endpoint: endpoint.clone() })
            }
        }
    }

    /// With the real port in place of 0.
    pub fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    pub async fn accept(&self) -> io::Result<Caller> {
        Ok(Caller(match &self.bound {
            Bound::Tcp(listener) => Accepted::Tcp(listener.accept().await?.0.into_std()?),
            Bound::Ipc(listener) => Accepted::Ipc(listener.accept().await?.0.into_std()?),
        }))
    }
}

/// Any other file, and a socket that is in use, is left for `bind` to refuse.
async fn remove_stale_socket(path: &Path) -> io::Result<()> {
    let is_socket = path.symlink_metadata().is_ok_and(|file| file.file_type().is_socket());
    if is_socket
        && UnixStream::connect(path)
            .await
            .is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
    {
        std::fs::remove_file(path)?;
    }
    Ok(())
}

/// One peer that has dialled in. Its socket belongs to no runtime yet, so any thread can take it.
pub struct Caller(Accepted);

enum Accepted {
    Tcp(std::net::TcpStream),
    Ipc(std::os::unix::net::UnixStream),
}

impl Caller {
    pub(crate) fn into_socket(self) -> io::Result<Socket> {
        match self.0 {
            Accepted::Tcp(stream) => socket::tune(TcpStream::from_std(stream)?),
            Accepted::Ipc(stream) => Ok(Box::new(UnixStream::from_std(stream)?)),
        }
    }

    /// Passes on its messages until the connection ends. `None` stands for a malformed one.
    pub async fn receive(self, mut consume: impl FnMut(Option<Published>, std::time::Instant)) -> LinkError {
        let greeting = async { Connection::greet(self.into_socket()?, Role::Subscriber).await };
        let mut connection = match greeting.await {
            Ok(connection) => connection,
            Err(error) => return error,
        };
        let mut timer = pin!(sleep_until(Instant::now()));
        loop {
            let step = poll_fn(|context| {
                let visit =
                    |frames: &[&[u8]], now: Instant| consume(Published::from_frames(frames), now.into_std());
                if connection.poll_receive(context, visit)?.is_pending() {
                    ready!(timer.as_mut().poll(context));
                    timer.as_mut().reset(connection.check_pulse(Instant::now())?);
                }
                Poll::Ready(Ok(()))
            });
            if let Err(error) = step.await {
                return error;
            }
        }
    }
}
