//! The hit of a stream that has cache groups or tiers.

use kvatlas_events::EngineHash;
use kvatlas_hash::Algorithm;
use kvatlas_index::{BlockKey, Group, Index, Path, Reach, Tier};
use smallvec::SmallVec;

use super::Ledger;
use crate::Hit;

impl Ledger {
    /// `hashes` are the engine's own for the prompt, one for each `unit` tokens.
    pub(crate) fn hit_by_hash(&self, hashes: &[EngineHash], unit: usize, prompt_tokens: usize) -> Hit {
        let cache = &self.cache;
        let mut groups: SmallVec<[_; 8]> = cache.groups.iter().map(|group| group.rule(unit)).collect();
        let mut limit = prompt_tokens.saturating_sub(1).min(hashes.len() * unit);
        if let (Some(holding), Some(size)) = (&cache.holding, cache.block_tokens()) {
            let mut blocks = hashes.chunks((size / unit).max(1));
            let is_held =
                |links: &&[EngineHash]| links.len() * unit == size && holding.holds(links[links.len() - 1]);
            let held = blocks.clone().take_while(is_held).count();
            let mut inside = 0;
            if cache.groups.iter().any(|group| group.has_partial_hits(size)) {
                let last_entry = blocks
                    .nth(held)
                    .and_then(|links| links.iter().rposition(|&it| cache.partials.contains(it)));
                inside = last_entry.map_or(0, |link| (link + 1) * unit);
                let mamba = groups.iter_mut().filter(|group| group.reach == Reach::LastBlock);
                mamba.for_each(|group| group.block_size = unit);
            } else {
                // It needs no block, and only keeps the hit to whole blocks of the primary.
                groups.push(Group { blocks: &cache.partials, block_size: size, reach: Reach::Window(0) });
            }
            limit = limit.min(held * size + inside);
        }
        // Without a holding, a primary's blocks are unknown, not absent from the model.
        let is_known =
            !cache.facts.groups_overflowed && cache.holding.is_some() == cache.facts.primary_group.is_some();
        let gpu = if is_known { self.gpu_hit(Path { hashes, block_size: unit }, limit, &groups) } else { 0 };
        Hit { gpu, ..Hit::default() }
    }

    fn gpu_hit(&self, path: Path, limit: usize, groups: &[Group]) -> usize {
        if self.drops_block() {
            path.gpu_hit_with_drafter(limit, groups)
        } else {
            path.gpu_hit(limit, groups)
        }
    }

    /// The hit that the known rules give, and one that is likely where a rule is missing.
    /// `keys` are the prompt's, as far as `index` matched them. `hashes` is a buffer.
    pub(crate) fn hits(
        &self,
        index: &Index,
        keys: &[BlockKey],
        prompt_tokens: usize,
        hashes: &mut Vec<EngineHash>,
    ) -> (Hit, Hit) {
        let cache = &self.cache;
        let in_index = cache.holding.as_ref().filter(|holding| std::ptr::eq(&**holding.index(), index));
        let Some(holding) = in_index.filter(|_| !cache.facts.groups_overflowed) else {
            return Default::default();
        };
        let geometry = index.geometry();
        let (block_size, reusable) = (geometry.block_tokens(), geometry.reusable_blocks(prompt_tokens));
        let limit = holding.trace(keys, hashes).min(reusable) * block_size;
        let path = Path { hashes, block_size };
        let groups: SmallVec<[_; 8]> = cache.groups.iter().map(|group| group.rule(block_size)).collect();
        let gpu = self.gpu_hit(path, limit, &groups);
        let with_tiers = |gpu| self.continue_in_tiers(path, gpu, (prompt_tokens, reusable * block_size));
        if groups.is_empty() {
            let hit = with_tiers(gpu);
            return (hit, hit);
        }
        let knows_groups = cache.groups.iter().all(|group| group.has_known_kind());
        (Hit { gpu, ..Hit::default() }, with_tiers(if knows_groups { gpu } else { limit }))
    }

    fn continue_in_tiers(&self, path: Path, gpu: usize, (prompt_tokens, reusable): (usize, usize)) -> Hit {
        let (mut hit, group) = (Hit { gpu, ..Hit::default() }, self.cache.facts.primary_group.unwrap_or(0));
        let is_sglang = self.sampler.scheme().is_some_and(|scheme| scheme.algorithm == Algorithm::Sglang);
        let tiers = || self.cache.tiers.iter().filter(|tier| tier.layout.group == group);
        for tier in
            tiers().filter(|tier| tier.layout.is_cpu()).chain(tiers().filter(|tier| !tier.layout.is_cpu()))
        {
            let configured = self.options.offload_chunk_tokens.map(|tokens| tokens.get() as usize);
            let Some(chunk) = configured.or_else(|| tier.layout.chunk(path.block_size)) else { continue };
            let limit = if tier.layout.is_vllm_cpu() { prompt_tokens } else { reusable };
            let from = hit.total();
            let mut gain = path.continue_in(&Tier { blocks: &tier.blocks, chunk, limit }, from) - from;
            if self.drops_block() {
                gain = Some(gain.saturating_sub(chunk)).filter(|&gain| gain >= chunk).unwrap_or(0);
            }
            // A longer GPU hit than the known one could end inside the last chunk, and forfeit it.
            if !self.is_exact() {
                gain = gain.saturating_sub(chunk.saturating_sub(path.block_size));
            }
            if !is_sglang || gain >= tier.layout.least_sglang_load() {
                *if tier.layout.is_cpu() { &mut hit.cpu } else { &mut hit.storage } += gain;
            }
        }
        hit
    }
}
