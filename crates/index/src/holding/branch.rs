//! A holding's blocks as plain data, for snapshots and for moving orphans.

use std::slice;

use kvatlas_events::EngineHash;
use serde::{Deserialize, Serialize};

use super::orphans::toggle_anchor;
use super::segment::SegmentId;
use super::{Claim, Holding};
use crate::BlockKey;

/// A chain of blocks under one parent.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Branch {
    parent: Option<EngineHash>,
    keys: Vec<BlockKey>,
    hashes: Vec<EngineHash>,
    /// How many blocks are held before the first hole.
    cutoff: usize,
    /// Every other copy, as its offset, hash and number.
    copies: Vec<(u16, EngineHash, u16)>,
}

impl Holding {
    /// Everything known, parents before their children.
    pub fn branches(&self) -> impl Iterator<Item = Branch> {
        let tops = self.segments.iter().filter(|(_, segment)| segment.parent.is_none());
        tops.flat_map(|(top, _)| self.subtree(top as SegmentId)).map(|id| self.branch(id))
    }

    /// Adds a branch's places and copies. Its parent should have been grafted first.
    pub fn graft(&mut self, branch: &Branch) {
        let Branch { parent, keys, hashes, cutoff, copies } = branch;
        self.place(*parent, keys, hashes, Claim::PlaceOnly);
        self.place(*parent, keys, &hashes[..hashes.len().min(*cutoff)], Claim::AnotherCopy);
        for (offset, hash, count) in copies {
            let offset = usize::from(*offset);
            let (Some(key), Some(before)) = (keys.get(offset), hashes.get(..offset)) else { continue };
            for _ in 0..*count {
                let parent = before.last().copied().or(*parent);
                self.place(parent, slice::from_ref(key), slice::from_ref(hash), Claim::AnotherCopy);
            }
        }
    }

    pub(super) fn branch(&self, id: SegmentId) -> Branch {
        let segment = self.segment(id);
        let mut keys = self.index.tree.read().run(segment.run).keys[..segment.hashes.len()].to_vec();
        let anchor = self.orphans.anchor_of(id);
        if let Some(anchor) = anchor {
            keys[0] = toggle_anchor(keys[0], anchor);
        }
        let presence = &segment.presence;
        let stranded = (presence.cutoff()..presence.end()).filter(|&offset| presence.holds(offset));
        let spares = presence.spares().iter().map(|spare| (spare.offset, spare.hash, spare.copies));
        Branch {
            parent: segment
                .parent
                .map(|place| self.segment(place.segment).hashes[usize::from(place.offset)])
                .or(anchor),
            keys,
            hashes: segment.hashes.clone(),
            cutoff: presence.cutoff(),
            copies: stranded.map(|offset| (offset as u16, segment.hashes[offset], 1)).chain(spares).collect(),
        }
    }
}
