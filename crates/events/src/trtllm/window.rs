//! The blocks of one attention window or layer group, which the engine stores and evicts apart from the others'.

use std::collections::{HashMap, HashSet, VecDeque};

use super::hash::{self, Link};
use super::json::{Change, Data, Id, StoredBlock};
use crate::encode::Scope;
use crate::{Attention, BatchWriter, EngineHash, Location};

/// Past this a window's further blocks are left out, which only lowers scores.
const MAX_BLOCKS: usize = 1 << 22;
/// No event removes a block that was taken over, so only the latest are kept in case they were not.
const MAX_WITHDRAWN: usize = 4096;

/// A move names neither its tokens nor, at its end, its level.
struct Block {
    parent: Option<EngineHash>,
    /// `None` for a short block, one with media and those after it. No whole block of a prompt matches them.
    content: Option<Content>,
    /// `None` for a block with media.
    first_token: Option<u32>,
    link: Link,
    level: u8,
    children: u32,
    /// The engine may have taken it over for another prompt, so it is not announced.
    is_withdrawn: bool,
}

struct Content {
    tokens: Box<[u32]>,
    salt: Option<String>,
    /// Its hash shows that it is the base model's, and has no other salt.
    is_plain: bool,
}

/// A parent and a first token. Blocks that share them match each other's prompts in part.
type Fork = (Option<EngineHash>, u32);

impl Block {
    fn fork(&self) -> Option<Fork> {
        Some((self.parent, self.first_token.filter(|_| !self.is_withdrawn)?))
    }
}

#[derive(Default)]
pub(super) struct Window {
    pub(super) size: i64,
    pub(super) layer_group: Option<u64>,
    /// The cache group that it is announced as. The largest window is group 0.
    group: (u32, Attention),
    blocks: HashMap<EngineHash, Block>,
    leaves: HashMap<Fork, HashSet<EngineHash>>,
    /// Oldest first.
    withdrawn: VecDeque<EngineHash>,
    /// Of the blocks from before a loss. A digest that events cut short cannot be found again.
    old_links: HashMap<EngineHash, Link>,
}

impl Window {
    pub(super) fn new(size: i64, layer_group: Option<u64>) -> Self {
        Self { size, layer_group, group: (0, Attention::Full), ..Self::default() }
    }

    /// Makes it a further group, beside a window of `largest` tokens.
    pub(super) fn rank_below(&mut self, largest: i64, number: u32, batch: &mut BatchWriter) {
        self.blocks.iter().for_each(|(&hash, block)| self.retract(hash, block, batch));
        // Cache manager V1 needs the whole window, which is one token more than vLLM needs.
        let tokens = u32::try_from(self.size).ok().filter(|&size| size > 0 && self.size < largest);
        self.group =
            (number, tokens.map_or(Attention::Other, |size| Attention::Window(size.saturating_add(1))));
        self.blocks.iter().for_each(|(&hash, block)| self.announce(hash, block, batch));
    }

    /// Tells a reader that hits need this group, even while it has no block.
    pub(super) fn declare(&self, batch: &mut BatchWriter) {
        batch.stored(None, &[], (&[], 0), (self.location(0), self.group.1));
    }

    /// After a loss, what is known may have moved or gone.
    pub(super) fn forget(&mut self) {
        if self.old_links.len() + self.blocks.len() > MAX_BLOCKS {
            self.old_links.clear();
        }
        let links = self.blocks.iter().map(|(&hash, block)| (hash, block.link));
        self.old_links.extend(links.filter(|(_, link)| link.is_cut_short()));
        (self.blocks, self.leaves, self.withdrawn) = Default::default();
    }

