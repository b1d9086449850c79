//! Looking a prompt up in the shared tree.

use parking_lot::RwLock;

use crate::tree::{Extent, Run, Tree};
use crate::{BlockKey, Geometry, MediaForm, Prompt};

/// Most prompts leave the tree early, so they are hashed in stages that start this small.
const FIRST_STAGE_BLOCKS: usize = 64;

/// Names a [`Holding`](crate::Holding) within its index. Two that exist at once must differ.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct HolderId(pub u32);

/// The blocks of all workers that have one model and geometry.
#[derive(Debug)]
pub struct Index {
    geometry: Geometry,
    pub(crate) tree: RwLock<Tree>,
}

/// Buffers for lookups. Reuse one, and they do not allocate.
#[derive(Debug, Default)]
pub struct Scratch {
    keys: Vec<BlockKey>,
    survivors: Survivors,
}

impl Scratch {
    /// The first keys of the prompt last searched for: at least all that the tree had.
    pub fn keys(&self) -> &[BlockKey] {
        &self.keys
    }
}

impl Index {
    pub fn new(geometry: Geometry) -> Self {
        Self { geometry, tree: RwLock::default() }
    }

    pub fn geometry(&self) -> Geometry {
        self.geometry
    }

    /// Calls `visit` once for each holder that knows the first of `keys`, with the number of
    /// leading keys that it holds, which may be zero. The tree is locked for reading meanwhile.
    #[inline]
    pub fn lookup(&self, keys: &[BlockKey], scratch: &mut Scratch, visit: impl FnMut(HolderId, usize)) {
        scratch.survivors.follow(self.tree.read().walk(keys), visit);
    }

    /// Like [`Index::lookup`], hashing only as much of the prompt as the tree can match.
    pub fn search(
        &self,
        prompt: &Prompt,
        form: MediaForm,
        scratch: &mut Scratch,
        visit: impl FnMut(HolderId, usize),
    ) {
        let Scratch { keys, survivors } = scratch;
        let all = self.geometry.keyed_blocks(prompt.tokens.len());
        keys.clear();
        loop {
            // Hashing happens with the tree unlocked, so a long prompt does not hold writers up.
            prompt.extend_keys(self.geometry, form, all.min(FIRST_STAGE_BLOCKS.max(8 * keys.len())), keys);
            let tree = self.tree.read();
            if keys.len() == all || tree.walk(keys).map(|(_, matched)| matched).sum::<usize>() < keys.len() {
                return survivors.follow(tree.walk(keys), visit);
            }
        }
    }
}

/// The holders that have everything on a path so far, as their extents in the run being entered.
#[derive(Debug, Default)]
struct Survivors {
    entering: Vec<Extent>,
    continuing: Vec<Extent>,
}

impl Survivors {
    #[inline]
    fn follow<'a>(
        &mut self,
        mut path: impl Iterator<Item = (&'a Run, usize)>,
        mut visit: impl FnMut(HolderId, usize),
    ) {
        let Some((first, mut matched)) = path.next() else { return };
        let (mut entering, mut depth) = (&first.extents[..], 0);
        for (next, next_matched) in path {
            self.continuing.clear();
            let mut leave = |extent: &Extent| visit(extent.holder, depth + matched.min(extent.cutoff.into()));
            // Far fewer go on than enter, so the inner loop is the one over those that leave.
            for there in &next.extents {
                while let [extent, rest @ ..] = entering
                    && extent.holder <= there.holder
                {
                    if extent.holder == there.holder && usize::from(extent.cutoff) >= matched {
                        self.continuing.push(*there);
                    } else {
                        leave(extent);
                    }
                    entering = rest;
                }
            }
            entering.iter().for_each(leave);
            std::mem::swap(&mut self.entering, &mut self.continuing);
            (entering, depth, matched) = (&self.entering, depth + matched, next_matched);
        }
        for extent in entering {
            visit(extent.holder, depth + matched.min(extent.cutoff.into()));
        }
    }
}
