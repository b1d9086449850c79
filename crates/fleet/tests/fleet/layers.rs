//! Cache groups and offload tiers.

use std::num::NonZeroU32;
use std::ops::Range;
use std::sync::Arc;

use kvatlas_fleet::{Hit, Prompt, State, StreamOptions};
use serde_json::{Value, json};

use crate::rig::{Chain, Worker, cleared, with};

/// The whole chain's tokens, with the hashes of only some of its blocks.
pub(crate) fn sparse(chain: &Chain, kind: &str, kept: Range<usize>) -> Value {
    let group = json!({"group_idx": 1, "kv_cache_spec_kind": kind, "kv_cache_spec_sliding_window": 33});
    with(with(chain.stored(0..chain.hashes.len()), group), json!({"block_hashes": chain.hashes[kept]}))
}

pub(crate) fn placeholder(chain: &Chain, block: usize, medium: &str) -> Value {
    let hashes = [chain.hashes[block]];
    json!({"type": "BlockStored", "block_hashes": hashes, "parent_block_hash": null, "token_ids": [], "block_size": 0, "medium": medium})
}

fn hit(worker: &Worker, tokens: &[u32]) -> [usize; 3] {
    let Hit { gpu, cpu, storage } = worker.hit(Prompt { tokens, ..Prompt::default() });
    [gpu, cpu, storage]
}

#[test]
fn groups_stay_apart_in_either_order() {
    let chain = Chain::new(1, 5);
    let (full, mamba) = (chain.stored(0..5), sparse(&chain, "mamba", 4..5));
    for events in [[full.clone(), mamba.clone()], [mamba, full]] {
        let mut worker = Worker::alone();
        worker.send(&events);
        assert_eq!(worker.blocks(&chain), 5);
        worker.send(&[with(chain.removed(4..5), json!({"group_idx": 1}))]);
        assert_eq!((worker.blocks(&chain), worker.stream.report().blocks), (0, 5));
    }
}

#[test]
fn a_hit_ends_at_the_last_checkpoint() {
    let (mut worker, chain) = (Worker::alone(), Chain::new(1, 10));
    worker.send(&[chain.stored(0..10), sparse(&chain, "mamba", 3..4)]);
    worker.expect(&chain, 4, State::Exact);
    worker.stream.reset();
    worker.send(&[chain.stored(0..10)]);
    worker.expect(&chain, 0, State::Partial);
}

#[test]
fn a_longer_prefix_can_have_its_window_where_a_shorter_one_has_not() {
    let (mut worker, chain) = (Worker::alone(), Chain::new(1, 10));
    worker.send(&[chain.stored(0..10), sparse(&chain, "sliding_window", 6..8)]);
    assert_eq!((worker.blocks(&chain), hit(&worker, &chain.tokens[..7 * 16 + 1])), (8, [0; 3]));
}

#[test]
fn a_store_proves_no_ancestor_in_another_group() {
    let (mut worker, chain) = (Worker::alone(), Chain::new(1, 6));
    worker.send(&[chain.stored(0..5), sparse(&chain, "mamba", 4..5)]);
    worker.lose(&[]);
    worker.send(&[chain.stored(5..6)]);
    assert_eq!((worker.blocks(&chain), worker.stream.report().blocks), (0, 6));
}

#[test]
fn a_placeholder_may_come_before_or_after_the_gpu_removal() {
    let chain = Chain::new(1, 1);
    let (offloaded, removed) = (placeholder(&chain, 0, "CPU"), chain.removed(0..1));
    for events in [[offloaded.clone(), removed.clone()], [removed, offloaded]] {
        let mut worker = Worker::alone();
        worker.send(&[chain.stored(0..1)]);
        events.into_iter().for_each(|event| worker.send(&[event]));
        assert_eq!(hit(&worker, &chain.tokens), [0, 16, 0]);
        worker.send(&[with(chain.removed(0..1), json!({"medium": "CPU"}))]);
        assert_eq!(hit(&worker, &chain.tokens), [0; 3]);
    }
}

