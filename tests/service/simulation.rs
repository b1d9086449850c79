//! `kvatlas simulate`.

use std::process::Command;

use serde_json::{Value, json};

use crate::FIXTURES;
use crate::proxied::with;
use crate::verification::{BASIC, file_of, report};

fn request(milliseconds: u64, ids: &[u64]) -> Value {
    json!({"timestamp": milliseconds, "input_length": 512 * ids.len() + 1, "output_length": 5, "hash_ids": ids})
}

fn simulate(requests: &[Value], flags: &[&str]) -> (Option<i32>, Value, String) {
    report(&[&["simulate", file_of(requests).path().to_str().unwrap()], flags].concat())
}

#[track_caller]
fn assert_near(value: &Value, expected: f64) {
    assert!((value.as_f64().unwrap() - expected).abs() < 1e-6, "{value} is not {expected}");
}

#[test]
fn the_timing_model_is_the_documented_one() {
    let requests = [request(0, &[1, 2]), request(0, &[1, 3])];
    let flags = ["--workers=1", "--prefill-rate=1000", "--context-token-time=1us"];
    let result = simulate(&requests, &flags).1;
    assert_near(&result["pooled_hit_rate"], 512.0 / 2050.0);
    assert_eq!(result["policies"].as_object().unwrap().len(), 12);
    // One step prefills both, and four more decode both.
    for outcome in result["policies"].as_object().unwrap().values() {
        assert_near(&outcome["hit_rate"], 512.0 / 2050.0);
        assert_near(&outcome["ttft_mean"], 1.025 + 0.513);
        assert_near(&outcome["latency_mean"], 1.025 + 0.513 + 4.0 * (0.025 + 2.0 * 1026e-6));
    }
    // In steps of 1,025 tokens the second is prefilled beside the first one's decoding.
    let outcome =
        simulate(&requests, &[&flags[..], &["--step-tokens=1025"]].concat()).1["policies"]["default"].take();
    assert_near(&outcome["ttft_p50"], 1.025);
    assert_near(&outcome["ttft_max"], 1.025 + 0.513 + 0.025 + 1026e-6);
}

fn on_one_worker(requests: &[Value], flags: &[&str]) -> Value {
    simulate(requests, &[&["--workers=1", "--policy=default"], flags].concat()).1["policies"]["default"]
        .take()
}

#[test]
fn running_requests_pin_their_blocks_and_are_preempted_when_they_outgrow_the_cache() {
    let long = |id| with(request(0, &[id, id + 1]), json!({"output_length": 600}));
    let outcome = |cache| on_one_worker(&[long(1), long(3)], &[cache]);
    let [waiting, preempting, roomy] =
        ["--cache-tokens=1536", "--cache-tokens=2560", "--cache-tokens=3072"].map(outcome);
    assert!(waiting["ttft_max"].as_f64() > Some(15.0) && preempting["ttft_max"].as_f64() < Some(1.0));
    assert_eq!([&waiting, &preempting, &roomy].map(|it| &it["preemptions"]), [0, 1, 0]);
    assert!(preempting["latency_mean"].as_f64() > roomy["latency_mean"].as_f64());
}

#[test]
fn an_offload_tier_keeps_what_the_gpu_evicts_and_the_index_knows_it() {
    let requests: Vec<_> = (0..80).map(|n| request(n * 10_000, &[n % 8 * 2, n % 8 * 2 + 1])).collect();
    let hit_rate = |more: &[&str]| {
        let flags = [&["--workers=4", "--policy=default", "--cache-tokens=1024"], more].concat();
        simulate(&requests, &flags).1["policies"]["default"]["hit_rate"].as_f64().unwrap()
    };
    assert!(hit_rate(&[]) < 0.5 && (hit_rate(&["--offload-tokens=1M"]) - 0.9 * 1024.0 / 1025.0).abs() < 1e-6);
}

fn session() -> Value {
    let turn = |blocks: u64, pause| json!({"in": blocks * 64 + 1, "out": 64, "hash_ids": Vec::from_iter(1..=blocks), "think_time": pause});
    json!({"block_size": 64, "requests": [turn(10, 0), {"type": "subagent", "requests": []}, turn(12, 500)]})
}

