//! `kvatlas verify`, and verification in the service.

use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};
use tempfile::NamedTempFile;

use crate::configuration::refusal;
use crate::engine::Engine;
use crate::process::{Kvatlas, command};
use crate::{FIXTURES, eventually};

pub(crate) const BASIC: &str = "plain/vllm-0.35.0-basic";

pub(crate) fn trace(name: &str) -> Vec<Value> {
    let text = std::fs::read_to_string(format!("{FIXTURES}/traces/{name}.jsonl")).unwrap();
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

pub(crate) fn file_of(lines: &[Value]) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, lines.iter().map(|line| format!("{line}\r\n")).collect::<String>()).unwrap();
    file
}

fn frames(line: &Value) -> Option<Vec<Vec<u8>>> {
    Some(
        line["frames"]
            .as_array()?
            .iter()
            .map(|it| BASE64_STANDARD.decode(it.as_str().unwrap()).unwrap())
            .collect(),
    )
}

/// Changes a token in the first block of the `nth` batch that stores any, and returns its line.
pub(crate) fn alter(lines: &mut [Value], nth: usize) -> usize {
    let tokens_at = |line: &Value| frames(line)?[2].windows(10).position(|bytes| bytes == b"token_ids\xdc");
    let (at, start) =
        lines.iter().enumerate().filter_map(|(at, line)| Some((at, tokens_at(line)?))).nth(nth).unwrap();
    let mut payload = frames(&lines[at]).unwrap().remove(2);
    let first_id = start + 12;
    let width = usize::from(payload[first_id] >= 0x80) << (payload[first_id] & 3);
    payload[first_id + width] ^= 1;
    lines[at]["frames"][2] = BASE64_STANDARD.encode(payload).into();
    at + 1
}

/// The exit code, the JSON result and the errors.
pub(crate) fn report(arguments: &[&str]) -> (Option<i32>, Value, String) {
    let output = command(arguments).arg("--json").env("CUDA_VISIBLE_DEVICES", "").output().unwrap();
    let result = serde_json::from_slice(&output.stdout).unwrap_or_default();
    (output.status.code(), result, String::from_utf8(output.stderr).unwrap())
}

#[test]
fn a_capture_is_verified_from_its_events_alone() {
    let (code, result, _) = report(&["verify", file_of(&trace(BASIC)[1..]).path().to_str().unwrap()]);
    let expected = json!({
        "backend": "cpu", "algorithm": "sha256", "seed": "0",
        "verified": 166, "mismatched": 0, "unverifiable": 0, "first_mismatch": null,
    });
    assert_eq!((code, result), (Some(0), expected));
}

#[test]
fn the_first_bad_block_is_pointed_at_even_if_it_is_the_very_first() {
    for nth in [0, 20] {
        let mut lines = trace(BASIC)[1..].to_vec();
        let line = alter(&mut lines, nth);
        let (code, result, _) = report(&["verify", file_of(&lines).path().to_str().unwrap()]);
        assert_eq!(
            (code, &result["mismatched"], &result["first_mismatch"]["line"]),
            (Some(1), &json!(1), &json!(line))
        );
    }
}

#[test]
fn the_line_is_right_although_sequence_numbers_repeat_after_a_restart() {
    let (first, mut second) = (trace(BASIC), trace("plain/vllm-0.29.0-basic"));
    let line = first.len() + alter(&mut second, 20);
    let lines = [first, second].concat();
    let result = report(&["verify", file_of(&lines).path().to_str().unwrap()]).1;
    assert_eq!(result["first_mismatch"]["line"], line);
}

#[test]
fn unreadable_input_and_a_missing_gpu_are_named() {
    for (line, words) in [
        (json!({"kind": "message", "frames": ["?"]}), "line 1: `frames`"),
        (json!([1]), "record 1: it is not a JSON object"),
        (json!({"kind": "meta"}), "no event stream"),
    ] {
        let (code, _, errors) = report(&["verify", file_of(&[line]).path().to_str().unwrap()]);
        assert!(code == Some(2) && errors.contains(words), "{errors}");
    }
    let (code, _, errors) =
        report(&["verify", "--backend=gpu", file_of(&trace(BASIC)).path().to_str().unwrap()]);
    assert!(code == Some(2) && errors.contains("--backend gpu") && errors.contains("NVIDIA"), "{errors}");
    assert!(refusal(&["--hash-backend=gpu"], &[("CUDA_VISIBLE_DEVICES", "")]).contains("NVIDIA"));
}

#[test]
fn the_service_flags_a_mismatch_and_keeps_its_state() {
    let (service, engine, mut lines) = (Kvatlas::start(&["--verify=all"]), Engine::start(), trace(BASIC));
    alter(&mut lines, 20);
    service.register("a", json!({"model": "m", "events": engine.events}));
    engine.await_subscriber();
    lines.iter().filter_map(frames).for_each(|frames| engine.socket.send_multipart(frames, 0).unwrap());
    let total = |hashes: &Value| {
        ["verified", "mismatched", "unverifiable"].map(|it| hashes[it].as_u64().unwrap()).iter().sum::<u64>()
    };
    eventually(|| total(&service.column("hashes")[0]), 166);
    let hashes = service.column("hashes")[0].take();
    assert_eq!((&hashes["algorithm"], &hashes["mismatched"]), (&json!("sha256"), &json!(1)));
    assert_eq!(service.column("state"), json!(["exact"]));
    assert!(service.metrics().contains("result=\"mismatched\"} 1\n"));
    service.logged("some block hashes do not follow from their tokens; run kvatlas doctor");
    assert_eq!(
        service.call("PUT", "/v1/workers/b", json!({"url": service.url, "hash_algorithm": "md5"})).0,
        400
    );
}
