//! The group whose blocks live in the shared tree.

use kvatlas_events::{Adapter, Attention, EngineHash, Stored};
use kvatlas_index::{BlockKey, Geometry, Holding, Placement};

use super::unconfirmed::GroupBlock;
use super::{Cache, Facts, Ledger, keys};
use crate::Caveat;

impl Ledger {
    #[inline]
    pub(super) fn choose_primary(&mut self, stored: &Stored) {
        let facts = &mut self.cache.facts;
        if facts.primary_group.is_none() && matches!(stored.attention, Attention::Full | Attention::Unstated)
        {
            facts.primary_group = Some(stored.location.group);
            facts.primary_kind_stated = stored.attention == Attention::Full;
        }
    }

    #[inline]
    pub(super) fn store_primary(&mut self, stored: &Stored, may_be_report: bool, keys: &mut Vec<BlockKey>) {
        if stored.hashes.is_empty() {
            return;
        }
        let Some(geometry) =
            keys::geometry(stored).filter(|&geometry| self.accept_geometry(geometry, stored.names_gpu))
        else {
            let is_partial =
                self.cache.block_tokens().is_some_and(|size| (stored.block_size as usize) < size);
            if is_partial && stored.is_dense() && !self.cache.groups.is_empty() {
                return self.options.count_stored(&mut self.cache.partials, stored.hashes);
            }
            return self.note_unplaced(stored.hashes.len());
        };
        self.cache.facts.geometry_settled = true;
        self.cache.facts.geometry_is_the_gpus |= stored.names_gpu;
        self.cache.facts.extra_keys_seen |= keys::derive(stored, geometry, keys);
        match (stored.adapter, stored.parent) {
            (Adapter::Named(name), parent) => {
                self.shared.adapters.add(name);
                if parent.is_none() {
                    self.note_adapter_root(name, keys[0], stored.hashes[0]);
                } else if !self.cache.facts.gpu_whole {
                    self.cache.adapters.note_healing(name);
                }
            }
            (Adapter::Numbered(_), _) => self.cache.caveats.add(Caveat::NumberedAdapter),
            (Adapter::None, None) if stored.omits_extra_keys => self.look_for_hidden_scope(stored, keys[0]),
            (Adapter::None, _) => {}
        }
        let (claim, blocks) = self.claim_in_primary(stored, may_be_report);
        let hashes = &stored.hashes[..blocks];
        let Some((holding, &last)) = self.cache.holding.as_mut().zip(hashes.last()) else { return };
        match holding.store(stored.parent, keys, hashes, claim) {
            Placement::Placed => {}
            Placement::Orphaned => self.doubt(),
            Placement::Dropped => {
                self.note_unplaced(stored.hashes.len());
                return self.doubt();
            }
        }
        if !self.cache.facts.gpu_whole || self.cache.unconfirmed.has_blocks() {
            self.imply_ancestors(stored.parent, last);
        }
    }

    /// A full-attention cache that stores a block has all those before it.
    fn imply_ancestors(&mut self, parent: Option<EngineHash>, last: EngineHash) {
        let Cache { holding: Some(holding), groups, unconfirmed, facts, .. } = &mut self.cache else {
            return;
        };
        // Among groups of unstated kinds the primary may be a window, whose stores prove nothing.
        if !facts.primary_kind_stated && (!groups.is_empty() || facts.has_unnamed_groups) {
            return;
        }
        // Doubt spreads from a chain's end, as eviction does.
        let parent = parent.filter(|&hash| unconfirmed.is_in_doubt(GroupBlock::primary(hash)));
        for ancestor in parent.into_iter().flat_map(|parent| holding.lineage(parent)) {
            unconfirmed.confirm(GroupBlock::primary(ancestor));
        }
        if !facts.gpu_whole || parent.is_some() {
            holding.imply_ancestors(last);
        }
    }

    /// A first block whose hash does not follow from its tokens alone has a salt or media that the event omits.
    fn look_for_hidden_scope(&mut self, root: &Stored, key: BlockKey) {
        let Cache { holding: Some(holding), facts, .. } = &mut self.cache else { return };
        let has_other_hash = || {
            let mut known = Vec::new();
            holding.trace(&[key], &mut known) == 1 && known[0] != root.hashes[0]
        };
        facts.scope_is_in_use = facts.scope_is_in_use || self.sampler.contradicts(root) || has_other_hash();
    }

    /// Applies and empties the removals gathered so far.
    #[inline]
    pub(super) fn evict(&mut self, hashes: &mut Vec<EngineHash>) {
        if hashes.is_empty() {
            return;
        }
        self.counters.removed_blocks += hashes.len() as u64;
        self.remove_copies(hashes);
        if !self.cache.partials.is_empty() {
            hashes.iter().for_each(|&hash| self.cache.partials.remove_one(hash));
        }
        hashes.clear();
    }

    pub(super) fn note_unplaced(&mut self, blocks: usize) {
        self.counters.unplaced_blocks += blocks as u64;
        self.cache.caveats.add(Caveat::UnplacedBlocks);
    }

    /// Moves to the index for a geometry, unless the settled one is the better witness. Smaller
    /// blocks are the partial entries of `prefix_match_unit`, and a connector's may name no medium.
    #[inline]
    fn accept_geometry(&mut self, geometry: Geometry, names_gpu: bool) -> bool {
        let Facts { geometry_settled, geometry_is_the_gpus, .. } = self.cache.facts;
        match self.cache.holding.as_ref().map(|holding| (holding.index().geometry(), holding.held_blocks())) {
            Some((current, _)) if current == geometry => return true,
            Some(_) if geometry_is_the_gpus && !names_gpu => return false,
            Some((current, _))
                if geometry_settled
                    && names_gpu == geometry_is_the_gpus
                    && geometry.block_size < current.block_size =>
            {
                return false;
            }
            // What was taken for whole blocks were partial entries.
            Some((current, _))
                if !self.cache.groups.is_empty() && current.block_size < geometry.block_size =>
            {
                let held = self.cache.holding.iter().flat_map(Holding::copies);
                held.for_each(|(hash, copies)| self.cache.partials.add(hash, copies));
            }
            Some((_, 1..)) => self.doubt(),
            _ => {}
        }
        self.open_holding(geometry);
        true
    }

    pub(super) fn open_holding(&mut self, geometry: Geometry) -> &mut Holding {
        self.cache.holding = None;
        self.cache.holding.insert(Holding::new(self.shared.index_for(geometry), self.holder))
    }
}
