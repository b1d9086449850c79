//! A capture keeps what became of its requests, and `simulate` asks it what another fleet would give.

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::captures::events;
use crate::engine::prompt;
use crate::findings::{Routed, codes};
use crate::process::{Kvatlas, command};
use crate::proxied::{Proxied, chat};
use crate::verification::report;
use crate::{FIXTURES, eventually};

fn new_capture() -> (TempDir, String) {
    let folder = tempfile::tempdir().unwrap();
    let path = format!("{}/fleet.kvcap", folder.path().display());
    (folder, path)
}

#[test]
fn the_proxy_records_each_outcome_and_hits_that_were_not_delivered_are_wrong() {
    let (_folder, capture) = new_capture();
    let mut fleet = Proxied::start(1, &["--record", &capture]);
    let streamed = chat(json!({"stream": true, "stream_options": {"include_usage": true}, "max_tokens": 5}));
    for request in [
        &streamed,
        &streamed,
        &chat(json!({"max_tokens": 7})),
        &chat(json!({"stream": true, "max_tokens": 9})),
    ] {
        fleet.post(request).send().unwrap().text().unwrap();
        fleet.await_events();
    }
    for _ in 0..38 {
        fleet.servers[0].engine.lock().unwrap().forget_silently();
        fleet.post(&streamed).send().unwrap().text().unwrap();
    }
    assert_eq!(fleet.service.terminate(), Some(0));

    let lines = events(&capture);
    let [queries, outcomes] =
        ["query", "outcome"].map(|kind| Vec::from_iter(lines.iter().filter(|it| it["type"] == kind)));
    let length = queries[0]["token_ids"].as_array().unwrap().len();
    let told = |it: &&Value| {
        json!([it["prompt_tokens"], it["cached_tokens"], it["first_token_seconds"].is_number()])
    };
    let hit = (length - 1) / 16 * 16;
    let expected = json!([[length, 0, true], [length, hit, true], [length, hit, false], [null, null, true]]);
    assert_eq!(outcomes[..4].iter().map(told).collect::<Value>(), expected);
    assert_eq!([&outcomes[1]["output_tokens"], &outcomes[2]["output_tokens"]], [5, 7]);
    assert!(outcomes[3]["output_tokens"].as_u64() > Some(4) && outcomes[3]["lease"] == queries[3]["lease"]);
    assert!(outcomes[0]["first_token_seconds"].as_f64() <= outcomes[0]["end_seconds"].as_f64());

    let (code, result, _) = report(&["replay", "--check", &capture]);
    assert_eq!((code, &result["wrong"], &result["answered"]), (Some(1), &json!(38), &json!(41)), "{result}");
    assert_eq!(codes(&capture), json!(["hits_not_delivered"]));
}

#[test]
fn the_wait_in_the_queue_and_a_refusal_are_recorded() {
    let (_folder, capture) = new_capture();
    let mut service = Kvatlas::start(&["--record", &capture]);
    let _engine = service.join("a");
    let route = |first| {
        service
            .call("POST", "/v1/route", json!({"model": "m", "token_ids": prompt(first, 600), "wait": 20}))
            .1
    };
    let release = |answer: Value| {
        service.call("DELETE", &format!("/v1/leases/{}", answer["lease"].as_str().unwrap()), "")
    };
    let first = route(0);
    std::thread::scope(|scope| {
        scope.spawn(|| release(route(50_000)));
        let waited = || {
            service.call("GET", "/v1/status", "").1["queues"][0]["waiting"][0]["longest_wait_seconds"]
                .as_f64()
        };
        eventually(|| waited() > Some(0.2), true);
        let hurried = json!({"model": "m", "token_ids": prompt(90_000, 600), "wait": 0.01});
        assert_eq!(service.call("POST", "/v1/route", hurried).0, 429);
        release(first);
    });
    assert_eq!(service.terminate(), Some(0));
    let waits: Vec<_> = events(&capture).iter().filter_map(|it| it["wait_seconds"].as_f64()).collect();
    assert!(matches!(waits[..], [0.0, wait] if wait > 0.2), "{waits:?}");
    let recorded = report(&["simulate", &capture, "--policy=default"]).1["recorded"].take();
    assert!(
        recorded["policy"] == "default"
            && recorded["caveats"].to_string().contains("1 attempts were refused"),
        "{recorded}"
    );
}

