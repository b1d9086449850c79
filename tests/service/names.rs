//! A request goes only to workers that serve its model's name, and names its rank as they count.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::engine::Engine;
use crate::eventually;
use crate::proxied::Proxied;
use crate::stub::{Call, Stub};

/// The workers that got a request for this model, or the statuses of its errors.
fn servers_of(fleet: &Proxied, model: &str) -> Value {
    json!((0..40).map(|_| fleet.complete(json!({"model": model}))).collect::<BTreeSet<_>>())
}

#[test]
fn an_adapter_goes_only_where_it_is_loaded_also_at_run_time_among_several_models() {
    let fleet = Proxied::start(0, &["--policy=round-robin"]);
    let plain = fleet.enlist(Stub::well("plain"));
    let tuned = fleet.enlist(Stub::well("tuned").listing(&["m", "+poems"]));
    let _other = fleet.enlist_with(Stub::well("other").listing(&["other"]), json!({"model": "other"}));
    assert_eq!(servers_of(&fleet, "poems"), json!(["tuned"]));
    assert!(plain.take_calls().is_empty());
    assert_eq!(fleet.complete(json!({"model": "sql"})), "404");
    let plain = plain.listing(&["m", "+sql"]);
    tuned.take_calls();
    assert_eq!(servers_of(&fleet, "sql"), json!(["plain"]));
    assert!(tuned.take_calls().is_empty());
    // It moves before any list has been read again.
    let _moved = (plain.listing(&["m", "+poems"]), tuned.listing(&["m"]));
    eventually(|| servers_of(&fleet, "poems"), json!(["plain"]));
    assert_eq!(fleet.complete(json!({"model": "made up"})), "404");
}

#[test]
fn a_list_behind_an_api_key_is_read_with_the_clients() {
    let fleet = Proxied::start(0, &["--policy=round-robin"]);
    let keyed = |name| {
        Stub::start(name, |call| {
            if call.request.path.starts_with("/v1")
                && call.request.header("authorization") != Some("Bearer key")
            {
                call.refuse(401)
            }
        })
    };
    let stubs = [keyed("a"), keyed("b").listing(&["m", "+poems"]), keyed("c")].map(|stub| fleet.enlist(stub));
    let ask = |path: &str, key| {
        let request = fleet.client.post(format!("{}{path}", fleet.url)).bearer_auth(key);
        request.json(&json!({"model": "poems", "prompt": [1]})).send().unwrap().status()
    };
    (0..6).for_each(|_| assert_eq!(ask("/v1/completions", "key"), 200));
    assert_eq!(stubs.each_ref().map(|it| it.take_calls().len()), [0, 6, 0]);
    // The engine itself would serve this route to anybody.
    assert_eq!([ask("/invocations", "wrong"), ask("/invocations", "key")], [401, 200]);
    assert_eq!(stubs[1].take_calls().len(), 1);
}

#[test]
fn a_404_does_not_hide_the_failure_of_a_worker_that_may_have_the_adapter() {
    let fleet = Proxied::start(0, &["--policy=round-robin"]);
    let hiding = |name, answer: fn(&mut Call)| {
        fleet.enlist(Stub::start(name, move |call| match &*call.request.path {
            "/v1/models" => call.refuse(401),
            "/v1/completions" => answer(call),
            _ => {}
        }))
    };
    let _stubs = [hiding("lacks", |call| call.refuse(404)), hiding("breaks", Call::hang_up)];
    (0..4).for_each(|_| assert_eq!(fleet.complete(json!({"model": "poems"})), "502"));
}

#[test]
fn an_engine_that_gains_a_key_is_not_left_open_on_other_routes() {
    let fleet = Proxied::start(0, &[]);
    let stub = fleet.enlist(Stub::well("a"));
    assert_eq!(fleet.ask("/invocations", &json!({})).0, 200);
    stub.follow(|call| {
        if call.request.path.starts_with("/v1") {
            call.refuse(401)
        }
    });
    assert_eq!(fleet.ask("/invocations", &json!({})).0, 401);
}

#[test]
fn while_a_model_is_renamed_each_name_reaches_all_that_list_it() {
    let fleet = Proxied::start(0, &[]);
    let discovered = json!({"model": null});
    let _old = fleet.enlist_with(Stub::well("old"), discovered.clone());
    let _new = fleet.enlist_with(Stub::well("new").listing(&["next", "m"]), discovered);
    let _apart = fleet.enlist_with(Stub::well("apart").listing(&["m", "canary"]), json!({"model": "canary"}));
    assert_eq!(
        (servers_of(&fleet, "m"), servers_of(&fleet, "next")),
        (json!(["new", "old"]), json!(["new"]))
    );
    fleet.service.call("DELETE", "/v1/workers/old", "");
    assert_eq!(servers_of(&fleet, "m"), json!(["new"]));
    fleet.service.call("DELETE", "/v1/workers/new", "");
    assert_eq!(["m", "next"].map(|model| fleet.complete(json!({"model": model}))), ["503"; 2]);
    assert_eq!(fleet.client.get(format!("{}/v1/models/next", fleet.url)).send().unwrap().status(), 503);
}

#[test]
fn sglang_is_sent_an_adapter_after_a_colon_where_that_is_loaded() {
    let fleet = Proxied::start(0, &["--policy=round-robin"]);
    let sglang = |name| Stub::of_owner(name, "sglang", |_| {});
    let plain = fleet.enlist_with(sglang("plain").listing(&["m:7b"]), json!({"model": "m:7b"}));
    let _tuned = fleet.enlist_with(sglang("tuned").listing(&["m:7b", "+poems"]), json!({"model": "m:7b"}));
    let _other = fleet.enlist_with(Stub::well("other").listing(&["other"]), json!({"model": "other"}));
    assert_eq!(servers_of(&fleet, "m:7b:poems"), json!(["tuned"]));
    assert!(plain.take_calls().is_empty());
}

#[test]
fn a_second_node_is_told_ranks_as_it_counts_them() {
    for taken in [["0", "1"], ["2", "3"]] {
        let fleet = Proxied::start(0, &["--policy=round-robin"]);
        let ranks = [Engine::start(), Engine::start()];
        let sources = json!({"2": {"endpoint": ranks[0].spec()["events"]}, "3": {"endpoint": ranks[1].spec()["events"]}});
        let node = Stub::start("node", move |call| match call.request.header("x-data-parallel-rank") {
            _ if call.request.path == "/kv_event_sources" => call.reply(200, &sources),
            Some(rank) if !taken.contains(&rank) => call.refuse(400),
            _ => {}
        });
        fleet.service.register("node", json!({"url": node.url}));
        eventually(|| fleet.service.column("health"), json!(["healthy", "healthy"]));
        let pair = || {
            let response = fleet.post(&json!({"model": "m", "prompt": [1]})).send().unwrap();
            assert_eq!(response.status(), 200);
            let sent = node.take_calls().into_iter().rfind(|it| it.json()["prompt"] == json!([1])).unwrap();
            json!([
                response.headers()["x-kvatlas-rank"].to_str().unwrap(),
                sent.header("x-data-parallel-rank")
            ])
        };
        eventually(pair, json!(["2", taken[0]]));
        assert_eq!(pair(), json!(["3", taken[1]]));
    }
}
