//! One rank of one worker.

use std::borrow::Cow;
use std::num::NonZeroU32;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::time::Instant;

use kvatlas_events::{EngineHash, Signal, Wants};
use kvatlas_index::{Copies, HolderId, Holding};
use parking_lot::RwLock;
use serde::{Deserialize, Serialize};

use crate::cursor::{Break, Cursor, Link};
use crate::hashing::Sampler;
use crate::journal::Notes;
use crate::ledger::Ledger;
use crate::model_state::ModelState;
use crate::status::{SharedStatus, Status};
use crate::turnover::Turnover;
use crate::{Caveat, Counters, Entry, ErrorKind, Fleet, HashHints, Report, State, StreamId, Traits};

/// What cannot be learned from a worker's events.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct StreamOptions {
    /// Count a block once however often it is stored.
    pub ignore_repeated_stores: bool,
    /// The unit in which offload tiers load, in place of the one that their events suggest.
    pub offload_chunk_tokens: Option<NonZeroU32>,
}

impl StreamOptions {
    pub(crate) fn count_stored(self, blocks: &mut Copies, hashes: &[EngineHash]) {
        for &hash in hashes {
            if self.ignore_repeated_stores {
                blocks.ensure(hash);
            } else {
                blocks.add(hash, 1);
            }
        }
    }
}

/// What a router wants to know of a stream now and then.
#[derive(Clone, Copy, Debug)]
pub struct Vitals {
    pub restarts: u64,
    /// How often the engine's own events have shown its cache to be empty.
    pub clears: u64,
    pub holds_adapters: bool,
    /// When the blocks that the engine now evicts were last used, as of the last upkeep. `None`
    /// until it has evicted one.
    pub evicted_last_used: Option<Instant>,
    /// What its tiers hold together. `None` until it has evicted a block, which shows that the cache is full.
    pub capacity_tokens: Option<u64>,
    /// All that it has stored since it was last empty.
    pub stored_tokens: u64,
}

/// One rank of one worker: a sequence of batches, and the cache that they describe.
#[derive(Debug)]
pub struct Stream {
    id: StreamId,
    worker: String,
    model: String,
    pub(crate) holder: HolderId,
    pub(crate) shared: Arc<ModelState>,
    pub(crate) status: Arc<SharedStatus>,
    /// Its part of the fleet's total.
    pub(crate) memory_bytes: AtomicUsize,
    fleet_memory_bytes: Arc<AtomicUsize>,
    /// When its last change ended, by the journal's clock. It is the highest value during one.
    pub(crate) changed_at: AtomicU64,
    /// No other stream's lock, nor the fleet's, may be taken while this is held.
    pub(crate) inner: RwLock<Inner>,
}

#[derive(Debug)]
pub(crate) struct Inner {
    pub(crate) cursor: Cursor,
    pub(crate) ledger: Ledger,
    pub(crate) closed: bool,
    pub(crate) unreachable_since: Option<Instant>,
    /// Not to be scored, as when the socket may lead to another engine than the one that was meant.
    pub(crate) is_withheld: bool,
    /// Not to be scored until the engine has been asked for its traits.
    awaits_traits: bool,
    pub(crate) turnover: Turnover,
    /// The restarts and the cache resets that an upkeep has returned.
    pub(crate) announced: (u64, u64),
    noted_state: State,
    link_error: Option<(ErrorKind, String)>,
    replay_error: Option<String>,
}

impl Inner {
    fn state(&self) -> State {
        match self.cursor.link {
            Link::NeverUp => State::Connecting,
            Link::Up if self.closed => State::Down,
            Link::Down => State::Down,
            Link::Up if self.is_withheld || self.cursor.is_recovering() => State::Recovering,
            Link::Up if self.cursor.last.is_none() => State::Idle,
            Link::Up if self.awaits_traits => State::Recovering,
            Link::Up if self.ledger.is_exact() => State::Exact,
            Link::Up => State::Partial,
        }
    }

    #[inline]
    pub(crate) fn handle(&mut self, signal: Signal, fleet: &Fleet, now: Instant) -> Wants {
        match signal {
            _ if self.closed => return Wants::default(),
            Signal::Connected { .. } => {
                self.ledger.counters.connections += 1;
                (self.unreachable_since, self.link_error) = (None, None);
            }
            Signal::Disconnected { cause } => self.link_error = ErrorKind::Other.with(cause),
            Signal::Refused { cause } => self.link_error = ErrorKind::Refused.with(cause),
            Signal::ReplayFailed { cause } => self.replay_error = Some(format!("replay failed: {cause}")),
            Signal::Replayed { .. } | Signal::ReplayEnded => self.replay_error = None,
            Signal::Malformed => self.ledger.count_unreadable_batch(),
            _ => {}
        }
        self.cursor.streams = fleet.open_streams.load(Ordering::Relaxed);
        let wants = self.cursor.handle(signal, now, &mut self.ledger);
        if matches!(signal, Signal::Malformed) {
            self.ledger.last_error =
                ErrorKind::Other.with("a message was not a topic, an 8-byte sequence number and a payload");
        }
        self.ledger.expire_tiers(&fleet.limits, now);
        wants
    }
}

