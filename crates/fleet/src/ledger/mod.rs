//! One stream's picture of its engine's cache, and how far it can be trusted.
//!
//! The first full-attention group on the GPU is the *primary*: its stores carry tokens, and it
//! alone lives in the shared tree. Other groups and offload tiers are kept by hash.

mod adapters;
mod groups;
mod hit;
mod keys;
mod primary;
mod repeats;
mod saved;
mod tiers;
mod trust;
mod unconfirmed;

use std::cell::RefCell;
use std::sync::Arc;

use kvatlas_events::{BatchError, Decoder, EngineHash, Event, Location, Removed, Skip, SkipReason, Stored};
use kvatlas_index::{BlockKey, Copies, HolderId, Holding};

use self::adapters::AdapterRoots;
use self::groups::GroupBlocks;
pub use self::keys::block_keys;
use self::repeats::RootStore;
pub(crate) use self::saved::SavedLedger;
use self::tiers::TierBlocks;
use self::unconfirmed::{GroupBlock, Unconfirmed};
use crate::cursor::Break;
use crate::hashing::Sampler;
use crate::journal::Notes;
use crate::model_state::ModelState;
use crate::report::{Caveat, Caveats, Counters};
use crate::status::SharedStatus;
use crate::{Entry, ErrorKind, StreamOptions, Traits};

/// For how many further removals an evicted block keeps its place, so that a tier can still name
/// it. A stream that has no tier yet gets less, since most never will.
const GRACE_BLOCKS: u64 = 256;
const GRACE_BLOCKS_WITH_TIERS: u64 = 8192;
/// After a batch that needed more than this many keys or hashes, their buffer is given back.
const KEPT_BUFFER_ITEMS: usize = 1 << 16;

thread_local! {
    /// Shared by a thread's streams, so that it stays in the processor's cache.
    static WORKSPACE: RefCell<Workspace> = RefCell::default();
}

#[derive(Default)]
struct Workspace {
    decoder: Decoder,
    keys: Vec<BlockKey>,
    /// vLLM sends an event for each evicted block. Consecutive ones are applied together.
    evicted: Vec<EngineHash>,
}

#[derive(Debug)]
pub(crate) struct Ledger {
    shared: Arc<ModelState>,
    status: Arc<SharedStatus>,
    holder: HolderId,
    pub(crate) options: StreamOptions,
    pub(crate) traits: Traits,
    pub(crate) rank: u32,
    pub(crate) counters: Counters,
    /// Announced ones, and the starts of the engine's processes.
    pub(crate) clears: u64,
    pub(crate) last_error: Option<(ErrorKind, String)>,
    pub(crate) cache: Cache,
    pub(crate) sampler: Sampler,
    pub(crate) notes: Notes,
}

/// Everything that ends with the engine's process.
#[derive(Debug, Default)]
pub(crate) struct Cache {
    pub(crate) holding: Option<Holding>,
    groups: Vec<GroupBlocks>,
    tiers: Vec<TierBlocks>,
    /// The primary's entries for the first part of a block, which `prefix_match_unit` makes.
    partials: Copies,
    unconfirmed: Unconfirmed,
    pub(crate) adapters: AdapterRoots,
    last_root: Option<RootStore>,
    facts: Facts,
    caveats: Caveats,
}

#[derive(Clone, Copy, Debug, Default, serde::Serialize, serde::Deserialize)]
struct Facts {
    /// No change to the GPU cache, or to the offload tiers, was missed.
    gpu_whole: bool,
    tiers_whole: bool,
    /// This process or an earlier one offloads, so a clear does not empty the whole cache.
    offloads: bool,
    primary_group: Option<u32>,
    primary_kind_stated: bool,
    /// A GPU store has given the geometry since the cache was last empty or in doubt.
    geometry_settled: bool,
    /// Such a store named the GPU as its medium.
    geometry_is_the_gpus: bool,
    rank_seen: bool,
    /// Some block's identity held more than its tokens.
    extra_keys_seen: bool,
    /// There were more groups than are tracked, so no hit can be confirmed.
    groups_overflowed: bool,
    /// Several groups announce their blocks as one, so a block counts only until any of them evicts it.
    #[serde(default)]
    has_unnamed_groups: bool,
    /// Its events have a place for salts and media.
    #[serde(default)]
    shows_salts: bool,
    /// Requests with a salt or media are about, whatever the events say.
    #[serde(default)]
    scope_is_in_use: bool,
    /// So are requests with SGLang's `extra_key` and no salt.
    #[serde(default)]
    has_extra_keys: bool,
}

impl Facts {
    /// The blocks that had them are gone.
    fn end_hidden_scopes(&mut self) {
        (self.scope_is_in_use, self.has_extra_keys) = (false, false);
    }

