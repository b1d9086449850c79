//! TensorRT-LLM's JSON events, read directly and through `kvatlas relay`.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use serde_json::{Value, json};

use crate::discovery::Routes;
use crate::engine::prompt;
use crate::eventually;
use crate::process::{Background, Kvatlas, command};

/// Above what a float holds exactly.
const BIG: u64 = 12_345_678_901_234_567_890;

fn engine() -> Routes {
    let routes = Routes::serve();
    routes.set("/v1/models", json!({"data": [{"id": "m", "owned_by": "tensorrt_llm"}]}));
    routes.set("/server_info", json!({"tokens_per_block": 16}));
    routes.set("/kv_cache_events", json!([]));
    routes
}

fn event(id: u64, window: u64, data: Value) -> Value {
    json!({"event_id": id, "window_size": window, "data": data})
}

/// The last block is short.
fn stored(tokens: &[u32], hash: impl Fn(u64) -> Value, salt: Option<&str>) -> Value {
    let token = |id: &u32| json!({"type": "unique_token", "token_id": id, "token_extra_id": 0});
    let block = |(tokens, at): (&[u32], u64)| {
        let tokens: Value = tokens.iter().map(token).collect();
        json!({"type": "stored_block", "block_hash": hash(at), "cache_level": 0, "priority": 35, "cache_salt": salt, "mm_keys": [], "tokens": tokens})
    };
    json!({"type": "stored", "parent_hash": null, "blocks": tokens.chunks(16).zip(0..).map(block).collect::<Value>()})
}

fn play(engine: &Routes, services: &[Kvatlas]) {
    let (tokens, created) = (prompt(0, 4), json!({"type": "created", "num_blocks_per_cache_level": [9, 9]}));
    let removed = |hashes: &[u64]| json!({"type": "removed", "block_hashes": hashes});
    let moved = |hash, from, to| json!({"type": "updated", "block_hash": hash, "priority": null, "cache_level": {"type": "event_diff", "old_value": from, "new_value": to}});
    let step = |events: Value, mut asked: Value, expected: Value| {
        engine.drain_once("/kv_cache_events", events);
        (asked["model"], asked["token_ids"]) = ("m".into(), json!(tokens));
        for service in services {
            let row =
                |row: &Value| json!([row["rank"], row["cached_tokens"], row["tiers"]["cpu"], row["state"]]);
            let observe = || {
                service.call("POST", "/v1/score", &asked).1["scores"]
                    .as_array()
                    .map(|rows| rows.iter().map(row).collect::<Value>())
            };
            eventually(observe, Some(expected.clone()));
        }
    };
    let numbered = || stored(&tokens, |at| json!(BIG + at), None);
    let first = json!([
        event(0, 64, created.clone()),
        event(1, 4096, created.clone()),
        event(2, 4096, numbered()),
        event(3, 64, numbered()),
        event(4, 64, removed(&[BIG]))
    ]);
    step(first, json!({}), json!([[0, 64, null, "exact"]]));
    let reprioritised = json!({"type": "updated", "block_hash": BIG, "cache_level": null});
    step(
        json!([
            event(5, 4096, removed(&[BIG + 4])),
            event(6, 4096, reprioritised),
            event(7, 4096, moved(BIG + 3, 0, 1))
        ]),
        json!({}),
        json!([[0, 64, 16, "exact"]]),
    );
    step(json!([event(8, 4096, moved(BIG + 3, 1, 0))]), json!({}), json!([[0, 64, null, "exact"]]));
    step(
        json!([event(9, 4096, moved(BIG + 3, 0, 1)), event(10, 4096, removed(&[BIG + 3]))]),
        json!({}),
        json!([[0, 48, null, "exact"]]),
    );

    let salted = stored(&tokens, |at| json!(format!("{at:064x}")), Some("s"));
    step(json!([event(20, 4096, salted)]), json!({"cache_salt": "s"}), json!([[0, 64, null, "partial"]]));
    step(json!([]), json!({}), json!([]));
    let mut child = stored(&tokens[48..64], |_| json!(5), None);
    child["parent_hash"] = json!(BIG + 2);
    step(json!([event(21, 4096, child)]), json!({}), json!([[0, 64, null, "partial"]]));
    step(json!([event(22, 4096, removed(&[5, BIG + 2]))]), json!({}), json!([[0, 32, null, "partial"]]));
    step(
        json!([event(0, 4096, created), event(1, 4096, numbered())]),
        json!({}),
        json!([[0, 64, null, "exact"]]),
    );
    step(json!([]), json!({"cache_salt": "s"}), json!([]));
}