#[test]
fn a_user_waits_for_each_answer_and_pause_and_its_reply_is_cached() {
    let flags = ["--users=1", "--duration=1000s", "--max-pause=10s", "--context-token-time=0s"];
    let outcome = on_one_worker(&[session()], &flags);
    // The second turn hits the first one's prompt and reply, and no playing of the session hits another.
    assert!((outcome["hit_rate"].as_f64().unwrap() - 704.0 / (641.0 + 769.0)).abs() < 0.01, "{outcome}");
    let seconds = 10.0 + 2.0 * 63.0 * 0.025 + (641.0 + 65.0) / 7000.0;
    assert!((0.89..=1.0).contains(&(outcome["turns"].as_f64().unwrap() * seconds / 2.0)), "{outcome}");
    assert_eq!(outcome["goodput"], outcome["turns"]);
    assert_eq!(on_one_worker(&[session()], &[&flags[..], &["--ttft-target=1ms"]].concat())["goodput"], 0.0);
    assert!(simulate(&[session()], &[]).2.contains("give --users"));
    assert!(simulate(&[request(0, &[1])], &["--users=1"]).2.contains("line 1: it is not a session"));
}

#[test]
fn too_many_users_make_the_caches_thrash_unless_sessions_are_admitted() {
    let folder = tempfile::tempdir().unwrap();
    let page = folder.path().join("report.html");
    let fleet =
        ["--workers=2", "--cache-tokens=200k", "--duration=15m", "--policy=llm-d,llm-d-thunder-agent"];
    let traffic = ["simulate", "--workload=agents", "--users=8,60", "--report", page.to_str().unwrap()];
    let result = report(&[&traffic[..], &fleet].concat()).1;
    let figure =
        |at: usize, policy, name| result["user_counts"][at]["policies"][policy][name].as_f64().unwrap();
    assert!(figure(1, "llm-d", "hit_rate") < 0.6 * figure(0, "llm-d", "hit_rate"), "{result}");
    assert!(figure(1, "llm-d-thunder-agent", "turns") > 1.1 * figure(1, "llm-d", "turns"), "{result}");
    assert!(std::fs::read_to_string(page).unwrap().contains("Goodput, by the number of users"));
}

fn agents(flags: &[&str]) -> Value {
    let fleet = ["simulate", "--workload=coding", "--workers=2", "--cache-tokens=500k", "--duration=20m"];
    report(&[&fleet[..], &["--policy=default,no-queue"], flags].concat()).1["policies"].take()
}

fn gain(policies: &Value, name: &str) -> f64 {
    policies["default"][name].as_f64().unwrap() / policies["no-queue"][name].as_f64().unwrap()
}

#[test]
fn the_queue_finishes_more_turns_of_too_many_agents_also_with_replicas() {
    for replicas in [&[][..], &["--replicas=3"], &["--replicas=3", "--share-leases"]] {
        let policies = agents(&[&["--users=36"], replicas].concat());
        assert!(
            gain(&policies, "turns") > 1.3 && gain(&policies, "goodput") > 1.6,
            "{replicas:?}: {policies}"
        );
        assert!(policies["default"]["ttft_max"].as_f64() < Some(180.0), "{policies}");
    }
    let policies = agents(&["--users=36", "--queue=off"]);
    assert_eq!(policies["default"], policies["no-queue"]);
}

#[test]
fn the_queue_notices_histories_that_are_lost_only_while_their_requests_wait() {
    let policies = agents(&["--users=36", "--max-pause=10ms"]);
    assert!(gain(&policies, "turns") > 1.3, "{policies}");
}

/// Each history is whole when its session returns, and is evicted by those that wait before it in the engine.
#[test]
fn sessions_are_held_although_they_return_with_their_histories() {
    let turn = |blocks: u64| json!({"in": 32 * blocks + 1, "out": 4, "hash_ids": Vec::from_iter(0..blocks), "think_time": 0.5});
    let session = [json!({"block_size": 32, "requests": Vec::from_iter((18..32).map(turn))})];
    let fleet =
        "--workers=2 --cache-tokens=2976 --step-tokens=256 --prefill-rate=245 --output-token-time=60ms";
    for seed in 0..4 {
        let flags = format!("{fleet} --users=14 --duration=5m --policy=default --seed={seed}");
        let result = simulate(&session, &Vec::from_iter(flags.split(' '))).1;
        assert!(result["policies"]["default"]["hit_rate"].as_f64().unwrap() > 0.6, "{result}");
    }
}

