//! The engines' own hashes: detected, checked and put to use.

use std::sync::Arc;

use base64::prelude::*;
use kvatlas_fleet::{Fleet, HashHints, HashReport, Limits, Prompt, State, Verification, VerifyMode};
use kvatlas_hash::{Algorithm, Backend, BackendChoice, Chains, Extras, KeyStyle};
use serde_json::{Value, json};

use crate::rig::{Chain, Worker, with};
use crate::traces::{message, play, read, traces_in};

fn fleet(mode: VerifyMode) -> Arc<Fleet> {
    Arc::new(Fleet::verifying(Limits::default(), Verification { mode, seeds: vec!["configured".into()] }))
}

fn checked(worker: &Worker) -> HashReport {
    worker.fleet.verifier(Backend::new(BackendChoice::Cpu).unwrap()).drain();
    worker.stream.report().hashes
}

fn counts(report: HashReport) -> [u64; 3] {
    [report.verified, report.mismatched, report.unverifiable]
}

fn check_trace(lines: &[Value], hints: HashHints) -> HashReport {
    let worker = Worker::join(&fleet(VerifyMode::All), "a");
    let adapter_paths = Arc::new(serde_json::from_value(lines[0]["lora_paths"].clone()).unwrap_or_default());
    worker.stream.set_hash_hints(HashHints { adapter_paths, ..hints });
    let messages: Vec<_> = lines.iter().filter(|line| line["kind"] == "message").cloned().collect();
    play(&worker.fleet, &worker.stream, &messages);
    checked(&worker)
}

fn hashed(mut chain: Chain, algorithm: Algorithm, seed: &str) -> Chain {
    let mut chains = Chains::default();
    chains.begin(algorithm, KeyStyle::Bare, algorithm.root(seed, None), None);
    assert!(chain.tokens.chunks_exact(16).all(|block| chains.push(block, Extras::default(), None)));
    chains.hash_on_cpu();
    chain.hashes = chains.hashes(0).map(|hash| hash.0).collect();
    chain
}

#[test]
fn each_recording_shows_its_algorithm_and_no_mismatch() {
    for trace in ["plain", "hybrid", "rehash"].into_iter().flat_map(traces_in) {
        let lines = read(&trace);
        let report = check_trace(&lines, HashHints::default());
        let expected = lines[0]["hash_algo"].as_str().unwrap().parse::<Algorithm>().ok();
        assert_eq!((report.scheme.map(|it| it.0), report.mismatched), (expected, 0), "{trace:?}");
        let has_blocks_without_content =
            ["embeds", "placeholder", "partial"].map(|it| trace.to_str().unwrap().contains(it));
        let is_whole = expected.is_some() && has_blocks_without_content == [false; 3];
        assert_eq!(
            (report.verified > 0, report.unverifiable == 0),
            (expected.is_some(), is_whole),
            "{trace:?}"
        );
    }
}

/// Changes the first token of the line's last store that has a hash.
fn alter(line: &mut Value) -> Option<()> {
    let mut batch = rmpv::decode::read_value(&mut &message(line)?.1[..]).unwrap();
    let rmpv::Value::Array(parts) = &mut batch else { return None };
    let rmpv::Value::Array(events) = &mut parts[1] else { return None };
    let mut stores = events
        .iter_mut()
        .rev()
        .filter(|event| event["block_hashes"].as_array().is_none_or(|it| !it.is_empty()));
    let mut token = stores.find_map(|event| match event {
        rmpv::Value::Array(fields) => fields.get_mut(3).filter(|tokens| tokens.is_array()),
        rmpv::Value::Map(fields) => {
            fields.iter_mut().find(|(name, _)| name.as_str() == Some("token_ids")).map(|it| &mut it.1)
        }
        _ => None,
    })?;
    while let rmpv::Value::Array(items) = token {
        token = items.first_mut()?;
    }
    *token = (token.as_u64()? + 1).into();
    let mut payload = Vec::new();
    rmpv::encode::write_value(&mut payload, &batch).unwrap();
    line["frames"][2] = BASE64_STANDARD.encode(payload).into();
    Some(())
}

