//! Taking blocks away. Their places are given up later, in `trim`.

use kvatlas_events::EngineHash;

use super::Holding;
use super::segment::{Place, Segment, SegmentId};

impl Holding {
    /// Takes away one copy of each block. A hash that is not held is passed over.
    #[inline]
    pub fn remove(&mut self, mut hashes: &[EngineHash]) {
        if !self.orphans.is_empty() {
            self.orphans.note_removed(hashes);
        }
        let mut unpublished = None;
        while let Some(&hash) = hashes.first() {
            let expected = self.next_removed.filter(|&place| self.is_held_at(place, hash));
            let Some(Place { segment: id, offset }) =
                expected.or_else(|| self.locate_by(hash, Segment::find_held))
            else {
                self.release_place(hash);
                hashes = &hashes[1..];
                continue;
            };
            if let Some(other) = unpublished.replace(id).filter(|&other| other != id) {
                self.publish(other);
            }
            let (taken, lowest) = self.change(id, |segment| segment.remove_from(offset.into(), hashes));
            hashes = &hashes[taken..];
            self.blocks_removed += taken as u64;
            self.newest_evicted = self.newest_evicted.max(Some(self.segment(id).stored_at));
            self.cool(id);
            let before = lowest.checked_sub(1).map(|offset| Place { segment: id, offset: offset as u16 });
            self.next_removed = before.or(self.segment(id).parent);
        }
        if let Some(id) = unpublished {
            self.publish(id);
        }
    }

    /// Notes that a block left a tier that may have been the only reason to keep its place.
    pub fn release_place(&mut self, hash: EngineHash) {
        // After a gap, and from a tier, unknown hashes come by the thousand.
        if !self.locator.flush() {
            self.rebuild_locator();
        }
        if let Some(Place { segment: id, offset }) = self.locate(hash) {
            let segment = &mut self.segments[id as usize];
            segment.remembered = segment.remembered.min(offset);
            self.blocks_removed += 1;
            self.cool(id);
        }
    }

    /// Stops counting any block as held, but remembers their places, since most are still there.
    pub fn forget(&mut self) {
        self.release_all(|segment| segment.remembered.max(segment.presence.end() as u16));
        self.next_sweep.get_or_insert(self.blocks_stored);
        // What is held is not all of the cache until a block that is stored from now on is evicted.
        self.newest_evicted = None;
    }

    /// Takes away every block. Only the places of hashes that are `pinned` remain.
    pub fn clear(&mut self, pinned: impl Fn(EngineHash) -> bool) {
        self.release_all(|_| 0);
        self.newest_evicted = None;
        self.trim_all(pinned);
    }

    fn release_all(&mut self, remembered: impl Fn(&Segment) -> u16) {
        for id in self.segment_ids() {
            self.change(id, |segment| {
                segment.remembered = remembered(segment);
                segment.presence.release_from(0);
            });
            self.publish(id);
        }
        self.orphans.doubt_all();
    }

    #[inline]
    fn is_held_at(&self, place: Place, hash: EngineHash) -> bool {
        self.is_at(place, hash) && self.segment(place.segment).presence.holds(place.offset.into())
    }

    #[inline]
    fn cool(&mut self, id: SegmentId) {
        if self.segments[id as usize].cooling_since.replace(self.blocks_removed).is_none() {
            self.cooling.push_back((id, self.blocks_removed));
        }
    }
}

impl Segment {
    /// Removes a copy of `hashes[0]`, which is held at `offset`, and of as many of the hashes
    /// after it as make up the segment's tail. Returns their number and the lowest offset.
    #[inline]
    fn remove_from(&mut self, offset: usize, hashes: &[EngineHash]) -> (usize, usize) {
        let held = &self.hashes[..self.presence.cutoff()];
        let tail = if !self.presence.is_regular() {
            0
        } else if offset + 1 == held.len() {
            // vLLM evicts from the last block backwards.
            held.iter().rev().zip(hashes).take_while(|(held, removed)| held == removed).count()
        } else if hashes.starts_with(&held[offset..]) {
            // SGLang evicts a leaf whole, and lists it forwards.
            held.len() - offset
        } else {
            0
        };
        let (taken, lowest) = if tail > 0 { (tail, held.len() - tail) } else { (1, offset) };
        if tail > 0 {
            self.presence.release_from(lowest);
        } else {
            self.remove_copy(offset, hashes[0]);
        }
        self.remembered = self.remembered.min(lowest as u16);
        (taken, lowest)
    }

    fn remove_copy(&mut self, offset: usize, hash: EngineHash) {
        if self.presence.take_spare(offset, Some(hash)).is_none() {
            match self.presence.take_spare(offset, None) {
                Some(alias) => self.hashes[offset] = alias,
                None => self.presence.release(offset),
            }
        }
    }
}
