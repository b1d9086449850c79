//! An engine's two sockets, in libzmq.

use std::num::NonZeroU32;
use std::sync::{Arc, Mutex};

use kvatlas_events::BatchWriter;
use kvatlas_sim::BlockPool;
use serde_json::{Value, json};

use crate::PATIENCE;

const REPLAY_BATCHES: usize = 3;

/// Whole blocks of 16 tokens, and one more token.
pub(crate) fn prompt(first: u32, blocks: u32) -> Vec<u32> {
    (first..=first + 16 * blocks).collect()
}

pub(crate) struct Engine {
    pub(crate) socket: zmq::Socket,
    pub(crate) events: String,
    pub(crate) replay: String,
    pub(crate) rank: u32,
    topic: String,
    pool: BlockPool,
    history: Arc<Mutex<Vec<Vec<u8>>>>,
}

fn socket(kind: zmq::SocketType) -> zmq::Socket {
    let socket = zmq::Context::new().socket(kind).unwrap();
    socket.set_linger(0).unwrap();
    socket
}

fn bind(socket: &zmq::Socket, endpoint: &str) -> String {
    socket.bind(endpoint).unwrap();
    socket.get_last_endpoint().unwrap().unwrap()
}

impl Engine {
    pub(crate) fn start() -> Self {
        Self::with_blocks(8)
    }

    pub(crate) fn with_blocks(blocks: usize) -> Self {
        Self::at("tcp://127.0.0.1:*", "tcp://127.0.0.1:*", blocks)
    }

    pub(crate) fn at(events: &str, replay: &str, blocks: usize) -> Self {
        let (publisher, router) = (socket(zmq::XPUB), socket(zmq::ROUTER));
        publisher.set_xpub_verbose(true).unwrap();
        publisher.set_rcvtimeo(PATIENCE.as_millis() as i32).unwrap();
        router.set_rcvtimeo(50).unwrap();
        let (events, replay, history) =
            (bind(&publisher, events), bind(&router, replay), Arc::<Mutex<Vec<Vec<u8>>>>::default());
        let kept = Arc::downgrade(&history);
        std::thread::spawn(move || {
            while let (request, Some(history)) = (router.recv_multipart(0), kept.upgrade()) {
                let (Ok([client, _, from]), history) = (request.as_deref(), history.lock().unwrap()) else {
                    continue;
                };
                let from = u64::from_be_bytes(from[..].try_into().unwrap()) as usize;
                let batches = (from.max(history.len().saturating_sub(REPLAY_BATCHES))..history.len())
                    .map(|seq| (seq as u64, &history[seq][..]));
                for (seq, payload) in batches.chain([(u64::MAX, &[][..])]) {
                    router.send_multipart([client, &[][..], b"", &seq.to_be_bytes(), payload], 0).unwrap();
                }
            }
        });
        let pool = BlockPool::new(NonZeroU32::new(16).unwrap(), blocks, 0);
        Self { socket: publisher, events, replay, rank: 0, topic: String::new(), pool, history }
    }

    pub(crate) fn dial(endpoint: &str, topic: &str) -> Self {
        let engine = Self { topic: topic.into(), ..Self::start() };
        engine.socket.connect(endpoint).unwrap();
        engine.await_subscriber();
        engine
    }

    pub(crate) fn spec(&self) -> Value {
        json!({"model": "m", "events": self.events, "replay": self.replay})
    }

    pub(crate) fn await_subscriber(&self) {
        while self.socket.recv_bytes(0).unwrap() != [1] {}
    }

    pub(crate) fn cached_tokens(&self, tokens: &[u32]) -> usize {
        self.pool.cached_tokens(tokens)
    }

    pub(crate) fn last_seq(&self) -> Option<usize> {
        self.history.lock().unwrap().len().checked_sub(1)
    }

    pub(crate) fn forget_silently(&mut self) {
        self.pool = BlockPool::new(NonZeroU32::new(16).unwrap(), 8, 0);
    }

    /// Caches a prompt, and publishes nothing.
    pub(crate) fn serve_unheard(&mut self, tokens: &[u32]) {
        let (mut events, mut history) = (BatchWriter::default(), self.history.lock().unwrap());
        self.pool.admit(tokens, &mut events);
        history.push(events.finish(std::time::UNIX_EPOCH.elapsed().unwrap().as_secs_f64(), self.rank));
    }

    pub(crate) fn serve(&mut self, tokens: &[u32]) {
        self.serve_unheard(tokens);
        self.publish_last();
    }

    /// Events that its pool knows nothing of.
    pub(crate) fn publish(&self, events: Value) {
        let time = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
        self.history.lock().unwrap().push(rmp_serde::to_vec(&json!([time, events, self.rank])).unwrap());
        self.publish_last();
    }

    fn publish_last(&self) {
        let history = self.history.lock().unwrap();
        let seq = history.len() as u64 - 1;
        self.socket
            .send_multipart([self.topic.as_bytes(), &seq.to_be_bytes(), &history[seq as usize]], 0)
            .unwrap();
    }

    /// Publishes empty batches until replay cannot tell what came before them.
    pub(crate) fn outrun_replay(&mut self) -> usize {
        (0..REPLAY_BATCHES).for_each(|_| self.serve(&[]));
        self.history.lock().unwrap().len() - 1
    }
}
