//! A worker's health follows what its requests get, and its probes only where they are sure.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread::{scope, sleep};
use std::time::Duration;

use serde_json::json;

use crate::engine::prompt;
use crate::eventually;
use crate::proxied::Proxied;
use crate::stub::{Call, Stub};

const FIRST_CHUNK: &str = "data: {\"choices\":[{\"text\":\"a\"}]}\n\n";

fn failing(fail: fn(&mut Call)) -> impl Fn(&mut Call) {
    move |call| {
        if call.request.is_post() {
            fail(call)
        }
    }
}

#[test]
fn a_worker_that_fails_hangs_or_breaks_streams_loses_its_traffic() {
    let faults: [fn(&mut Call); 5] = [
        |call| call.refuse(500),
        |call| call.refuse(429),
        Call::hang_up,
        Call::hang,
        |call| call.stream(FIRST_CHUNK),
    ];
    for fault in faults {
        let fleet = Proxied::start(0, &["--answer-timeout=1s"]);
        let sick = fleet.enlist(Stub::start("sick", failing(fault)));
        let _well = fleet.enlist(Stub::well("well"));
        let prompts: Vec<_> = (0..6).map(|number| prompt(number * 2000, 64)).collect();
        prompts.iter().for_each(|prompt| fleet.cache(&sick, prompt));
        let ask = |prompt| fleet.complete(json!({"prompt": prompt, "stream": true}));
        let answers: Vec<_> = prompts.iter().map(ask).collect();
        assert_eq!(answers[3..], ["well"; 3]);
        assert_eq!(sick.take_calls().len(), 3);
        fleet.expect_metric("incidents_total{kind=\"ejection\"} 1");
        fleet.service.logged("the worker's requests fail, so it is ejected and tried again later");
    }
}

#[test]
fn an_ejected_worker_comes_back_after_one_request_that_succeeds() {
    let fleet = Proxied::start(0, &["--policy=round-robin"]);
    let sick = fleet.enlist(Stub::start("sick", failing(|call| call.refuse(500))));
    let _well = fleet.enlist(Stub::well("well"));
    eventually(
        || (fleet.complete(json!({})), fleet.row("sick")["health"].take()),
        ("well".into(), json!("ejected")),
    );
    sick.follow(|_| {});
    eventually(|| fleet.complete(json!({})), "sick");
    fleet.expect_metric("incidents_total{kind=\"readmission\"} 1");
}

#[test]
fn errors_that_every_worker_gives_eject_none_and_the_last_worker_stays() {
    let fleet = Proxied::start(0, &[]);
    let as_told = |call: &mut Call| {
        if let Some(status) = call.request.json()["status"].as_u64() {
            call.refuse(status as u16)
        }
    };
    let stubs = ["a", "b"].map(|name| fleet.enlist(Stub::start(name, as_told)));
    for status in [400, 401, 422, 429, 500] {
        (0..8).for_each(|_| assert_eq!(fleet.complete(json!({"status": status})), status.to_string()));
    }
    assert_eq!(fleet.service.column("health"), json!(["healthy", "healthy"]));
    stubs.iter().for_each(|stub| stub.follow(failing(Call::hang_up)));
    (0..8).for_each(|_| assert_eq!(fleet.complete(json!({})), "502"));
    fleet.expect_metric("incidents_total{kind=\"ejection\"} 1");
}

#[test]
fn a_lost_probe_and_a_health_check_that_waits_behind_a_prefill_are_no_outage() {
    let fleet = Proxied::start(0, &[]);
    let stub = fleet.enlist(Stub::well("a"));
    let checks = Arc::new(AtomicUsize::new(0));
    let counted = checks.clone();
    stub.follow(move |call| {
        match (call.request.path == "/health").then(|| counted.fetch_add(1, Ordering::SeqCst)) {
            Some(0) => call.hang_up(),
            Some(2) => call.refuse(503),
            Some(4) => call.hang(),
            _ => {}
        }
    });
    while checks.load(Ordering::SeqCst) < 6 {
        assert_eq!(fleet.complete(json!({})), "a");
        sleep(Duration::from_millis(100));
    }
    assert!(!fleet.service.log().contains("unhealthy"));
}

#[test]
fn requests_on_a_worker_that_goes_silent_move_or_end() {
    let fleet = Proxied::start(0, &[]);
    let lost = fleet.enlist(Stub::start("lost", |call| {
        if call.request.json()["stream"] == true {
            call.stream(FIRST_CHUNK);
        }
        failing(Call::hang)(call)
    }));
    scope(|scope| {
        let whole = scope.spawn(|| fleet.complete(json!({})));
        let stream = scope.spawn(|| fleet.ask("/v1/completions", &json!({"prompt": [1], "stream": true})).1);
        eventually(|| lost.calls.lock().unwrap().len(), 2);
        let _well = fleet.enlist(Stub::well("well"));
        lost.follow(Call::hang);
        assert_eq!(whole.join().unwrap(), "well");
        assert!(stream.join().unwrap().contains("gone silent"));
    });
}

#[test]
fn a_whole_answer_is_asked_of_another_worker_only_if_the_first_is_seen_idle() {
    // What the engine's counter of tokens adds at each look, if it has one.
    for (step, expected, runs) in [(Some(1), "slow", 1), (None, "504", 1), (Some(0), "other", 2)] {
        let fleet = Proxied::start(0, &["--answer-timeout=3s", "--load-interval=100ms"]);
        let tokens = AtomicUsize::new(0);
        let is_asked = Arc::new(AtomicBool::new(false));
        let asked = is_asked.clone();
        let slow = fleet.enlist(Stub::start("slow", move |call| match (&*call.request.path, step) {
            ("/metrics", Some(step)) => {
                // It moves at first, which shows that it can.
                let count = tokens
                    .fetch_add(if tokens.load(Ordering::SeqCst) < 3 { 1 } else { step }, Ordering::SeqCst);
                call.reply(
                    200,
                    format!("vllm:num_requests_running 0\nvllm:generation_tokens_total {count}\n"),
                );
                asked.store(count >= 3, Ordering::SeqCst);
            }
            ("/v1/completions", _) => sleep(Duration::from_secs(6)),
            _ => {}
        }));
        let other = fleet.enlist(Stub::well("other"));
        fleet.cache(&slow, &prompt(0, 64));
        eventually(|| is_asked.load(Ordering::SeqCst), step.is_some());
        assert_eq!(fleet.complete(json!({"prompt": prompt(0, 64)})), expected);
        assert_eq!(slow.take_calls().len() + other.take_calls().len(), runs);
    }
}

#[test]
fn a_worker_without_counters_whose_whole_answers_never_come_loses_its_traffic() {
    let fleet = Proxied::start(0, &["--answer-timeout=300ms", "--policy=round-robin"]);
    let _stubs = [Stub::start("hung", failing(Call::hang)), Stub::well("well")].map(|it| fleet.enlist(it));
    let timeouts = (0..10).filter(|_| fleet.complete(json!({})) == "504").count();
    assert_eq!(timeouts, 3);
}