    /// No change to the cache was missed.
    #[inline]
    fn is_whole(self) -> bool {
        self.gpu_whole && (self.tiers_whole || !self.offloads)
    }
}

impl Cache {
    pub(crate) fn is_whole(&self) -> bool {
        self.facts.is_whole()
    }

    pub(crate) fn holds_blocks(&self) -> bool {
        self.gpu_blocks() + self.offloaded_blocks() > 0
    }

    fn gpu_blocks(&self) -> usize {
        self.holding.as_ref().map_or(0, Holding::held_blocks)
            + self.groups.iter().map(|group| group.blocks.len()).sum::<usize>()
    }

    pub(crate) fn is_layered(&self) -> bool {
        !self.groups.is_empty() || !self.tiers.is_empty()
    }

    /// A block that several tiers have counts once.
    pub(crate) fn distinct_blocks(&self) -> usize {
        let count = if self.tiers.is_empty() { Holding::held_blocks } else { Holding::known_blocks };
        self.holding.as_ref().map_or(0, count)
    }

    pub(crate) fn offloaded_blocks(&self) -> usize {
        self.tiers.iter().map(|tier| tier.blocks.len()).sum()
    }

    #[inline]
    pub(crate) fn heap_bytes(&self) -> usize {
        self.holding.as_ref().map_or(0, Holding::heap_bytes)
            + self.partials.heap_bytes()
            + self.unconfirmed.heap_bytes()
            + self.adapters.heap_bytes()
            + self.groups.iter().map(|group| group.blocks.heap_bytes()).sum::<usize>()
            + self.tiers.iter().map(|tier| tier.blocks.heap_bytes()).sum::<usize>()
    }

    /// Whether some group has blocks that the tree has no place for.
    #[inline]
    pub(crate) fn lacks_positions(&self) -> bool {
        self.groups.iter().any(|group| !group.lies_on(self.block_tokens()))
    }

    pub(crate) fn smallest_block_tokens(&self) -> Option<usize> {
        self.groups.iter().filter_map(GroupBlocks::smallest_block_tokens).chain(self.block_tokens()).min()
    }

    pub(crate) fn block_tokens(&self) -> Option<usize> {
        Some(self.holding.as_ref()?.index().geometry().block_tokens())
    }

    fn trim_all(&mut self) {
        if let Some(holding) = &mut self.holding {
            holding.trim_all(pins(&self.tiers, &self.unconfirmed));
        }
    }
}

/// Whether a block that is not held keeps its place, for a tier or in case a store confirms it.
#[inline]
fn pins(tiers: &[TierBlocks], unconfirmed: &Unconfirmed) -> impl Fn(EngineHash) -> bool {
    |hash| {
        tiers.iter().any(|tier| tier.blocks.contains(hash))
            || (unconfirmed.has_blocks() && unconfirmed.is_in_doubt(GroupBlock::primary(hash)))
    }
}

impl Ledger {
    pub(crate) fn new(
        shared: Arc<ModelState>,
        status: Arc<SharedStatus>,
        holder: HolderId,
        rank: u32,
        options: StreamOptions,
        sampler: Sampler,
        notes: Notes,
    ) -> Self {
        Self {
            shared,
            status,
            holder,
            options,
            traits: Traits::default(),
            rank,
            counters: Counters::default(),
            clears: 0,
            last_error: None,
            cache: Cache::default(),
            sampler,
            notes,
        }
    }

    /// Drops all blocks, their places and what was learned of the engine's layout.
    pub(crate) fn reset(&mut self) {
        self.status.stop_being_exact();
        let Facts { offloads, scope_is_in_use, has_extra_keys, .. } = self.cache.facts;
        let facts = Facts { offloads, scope_is_in_use, has_extra_keys, ..Facts::default() };
        self.cache = Cache { facts, ..Cache::default() };
    }

    /// Drops about this share of the blocks, the coldest first.
    pub(crate) fn shed(&mut self, share: f64) {
        self.doubt();
        (self.cache.partials, self.cache.unconfirmed) = Default::default();
        let Cache { holding, groups, tiers, caveats, .. } = &mut self.cache;
        caveats.add(Caveat::MemoryLimit);
        if let Some(holding) = holding {
            let before = holding.known_blocks();
            holding.shed(share);
            self.counters.shed_blocks += (before - holding.known_blocks()) as u64;
        }
        let by_hash = groups
            .iter_mut()
            .map(|group| &mut group.blocks)
            .chain(tiers.iter_mut().map(|tier| &mut tier.blocks));
        for blocks in by_hash {
            let before = blocks.len();
            blocks.retain(|hash| holding.as_ref().is_some_and(|holding| holding.knows(hash)));
            self.counters.shed_blocks += (before - blocks.len()) as u64;
        }
        self.cache.trim_all();
        self.cache.adapters.sweep(self.cache.holding.as_ref());
    }

