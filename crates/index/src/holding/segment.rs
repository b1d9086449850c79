//! One worker's record of one run of the tree.

use kvatlas_events::EngineHash;

use super::presence::Presence;
use crate::HolderId;
use crate::tree::{Extent, RunId};

pub(super) type SegmentId = u32;

/// Where a block is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Place {
    pub(super) segment: SegmentId,
    pub(super) offset: u16,
}

#[derive(Debug)]
pub(super) struct Segment {
    /// A hash for each of the run's first keys.
    pub(super) hashes: Vec<EngineHash>,
    pub(super) presence: Presence,
    pub(super) run: RunId,
    pub(super) parent: Option<Place>,
    /// How many blocks come before the first.
    pub(super) depth: u32,
    /// How many blocks keep their place although they are not known to be held.
    pub(super) remembered: u16,
    /// The chain's start is unknown, so no prompt reaches it.
    pub(super) orphan: bool,
    /// The holding's count of stored blocks when this last gained one.
    pub(super) stored_at: u64,
    /// Its count of removed blocks when this last lost one, while it waits to be trimmed.
    pub(super) cooling_since: Option<u64>,
}

impl Segment {
    #[inline]
    pub(super) fn extent(&self, holder: HolderId, id: SegmentId) -> Extent {
        Extent { holder, segment: id, cutoff: self.presence.cutoff() as u16, known: self.hashes.len() as u16 }
    }

    /// The hashes that only spare copies go by.
    pub(super) fn aliases(&self) -> impl Iterator<Item = EngineHash> {
        let spares = self.presence.spares().iter();
        spares.filter(|spare| spare.hash != self.hashes[usize::from(spare.offset)]).map(|spare| spare.hash)
    }

    /// The offset of a known block.
    #[inline]
    pub(super) fn find(&self, hash: EngineHash) -> Option<u16> {
        self.find_held(hash).or_else(|| {
            let cutoff = self.presence.cutoff();
            last_position(&self.hashes[cutoff..], hash).map(|offset| (cutoff + offset) as u16)
        })
    }

    /// The offset of a held block. The search starts at the tail, where engines append and evict.
    #[inline]
    pub(super) fn find_held(&self, hash: EngineHash) -> Option<u16> {
        let offset = last_position(&self.hashes[..self.presence.cutoff()], hash);
        offset.map(|offset| offset as u16).or_else(|| self.find_irregular(hash))
    }

    fn find_irregular(&self, hash: EngineHash) -> Option<u16> {
        let mut behind_holes = (self.presence.cutoff()..self.presence.end()).rev();
        let stranded =
            behind_holes.find(|&offset| self.hashes[offset] == hash && self.presence.holds(offset));
        let spare = || self.presence.spares().iter().find(|spare| spare.hash == hash);
        stranded.map(|offset| offset as u16).or_else(|| spare().map(|spare| spare.offset))
    }
}

#[inline]
fn last_position(hashes: &[EngineHash], wanted: EngineHash) -> Option<usize> {
    hashes.iter().rposition(|&hash| hash == wanted)
}