#[test]
fn affinity_alone_gets_nine_tenths_of_the_hits_and_keeps_the_queues_gain() {
    let simulate = |flags: &[&str]| {
        let policies =
            ["simulate", "--workers=4", "--cache-tokens=500k", "--policy=default,no-queue,affinity-only"];
        let policies = report(&[&policies[..], flags].concat()).1["policies"].take();
        move |policy: &str, name: &str| policies[policy][name].as_f64().unwrap()
    };
    for workload in ["--workload=chats", "--workload=agents"] {
        let figure = simulate(&[workload, "--load=0.5"]);
        assert!(figure("affinity-only", "hit_rate") > 0.9 * figure("default", "hit_rate"), "{workload}");
    }
    let figure = simulate(&["--workload=coding", "--users=72", "--duration=15m"]);
    assert!(figure("affinity-only", "hit_rate") > 0.9 * figure("default", "hit_rate"));
    assert!(figure("affinity-only", "turns") > 1.3 * figure("no-queue", "turns"));
}

#[test]
fn the_queue_holds_no_session_back_that_has_room_or_seldom_returns() {
    for flags in [&["--users=8"][..], &["--users=36", "--offload-tokens=4M"]] {
        let policies = agents(flags);
        assert!(
            gain(&policies, "ttft_mean") < 1.1 && gain(&policies, "ttft_max") < 2.0,
            "{flags:?}: {policies}"
        );
    }
    let chats =
        ["simulate", "--workload=chats", "--cache-tokens=300k", "--load=0.7", "--policy=default,no-queue"];
    assert!(gain(&report(&chats).1["policies"], "ttft_mean") < 1.02);
}

#[test]
fn traces_are_read_as_people_export_them() {
    let folder = tempfile::tempdir().unwrap();
    let run = |name: &str, text: &str, flags: &[&str]| {
        let path = folder.path().join(name);
        if !text.is_empty() {
            std::fs::write(&path, text).unwrap();
        }
        report(&[&["simulate", path.to_str().unwrap(), "--policy=default"], flags].concat())
    };
    let clean = simulate(&[request(0, &[1, 2]), request(900, &[1, 3])], &["--policy=default"]).1;
    let first =
        r#"{"timestamp": "0", "input_length": 1025.0, "output_length": " 5", "hash_ids": [1.0, "2"]}"#;
    let second = request(900, &[1, 3]);
    for text in [format!("{first}\n{second}\n"), format!("\u{feff} [\r\n{first},\r\n{second:#}]\n")] {
        assert_eq!(run("trace", &text, &[]).1, clean);
    }
    for (text, words) in [
        (
            format!("[{second},{}]", first.replace("1025.0", "1025.5")),
            "record 2: `input_length`: it is not a whole number",
        ),
        (
            first.replace("1025.0", "\"1,025\""),
            "line 1: `input_length`: it is a text that is not a plain number",
        ),
        (format!("[{second},"), "record 2: EOF"),
    ] {
        let errors = run("trace", &text, &[]).2;
        assert!(errors.contains(words), "{errors}");
    }

    std::fs::create_dir(folder.path().join("sessions")).unwrap();
    std::fs::write(folder.path().join("sessions/LICENSE"), "free").unwrap();
    let users = ["--users=2", "--duration=5m"];
    let alone = run("sessions/one.json", &session().to_string(), &users).1;
    let packed = Command::new("tar").args(["-czf", "all.tar.gz", "sessions"]).current_dir(&folder).status();
    assert!(packed.unwrap().success() && alone["policies"]["default"]["turns"].as_f64() > Some(0.0));
    assert_eq!([run("sessions", "", &users).1, run("all.tar.gz", "", &users).1], [alone.clone(), alone]);
}

#[test]
fn a_policy_knows_of_a_block_only_when_its_event_has_arrived() {
    let requests: Vec<_> = (0..40).map(|n| request(n * 10_000, &[n / 2])).collect();
    let hit_rate = |delay| {
        simulate(&requests, &["--policy=default", delay]).1["policies"]["default"]["hit_rate"].as_f64()
    };
    assert!(hit_rate("--event-delay=1s") > Some(0.49) && hit_rate("--event-delay=20s") < Some(0.25));
}

