//! Blocks offloaded to CPU memory or storage.

use std::time::Instant;

use kvatlas_events::{EngineHash, Location, Removed, Stored};
use kvatlas_index::{BlockKey, Claim, Copies, Holding, gcd};
use serde::{Deserialize, Serialize};

use super::unconfirmed::GroupBlock;
use super::{Ledger, keys};
use crate::{Caveat, Limits};

/// Events for further tiers, or for ones with longer names, are not counted.
const MAX_TIERS: usize = 8;
const MAX_NAME_BYTES: usize = 128;
/// After a late join, a few placeholders may lie at multiples of a larger chunk by chance.
const CONVINCING_PLACEHOLDERS: u32 = 64;

#[derive(Debug)]
pub(super) struct TierBlocks {
    pub(super) layout: TierLayout,
    pub(super) blocks: Copies,
    /// When the current generation of blocks began, and how many the tier had then.
    pub(super) generation: Option<(Instant, usize)>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct TierLayout {
    /// As it was first spelled.
    medium: String,
    owner: Option<String>,
    pub(super) group: u32,
    announces_removals: bool,
    /// In tokens: the greatest common divisor of all that hinted at it.
    chunk: usize,
    chunk_is_certain: bool,
    placeholders_seen: u32,
}

impl TierLayout {
    fn is(&self, location: Location) -> bool {
        location.medium.is_some_and(|medium| medium.eq_ignore_ascii_case(&self.medium))
            && location.owner == self.owner.as_deref()
            && location.group == self.group
    }

    pub(super) fn is_cpu(&self) -> bool {
        self.medium.get(..3).is_some_and(|start| start.eq_ignore_ascii_case("cpu"))
    }

    /// vLLM's offloading connector, which unlike the others may serve a prompt's last token too.
    pub(super) fn is_vllm_cpu(&self) -> bool {
        self.medium == "CPU"
    }

    fn is_sglang_host(&self) -> bool {
        self.medium.eq_ignore_ascii_case("cpu_pinned")
    }

    /// The engines' own CPU tiers announce evictions. They just have none until they are full.
    pub(super) fn ages(&self) -> bool {
        !self.announces_removals && !self.is_vllm_cpu() && !self.is_sglang_host()
    }

    /// SGLang's tiers load page by page, and their events give a block's whole identity.
    fn is_paged(&self) -> bool {
        self.is_sglang_host()
            || ["disk", "external"].iter().any(|name| self.medium.eq_ignore_ascii_case(name))
    }

    /// SGLang does not bother to load fewer tokens than this.
    pub(super) fn least_sglang_load(&self) -> usize {
        if self.is_sglang_host() { 10 } else { 256 }
    }

    /// The unit in which the tier loads, in tokens, if it is known.
    pub(super) fn chunk(&self, block_size: usize) -> Option<usize> {
        if self.is_paged() {
            Some(block_size)
        } else {
            Some(self.chunk).filter(|&chunk| chunk > 0 && self.chunk_is_certain)
        }
    }

    /// A placeholder names only a chunk's last block, so the chunk's length shows in where they lie.
    fn learn_from_placeholder(&mut self, end: usize, block_size: usize, none_missed: bool) {
        self.chunk = gcd(self.chunk, end);
        self.placeholders_seen = self.placeholders_seen.saturating_add(1);
        self.chunk_is_certain |=
            none_missed || self.chunk == block_size || self.placeholders_seen >= CONVINCING_PLACEHOLDERS;
    }
}

impl TierBlocks {
    pub(super) fn clear(&mut self) {
        (self.blocks, self.generation) = Default::default();
    }

    pub(super) fn is_cleared_with_the_gpu(&self) -> bool {
        self.layout.is_sglang_host()
    }