#[test]
fn one_altered_token_is_found_in_its_batch() {
    let mut found = 0;
    for trace in ["plain", "hybrid", "rehash"].into_iter().flat_map(traces_in) {
        let lines = read(&trace);
        let sound = check_trace(&lines, HashHints::default());
        let Some((algorithm, seed)) = sound.scheme.filter(|_| sound.unverifiable == 0) else { continue };
        // There a skipped block may have a salt that no event shows.
        if trace.ends_with("vllm-0.35.0-swa-only.jsonl") {
            continue;
        }
        for at in (1..lines.len()).step_by(13) {
            let mut altered = lines[..=at].to_vec();
            let Some((seq, _)) = alter(&mut altered[at]).and(message(&lines[at])) else { continue };
            let hints =
                HashHints { algorithm: Some(algorithm), seed: Some(seed.clone()), ..HashHints::default() };
            let report = check_trace(&altered, hints);
            let first = report.first_mismatch.map(|mismatch| (mismatch.seq, mismatch.block));
            assert_eq!((report.mismatched, first), (1, Some((seq, 0))), "{trace:?}, line {}", at + 1);
            found += 1;
        }
    }
    assert!(found > 200, "{found}");
}

#[test]
fn an_unknown_seed_and_a_late_start_are_no_mismatch() {
    let mut worker = Worker::join(&fleet(VerifyMode::All), "a");
    worker.send(&[hashed(Chain::new(1, 3), Algorithm::Sha256, "random").stored(0..3)]);
    assert_eq!((checked(&worker).scheme, counts(checked(&worker))), (None, [0, 0, 3]));
    let (seen, missed) =
        [2, 3].map(|seed| hashed(Chain::new(seed, 4), Algorithm::XxhashCbor, "configured")).into();
    worker.send(&[Chain::stored(&seen, 0..4), Chain::stored(&missed, 2..4)]);
    assert_eq!(counts(checked(&worker)), [4, 0, 5]);
}

#[test]
fn a_restart_may_bring_another_seed_but_a_given_one_stands() {
    for (given, expected) in [(None, [4, 0, 0]), (Some("0"), [2, 1, 1])] {
        let mut worker = Worker::join(&fleet(VerifyMode::All), "a");
        let (algorithm, seed) = (Some(Algorithm::Sha256), given.map(str::to_owned));
        worker.stream.set_hash_hints(HashHints { algorithm, seed, ..HashHints::default() });
        for seed in ["0", "vllm-none-hash"] {
            worker.history.clear();
            worker.send(&[hashed(Chain::new(1, 2), Algorithm::Sha256, seed).stored(0..2)]);
        }
        assert_eq!(counts(checked(&worker)), expected);
    }
}

#[test]
fn an_adapter_whose_path_is_unknown_is_no_mismatch() {
    let mut lines = read("plain/vllm-0.35.0-extras.jsonl");
    lines[0]["lora_paths"] = json!({});
    let report = check_trace(&lines, HashHints::default());
    assert!(report.mismatched == 0 && report.unverifiable > 0 && report.verified > 0, "{report:?}");
}

#[test]
fn sampling_takes_a_small_share_of_chains_under_one_prefix_and_can_check_them_all() {
    let (mut worker, prefix) = (Worker::join(&fleet(VerifyMode::Sampled), "a"), Chain::new(0, 2));
    let mut verifier = worker.fleet.verifier(Backend::new(BackendChoice::Cpu).unwrap());
    worker.send(&[hashed(prefix.clone(), Algorithm::Sha256, "0").stored(0..2)]);
    for seed in 1..=2000 {
        let mut chain = Chain::new(seed, 102);
        chain.tokens[..32].copy_from_slice(&prefix.tokens[..32]);
        let chain = hashed(chain, Algorithm::Sha256, "0");
        worker.send(&[chain.stored(2..100), chain.stored(100..102)]);
        verifier.drain();
    }
    let [verified, mismatched, unverifiable] = counts(worker.stream.report().hashes);
    assert!(
        (6000..9000).contains(&verified) && (mismatched, unverifiable) == (0, 0),
        "{verified}, {unverifiable}"
    );
}