impl Stream {
    pub(crate) fn new(
        fleet: &Fleet,
        worker: &str,
        rank: u32,
        model: &str,
        options: StreamOptions,
        shared: Arc<ModelState>,
        holder: HolderId,
    ) -> Self {
        let id = StreamId(fleet.opened.fetch_add(1, Ordering::Relaxed));
        let notes = Notes { id, journal: fleet.tap.as_ref().map(|tap| tap.journal.clone()) };
        notes.note(Entry::Opened { worker, rank, model, options });
        let status = Arc::new(SharedStatus::default());
        let sampler = Sampler::new(fleet.queue.clone());
        let ledger = Ledger::new(shared.clone(), status.clone(), holder, rank, options, sampler, notes);
        let inner = Inner {
            cursor: Cursor::default(),
            ledger,
            closed: false,
            unreachable_since: None,
            is_withheld: false,
            awaits_traits: false,
            turnover: Turnover::default(),
            announced: (0, 0),
            noted_state: State::Connecting,
            link_error: None,
            replay_error: None,
        };
        Self {
            id,
            worker: worker.to_owned(),
            model: model.to_owned(),
            holder,
            shared,
            status,
            memory_bytes: AtomicUsize::new(0),
            fleet_memory_bytes: fleet.memory_bytes.clone(),
            changed_at: AtomicU64::new(0),
            inner: RwLock::new(inner),
        }
    }

    pub fn id(&self) -> StreamId {
        self.id
    }

    /// A small number that no other open stream of the model has.
    pub fn seat(&self) -> usize {
        self.holder.0 as usize
    }

    pub fn rank(&self) -> u32 {
        self.status.get().rank
    }

    pub fn vitals(&self) -> Vitals {
        let inner = self.inner.read();
        let cache = &inner.ledger.cache;
        let block_tokens = cache.block_tokens().unwrap_or(0) as u64;
        Vitals {
            capacity_tokens: inner
                .turnover
                .evicted_last_used
                .map(|_| cache.distinct_blocks() as u64 * block_tokens),
            stored_tokens: cache.holding.as_ref().map_or(0, |it| it.blocks_stored()) * block_tokens,
            restarts: inner.ledger.counters.restarts,
            clears: inner.ledger.clears,
            holds_adapters: !inner.ledger.cache.adapters.is_empty(),
            evicted_last_used: inner.turnover.evicted_last_used,
        }
    }

    /// How many batches have been applied.
    pub fn batches(&self) -> u64 {
        self.inner.read().ledger.counters.batches
    }

    pub fn worker(&self) -> &str {
        &self.worker
    }

    pub fn model(&self) -> &str {
        &self.model
    }

    pub fn state(&self) -> State {
        self.status.get().state
    }

    /// Lets requests name this adapter in place of the stream's model.
    pub fn add_adapter(&self, name: &str) {
        self.shared.adapters.add(name);
    }

    /// Lets requests give this name for the stream's model.
    pub fn add_alias(&self, name: &str) {
        self.shared.aliases.add(name);
    }

    pub fn set_hash_hints(&self, hints: HashHints) {
        self.update(|inner| {
            inner.ledger.notes.note(Entry::Hints(Cow::Borrowed(&hints)));
            inner.ledger.sampler.set_hints(hints);
        });
    }

    /// With `None` the engine is about to be asked, and the stream is not scored until then.
    pub fn set_traits(&self, traits: Option<Traits>) {
        self.update(|inner| {
            inner.awaits_traits = traits.is_none();
            if let Some(traits) = traits.filter(|&traits| traits != inner.ledger.traits) {
                inner.ledger.notes.note(Entry::Traits(traits));
                inner.ledger.traits = traits;
                self.shared.has_unchosen_ranks.fetch_or(traits.chooses_rank, Ordering::Relaxed);
            }
        });
    }

    /// Forgets every block, since the engine may have emptied its cache without saying so.
    pub fn presume_emptied(&self) {
        self.update(|inner| {
            if inner.ledger.cache.holds_blocks() {
                inner.ledger.interrupt(Break::Emptied);
            }
        });
    }

