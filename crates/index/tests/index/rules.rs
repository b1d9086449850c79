//! The hit rules against their definitions.

use kvatlas_events::EngineHash;
use kvatlas_index::{Copies, Group, Path, Reach, Tier};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const SIZE: usize = 4;
const BLOCKS: usize = 24;

/// The block that ends at token `end` has the hash `end`.
fn hashes() -> Vec<EngineHash> {
    (1..=BLOCKS).map(|block| EngineHash((block * SIZE) as u64)).collect()
}

fn copies(ends: impl IntoIterator<Item = usize>) -> Copies {
    let mut copies = Copies::default();
    ends.into_iter().for_each(|end| copies.add(EngineHash(end as u64), 1));
    copies
}

fn serves(group: &Group, hit: usize) -> bool {
    let first_token_needed = match group.reach {
        Reach::LastBlock => hit.saturating_sub(1),
        Reach::Window(window) => hit.saturating_sub(window - 1),
        Reach::Everything => 0,
    };
    let block_end = |token: usize| EngineHash(((token / group.block_size + 1) * group.block_size) as u64);
    hit.is_multiple_of(group.block_size)
        && (first_token_needed..hit).all(|token| group.blocks.contains(block_end(token)))
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(3), ..ProptestConfig::default() })]

    #[test]
    fn the_gpu_hit_is_the_longest_that_every_group_serves(
        limit in 0..=BLOCKS * SIZE,
        groups in vec((vec(prop::bool::weighted(0.85), BLOCKS), 1..4usize, 0..20usize), 0..3),
    ) {
        let present = |flags: &[bool]| copies((1..=BLOCKS).filter(|block| flags[block - 1]).map(|block| block * SIZE));
        let sets: Vec<_> = groups.iter().map(|(flags, ..)| present(flags)).collect();
        let groups: Vec<_> = groups.iter().zip(&sets).map(|(&(_, multiple, window), blocks)| Group {
            blocks,
            block_size: multiple * SIZE,
            reach: match window { 0..3 => Reach::LastBlock, 3..5 => Reach::Everything, _ => Reach::Window(window - 4) },
        }).collect();
        let longest = (0..=limit).step_by(SIZE).filter(|&hit| groups.iter().all(|group| serves(group, hit))).max();
        prop_assert_eq!(Some(Path { hashes: &hashes(), block_size: SIZE }.gpu_hit(limit, &groups)), longest);
    }
}

#[test]
fn a_tier_adds_whole_consecutive_chunks_or_nothing() {
    let (hashes, blocks) = (hashes(), copies([8, 16, 24, 40]));
    let continued = |from, limit| {
        Path { hashes: &hashes, block_size: SIZE }
            .continue_in(&Tier { blocks: &blocks, chunk: 8, limit }, from)
    };
    assert_eq!([0, 12, 16, 20, 24, 32].map(|from| continued(from, 96)), [24, 24, 24, 20, 24, 40]);
    assert_eq!(continued(0, 23), 16);
}
