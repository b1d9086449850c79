//! Adding blocks.

use kvatlas_events::EngineHash;

use super::Holding;
use super::orphans::{MAX_ORPHAN_BLOCKS, toggle_anchor};
use super::presence::Presence;
use super::segment::{Place, Segment, SegmentId};
use crate::BlockKey;
use crate::tree::{Point, append};

/// What a store says about its blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Claim {
    /// The worker has one more copy of each.
    AnotherCopy,
    /// The worker has at least one copy of each.
    Present,
    /// Only where their hashes sit.
    PlaceOnly,
}

/// What became of a store.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placement {
    /// The blocks lie under their parent, which may itself be an orphan.
    Placed,
    /// The parent is unknown. The blocks wait for it.
    Orphaned,
    /// The blocks would be orphans, and there are too many already.
    Dropped,
}

impl Holding {
    /// Records a chain of blocks after `parent`, or from a prompt's start. Each hash needs a key.
    #[inline]
    pub fn store(
        &mut self,
        parent: Option<EngineHash>,
        keys: &[BlockKey],
        hashes: &[EngineHash],
        claim: Claim,
    ) -> Placement {
        if claim == Claim::Present && !self.orphans.is_empty() {
            // Orphans are attached first, or a block that is one of them would be counted twice.
            self.store(parent, keys, hashes, Claim::PlaceOnly);
        }
        let placement = self.place(parent, keys, hashes, claim);
        if !self.orphans.is_empty() {
            self.attach_orphans_of(hashes);
        }
        placement
    }

    /// Makes sure of one copy of every ancestor of a block just stored. A full-attention cache
    /// cannot compute a block without them.
    pub fn imply_ancestors(&mut self, hash: EngineHash) {
        let mut next = self.locate_parent(hash);
        while let Some(Place { segment: id, offset }) = next {
            let end = usize::from(offset) + 1;
            if self.segment(id).presence.cutoff() < end {
                self.change(id, |segment| segment.presence.hold(0, end));
                self.publish(id);
            }
            next = self.segment(id).parent;
            if next.is_none() {
                self.orphans.prove(id);
            }
        }
    }

    /// Stores without looking for orphans to attach.
    #[inline]
    pub(super) fn place(
        &mut self,
        parent: Option<EngineHash>,
        keys: &[BlockKey],
        hashes: &[EngineHash],
        claim: Claim,
    ) -> Placement {
        let length = keys.len().min(hashes.len());
        let (keys, hashes) = (&keys[..length], &hashes[..length]);
        let after = parent.and_then(|parent| self.locate_parent(parent));
        let anchor = parent.filter(|_| after.is_none());
        if self.tally.known_orphans + length > MAX_ORPHAN_BLOCKS
            && (anchor.is_some() || after.is_some_and(|place| self.segment(place.segment).orphan))
        {
            return Placement::Dropped;
        }
        let Some(anchor) = anchor.filter(|_| length > 0) else {
            self.extend(after, keys, hashes, claim);
            return Placement::Placed;
        };
        let top = self.extend_run(None, &[toggle_anchor(keys[0], anchor)], &hashes[..1], claim, true).0;
        self.orphans.insert(anchor, top.segment);
        self.extend(Some(top), &keys[1..], &hashes[1..], claim);
        Placement::Orphaned
    }

    #[inline]
    fn locate_parent(&self, hash: EngineHash) -> Option<Place> {
        self.last_stored.filter(|&place| self.is_at(place, hash)).or_else(|| self.locate(hash))
    }

    #[inline]
    fn extend(
        &mut self,
        mut after: Option<Place>,
        mut keys: &[BlockKey],
        mut hashes: &[EngineHash],
        claim: Claim,
    ) {
        while !keys.is_empty() {
            let (last, taken) = self.extend_run(after, keys, hashes, claim, false);
            (after, keys, hashes) = (Some(last), &keys[taken..], &hashes[taken..]);
        }
        self.last_stored = after;
    }

    /// Stores as many of the blocks as fit one run. Returns the last one's place, and their number.
    #[inline]
    fn extend_run(
        &mut self,
        after: Option<Place>,
        keys: &[BlockKey],
        hashes: &[EngineHash],
        claim: Claim,
        anchored: bool,
    ) -> (Place, usize) {
        let parent = after.map(|place| (&self.segments[place.segment as usize], u32::from(place.offset) + 1));
        let from = parent.map_or(Point::ROOT, |(segment, blocks)| Point { run: segment.run, blocks });
        let mut tree = self.index.tree.write();
        let span = tree.descend(from, keys);
        let existing = match after {
            Some(place) if span.start > 0 => Some(place.segment),
            _ => tree.run(span.run).segment_of(self.holder),
        };
        let id = match existing {
            Some(id) => id,
            None => {
                let id = self.segments.insert(Segment {
                    hashes: Vec::new(),
                    presence: Presence::default(),
                    run: span.run,
                    parent: after,
                    depth: parent.map_or(0, |(segment, blocks)| segment.depth.saturating_add(blocks)),
                    remembered: 0,
                    orphan: parent.map_or(anchored, |(segment, _)| segment.orphan),
                    stored_at: 0,
                    cooling_since: None,
                }) as SegmentId;
                self.forks.extend(after.map(|place| (place, id)));
                id
            }
        };
        let hashes = &hashes[..span.length];
        let segment = &mut self.segments[id as usize];
        let (familiar, renamed) =
            self.tally.change(segment, |segment| segment.record(span.start, hashes, claim));
        tree.set_extent(span.run, segment.extent(self.holder, id));
        drop(tree);

        self.blocks_stored += hashes.len() as u64;
        segment.stored_at = self.blocks_stored;
        self.tally.mixed_hashes |= renamed;
        if claim == Claim::PlaceOnly {
            self.next_sweep.get_or_insert(self.blocks_stored);
        }
        let unlisted = if renamed { hashes } else { &hashes[familiar..] };
        if !self.locator.insert(unlisted, id) {
            self.rebuild_locator();
        }
        (Place { segment: id, offset: (span.start + span.length - 1) as u16 }, span.length)
    }
}

impl Segment {
    /// Returns how many of the blocks had a place already, and whether any of those has a new hash.
    #[inline]
    fn record(&mut self, start: usize, hashes: &[EngineHash], claim: Claim) -> (usize, bool) {
        let end = start + hashes.len();
        let familiar = hashes.len().min(self.hashes.len() - start);
        let mut renamed = false;
        for (offset, &hash) in (start..).zip(&hashes[..familiar]) {
            renamed |= self.hashes[offset] != hash;
            self.record_again(offset, hash, claim);
        }
        if claim == Claim::PlaceOnly {
            self.remembered = self.remembered.max(end as u16);
        } else {
            self.presence.hold(start, end);
        }
        append(&mut self.hashes, &hashes[familiar..]);
        (familiar, renamed)
    }

    fn record_again(&mut self, offset: usize, hash: EngineHash, claim: Claim) {
        let is_alias =
            || self.hashes[offset] != hash && self.presence.find_spare(offset, Some(hash)).is_none();
        if !self.presence.holds(offset) {
            self.hashes[offset] = hash;
        } else if claim == Claim::AnotherCopy || (claim == Claim::Present && is_alias()) {
            self.presence.add_spare(offset, hash);
        }
    }
}
