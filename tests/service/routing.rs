//! `POST /v1/route` and its leases.

use serde_json::{Value, json};

use crate::discovery::Routes;
use crate::engine::{Engine, prompt};
use crate::process::Kvatlas;
use crate::{FIXTURES, eventually};

pub(crate) fn route(service: &Kvatlas, tokens: &[u32]) -> Value {
    let (status, answer) =
        service.call("POST", "/v1/route", json!({"model": "m", "token_ids": tokens, "explain": true}));
    assert_eq!(status, 200, "{answer}");
    answer
}

fn lease_of(answer: &Value) -> String {
    format!("/v1/leases/{}", answer["lease"].as_str().unwrap())
}

/// A real vLLM's page, with so many requests running.
pub(crate) fn metrics_page(running: u32) -> Value {
    let page = std::fs::read_to_string(format!("{FIXTURES}/samples/vllm-0.32.0-server/metrics.txt")).unwrap();
    let change = |line: &str| match line.rsplit_once(' ') {
        Some((name, _)) if name.starts_with("vllm:num_requests_running{") => format!("{name} {running}\n"),
        _ => format!("{line}\n"),
    };
    page.lines().map(change).collect::<String>().into()
}

#[test]
fn a_prompt_goes_to_its_holder_and_is_load_until_it_is_released() {
    let (service, tokens) = (Kvatlas::start(&[]), prompt(0, 4));
    let (_a, mut b) = (service.join("a"), service.join("b"));
    b.serve(&tokens);
    service.expect(&tokens, &[("b", 64)]);
    let answer = route(&service, &tokens);
    assert_eq!(
        (&answer["worker"], &answer["rank"], &answer["cached_tokens"]),
        (&json!("b"), &json!(0), &json!(64))
    );
    assert_eq!(answer["candidates"][1]["worker"], "a");
    let load = || service.column("load")[1].take();
    assert_eq!(load(), json!({"leases": 1, "other_requests": 0, "queued_tokens": 1}));
    assert_eq!(service.call("POST", &format!("{}/first-token", lease_of(&answer)), "").0, 204);
    assert_eq!(load(), json!({"leases": 1, "other_requests": 0, "queued_tokens": 0}));
    for _ in 0..2 {
        assert_eq!(
            (service.call("DELETE", &lease_of(&answer), "").0, load()["leases"].take()),
            (204, json!(0))
        );
    }
    assert_eq!(
        Kvatlas::start(&[]).call("DELETE", &lease_of(&answer), "").1["error"]["code"],
        "unknown_lease"
    );

    let among = |workers| {
        service.call("POST", "/v1/route", json!({"model": "m", "token_ids": tokens, "workers": workers})).1
    };
    assert_eq!(among(["a"])["worker"], "a");
    assert_eq!(among(["c"])["error"]["code"], "unknown_worker");
    assert!(service.metrics().contains("kvatlas_route_available_tokens_total 64\n"));
}

#[test]
fn a_forgotten_lease_expires() {
    let service = Kvatlas::start(&["--lease-timeout=50ms"]);
    let _engine = service.join("a");
    route(&service, &prompt(0, 1));
    eventually(|| service.metrics().contains("kvatlas_expired_leases_total 1\n"), true);
    assert_eq!(service.column("load")[0]["leases"], 0);
}

#[test]
fn workers_without_events_are_routed_to_by_the_load_that_they_report() {
    let (service, engines) = (Kvatlas::start(&["--load-interval=20ms"]), [Routes::serve(), Routes::serve()]);
    for (name, engine) in ["a", "b"].into_iter().zip(&engines) {
        engine.set("/health", "".into());
        engine.set("/v1/models", json!({"data": [{"id": "m", "owned_by": "vllm"}]}));
        engine.set("/metrics", metrics_page(if name == "a" { 40 } else { 0 }));
        service.register(name, json!({"url": engine.url}));
    }
    let others = || {
        service
            .column("load")
            .as_array()
            .unwrap()
            .iter()
            .map(|it| it["other_requests"].clone())
            .collect::<Value>()
    };
    eventually(|| (service.column("health"), others()), (json!(["healthy", "healthy"]), json!([40, 0])));
    let answer = route(&service, &prompt(0, 1));
    assert_eq!((&answer["worker"], &answer["url"]), (&json!("b"), &json!(engines[1].url)));
    engines[1].set("/metrics", metrics_page(91));
    eventually(others, json!([40, 90]));
    assert_eq!(route(&service, &prompt(100, 1))["worker"], "a");

    engines[0].set(
        "/metrics",
        "vllm:num_requests_running 0\nvllm:engine_sleep_state{sleep_state=\"awake\"} 0\n".into(),
    );
    eventually(|| service.column("health"), json!(["unhealthy", "healthy"]));
    assert_eq!(route(&service, &prompt(200, 1))["worker"], "b");
}

#[test]
fn a_worker_that_has_gone_gets_nothing() {
    let (service, tokens) = (Kvatlas::start(&[]), prompt(0, 4));
    let (mut a, b): (Engine, Engine) = (service.join("a"), service.join("b"));
    a.serve(&tokens);
    service.expect(&tokens, &[("a", 64)]);
    drop(a);
    eventually(|| service.column("health"), json!(["unhealthy", "healthy"]));
    assert_eq!(route(&service, &tokens)["worker"], "b");
    drop(b);
    let refusal = || service.call("POST", "/v1/route", json!({"model": "m", "token_ids": tokens}));
    eventually(|| refusal().0, 503);
    assert_eq!(refusal().1["error"]["code"], "no_healthy_worker");
}

#[test]
fn a_release_may_tell_the_hit_that_was_delivered() {
    let service = Kvatlas::start(&[]);
    let (mut engine, tokens) = (service.join("a"), crate::engine::prompt(1, 2));
    engine.serve(&tokens);
    service.expect(&tokens, &[("a", 32)]);
    for (query, status) in
        [("cached_tokens=32", 204), ("cached_tokens=16&prompt_tokens=9", 204), ("cached=1", 400)]
    {
        let lease =
            service.call("POST", "/v1/route", json!({"model": "m", "token_ids": tokens})).1["lease"].take();
        for _ in 0..2 {
            let path = format!("/v1/leases/{}?{query}", lease.as_str().unwrap());
            assert_eq!(service.call("DELETE", &path, "").0, status);
        }
    }
    let reuse = &service.column("reuse")[0];
    assert_eq!(["exact", "too_high", "other_length", "delivered_tokens"].map(|it| &reuse[it]), [1, 1, 1, 48]);
    let status = service.call("GET", "/v1/status", "").1;
    let now = status["history"].as_array().unwrap().last().unwrap();
    assert_eq!(["routed", "compared", "predicted", "delivered"].map(|it| &now[it]), [99, 66, 64, 48]);
}

#[test]
fn a_cordoned_worker_keeps_its_blocks_and_gets_no_request() {
    let service = Kvatlas::start(&[]);
    let (mut holder, _other, tokens) = (service.join("a"), service.join("b"), crate::engine::prompt(1, 8));
    holder.serve(&tokens);
    for (cordoned, chosen) in [(true, "b"), (false, "a")] {
        service.register("a", crate::proxied::with(holder.spec(), json!({"cordoned": cordoned})));
        service.expect(&tokens, &[("a", 128)]);
        let route = || {
            service.call("POST", "/v1/route", json!({"model": "m", "token_ids": tokens})).1["worker"].take()
        };
        assert_eq!(route(), chosen);
    }
}
