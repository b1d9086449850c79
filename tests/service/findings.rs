//! Findings describe the present, and miss no outage.

use serde_json::{Value, json};

use crate::discovery::{Routes, vllm_rank};
use crate::engine::{Engine, prompt};
use crate::eventually;
use crate::process::{Kvatlas, command};
use crate::proxied::{Proxied, with};
use crate::stub::{Call, Stub};
use crate::verification::{file_of, report};

pub(crate) fn findings(target: &str) -> Vec<Value> {
    let (code, mut result, errors) = report(&["doctor", target]);
    let findings: Vec<Value> = serde_json::from_value(result["findings"].take()).expect(&errors);
    assert_eq!(code, Some(i32::from(!findings.is_empty())));
    findings
}

pub(crate) fn codes(target: &str) -> Value {
    findings(target).iter().map(|it| it["code"].clone()).collect()
}

fn fail_requests(call: &mut Call) {
    if call.request.is_post() {
        call.refuse(500)
    }
}

fn first(target: &str) -> Value {
    findings(target).first().map_or(Value::Null, |it| json!([it["code"], it["worker"], it["severity"]]))
}

/// Workers behind the routing API, whose engines take their time only when they are told to.
pub(crate) struct Routed {
    pub(crate) service: Kvatlas,
    engines: Vec<Engine>,
}

impl Routed {
    pub(crate) fn start(workers: usize, blocks: usize, flags: &[&str]) -> Self {
        let service = Kvatlas::start(flags);
        let join = |number: usize| {
            let engine = Engine::with_blocks(blocks);
            service.register(&format!("{number:03}"), engine.spec());
            engine.await_subscriber();
            engine
        };
        Self { engines: (0..workers).map(join).collect(), service }
    }

    /// Returns the hit. `told` is what the engine claims in its place.
    pub(crate) fn serve(&mut self, tokens: &[u32], told: Option<usize>) -> usize {
        let answer = self.service.call("POST", "/v1/route", json!({"model": "m", "token_ids": tokens})).1;
        let number: usize = answer["worker"].as_str().unwrap().parse().unwrap();
        let engine = &mut self.engines[number];
        let hit = engine.cached_tokens(tokens);
        if told.is_none() {
            engine.serve(tokens);
            eventually(|| self.service.column("last_seq")[number].take(), json!(engine.last_seq()));
        }
        let lease = format!("/v1/leases/{}", answer["lease"].as_str().unwrap());
        assert_eq!(self.service.call("POST", &format!("{lease}/first-token"), "").0, 204);
        let usage = format!(
            "cached_tokens={}&prompt_tokens={}&completion_tokens=1",
            told.unwrap_or(hit),
            tokens.len()
        );
        assert_eq!(self.service.call("DELETE", &format!("{lease}?{usage}"), "").0, 204);
        hit
    }

    /// 28 users send the same 20 blocks in each round. Returns the hit rate.
    pub(crate) fn take_turns(&mut self, rounds: u32) -> f64 {
        let hits: usize = (0..28 * rounds).map(|turn| self.serve(&prompt(turn % 28 * 1000, 20), None)).sum();
        hits as f64 / f64::from(28 * rounds * 321)
    }
}

#[test]
fn of_200_workers_the_one_that_is_ill_is_named_first_and_repeats_are_grouped() {
    let (service, engine) = (Kvatlas::start(&[]), Engine::start());
    let [well, ill] = ["well", "ill"].map(Stub::well);
    let register = |name: &str, url: &str| {
        service.register(name, json!({"model": "m", "events": engine.events, "url": url}))
    };
    (0..199).for_each(|number| register(&format!("w{number:03}"), &well.url));
    register("x", &ill.url);
    eventually(|| service.column("health"), json!(vec!["healthy"; 200]));
    eventually(|| codes(&service.url), json!(vec!["no_replay"; 200]));

    ill.follow(|call| call.refuse(503));
    eventually(|| first(&service.url), json!(["unhealthy", "x", "outage"]));
    let problems = service.call("GET", "/v1/status", "").1["problems"].take();
    assert_eq!((&problems[1]["workers"][198], &problems[2]), (&json!("w198"), &Value::Null));
    let text = String::from_utf8(command(&["doctor", &service.url]).output().unwrap().stdout).unwrap();
    assert!(
        text.starts_with("unhealthy on \"x\" (outage)\n  Cause: since 2") && text.contains("503"),
        "{text}"
    );
    assert!(text.contains("no_replay on 199 workers") && text.lines().count() < 12, "{text}");

    ill.follow(|_| {});
    eventually(|| first(&service.url), json!(["no_replay", "w000", "advice"]));
}

