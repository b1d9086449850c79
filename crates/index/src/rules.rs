//! The hit rules of hybrid models and offload tiers. All lengths are in tokens.

use kvatlas_events::EngineHash;

use crate::Copies;

/// One worker's hashes for the leading blocks of a prompt.
#[derive(Clone, Copy, Debug)]
pub struct Path<'a> {
    pub hashes: &'a [EngineHash],
    /// Positive.
    pub block_size: usize,
}

/// How far back from the end of a hit a cache group must have its blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    /// Mamba: only the state at the very end.
    LastBlock,
    /// A sliding window of this many tokens.
    Window(usize),
    Everything,
}

/// A GPU cache group other than the one in the tree.
#[derive(Clone, Copy, Debug)]
pub struct Group<'a> {
    pub blocks: &'a Copies,
    /// Positive.
    pub block_size: usize,
    pub reach: Reach,
}

/// An offload tier, which loads whole chunks or nothing.
#[derive(Clone, Copy, Debug)]
pub struct Tier<'a> {
    pub blocks: &'a Copies,
    /// Positive.
    pub chunk: usize,
    /// The furthest that a hit may reach.
    pub limit: usize,
}

impl Path<'_> {
    /// The longest hit, up to `limit`, that every group can serve. A longer prefix may hit where a
    /// shorter one misses, so this searches downwards.
    pub fn gpu_hit(&self, limit: usize, groups: &[Group]) -> usize {
        let step = groups.iter().fold(self.block_size, |step, group| lcm(step, group.block_size));
        let (whole, mut hit) = (|group: &&Group| group.reach == Reach::Everything, limit / step * step);
        // These serve every hit before their first hole, so one pass settles them.
        for group in groups.iter().filter(whole) {
            let mut ends = (1..=hit / group.block_size).map(|blocks| blocks * group.block_size);
            hit =
                ends.find(|&end| !self.is_in(group.blocks, end)).map_or(hit, |hole| (hole - 1) / step * step);
        }
        while let Some(hole) =
            groups.iter().filter(|it| !whole(it)).find_map(|group| self.last_hole(group, hit))
        {
            // Every hit between the hole and this one would need the same block.
            hit = (hole - 1) / step * step;
        }
        hit
    }

    /// The same with a drafter, for which attention must match one block more than the hit has.
    pub fn gpu_hit_with_drafter(&self, mut limit: usize, groups: &[Group]) -> usize {
        let step = groups.iter().fold(self.block_size, |step, group| lcm(step, group.block_size));
        loop {
            let hit = self.gpu_hit(limit.saturating_sub(step), groups);
            let has_next = |group: &Group| {
                group.reach == Reach::LastBlock || self.is_in(group.blocks, hit + group.block_size)
            };
            if hit == 0 || groups.iter().filter(|group| group.reach != Reach::Window(0)).all(has_next) {
                return hit;
            }
            limit = hit;
        }
    }

    /// How far a tier extends a hit of `from` tokens: by at least a chunk, or not at all.
    pub fn continue_in(&self, tier: &Tier, from: usize) -> usize {
        let ends = (from / tier.chunk + 1..=tier.limit / tier.chunk).map(|chunks| chunks * tier.chunk);
        let end = ends.take_while(|&end| self.is_in(tier.blocks, end)).last();
        end.filter(|end| end - from >= tier.chunk).unwrap_or(from)
    }

    /// The end of the last block that `group` needs for this hit and lacks.
    fn last_hole(&self, group: &Group, hit: usize) -> Option<usize> {
        let needed = match group.reach {
            Reach::LastBlock => 1,
            Reach::Window(tokens) => tokens.saturating_sub(1).div_ceil(group.block_size),
            Reach::Everything => usize::MAX,
        };
        let ends = (1..=hit / group.block_size).rev().map(|blocks| blocks * group.block_size);
        ends.take(needed).find(|&end| !self.is_in(group.blocks, end))
    }

    /// A larger block has the hash of its last small one. A smaller block's hash is not known.
    fn is_in(&self, blocks: &Copies, end: usize) -> bool {
        end.is_multiple_of(self.block_size)
            && self.hashes.get(end / self.block_size - 1).is_some_and(|&hash| blocks.contains(hash))
    }
}

fn lcm(a: usize, b: usize) -> usize {
    (a / gcd(a, b)).saturating_mul(b)
}

/// The greatest common divisor. That of 0 and `b` is `b`.
pub fn gcd(a: usize, b: usize) -> usize {
    if a == 0 { b } else { gcd(b % a, a) }
}
