//! The hit of a stream that has cache groups or tiers.

use kvatlas_events::EngineHash;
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
        Hit {
            gpu: if is_known { Path { hashes, block_size: unit }.gpu_hit(limit, &groups) } else { 0 },
            ..Hit::default()
        }
    }

    /// `keys` are the prompt's, as far as `index` matched them. `hashes` is a buffer.
    pub(crate) fn hit(
        &self,
        index: &Index,
        keys: &[BlockKey],
        prompt_tokens: usize,
        hashes: &mut Vec<EngineHash>,
    ) -> Hit {
        let cache = &self.cache;
        let in_index = cache.holding.as_ref().filter(|holding| std::ptr::eq(&**holding.index(), index));
        let Some(holding) = in_index.filter(|_| !cache.facts.groups_overflowed) else {
            return Hit::default();
        };
        let geometry = index.geometry();
        let (block_size, reusable) = (geometry.block_tokens(), geometry.reusable_blocks(prompt_tokens));
        let held = holding.trace(keys, hashes);
        let path = Path { hashes, block_size };
        let groups: SmallVec<[_; 8]> = cache.groups.iter().map(|group| group.rule(block_size)).collect();
        let mut hit = Hit { gpu: path.gpu_hit(held.min(reusable) * block_size, &groups), cpu: 0, storage: 0 };
        let group = cache.facts.primary_group.unwrap_or(0);
        let tiers = || cache.tiers.iter().filter(|tier| groups.is_empty() && tier.layout.group == group);
        for tier in
            tiers().filter(|tier| tier.layout.is_cpu()).chain(tiers().filter(|tier| !tier.layout.is_cpu()))
        {
            let configured = self.options.offload_chunk_tokens.map(|tokens| tokens.get() as usize);
            let Some(chunk) = configured.or_else(|| tier.layout.chunk(block_size)) else { continue };
            let limit = if tier.layout.is_vllm_cpu() { prompt_tokens } else { reusable * block_size };
            let from = hit.total();
            let mut gain = path.continue_in(&Tier { blocks: &tier.blocks, chunk, limit }, from) - from;
            // A longer GPU hit than the known one could end inside the last chunk, and forfeit it.
            if !cache.is_exact() {
                gain = gain.saturating_sub(chunk.saturating_sub(block_size));
            }
            *if tier.layout.is_cpu() { &mut hit.cpu } else { &mut hit.storage } += gain;
        }
        hit
    }
}