#[test]
fn a_good_past_hides_no_misses_and_a_finding_ends_with_them() {
    // With 20 workers, none has enough requests for a finding of its own.
    for (workers, named) in [(1, json!("000")), (20, Value::Null)] {
        let (mut fleet, tokens) = (Routed::start(workers, 64, &["--policy=round-robin"]), prompt(0, 10));
        (0..workers).for_each(|_| assert_eq!(fleet.serve(&tokens, None), 0));
        let mut deliver = |hit, times| {
            (0..times).for_each(|_| assert_eq!(fleet.serve(&tokens, Some(hit)), 160));
            (
                first(&fleet.service.url),
                fleet.service.call("GET", "/v1/status", "").1["recent"]["delivered_tokens"] == 0,
            )
        };
        assert_eq!(deliver(160, 1000), (Value::Null, false));
        assert_eq!(deliver(0, 200), (json!(["hits_not_delivered", named, "degraded"]), true));
        assert_eq!(deliver(160, 1000), (Value::Null, false));
    }
}

#[test]
fn an_engine_that_dies_is_down_since_then_and_cannot_be_scored() {
    let (service, routes, mut engine) = (Kvatlas::start(&[]), Routes::serve(), Engine::start());
    routes.set("/health", "".into());
    routes.set("/v1/models", json!({"data": [{"id": "m"}]}));
    routes.set("/kv_event_sources", json!({"0": vllm_rank(&engine)}));
    service.register("a", json!({"url": routes.url}));
    engine.await_subscriber();
    engine.serve(&prompt(0, 2));
    service.expect(&prompt(0, 2), &[("a", 32)]);
    let is_blind = || {
        let answer = service.call("POST", "/v1/score", json!({"model": "m", "token_ids": prompt(500, 2)})).1;
        answer["no_worker_scored"] == true
    };
    eventually(|| service.column("health"), json!(["healthy"]));
    assert!(findings(&service.url).is_empty() && !is_blind());

    let now = || humantime::format_rfc3339_seconds(std::time::SystemTime::now()).to_string();
    let before = now();
    routes.close();
    drop(engine);
    eventually(|| codes(&service.url), json!(["down", "no_healthy_worker"]));
    eventually(
        || findings(&service.url)[0]["cause"].to_string().contains("its event socket has closed, and asking"),
        true,
    );
    let since = findings(&service.url)[0]["since"].as_str().unwrap().to_owned();
    assert!(before <= since && since <= now() && is_blind(), "{since}");
    let asked = file_of(&[json!(prompt(0, 2))]);
    let found = report(&["doctor", &service.url, "--prompt", asked.path().to_str().unwrap()]).1;
    assert_eq!(found["findings"][2]["code"], "not_scored");
}

#[test]
fn a_worker_that_is_ejected_cordoned_or_never_answers_is_a_finding() {
    let fleet = Proxied::start(0, &["--policy=round-robin"]);
    let url = &fleet.service.url;
    let sick = fleet.enlist(Stub::start("sick", fail_requests));
    let _well = fleet.enlist(Stub::well("well"));
    eventually(
        || (fleet.complete(json!({})), first(url)),
        ("well".into(), json!(["ejected", "sick", "outage"])),
    );
    sick.follow(|_| {});
    eventually(|| (fleet.complete(json!({})), first(url)), ("sick".into(), Value::Null));

    let spec = sick.engine.lock().unwrap().spec();
    fleet.service.register("sick", with(spec.clone(), json!({"url": sick.url, "cordoned": true})));
    sick.follow(|call| call.refuse(503));
    fleet.expect_metric("incidents_total{kind=\"outage\"} 1");
    assert_eq!(codes(url), json!(["cordoned"]));
    fleet.service.register("sick", with(spec, json!({"url": "http://127.0.0.1:1"})));
    eventually(|| codes(url), json!(["url_unanswered"]));
}

