//! How a partial stream learns what it missed.

use kvatlas_fleet::State::Partial;

use crate::rig::{Chain, Worker, cleared};

/// It missed the first four of six blocks.
fn late_joiner() -> (Worker, Chain) {
    let (mut worker, chain) = (Worker::alone(), Chain::new(1, 6));
    worker.lose(&[chain.stored(0..4)]);
    worker.send(&[chain.stored(4..6)]);
    assert_eq!((worker.blocks(&chain), worker.stream.report().orphan_blocks), (0, 2));
    (worker, chain)
}

fn meet_a_sibling(worker: &Worker, chain: &Chain) {
    Worker::join(&worker.fleet, "sibling").send(&[chain.stored(0..4)]);
    worker.fleet.upkeep(worker.now);
}

#[test]
fn a_store_brings_back_its_ancestors_and_nothing_else() {
    let (mut worker, kept, other) = (Worker::alone(), Chain::new(1, 5), Chain::new(2, 3));
    worker.send(&[kept.stored(0..4), other.stored(0..3)]);
    worker.lose(&[other.removed(0..3)]);
    worker.send(&[kept.stored(4..5)]);
    worker.expect(&kept, 5, Partial);
    assert_eq!(worker.blocks(&other), 0);
    worker.send(&[kept.removed(2..3)]);
    assert_eq!(worker.blocks(&kept), 2);
}

#[test]
fn an_orphan_is_attached_when_its_worker_announces_the_parent() {
    let (mut worker, chain) = late_joiner();
    worker.send(&[chain.stored(0..4)]);
    assert_eq!((worker.blocks(&chain), worker.stream.report().orphan_blocks), (6, 0));
}

#[test]
fn an_orphan_is_attached_when_a_sibling_knows_the_parent() {
    let (worker, chain) = late_joiner();
    meet_a_sibling(&worker, &chain);
    worker.expect(&chain, 6, Partial);
}

#[test]
fn a_sibling_with_another_seed_teaches_nothing() {
    let (worker, chain) = late_joiner();
    meet_a_sibling(&worker, &chain.rehashed(7));
    worker.expect(&chain, 0, Partial);
}

#[test]
fn removals_and_clears_reach_orphans_and_their_unknown_ancestors() {
    let chain = late_joiner().1;
    for (event, blocks) in [(chain.removed(5..6), 5), (chain.removed(2..3), 2), (cleared(), 0)] {
        let mut worker = late_joiner().0;
        worker.send(&[event]);
        meet_a_sibling(&worker, &chain);
        assert_eq!(worker.blocks(&chain), blocks);
    }
}

#[test]
fn ancestors_are_not_implied_under_the_hashes_of_another_seed() {
    let (mut worker, chain) = (Worker::alone(), Chain::new(1, 3));
    for event in [chain.stored(0..2), chain.rehashed(7).stored(0..1), chain.stored(2..3)] {
        worker.disconnect();
        worker.history.clear();
        worker.lose(&[]);
        worker.connect(false);
        worker.send(&[event]);
    }
    worker.send(&[chain.removed(0..3)]);
    worker.expect(&chain, 0, Partial);
}

#[test]
fn an_earlier_process_leaves_no_orphans_to_adopt() {
    let (mut worker, old) = late_joiner();
    let new = old.rehashed(7);
    worker.disconnect();
    worker.connect(false);
    worker.send(&[new.stored(0..2), new.removed(0..1)]);
    meet_a_sibling(&worker, &old);
    worker.lose(&[new.stored(0..1)]);
    worker.send(&[new.stored(2..3), new.removed(0..1)]);
    worker.expect(&new, 0, Partial);
}

#[test]
fn orphans_are_bounded() {
    let mut worker = Worker::alone();
    for seed in 0..30 {
        worker.send(&[Chain::with_block_size(seed, 10_001, 1).stored(1..10_001)]);
    }
    let report = worker.stream.report();
    assert_eq!((report.orphan_blocks, report.counters.unplaced_blocks), (260_000, 40_000));
}