#[test]
fn simulate_takes_the_fleet_from_a_capture_and_predicts_a_larger_one() {
    let (folder, capture) = new_capture();
    let mut fleet = Routed::start(2, 160, &["--record", &capture]);
    fleet.service.expect(&prompt(0, 20), &[]);
    let measured = fleet.take_turns(5);
    assert_eq!(fleet.service.terminate(), Some(0));
    assert_eq!(codes(&capture), json!(["thrashing"]));

    // These engines answer at once, and their events are there before the next request.
    let result = report(&["simulate", &capture, "--event-delay=0s"]).1;
    let recorded = &result["recorded"];
    let facts = json!([
        result["requests"],
        recorded["workers"],
        recorded["cache_tokens"],
        recorded["block_size"],
        recorded["policy"]
    ]);
    assert_eq!(facts, json!([140, 2, 2560, 16, "no-queue"]));
    let hit_rate = |it: &Value| it["hit_rate"].as_f64().unwrap();
    assert!(measured < 0.1 && (hit_rate(&recorded["measured"]) - measured).abs() < 1e-9, "{recorded}");
    assert!((hit_rate(&recorded["simulated"]) - measured).abs() < 0.05, "{recorded}");
    for (larger, workers, blocks) in
        [(&result["cache_sizes"][1], 2, 320), (&result["worker_counts"][2], 4, 160)]
    {
        assert_eq!((&larger["workers"], &larger["cache_tokens"]), (&json!(workers), &json!(blocks * 16)));
        let real = Routed::start(workers, blocks, &[]).take_turns(5);
        assert!(
            real > 0.5 && (hit_rate(&larger["policies"]["no-queue"]) - real).abs() < 0.1,
            "{real}: {larger}"
        );
    }

    let page = folder.path().join("report.html");
    let output = command(&["simulate", &capture, "--report", page.to_str().unwrap()]).output().unwrap();
    for text in [String::from_utf8(output.stdout).unwrap(), std::fs::read_to_string(page).unwrap()] {
        let places = [
            "The smallest fleet",
            "The recorded fleet: 2 workers of 2,560",
            "measured<",
            "What other fleets",
            "pooled cache",
        ];
        let places = places.map(|words| text.find(words).or(text.find(&words.replace('<', " "))));
        assert!(places[0].is_some() && places.is_sorted(), "{text}");
    }
    assert!(report(&["simulate", &capture, "--model=other"]).2.contains(r#"but for ["m"]"#));
}

#[test]
fn an_engines_trace_and_the_first_formats_capture_are_simulated_with_what_they_tell() {
    let trace = format!("{FIXTURES}/traces/plain/vllm-0.35.0-basic.jsonl");
    let recorded = report(&["simulate", &trace, "--policy=default"]).1["recorded"].take();
    let [measured, simulated] =
        ["measured", "simulated"].map(|it| recorded[it]["hit_rate"].as_f64().unwrap());
    assert!(recorded["workers"] == 1 && measured > 0.1 && (measured - simulated).abs() < 0.1, "{recorded}");
    assert!(recorded["caveats"].to_string().contains("give --prefill-rate"));

    let result = report(&["simulate", &format!("{FIXTURES}/captures/v1.kvcap")]).1;
    assert_eq!(
        (&result["requests"], &result["recorded"]["measured"]["ttft_mean"]),
        (&json!(1), &Value::Null)
    );
}

#[test]
fn a_worker_that_restarted_is_one_worker_also_across_recordings() {
    let (_folder, capture) = new_capture();
    for _ in 0..2 {
        let mut service = Kvatlas::start(&["--record", &capture]);
        for first in [0, 1000] {
            let mut engine = service.join("a");
            engine.serve(&prompt(first, 2));
            service.expect(&prompt(first, 2), &[("a", 32)]);
        }
        assert_eq!(service.terminate(), Some(0));
    }
    let streams = report(&["inspect", &capture]).1["streams"].take();
    let facts = |it: &Value| json!([it["worker"], it["restarts"], it["stored_blocks"]]);
    assert_eq!(streams.as_array().unwrap().iter().map(facts).collect::<Value>(), json!([["a", 3, 8]]));
}
