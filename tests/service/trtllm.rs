//! TensorRT-LLM's JSON events, read directly and through `kvatlas relay`.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::discovery::Routes;
use crate::engine::prompt;
use crate::eventually;
use crate::process::{Background, Kvatlas, command};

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

/// Cache manager V2's digest of each block.
fn digests(tokens: &[u32], salt: Option<&str>) -> Vec<[u8; 32]> {
    let root = salt.map_or(vec![0], |salt| [&[2], &Sha256::digest(salt)[..8]].concat());
    let chain = |parent: &mut [u8; 32], block: &[u32]| {
        let tokens = block.iter().flat_map(|token| token.to_le_bytes());
        *parent = Sha256::digest(parent.iter().copied().chain(tokens).collect::<Vec<_>>()).into();
        Some(*parent)
    };
    tokens.chunks(16).scan(Sha256::digest(root).into(), chain).collect()
}

/// Most are above what a float holds exactly.
fn numbers(tokens: &[u32]) -> Vec<Value> {
    digests(tokens, None).iter().map(|it| u64::from_be_bytes(*it.first_chunk().unwrap()).into()).collect()
}

fn texts(tokens: &[u32], salt: Option<&str>) -> Vec<Value> {
    digests(tokens, salt).iter().map(|digest| hex::encode(digest).into()).collect()
}

fn stored(tokens: &[u32], hashes: &[Value], salt: Option<&str>) -> Value {
    let token = |id: &u32| json!({"type": "unique_token", "token_id": id, "token_extra_id": 0});
    let block = |(tokens, hash): (&[u32], &Value)| {
        let tokens: Value = tokens.iter().map(token).collect();
        json!({"type": "stored_block", "block_hash": hash, "cache_level": 0, "priority": 35, "cache_salt": salt, "mm_keys": [], "tokens": tokens})
    };
    json!({"type": "stored", "parent_hash": null, "blocks": tokens.chunks(16).zip(hashes).map(block).collect::<Value>()})
}

fn created() -> Value {
    json!({"type": "created", "num_blocks_per_cache_level": [9, 9]})
}

fn removed(hashes: &[Value]) -> Value {
    json!({"type": "removed", "block_hashes": hashes})
}

/// Hands over the events, and waits for each service's rows for `prompt(0, 4)`.
#[track_caller]
fn step(engine: &Routes, services: &[Kvatlas], (events, mut asked): (Value, Value), expected: Value) {
    engine.drain_once("/kv_cache_events", events);
    (asked["model"], asked["token_ids"]) = ("m".into(), json!(prompt(0, 4)));
    for service in services {
        let row = |row: &Value| json!([row["rank"], row["cached_tokens"], row["tiers"]["cpu"], row["state"]]);
        let observe = || {
            service.call("POST", "/v1/score", &asked).1["scores"]
                .as_array()
                .map(|rows| rows.iter().map(row).collect::<Value>())
        };
        eventually(observe, Some(expected.clone()));
    }
}

fn followed() -> (Routes, [Kvatlas; 1]) {
    let (engine, service) = (engine(), Kvatlas::start(&[]));
    service.register("t", json!({"url": engine.url}));
    (engine, [service])
}

fn play(engine: &Routes, services: &[Kvatlas]) {
    // The last block is short.
    let tokens = prompt(0, 4);
    let (hashes, event) = (numbers(&tokens), |id, data| event(id, 4096, data));
    let moved = |from, to| json!({"type": "updated", "block_hash": hashes[3], "priority": null, "cache_level": {"type": "event_diff", "old_value": from, "new_value": to}});
    let plain = |events, expected| step(engine, services, (events, json!({})), expected);
    let salted = |events, expected| step(engine, services, (events, json!({"cache_salt": "s"})), expected);
    let first = json!([event(0, created()), event(1, stored(&tokens, &hashes, None))]);
    plain(first.clone(), json!([[0, 64, null, "exact"]]));
    let reprioritised = json!({"type": "updated", "block_hash": hashes[0], "cache_level": null});
    plain(
        json!([event(2, removed(&hashes[4..])), event(3, reprioritised), event(4, moved(0, 1))]),
        json!([[0, 64, 16, "exact"]]),
    );
    plain(json!([event(5, moved(1, 0))]), json!([[0, 64, null, "exact"]]));
    plain(json!([event(6, moved(0, 1)), event(7, removed(&hashes[3..4]))]), json!([[0, 48, null, "exact"]]));

    salted(
        json!([event(20, stored(&tokens, &texts(&tokens, Some("s")), Some("s")))]),
        json!([[0, 64, null, "partial"]]),
    );
    plain(json!([]), json!([]));
    plain(first, json!([[0, 64, null, "exact"]]));
    salted(json!([]), json!([]));
}