#[test]
fn a_url_is_enough_to_follow_windows_tiers_salts_gaps_restarts_and_ranks() {
    let (engine, service) = (engine(), Kvatlas::start(&[]));
    service.register("t", json!({"url": engine.url}));
    play(&engine, std::slice::from_ref(&service));
    let mut other_rank = event(0, 4096, stored(&prompt(0, 1), |at| json!(at), None));
    other_rank["attention_dp_rank"] = 1.into();
    engine.drain_once("/kv_cache_events", json!([other_rank, event(2, 4096, json!({"type": "unheard of"}))]));
    eventually(
        || (service.column("blocks"), service.column("state")),
        (json!([0, 1]), json!(["partial", "exact"])),
    );
}

#[test]
fn a_restart_that_only_the_events_show_renews_the_factors() {
    let (engine, service) = (engine(), Kvatlas::start(&[]));
    service.register("t", json!({"url": engine.url, "role": "prefill", "engine_version": "0.9"}));
    let version = || service.call("GET", "/v1/workers", "").1["groups"][0]["factors"]["version"].clone();
    engine.drain_once("/kv_cache_events", json!([event(0, 9, json!({"type": "created"}))]));
    eventually(version, "0.9");
    engine.set("/version", json!({"version": "1.3"}));
    engine.drain_once("/kv_cache_events", json!([event(0, 9, json!({"type": "created"}))]));
    eventually(version, "1.3");
}

#[test]
fn a_relay_reads_once_for_every_replica() {
    let engine = engine();
    let sockets = ["--publish=tcp://127.0.0.1:0", "--replay=tcp://127.0.0.1:0"];
    let mut relay = Background::spawn(command(&["relay", &engine.url]).args(sockets).stderr(Stdio::piped()));
    let mut log = BufReader::new(relay.0.stderr.take().unwrap()).lines();
    let line = log.next().unwrap().unwrap();
    let field = |name| line.split(' ').find_map(|word| word.strip_prefix(name)).unwrap();
    let services = [(); 2].map(|()| Kvatlas::start(&[]));
    for service in &services {
        service.register("t", json!({"model": "m", "events": field("events="), "replay": field("replay=")}));
        eventually(|| service.column("state"), json!(["idle"]));
    }
    play(&engine, &services);
    assert_eq!(relay.terminate(), Some(0));
}

#[test]
fn a_failure_to_list_the_models_does_not_end_the_polling() {
    let (engine, service) = (engine(), Kvatlas::start(&[]));
    service.register("t", json!({"url": engine.url, "model": "m"}));
    eventually(|| service.column("state"), json!(["idle"]));
    engine.set("/v1/models", "unreadable".into());
    // A failed poll has discovery look again.
    engine.drain_once("/kv_cache_events", "unreadable".into());
    engine.await_requests("/kv_event_sources", 2);
    engine.await_requests("/kv_cache_events", engine.requests("/kv_cache_events") + 20);
    assert_eq!(service.column("discovery_fault"), json!([null]));
}

#[test]
fn what_follows_an_image_is_left_out_and_is_no_loss() {
    let (engine, service, tokens) = (engine(), Kvatlas::start(&[]), prompt(0, 3));
    service.register("t", json!({"url": engine.url}));
    let (mut chat, mut reply) =
        (stored(&tokens[..48], |at| json!(at), None), stored(&prompt(900, 2), |at| json!(9 + at), None));
    (chat["blocks"][1]["mm_keys"], reply["parent_hash"]) = (json!([{"hash": "a"}]), json!(2));
    engine.drain_once("/kv_cache_events", json!([event(0, 64, chat), event(1, 64, reply)]));
    service.expect(&tokens, &[("t", 16)]);
    assert_eq!((service.column("state"), service.column("orphan_blocks")), (json!(["exact"]), json!([0])));
}
