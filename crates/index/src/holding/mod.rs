//! One worker's blocks: its hashes for the runs of the shared tree, and which of them it holds.
//!
//! A block is *known* while its hash has a place, and *held* while the worker has a copy on the
//! GPU. A block stays known a little longer than it is held, and for as long as anything under it
//! or in another tier needs its place.

mod branch;
mod locator;
mod orphans;
mod presence;
mod remove;
mod segment;
mod store;
mod trim;

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use kvatlas_events::EngineHash;
use slab::Slab;

pub use self::branch::Branch;
use self::locator::Locator;
pub use self::orphans::Ancestry;
use self::orphans::Orphans;
use self::segment::{Place, Segment, SegmentId};
pub use self::store::{Claim, Placement};
use crate::{BlockKey, HolderId, Index};

/// A hash and a key, with their room to grow.
const BYTES_PER_BLOCK: usize = 20;
/// A segment and its run, with their table entries and the allocator's overhead.
const BYTES_PER_SEGMENT: usize = 512;

/// One worker's part of an [`Index`]. Dropping it takes the worker's blocks out of the tree.
#[derive(Debug)]
pub struct Holding {
    index: Arc<Index>,
    holder: HolderId,
    segments: Slab<Segment>,
    /// Every segment that has a parent, ordered by the block it hangs from.
    forks: BTreeSet<(Place, SegmentId)>,
    locator: Locator,
    orphans: Orphans,
    /// Where the next store's parent and the next removal probably are.
    last_stored: Option<Place>,
    next_removed: Option<Place>,
    /// Segments that lost blocks, each with the value of `blocks_removed` when it joined.
    cooling: VecDeque<(SegmentId, u64)>,
    /// These two counts are the only clocks.
    blocks_stored: u64,
    blocks_removed: u64,
    /// The latest `stored_at` of a segment that has lost a block since the cache was last empty.
    newest_evicted: Option<u64>,
    /// When to look for remembered places that have expired, if there are any.
    next_sweep: Option<u64>,
    tally: Tally,
}

#[derive(Debug, Default)]
struct Tally {
    known: usize,
    known_orphans: usize,
    held: usize,
    most_held: usize,
    irregular_bytes: usize,
    /// Some place has had two hashes, so a path may join blocks of different chains.
    mixed_hashes: bool,
}

impl Holding {
    pub fn new(index: Arc<Index>, holder: HolderId) -> Self {
        Self {
            index,
            holder,
            segments: Slab::new(),
            forks: BTreeSet::new(),
            locator: Locator::default(),
            orphans: Orphans::default(),
            last_stored: None,
            next_removed: None,
            cooling: VecDeque::new(),
            blocks_stored: 0,
            blocks_removed: 0,
            newest_evicted: None,
            next_sweep: None,
            tally: Tally::default(),
        }
    }

    pub fn index(&self) -> &Arc<Index> {
        &self.index
    }

    /// How many blocks are held, orphans included. Copies of one block count once.
    pub fn held_blocks(&self) -> usize {
        self.tally.held
    }

    /// How many blocks have a place, held or not.
    pub fn known_blocks(&self) -> usize {
        self.tally.known
    }

    /// The clock with which chains are stamped when they gain a block.
    pub fn blocks_stored(&self) -> u64 {
        self.blocks_stored
    }

    /// The latest stamp of a chain that has lost a block. Hits leave no stamp, so an earlier one
    /// says less about how far eviction has come.
    pub fn newest_evicted_stamp(&self) -> Option<u64> {
        self.newest_evicted
    }

    /// An upper estimate of the heap that this worker takes, as if it shared no key with another.
    pub fn heap_bytes(&self) -> usize {
        self.tally.known * BYTES_PER_BLOCK
            + self.segments.len() * BYTES_PER_SEGMENT
            + self.tally.irregular_bytes
            + self.locator.heap_bytes()
            + self.orphans.heap_bytes()
    }

    /// Whether some place has had two hashes, as after a restart with another seed.
    pub fn has_mixed_hashes(&self) -> bool {
        self.tally.mixed_hashes
    }

    /// For a restored holding, whose branches do not show it.
    pub fn note_mixed_hashes(&mut self) {
        self.tally.mixed_hashes = true;
    }

    pub fn knows(&self, hash: EngineHash) -> bool {
        self.locate(hash).is_some()
    }

    pub fn holds(&self, hash: EngineHash) -> bool {
        self.locate_by(hash, Segment::find_held).is_some()
    }

    /// Every held block, with a number of copies. A block may come more than once.
    pub fn copies(&self) -> impl Iterator<Item = (EngineHash, u32)> {
        self.segments.iter().flat_map(|(_, Segment { hashes, presence, .. })| {
            let firsts = (0..presence.end())
                .filter(|&offset| presence.holds(offset))
                .map(|offset| (hashes[offset], 1));
            firsts.chain(presence.spares().iter().map(|spare| (spare.hash, spare.copies.into())))
        })
    }

