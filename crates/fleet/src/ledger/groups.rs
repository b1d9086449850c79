//! The GPU cache groups of a hybrid model, other than the primary.

use std::num::NonZeroU32;

use kvatlas_events::{Attention, Stored};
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

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(super) struct GroupLayout {
    pub(super) group: u32,
    pub(super) attention: Attention,
    /// The largest seen, since partial entries are smaller. Zero until an event gives one.
    block_size: u32,
    #[serde(default)]
    smallest_block_size: Option<NonZeroU32>,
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

    pub(super) fn has_known_kind(&self) -> bool {
        !matches!(self.layout.attention, Attention::Unstated | Attention::Other)
    }

    pub(super) fn smallest_block_tokens(&self) -> Option<usize> {
        self.layout.smallest_block_size.map(|size| size.get() as usize)
    }

    /// Whether each of its blocks ends where one of the primary's does.
    #[inline]
    pub(super) fn lies_on(&self, primary_block_size: Option<usize>) -> bool {
        self.smallest_block_tokens()
            .is_none_or(|own| primary_block_size.is_some_and(|it| own.is_multiple_of(it)))
    }

    /// A Mamba group with states inside blocks lets a hit end there.
    pub(super) fn has_partial_hits(&self, primary_block_size: usize) -> bool {
        self.layout.attention == Attention::Mamba
            && self.smallest_block_tokens().is_some_and(|size| size < primary_block_size)
    }
}

impl Ledger {
    pub(super) fn store_in_group(&mut self, stored: &Stored, may_be_report: bool) {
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
            let layout = GroupLayout { group: number, attention: stored.attention, ..GroupLayout::default() };
            cache.groups.push(GroupBlocks { layout, blocks: Copies::default() });
        }
        let layout = &mut cache.groups[at].layout;
        layout.block_size = layout.block_size.max(stored.block_size);
        layout.smallest_block_size =
            layout.smallest_block_size.into_iter().chain(NonZeroU32::new(stored.block_size)).min();
        self.count_in_group(at, stored, may_be_report);
        let cache = &mut self.cache;
        let GroupBlocks { layout, blocks } = &mut cache.groups[at];
        if let (false, Attention::Full, Some(holding), Some(parent)) =
            (cache.facts.gpu_whole, layout.attention, &cache.holding, stored.parent)
        {
            // An ancestor that is there already has had its own ancestors implied.
            holding.lineage(parent).all(|ancestor| blocks.ensure(ancestor));
        }
    }
}