#[test]
fn a_prompt_places_the_orphans_of_a_late_joiner() {
    for algorithm in [Algorithm::Sha256, Algorithm::Sha256Cbor64, Algorithm::Xxhash, Algorithm::Sglang] {
        let (mut worker, chain) = (Worker::alone(), hashed(Chain::new(1, 6), algorithm, "0"));
        worker.lose(&[chain.stored(0..4)]);
        worker.send(&[chain.stored(4..6), chain.removed(5..6)]);
        assert_eq!((worker.blocks(&Chain::new(2, 6)), worker.stream.report().orphan_blocks), (0, 2));
        worker.expect(&chain, 5, State::Partial);
        assert_eq!(worker.stream.report().hashes.scheme.map(|scheme| scheme.0), Some(algorithm));
        worker.send(&[chain.removed(2..3)]);
        worker.expect(&chain, 2, State::Partial);
    }
}

#[test]
fn an_adapters_prompt_does_not_take_sglangs_base_orphans() {
    let (mut worker, chain) = (Worker::alone(), hashed(Chain::new(1, 4), Algorithm::Sglang, ""));
    worker.lose(&[chain.stored(0..3)]);
    worker.send(&[chain.stored(3..4)]);
    assert_eq!(
        worker.hit(Prompt { tokens: &chain.tokens, adapter: Some("a"), ..Prompt::default() }).total(),
        0
    );
    worker.expect(&chain, 4, State::Partial);
}

#[test]
fn a_window_only_model_may_hide_a_salt_in_a_skipped_block() {
    let mut worker = Worker::join(&fleet(VerifyMode::All), "a");
    for chain in [hashed(Chain::new(1, 4), Algorithm::Sha256, "0"), Chain::new(2, 4)] {
        let window = json!({"kv_cache_spec_kind": "sliding_window", "kv_cache_spec_sliding_window": 32});
        worker.send(&[with(with(chain.stored(0..4), window), json!({"block_hashes": chain.hashes[2..]}))]);
    }
    assert_eq!(counts(checked(&worker)), [2, 0, 2]);
}

#[test]
fn only_the_odd_one_out_is_blamed_for_its_seed() {
    let fleet = Arc::default();
    let mut workers = ["odd", "a", "b", "sglang"].map(|name| Worker::join(&fleet, name));
    let schemes = [
        (Algorithm::Sha256, "other"),
        (Algorithm::Sha256, "0"),
        (Algorithm::Sha256, "0"),
        (Algorithm::Sglang, ""),
    ];
    for (worker, (algorithm, seed)) in workers.iter_mut().zip(schemes) {
        worker.send(&[hashed(Chain::new(1, 2), algorithm, seed).stored(0..2)]);
    }
    assert_eq!(
        workers.map(|it| fleet.sibling_with_other_hashes(&it.stream).is_some()),
        [true, false, false, false]
    );
}

#[test]
fn seeds_that_differ_show_by_name_or_in_a_shared_block() {
    for (seeds, prompts, differ) in [
        (["0", "0"], [1, 1], false),
        (["0", "vllm-none-hash"], [1, 2], true),
        (["random", "other"], [1, 1], true),
        (["random", "random"], [1, 1], false),
    ] {
        let fleet = Arc::default();
        let mut workers = ["a", "b"].map(|name| Worker::join(&fleet, name));
        (0..2).for_each(|at| {
            workers[at].send(&[hashed(Chain::new(prompts[at], 2), Algorithm::Sha256, seeds[at]).stored(0..2)])
        });
        assert_eq!(
            workers.map(|it| fleet.sibling_with_other_hashes(&it.stream).is_some()),
            [differ; 2],
            "{seeds:?}"
        );
    }
}

#[test]
fn the_verifiers_table_counts_towards_the_memory_limit_and_leaves_most_of_it_to_blocks() {
    let limits = Limits { memory_bytes: 1 << 20, ..Limits::default() };
    let fleet = Arc::new(Fleet::verifying(limits, Verification { mode: VerifyMode::All, seeds: Vec::new() }));
    let (mut worker, mut verifier) =
        (Worker::join(&fleet, "a"), fleet.verifier(Backend::new(BackendChoice::Cpu).unwrap()));
    for seed in 0..40 {
        let chain = hashed(Chain::new(seed, 1000), Algorithm::Sha256, "0");
        worker.send(&[chain.stored(0..1000), chain.removed(0..1000)]);
        verifier.drain();
    }
    let report = worker.stream.report();
    assert_eq!((report.hashes.verified, report.state), (40_000, State::Exact));
    let table = fleet.memory_bytes() - report.memory_bytes;
    assert!((limits.memory_bytes / 8..=limits.memory_bytes / 4).contains(&table), "{table}");
}