    /// For a limit so low that the tables of a nearly empty stream exceed it.
    pub(crate) fn shed_everything(&mut self) {
        self.counters.shed_blocks +=
            self.cache.holding.take().map_or(0, |holding| holding.known_blocks()) as u64;
        self.shed(1.0);
    }

    /// Scores may be too low from now on.
    fn doubt(&mut self) {
        self.status.stop_being_exact();
        (self.cache.facts.gpu_whole, self.cache.facts.tiers_whole) = (false, false);
    }

    /// A removal may have been missed.
    fn note_gap(&mut self) {
        self.counters.gaps += 1;
        self.forget();
    }

    /// Any block may have been removed unseen.
    fn forget(&mut self) {
        self.doubt();
        (self.cache.partials, self.cache.unconfirmed) = Default::default();
        let Cache { holding, groups, tiers, .. } = &mut self.cache;
        groups.iter_mut().for_each(GroupBlocks::clear);
        let had_offloaded = tiers.iter().any(|tier| !tier.blocks.is_empty());
        tiers.iter_mut().for_each(TierBlocks::clear);
        holding.iter_mut().for_each(Holding::forget);
        if had_offloaded {
            self.cache.trim_all();
        }
    }

    #[inline]
    fn apply_events(
        &mut self,
        seq: u64,
        payload: &[u8],
        workspace: &mut Workspace,
    ) -> Result<Option<u32>, BatchError> {
        let Workspace { decoder, keys, evicted } = workspace;
        let mut batch = decoder.open(payload)?;
        while let Some(event) = batch.next_event()? {
            match event {
                Event::Removed(removed) if self.is_primary(removed.location) => {
                    evicted.extend(removed.hashes);
                    batch.read_repeats(evicted);
                }
                Event::Removed(removed) => self.remove_by_hash(removed),
                Event::Stored(stored) => {
                    self.evict(evicted);
                    self.sampler.observe(&stored, is_gpu(stored.location), (seq, self.counters.batches));
                    self.store(&stored, keys);
                }
                Event::Cleared => {
                    self.evict(evicted);
                    self.clear();
                }
                Event::Skipped(skip) => self.skip(skip),
            }
        }
        batch.finish()
    }

    #[inline]
    fn is_primary(&self, location: Location) -> bool {
        is_gpu(location) && self.cache.facts.primary_group == Some(location.group)
    }

    #[inline]
    fn store(&mut self, stored: &Stored, keys: &mut Vec<BlockKey>) {
        self.counters.stored_blocks += stored.hashes.len() as u64;
        self.cache.caveats.add_if(stored.old_layout, Caveat::OldLayout);
        self.cache.facts.shows_salts |= !stored.omits_extra_keys;
        if !is_gpu(stored.location) {
            return self.store_in_tier(stored, keys);
        }
        self.choose_primary(stored);
        let may_be_report = self.may_be_report(stored);
        if self.is_primary(stored.location) {
            self.store_primary(stored, may_be_report, keys)
        } else {
            self.store_in_group(stored, may_be_report)
        }
    }

    fn remove_by_hash(&mut self, removed: Removed) {
        self.counters.removed_blocks += removed.hashes.len() as u64;
        if is_gpu(removed.location) {
            self.remove_from_group(removed)
        } else {
            self.remove_from_tier(removed)
        }
    }

    fn clear(&mut self) {
        self.clears += 1;
        // What a first replay brings happened before the engine was followed.
        let Counters { connections, batches, replayed_batches, .. } = self.counters;
        self.counters.cache_resets += u64::from(connections > 1 || batches > replayed_batches);
        (self.cache.partials, self.cache.unconfirmed) = Default::default();
        let Cache { holding, groups, tiers, facts, unconfirmed, .. } = &mut self.cache;
        groups.iter_mut().for_each(GroupBlocks::clear);
        tiers.iter_mut().filter(|tier| tier.is_cleared_with_the_gpu()).for_each(TierBlocks::clear);
        if self.traits.clear_may_empty_tiers && tiers.iter().any(|tier| !tier.blocks.is_empty()) {
            self.status.stop_being_exact();
            facts.tiers_whole = false;
            tiers.iter_mut().for_each(TierBlocks::clear);
            self.last_error = ErrorKind::Emptied
                .with("the engine cleared its cache, and may have emptied its offload tiers too");
        }
        if let Some(holding) = holding {
            holding.clear(pins(tiers, unconfirmed));
        }
        (facts.gpu_whole, facts.geometry_settled) = (true, false);
        facts.end_hidden_scopes();
    }

    pub(crate) fn count_unreadable_batch(&mut self) {
        self.counters.unreadable_batches += 1;
        self.counters.batches_at_unreadable = Some(self.counters.batches);
    }

