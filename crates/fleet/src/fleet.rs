//! The streams of all workers, by model.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use hashbrown::HashMap;
use kvatlas_events::{Signal, Wants};
use kvatlas_index::HolderId;
use parking_lot::{Mutex, RwLock};
use slab::Slab;

use crate::hashing::Queue;
use crate::journal::Tap;
use crate::model_state::ModelState;
use crate::names::Names;
use crate::status::SharedStatus;
use crate::stream::Inner;
use crate::{Entry, Stream, StreamOptions, Verification};

/// The bounds on what a fleet keeps.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// For the blocks of all streams and the verifier's table. Past it the largest stream loses its coldest tails.
    pub memory_bytes: usize,
    /// How many blocks a tier that has never announced an eviction may have, and for how long.
    pub silent_tier_blocks: usize,
    pub silent_tier_age: Duration,
    /// How long an unreachable stream keeps its blocks, in case it proves continuity.
    pub forget_after: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            memory_bytes: 1 << 30,
            silent_tier_blocks: 1 << 20,
            silent_tier_age: Duration::from_secs(30 * 60),
            forget_after: Duration::from_secs(5 * 60),
        }
    }
}

/// Every stream, and the indexes that they share.
#[derive(Debug, Default)]
pub struct Fleet {
    pub(crate) limits: Limits,
    pub(crate) models: RwLock<HashMap<String, Model>>,
    pub(crate) queue: Arc<Queue>,
    pub(crate) tap: Option<Tap>,
    pub(crate) memory_bytes: Arc<AtomicUsize>,
    pub(crate) shedding: Mutex<()>,
    pub(crate) opened: AtomicU64,
    pub(crate) open_streams: AtomicUsize,
    /// Where the next upkeep begins among the streams that have orphans.
    pub(crate) next_asker: AtomicUsize,
    pub(crate) former_models: Names,
}

#[derive(Debug, Default)]
pub(crate) struct Model {
    pub(crate) shared: Arc<ModelState>,
    /// A stream's key is its holder id.
    pub(crate) streams: Slab<Arc<Stream>>,
    /// By the same keys. Reaching a status through its stream would cost a score one more cache miss for each.
    pub(crate) statuses: Vec<Arc<SharedStatus>>,
}

impl Fleet {
    pub fn new(limits: Limits) -> Self {
        Self { limits, ..Self::default() }
    }

    /// A fleet whose stores are queued for its [`Fleet::verifier`].
    pub fn verifying(limits: Limits, verification: Verification) -> Self {
        Self { queue: Arc::new(Queue::new(verification)), ..Self::new(limits) }
    }

    /// Whether a model that went by this name has lost its last stream at some time.
    pub fn has_lost(&self, model: &str) -> bool {
        self.former_models.contains(model)
    }

    pub fn limits(&self) -> &Limits {
        &self.limits
    }

    /// An upper estimate of the heap that all blocks and the verifier's table take.
    pub fn memory_bytes(&self) -> usize {
        self.memory_bytes.load(Ordering::Relaxed)
    }

    /// Adds a stream, which stays until [`Fleet::close`]. `rank` stands until a batch gives its own.
    pub fn open(&self, worker: &str, rank: u32, model: &str, options: StreamOptions) -> Arc<Stream> {
        let mut models = self.models.write();
        let Model { shared, streams, statuses } = models.entry_ref(model).or_default();
        let entry = streams.vacant_entry();
        let holder = HolderId(entry.key() as u32);
        let stream = Stream::new(self, worker, rank, model, options, shared.clone(), holder);
        stream.update(|_| ());
        statuses.resize_with(statuses.len().max(entry.key() + 1), Arc::default);
        statuses[entry.key()] = stream.status.clone();
        self.open_streams.fetch_add(1, Ordering::Relaxed);
        entry.insert(Arc::new(stream)).clone()
    }

    /// Removes a stream and its blocks. Whatever is still queued for it will be ignored.
    pub fn close(&self, stream: &Stream) {
        // The blocks must be gone before the holder id can be given out again.
        let was_closed = self.change(stream, |inner| {
            inner.ledger.notes.note(Entry::Closed);
            inner.ledger.notes.journal = None;
            inner.ledger.reset();
            std::mem::replace(&mut inner.closed, true)
        });
        let mut models = self.models.write();
        if let Some(model) = models.get_mut(stream.model()).filter(|_| !was_closed) {
            self.open_streams.fetch_sub(1, Ordering::Relaxed);
            model.streams.try_remove(stream.holder.0 as usize);
            if model.streams.is_empty() {
                let other_names = [model.shared.aliases.list(), model.shared.adapters.list()].concat();
                other_names.iter().for_each(|name| self.former_models.add(name));
                self.former_models.add(stream.model());
                models.remove(stream.model());
            }
        }
    }

    /// Takes in what happened on a stream's sockets, and says what the stream needs from them.
    #[inline]
    pub fn handle(&self, stream: &Stream, signal: Signal, now: Instant) -> Wants {
        let wants = self.change(stream, |inner| inner.handle(signal, self, now));
        self.keep_memory_limit();
        wants
    }

    #[inline]
    fn change<T>(&self, stream: &Stream, change: impl FnOnce(&mut Inner) -> T) -> T {
        let inner = &mut *stream.inner.write();
        let update = move || stream.update_locked(inner, change);
        match &self.tap {
            Some(tap) => tap.time(stream, update),
            None => update(),
        }
    }

    /// For a stream whose reader has failed, perhaps in the middle of a batch. Nothing of it is kept.
    pub fn abandon(&self, stream: &Stream, now: Instant) {
        self.handle(stream, Signal::Disconnected { cause: "the task that reads it has failed" }, now);
        stream.start_afresh();
    }

    pub(crate) fn streams(&self) -> Vec<Arc<Stream>> {
        let models = self.models.read();
        models.values().flat_map(|model| &model.streams).map(|(_, stream)| stream.clone()).collect()
    }
}