#[test]
fn a_chunk_loads_whole_or_not_at_all() {
    let (mut worker, chain) = (Worker::alone(), Chain::new(1, 4));
    worker.send(&[
        chain.stored(0..4),
        with(chain.stored(0..4), json!({"medium": "CPU"})),
        chain.removed(0..4),
    ]);
    assert_eq!((hit(&worker, &chain.tokens), hit(&worker, &chain.tokens[..49])), ([0, 64, 0], [0; 3]));
}

#[test]
fn after_a_late_join_it_takes_many_placeholders_to_show_a_chunk() {
    let (mut worker, chain) = (Worker::alone(), Chain::new(1, 128));
    worker.lose(&[]);
    worker.send(&[chain.stored(0..128), chain.removed(0..128)]);
    for chunk in 0..64 {
        assert_eq!(worker.blocks(&chain), 0);
        worker.send(&[placeholder(&chain, 2 * chunk + 1, "CPU")]);
    }
    worker.expect(&chain, 127, State::Partial);
}

#[test]
fn a_hidden_chunk_size_can_be_given() {
    let options = StreamOptions { offload_chunk_tokens: NonZeroU32::new(64), ..StreamOptions::default() };
    let (mut worker, chain) = (Worker::open(&Arc::default(), "a", options), Chain::new(1, 4));
    worker.connect(false);
    worker.send(&[chain.stored(0..4), chain.removed(0..4)]);
    worker.send(&[0, 1, 2, 3].map(|block| placeholder(&chain, block, "CPU")));
    assert_eq!((hit(&worker, &chain.tokens), hit(&worker, &chain.tokens[..49])), ([0, 64, 0], [0; 3]));
}

#[test]
fn a_hit_is_broken_down_by_tier_and_offloaded_blocks_outlive_a_clear() {
    let (mut worker, chain) = (Worker::alone(), Chain::new(1, 4));
    worker.send(&[chain.stored(0..4), chain.removed(1..4)]);
    worker.send(&[0, 1].map(|block| placeholder(&chain, block, "CPU")));
    worker.send(&[2, 3].map(|block| placeholder(&chain, block, "STORAGE")));
    assert_eq!(hit(&worker, &chain.tokens), [16, 16, 32]);
    worker.send(&[cleared()]);
    assert_eq!(hit(&worker, &chain.tokens), [0, 32, 32]);
}

#[test]
fn a_clear_does_not_end_the_doubt_about_a_tier() {
    let (mut worker, chain) = (Worker::alone(), Chain::new(1, 1));
    worker.send(&[chain.stored(0..1), placeholder(&chain, 0, "CPU")]);
    worker.disconnect();
    worker.connect(false);
    worker.send(&[cleared()]);
    worker.expect(&chain, 0, State::Partial);
}

#[test]
fn a_connectors_block_without_a_medium_does_not_set_the_block_size() {
    let (mut worker, chain) = (Worker::alone(), Chain::new(1, 16));
    let unnamed = json!(["BlockStored", [77], null, chain.tokens[..256], 256, null, null]);
    let on_gpu = |blocks| with(chain.stored(blocks), json!({"medium": "GPU"}));
    worker.send(&[unnamed.clone(), on_gpu(0..3), unnamed, on_gpu(3..4)]);
    assert_eq!(hit(&worker, &chain.tokens), [64, 0, 0]);
}

#[test]
fn lmcache_and_mooncake_events_leave_the_gpu_blocks_alone() {
    let (mut worker, chain) = (Worker::alone(), Chain::new(1, 16));
    let lmcache = json!(["BlockStored", [77], null, chain.tokens[..256], 256, null, "cpu"]);
    let mooncake = with(chain.stored(0..16), json!({"medium": "cpu", "locality": "REMOTE"}));
    worker.send(&[lmcache.clone(), chain.stored(0..3), lmcache, mooncake]);
    assert_eq!(hit(&worker, &chain.tokens), [48, 0, 0]);
    worker.send(&[with(chain.removed(0..3), json!({"medium": "cpu"}))]);
    assert_eq!((hit(&worker, &chain.tokens), worker.stream.state()), ([48, 0, 0], State::Exact));
}