    pub(super) fn apply(&mut self, data: Data, block_size: &mut Option<usize>, batch: &mut BatchWriter) {
        match data {
            Data::Created {} => self.empty(batch),
            Data::Stored { parent_hash, blocks } => {
                if let (None, [first, _, ..]) = (*block_size, &blocks[..]) {
                    *block_size = Some(first.length()).filter(|&size| size > 0);
                }
                self.store(parent_hash.as_ref(), &blocks, *block_size, batch);
            }
            Data::Updated { block_hash, cache_level: Some(Change { old_value, new_value }) }
                if old_value != new_value =>
            {
                let hash = block_hash.handle();
                let Some(mut block) = self.blocks.remove(&hash) else {
                    return batch.removed(&[hash], self.location(old_value));
                };
                let old = std::mem::replace(&mut block.level, new_value);
                if old != new_value {
                    self.announce(hash, &block, batch);
                    batch.removed(&[hash], self.location(old));
                }
                self.blocks.insert(hash, block);
            }
            Data::Updated { .. } => {}
            Data::Removed { block_hashes } => {
                block_hashes.iter().for_each(|it| self.remove(it.handle(), batch))
            }
        }
    }

    fn location(&self, level: u8) -> Location<'static> {
        let medium = [None, Some("CPU")].get(usize::from(level)).copied().unwrap_or(Some("DISK"));
        Location { medium, group: self.group.0, ..Location::default() }
    }

    fn announce(&self, hash: EngineHash, block: &Block, batch: &mut BatchWriter) {
        let Some(Content { tokens, salt, is_plain }) = block.content.as_ref().filter(|_| !block.is_withdrawn)
        else {
            return;
        };
        // The other groups are known by hash alone.
        let shown = if self.group.0 == 0 { &tokens[..] } else { &[] };
        let scope = Scope { salt: salt.as_deref(), has_unnamed_adapter: !is_plain };
        let place = (self.location(block.level), self.group.1);
        batch.stored_in_scope(block.parent, &[hash], (shown, tokens.len() as u32), place, scope);
    }

    fn retract(&self, hash: EngineHash, block: &Block, batch: &mut BatchWriter) {
        if block.content.is_some() && !block.is_withdrawn {
            batch.removed(&[hash], self.location(block.level));
        }
    }

    fn empty(&mut self, batch: &mut BatchWriter) {
        self.blocks.iter().for_each(|(&hash, block)| self.retract(hash, block, batch));
        self.forget();
        self.old_links.clear();
    }

    fn remove(&mut self, hash: EngineHash, batch: &mut BatchWriter) {
        self.note_leaf(hash, false);
        self.old_links.remove(&hash);
        // After a gap, an index takes the ancestors of a new block to be on the GPU.
        let Some(block) = self.blocks.remove(&hash) else { return batch.removed(&[hash], self.location(0)) };
        self.retract(hash, &block, batch);
        if !block.is_withdrawn {
            self.count_child(block.parent, -1);
        }
    }

    fn count_child(&mut self, parent: Option<EngineHash>, change: i32) {
        let Some((hash, block)) = parent.and_then(|hash| Some((hash, self.blocks.get_mut(&hash)?))) else {
            return;
        };
        block.children = block.children.saturating_add_signed(change);
        let is_leaf = block.children == 0;
        self.note_leaf(hash, is_leaf);
    }

    fn note_leaf(&mut self, hash: EngineHash, is_leaf: bool) {
        let Some(fork) = self.blocks.get(&hash).and_then(Block::fork) else { return };
        if is_leaf {
            self.leaves.entry(fork).or_default().insert(hash);
        } else if self.leaves.get_mut(&fork).is_some_and(|leaves| leaves.remove(&hash) && leaves.is_empty()) {
            self.leaves.remove(&fork);
        }
    }

    fn store(
        &mut self,
        parent: Option<&Id>,
        blocks: &[StoredBlock],
        size: Option<usize>,
        batch: &mut BatchWriter,
    ) {
        let mut parent = parent.map(|hash| {
            (hash.handle(), self.old_links.get(&hash.handle()).copied().unwrap_or(Link::of(hash)))
        });
        if let Some(first) = blocks.first().filter(|_| self.layer_group.is_none()) {
            self.infer_silent_losses(parent.map(|it| it.0), first, batch);
        }
        for (at, stored) in blocks.iter().enumerate() {
            if self.blocks.len() >= MAX_BLOCKS {
                return;
            }
            let (hash, before) = (stored.block_hash.handle(), parent.and_then(|it| self.blocks.get(&it.0)));
            let is_matchable = Some(stored.length()) == size && before.is_none_or(|it| it.content.is_some());
            let mut link = Link::of(&stored.block_hash);
            let content = stored.text().filter(|_| is_matchable).map(|tokens| {
                let from = before.map(|it| it.link).or(parent.map(|it| it.1));
                let salt = stored.cache_salt.clone();
                let recomputed = hash::recompute(&stored.block_hash, from, &tokens, salt.as_deref());
                // Manager V1's hash of a salt cannot be reproduced, but an adapter would show in the next block too.
                let next_is_plain = |next: &StoredBlock| {
                    next.text()
                        .and_then(|it| hash::recompute(&next.block_hash, Some(link), &it, None))
                        .is_some()
                };
                let is_plain = recomputed.is_some()
                    || (self.layer_group.is_none()
                        && salt.is_some()
                        && blocks.get(at + 1).is_some_and(next_is_plain));
                link = recomputed.unwrap_or(link);
                Content { tokens, salt, is_plain }
            });
            let level = stored.cache_level.unwrap_or(0);
            let block = Block {
                parent: parent.map(|it| it.0),
                content,
                first_token: stored.text().and_then(|tokens| tokens.first().copied()),
                link,
                level,
                children: 0,
                is_withdrawn: false,
            };
            self.insert(hash, block, batch);
            parent = Some((hash, link));
        }
    }

    fn insert(&mut self, hash: EngineHash, mut block: Block, batch: &mut BatchWriter) {
        if let Some(repeated) = self.blocks.get(&hash) {
            block.children = repeated.children;
            self.remove(hash, batch);
        }
        // A withdrawn block that gets a child was there all along, and so were those before it.
        let mut next = block.parent;
        while let Some((hash, ancestor)) = next.and_then(|hash| Some((hash, self.blocks.get_mut(&hash)?)))
            && std::mem::take(&mut ancestor.is_withdrawn)
        {
            next = ancestor.parent;
            self.announce(hash, &self.blocks[&hash], batch);
            self.count_child(next, 1);
        }
        self.count_child(block.parent, 1);
        self.announce(hash, &block, batch);
        let is_leaf = block.children == 0;
        self.blocks.insert(hash, block);
        self.note_leaf(hash, is_leaf);
    }

    /// What a store shows that cache manager V1 has dropped with no event.
    fn infer_silent_losses(
        &mut self,
        parent: Option<EngineHash>,
        first: &StoredBlock,
        batch: &mut BatchWriter,
    ) {
        // It announces only new blocks, so the tree was reset, as for new weights.
        if parent.is_none() && self.blocks.get(&first.block_hash.handle()).is_some_and(|it| it.children > 0) {
            return self.empty(batch);
        }
        // A request that matches a leaf in part takes that block over, unless it is in use.
        let fork = first.text().and_then(|tokens| Some((parent, *tokens.first()?)));
        for hash in fork.and_then(|fork| self.leaves.remove(&fork)).unwrap_or_default() {
            if let Some(block) = self.blocks.remove(&hash) {
                self.retract(hash, &block, batch);
                self.count_child(block.parent, -1);
                self.blocks.insert(hash, Block { is_withdrawn: true, ..block });
                self.withdrawn.push_back(hash);
            }
        }
        for hash in self.withdrawn.drain(..self.withdrawn.len().saturating_sub(MAX_WITHDRAWN)) {
            if self.blocks.get(&hash).is_some_and(|block| block.is_withdrawn) {
                self.blocks.remove(&hash);
            }
        }
    }
}