    /// Call it for each listing of the engine's adapters, with those that were unloaded or replaced since the last.
    pub fn review_adapters(&self, gone: &[String]) {
        self.update(|inner| inner.ledger.review_adapters(gone));
    }

    /// While it is in doubt whose socket this is, batches are applied but the stream is not scored.
    pub fn doubt_address(&self, in_doubt: bool) {
        self.update(|inner| inner.is_withheld = in_doubt);
    }

    /// Forgets every block. Those stored from now on count, as after a gap.
    pub fn reset(&self) {
        self.update(|inner| {
            inner.ledger.interrupt(Break::Gap);
            inner.ledger.last_error = ErrorKind::Other.with("the blocks were reset on request");
        });
    }

    /// Gives back all memory of a stream that is not connected. Its next connection starts afresh.
    pub(crate) fn start_afresh(&self) {
        self.update(|inner| {
            if inner.cursor.link != Link::Up {
                inner.ledger.notes.note(Entry::Expired);
                inner.ledger.reset();
                inner.cursor.last = None;
            }
        });
    }

    pub fn report(&self) -> Report {
        let inner = self.inner.read();
        let Inner { cursor, ledger, link_error, replay_error, .. } = &*inner;
        let holding = ledger.cache.holding.as_ref();
        let mut caveats = ledger.caveats();
        caveats.add_if(ledger.options.ignore_repeated_stores, Caveat::RepeatsIgnored);
        caveats.add_if(cursor.is_replay_mute(), Caveat::ReplayUnanswered);
        let (error_kind, error) = link_error.clone().or(ledger.last_error.clone()).unzip();
        Report {
            rank: ledger.rank,
            state: inner.state(),
            last_seq: cursor.last.map(|last| last.seq),
            block_size: ledger.cache.block_tokens().map(|tokens| tokens as u32),
            blocks: holding.map_or(0, Holding::held_blocks),
            offloaded_blocks: ledger.cache.offloaded_blocks(),
            orphan_blocks: holding.map_or(0, Holding::orphan_blocks),
            has_turned_over: holding.is_some_and(|it| it.newest_evicted_stamp().is_some()),
            memory_bytes: ledger.cache.heap_bytes(),
            caveats: caveats.list(),
            error: match (error, replay_error) {
                (Some(loss), Some(replay)) if link_error.is_none() => Some(format!("{loss}; {replay}")),
                (error, replay) => error.or(replay.clone()),
            },
            error_kind: error_kind.unwrap_or_default(),
            disconnected_since: inner.unreachable_since,
            hashes: ledger.sampler.report(),
            counters: Counters { duplicate_batches: cursor.duplicates, ..ledger.counters },
        }
    }

    /// Changes the stream, and then tells readers and the memory limit how it stands.
    #[inline]
    pub(crate) fn update<T>(&self, change: impl FnOnce(&mut Inner) -> T) -> T {
        self.update_locked(&mut self.inner.write(), change)
    }

    #[inline]
    pub(crate) fn update_locked<T>(&self, inner: &mut Inner, change: impl FnOnce(&mut Inner) -> T) -> T {
        let result = change(inner);
        let ledger @ Ledger { rank, cache, sampler, notes, .. } = &inner.ledger;
        let has_orphans = cache.holding.as_ref().is_some_and(|holding| holding.orphan_blocks() > 0);
        let status = Status {
            state: inner.state(),
            rank: *rank,
            layered: cache.is_layered(),
            goes_by_hash: ledger.goes_by_hash(),
            is_only_likely: ledger.is_tree_only_likely(),
            drops_block: ledger.drops_block(),
            would_hide_scope: ledger.would_hide_scope(),
            shares_requests: ledger.traits.chooses_rank,
            awaits_parents: has_orphans && (sampler.scheme().is_some() || sampler.may_be_guessed()),
        };
        let change = usize::from(status.needs_hashes()).wrapping_sub(self.status.get().needs_hashes().into());
        if change != 0 {
            self.shared.rehashing.fetch_add(change, Ordering::Relaxed);
        }
        self.status.set(status);
        if std::mem::replace(&mut inner.noted_state, status.state) != status.state {
            notes.note(Entry::State(status.state));
        }
        let (bytes, before) = (cache.heap_bytes(), self.memory_bytes.load(Ordering::Relaxed));
        if bytes != before {
            self.memory_bytes.store(bytes, Ordering::Relaxed);
            self.fleet_memory_bytes.fetch_add(bytes.wrapping_sub(before), Ordering::Relaxed);
        }
        result
    }
}