    #[cold]
    fn skip(&mut self, Skip { reason, may_remove }: Skip) {
        self.counters.skipped_events[reason as usize] += 1;
        self.counters.batches_at_unreadable = Some(self.counters.batches);
        self.cache.caveats.add(Caveat::SkippedEvents);
        self.last_error = ErrorKind::Other.with(reason);
        if may_remove {
            self.note_gap();
        } else if reason != SkipReason::UnknownType {
            self.doubt();
        }
    }

    #[inline]
    fn note_rank(&mut self, rank: u32) {
        // Two ranks are two caches, and their blocks have just been mixed.
        if self.cache.facts.rank_seen && rank != self.rank {
            self.reset();
            self.cache.caveats.add(Caveat::MixedRanks);
        }
        (self.rank, self.cache.facts.rank_seen) = (rank, true);
    }

    /// The cursor gives it the batches in order, and tells it of every break in that order.
    #[inline]
    pub(crate) fn apply(&mut self, seq: u64, payload: &[u8], replayed: bool) {
        self.notes.note(Entry::Batch { seq, payload, replayed });
        self.counters.batches += 1;
        self.counters.replayed_batches += u64::from(replayed);
        let outcome = WORKSPACE.with_borrow_mut(|workspace| {
            let outcome = self.apply_events(seq, payload, workspace);
            self.evict(&mut workspace.evicted);
            if workspace.keys.capacity() + workspace.evicted.capacity() > KEPT_BUFFER_ITEMS {
                (workspace.keys, workspace.evicted) = Default::default();
            }
            outcome
        });
        match outcome {
            Ok(rank) => rank.into_iter().for_each(|rank| self.note_rank(rank)),
            Err(error) => {
                self.count_unreadable_batch();
                self.last_error = ErrorKind::Other.with(error);
                self.note_gap();
            }
        }
        if self.cache.unconfirmed.has_blocks() {
            let cache_blocks = self.cache.gpu_blocks();
            if self.cache.unconfirmed.expire(self.counters.removed_blocks, cache_blocks) {
                self.cache.trim_all();
            }
        }
        let Cache { holding, tiers, unconfirmed, .. } = &mut self.cache;
        if let Some(holding) = holding {
            holding.settle(
                if tiers.is_empty() { GRACE_BLOCKS } else { GRACE_BLOCKS_WITH_TIERS },
                pins(tiers, unconfirmed),
            );
        }
    }

    pub(crate) fn interrupt(&mut self, cause: Break) {
        self.notes.note(Entry::Break(cause));
        let loss = match cause {
            Break::Origin | Break::Restart => None,
            Break::LateJoin => Some("the engine's first batches were missed"),
            Break::Gap => Some("batches were lost"),
            Break::Unproven => Some("the engine may have restarted, and replay did not show otherwise"),
            Break::Emptied => {
                Some("the engine has slept or taken new weights, and may have emptied its cache")
            }
        };
        if matches!(cause, Break::Origin | Break::Unproven | Break::Restart) {
            self.sampler.forget_process();
        }
        // A late join that follows from a break is not the cause.
        if cause != Break::LateJoin || self.last_error.is_none() {
            let kind = if cause == Break::Emptied { ErrorKind::Emptied } else { ErrorKind::Other };
            self.last_error = loss.and_then(|loss| kind.with(loss));
        }
        match cause {
            Break::Origin => {
                // Places left from an unproven reconnection turn out to be another process's.
                if self.cache.holding.is_some() {
                    self.count_restart();
                }
                self.clears += 1;
                self.reset();
                (self.cache.facts.gpu_whole, self.cache.facts.tiers_whole) = (true, true);
            }
            Break::LateJoin => self.doubt(),
            Break::Gap => self.note_gap(),
            Break::Emptied => {
                self.counters.cache_resets += 1;
                self.forget();
            }
            Break::Unproven => {
                self.note_gap();
                // Another process may have other settings. The places do no harm if it has, unless a
                // chain has hashes of two seeds: its ancestors would be implied but never removed.
                let holding = self.cache.holding.take().filter(|holding| !holding.has_mixed_hashes());
                self.reset();
                self.cache.holding = holding;
                // Adopting an earlier process's orphans would bring in the hashes of its seed.
                self.cache.holding.iter_mut().for_each(Holding::drop_orphans);
            }
            Break::Restart => {
                self.count_restart();
                self.reset();
            }
        }
    }

    fn count_restart(&mut self) {
        self.counters.restarts += 1;
        self.counters.batches_at_unreadable = None;
        self.cache.facts.end_hidden_scopes();
    }
}

fn is_gpu(location: Location) -> bool {
    location.medium.is_none() && location.owner.is_none() && !location.remote
}
