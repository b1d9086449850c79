//! A recorded conversation with Dynamo's indexer, held again with kvatlas.

use std::collections::HashMap;

use serde_json::{Value, json};

use crate::engine::Engine;
use crate::process::Kvatlas;
use crate::{FIXTURES, eventually};

/// Our answer where it is meant to differ. `docs/dynamo.md` gives the reasons.
fn difference(note: &str, request: &Value) -> Option<(u16, Value)> {
    let nothing = json!({"scores": {}, "frequencies": [], "instances": {}});
    let tiers = json!({"longest_matched": 4, "gpu": 4, "dp": {"0": 4}, "cpu": 4, "disk": 4});
    Some(match note {
        "duplicate" => (201, json!({"status": "ok"})),
        "salt by hash" | "lora and salt by hash" | "bare salt in extra_keys, query unsalted" => {
            (200, nothing)
        }
        "bare salt in extra_keys, query salted" => {
            (200, json!({"scores": {"1": {"0": 4}}, "frequencies": [], "instances": {"1": tiers}}))
        }
        "wrong content type" => (422, Value::Null),
        "too large" if request["path"] == "/query" => (400, Value::Null),
        _ => return None,
    })
}

fn send(service: &Kvatlas, request: &Value) -> (u16, Value) {
    let spaces =
        request["body_description"].as_str().map(|it| it.trim_end_matches(" spaces").parse().unwrap());
    let body = match (&request["json"], request["text"].as_str(), spaces) {
        (_, _, Some(count)) => " ".repeat(count),
        (_, Some(text), _) => text.to_owned(),
        (json, ..) => json.to_string(),
    };
    let (status, answer) =
        service.call(request["method"].as_str().unwrap(), request["path"].as_str().unwrap(), body);
    // The words are our own.
    assert!(status < 400 || status == 405 || answer["error"].is_string(), "{answer}");
    (status, if status < 400 { answer } else { Value::Null })
}

#[test]
fn the_recorded_exchanges_get_dynamos_answers() {
    let service = Kvatlas::start(&[]);
    let engines = [(); 3].map(|()| Engine::start());
    let mut recording = std::fs::read_to_string(format!("{FIXTURES}/samples/dynamo-indexer.jsonl")).unwrap();
    for (engine, port) in engines.iter().zip(5557..) {
        recording = recording.replace(&format!("tcp://127.0.0.1:{port}\""), &format!("{}\"", engine.events));
    }
    let (mut exchanges, mut differences, mut last_seqs) = (0, 0, HashMap::new());
    for line in recording.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()) {
        if let Some(endpoint) = line["publish"]["endpoint"].as_str() {
            let engine = engines.iter().find(|engine| engine.events == endpoint).unwrap();
            let (seq, mut batch) =
                (line["publish"]["seq"].as_u64().unwrap(), line["publish"]["batch"].clone());
            if last_seqs.insert(endpoint.to_owned(), seq).is_none() {
                engine.await_subscriber();
            }
            batch[0] = (seq as f64).into();
            engine
                .socket
                .send_multipart([&[][..], &seq.to_be_bytes(), &rmp_serde::to_vec(&batch).unwrap()], 0)
                .unwrap();
            let at =
                service.column("events").as_array().unwrap().iter().position(|it| it == endpoint).unwrap();
            eventually(|| service.column("last_seq")[at].take(), seq);
            continue;
        }
        let (note, request, response) = (line["note"].as_str().unwrap(), &line["request"], &line["response"]);
        let status = response["status"].as_u64().unwrap() as u16;
        let theirs = (
            status,
            if status < 400 && response["body"] != "" { response["body"].clone() } else { Value::Null },
        );
        let ours = difference(note, request).inspect(|ours| assert_ne!(*ours, theirs, "{note}"));
        (exchanges, differences) = (exchanges + 1, differences + usize::from(ours.is_some()));
        let expected = (note, ours.unwrap_or(theirs));
        if request["method"] == "GET" {
            eventually(|| (note, send(&service, request)), expected);
        } else {
            assert_eq!((note, send(&service, request)), expected);
        }
    }
    assert_eq!((exchanges, differences), (47, 7));
}

#[test]
fn instances_and_their_groups_come_with_a_warm_start() {
    let (first, mut engines) = (Kvatlas::start(&[]), [Engine::start(), Engine::start()]);
    let registration = |id: usize, engine: &Engine| {
        json!({"instance_id": id, "endpoint": engine.events, "replay_endpoint": engine.replay, "model_name": "m",
            "block_size": 16, "routing_group": format!("g{id}"), "dp_rank": 3})
    };
    let tokens = crate::engine::prompt(1, 2);
    for (id, engine) in engines.iter_mut().enumerate() {
        assert_eq!(first.call("POST", "/register", registration(id, engine)).0, 201);
        engine.await_subscriber();
        engine.serve(&tokens);
    }
    assert_eq!(first.call("POST", "/register", registration(0, &engines[1])).0, 409);
    eventually(|| first.column("blocks"), json!([2, 2]));
    let second = Kvatlas::start(&[&format!("--peer={}", first.url)]);
    let query = json!({"model_name": "m", "routing_group": "g1", "token_ids": tokens});
    eventually(|| second.call("POST", "/query", &query).1["scores"].take(), json!({"1": {"3": 32}}));
}
