//! The proxy while its workers are well.

use std::io::{Read, Write};
use std::net::TcpStream;

use serde_json::{Value, json};

use crate::eventually;
use crate::llm::{Llm, Mishap, REPLY};
use crate::proxied::{Proxied, chat};
use crate::verification::{file_of, report};

#[test]
fn each_turn_goes_where_its_prefix_is_and_the_prediction_is_delivered() {
    let fleet = Proxied::start(3, &["--reveal-hits"]);
    let (mut messages, mut workers) =
        (vec![json!({"role": "user", "content": "tell me ".repeat(40)})], Vec::new());
    for turn in 0..4 {
        let response = fleet.post(&chat(json!({"messages": messages}))).send().unwrap();
        let header = |name| response.headers()[name].to_str().unwrap().to_owned();
        let predicted: u64 = header("x-kvatlas-cached-tokens").parse().unwrap();
        workers.push(header("x-kvatlas-worker"));
        let answer: Value = response.json().unwrap();
        assert_eq!(answer["usage"]["prompt_tokens_details"]["cached_tokens"], predicted);
        assert_eq!(predicted > 320, turn > 0);
        messages.extend([
            json!({"role": "assistant", "content": REPLY}),
            json!({"role": "user", "content": "more"}),
        ]);
        fleet.await_events();
    }
    workers.dedup();
    let [worker] = &workers[..] else { panic!("{workers:?}") };
    fleet.expect_metric(&format!("predictions_total{{worker=\"{worker}\",result=\"exact\"}} 4"));
    let reuse = fleet.row(worker)["reuse"].take();
    assert!(reuse["available_tokens"] == reuse["delivered_tokens"] && reuse["other_length"] == 0, "{reuse}");
    fleet.expect_nothing_open();
    assert!(!fleet.service.log().contains("tell me"));
    let manual = include_str!("../../docs/api.md");
    for line in fleet.service.metrics().lines().filter_map(|line| line.strip_prefix("# TYPE kvatlas_")) {
        assert!(manual.contains(&format!("`{}", line.split(' ').next().unwrap())), "{line}");
    }
}

#[test]
fn by_default_a_client_is_not_told_its_hit() {
    let fleet = Proxied::start(1, &[]);
    for stream in [false, true] {
        let response = fleet.post(&chat(json!({"stream": stream}))).send().unwrap();
        let mut ours: Vec<_> =
            response.headers().keys().filter_map(|it| it.as_str().strip_prefix("x-kvatlas-")).collect();
        ours.sort_unstable();
        assert_eq!(ours, ["knowledge", "rank", "worker"]);
    }
}

#[test]
fn the_clients_bytes_pass_but_nothing_that_steers_a_worker() {
    let fleet = Proxied::start(1, &[]);
    let send = |body: &str| {
        fleet.plan(&[]);
        let request = fleet.client.post(format!("{}/v1/chat/completions", fleet.url)).body(body.to_owned());
        let headers = [
            ("connection", "x-mine"),
            ("x-mine", "1"),
            ("x-prefiller-host-port", "h:1"),
            ("x-data-parallel-rank", "7"),
            ("x-kv-cache-source-host-port", "h:1"),
            ("X-Override-Bootstrap-Host", "h"),
            ("x-request-id", "___prefill_addr_h:1___decode_addr_h:2_0"),
            ("x-trace", "t"),
        ];
        let response = headers
            .iter()
            .fold(request.bearer_auth("key"), |it, &(name, value)| it.header(name, value))
            .send()
            .unwrap();
        assert!(response.headers().contains_key("x-own") && !response.headers().contains_key("x-hop"));
        fleet.seen().remove(0)
    };
    let rest = r#""messages": [ {"role":"user","content":"\u0068i"} ],"tools":[{"function":{"name":"f","parameters":{"z":1.0,"a":1e2,"m":3}}}]"#;
    let body = format!("{{ \"model\" : \"m\",\n{rest} }}");
    let seen = send(&body);
    assert_eq!(seen.body, body);
    assert!(seen.head.contains("authorization: bearer key") && seen.head.contains("x-trace: t"));
    assert!(
        ["x-mine", "x-prefiller", "x-data-parallel", "x-kv-cache", "x-override", "_addr_"]
            .iter()
            .all(|name| !seen.head.contains(name)),
        "{}",
        seen.head
    );
    let steering = r#""kv_transfer_param\u0073":{"remote_host":"h"},"bootstrap_host":"h","disaggregated_params":{},"bootstrap_host":"i""#;
    assert_eq!(send(&format!("{{{steering},{rest}}}")).body, format!("{{{}}}", rest.replacen(": ", ":", 1)));
    let nested = json!({"vllm_xargs": {"kv_transfer_params": {"remote_host": "h"}, "own": 1}, "request_id": "___decode_addr_h:2"});
    let sent: Value = serde_json::from_str(&send(&chat(nested).to_string()).body).unwrap();
    assert_eq!(sent, chat(json!({"vllm_xargs": {"own": 1}})));
}

