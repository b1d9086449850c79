//! The shared tree: runs of consecutive block keys, each with its holders' cut-offs.
//!
//! A run is never split. A chain that diverges forks off at the offset where it differs, and a run
//! shrinks from its tail as holders let go, so the tree's size follows what is held now.

use std::hash::BuildHasher;

use hashbrown::{DefaultHashBuilder, HashTable};
use slab::Slab;
use smallvec::SmallVec;

use crate::HolderId;
use crate::key::{BlockKey, common_prefix};
use crate::prefetch::prefetch;

/// Bounds the work done under the lock, and the scan for a hash within a run.
pub(crate) const MAX_RUN: usize = 1024;

const PREFETCHED_KEYS: usize = 64;

pub(crate) type RunId = u32;

/// The point after the first `blocks` keys of a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Point {
    pub(crate) run: RunId,
    pub(crate) blocks: u32,
}

impl Point {
    pub(crate) const ROOT: Self = Self { run: RunId::MAX, blocks: 0 };
}

/// One holder's share of a run.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Extent {
    pub(crate) holder: HolderId,
    /// The holder's own record of the run.
    pub(crate) segment: u32,
    /// How many keys it holds without a hole.
    pub(crate) cutoff: u16,
    /// How many keys it has a hash for, held or not.
    pub(crate) known: u16,
}

/// One cache line.
#[derive(Debug)]
#[repr(align(64))]
pub(crate) struct Run {
    /// As many as the largest `known`.
    pub(crate) keys: Vec<BlockKey>,
    /// Sorted by holder. Whoever knows a run also knows its parent up to the fork.
    pub(crate) extents: SmallVec<[Extent; 1]>,
    fork: Point,
    children: u32,
}

impl Run {
    fn edge(&self) -> (Point, BlockKey) {
        (self.fork, self.keys[0])
    }

    fn position_of(&self, holder: HolderId) -> Result<usize, usize> {
        self.extents.binary_search_by_key(&holder, |extent| extent.holder)
    }

    pub(crate) fn segment_of(&self, holder: HolderId) -> Option<u32> {
        self.position_of(holder).ok().map(|at| self.extents[at].segment)
    }
}

/// A prompt's keys, which may be computed only as a walk reaches them.
pub(crate) trait Keys {
    /// Some of the keys from this one on, and none only at the end. No key is skipped.
    fn starting_at(&mut self, depth: usize) -> &[BlockKey];
}

impl Keys for &[BlockKey] {
    #[inline]
    fn starting_at(&mut self, depth: usize) -> &[BlockKey] {
        &self[depth..]
    }
}

/// Consecutive keys within one run.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Span {
    pub(crate) run: RunId,
    pub(crate) start: usize,
    pub(crate) length: usize,
}

#[derive(Debug, Default)]
pub(crate) struct Tree {
    runs: Slab<Run>,
    /// Every run, by its fork and first key. Numbers alone keep the table in the processor's cache.
    edges: HashTable<RunId>,
    /// Seeded at random, so that prompts cannot be chosen to collide.
    hasher: DefaultHashBuilder,
}

impl Tree {
    #[inline]
    pub(crate) fn run(&self, id: RunId) -> &Run {
        &self.runs[id as usize]
    }

    #[inline]
    fn child(&self, from: Point, first: BlockKey) -> Option<RunId> {
        let is_it = |&id: &RunId| {
            let run = self.run(id);
            // The comparison that follows would otherwise wait for these lines a few at a time.
            run.keys.iter().take(PREFETCHED_KEYS).step_by(8).for_each(prefetch);
            run.edge() == (from, first)
        };
        self.edges.find(self.hasher.hash_one((from, first)), is_it).copied()
    }

    /// The runs that `keys` passes through, each with the number of its keys that match.
    #[inline]
    pub(crate) fn walk(&self, mut keys: impl Keys) -> impl Iterator<Item = (&Run, usize)> {
        let (mut from, mut depth) = (Some(Point::ROOT), 0);
        std::iter::from_fn(move || {
            let id = self.child(from?, *keys.starting_at(depth).first()?)?;
            let (run, mut matched) = (self.run(id), 0);
            run.extents.first().into_iter().for_each(prefetch);
            loop {
                // These arrive while the next keys are computed.
                run.keys.iter().skip(matched + PREFETCHED_KEYS).take(128).step_by(8).for_each(prefetch);
                let next = keys.starting_at(depth + matched);
                let equal = common_prefix(&run.keys[matched..], next);
                matched += equal;
                if equal == 0 || equal < next.len() {
                    break;
                }
            }
            depth += matched;
            from = (run.children > 0).then_some(Point { run: id, blocks: matched as u32 });
            Some((run, matched))
        })
    }

