//! Behaviour that the model of copy counts does not describe.

use kvatlas_events::EngineHash;
use kvatlas_index::{BlockKey, Claim, HolderId, Holding, KeySeed, MediaForm, Placement, Prompt, Scratch};

use crate::{Chain, new_index};

fn holdings<const N: usize>() -> [Holding; N] {
    let index = new_index();
    std::array::from_fn(|id| Holding::new(index.clone(), HolderId(id as u32)))
}

fn held(holding: &Holding, chain: &Chain) -> usize {
    holding.trace(&chain.keys, &mut Vec::new())
}

/// A worker that joined late and has just stored the last two of six blocks, and a sibling with all six.
fn late_and_sibling() -> (Holding, Holding, Chain) {
    let ([mut late, mut sibling], chain) = (holdings(), Chain::new(0..6));
    assert_eq!(chain.store(&mut late, 4..6), Placement::Orphaned);
    late.imply_ancestors(chain.hashes[5]);
    chain.store(&mut sibling, 0..6);
    (late, sibling, chain)
}

fn ask(late: &mut Holding, sibling: &Holding) {
    for parent in late.missing_parents(8) {
        late.adopt(&sibling.ancestry(parent).unwrap());
    }
}

#[test]
fn keys_are_xxh3_with_seed_1337() {
    // From Python's `xxhash` package, over the little-endian bytes.
    assert_eq!(BlockKey::of_tokens(&[1, 2, 3, 4], KeySeed::BASE), BlockKey(14_643_705_804_678_351_452));
}

#[test]
fn long_prompts_and_many_holders_have_no_cap() {
    let tokens: Vec<u32> = (0..70_000).collect();
    let chain = Chain::new(tokens.iter().map(|&token| BlockKey::of_tokens(&[token], KeySeed::BASE).0));
    let index = new_index();
    let mut workers: Vec<_> = (0..2000).map(|id| Holding::new(index.clone(), HolderId(id))).collect();
    let length = |id: usize| if id < 2 { 70_000 } else { id / 10 + 1 };
    for (id, worker) in workers.iter_mut().enumerate() {
        chain.store(worker, 0..length(id));
    }
    let mut found = vec![0; workers.len()];
    let prompt = Prompt { tokens: &tokens, ..Prompt::default() };
    let mut scratch = Scratch::default();
    index.search(&prompt, MediaForm::Placed, &mut scratch);
    scratch.matches().for_each(|(id, blocks)| found[id.0 as usize] = blocks);
    assert_eq!(found, (0..workers.len()).map(length).collect::<Vec<_>>());
}

#[test]
fn one_block_under_two_hashes_needs_both_removals() {
    for first_out in [0, 1] {
        let ([mut worker], chains) = (holdings(), [Chain::seeded(1, 0..3), Chain::seeded(2, 0..3)]);
        chains.iter().for_each(|chain| assert_eq!(chain.store(&mut worker, 0..3), Placement::Placed));
        worker.remove(&chains[first_out].hashes);
        worker.remove(&chains[first_out].hashes);
        assert_eq!(held(&worker, &chains[0]), 3);
        worker.remove(&chains[1 - first_out].hashes[1..]);
        assert_eq!(held(&worker, &chains[0]), 1);
    }
}

#[test]
fn one_hash_in_two_places_needs_both_removals() {
    let [mut worker] = holdings();
    for key in [1, 2] {
        worker.store(None, &[BlockKey(key)], &[EngineHash(7)], Claim::AnotherCopy);
    }
    for left in [1, 0] {
        worker.remove(&[EngineHash(7)]);
        assert_eq!(worker.held_blocks(), left);
    }
}

#[test]
fn a_store_after_a_gap_proves_its_ancestors() {
    let ([mut worker], chain) = (holdings(), Chain::new(0..3000));
    chain.store(&mut worker, 0..2999);
    worker.forget();
    worker.settle(0, |_| false);
    assert_eq!(held(&worker, &chain), 0);
    chain.store(&mut worker, 2999..3000);
    worker.imply_ancestors(chain.hashes[2999]);
    assert_eq!(held(&worker, &chain), 3000);
}

#[test]
fn a_sibling_places_an_orphan() {
    let (mut late, sibling, chain) = late_and_sibling();
    assert_eq!(held(&late, &chain), 0);
    ask(&mut late, &sibling);
    assert_eq!((held(&late, &chain), late.orphan_blocks()), (6, 0));
    late.remove(&chain.hashes[2..3]);
    assert_eq!(held(&late, &chain), 2);
}

