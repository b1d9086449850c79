//! `record`, `inspect` and `replay`.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};

use crate::engine::{Engine, prompt};
use crate::process::{Background, Kvatlas, command};
use crate::routing::route;
use crate::verification::{BASIC, file_of, report, trace};
use crate::{FIXTURES, PATIENCE, eventually};

pub(crate) fn events(capture: &str) -> Vec<Value> {
    let output = command(&["inspect", "--events", capture]).output().unwrap().stdout;
    output.lines().map(|line| serde_json::from_str(&line.unwrap()).unwrap()).collect()
}

/// With the first stream's sockets.
fn publish(path: &str, delay: &str) -> (Background, Value) {
    let flags = ["--publish=tcp://127.0.0.1:0", "--speed=max", delay, "--linger=1m", "--json"];
    let mut replay = Background::spawn(command(&["replay", path]).args(flags).stdout(Stdio::piped()));
    let first = BufReader::new(replay.0.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    (replay, serde_json::from_str::<Value>(&first).unwrap()["streams"][0].take())
}

/// Two workers, with a repaired gap, a lost one, a restart and a removal. Returns the queries made.
fn record_a_fleet(capture: &str) -> usize {
    let mut service = Kvatlas::start(&["--record", capture]);
    let (mut a, mut b) = (service.join("a"), service.join("b"));
    let (short, long) = (prompt(0, 2), prompt(0, 4));
    a.serve(&short);
    b.serve(&short);
    b.serve_unheard(&long);
    b.serve(&[]);
    service.expect(&long, &[("b", 64), ("a", 32)]);
    assert_eq!(route(&service, &long)["worker"], "b");
    a.serve(&prompt(1000, 8));
    service.expect(&long, &[("b", 64)]);
    (0..5).for_each(|_| b.serve_unheard(&[]));
    b.serve(&prompt(2000, 2));
    service.expect(&prompt(2000, 2), &[("b", 32)]);
    service.expect(&long, &[]);
    assert_eq!(service.call("DELETE", "/v1/workers/a/blocks", "").0, 204);
    service.expect(&prompt(1000, 8), &[]);
    let metrics = service.metrics();
    let scored = metrics.lines().find_map(|line| line.strip_prefix("kvatlas_score_seconds_count ")).unwrap();
    assert_eq!(service.terminate(), Some(0));
    scored.parse::<usize>().unwrap() + 1
}

#[test]
fn the_engines_traces_replay_without_a_wrong_answer() {
    for (folder, expected) in [("plain", 3470), ("hybrid", 1237), ("rehash", 282)] {
        let mut queries = 0;
        for file in std::fs::read_dir(format!("{FIXTURES}/traces/{folder}")).unwrap() {
            let (code, result, errors) =
                report(&["replay", "--check", file.unwrap().path().to_str().unwrap()]);
            assert_eq!(
                (code, &result["wrong"], &result["inexact"]),
                (Some(0), &json!(0), &json!(0)),
                "{result} {errors}"
            );
            queries += result["queries"].as_u64().unwrap();
        }
        assert_eq!(queries, expected);
    }
}

#[test]
fn a_wrong_answer_is_a_finding_with_its_line() {
    for change in [16, -16] {
        let mut lines = trace(BASIC);
        let at = lines.iter().position(|line| line["cached_tokens"].as_i64() >= Some(16)).unwrap();
        lines[at]["cached_tokens"] = (lines[at]["cached_tokens"].as_i64().unwrap() + change).into();
        let (code, result, _) = report(&["replay", "--check", file_of(&lines).path().to_str().unwrap()]);
        assert_eq!((code, &result["wrong"]), (Some(1), &json!(1)));
        assert!(result["examples"][0]["place"].as_str().unwrap().ends_with(&format!("line {}", at + 1)));
    }
    let messages: Vec<_> = trace(BASIC).into_iter().filter(|line| line["kind"] == "message").collect();
    let (code, _, errors) = report(&["replay", "--check", file_of(&messages).path().to_str().unwrap()]);
    assert!(code == Some(2) && errors.contains("no query"), "{errors}");
}

#[test]
fn a_live_recording_replays_to_the_same_scores() {
    let folder = tempfile::tempdir().unwrap();
    let capture = format!("{}/fleet", folder.path().display());
    let queries = record_a_fleet(&capture) + record_a_fleet(&capture);
    let (code, mut result, _) = report(&["replay", "--check", &capture]);
    assert!(result.as_object_mut().unwrap().remove("overlapped").unwrap().as_u64() < Some(queries as u64));
    assert_eq!(
        (code, result),
        (
            Some(0),
            json!({"queries": queries, "wrong": 0, "inexact": 0, "answered": 0, "too_low": 0, "examples": []})
        )
    );

    let bytes = std::fs::read(&capture).unwrap();
    std::fs::write(&capture, &bytes[..bytes.len() - 9]).unwrap();
    let (code, result, errors) = report(&["replay", "--check", &capture]);
    assert!(
        code == Some(0) && result["queries"].as_u64() > Some(5) && errors.contains("breaks off"),
        "{errors}"
    );
}

#[test]
fn scores_that_are_recorded_amid_batches_on_several_threads_replay_without_a_wrong_one() {
    let folder = tempfile::tempdir().unwrap();
    let capture = format!("{}/fleet", folder.path().display());
    let mut service = Kvatlas::start(&["--record", &capture, "--ingest-threads=3"]);
    let engines = ["a", "b", "c"].map(|name| service.join(name));
    let request = json!({"model": "m", "token_ids": prompt(0, 4)});
    std::thread::scope(|scope| {
        // Each prompt evicts the other.
        let publishers = engines.map(|mut engine| {
            scope.spawn(move || {
                for turn in 0..300 {
                    engine.serve(&prompt(turn % 2 * 1000, 8));
                    std::thread::sleep(std::time::Duration::from_millis(1));
                }
                engine
            })
        });
        while !publishers.iter().all(|it| it.is_finished()) {
            assert_eq!(service.call("POST", "/v1/score", &request).0, 200);
        }
    });
    assert_eq!(service.terminate(), Some(0));
    let (code, result, _) = report(&["replay", "--check", &capture]);
    assert!(code == Some(0) && result["queries"].as_u64() > result["overlapped"].as_u64(), "{result}");
}

#[test]
fn the_first_formats_capture_still_tells_its_story() {
    let capture = format!("{FIXTURES}/captures/v1.kvcap");
    let result = report(&["replay", "--check", &capture]).1;
    assert!(
        result["queries"].as_u64() >= Some(6) && result["wrong"] == 0 && result["inexact"] == 0,
        "{result}"
    );

    let summary = report(&["inspect", &capture]).1;
    let column = |field: &str| {
        summary["streams"].as_array().unwrap().iter().map(|it| it[field].clone()).collect::<Value>()
    };
    assert_eq!((column("worker"), column("stored_blocks")), (json!(["a", "b"]), json!([10, 6])));
    assert_eq!((column("gaps")[1].take(), &summary["decisions"]), (json!(1), &json!(1)));
    assert_eq!(summary["layouts"][0]["form"], "map");
    assert_eq!(summary["lifetimes"]["evicted_blocks"], 2);
    let hottest = &summary["hottest_prefixes"][0];
    assert_eq!(
        (&hottest["tokens"], &hottest["continuations"], &hottest["most_streams"]),
        (&json!(32), &json!(1), &json!(2))
    );

    let lines = events(&capture);
    let stored = lines.iter().find(|line| line["type"] == "stored" && line["worker"] == "a").unwrap();
    assert_eq!(stored["token_ids"], json!(prompt(0, 2)[..32]));
    assert_eq!(lines.iter().find(|line| line["routed"].is_object()).unwrap()["routed"]["worker"], "b");

    let asked = file_of(&[json!(prompt(0, 4))]);
    let at = |stop: &[&str]| {
        report(&[&["replay", &capture, "--prompt", asked.path().to_str().unwrap()], stop].concat())
    };
    assert_eq!(at(&["--until-seq=1", "--worker=b"]).1["scores"][0]["cached_tokens"], 64);
    assert_eq!(at(&["--until-seq=0", "--worker=b"]).1["scores"][0]["cached_tokens"], 32);
    assert_eq!(at(&[]).1["scores"], json!([]));
    assert!(at(&["--until-seq=99"]).2.contains("no batch 99"));
}

#[test]
fn inspect_measures_lifetimes_and_copies_and_replay_stops_at_a_time() {
    let (mut lines, mut seqs) = (Vec::new(), [0_u64; 2]);
    let mut pools = [0, 1].map(|seed| kvatlas_sim::BlockPool::new(16.try_into().unwrap(), 4, seed));
    for (time, worker, first) in [(100.0, 0, 0), (101.0, 1, 0), (110.0, 0, 1000), (120.0, 0, 2000)] {
        let mut batch = kvatlas_events::BatchWriter::default();
        pools[worker].admit(&prompt(first, 2), &mut batch);
        let frames = [vec![b'a' + worker as u8], seqs[worker].to_be_bytes().into(), batch.finish(time, 0)];
        lines.push(json!({"kind": "message", "frames": frames.map(|frame| BASE64_STANDARD.encode(frame))}));
        seqs[worker] += 1;
    }
    let file = file_of(&lines[..3]);
    assert_eq!(
        report(&["inspect", file.path().to_str().unwrap()]).1["duplication"],
        json!({"blocks": 6, "distinct_blocks": 4})
    );
    let file = file_of(&lines);
    let summary = report(&["inspect", file.path().to_str().unwrap()]).1;
    assert!((19.6..20.4).contains(&summary["lifetimes"]["p50"].as_f64().unwrap()), "{summary}");
    let (_replay, stream) = publish(file.path().to_str().unwrap(), "--delay=0s");
    let folder = tempfile::tempdir().unwrap();
    let capture = format!("{}/late", folder.path().display());
    for _ in 0..2 {
        let mut service = Kvatlas::start(&["--record", &capture]);
        service.register("a", json!({"model": "m", "events": stream["events"], "replay": stream["replay"]}));
        eventually(|| service.column("last_seq"), json!([2]));
        service.terminate();
    }
    assert_eq!(report(&["inspect", &capture]).1["lifetimes"], summary["lifetimes"]);
    for stop in ["15s", "1970-01-01T00:01:55Z"] {
        let result = report(&["replay", file.path().to_str().unwrap(), "--until-time", stop]).1;
        assert_eq!(result["streams"][0]["last_seq"], 1);
    }
}

#[test]
fn record_follows_many_streams_until_it_is_stopped() {
    let (folder, mut engines) = (tempfile::tempdir().unwrap(), [Engine::start(), Engine::start()]);
    let capture = format!("{}/c", folder.path().display());
    let workers = format!("--worker={},{}", engines[0].events, engines[1].events);
    let mut recorder =
        Background::spawn(command(&["record", &capture, &workers, "--model=m"]).stderr(Stdio::null()));
    for engine in &mut engines {
        engine.await_subscriber();
        engine.serve(&prompt(0, 3));
    }
    eventually(|| events(&capture).iter().filter(|line| line["type"] == "stored").count(), 2);
    assert_eq!(recorder.terminate(), Some(0));
    let asked = file_of(&[json!(prompt(0, 3))]);
    let output = command(&["replay", "-", "--json", "--prompt", asked.path().to_str().unwrap()])
        .stdin(std::fs::File::open(&capture).unwrap())
        .output();
    let scores = serde_json::from_slice::<Value>(&output.unwrap().stdout).unwrap()["scores"].take();
    assert!(scores[0]["cached_tokens"] == 48 && scores[1]["cached_tokens"] == 48, "{scores}");
}

#[test]
fn a_republished_trace_reaches_libzmq_byte_for_byte_and_a_late_service_by_replay() {
    let (lines, path) = (trace(BASIC), format!("{FIXTURES}/traces/{BASIC}.jsonl"));
    let (_replay, stream) = publish(&path, "--delay=2s");
    let subscriber = zmq::Context::new().socket(zmq::SUB).unwrap();
    subscriber.set_rcvtimeo(PATIENCE.as_millis() as i32).unwrap();
    subscriber.set_subscribe(b"").unwrap();
    subscriber.connect(stream["events"].as_str().unwrap()).unwrap();
    for line in lines.iter().filter(|line| line["kind"] == "message") {
        let frames = subscriber.recv_multipart(0).unwrap();
        assert_eq!(
            frames.iter().map(|frame| BASE64_STANDARD.encode(frame)).collect::<Value>(),
            line["frames"]
        );
    }

    let service = Kvatlas::start(&[]);
    service.register("late", json!({"model": "m", "events": stream["events"], "replay": stream["replay"]}));
    let blocks = report(&["replay", &path]).1["streams"][0]["blocks"].take();
    eventually(|| (service.column("state"), service.column("blocks")), (json!(["exact"]), json!([blocks])));
}
