//! The GPU cache groups of a hybrid model, other than the primary.

use kvatlas_events::{Attention, Removed, Stored};
use kvatlas_index::{Copies, Group, Reach};
use serde::{Deserialize, Serialize};

use super::Ledger;
use crate::Caveat;

/// Past it the stream scores zero, and says so.
const MAX_GROUPS: usize = 64;

#[derive(Debug)]
pub(super) struct GroupBlocks {
    pub(super) layout: GroupLayout,
    pub(super) blocks: Copies,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct GroupLayout {
    group: u32,
    attention: Attention,
    /// The largest seen, since partial entries are smaller. Zero until an event gives one.
    block_size: u32,
}

impl GroupBlocks {
    pub(super) fn clear(&mut self) {
        self.blocks = Copies::default();
    }

    pub(super) fn rule(&self, primary_block_size: usize) -> Group<'_> {
        let GroupLayout { attention, block_size, .. } = self.layout;
        let reach = match attention {
            Attention::Mamba => Reach::LastBlock,
            Attention::Window(tokens) => Reach::Window(tokens as usize),
            // No kind of attention needs more than every block.
            Attention::Full | Attention::Unstated | Attention::Other => Reach::Everything,
        };
        Group {
            blocks: &self.blocks,
            block_size: if block_size == 0 { primary_block_size } else { block_size as usize },
            reach,
        }
    }

    pub(super) fn has_exact_rule(&self, primary_block_size: Option<usize>) -> bool {
        !matches!(self.layout.attention, Attention::Unstated | Attention::Other)
            && primary_block_size.is_none_or(|size| (self.layout.block_size as usize).is_multiple_of(size))
    }
}

impl Ledger {
    pub(super) fn store_in_group(&mut self, stored: &Stored) {
        let cache = &mut self.cache;
        let number = stored.location.group;
        let at =
            cache.groups.iter().position(|group| group.layout.group == number).unwrap_or(cache.groups.len());
        if at == MAX_GROUPS {
            cache.facts.groups_overflowed = true;
            return cache.caveats.add(Caveat::UnknownHitRule);
        }
        if at == cache.groups.len() {
            self.status.become_layered();
            let layout = GroupLayout { group: number, attention: stored.attention, block_size: 0 };
            cache.groups.push(GroupBlocks { layout, blocks: Copies::default() });
        }
        let GroupBlocks { layout, blocks } = &mut cache.groups[at];
        layout.block_size = layout.block_size.max(stored.block_size);
        self.options.count_stored(blocks, stored.hashes);
        if let (false, Attention::Full, Some(holding), Some(parent)) =
            (cache.facts.gpu_whole, layout.attention, &cache.holding, stored.parent)
        {
            // An ancestor that is there already has had its own ancestors implied.
            holding.lineage(parent).all(|ancestor| blocks.ensure(ancestor));
        }
    }

    pub(super) fn remove_from_group(&mut self, Removed { hashes, location }: Removed) {
        if let Some(group) = self.cache.groups.iter_mut().find(|group| group.layout.group == location.group) {
            hashes.iter().for_each(|&hash| group.blocks.remove_one(hash));
        }
    }
}
