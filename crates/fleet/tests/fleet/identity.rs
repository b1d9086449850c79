//! Which blocks a prompt matches, and whose they are.

use std::sync::Arc;

use kvatlas_events::{Signal, SkipReason};
use kvatlas_fleet::{Caveat, MediaItem, ModelError, Prompt, State, StreamOptions};
use serde_json::json;

use crate::rig::{Chain, MODEL, Worker, cleared, with};

fn pair() -> (Worker, Worker) {
    let fleet = Arc::default();
    (Worker::join(&fleet, "a"), Worker::join(&fleet, "b"))
}

#[test]
fn workers_with_unrelated_hashes_both_hit() {
    let ((mut a, mut b), chain) = (pair(), Chain::new(1, 4));
    a.send(&[chain.stored(0..4)]);
    b.send(&[chain.rehashed(99).stored(0..4)]);
    assert_eq!((a.blocks(&chain), b.blocks(&chain)), (4, 4));
}

#[test]
fn each_worker_has_its_own_block_size_and_the_best_comes_first() {
    let ((mut a, mut b), small) = (pair(), Chain::new(1, 262));
    let large = Chain { tokens: small.tokens.clone(), ..Chain::with_block_size(2, 2, 2096) };
    a.send(&[small.stored(0..261)]);
    b.send(&[large.stored(0..2)]);
    let rows = a.fleet.score(MODEL, Prompt { tokens: &small.tokens, ..Prompt::default() }, |scores| {
        scores.rows.iter().map(|row| (row.stream.worker().to_owned(), row.hit.total())).collect::<Vec<_>>()
    });
    assert_eq!(rows.unwrap(), [("b".into(), 4192), ("a".into(), 4176)]);
    assert_eq!([a, b].map(|worker| worker.stream.report().block_size), [Some(16), Some(2096)]);
}

#[test]
fn an_adapter_and_a_salt_of_the_same_name_stay_apart() {
    let (mut worker, chain) = (Worker::alone(), Chain::new(1, 4));
    worker.send(&[
        chain.stored(0..1),
        with(chain.rehashed(1).stored(0..2), json!({"lora_name": "x", "extra_keys": [["x"], ["x"]]})),
        with(chain.rehashed(2).stored(0..3), json!({"extra_keys": [["x"], null, null]})),
        with(
            chain.rehashed(3).stored(0..4),
            json!({"lora_name": "x", "extra_keys": [["x", "x"], ["x"], ["x"], ["x"]]}),
        ),
    ]);
    let hit =
        |(adapter, salt)| worker.hit(Prompt { tokens: &chain.tokens, adapter, salt, media: &[] }).gpu / 16;
    let x = Some("x");
    assert_eq!([(None, None), (x, None), (None, x), (x, x), (Some("y"), None)].map(hit), [1, 2, 3, 4, 0]);
}

#[test]
fn an_adapters_name_stands_for_its_model() {
    let (mut worker, chain) = (Worker::alone(), Chain::new(1, 2));
    worker.send(&[with(chain.stored(0..2), json!({"lora_name": "x"}))]);
    let score = |model, adapter| {
        let prompt = Prompt { tokens: &chain.tokens, adapter, ..Prompt::default() };
        worker.fleet.score(model, prompt, |scores| scores.rows.len())
    };
    assert_eq!((score("x", None), score(MODEL, None)), (Ok(1), Ok(0)));
    assert_eq!(score("x", Some("y")), Err(ModelError::TwoAdapters("x".into())));
    assert_eq!(score("y", None), Err(ModelError::Unknown("y".into())));
    let other = worker.fleet.open("b", 0, "other", StreamOptions::default());
    other.add_adapter("x");
    assert_eq!(score("x", None), Err(ModelError::Ambiguous("x".into())));

    (0..1200).for_each(|_| drop(worker.fleet.upkeep(worker.now)));
    other.add_adapter("x");
    assert_eq!(worker.fleet.base_model("x").unwrap(), "other", "it has moved");
    worker.fleet.upkeep(worker.now);
    (0..4096).for_each(|number| other.add_adapter(&number.to_string()));
    assert_eq!(
        [worker.fleet.base_model("4095"), worker.fleet.base_model("x")].map(Result::unwrap),
        ["other", MODEL]
    );
}

#[test]
fn a_salt_covers_blocks_appended_later() {
    let (mut worker, chain) = (Worker::alone(), Chain::new(1, 3));
    worker.send(&[with(chain.stored(0..2), json!({"extra_keys": [["s1"], null]}))]);
    worker.send(&[chain.stored(2..3)]);
    let hit = |salt| worker.hit(Prompt { tokens: &chain.tokens, salt, ..Prompt::default() }).gpu;
    assert_eq!([Some("s1"), Some("s2"), None].map(hit), [48, 0, 0]);
}

#[test]
fn another_image_hits_only_the_text_before_it() {
    let (mut worker, chain) = (Worker::alone(), Chain::new(1, 4));
    let keys = json!([null, [["X", 4]], [["X", -12]], null]);
    worker.send(&[with(chain.stored(0..4), json!({"extra_keys": keys}))]);
    let hit = |id: Option<&str>| {
        let item = id.map(|id| MediaItem { id: id.into(), offset: 20, length: 20 });
        worker.hit(Prompt { tokens: &chain.tokens, media: item.as_slice(), ..Prompt::default() }).gpu
    };
    assert_eq!([Some("X"), Some("Y"), None].map(hit), [64, 16, 16]);
}

