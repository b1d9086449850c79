//! `kvatlas simulate`.

use serde_json::{Value, json};

use crate::FIXTURES;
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
    let result = simulate(&requests, &["--workers=1", "--prefill-rate=1000"]).1;
    assert_near(&result["pooled_hit_rate"], 512.0 / 2050.0);
    assert_eq!(result["policies"].as_object().unwrap().len(), 8);
    for outcome in result["policies"].as_object().unwrap().values() {
        assert_near(&outcome["hit_rate"], 512.0 / 2050.0);
        assert_near(&outcome["ttft_p99"], 1.025 + 0.513);
        assert_near(&outcome["ttft_mean"], 1.025 + 0.513 / 2.0);
        assert_near(&outcome["latency_mean"], 1.025 + 0.513 / 2.0 + 4.0 * 0.025);
    }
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
    assert!(html.matches("<svg").count() == 9 && html.contains("&lt;script&gt;.jsonl"));
    assert!(["<script", "http", "NaN", "inf"].iter().all(|word| !html.contains(word)));
    assert!(report(&["simulate", trace, "--report", trace]).2.contains("is the trace"));
    let link = folder.path().join("link");
    std::os::unix::fs::symlink("/proc/self/fd/1", &link).unwrap();
    assert!(report(&["simulate", trace, "--report", link.to_str().unwrap()]).2.contains("is not a file"));
}

#[test]
fn a_trace_that_cannot_be_simulated_is_refused_with_its_line() {
    let mismatched = json!({"timestamp": 9, "input_length": 9000, "output_length": 1, "hash_ids": [1]});
    for (second, words) in [(request(1, &[1]), "line 2: `timestamp`"), (mismatched, "--tokens-per-id")] {
        let (code, _, errors) = simulate(&[request(5, &[1]), second], &[]);
        assert!(code == Some(2) && errors.contains(words), "{errors}");
    }
}