#[test]
fn a_url_is_enough_to_follow_tiers_salts_gaps_and_restarts() {
    let (engine, services) = followed();
    play(&engine, &services);
    engine.drain_once("/kv_cache_events", json!([event(2, 4096, json!({"type": "unheard of"}))]));
    eventually(
        || (services[0].column("blocks"), services[0].column("state")),
        (json!([0]), json!(["partial"])),
    );
}

#[test]
fn a_hit_needs_its_last_tokens_in_every_window() {
    let ((engine, services), tokens) = (followed(), prompt(0, 4));
    let (hashes, plain) =
        (numbers(&tokens), |events, expected| step(&engine, &services, (events, json!({})), expected));
    let both = |id, data: Value| [event(id, 32, data.clone()), event(id + 1, 4096, data)];
    plain(
        json!([both(0, created()), both(2, stored(&tokens, &hashes, None))].concat()),
        json!([[0, 64, null, "exact"]]),
    );
    plain(json!([event(4, 32, removed(&hashes[3..]))]), json!([[0, 48, null, "exact"]]));
    plain(json!([event(5, 32, removed(&hashes[1..2]))]), json!([[0, 16, null, "exact"]]));
}

#[test]
fn an_adapters_blocks_are_not_the_base_models() {
    let ((engine, services), tokens) = (followed(), prompt(0, 4));
    let (of_adapter, base) =
        (stored(&tokens, &numbers(&prompt(7, 4)), None), stored(&tokens, &numbers(&tokens)[..2], None));
    step(
        &engine,
        &services,
        (json!([event(0, 64, base), event(1, 64, of_adapter)]), json!({})),
        json!([[0, 32, null, "partial"]]),
    );
    assert!(services[0].column("caveats")[0]["numbered_adapter"].is_string());
}

#[test]
fn a_leaf_that_another_prompt_matches_in_part_may_be_taken_over() {
    let ((engine, services), tokens) = (followed(), prompt(0, 4)[..64].to_vec());
    let other = [&tokens[..50], &[7; 14]].concat();
    let mut fork = stored(&other[48..], &numbers(&other)[3..], None);
    fork["parent_hash"] = numbers(&other)[2].take();
    let events = json!([event(0, 64, stored(&tokens, &numbers(&tokens), None)), event(1, 64, fork)]);
    step(&engine, &services, (events, json!({})), json!([[0, 48, null, "exact"]]));
}

#[test]
fn a_short_block_that_was_taken_over_does_not_shelter_its_parent() {
    let ((engine, services), tokens) = (followed(), prompt(0, 4));
    let after = |tokens: &[u32], blocks: usize| {
        let mut data = stored(&tokens[16 * blocks..], &numbers(tokens)[blocks..], None);
        data["parent_hash"] = numbers(&tokens[..16 * blocks]).pop().into();
        data
    };
    let (longer, other) = ([&tokens[..], &[9]].concat(), [&tokens[..50], &[7; 14]].concat());
    let data = [after(&tokens, 0), after(&longer, 4), removed(&numbers(&longer)[4..]), after(&other, 3)];
    let events = data.into_iter().zip(0..).map(|(data, id)| event(id, 64, data)).collect();
    step(&engine, &services, (events, json!({})), json!([[0, 48, null, "exact"]]));
}

#[test]
fn hashes_that_are_cut_short_are_still_known_after_a_gap() {
    let ((engine, services), tokens) = (followed(), prompt(0, 4));
    let mut rest = stored(&tokens[32..], &numbers(&tokens)[2..], None);
    rest["parent_hash"] = numbers(&tokens)[1].take();
    let events = json!([event(0, 64, stored(&tokens[..32], &numbers(&tokens), None)), event(5, 64, rest)]);
    step(&engine, &services, (events, json!({})), json!([[0, 64, null, "partial"]]));
}

#[test]
fn the_engine_chooses_the_rank_so_only_what_all_ranks_hold_is_sure() {
    let ((engine, services), tokens) = (followed(), prompt(0, 4));
    let mut other_rank = event(0, 64, stored(&tokens, &numbers(&tokens)[..1], None));
    other_rank["attention_dp_rank"] = 1.into();
    engine.drain_once(
        "/kv_cache_events",
        json!([event(0, 64, stored(&tokens, &numbers(&tokens), None)), other_rank]),
    );
    eventually(|| services[0].sure_and_likely(json!({"token_ids": tokens})), [16, 64]);
    assert_eq!(services[0].column("state"), json!(["partial", "partial"]));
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
    let hashes = numbers(&tokens);
    let (mut chat, mut reply) =
        (stored(&tokens[..48], &hashes, None), stored(&prompt(900, 2), &numbers(&prompt(900, 2)), None));
    (chat["blocks"][1]["mm_keys"], reply["parent_hash"]) = (json!([{"hash": "a"}]), hashes[2].clone());
    engine.drain_once("/kv_cache_events", json!([event(0, 64, chat), event(1, 64, reply)]));
    service.expect(&tokens, &[("t", 16)]);
    assert_eq!((service.column("state"), service.column("orphan_blocks")), (json!(["exact"]), json!([0])));
}