    /// Finds or makes room for the first of `keys` after `from`, and as many more as fit the same
    /// run. The caller must record its extent there before it unlocks the tree.
    #[inline]
    pub(crate) fn descend(&mut self, from: Point, keys: &[BlockKey]) -> Span {
        let start = from.blocks as usize;
        let parent = self.runs.get(from.run as usize);
        if let Some(run) = parent
            && run.keys.get(start) == Some(&keys[0])
        {
            return Span { run: from.run, start, length: common_prefix(&run.keys[start..], keys) };
        }
        if parent.is_none_or(|run| run.children > 0)
            && let Some(child) = self.child(from, keys[0])
        {
            return Span { run: child, start: 0, length: common_prefix(&self.run(child).keys, keys) };
        }
        if parent.is_some_and(|run| run.keys.len() == start && start < MAX_RUN) {
            let length = keys.len().min(MAX_RUN - start);
            append(&mut self.runs[from.run as usize].keys, &keys[..length]);
            return Span { run: from.run, start, length };
        }
        let length = keys.len().min(MAX_RUN);
        Span { run: self.fork(from, &keys[..length]), start: 0, length }
    }

    fn fork(&mut self, from: Point, keys: &[BlockKey]) -> RunId {
        let Self { runs, edges, hasher } = self;
        if let Some(parent) = runs.get_mut(from.run as usize) {
            parent.children += 1;
        }
        let mut run = Run { keys: Vec::new(), extents: SmallVec::new(), fork: from, children: 0 };
        append(&mut run.keys, keys);
        let (id, hash_of) =
            (runs.insert(run) as RunId, |&id: &RunId| hasher.hash_one(runs[id as usize].edge()));
        edges.insert_unique(hash_of(&id), id, hash_of);
        id
    }

    /// Records a holder's share of a run, and drops the keys that nobody knows any more.
    #[inline]
    pub(crate) fn set_extent(&mut self, id: RunId, extent: Extent) {
        let run = &mut self.runs[id as usize];
        match run.position_of(extent.holder) {
            Err(at) => run.extents.insert(at, extent),
            Ok(at) => {
                let before = std::mem::replace(&mut run.extents[at], extent).known;
                if extent.known < before {
                    self.shorten(id, at, before);
                }
            }
        }
    }

    fn shorten(&mut self, id: RunId, at: usize, known_before: u16) {
        let run = &mut self.runs[id as usize];
        if run.extents[at].known == 0 {
            run.extents.remove(at);
            if run.extents.len() < run.extents.capacity() / 4 {
                run.extents.shrink_to_fit();
            }
        }
        if usize::from(known_before) == run.keys.len() {
            match run.extents.iter().map(|extent| extent.known).max() {
                Some(known) => truncate(&mut run.keys, known.into()),
                None => self.free(id),
            }
        }
    }

    fn free(&mut self, id: RunId) {
        let run = self.runs.remove(id as usize);
        if let Ok(entry) = self.edges.find_entry(self.hasher.hash_one(run.edge()), |&other| other == id) {
            entry.remove();
        }
        if let Some(parent) = self.runs.get_mut(run.fork.run as usize) {
            parent.children -= 1;
        }
        if self.runs.is_empty() {
            *self = Self::default();
        } else if self.edges.len() < self.edges.capacity() / 8 {
            self.edges
                .shrink_to(2 * self.edges.len(), |&id| self.hasher.hash_one(self.runs[id as usize].edge()));
        }
    }
}

/// Doubling would waste a third of the index on average, so runs grow by an eighth.
fn roomy(length: usize) -> usize {
    (length + (length / 8).max(4)).min(MAX_RUN)
}

/// Adds to the keys or hashes of a run.
#[inline]
pub(crate) fn append<T: Copy>(items: &mut Vec<T>, more: &[T]) {
    let length = items.len() + more.len();
    if length > items.capacity() {
        items.reserve_exact(roomy(length) - items.len());
    }
    match more {
        [one] => items.push(*one),
        _ => items.extend_from_slice(more),
    }
}

/// Cuts the keys or hashes of a run.
pub(crate) fn truncate<T>(items: &mut Vec<T>, length: usize) {
    items.truncate(length);
    if length > 0 && items.capacity() > roomy(roomy(length)) {
        items.shrink_to(roomy(length));
    }
}
