//! The bytes that real engines published.

use std::fs;
use std::path::Path;

use base64::prelude::*;
use kvatlas_events::{Attention, BatchWriter, Decoder, EngineHash, Event, Location, Removed, Stored};
use serde_json::Value;

use crate::comparable::{decode, describe};
use crate::plain;

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../fixtures");

fn payload(message: &Value) -> Option<Vec<u8>> {
    Some(BASE64_STANDARD.decode(message["frames"][2].as_str()?).unwrap())
}

fn recorded_payloads() -> Vec<Vec<u8>> {
    let entries = |folder: &Path| fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let traces = entries(&Path::new(FIXTURES).join("traces")).flat_map(|kind| entries(&kind));
    let text: String = traces.map(|trace| fs::read_to_string(trace).unwrap()).collect();
    let payloads: Vec<_> =
        text.lines().filter_map(|line| payload(&serde_json::from_str(line).unwrap())).collect();
    assert!(payloads.len() > 5000, "only {} payloads", payloads.len());
    payloads
}

#[test]
fn every_recorded_event_is_understood() {
    for payload in recorded_payloads() {
        let batch = decode(&payload).unwrap();
        assert!(!batch.1.iter().any(|event| event.starts_with("Skipped")), "{batch:?}");
        assert_eq!(Some(batch), plain::decode(&payload));
    }
}

#[test]
fn a_warm_decoder_does_not_allocate() {
    let payloads = recorded_payloads();
    let mut decoder = Decoder::default();
    let mut decode_all = || {
        for payload in &payloads {
            let mut batch = decoder.open(payload).unwrap();
            while batch.next_event().unwrap().is_some() {}
        }
    };
    decode_all();
    assert_eq!(allocation_counter::measure(decode_all).count_total, 0);
}

#[test]
fn ten_sglang_releases_say_the_same() {
    let samples = fs::read(format!("{FIXTURES}/samples/sglang-layouts.json")).unwrap();
    let samples: Value = serde_json::from_slice(&samples).unwrap();
    let releases = samples["releases"].as_array().unwrap();
    assert_eq!(releases.len(), 10);
    for release in releases {
        let (payload, mut decoder) = (payload(release).unwrap(), Decoder::default());
        let mut batch = decoder.open(&payload).unwrap();
        let Ok(Some(Event::Stored(stored))) = batch.next_event() else { panic!("{release}") };
        assert_eq!(stored.hashes, [EngineHash((-5_000_000_000_000_000_001_i64).cast_unsigned())]);
        assert_eq!((stored.tokens, stored.location), (&[1, 2, 3, 4][..], Location::default()));
        assert_eq!(decode(&payload).ok(), plain::decode(&payload));
    }
}

#[test]
fn what_the_writer_writes_reads_back() {
    let (hashes, tokens) = (&[EngineHash(u64::MAX)][..], &[7, 70_000][..]);
    let (location, attention) =
        (Location { medium: Some("CPU"), group: 2, ..Location::default() }, Attention::Window(9));
    let parent = Some(EngineHash(3));
    let mut writer = BatchWriter::default();
    writer.stored(parent, hashes, (tokens, 2), (location, attention));
    writer.removed(hashes, location);
    writer.cleared();
    let stored = Stored { hashes, parent, tokens, block_size: 2, location, attention, ..Stored::default() };
    let events = [Event::Stored(stored), Event::Removed(Removed { hashes, location }), Event::Cleared];
    assert_eq!(plain::decode(&writer.finish(2.5, 4)), Some((2.5, events.map(describe).to_vec(), Some(4))));
}
