//! The queue before the proxy and the API.

use std::io::Write;
use std::net::TcpStream;
use std::sync::Arc;
use std::thread;

use serde_json::{Value, json};

use crate::access::key_file;
use crate::eventually;
use crate::process::command;
use crate::proxied::{Proxied, with};
use crate::stub::Stub;

/// More than a full step.
fn long_prompt(first: u32) -> Value {
    (first..first + 9000).collect()
}

/// A stream that lasts until the connection is dropped.
fn open(fleet: &Proxied, first: u32, headers: &str) -> TcpStream {
    let body = json!({"model": "m", "stream": true, "prompt": long_prompt(first)}).to_string();
    let mut socket = TcpStream::connect(fleet.url.trim_start_matches("http://")).unwrap();
    write!(
        socket,
        "POST /v1/completions HTTP/1.1\r\nhost: x\r\n{headers}content-length: {}\r\n\r\n{body}",
        body.len()
    )
    .unwrap();
    socket
}

/// Its worker never ends a stream's prefill, and has one.
fn busy(flags: &[&str], headers: &str) -> (Proxied, Arc<Stub>, TcpStream) {
    let fleet = Proxied::start(0, flags);
    let stub = fleet.enlist(Stub::start("a", |call| {
        if call.request.json()["stream"] == true {
            call.hang()
        }
    }));
    let first = open(&fleet, 0, headers);
    eventually(|| stub.take_calls().len(), 1);
    (fleet, stub, first)
}

fn waiting(fleet: &Proxied) -> Value {
    let flows = fleet.service.call("GET", "/v1/status", "").1["queues"][0]["waiting"].take();
    flows.as_array().unwrap().iter().map(|it| json!([it["tenant"], it["priority"], it["requests"]])).collect()
}

#[track_caller]
fn expect_sent(stub: &Stub, first: u32) {
    eventually(
        || stub.take_calls().iter().map(|it| it.json()["prompt"][0].take()).collect::<Value>(),
        json!([first]),
    );
}

