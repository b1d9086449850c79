//! Saving streams and going on from there.

use std::sync::Arc;
use std::time::Instant;

use kvatlas_events::Signal;
use kvatlas_fleet::{
    Fleet, Record, SnapshotError, SnapshotReader, SnapshotWriter, State, Stream, StreamOptions,
};
use serde_json::Value;

use crate::rig::{Chain, MODEL, Worker};
use crate::traces::{FIXTURES, message, play, read, traces_in};

const TRACES_IN_FIXTURE: [&str; 5] = [
    "plain/vllm-0.35.0-extras.jsonl",
    "plain/vllm-0.35.0-duplicates.jsonl",
    "hybrid/vllm-0.35.0-hybrid-swa.jsonl",
    "hybrid/vllm-0.35.0-offload-chunked.jsonl",
    "hybrid/sglang-1.0.1-eagle-page16.jsonl",
];

pub(crate) fn save(stream: &Stream) -> Vec<u8> {
    let mut writer = SnapshotWriter::new(Vec::new()).unwrap();
    writer.stream(0, stream).unwrap();
    writer.finish().unwrap()
}

/// A new stream for each one in the snapshot.
pub(crate) fn restore(fleet: &Fleet, snapshot: &[u8]) -> Result<Vec<Arc<Stream>>, SnapshotError> {
    let (mut reader, mut streams) = (SnapshotReader::new(snapshot)?, Vec::new());
    while let Some(record) = reader.next_record()? {
        if let Record::Stream(saved) = record {
            streams.push(fleet.open("restored", saved.slot(), saved.model(), StreamOptions::default()));
            fleet.restore(streams.last().unwrap(), *saved)?;
        }
    }
    Ok(streams)
}

/// Proves continuity with the last batch of the trace's first half, and plays the second.
fn assert_second_half_is_exact(fleet: &Fleet, stream: &Stream, lines: &[Value]) {
    let (first, second) = lines.split_at(lines.len() / 2);
    let (seq, payload) = first.iter().rev().find_map(message).unwrap();
    let proof = Signal::Replayed { seq, payload: &payload };
    for signal in [Signal::Connected { can_replay: true }, proof, Signal::ReplayEnded] {
        assert!(!stream.state().is_scored());
        fleet.handle(stream, signal, Instant::now());
    }
    let answers = play(fleet, stream, second);
    assert!(!answers.is_empty() && answers.iter().all(|(ours, theirs)| ours == theirs), "{}", lines[0]);
    assert_eq!(stream.state(), State::Exact);
}

#[test]
fn every_recording_goes_on_exactly_from_a_snapshot() {
    for trace in ["plain", "hybrid", "rehash"].into_iter().flat_map(traces_in) {
        let (lines, mut before, after) = (read(trace), Worker::with_replay(), Fleet::default());
        play(&before.fleet, &before.stream, &lines[..lines.len() / 2]);
        before.disconnect();
        assert_second_half_is_exact(&after, &restore(&after, &save(&before.stream)).unwrap()[0], &lines);
    }
}

#[test]
fn format_1_opens_whole() {
    let fleet = Fleet::default();
    let streams =
        restore(&fleet, &std::fs::read(format!("{FIXTURES}/snapshots/v1.kvatlas")).unwrap()).unwrap();
    assert_eq!(streams.len(), TRACES_IN_FIXTURE.len());
    for (stream, trace) in streams.iter().zip(TRACES_IN_FIXTURE) {
        assert_second_half_is_exact(&fleet, stream, &read(trace));
    }
}

fn small_snapshot() -> (Worker, Chain, Vec<u8>) {
    let (mut worker, chain) = (Worker::with_replay(), Chain::new(1, 3));
    worker.send(&[chain.stored(0..3)]);
    let snapshot = save(&worker.stream);
    (worker, chain, snapshot)
}

#[test]
fn restored_blocks_do_not_count_for_another_process() {
    let (mut worker, chain, snapshot) = small_snapshot();
    worker.fleet = Arc::default();
    worker.stream = restore(&worker.fleet, &snapshot).unwrap().remove(0);
    assert_eq!((worker.stream.model(), worker.stream.report().blocks), (MODEL, 3));
    worker.expect(&chain, 0, State::Connecting);
    worker.history.clear();
    worker.lose(&[]);
    worker.connect(true);
    worker.replay_all();
    worker.expect(&chain, 0, State::Exact);
}

#[test]
fn every_cut_and_every_changed_byte_is_noticed() {
    let snapshot = small_snapshot().2;
    for at in 0..snapshot.len() {
        assert!(matches!(restore(&Fleet::default(), &snapshot[..at]), Err(SnapshotError::Truncated)), "{at}");
        let mut changed = snapshot.clone();
        changed[at] ^= 0x10;
        assert!(restore(&Fleet::default(), &changed).is_err(), "{at}");
    }
}

#[test]
fn a_mismatch_names_what_differs_before_the_body_is_read() {
    let refusal = |snapshot: &[u8]| SnapshotReader::new(snapshot).unwrap_err().to_string();
    assert_eq!(refusal(b"{\"some\": \"other file\"}"), "it is not a kvatlas snapshot");
    assert_eq!(
        refusal(b"kvatlas-snapshot\x09\0\0\0"),
        "its format version is 9, and this build reads version 1"
    );

    let mut header: Value = rmp_serde::from_slice(&small_snapshot().2[28..]).unwrap();
    (header["compatibility_hash"], header["factors"]["block key"]) = (1.into(), "other".into());
    let body = rmp_serde::to_vec(&header).unwrap();
    let (length, checksum) = (body.len() as u64, xxhash_rust::xxh3::xxh3_64(&body));
    let snapshot = [b"kvatlas-snapshot\x01\0\0\0", &length.to_le_bytes()[..], &body, &checksum.to_le_bytes()];
    assert!(refusal(&snapshot.concat()).starts_with("its block key is \"other\", and this build's is "));
}
