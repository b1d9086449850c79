//! Giving up the places, and the memory, of blocks that are gone.

use kvatlas_events::EngineHash;
use slab::Slab;

use super::Holding;
use super::segment::{Place, SegmentId};
use crate::tree::truncate;

/// The least that a cache is assumed to hold, when judging whether it has turned over.
const SMALLEST_CACHE_BLOCKS: u64 = 4096;

impl Holding {
    /// Frees the places of blocks whose removal lies `grace` or more removals back, except those
    /// that are `pinned`. Call it after each batch.
    ///
    /// The delay lets an offload tier still name a block by hash just after the GPU evicted it.
    #[inline]
    pub fn settle(&mut self, grace: u64, pinned: impl Fn(EngineHash) -> bool) {
        while let Some(&(id, queued_at)) = self.cooling.front()
            && queued_at + grace <= self.blocks_removed
        {
            self.cooling.pop_front();
            match self.segments.get(id as usize).and_then(|segment| segment.cooling_since) {
                Some(since) if since + grace > self.blocks_removed => self.cooling.push_back((id, since)),
                Some(_) => {
                    self.segments[id as usize].cooling_since = None;
                    self.trim(id, &pinned);
                    self.shrink_tables();
                }
                None => {}
            }
        }
        if self.next_sweep.is_some_and(|due| due <= self.blocks_stored) {
            self.expire_remembered(&pinned);
        }
    }

    /// Frees every place that is neither held, remembered, an ancestor of one nor `pinned`.
    pub fn trim_all(&mut self, pinned: impl Fn(EngineHash) -> bool) {
        self.cooling.clear();
        self.segments.iter_mut().for_each(|(_, segment)| segment.cooling_since = None);
        for id in self.segment_ids() {
            if self.segments.contains(id as usize) {
                self.trim(id, &pinned);
            }
        }
        self.shrink_tables();
    }

    /// Drops orphans, and then the tails stored longest ago, until about `share` of the known
    /// blocks are gone. Prefixes that other chains hang from go last.
    pub fn shed(&mut self, share: f64) {
        let target = (self.tally.known as f64 * (1.0 - share)) as usize;
        let age = |holding: &Self, id| (!holding.segment(id).orphan, holding.segment(id).stored_at);
        let mut coldest: Vec<_> = self.segment_ids().into_iter().map(|id| (age(self, id), id)).collect();
        coldest.sort_unstable();
        for (threshold, id) in coldest {
            let mut next = Some(id).filter(|&id| self.segments.contains(id as usize));
            while let Some(id) = next.filter(|&id| self.tally.known > target && age(self, id) <= threshold) {
                let fair = self.segment(id).hashes.len().saturating_sub(self.tally.known - target);
                next = self.cut(id, self.fork_end(id).max(fair));
            }
        }
        self.shrink_tables();
        self.rebuild_locator();
    }

    /// A remembered block whose removal was lost would stay for ever. Once the cache has turned
    /// over twice, whatever no store has confirmed is taken to be gone.
    fn expire_remembered(&mut self, pinned: &impl Fn(EngineHash) -> bool) {
        let cache = SMALLEST_CACHE_BLOCKS.max(self.tally.most_held as u64);
        self.next_sweep = None;
        for id in self.segment_ids() {
            match self.segments.get_mut(id as usize).filter(|segment| segment.remembered > 0) {
                Some(segment) if segment.stored_at + 2 * cache < self.blocks_stored => {
                    segment.remembered = 0;
                    self.trim(id, pinned);
                }
                Some(_) => self.next_sweep = Some(self.blocks_stored + cache / 2),
                None => {}
            }
        }
        self.shrink_tables();
    }

    /// Trims a segment, and then each ancestor that only it kept.
    fn trim(&mut self, id: SegmentId, pinned: &impl Fn(EngineHash) -> bool) {
        let mut next = Some(id);
        while let Some(id) = next {
            let segment = self.segment(id);
            let needed = segment.presence.end().max(segment.remembered.into());
            if needed == segment.hashes.len() {
                return;
            }
            let needed = needed.max(self.fork_end(id));
            let last_pinned = segment.hashes[needed..].iter().rposition(|&hash| pinned(hash));
            let parent = self.cut(id, last_pinned.map_or(needed, |offset| needed + offset + 1));
            next = parent.filter(|&parent| self.segment(parent).cooling_since.is_none());
        }
    }

    /// One past the last block that another segment hangs from.
    fn fork_end(&self, id: SegmentId) -> usize {
        self.children(id).next_back().map_or(0, |(place, _)| usize::from(place.offset) + 1)
    }

    /// Keeps only a segment's first blocks. If that frees it, returns its parent.
    fn cut(&mut self, id: SegmentId, length: usize) -> Option<SegmentId> {
        self.change(id, |segment| {
            segment.presence.release_from(length);
            segment.remembered = segment.remembered.min(length as u16);
            truncate(&mut segment.hashes, length);
        });
        self.publish(id);
        if length > 0 {
            return None;
        }
        let Some(parent) = self.segments.remove(id as usize).parent else {
            self.orphans.remove(id);
            return None;
        };
        self.forks.remove(&(parent, id));
        Some(parent.segment)
    }

    /// A segment and all that hang from it, parents first.
    pub(super) fn subtree(&self, top: SegmentId) -> Vec<SegmentId> {
        let (mut found, mut next) = (vec![top], 0);
        while let Some(&id) = found.get(next) {
            found.extend(self.children(id).map(|(_, child)| child));
            next += 1;
        }
        found
    }

    /// Drops a prompt's first block and all that follow it, with their places.
    pub fn drop_chains_from(&mut self, root: EngineHash) {
        let is_root = |place: &Place| place.offset == 0 && self.segment(place.segment).parent.is_none();
        if let Some(place) = self.locate(root).filter(is_root) {
            self.drop_subtree(place.segment);
        }
    }

    pub(super) fn drop_subtree(&mut self, top: SegmentId) {
        for id in self.subtree(top).into_iter().rev() {
            self.cut(id, 0);
        }
    }

    #[inline]
    fn shrink_tables(&mut self) {
        if self.segments.is_empty() {
            self.segments = Slab::new();
            self.tally.mixed_hashes = false;
        }
        if self.locator.is_oversized_for(self.tally.most_hashes()) {
            self.segments.shrink_to_fit();
            self.rebuild_locator();
        }
    }
}
