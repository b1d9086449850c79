//! What decides an engine's hits although its events do not show it.

use std::sync::Arc;

use kvatlas_fleet::{Caveat, Drafter, Prompt, State, StateLoss, StreamOptions, Traits};
use serde_json::json;

use crate::layers::{placeholder, sparse};
use crate::rig::{Chain, MODEL, Worker, cleared, with};

fn worker_with(traits: Traits, chain: &Chain) -> Worker {
    let mut worker = Worker::alone();
    worker.stream.set_traits(Some(traits));
    worker.send(&[chain.stored(0..chain.hashes.len())]);
    worker
}

#[test]
fn nothing_is_scored_before_the_engine_has_been_asked() {
    let (mut worker, chain) = (Worker::alone(), Chain::new(1, 4));
    worker.stream.set_traits(None);
    worker.send(&[chain.stored(0..4)]);
    worker.expect(&chain, 0, State::Recovering);
    worker.stream.set_traits(Some(Traits::default()));
    worker.expect(&chain, 4, State::Exact);
}

#[test]
fn hits_that_need_unannounced_state_or_may_have_a_hidden_scope_are_only_likely() {
    let chain = Chain::new(1, 4);
    for (traits, caveat) in [
        (Traits { state_loss: StateLoss::Silent, ..Traits::default() }, Caveat::SilentStateLoss),
        (Traits { state_loss: StateLoss::Unknown, ..Traits::default() }, Caveat::UnknownModelKind),
        (Traits { hides_scopes: true, ..Traits::default() }, Caveat::HiddenScopes),
    ] {
        let worker = worker_with(traits, &chain);
        worker.expect(&chain, 0, State::Partial);
        assert_eq!((worker.likely_blocks(&chain), worker.stream.report().caveats), (4, vec![caveat]));
    }
}

#[test]
fn a_drafter_costs_the_last_block() {
    let chain = Chain::new(1, 4);
    for (drafter, state) in [(Drafter::DropsBlock, State::Exact), (Drafter::MayDropBlock, State::Partial)] {
        worker_with(Traits { drafter, ..Traits::default() }, &chain).expect(&chain, 3, state);
    }
}

#[test]
fn a_drafter_needs_a_window_that_holds_the_block_after_the_hit() {
    let chain = Chain::new(1, 8);
    let mut worker = worker_with(Traits { drafter: Drafter::DropsBlock, ..Traits::default() }, &chain);
    worker.send(&[sparse(&chain, "sliding_window", 6..8)]);
    worker.expect(&chain, 0, State::Partial);
}

#[test]
fn offloaded_blocks_of_a_hybrid_model_are_only_likely() {
    let chain = Chain::new(1, 4);
    let mut worker = worker_with(Traits::default(), &chain);
    worker.send(&[sparse(&chain, "mamba", 1..2)]);
    worker.send(&[0, 1, 2, 3].map(|block| placeholder(&chain, block, "CPU")));
    worker.expect(&chain, 2, State::Partial);
    assert_eq!(worker.likely_blocks(&chain), 4);
}

#[test]
fn a_cache_that_may_have_been_emptied_is_exact_again_after_a_clear() {
    let chain = Chain::new(1, 4);
    let mut worker = worker_with(Traits::default(), &chain);
    worker.stream.presume_emptied();
    worker.expect(&chain, 0, State::Partial);
    worker.send(&[cleared(), chain.stored(0..2)]);
    worker.expect(&chain, 2, State::Exact);
}

#[test]
fn a_clear_that_may_have_emptied_the_tiers_takes_their_blocks() {
    let chain = Chain::new(1, 1);
    let mut worker = worker_with(Traits { clear_may_empty_tiers: true, ..Traits::default() }, &chain);
    worker.send(&[placeholder(&chain, 0, "CPU"), cleared()]);
    worker.expect(&chain, 0, State::Partial);
}

#[test]
fn a_release_that_omits_salts_is_not_trusted_once_salts_are_about() {
    let chain = Chain::new(1, 2);
    let old = |chain: &Chain| json!(["BlockStored", chain.hashes, null, chain.tokens[..32], 16, null, "GPU"]);
    let scores_a_salt =
        |worker: &mut Worker| _ = worker.hit(Prompt { tokens: &[1], salt: Some("a"), ..Prompt::default() });
    let stores_another_hash = |worker: &mut Worker| worker.send(&[old(&chain.rehashed(7))]);
    for sign in [&scores_a_salt as &dyn Fn(&mut Worker), &stores_another_hash] {
        let mut worker = Worker::alone();
        worker.send(&[old(&chain)]);
        worker.expect(&chain, 2, State::Exact);
        sign(&mut worker);
        worker.expect(&chain, 0, State::Partial);
        assert_eq!(worker.likely_blocks(&chain), 2);
        worker.send(&[cleared(), old(&chain)]);
        worker.expect(&chain, 2, State::Exact);
    }
}

#[test]
fn an_extra_key_without_a_salt_leaves_only_sglang_in_doubt_until_it_is_empty() {
    let chain = Chain::new(1, 2);
    for (is_sglang, blocks, state) in [(true, 0, State::Partial), (false, 2, State::Exact)] {
        let mut worker = worker_with(Traits { is_sglang, ..Traits::default() }, &chain);
        worker.fleet.expect_extra_key(MODEL);
        worker.expect(&chain, blocks, state);
        worker.send(&[cleared(), chain.stored(0..2)]);
        worker.expect(&chain, 2, State::Exact);
    }
}

#[test]
fn a_release_that_shows_salts_stays_exact() {
    let (mut worker, chain) = (Worker::alone(), Chain::new(1, 2));
    worker.send(&[with(chain.stored(0..2), json!({"extra_keys": [null, null]}))]);
    worker.hit(Prompt { tokens: &chain.tokens, salt: Some("a"), ..Prompt::default() });
    worker.expect(&chain, 2, State::Exact);
}

#[test]
fn an_engine_that_chooses_the_rank_scores_what_all_ranks_hold() {
    let (fleet, chain) = (Arc::default(), Chain::new(1, 4));
    let (mut first, mut second) = (Worker::join(&fleet, "a"), Worker::join(&Arc::default(), "a"));
    (second.stream, second.rank) = (fleet.open("a", 1, MODEL, StreamOptions::default()), 1);
    second.fleet = fleet;
    second.connect(false);
    for (worker, blocks) in [(&mut first, 4), (&mut second, 1)] {
        worker.stream.set_traits(Some(Traits { chooses_rank: true, ..Traits::default() }));
        worker.send(&[chain.stored(0..blocks)]);
    }
    first.expect(&chain, 1, State::Partial);
    assert_eq!((first.likely_blocks(&chain), second.blocks(&chain)), (4, 1));
}
