//! The engine's side: a PUB socket, and a ROUTER that replays recent batches.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::task::JoinSet;
use zeromq::{PubSocket, RouterSocket, Socket, SocketRecv, SocketSend, ZmqMessage};

use crate::Source;
use crate::message::END_OF_REPLAY;

/// As many as vLLM keeps by default.
const REPLAY_BATCHES: usize = 10_000;

type History = Arc<Mutex<VecDeque<(u64, Bytes)>>>;

/// Publishes batches as vLLM does. Dropping it closes both sockets.
pub struct Publisher {
    socket: PubSocket,
    source: Source,
    history: History,
    next_seq: u64,
    _replay_task: JoinSet<()>,
}

impl Publisher {
    /// Binds two free ports on the loopback interface.
    pub async fn on_loopback() -> io::Result<Self> {
        let (mut socket, mut router) = (PubSocket::new(), RouterSocket::new());
        let source = Source { events: bind(&mut socket).await?, replay: Some(bind(&mut router).await?) };
        let (history, mut replay_task) = (History::default(), JoinSet::new());
        replay_task.spawn(serve_replay(router, history.clone()));
        Ok(Self { socket, source, history, next_seq: 0, _replay_task: replay_task })
    }

    pub fn source(&self) -> &Source {
        &self.source
    }

    /// The sequence number of the last batch published.
    pub fn last_seq(&self) -> Option<u64> {
        self.next_seq.checked_sub(1)
    }

    pub async fn publish(&mut self, payload: Vec<u8>) -> io::Result<()> {
        let (seq, payload) = (self.next_seq, Bytes::from(payload));
        self.next_seq += 1;
        {
            let mut history = self.history.lock();
            if history.len() == REPLAY_BATCHES {
                history.pop_front();
            }
            history.push_back((seq, payload.clone()));
        }
        self.socket.send(message(seq, payload)).await.map_err(io::Error::other)
    }
}

async fn bind(socket: &mut impl Socket) -> io::Result<crate::Endpoint> {
    let bound = socket.bind("tcp://127.0.0.1:0").await.map_err(io::Error::other)?;
    bound.to_string().parse().map_err(io::Error::other)
}

fn message(seq: u64, payload: Bytes) -> ZmqMessage {
    let mut message = ZmqMessage::from(Bytes::new());
    message.push_back(seq.to_be_bytes().to_vec().into());
    message.push_back(payload);
    message
}

async fn serve_replay(mut router: RouterSocket, history: History) {
    while let Ok(request) = router.recv().await {
        let [client, _, from] = &request.into_vec()[..] else { continue };
        let Ok(from) = from[..].try_into().map(u64::from_be_bytes) else { continue };
        let batches: Vec<_> = history.lock().iter().filter(|(seq, _)| *seq >= from).cloned().collect();
        for (seq, payload) in batches.into_iter().chain([(END_OF_REPLAY, Bytes::new())]) {
            let mut reply = message(seq, payload);
            reply.push_front(Bytes::new());
            reply.push_front(client.clone());
            if router.send(reply).await.is_err() {
                break;
            }
        }
    }
}