    /// The key and hash of a first block that another worker holds too.
    pub fn shared_root(&self) -> Option<(BlockKey, EngineHash)> {
        let mut roots =
            self.segments.iter().map(|(_, segment)| segment).filter(|it| it.parent.is_none() && !it.orphan);
        roots.find_map(|segment| {
            let tree = self.index.tree.read();
            let run = Some(tree.run(segment.run)).filter(|_| segment.presence.cutoff() > 0)?;
            let is_shared =
                run.extents.iter().any(|extent| extent.holder != self.holder && extent.cutoff > 0);
            is_shared.then(|| (run.keys[0], segment.hashes[0]))
        })
    }

    /// How many blocks the chain that ends with `hash` has, if its start is known.
    pub fn depth_of(&self, hash: EngineHash) -> Option<usize> {
        let place = self.locate(hash)?;
        let segment = self.segment(place.segment);
        (!segment.orphan).then(|| segment.depth as usize + usize::from(place.offset) + 1)
    }

    /// The hash of a block and those of its known ancestors, from the block upwards.
    pub fn lineage(&self, hash: EngineHash) -> impl Iterator<Item = EngineHash> {
        let places = self.places_up_from(self.locate(hash));
        places.flat_map(|place| {
            self.segment(place.segment).hashes[..=place.offset.into()].iter().rev().copied()
        })
    }

    /// Fills `hashes` with this worker's hashes for the leading `keys` that it knows, and returns
    /// how many of them it holds without a hole.
    pub fn trace(&self, keys: &[BlockKey], hashes: &mut Vec<EngineHash>) -> usize {
        hashes.clear();
        let mut held = 0;
        for (run, matched) in self.index.tree.read().walk(keys) {
            let Some(segment) = run.segment_of(self.holder).map(|id| self.segment(id)) else { break };
            if held == hashes.len() {
                held += matched.min(segment.presence.cutoff());
            }
            hashes.extend_from_slice(&segment.hashes[..matched.min(segment.hashes.len())]);
        }
        held
    }

    fn segment(&self, id: SegmentId) -> &Segment {
        &self.segments[id as usize]
    }

    fn segment_ids(&self) -> Vec<SegmentId> {
        self.segments.iter().map(|(id, _)| id as SegmentId).collect()
    }

    /// A place, then the fork that its segment hangs from, and so on to the top.
    fn places_up_from(&self, start: Option<Place>) -> impl Iterator<Item = Place> {
        std::iter::successors(start, |place| self.segment(place.segment).parent)
    }

    fn children(&self, segment: SegmentId) -> impl DoubleEndedIterator<Item = (Place, SegmentId)> {
        let (first, last) = (Place { segment, offset: 0 }, Place { segment, offset: u16::MAX });
        self.forks.range((first, 0)..(last, 0)).copied()
    }

    #[inline]
    fn is_at(&self, place: Place, hash: EngineHash) -> bool {
        let segment = self.segments.get(place.segment as usize);
        segment.and_then(|segment| segment.hashes.get(usize::from(place.offset))) == Some(&hash)
    }

    fn locate(&self, hash: EngineHash) -> Option<Place> {
        self.locate_by(hash, Segment::find)
    }

    #[inline]
    fn locate_by(
        &self,
        hash: EngineHash,
        find: impl Fn(&Segment, EngineHash) -> Option<u16>,
    ) -> Option<Place> {
        self.locator.find(hash, |id| {
            Some(Place { segment: id, offset: find(self.segments.get(id as usize)?, hash)? })
        })
    }

    /// Changes a segment, and keeps the tally in step. The tree does not hear of it until `publish`.
    #[inline]
    fn change<T>(&mut self, id: SegmentId, edit: impl FnOnce(&mut Segment) -> T) -> T {
        self.tally.change(&mut self.segments[id as usize], edit)
    }

    #[inline]
    fn publish(&self, id: SegmentId) {
        let segment = self.segment(id);
        self.index.tree.write().set_extent(segment.run, segment.extent(self.holder, id));
    }

    fn rebuild_locator(&mut self) {
        self.locator.reset(self.tally.most_hashes(), self.segments.capacity());
        for (id, segment) in &self.segments {
            self.locator.fill(&segment.hashes, id as SegmentId);
            for alias in segment.aliases() {
                self.locator.fill(&[alias], id as SegmentId);
            }
        }
    }
}

impl Tally {
    /// As if every spare copy had a hash of its own.
    fn most_hashes(&self) -> usize {
        self.known + self.irregular_bytes / size_of::<presence::Spare>()
    }

    #[inline]
    fn change<T>(&mut self, segment: &mut Segment, edit: impl FnOnce(&mut Segment) -> T) -> T {
        let measure = |segment: &Segment| {
            (segment.hashes.len(), segment.presence.held(), segment.presence.heap_bytes())
        };
        let before = measure(segment);
        let result = edit(segment);
        let after = measure(segment);
        self.known = self.known + after.0 - before.0;
        self.held = self.held + after.1 - before.1;
        self.irregular_bytes = self.irregular_bytes + after.2 - before.2;
        self.most_held = self.most_held.max(self.held);
        if segment.orphan {
            self.known_orphans = self.known_orphans + after.0 - before.0;
        }
        result
    }
}

impl Drop for Holding {
    fn drop(&mut self) {
        let tops = self.segments.iter().filter(|(_, segment)| segment.parent.is_none());
        for top in tops.map(|(id, _)| id as SegmentId).collect::<Vec<_>>() {
            self.drop_subtree(top);
        }
    }
}
