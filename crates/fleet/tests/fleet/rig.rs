//! An engine and its sockets, worked by hand.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kvatlas_events::{Signal, Wants};
use kvatlas_fleet::{Fleet, Hit, Prompt, State, Stream, StreamOptions};
use serde_json::{Value, json};

pub(crate) const MODEL: &str = "m";

/// A prompt of whole blocks and one more token, and an engine's hashes for it.
#[derive(Clone)]
pub(crate) struct Chain {
    pub(crate) tokens: Vec<u32>,
    pub(crate) hashes: Vec<u64>,
    pub(crate) block_size: usize,
}

impl Chain {
    pub(crate) fn new(seed: u64, blocks: usize) -> Self {
        Self::with_block_size(seed, blocks, 16)
    }

    pub(crate) fn with_block_size(seed: u64, blocks: usize, block_size: usize) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        let tokens = (0..=blocks * block_size).map(|_| rng.u32(..150_000)).collect();
        Self { tokens, hashes: (0..blocks).map(|_| rng.u64(..)).collect(), block_size }
    }

    /// The same tokens, as an engine with another seed or other extra keys hashes them.
    pub(crate) fn rehashed(&self, seed: u64) -> Self {
        Self { hashes: self.hashes.iter().map(|hash| hash ^ seed).collect(), ..self.clone() }
    }

    pub(crate) fn stored(&self, blocks: Range<usize>) -> Value {
        json!({
            "type": "BlockStored",
            "block_hashes": self.hashes[blocks.clone()],
            "parent_block_hash": self.hashes[..blocks.start].last(),
            "token_ids": self.tokens[blocks.start * self.block_size..blocks.end * self.block_size],
            "block_size": self.block_size,
            "kv_cache_spec_kind": "full_attention",
        })
    }

    pub(crate) fn removed(&self, blocks: Range<usize>) -> Value {
        json!({"type": "BlockRemoved", "block_hashes": self.hashes[blocks]})
    }
}

pub(crate) fn cleared() -> Value {
    json!({"type": "AllBlocksCleared"})
}

/// The event with some fields added or replaced.
pub(crate) fn with(mut event: Value, fields: Value) -> Value {
    event.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    event
}

pub(crate) fn hit_of(fleet: &Fleet, stream: &Stream, prompt: Prompt) -> Hit {
    let find = |scores: kvatlas_fleet::Scores| {
        scores.rows.iter().find(|row| std::ptr::eq(row.stream, stream)).map(|row| row.hit)
    };
    fleet.score(stream.model(), prompt, find).unwrap().unwrap_or_default()
}

pub(crate) struct Worker {
    pub(crate) fleet: Arc<Fleet>,
    pub(crate) stream: Arc<Stream>,
    pub(crate) wants: Wants,
    pub(crate) now: Instant,
    pub(crate) rank: u32,
    /// What the engine's current process has published.
    pub(crate) history: Vec<Vec<u8>>,
    timestamp: f64,
}

impl Worker {
    /// Not connected yet.
    pub(crate) fn open(fleet: &Arc<Fleet>, name: &str, options: StreamOptions) -> Self {
        let (stream, wants) = (fleet.open(name, 0, MODEL, options), Wants::default());
        let (now, history) = (Instant::now(), Vec::new());
        Self { fleet: fleet.clone(), stream, wants, now, rank: 0, history, timestamp: 1.0 }
    }

    /// Connected, with no replay socket.
    pub(crate) fn join(fleet: &Arc<Fleet>, name: &str) -> Self {
        let mut worker = Self::open(fleet, name, StreamOptions::default());
        worker.connect(false);
        worker
    }

    pub(crate) fn alone() -> Self {
        Self::join(&Arc::default(), "a")
    }

    /// Connected, and done with the first replay.
    pub(crate) fn with_replay() -> Self {
        let mut worker = Self::open(&Arc::default(), "a", StreamOptions::default());
        worker.connect(true);
        worker.replay_all();
        worker
    }

    pub(crate) fn signal(&mut self, signal: Signal) {
        self.wants = self.fleet.handle(&self.stream, signal, self.now);
    }

    pub(crate) fn connect(&mut self, can_replay: bool) {
        self.signal(Signal::Connected { can_replay });
    }

    pub(crate) fn disconnect(&mut self) {
        self.signal(Signal::Disconnected { cause: "it hung up" });
    }

    /// Publishes a batch that does not arrive.
    pub(crate) fn lose(&mut self, events: &[Value]) {
        self.timestamp += 1.0;
        self.history.push(rmp_serde::to_vec(&json!([self.timestamp, events, self.rank])).unwrap());
    }

    pub(crate) fn send(&mut self, events: &[Value]) {
        self.lose(events);
        self.deliver(self.history.len() - 1);
    }

    pub(crate) fn deliver(&mut self, seq: usize) {
        let payload = self.history[seq].clone();
        self.signal(Signal::Live { seq: seq as u64, payload: &payload });
    }

    /// Answers the request that is open with the batches that `arrives` lets through, and no end marker.
    pub(crate) fn replay(&mut self, arrives: impl Fn(usize) -> bool) {
        let request = self.wants.replay.expect("no replay is wanted");
        for seq in (request.from as usize..self.history.len()).filter(|&seq| arrives(seq)) {
            if self.wants.replay == Some(request) {
                let payload = self.history[seq].clone();
                self.signal(Signal::Replayed { seq: seq as u64, payload: &payload });
            }
        }
    }

    /// Answers every request in full, from a buffer that starts at `oldest`.
    pub(crate) fn replay_from(&mut self, oldest: usize) {
        for _ in 0..10 {
            let Some(request) = self.wants.replay else { return };
            self.replay(|seq| seq >= oldest);
            if self.wants.replay == Some(request) {
                self.signal(Signal::ReplayEnded);
            }
        }
        panic!("replay is asked for without end");
    }

    pub(crate) fn replay_all(&mut self) {
        self.replay_from(0);
    }

    /// Lets time pass until the stream wants to be woken, and returns how much that was.
    pub(crate) fn wait(&mut self) -> Duration {
        let due = self.wants.wake_at.expect("no timer is wanted");
        let waited = due - std::mem::replace(&mut self.now, due);
        self.signal(Signal::Timer);
        waited
    }

    pub(crate) fn hit(&self, prompt: Prompt) -> Hit {
        hit_of(&self.fleet, &self.stream, prompt)
    }

    /// How many of the chain's blocks hit.
    pub(crate) fn blocks(&self, chain: &Chain) -> usize {
        self.hit(Prompt { tokens: &chain.tokens, ..Prompt::default() }).total() / chain.block_size
    }

    /// How many are probable, where that is more than can be promised.
    pub(crate) fn likely_blocks(&self, chain: &Chain) -> usize {
        let find = |scores: kvatlas_fleet::Scores| {
            scores
                .likely
                .iter()
                .find(|row| std::ptr::eq(row.stream, &*self.stream))
                .map_or(0, |row| row.hit.total())
        };
        self.fleet.score(MODEL, Prompt { tokens: &chain.tokens, ..Prompt::default() }, find).unwrap()
            / chain.block_size
    }

    #[track_caller]
    pub(crate) fn expect(&self, chain: &Chain, blocks: usize, state: State) {
        assert_eq!((self.blocks(chain), self.stream.state()), (blocks, state));
    }
}