    /// Blocks last for two generations, so one ends at half of either limit.
    fn expire(&mut self, limits: &Limits, now: Instant) -> usize {
        if self.layout.announces_removals {
            return 0;
        }
        let (began, blocks_then) = *self.generation.get_or_insert((now, 0));
        let is_old = self.layout.ages() && now.saturating_duration_since(began) >= limits.silent_tier_age / 2;
        let is_full = self.blocks.len().saturating_sub(blocks_then) >= limits.silent_tier_blocks.div_ceil(2);
        if !is_old && !is_full {
            return 0;
        }
        let expired = self.blocks.expire_generation();
        self.generation = Some((now, self.blocks.len()));
        expired
    }
}

impl Ledger {
    pub(super) fn store_in_tier(&mut self, stored: &Stored, keys: &mut Vec<BlockKey>) {
        let Some(&last) = stored.hashes.last() else { return };
        let Some(at) = self.find_tier(stored.location) else { return };
        // The blocks of an adapter that is gone may still be offloaded.
        if !self.knows(last) && !self.cache.unconfirmed.is_in_doubt(GroupBlock::primary(stored.hashes[0])) {
            self.place_described(stored, self.cache.tiers[at].layout.is_paged(), keys);
        }
        if !self.knows(last) {
            self.note_unplaced(stored.hashes.len());
        }
        let TierBlocks { layout, blocks, .. } = &mut self.cache.tiers[at];
        self.options.count_stored(blocks, stored.hashes);
        if !stored.tokens.is_empty() {
            (layout.chunk, layout.chunk_is_certain) = (gcd(layout.chunk, stored.tokens.len()), true);
        } else if let Some(holding) = &self.cache.holding {
            let size = holding.index().geometry().block_tokens();
            for depth in stored.hashes.iter().filter_map(|&hash| holding.depth_of(hash)) {
                layout.learn_from_placeholder(depth * size, size, self.cache.facts.tiers_whole);
            }
        }
    }

    pub(super) fn remove_from_tier(&mut self, Removed { hashes, location }: Removed) {
        let Some(at) = self.find_tier(location) else { return };
        let tier = &mut self.cache.tiers[at];
        tier.layout.announces_removals = true;
        for &hash in hashes {
            tier.blocks.remove_one(hash);
            if let Some(holding) = &mut self.cache.holding {
                holding.release_place(hash);
            }
        }
    }

    /// Applies the limits on tiers that have never announced an eviction.
    #[inline]
    pub(crate) fn expire_tiers(&mut self, limits: &Limits, now: Instant) {
        let expired: usize = self.cache.tiers.iter_mut().map(|tier| tier.expire(limits, now)).sum();
        if expired > 0 {
            self.counters.expired_blocks += expired as u64;
            self.cache.caveats.add(Caveat::TierExpired);
            self.cache.facts.tiers_whole = false;
            self.cache.trim_all();
        }
    }

    fn knows(&self, hash: EngineHash) -> bool {
        self.cache.holding.as_ref().is_some_and(|holding| holding.knows(hash))
    }

    /// Places blocks that the GPU never announced. vLLM's offload events lack the extra keys, and
    /// a salted block must not pass for a plain one, so they are believed only where none can exist.
    fn place_described(&mut self, stored: &Stored, is_paged: bool, keys: &mut Vec<BlockKey>) {
        let facts = self.cache.facts;
        let is_complete = is_paged || (facts.gpu_whole && facts.tiers_whole && !facts.extra_keys_seen);
        let has_parent = stored.parent.is_none_or(|parent| self.knows(parent));
        let Some(geometry) = keys::geometry(stored).filter(|_| is_complete && has_parent) else { return };
        let holding: &mut Holding = match &mut self.cache.holding {
            Some(holding) => holding,
            None => self.open_holding(geometry),
        };
        if holding.index().geometry() == geometry {
            keys::derive(stored, geometry, keys);
            holding.store(stored.parent, keys, stored.hashes, Claim::PlaceOnly);
        }
    }

    /// The tier that an event is about, if its hits can be counted.
    fn find_tier(&mut self, location: Location) -> Option<usize> {
        let medium = location.medium.filter(|_| !location.remote)?;
        let tiers = &mut self.cache.tiers;
        let at = tiers.iter().position(|tier| tier.layout.is(location)).unwrap_or(tiers.len());
        let name_bytes = medium.len().max(location.owner.map_or(0, str::len));
        // A hybrid model's tiers give only a likely hit, for which the primary's are enough.
        let is_primarys = self.cache.facts.primary_group.is_none_or(|primary| primary == location.group);
        if at == MAX_TIERS || name_bytes > MAX_NAME_BYTES || !is_primarys {
            self.cache.caveats.add(Caveat::UnknownHitRule);
            return None;
        }
        if at == tiers.len() {
            self.status.become_layered();
            self.cache.facts.offloads = true;
            let layout = TierLayout {
                medium: medium.to_owned(),
                owner: location.owner.map(str::to_owned),
                group: location.group,
                ..TierLayout::default()
            };
            tiers.push(TierBlocks { layout, blocks: Copies::default(), generation: None });
        }
        Some(at)
    }
}