#[test]
fn what_is_understood_of_a_mixed_batch_applies() {
    let (mut worker, chain) = (Worker::alone(), Chain::new(1, 2));
    let array = json!(["BlockStored", chain.hashes[..1], null, chain.tokens[..16], 16, null]);
    let events = json!([array, {"type": "Novelty"}, with(chain.stored(1..2), json!({"novel_field": [{}]}))]);
    let payload = rmp_serde::to_vec(&json!([1.0, events, 0, "a fourth element"])).unwrap();
    worker.signal(Signal::Live { seq: 0, payload: &payload });
    worker.expect(&chain, 2, State::Exact);
    assert_eq!(worker.stream.report().counters.skipped_events[SkipReason::UnknownType as usize], 1);
    assert!(!worker.wants.reconnect);
}

#[test]
fn a_removal_finds_its_store_in_every_form_of_hash() {
    let forms: [&[u8]; 3] = [
        b"\xd3\x80\0\0\0\0\0\0\x01",
        b"\xcf\xff\0\0\0\0\0\0\x02",
        b"\xc4\x200123456789abcdef0123456789abcdef",
    ];
    for hash in forms {
        let (mut worker, chain) =
            (Worker::alone(), Chain { tokens: vec![7, 8], hashes: vec![], block_size: 1 });
        let stored = [b"\x92\x01\x91\x95\xabBlockStored\x91", hash, b"\xc0\x91\x07\x01"].concat();
        worker.signal(Signal::Live { seq: 0, payload: &stored });
        worker.expect(&chain, 1, State::Exact);
        worker.signal(Signal::Live {
            seq: 1,
            payload: &[b"\x92\x02\x91\x92\xacBlockRemoved\x91", hash].concat(),
        });
        worker.expect(&chain, 0, State::Exact);
    }
}

#[test]
fn a_clear_or_a_manual_reset_empties_one_worker() {
    let ((mut a, mut b), chain) = (pair(), Chain::new(1, 3));
    a.send(&[chain.stored(0..3)]);
    b.send(&[chain.stored(0..3)]);
    a.send(&[cleared()]);
    a.expect(&chain, 0, State::Exact);
    b.expect(&chain, 3, State::Exact);
    b.stream.reset();
    b.expect(&chain, 0, State::Partial);
}

#[test]
fn nothing_of_a_removed_worker_reaches_its_successor() {
    let ((mut old, _other), chain) = (pair(), Chain::new(1, 3));
    old.send(&[chain.stored(0..2)]);
    old.fleet.close(&old.stream);
    let mut new = Worker::join(&old.fleet, "a");
    new.send(&[]);
    old.send(&[chain.stored(0..3)]);
    old.fleet.close(&old.stream);
    new.expect(&chain, 0, State::Exact);
    new.send(&[chain.stored(0..1)]);
    new.expect(&chain, 1, State::Exact);
}

#[test]
fn an_unknown_hash_spares_the_rest_of_a_removal_and_other_workers() {
    let ((mut a, mut b), chain) = (pair(), Chain::new(1, 1));
    a.send(&[chain.stored(0..1)]);
    b.send(&[chain.stored(0..1)]);
    a.send(&[json!(["BlockRemoved", [404, chain.hashes[0], chain.hashes[0]]])]);
    assert_eq!((a.blocks(&chain), a.stream.report().blocks, b.blocks(&chain)), (0, 0, 1));
}

#[test]
fn ranks_have_their_own_caches_and_sequences() {
    let fleet = Arc::default();
    let (mut first, mut second) = (Worker::join(&fleet, "a"), Worker::join(&fleet, "a"));
    let (x, y) = (Chain::new(1, 2), Chain::new(2, 2));
    second.rank = 1;
    for block in 0..2 {
        first.send(&[x.stored(block..block + 1)]);
        second.send(&[y.stored(block..block + 1)]);
    }
    first.send(&[cleared()]);
    first.expect(&x, 0, State::Exact);
    let prompt = Prompt { tokens: &y.tokens, ..Prompt::default() };
    let rows =
        fleet.score(MODEL, prompt, |scores| scores.rows.iter().map(|row| (row.rank, row.hit.gpu)).collect());
    assert_eq!(rows, Ok(vec![(1, 32)]));
}

#[test]
fn ranks_on_one_socket_are_not_merged() {
    let (mut worker, chain) = (Worker::alone(), Chain::new(1, 2));
    worker.send(&[chain.stored(0..2)]);
    worker.rank = 1;
    worker.send(&[]);
    worker.expect(&chain, 0, State::Partial);
    assert_eq!(worker.stream.report().caveats, [Caveat::MixedRanks]);
}

#[test]
fn long_prompts_and_many_holders_are_not_cut_off() {
    let (fleet, chain) = (Arc::default(), Chain::with_block_size(1, 4096, 2));
    let mut workers: Vec<_> = (0..50).map(|number| Worker::join(&fleet, &number.to_string())).collect();
    workers.iter_mut().for_each(|worker| worker.send(&[chain.stored(0..4096)]));
    assert!(workers.iter().all(|worker| worker.blocks(&chain) == 4096));
}
