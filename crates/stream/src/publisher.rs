//! The engine's side: a PUB socket, and a ROUTER that replays recent batches.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::broadcast::{self, error::RecvError};
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::message::END_OF_REPLAY;
use crate::socket::Socket;
use crate::zmtp::{Role, Served};
use crate::{Caller, Endpoint, LinkError, Listener, Published, Source};

/// As many as vLLM keeps by default.
const REPLAY_BATCHES: usize = 10_000;
const REPLAY_BYTES: usize = 256 << 20;
/// A subscriber that is further behind misses batches, as with ZMQ's high-water mark.
const QUEUED_BATCHES: usize = 1024;
const MAX_PEERS: usize = 1024;
const MAX_SUBSCRIPTIONS: usize = 64;

struct Batch {
    topic: Box<[u8]>,
    seq: u64,
    payload: Box<[u8]>,
}

#[derive(Default)]
struct History {
    batches: VecDeque<Arc<Batch>>,
    bytes: usize,
}

impl History {
    fn add(&mut self, batch: Arc<Batch>) {
        // The engine has restarted.
        if self.batches.back().is_some_and(|last| last.seq >= batch.seq) {
            *self = Self::default();
        }
        self.bytes += batch.payload.len();
        self.batches.push_back(batch);
        while self.batches.len() > REPLAY_BATCHES || self.bytes > REPLAY_BYTES {
            self.bytes -= self.batches.pop_front().map_or(0, |oldest| oldest.payload.len());
        }
    }
}

/// Publishes batches as vLLM does. Dropping it closes its sockets.
pub struct Publisher {
    source: Source,
    live: broadcast::Sender<Arc<Batch>>,
    history: Arc<Mutex<History>>,
    last_seq: Option<u64>,
    _tasks: JoinSet<()>,
}

impl Publisher {
    pub async fn bind(at: &Source) -> io::Result<Self> {
        let (live, history) = (broadcast::Sender::new(QUEUED_BATCHES), Arc::<Mutex<History>>::default());
        let (mut tasks, listener, sender) = (JoinSet::new(), bind(&at.events).await?, live.clone());
        let mut source = Source { events: listener.endpoint().clone(), replay: None };
        tasks.spawn(accept(listener, move |socket| serve_live(socket, sender.clone())));
        if let Some(endpoint) = &at.replay {
            let (listener, history) = (bind(endpoint).await?, history.clone());
            source.replay = Some(listener.endpoint().clone());
            tasks.spawn(accept(listener, move |socket| serve_replay(socket, history.clone())));
        }
        Ok(Self { source, live, history, last_seq: None, _tasks: tasks })
    }

    /// Binds two free ports on the loopback interface.
    pub async fn on_loopback() -> io::Result<Self> {
        let any = Endpoint::Tcp { host: "127.0.0.1".into(), port: 0 };
        Self::bind(&Source { events: any.clone(), replay: Some(any) }).await
    }

    /// With the real ports in place of 0.
    pub fn source(&self) -> &Source {
        &self.source
    }

    /// The sequence number of the last batch published.
    pub fn last_seq(&self) -> Option<u64> {
        self.last_seq
    }

    /// Publishes the next batch, without a topic.
    pub fn publish(&mut self, payload: &[u8]) {
        self.republish(Published { topic: b"", seq: self.last_seq.map_or(0, |last| last + 1), payload });
    }

    pub fn republish(&mut self, Published { topic, seq, payload }: Published) {
        let batch = Arc::new(Batch { topic: topic.into(), seq, payload: payload.into() });
        self.last_seq = Some(seq);
        self.history.lock().add(batch.clone());
        // It is no fault that nobody listens.
        self.live.send(batch).unwrap_or_default();
    }

    /// Waits until the next batch would make no subscriber miss one.
    pub async fn has_room(&self) {
        while self.live.len() >= QUEUED_BATCHES {
            sleep(Duration::from_millis(1)).await;
        }
    }

    /// Waits until each subscriber's connection has taken every batch.
    pub async fn is_drained(&self) {
        while !self.live.is_empty() {
            sleep(Duration::from_millis(1)).await;
        }
    }
}

async fn bind(endpoint: &Endpoint) -> io::Result<Listener> {
    let named = |error: io::Error| io::Error::new(error.kind(), format!("cannot bind {endpoint}: {error}"));
    Listener::bind(endpoint).await.map_err(named)
}

async fn accept<F>(listener: Listener, serve: impl Fn(Socket) -> F)
where
    F: Future<Output = Result<(), LinkError>> + Send + 'static,
{
    let mut peers = JoinSet::new();
    loop {
        let accepted = listener.accept().await.and_then(Caller::into_socket);
        while peers.try_join_next().is_some() {}
        match accepted {
            Ok(socket) if peers.len() < MAX_PEERS => drop(peers.spawn(serve(socket))),
            Ok(_) => {}
            // Descriptors have run out, and may come back.
            Err(_) => sleep(Duration::from_millis(100)).await,
        }
    }
}

async fn serve_live(socket: Socket, sender: broadcast::Sender<Arc<Batch>>) -> Result<(), LinkError> {
    let mut peer = Served::greet(socket, Role::Publisher).await?;
    let (mut batches, mut prefixes) = (sender.subscribe(), Vec::<Vec<u8>>::new());
    loop {
        tokio::select! {
            biased;
            received = peer.receive(|frames| subscribe(&mut prefixes, frames)) => received?,
            batch = batches.recv() => match batch {
                Ok(batch) if prefixes.iter().any(|prefix| batch.topic.starts_with(prefix)) => {
                    peer.queue(&[&batch.topic, &batch.seq.to_be_bytes(), &batch.payload]);
                }
                Ok(_) | Err(RecvError::Lagged(_)) => {}
                Err(RecvError::Closed) => return Ok(()),
            },
        }
        peer.flush().await?;
    }
}

fn subscribe(prefixes: &mut Vec<Vec<u8>>, frames: &[&[u8]]) {
    match frames {
        [[1, prefix @ ..]] if prefixes.len() < MAX_SUBSCRIPTIONS => prefixes.push(prefix.to_vec()),
        [[0, prefix @ ..]] => drop(prefixes.iter().position(|it| it == prefix).map(|at| prefixes.remove(at))),
        _ => {}
    }
}

async fn serve_replay(socket: Socket, history: Arc<Mutex<History>>) -> Result<(), LinkError> {
    let (mut peer, mut starts) = (Served::greet(socket, Role::Router).await?, Vec::new());
    loop {
        peer.receive(|frames| {
            if let [[], from] = frames {
                starts.extend((*from).try_into().map(u64::from_be_bytes));
            }
        })
        .await?;
        for from in starts.drain(..) {
            let batches: Vec<_> =
                history.lock().batches.iter().filter(|it| it.seq >= from).cloned().collect();
            for batch in batches {
                peer.queue(&[b"", &batch.topic, &batch.seq.to_be_bytes(), &batch.payload]);
                peer.flush().await?;
            }
            peer.queue(&[b"", b"", &END_OF_REPLAY.to_be_bytes(), b""]);
        }
        peer.flush().await?;
    }
}
