//! Recordings of real engines, with the engines' own answers.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Instant;

use base64::prelude::*;
use kvatlas_events::Signal;
use kvatlas_fleet::{Fleet, HashHints, MediaItem, Prompt, Report, State, Stream, StreamOptions};
use kvatlas_hash::Algorithm;
use serde_json::Value;

use crate::rig::{MODEL, Worker, hit_of};

pub(crate) const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../fixtures");

pub(crate) fn read(trace: impl AsRef<Path>) -> Vec<Value> {
    let text = fs::read_to_string(Path::new(FIXTURES).join("traces").join(trace)).unwrap();
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

pub(crate) fn traces_in(kind: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(Path::new(FIXTURES).join("traces").join(kind)).unwrap();
    let mut paths: Vec<_> = entries.map(|entry| entry.unwrap().path()).collect();
    paths.sort();
    paths
}

pub(crate) fn message(line: &Value) -> Option<(u64, Vec<u8>)> {
    let frame = |at: usize| Some(BASE64_STANDARD.decode(line["frames"][at].as_str()?).unwrap());
    Some((u64::from_be_bytes(frame(1)?.try_into().unwrap()), frame(2)?))
}

/// Our score and the engine's, for each query.
pub(crate) fn play(fleet: &Fleet, stream: &Stream, lines: &[Value]) -> Vec<(usize, usize)> {
    let mut answers = Vec::new();
    for line in lines {
        if let Some((seq, payload)) = message(line) {
            fleet.handle(stream, Signal::Live { seq, payload: &payload }, Instant::now());
        } else if line["kind"] == "query" && line["skip"].is_null() {
            let tokens: Vec<u32> = serde_json::from_value(line["token_ids"].clone()).unwrap();
            let number = |value: &Value| value.as_u64().unwrap() as u32;
            let item = |item: &Value| MediaItem {
                id: item["hash"].as_str().unwrap().to_owned(),
                offset: number(&item["offset"]),
                length: number(&item["length"]),
            };
            let media: Vec<_> = line["mm"].as_array().into_iter().flatten().map(item).collect();
            let (adapter, salt) = (line["lora_name"].as_str(), line["cache_salt"].as_str());
            let hit = hit_of(fleet, stream, Prompt { tokens: &tokens, adapter, salt, media: &media });
            answers.push((hit.total(), number(&line["cached_tokens"]) as usize));
        }
    }
    answers
}

fn play_alone(lines: &[Value], options: StreamOptions) -> (Vec<(usize, usize)>, Report) {
    let fleet = Fleet::default();
    let stream = fleet.open("w", 0, MODEL, options);
    fleet.handle(&stream, Signal::Connected { can_replay: false }, Instant::now());
    (play(&fleet, &stream, lines), stream.report())
}

fn count_exact(kind: &str) -> usize {
    let of_trace = |trace: &PathBuf| {
        let (answers, report) = play_alone(&read(trace), StreamOptions::default());
        assert_eq!(answers.iter().find(|(ours, theirs)| ours != theirs), None, "{trace:?}");
        assert_eq!((report.state, report.error), (State::Exact, None), "{trace:?}");
        answers.len()
    };
    traces_in(kind).iter().map(of_trace).sum()
}

#[test]
fn full_attention_scores_equal_the_engines() {
    assert_eq!(count_exact("plain"), 3470);
}

#[test]
fn hybrid_and_offload_scores_equal_the_engines() {
    assert_eq!(count_exact("hybrid"), 1237);
}

#[test]
fn releases_that_omit_facts_are_read_and_say_so() {
    for trace in traces_in("inexact").iter().filter(|trace| !trace.ends_with("vllm-0.35.0-report-full.jsonl"))
    {
        let (_, report) = play_alone(&read(trace), StreamOptions::default());
        assert_eq!(report.error, None, "{trace:?}");
        assert!(report.caveats.contains(&kvatlas_fleet::Caveat::OldLayout), "{trace:?}");
    }
}

#[test]
fn omitted_facts_and_reported_hits_never_raise_a_score() {
    let mut hits = 0;
    for trace in traces_in("inexact") {
        let answers = play_alone(&read(&trace), StreamOptions::default()).0;
        assert_eq!(answers.iter().find(|(ours, theirs)| ours > theirs), None, "{trace:?}");
        hits += answers.iter().filter(|&&(ours, _)| ours > 0).count();
    }
    assert!(hits > 100, "{hits}");
}

#[test]
fn caches_without_positions_equal_the_engines_once_their_hashes_are_recomputed() {
    assert_eq!(count_exact("rehash"), 282);
}

#[test]
fn with_an_unknown_seed_they_score_low_and_say_so() {
    for trace in traces_in("rehash") {
        let worker = Worker::alone();
        worker
            .stream
            .set_hash_hints(HashHints { algorithm: Some(Algorithm::Xxhash), ..HashHints::default() });
        let answers = play(&worker.fleet, &worker.stream, &read(&trace));
        assert_eq!(answers.iter().find(|(ours, theirs)| ours > theirs), None, "{trace:?}");
        assert!(!worker.stream.report().caveats.is_empty(), "{trace:?}");
    }
}

#[test]
fn a_lost_batch_or_a_late_start_never_raises_a_score() {
    for trace in ["plain", "hybrid", "rehash"].into_iter().flat_map(traces_in) {
        let lines = read(&trace);
        // Losses that the very next line reveals, so that no query falls in between.
        let is_message = |at: usize| lines[at]["kind"] == "message";
        let losses = (1..lines.len() - 1).filter(|&at| is_message(at) && is_message(at + 1)).step_by(23);
        let with_loss = losses.map(|at| [&lines[..at], &lines[at + 1..]].concat());
        for (case, lines) in
            with_loss.chain((1..4).map(|part| lines[part * lines.len() / 4..].to_vec())).enumerate()
        {
            let answers = play_alone(&lines, StreamOptions::default()).0;
            assert_eq!(answers.iter().find(|(ours, theirs)| ours > theirs), None, "{trace:?}, case {case}");
        }
    }
}