#[test]
fn a_worker_with_several_ranks_is_told_the_rank_and_its_name_stays_text() {
    let mut fleet = Proxied::start(0, &[]);
    let server = Llm::start("né", &fleet.script);
    fleet.add(server, json!({"ranks": 2, "replay": null}));
    let response = fleet.post(&chat(json!({}))).send().unwrap();
    assert_eq!(response.headers()["x-kvatlas-worker"], "n%C3%A9");
    let rank = response.headers()["x-kvatlas-rank"].to_str().unwrap();
    assert!(fleet.seen()[0].head.contains(&format!("x-data-parallel-rank: {rank}\n")));
}

#[test]
fn refusals_name_their_cause_and_reveal_no_hit() {
    let fleet = Proxied::start(2, &["--reveal-hits"]);
    let code = |method: &str, path: &str, body: &str| {
        let request = fleet.client.request(method.parse().unwrap(), format!("{}{path}", fleet.url));
        request.body(body.to_owned()).send().unwrap().json::<Value>().unwrap()["error"]["code"].take()
    };
    assert_eq!(code("GET", "/v1/workers", ""), "unknown_route");
    assert_eq!(code("GET", "/v1/completions", ""), "wrong_method");
    assert_eq!(code("POST", "/v1/completions", r#"{"prompt":[1],"kv_hints":"#), "invalid_request");
    let too_long = format!(r#"{{"prompt":[{}0]}}"#, "0,".repeat(1 << 21));
    assert_eq!(code("POST", "/v1/completions", &too_long), "too_large");
    let mut socket = TcpStream::connect(fleet.url.trim_start_matches("http://")).unwrap();
    socket.write_all(b"POST /v1/completions HTTP/1.1\r\ncontent-length: 99999999\r\n\r\n").unwrap();
    let mut answer = String::new();
    socket.read_to_string(&mut answer).unwrap();
    assert!(answer.contains("too_large") && answer.contains("connection: close"), "{answer}");

    let refused = fleet.post(&chat(json!({}))).bearer_auth("wrong").send().unwrap();
    assert!(refused.status() == 401 && !refused.headers().contains_key("x-kvatlas-cached-tokens"));
    fleet.plan(&[Mishap::Status(400)]);
    assert!(fleet.post(&chat(json!({}))).send().unwrap().status() == 400 && fleet.seen().len() == 1);
    let models = || fleet.client.get(format!("{}/v1/models", fleet.url));
    assert_eq!(models().bearer_auth("wrong").send().unwrap().status(), 401);
    assert_eq!(models().send().unwrap().json::<Value>().unwrap()["data"].as_array().unwrap().len(), 1);
}

#[test]
fn a_worker_that_cannot_be_reached_is_passed_over_at_once() {
    let fleet = Proxied::start(2, &["--policy=round-robin"]);
    fleet.servers[0].kill();
    for _ in 0..4 {
        assert_eq!(fleet.post(&chat(json!({}))).send().unwrap().headers()["x-kvatlas-worker"], "w1");
    }
    assert_eq!(fleet.row("w0")["health"], "unhealthy");
}

#[test]
fn a_client_that_leaves_before_any_answer_cancels_its_request() {
    let fleet = Proxied::start(2, &[]);
    fleet.plan(&[Mishap::Stall(0)]);
    let (mut socket, body) =
        (TcpStream::connect(&fleet.url[7..]).unwrap(), chat(json!({"stream": true})).to_string());
    write!(socket, "POST /v1/chat/completions HTTP/1.1\r\ncontent-length: {}\r\n\r\n{body}", body.len())
        .unwrap();
    eventually(|| fleet.seen().len(), 1);
    drop(socket);
    fleet.expect_nothing_open();
    assert_eq!(fleet.seen().len(), 1);
}

#[test]
fn a_stream_under_way_ends_whole_after_sigterm() {
    let mut fleet = Proxied::start(2, &["--resume=tokens", "--stall-timeout=1s"]);
    fleet.plan(&[Mishap::Stall(3)]);
    let response = fleet.post(&chat(json!({"stream": true}))).send().unwrap();
    let reader = std::thread::spawn(|| crate::proxied::Heard::of(&response.text().unwrap()));
    assert_eq!(fleet.service.terminate(), Some(0));
    assert_eq!(reader.join().unwrap().text, REPLY);
}

#[test]
fn doctor_notices_another_template_and_hits_that_are_not_delivered() {
    let other = crate::llm::tokenizer::folder_with("<|s|>user\n{{ messages[0].content }}!");
    let fleet =
        Proxied::start(1, &[&format!("--tokenizer=m={}", other.path().display()), "--engine-tokenize=off"]);
    let request = chat(json!({"messages": [{"role": "user", "content": "hi"}]}));
    fleet.post(&request).send().unwrap();
    let findings = |fleet: &Proxied| {
        report(&[
            "doctor",
            &fleet.service.url,
            "--prompt",
            file_of(std::slice::from_ref(&request)).path().to_str().unwrap(),
        ])
        .1["findings"]
            .take()
    };
    let found = findings(&fleet);
    assert_eq!(
        (&found[0]["code"], &found[1]["code"]),
        (&json!("prompt_lengths_differ"), &json!("tokens_differ")),
        "{found}"
    );
    assert!(found[1]["cause"].as_str().unwrap().contains("token 8 "), "{found}");

    let fleet = Proxied::start(1, &[]);
    fleet.post(&request).send().unwrap();
    fleet.await_events();
    assert_eq!(findings(&fleet), json!([]));
    for _ in 0..20 {
        fleet.servers[0].engine.lock().unwrap().forget_silently();
        fleet.post(&request).send().unwrap();
    }
    assert_eq!(findings(&fleet)[0]["code"], "hits_not_delivered");
}

#[test]
fn a_refusal_that_comes_before_a_long_body_is_read_reaches_the_client() {
    use std::io::{BufRead, BufReader};

    let (proxied, listener) = (Proxied::start(0, &[]), std::net::TcpListener::bind("127.0.0.1:0").unwrap());
    let url = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        // Each stays open and unread, so that the proxy's upload cannot end.
        let mut open = Vec::new();
        for mut socket in listener.incoming().flatten() {
            let line = BufReader::new(&socket).lines().next().and_then(Result::ok).unwrap_or_default();
            let status = if line.starts_with("POST") { 413 } else { 200 };
            write!(socket, "HTTP/1.1 {status} X\r\nconnection: close\r\ncontent-length: 2\r\n\r\n{{}}").ok();
            open.push(socket);
        }
    });
    proxied.service.register("a", json!({"model": "m", "url": url}));
    eventually(|| proxied.row("a")["health"].take(), "healthy");
    let request = json!({"model": "m", "prompt": [1], "user": "x".repeat(24 << 20)});
    assert_eq!(proxied.ask("/v1/completions", &request), (413, "{}".into()));
}