#[test]
fn the_default_policy_keeps_its_lead_on_generated_traffic() {
    let result = report(&["simulate", "--workload=documents", "--policy=default,dynamo,lmetric"]).1;
    let figure = |policy: &str, name: &str| result["policies"][policy][name].as_f64().unwrap();
    assert!(figure("default", "hit_rate") > 0.93 * result["pooled_hit_rate"].as_f64().unwrap(), "{result}");
    assert!(
        figure("default", "ttft_mean")
            < figure("lmetric", "ttft_mean").min(0.8 * figure("dynamo", "ttft_mean")),
        "{result}"
    );
}

#[test]
fn a_captures_queries_compare_cache_sizes_in_a_report_that_stands_alone() {
    let folder = tempfile::tempdir().unwrap();
    let (trace, page) = (folder.path().join("<script>.jsonl"), folder.path().join("report.html"));
    std::fs::copy(format!("{FIXTURES}/traces/{BASIC}.jsonl"), &trace).unwrap();
    let (trace, page) = (trace.to_str().unwrap(), page.to_str().unwrap());
    let sizes = report(&["simulate", trace, "--workers=2", "--cache-tokens=64,1k", "--report", page]).1["cache_sizes"].take();
    assert!(sizes[0]["pooled_hit_rate"].as_f64() < sizes[1]["pooled_hit_rate"].as_f64(), "{sizes}");
    let html = std::fs::read_to_string(page).unwrap();
    assert!(html.contains("Mean TTFT, by the tokens in each cache") && html.contains("&lt;script&gt;.jsonl"));
    assert!(["<script", "http", "NaN", "inf"].iter().all(|word| !html.contains(word)));
    assert!(report(&["simulate", trace, "--report", trace]).2.contains("is the trace"));
    let link = folder.path().join("link");
    std::os::unix::fs::symlink("/proc/self/fd/1", &link).unwrap();
    assert!(report(&["simulate", trace, "--report", link.to_str().unwrap()]).2.contains("is not a file"));
}

#[test]
fn a_report_opens_with_the_smallest_fleet_and_marks_the_best_the_overloaded_and_the_baselines() {
    let folder = tempfile::tempdir().unwrap();
    let page = folder.path().join("report.html");
    // A request takes a worker for a second, and 3.3 come in each.
    let requests: Vec<_> = (0..300).map(|n| request(n * 300, &[2 * n, 2 * n + 1])).collect();
    let run = |more: &[&str]| {
        let flags = ["--prefill-rate=1025", "--policy=default,dynamo", "--report", page.to_str().unwrap()];
        (simulate(&requests, &[&flags, more].concat()).1, std::fs::read_to_string(&page).unwrap())
    };
    let (result, html) = run(&["--workers=2,3,4"]);
    let overloaded = |it: &Value| it["policies"]["default"]["overloaded"].clone();
    assert_eq!(
        result["worker_counts"].as_array().unwrap().iter().map(overloaded).collect::<Value>(),
        json!([true, true, false])
    );
    assert_eq!(result["smallest_fleets"][0]["workers"], 4);
    let answer = "</h1>\n<section id='answer'><p>The smallest fleet that meets the target is 4 workers of 1,000,000 tokens. \
        Run kvatlas serve with its default settings";
    for words in [answer, "default<small>overloaded<", "dynamo<small>overloaded, baseline<", "<td><strong>"] {
        assert!(html.contains(words), "{words}");
    }
    assert!(
        run(&["--workers=9", "--queue=off"])
            .1
            .contains("is 4 workers of 1,000,000 tokens. Run kvatlas serve with --queue off")
    );
    let (result, html) = run(&["--workers=1", "--ttft-target=0.5s"]);
    assert!(
        result["smallest_fleets"][0]["workers"].is_null() && html.contains("No fleet of up to 16 workers")
    );
}

#[test]
fn a_trace_that_cannot_be_simulated_is_refused_with_its_line() {
    let mismatched = json!({"timestamp": 9, "input_length": 9000, "output_length": 1, "hash_ids": [1]});
    for (second, words) in [(request(1, &[1]), "line 2: `timestamp`"), (mismatched, "--tokens-per-id")] {
        let (code, _, errors) = simulate(&[request(5, &[1]), second], &[]);
        assert!(code == Some(2) && errors.contains(words), "{errors}");
    }
}
