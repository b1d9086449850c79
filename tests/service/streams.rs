//! Following engines.

use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};

use crate::engine::{Engine, prompt};
use crate::process::Kvatlas;
use crate::{FIXTURES, eventually};

#[test]
fn recordings_score_over_the_wire_as_the_engine_did() {
    let service = Kvatlas::start(&[]);
    for trace in
        ["plain/vllm-0.35.0-extras", "plain/sglang-1.0.1-page64-rank2", "hybrid/vllm-0.35.0-offload-chunked"]
    {
        let (engine, mut with_tiers) = (Engine::start(), 0);
        service.register("w", json!({"model": "m", "events": engine.events}));
        engine.await_subscriber();
        for line in
            std::fs::read_to_string(format!("{FIXTURES}/traces/{trace}.jsonl")).unwrap().lines().skip(1)
        {
            let mut line: serde_json::Map<_, _> = serde_json::from_str(line).unwrap();
            if let Some(Value::Array(frames)) = line.get("frames") {
                let frames: Vec<_> =
                    frames.iter().map(|it| BASE64_STANDARD.decode(it.as_str().unwrap()).unwrap()).collect();
                engine.socket.send_multipart(&frames, 0).unwrap();
                eventually(
                    || service.column("last_seq"),
                    json!([u64::from_be_bytes(frames[1][..].try_into().unwrap())]),
                );
            } else if !line.contains_key("skip") {
                let truth = line["cached_tokens"].as_u64();
                line.retain(|key, _| ["token_ids", "lora_name", "cache_salt", "mm"].contains(&key.as_str()));
                line.insert("model".into(), "m".into());
                let (status, answer) = service.call("POST", "/v1/score", Value::Object(line));
                let best = &answer["scores"][0];
                assert_eq!(
                    (status, best["cached_tokens"].as_u64().or(Some(0))),
                    (200, truth),
                    "{trace}: {answer}"
                );
                if let Some(tiers) = best["tiers"].as_object() {
                    assert_eq!(tiers.values().map(Value::as_u64).sum::<Option<u64>>(), truth);
                    with_tiers += 1;
                }
            }
        }
        assert_eq!(with_tiers > 0, trace.contains("offload"));
    }
}

#[test]
fn lost_batches_are_replayed_and_a_dead_engine_is_not_scored() {
    let (service, mut engine, (old, new)) =
        (Kvatlas::start(&[]), Engine::start(), (prompt(0, 6), prompt(500, 4)));
    engine.serve_unheard(&old);
    service.register("a", engine.spec());
    service.expect(&old, &[("a", 96)]);
    engine.serve_unheard(&new);
    service.expect(&old, &[("a", 64)]);
    assert_eq!(service.column("state"), json!(["exact"]));
    drop(engine);
    service.expect(&old, &[]);
    assert_eq!(service.column("state"), json!(["down"]));
}

#[test]
fn registering_again_keeps_blocks_unless_the_stream_changes() {
    let (service, tokens) = (Kvatlas::start(&[]), prompt(0, 2));
    let mut engine = service.join("a");
    engine.serve(&tokens);
    eventually(|| service.column("blocks"), json!([2]));
    let mut spec = engine.spec();
    spec["role"] = "prefill".into();
    let rows = service.call("PUT", "/v1/workers/a", &spec).1["workers"].take();
    assert_eq!((&rows[0]["blocks"], &rows[0]["registration"]["role"]), (&json!(2), &json!("prefill")));
    let other = Engine::start();
    assert_eq!(service.call("PUT", "/v1/workers/a", other.spec()).1["workers"][0]["blocks"], 0);
    assert_eq!(service.call("DELETE", "/v1/workers/a", "").0, 204);
    assert_eq!(service.call("POST", "/v1/score", json!({"model": "m", "token_ids": tokens})).0, 404);
    assert!(!service.metrics().contains("worker=\"a\""));
}

#[test]
fn a_manual_reset_forgets_the_blocks() {
    let (service, tokens) = (Kvatlas::start(&[]), prompt(0, 2));
    let mut engine = service.join("a");
    engine.serve(&tokens);
    service.expect(&tokens, &[("a", 32)]);
    assert_eq!(service.call("DELETE", "/v1/workers/a/blocks", "").0, 204);
    assert_eq!((service.column("blocks"), service.column("state")), (json!([0]), json!(["partial"])));
}

fn listening(flags: &[&str]) -> (Kvatlas, String) {
    let service = Kvatlas::start(&[&["--events-listen", "tcp://127.0.0.1:0"], flags].concat());
    let endpoint = service.logged("listening for engines")["endpoint"].as_str().unwrap().to_owned();
    (service, endpoint)
}

#[test]
fn engines_that_dial_in_are_named_by_their_topic_and_leave_in_time() {
    let ((service, endpoint), tokens) = (listening(&["--forget-after=1s"]), prompt(0, 4));
    let mut engines = ["kv@a@m", "kv@b@m", "kv@b@m", "no name"].map(|topic| Engine::dial(&endpoint, topic));
    engines[2].rank = 1;
    (0..4).for_each(|at| engines[at].serve(&tokens[..16 * (at + 1)]));
    service.expect(&tokens, &[("b", 48), ("b", 32), ("a", 16)]);
    assert_eq!(service.logged("ignoring an engine that dialled in")["topic"], "no name");
    drop(engines);
    eventually(|| service.column("name"), json!([]));
}

#[test]
fn the_newer_of_two_callers_counts_and_neither_replaces_a_registered_worker() {
    let ((service, endpoint), (first, second)) = (listening(&[]), (prompt(0, 2), prompt(100, 2)));
    let mut old = Engine::dial(&endpoint, "kv@a@m");
    old.serve(&first);
    service.expect(&first, &[("a", 32)]);
    let mut new = Engine::dial(&endpoint, "kv@a@m");
    new.serve(&second);
    service.expect(&second, &[("a", 32)]);
    old.serve(&prompt(0, 3));
    drop(old);
    new.serve(&prompt(100, 3));
    service.expect(&prompt(100, 3), &[("a", 48)]);
    service.expect(&first, &[]);

    let _registered = service.join("a");
    new.serve(&first);
    assert!(service.logged("ignoring an engine that dialled in")["cause"].to_string().contains("registered"));
    assert_eq!((service.column("origin"), service.column("blocks")), (json!(["api"]), json!([0])));
}

#[test]
fn a_relays_topic_makes_room_once_its_worker_is_deleted() {
    let (service, endpoint) = listening(&[]);
    let (relay, batch) = (Engine::dial(&endpoint, ""), rmp_serde::to_vec(&json!([1.0, []])).unwrap());
    let send = |number: usize| {
        relay.socket.send_multipart([format!("kv@{number}@m").as_bytes(), &[0; 8], &batch], 0).unwrap()
    };
    // In steps, for libzmq's high-water mark.
    for first in [0, 512] {
        (first..first + 512).for_each(send);
        eventually(|| service.column("name").as_array().unwrap().len(), first + 512);
    }
    send(1024);
    assert_eq!(service.logged("ignoring an engine that dialled in")["topic"], "kv@1024@m");
    service.call("DELETE", "/v1/workers/0", "");
    let is_taken = || {
        send(1024);
        service.column("name").as_array().unwrap().contains(&json!("1024"))
    };
    eventually(is_taken, true);
}