#[test]
fn the_last_worker_is_not_ejected_but_its_failing_requests_are_a_finding() {
    let fleet = Proxied::start(0, &[]);
    let only = fleet.enlist(Stub::start("only", fail_requests));
    (0..3).for_each(|_| assert_eq!(fleet.complete(json!({})), "500"));
    eventually(|| first(&fleet.service.url), json!(["requests_fail", "only", "outage"]));
    only.follow(|_| {});
    assert_eq!(fleet.complete(json!({})), "only");
    eventually(|| codes(&fleet.service.url), json!([]));
}

#[test]
fn lost_blocks_are_not_taken_for_a_small_cache_and_their_finding_ends_when_it_has_turned_over() {
    let mut fleet = Routed::start(1, 1000, &[]);
    let fill = |fleet: &mut Routed, first: u32| {
        (first..first + 60).for_each(|user| assert_eq!(fleet.serve(&prompt(user * 1000, 20), None), 0))
    };
    fill(&mut fleet, 100);
    fleet.take_turns(1);
    eventually(|| fleet.service.column("capacity_tokens"), json!([16_000]));
    assert_eq!(fleet.service.call("DELETE", "/v1/workers/000/blocks", "").0, 204);
    assert_eq!(fleet.serve(&prompt(900_000, 3), None), 0);
    eventually(|| fleet.service.column("capacity_tokens"), json!([null]));
    fleet.take_turns(1);
    assert_eq!(codes(&fleet.service.url), json!(["gaps", "hits_not_predicted"]));
    fill(&mut fleet, 200);
    fill(&mut fleet, 300);
    eventually(|| codes(&fleet.service.url), json!([]));
}

#[test]
fn caches_that_are_too_small_are_thrashing_and_the_size_that_is_named_ends_it() {
    for policy in ["--policy=default", "--policy=least-load"] {
        let mut fleet = Routed::start(2, 96, &[policy]);
        assert_eq!(fleet.take_turns(3), 0.0);
        eventually(|| codes(&fleet.service.url), json!(["thrashing"]));
        let fix = findings(&fleet.service.url)[0]["fix"].as_str().unwrap().to_owned();
        let numbers: Vec<usize> = fix.split(' ').filter_map(|word| word.parse().ok()).collect();
        let [tokens, workers, 2] = numbers[..] else { panic!("{fix}") };
        assert!(tokens < 28 * 321 && workers * 96 < 2 * 28 * 20, "{fix}");
        for (workers, blocks) in [(2, tokens / 16), (workers, 96)] {
            let mut larger = Routed::start(workers, blocks, &[]);
            larger.take_turns(2);
            assert!(larger.take_turns(1) > 0.9 && findings(&larger.service.url).is_empty(), "{fix}");
        }
        // The finding ends when most of the users leave.
        (0..120).for_each(|turn| assert!(fleet.serve(&prompt(turn % 2 * 1000, 20), None) <= 320));
        assert_eq!(codes(&fleet.service.url), json!([]));
    }
}

#[test]
fn an_unreadable_batch_is_no_finding_once_many_have_been_read() {
    let service = Kvatlas::start(&[]);
    let mut engine = service.join("a");
    engine.publish(json!([{"type": "NewKind"}]));
    eventually(|| codes(&service.url), json!(["unknown_layout"]));
    (0..200).for_each(|_| engine.serve(&[]));
    eventually(|| codes(&service.url), json!([]));
}
