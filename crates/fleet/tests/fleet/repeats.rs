//! Second copies, and hits that `kv_cache_report_mode=full` announces again.

use std::ops::Range;
use std::sync::Arc;

use kvatlas_fleet::{Caveat, Fleet, Prompt, State, StreamOptions};
use serde_json::{Value, json};

use crate::layers::sparse;
use crate::rig::{Chain, Worker, with};
use crate::snapshots::{restore, save};

/// A report has all blocks of each group, whether the group holds them or not.
fn hybrid_report(chain: &Chain, kind: &str, blocks: usize) -> [Value; 2] {
    let group = json!({"group_idx": 1, "kv_cache_spec_kind": kind, "kv_cache_spec_sliding_window": 33});
    [chain.stored(0..blocks), with(chain.stored(0..blocks), group)]
}

fn prefix(chain: &Chain, blocks: usize) -> Chain {
    Chain { tokens: chain.tokens[..=blocks * chain.block_size].to_vec(), ..chain.clone() }
}

fn removed_from_group(chain: &Chain, blocks: Range<usize>) -> Value {
    with(chain.removed(blocks), json!({"group_idx": 1}))
}

#[test]
fn a_second_copy_after_the_first_block_outlives_the_first_copy() {
    let (mut worker, chain) = (Worker::alone(), Chain::new(1, 2));
    worker.send(&[chain.stored(0..2), chain.stored(1..2), chain.removed(1..2)]);
    worker.expect(&chain, 2, State::Exact);
    worker.send(&[chain.removed(1..2)]);
    worker.expect(&chain, 1, State::Exact);
}

#[test]
fn a_store_from_the_start_with_a_block_that_was_missing_is_a_copy() {
    let (mut worker, chain) = (Worker::alone(), Chain::new(1, 3));
    worker.send(&[chain.stored(0..2), chain.removed(0..1), chain.stored(0..3), chain.removed(1..2)]);
    worker.expect(&chain, 3, State::Exact);
}

#[test]
fn a_prompt_of_one_whole_block_that_was_scored_is_computed_again() {
    let (mut worker, chain) = (Worker::alone(), Chain::new(1, 1));
    worker.send(&[chain.stored(0..1)]);
    assert_eq!(worker.hit(Prompt { tokens: &chain.tokens[..16], ..Prompt::default() }).total(), 0);
    worker.send(&[chain.stored(0..1), chain.removed(0..1)]);
    worker.expect(&chain, 1, State::Exact);
}

#[test]
fn such_a_prompt_proves_nothing_once_a_longer_one_may_report_the_same_tokens() {
    let (mut worker, chain) = (Worker::alone(), Chain::new(1, 4));
    worker.send(&[chain.stored(0..4), sparse(&chain, "mamba", 3..4)]);
    assert_eq!(worker.hit(Prompt { tokens: &chain.tokens[..64], ..Prompt::default() }).total(), 0);
    worker.expect(&chain, 4, State::Exact);
    worker.send(&hybrid_report(&chain, "mamba", 4));
    worker.send(&[chain.removed(0..4), removed_from_group(&chain, 3..4)]);
    worker.expect(&chain, 0, State::Partial);
}

#[test]
fn a_reported_hit_goes_with_its_only_copy() {
    for blocks in [1, 4] {
        let (mut worker, chain) = (Worker::alone(), Chain::new(1, blocks));
        (0..3).for_each(|_| worker.send(&[chain.stored(0..blocks)]));
        worker.expect(&chain, blocks, State::Exact);
        worker.send(&[chain.removed(0..blocks)]);
        worker.expect(&chain, 0, State::Partial);
        assert_eq!(worker.stream.report().caveats, [Caveat::UnconfirmedBlocks]);
    }
}

#[test]
fn a_report_does_not_give_a_window_or_mamba_group_the_blocks_that_it_only_lists() {
    for (kind, kept) in [("sliding_window", 6..8), ("mamba", 7..8)] {
        let (mut worker, chain) = (Worker::alone(), Chain::new(1, 8));
        worker.send(&[chain.stored(0..8), sparse(&chain, kind, kept.clone())]);
        worker.send(&hybrid_report(&chain, kind, 8));
        assert_eq!((worker.blocks(&chain), worker.blocks(&prefix(&chain, 4))), (8, 0), "{kind}");
        worker.send(&[removed_from_group(&chain, kept)]);
        worker.expect(&chain, 0, State::Partial);
    }
}

#[test]
fn a_store_after_an_unconfirmed_block_confirms_it() {
    let (mut worker, chain) = (Worker::alone(), Chain::new(1, 3));
    worker.send(&[chain.stored(0..2), chain.stored(0..2), chain.removed(0..2)]);
    worker.expect(&chain, 0, State::Partial);
    worker.send(&[chain.stored(2..3)]);
    worker.expect(&chain, 3, State::Exact);
    worker.send(&[chain.removed(0..3)]);
    worker.expect(&chain, 0, State::Exact);
}

#[test]
fn a_removal_or_the_caches_turnover_ends_the_doubt() {
    let chain = Chain::new(1, 2);
    let others =
        (2..8).map(|seed| Chain::new(seed, 4)).map(|other| vec![other.stored(0..4), other.removed(0..4)]);
    for batches in [vec![vec![chain.removed(0..2)]], others.collect()] {
        let mut worker = Worker::alone();
        worker.send(&[chain.stored(0..2), chain.stored(0..2), chain.removed(0..2)]);
        worker.expect(&chain, 0, State::Partial);
        batches.iter().for_each(|events| worker.send(events));
        worker.expect(&chain, 0, State::Exact);
    }
}

#[test]
fn a_report_that_places_an_orphan_is_no_copy_of_it() {
    let (mut worker, chain) = (Worker::alone(), Chain::new(1, 3));
    worker.lose(&[chain.stored(0..2)]);
    worker.send(&[chain.stored(2..3), chain.stored(0..3), chain.removed(2..3)]);
    worker.expect(&chain, 2, State::Partial);
}

#[test]
fn a_snapshot_keeps_the_doubt() {
    let (mut worker, chain) = (Worker::alone(), Chain::new(1, 2));
    worker.send(&[chain.stored(0..2), chain.stored(0..2), chain.removed(0..2)]);
    let restored = restore(&Fleet::default(), &save(&worker.stream)).unwrap();
    assert_eq!(restored[0].report().caveats, [Caveat::UnconfirmedBlocks]);
}

#[test]
fn where_repeats_are_ignored_no_second_copy_counts() {
    let options = StreamOptions { ignore_repeated_stores: true, ..StreamOptions::default() };
    let (mut worker, chain) = (Worker::open(&Arc::default(), "a", options), Chain::new(1, 2));
    worker.connect(false);
    worker.send(&[chain.stored(0..2), chain.stored(1..2), chain.removed(1..2)]);
    worker.expect(&chain, 1, State::Partial);
}
