//! Workers that are given by their HTTP address alone.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

use crate::engine::{Engine, prompt};
use crate::process::Kvatlas;
use crate::{FIXTURES, eventually};

/// An engine's HTTP server. An answer that is a number is a status.
pub(crate) struct Routes {
    pub(crate) url: String,
    answers: Arc<Mutex<HashMap<&'static str, Value>>>,
    asked: Arc<Mutex<Vec<String>>>,
}

impl Routes {
    pub(crate) fn serve() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let this = Self {
            url: format!("http://{}", listener.local_addr().unwrap()),
            answers: Arc::default(),
            asked: Arc::default(),
        };
        let (answers, asked) = (this.answers.clone(), this.asked.clone());
        std::thread::spawn(move || {
            for mut socket in listener.incoming().flatten() {
                let lines = BufReader::new(&socket).lines().map_while(Result::ok);
                let head: String = lines.take_while(|line| !line.is_empty()).collect();
                let read = |it: &mut Value| {
                    if head.starts_with("POST") { std::mem::replace(it, json!([])) } else { it.clone() }
                };
                let route = head.split(' ').nth(1).unwrap_or_default();
                if route == "/exit" {
                    return;
                }
                asked.lock().unwrap().push(route.into());
                let answer = answers.lock().unwrap().get_mut(route).map(read);
                let status = answer.as_ref().map_or(404, |answer| answer.as_u64().unwrap_or(200));
                let answer = answer.unwrap_or_default();
                let body = answer.as_str().map_or(answer.to_string(), str::to_owned);
                write!(socket, "HTTP/1.1 {status} X\r\nconnection: close\r\n\r\n{}", body).ok();
            }
        });
        this
    }

    /// Its port refuses connections from then on.
    pub(crate) fn close(self) {
        let mut socket = std::net::TcpStream::connect(self.url.trim_start_matches("http://")).unwrap();
        socket.write_all(b"GET /exit HTTP/1.1\r\n\r\n").unwrap();
    }

    pub(crate) fn requests(&self, route: &str) -> usize {
        self.asked.lock().unwrap().iter().filter(|it| *it == route).count()
    }

    pub(crate) fn await_requests(&self, route: &str, count: usize) {
        eventually(|| self.requests(route).min(count), count);
    }

    /// Waits until a POST has taken it.
    pub(crate) fn drain_once(&self, route: &'static str, answer: Value) {
        self.set(route, answer);
        eventually(|| self.answers.lock().unwrap()[route].clone(), json!([]));
    }

    pub(crate) fn set(&self, route: &'static str, answer: Value) {
        self.answers.lock().unwrap().insert(route, answer);
    }
}

fn recorded(name: &str) -> Value {
    serde_json::from_slice(
        &std::fs::read(format!("{FIXTURES}/samples/vllm-0.32.0-server/{name}.json")).unwrap(),
    )
    .unwrap()
}

pub(crate) fn vllm_rank(engine: &Engine) -> Value {
    let mut rank = recorded("kv_event_sources")["0"].take();
    rank["endpoint"] = engine.events.replace("127.0.0.1", "*").into();
    rank["replay_endpoint"] = engine.replay.clone().into();
    rank
}

#[test]
fn vllm_tells_its_model_adapters_and_ranks_again_after_a_restart() {
    let (routes, tokens, mut engines) = (Routes::serve(), prompt(0, 2), [Engine::start(), Engine::start()]);
    routes.set("/v1/models", recorded("models-lora"));
    routes.set("/kv_event_sources", json!({"0": vllm_rank(&engines[0]), "1": vllm_rank(&engines[1])}));
    engines[1].rank = 1;
    engines[1].serve(&tokens);
    let service = Kvatlas::start(&["--worker", &routes.url]);
    eventually(|| service.column("blocks"), json!([0, 2]));
    assert_eq!(service.column("model")[1], "HuggingFaceTB/SmolLM2-135M-Instruct");
    assert_eq!(service.call("POST", "/v1/score", json!({"model": "sql", "token_ids": tokens})).0, 200);

    let mut restarted = Engine::start();
    restarted.serve(&prompt(0, 5));
    routes.set("/kv_event_sources", json!({"0": vllm_rank(&restarted)}));
    drop(engines);
    eventually(|| (service.column("blocks"), service.column("state")), (json!([5]), json!(["exact"])));
}

#[test]
fn sglang_tells_its_ports_and_a_given_model_stands() {
    let (routes, service, mut engine) = (Routes::serve(), Kvatlas::start(&[]), Engine::start());
    let port: u16 = engine.events.rsplit(':').next().unwrap().parse().unwrap();
    routes.set("/v1/models", json!({"data": [{"id": "its own name"}]}));
    let kv_events =
        json!({"publisher": "zmq", "endpoint_host": "*", "endpoint_port_base": port, "dp_size": 1});
    let launched = json!({"replay_endpoint": engine.replay}).to_string();
    routes.set("/server_info", json!({"dp_size": 1, "kv_events": kv_events, "kv_events_config": launched}));
    engine.serve(&prompt(0, 2));
    service.register("a", json!({"url": routes.url, "model": "m"}));
    service.expect(&prompt(0, 2), &[("a", 32)]);
}

#[test]
fn an_engine_that_takes_over_the_port_is_not_scored_until_discovery_confirms_it() {
    let (routes, folder, service) = (Routes::serve(), tempfile::tempdir().unwrap(), Kvatlas::start(&[]));
    let endpoint = format!("ipc://{}/events", folder.path().display());
    let start = || {
        let mut engine = Engine::start();
        engine.socket.bind(&endpoint).unwrap();
        engine.await_subscriber();
        engine.serve(&prompt(0, 2));
        engine
    };
    routes.set("/v1/models", json!({"data": [{"id": "its own name"}, {"id": "m"}]}));
    routes.set("/kv_event_sources", json!({"0": {"endpoint": endpoint}}));
    service.register("a", json!({"url": routes.url}));
    let engine = start();
    service.expect(&prompt(0, 2), &[("a", 32)]);
    routes.set("/kv_event_sources", json!("gone"));
    drop(engine);
    service.logged("discovery failed; trying again");
    let mut other = start();
    other.serve(&prompt(0, 3));
    eventually(|| service.column("blocks"), json!([3]));
    assert_eq!(service.column("state"), json!(["recovering"]));
    routes.set("/kv_event_sources", json!({"0": {"endpoint": endpoint}}));
    service.expect(&prompt(0, 3), &[("a", 48)]);
}

#[test]
fn a_worker_that_cannot_be_discovered_says_why() {
    let (routes, service) = (Routes::serve(), Kvatlas::start(&[]));
    let expect = |words| {
        eventually(|| Some(service.column("error")).filter(|it| !it.to_string().contains(words)), None)
    };
    service.register("a", json!({"url": "http://127.0.0.1:1"}));
    expect("refused");
    service.register("a", json!({"url": routes.url}));
    expect("give `events`");
    routes.set("/server_info", json!({"dp_size": 1, "kv_events": null, "kv_events_config": null}));
    expect("--kv-events-config");
    routes.set("/kv_event_sources", json!({"0": {"endpoint": "inproc://events"}}));
    expect("inproc://events");
    assert_eq!((service.column("state"), service.column("model")), (json!(["connecting"]), json!([null])));
    assert!(service.metrics().contains("kvatlas_undiscovered_workers 1\n"));
}
