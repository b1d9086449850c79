//! Chains whose parent was never announced, and how they find their place.
//!
//! An orphan is stored like any chain from the root, with its first key scrambled by the unknown
//! parent's hash, its *anchor*. So removals, clears, limits and snapshots apply to it unchanged,
//! and no prompt matches it.

use std::collections::{BTreeSet, VecDeque};

use hashbrown::{HashMap, HashSet};
use kvatlas_events::EngineHash;

use super::segment::{Place, SegmentId};
use super::{Claim, Holding};
use crate::BlockKey;

/// Per holding. Past it, further orphans are dropped until removals make room.
pub(super) const MAX_ORPHAN_BLOCKS: usize = 1 << 18;
/// Past it the record starts afresh, and earlier orphans no longer prove their ancestors.
const MAX_NOTED_REMOVALS: usize = 1 << 13;

/// Scrambles an orphan's first key, or restores it.
pub(super) fn toggle_anchor(key: BlockKey, anchor: EngineHash) -> BlockKey {
    BlockKey(key.0 ^ BlockKey(0).unmatchable(anchor.0).0)
}

#[derive(Debug, Default)]
pub(super) struct Orphans {
    anchors: HashMap<EngineHash, Anchor>,
    anchor_of_top: HashMap<SegmentId, EngineHash>,
    /// The order in which to ask siblings about anchors. It may name some that are gone.
    inquiries: VecDeque<EngineHash>,
    /// What was removed while there were orphans. Any of it may turn out to be an ancestor.
    removed: HashSet<EngineHash>,
}

#[derive(Debug, Default)]
struct Anchor {
    tops: BTreeSet<SegmentId>,
    /// A store showed that the ancestors were held, and every removal since is in `removed`.
    proved: bool,
}

impl Orphans {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.anchors.is_empty()
    }

    pub(super) fn anchor_of(&self, top: SegmentId) -> Option<EngineHash> {
        self.anchor_of_top.get(&top).copied()
    }

    pub(super) fn insert(&mut self, anchor: EngineHash, top: SegmentId) {
        if self.anchor_of_top.try_insert(top, anchor).is_err() {
            return;
        }
        if self.inquiries.len() > 2 * self.anchors.len() {
            self.inquiries = self.anchors.keys().copied().collect();
        }
        self.anchors.entry(anchor).or_default().tops.insert(top);
        self.inquiries.push_front(anchor);
    }

    pub(super) fn remove(&mut self, top: SegmentId) {
        let Some(hash) = self.anchor_of_top.remove(&top) else { return };
        if let Some(anchor) = self.anchors.get_mut(&hash) {
            anchor.tops.remove(&top);
            if anchor.tops.is_empty() {
                self.anchors.remove(&hash);
            }
        }
        if self.is_empty() {
            *self = Self::default();
        }
    }

    pub(super) fn prove(&mut self, top: SegmentId) {
        if let Some(anchor) = self.anchor_of(top).and_then(|hash| self.anchors.get_mut(&hash)) {
            anchor.proved = true;
        }
    }

    pub(super) fn doubt_all(&mut self) {
        self.anchors.values_mut().for_each(|anchor| anchor.proved = false);
        self.removed.clear();
    }

    pub(super) fn note_removed(&mut self, hashes: &[EngineHash]) {
        if self.removed.len() + hashes.len() > MAX_NOTED_REMOVALS {
            self.doubt_all();
        } else {
            self.removed.extend(hashes);
        }
    }

    pub(super) fn heap_bytes(&self) -> usize {
        let tables = self.anchors.allocation_size() + self.anchor_of_top.allocation_size();
        tables + self.removed.allocation_size() + self.inquiries.capacity() * size_of::<EngineHash>()
    }
}

/// A whole chain from a prompt's start, as one worker hashed it.
#[derive(Debug, Default)]
pub struct Ancestry {
    pub(crate) keys: Vec<BlockKey>,
    pub(crate) hashes: Vec<EngineHash>,
}

impl Holding {
    /// How many blocks wait for an unknown parent.
    pub fn orphan_blocks(&self) -> usize {
        self.tally.known_orphans
    }

    pub fn drop_orphans(&mut self) {
        let tops: Vec<_> = self.orphans.anchor_of_top.keys().copied().collect();
        tops.into_iter().for_each(|top| self.drop_subtree(top));
    }

    /// The position of the last of these hashes that an orphan waits for.
    pub fn last_awaited(&self, hashes: impl Iterator<Item = EngineHash>) -> Option<usize> {
        hashes
            .enumerate()
            .filter(|(_, hash)| self.orphans.anchors.contains_key(hash))
            .last()
            .map(|(at, _)| at)
    }

    /// Up to `most` of the parents that orphans wait for: new ones first, then each in its turn.
    pub fn missing_parents(&mut self, most: usize) -> Vec<EngineHash> {
        let Orphans { inquiries, anchors, .. } = &mut self.orphans;
        let asked = std::iter::from_fn(|| inquiries.pop_front());
        let missing: Vec<_> = asked.filter(|hash| anchors.contains_key(hash)).take(most).collect();
        inquiries.extend(&missing);
        missing
    }

    /// The chain that ends with `hash`, for a sibling in the same index that misses it.
    pub fn ancestry(&self, hash: EngineHash) -> Option<Ancestry> {
        let last = self
            .locate(hash)
            .filter(|place| !self.segment(place.segment).orphan && !self.tally.mixed_hashes)?;
        let places: Vec<Place> = self.places_up_from(Some(last)).collect();
        let (mut ancestry, tree) = (Ancestry::default(), self.index.tree.read());
        for place in places.into_iter().rev() {
            let (segment, blocks) = (self.segment(place.segment), ..=usize::from(place.offset));
            ancestry.keys.extend(&tree.run(segment.run).keys[blocks]);
            ancestry.hashes.extend(&segment.hashes[blocks]);
        }
        Some(ancestry)
    }

    /// Learns where a chain's hashes sit and attaches the orphans under it. Their ancestors count
    /// as held if a store proved them and no removal has named them since.
    pub fn adopt(&mut self, Ancestry { keys, hashes }: &Ancestry) {
        let Orphans { anchors, removed, .. } = &self.orphans;
        let proved = hashes.iter().rposition(|hash| anchors.get(hash).is_some_and(|anchor| anchor.proved));
        let held = hashes[..proved.map_or(0, |last| last + 1)]
            .iter()
            .take_while(|hash| !removed.contains(*hash))
            .count();
        self.store(None, keys, hashes, Claim::PlaceOnly);
        // Only now, or a block that was an orphan too would be counted twice.
        self.place(None, keys, &hashes[..held], Claim::Present);
    }

    /// Moves the orphans that waited for any of these blocks under them.
    pub(super) fn attach_orphans_of(&mut self, hashes: &[EngineHash]) {
        for &hash in hashes {
            let Some(anchor) = self.orphans.anchors.get(&hash) else { continue };
            // A chain cannot be moved under one of its own blocks.
            if self
                .places_up_from(self.locate(hash))
                .last()
                .is_none_or(|top| anchor.tops.contains(&top.segment))
            {
                continue;
            }
            let tops = anchor.tops.clone();
            let branches: Vec<_> =
                tops.iter().flat_map(|&top| self.subtree(top)).map(|id| self.branch(id)).collect();
            tops.into_iter().for_each(|top| self.drop_subtree(top));
            branches.iter().for_each(|branch| self.graft(branch));
        }
    }
}