#[test]
fn keys_give_the_class_and_the_tenant_and_a_client_that_leaves_gives_up_its_place() {
    let (_file, flag) =
        key_file("keys = [{key = 'a', tenant = 'a \"b\"'}, {key = 'b', tenant = 'b', priority = 2}]");
    let (fleet, stub, first) = busy(&[&flag, "--access-log"], "x-api-key: a\r\n");
    let forged = "x-api-key: a\r\nx-kvatlas-priority: 9\r\nx-llm-d-inference-fairness-id: c\r\nx-smg-priority: system\r\n";
    let [leaving, _staying] = [10_000, 20_000].map(|first| open(&fleet, first, forged));
    eventually(|| waiting(&fleet), json!([["a \"b\"", 0, 2]]));
    let urgent = open(&fleet, 30_000, "x-api-key: b\r\n");
    drop(leaving);
    eventually(|| waiting(&fleet), json!([["b", 2, 1], ["a \"b\"", 0, 1]]));
    fleet.expect_metric(r#"queue_waiting{model="m",reason="prefill",priority="0",tenant="a \"b\""} 1"#);
    drop(first);
    expect_sent(&stub, 30_000);
    drop(urgent);
    expect_sent(&stub, 20_000);
    fleet.expect_metric(r#"queue_requests_total{outcome="left"} 1"#);
    fleet.expect_metric(r#"queue_requests_total{outcome="sent"} 2"#);
    eventually(
        || fleet.service.log().contains(r#""priority":2"#) && fleet.service.log().contains("queued_ms"),
        true,
    );
}

#[test]
fn only_the_headers_that_are_named_are_believed() {
    let flags = ["--priority-header=X-Class", "--priority-class=gold=3, batch=-1", "--tenant-header=x-team"];
    let (fleet, _stub, _first) = busy(&flags, "");
    let _open = [
        "x-class: 9\r\nx-class: Batch\r\n",
        "x-class: 9, gold\r\nx-team: a\r\n",
        "x-class: 1\r\n",
        "x-class: other\r\n",
    ]
    .map(|headers| open(&fleet, 10_000, headers));
    eventually(|| waiting(&fleet), json!([["a", 3, 1], ["", 1, 1], ["", 0, 1], ["", -1, 1]]));
}

#[test]
fn a_client_cannot_raise_itself_in_the_engines_queue() {
    let seen = |flags: &[&str], owner, priority: Value| {
        let fleet = Proxied::start(0, flags);
        let stub = fleet.enlist(Stub::of_owner("a", owner, |_| {}));
        let request = fleet.post(&json!({"model": "m", "prompt": [1], "priority": priority}));
        assert_eq!(request.header("x-vllm-priority", "-5").send().unwrap().status(), 200);
        let call = stub.take_calls().remove(0);
        let unreadable =
            fleet.post(&json!({})).body(r#"{"model": "m", "seed": NaN, "priority": -5}"#).send().unwrap();
        assert_eq!(unreadable.status() == 400, flags.is_empty());
        json!([call.json()["priority"], call.header("x-vllm-priority")])
    };
    assert_eq!(seen(&[], "vllm", json!(-5)), json!([null, null]));
    assert_eq!(seen(&[], "vllm", json!("-5")), json!([null, null]));
    assert_eq!(seen(&[], "vllm", json!(5)), json!([5, null]));
    assert_eq!(seen(&[], "sglang", json!(5)), json!([null, null]));
    assert_eq!(seen(&["--queue=OFF"], "vllm", json!(-5)), json!([-5, "-5"]));

    let fleet = Proxied::start(0, &[]);
    let stub = fleet.enlist(Stub::start("a", |_| {}));
    let hinted = json!({"model": "m", "prompt": [1], "nvext": {"agent_hints": {"priority": 9, "osl": 5}}});
    assert_eq!(fleet.ask("/v1/completions", &hinted).0, 200);
    assert_eq!(stub.take_calls()[0].json()["nvext"], json!({"agent_hints": {"osl": 5}}));
}

#[test]
fn a_request_that_cannot_wait_gets_429_in_its_routes_shape() {
    for (flag, code) in [
        ("--queue-timeout=200ms", "queue_timeout"),
        ("--queue-limit=0", "queue_full"),
        ("--request-memory=600KiB", "queue_full"),
    ] {
        let (fleet, _stub, _first) = busy(&[flag], "");
        let _other = open(&fleet, 10_000, "");
        eventually(
            || fleet.service.metrics().contains("queue_requests_total{") || waiting(&fleet) != json!([]),
            true,
        );
        let response = fleet.post(&json!({"model": "m", "prompt": long_prompt(20_000)})).send().unwrap();
        assert_eq!((response.status().as_u16(), response.headers().contains_key("retry-after")), (429, true));
        assert_eq!(response.json::<Value>().unwrap()["error"]["code"], code);
    }
    let (fleet, _stub, _first) = busy(&["--queue-limit=0"], "");
    let (status, text) =
        fleet.ask("/v1/messages", &json!({"model": "m", "messages": [{"role": "user", "content": "hi"}]}));
    assert!(status == 429 && text.contains("rate_limit_error"), "{text}");
}

#[test]
fn whatever_generates_text_is_queued_even_if_it_cannot_be_read() {
    let (fleet, _stub, _first) = busy(&["--queue-limit=0"], "");
    let unreadable = fleet.post(&json!({})).body(r#"{"model": "m", "prompt": "hi", "seed": NaN}"#);
    assert_eq!(unreadable.send().unwrap().status(), 429);
    for (path, status) in [("/api/chat", 429), ("/v1/embeddings", 200), ("/tokenize", 200)] {
        assert_eq!(fleet.ask(path, &json!({"model": "m", "prompt": "hi"})).0, status, "{path}");
    }
}

#[test]
fn nothing_is_held_with_the_queue_off_or_once_the_service_is_stopping() {
    let (fleet, stub, _first) = busy(&["--queue=off"], "");
    let _second = open(&fleet, 10_000, "");
    expect_sent(&stub, 10_000);

    let (fleet, stub, _first) = busy(&[], "");
    let _second = open(&fleet, 10_000, "");
    eventually(|| waiting(&fleet), json!([["", 0, 1]]));
    fleet.service.begin_to_stop();
    expect_sent(&stub, 10_000);
}

#[test]
fn the_api_waits_only_when_it_is_told_to() {
    let (fleet, _stub, first) = busy(&[], "");
    let route =
        |more| fleet.service.call("POST", "/v1/route", with(json!({"model": "m", "token_ids": [1]}), more));
    assert_eq!(route(json!({"explain": true})).1["would_wait_for"], "prefill");
    assert_eq!(route(json!({"wait": 0.1})).1["error"]["code"], "queue_timeout");
    assert!(route(json!({"wait": -1})).1["error"]["message"].as_str().unwrap().contains("`wait`"));
    thread::scope(|scope| {
        let answer = scope.spawn(|| route(json!({"wait": 30, "priority": -3, "tenant": "t"})));
        eventually(|| waiting(&fleet), json!([["t", -3, 1]]));
        drop(first);
        assert_eq!(answer.join().unwrap().1["queued"]["reason"], "prefill");
    });
}

#[test]
fn a_setting_that_cannot_work_is_named() {
    for (flags, words) in [
        (&["--queue=on", "--policy=round-robin"][..], "--queue: the policy round-robin"),
        (&["--queue-limit=4000000000"], "--queue-limit"),
        (&["--priority-class=a=1"], "needs --priority-header"),
        (&["--tenant-header=x-team"], "--proxy-listen"),
        (&["--priority-header=x-class", "--priority-class=gold"], "as in batch=-1"),
    ] {
        let output = command(&[&["serve", "--listen=127.0.0.1:0"], flags].concat()).output().unwrap();
        let errors = String::from_utf8(output.stderr).unwrap();
        assert!(!output.status.success() && errors.contains(words), "{errors}");
    }
}
