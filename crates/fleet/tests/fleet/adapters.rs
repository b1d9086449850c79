//! Adapters that are loaded again under their old names.

use kvatlas_fleet::{Prompt, State};
use serde_json::{Value, json};

use crate::rig::{Chain, Worker, with};

fn stored(chain: &Chain, adapter: &str) -> Value {
    with(chain.stored(0..chain.hashes.len()), json!({"lora_name": adapter}))
}

fn blocks(worker: &Worker, chain: &Chain, adapter: &str) -> usize {
    worker.hit(Prompt { tokens: &chain.tokens, adapter: Some(adapter), ..Prompt::default() }).total()
        / chain.block_size
}

#[test]
fn a_new_hash_for_a_first_block_ends_all_of_that_adapters_chains() {
    let (mut worker, chain, other) = (Worker::alone(), Chain::new(1, 4), Chain::new(2, 3));
    worker.send(&[stored(&chain, "sql"), stored(&other, "sql"), stored(&other.rehashed(5), "chat")]);
    let reloaded = chain.rehashed(7);
    worker.send(&[with(reloaded.stored(0..1), json!({"lora_name": "sql"}))]);
    let scores = |worker: &Worker| {
        [blocks(worker, &chain, "sql"), blocks(worker, &other, "sql"), blocks(worker, &other, "chat")]
    };
    assert_eq!(scores(&worker), [1, 0, 3]);
    // The listing tells of the same reload later.
    worker.stream.review_adapters(&["sql".into()]);
    assert_eq!(scores(&worker), [1, 0, 3]);
}

#[test]
fn an_adapter_that_the_engine_no_longer_lists_has_no_hits() {
    let (mut worker, chain) = (Worker::alone(), Chain::new(1, 4));
    worker.send(&[stored(&chain, "sql"), chain.rehashed(5).stored(0..4)]);
    worker.stream.review_adapters(&["sql".into()]);
    assert_eq!(blocks(&worker, &chain, "sql"), 0);
    worker.expect(&chain, 4, State::Partial);
    worker.send(&[chain.removed(0..4)]);
    worker.expect(&chain, 4, State::Exact);
}

#[test]
fn after_a_late_join_only_an_adapter_with_healed_chains_costs_the_others_their_blocks() {
    let (mut worker, chain) = (Worker::alone(), Chain::new(1, 4));
    worker.lose(&[]);
    worker.send(&[chain.stored(0..4), with(Chain::new(2, 4).stored(2..4), json!({"lora_name": "sql"}))]);
    worker.stream.review_adapters(&["chat".into()]);
    worker.expect(&chain, 4, State::Partial);
    worker.stream.review_adapters(&["sql".into()]);
    worker.expect(&chain, 0, State::Partial);
}