#[test]
fn an_ancestor_removed_while_unknown_is_not_implied() {
    let (mut late, sibling, chain) = late_and_sibling();
    late.remove(&chain.hashes[1..2]);
    ask(&mut late, &sibling);
    assert_eq!(held(&late, &chain), 1);
}

#[test]
fn a_gap_or_a_flood_of_removals_voids_an_orphans_proof() {
    let flood = |late: &mut Holding| late.remove(&Chain::new(100..10_000).hashes);
    for disturb in [flood, Holding::forget] {
        let (mut late, sibling, chain) = late_and_sibling();
        disturb(&mut late);
        ask(&mut late, &sibling);
        assert_eq!(held(&late, &chain), 0);
    }
}

#[test]
fn an_orphan_that_is_also_an_ancestor_counts_once() {
    let ([mut late, mut sibling], chain) = (holdings(), Chain::new(0..6));
    chain.store(&mut sibling, 0..6);
    for block in [2, 5] {
        chain.store(&mut late, block..block + 1);
        late.imply_ancestors(chain.hashes[block]);
    }
    late.adopt(&sibling.ancestry(chain.hashes[4]).unwrap());
    assert_eq!(held(&late, &chain), 6);
    late.remove(&chain.hashes[2..3]);
    assert_eq!(held(&late, &chain), 2);
}

#[test]
fn blocks_that_are_each_others_parent_stay_orphans() {
    let [mut worker] = holdings();
    for (parent, hash) in [(1, 2), (2, 1), (3, 3)] {
        worker.store(Some(EngineHash(parent)), &[BlockKey(hash)], &[EngineHash(hash)], Claim::AnotherCopy);
    }
    assert_eq!((worker.held_blocks(), worker.orphan_blocks()), (3, 3));
}

#[test]
fn orphans_are_bounded() {
    let [mut worker] = holdings();
    let placements: Vec<_> =
        (0..3).map(|seed| Chain::seeded(seed, 0..100_001).store(&mut worker, 1..100_001)).collect();
    assert_eq!(placements, [Placement::Orphaned, Placement::Orphaned, Placement::Dropped]);
    assert_eq!(worker.orphan_blocks(), 200_000);
}

#[test]
fn a_removed_block_keeps_its_place_briefly_or_while_pinned() {
    let ([mut worker], chain) = (holdings(), Chain::new(0..4));
    chain.store(&mut worker, 0..4);
    worker.remove(&chain.hashes);
    worker.settle(1, |_| false);
    assert_eq!(worker.known_blocks(), 4);
    worker.settle(0, |hash| hash == chain.hashes[1]);
    assert_eq!(worker.known_blocks(), 2);
    worker.release_place(chain.hashes[1]);
    worker.settle(0, |_| false);
    assert_eq!(worker.known_blocks(), 0);
}

#[test]
fn shedding_takes_the_oldest_tails_and_spares_the_shared_prefix() {
    let [mut worker] = holdings();
    let chains: Vec<_> = (1..=4).map(|tail| Chain::new((0..10).chain([100 * tail; 10]))).collect();
    for (turn, chain) in chains.iter().enumerate() {
        chain.store(&mut worker, if turn == 0 { 0..20 } else { 10..20 });
    }
    worker.shed(0.5);
    assert_eq!(chains.iter().map(|chain| held(&worker, chain)).collect::<Vec<_>>(), [10, 10, 15, 20]);
}

#[test]
fn many_orphans_of_one_parent_and_blocks_of_one_hash_come_and_go() {
    let [mut holding] = holdings();
    for number in 1..=100_000 {
        holding.store(Some(EngineHash(0)), &[BlockKey(number)], &[EngineHash(number)], Claim::AnotherCopy);
        holding.store(None, &[BlockKey(number)], &[EngineHash(u64::MAX)], Claim::AnotherCopy);
    }
    assert_eq!((holding.orphan_blocks(), holding.held_blocks()), (100_000, 200_000));
    holding.clear(|_| false);
    assert_eq!(holding.known_blocks(), 0);
}

#[test]
fn trimming_short_chains_with_spare_copies_seldom_rebuilds_the_locator() {
    let [mut holding] = holdings();
    for number in (0..4000).chain(0..4000) {
        holding.store(None, &[BlockKey(number)], &[EngineHash(number)], Claim::AnotherCopy);
    }
    let heap = allocation_counter::measure(|| {
        for number in 0..4000 {
            holding.remove(&[EngineHash(number); 2]);
            holding.settle(0, |_| false);
        }
    });
    assert!(holding.known_blocks() == 0 && heap.count_total < 60, "{heap:?}");
}
