//! Looking a prompt up in the shared tree.

use kvatlas_events::EngineHash;

use crate::lock::BriefLock;
use crate::tree::{Extent, Keys, Run, Tree};
use crate::{Ancestry, BlockKey, Geometry, MediaForm, Prompt};

/// Most prompts leave the tree early, so their keys are computed this many at a time.
const STEP_BLOCKS: usize = 16;
/// The most that are computed while writers wait.
const LOCKED_BLOCKS: usize = 2048;

/// Names a [`Holding`](crate::Holding) within its index. Two that exist at once must differ.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct HolderId(pub u32);

/// The blocks of all workers that have one model and geometry.
#[derive(Debug)]
pub struct Index {
    geometry: Geometry,
    pub(crate) tree: BriefLock<Tree>,
}

/// Buffers for lookups. Reuse one, and they do not allocate.
#[derive(Debug, Default)]
pub struct Scratch {
    keys: Vec<BlockKey>,
    survivors: Survivors,
}

impl Scratch {
    /// Each holder that knows the first key last looked up, with the number of leading keys that
    /// it holds, which may be zero.
    pub fn matches(&self) -> impl Iterator<Item = (HolderId, usize)> {
        self.survivors.ended.iter().map(|&(holder, blocks)| (holder, blocks as usize))
    }

    /// The first keys of the prompt last searched for: at least all that the tree had.
    pub fn keys(&self) -> &[BlockKey] {
        &self.keys
    }
}

impl Index {
    pub fn new(geometry: Geometry) -> Self {
        Self { geometry, tree: BriefLock::default() }
    }

    pub fn geometry(&self) -> Geometry {
        self.geometry
    }

    /// A prompt's first blocks under these hashes, for [`Holding::adopt`](crate::Holding::adopt).
    pub fn ancestry(&self, prompt: &Prompt, form: MediaForm, mut hashes: Vec<EngineHash>) -> Ancestry {
        let mut keys = Vec::new();
        hashes.truncate(self.geometry.keyed_blocks(prompt.tokens.len()));
        prompt.extend_keys(self.geometry, form, hashes.len(), &mut keys);
        Ancestry { keys, hashes }
    }

    /// Like [`Index::search`], for a prompt of which only the keys are known. It leaves [`Scratch::keys`] as they were.
    pub fn search_keys(&self, keys: &[BlockKey], scratch: &mut Scratch) -> impl Sized + use<'_> {
        let tree = self.tree.read();
        scratch.survivors.follow(tree.walk(keys));
        tree
    }

    /// Leaves its answer in [`Scratch::matches`], and hashes only as much of the prompt as the tree can match.
    /// Writers wait, and so the answer stays true, until the result is dropped.
    pub fn search(&self, prompt: &Prompt, form: MediaForm, scratch: &mut Scratch) -> impl Sized + use<'_> {
        let Scratch { keys, survivors } = scratch;
        let all = self.geometry.keyed_blocks(prompt.tokens.len());
        keys.clear();
        let mut extend =
            |keys: &mut Vec<BlockKey>, blocks: usize| prompt.extend_keys(self.geometry, form, blocks, keys);
        loop {
            let (tree, limit) = (self.tree.read(), all.min(keys.len() + LOCKED_BLOCKS));
            survivors.follow(tree.walk(LazyKeys { keys, limit, extend: &mut extend }));
            if limit == all || keys.len() < limit {
                return tree;
            }
            drop(tree);
            extend(keys, all.min(4 * keys.len()));
        }
    }
}

struct LazyKeys<'a, F> {
    keys: &'a mut Vec<BlockKey>,
    limit: usize,
    extend: F,
}

impl<F: FnMut(&mut Vec<BlockKey>, usize)> Keys for LazyKeys<'_, F> {
    #[inline]
    fn starting_at(&mut self, depth: usize) -> &[BlockKey] {
        if depth == self.keys.len() && depth < self.limit {
            (self.extend)(self.keys, self.limit.min(depth + (depth / 2).clamp(STEP_BLOCKS, 64)));
        }
        &self.keys[depth..]
    }
}

/// The holders that have everything on a path so far, as their extents in the run being entered.
#[derive(Debug, Default)]
struct Survivors {
    entering: Vec<Extent>,
    continuing: Vec<Extent>,
    ended: Vec<(HolderId, u32)>,
}

impl Survivors {
    #[inline]
    fn follow<'a>(&mut self, mut path: impl Iterator<Item = (&'a Run, usize)>) {
        self.ended.clear();
        let Some((first, mut matched)) = path.next() else { return };
        let (mut entering, mut depth) = (&first.extents[..], 0);
        let mut end = |extents: &[Extent], depth: usize, matched: usize| {
            let blocks = |extent: &Extent| depth as u32 + u32::from(extent.cutoff.min(matched as u16));
            self.ended.extend(extents.iter().map(|extent| (extent.holder, blocks(extent))));
        };
        for (next, next_matched) in path {
            self.continuing.clear();
            // Mostly far fewer go on than enter, so those between them are ended in bulk.
            for there in &next.extents {
                if entering.first().is_some_and(|extent| extent.holder < there.holder) {
                    let before;
                    (before, entering) =
                        entering.split_at(entering.partition_point(|extent| extent.holder < there.holder));
                    end(before, depth, matched);
                }
                if let [extent, rest @ ..] = entering
                    && extent.holder == there.holder
                    && usize::from(extent.cutoff) >= matched
                {
                    self.continuing.push(*there);
                    entering = rest;
                }
            }
            end(entering, depth, matched);
            std::mem::swap(&mut self.entering, &mut self.continuing);
            (entering, depth, matched) = (&self.entering, depth + matched, next_matched);
        }
        end(entering, depth, matched);
    }
}
