//! Every inference route passes the proxy, and its answers arrive as they were sent.

use std::io::{BufRead, BufReader};

use serde_json::{Value, json};

use crate::engine::prompt;
use crate::llm::tokenizer::{ids_of, prompt_of};
use crate::proxied::{Proxied, with};
use crate::stub::{Call, Stub};
use crate::{FIXTURES, eventually};

fn recording(name: &str) -> String {
    std::fs::read_to_string(format!("{FIXTURES}/samples/vllm-0.32.0-server/stream-{name}.sse")).unwrap()
}

fn on_post(script: impl Fn(&mut Call) + Send + Sync) -> impl Fn(&mut Call) + Send + Sync {
    move |call| {
        if call.request.is_post() {
            script(call)
        }
    }
}

#[test]
fn inference_routes_pass_with_their_query_and_no_other_does() {
    let fleet = Proxied::start(0, &[]);
    let status = |method: &str, path: &str| {
        fleet.client.request(method.parse().unwrap(), format!("{}{path}", fleet.url)).send().unwrap().status()
    };
    assert_eq!(status("GET", "/health"), 503);
    let stub = fleet.enlist(Stub::well("a"));
    for path in [
        "/v1/messages?beta=true",
        "/v1/messages/count_tokens?beta=true",
        "/v1/responses",
        "/v1/chat/completions?api-version=1%202",
        "/v1/embeddings",
        "/v2/rerank",
        "/score",
        "/tokenize",
        "/generate",
    ] {
        let (status, text) = fleet.ask(path, &json!({"input": "a", "novel": 1}));
        assert_eq!((status, text), (200, json!({"served": path, "by": "a"}).to_string()));
    }
    stub.take_calls();
    for path in [
        "/sleep",
        "/v1/load_lora_adapter",
        "/flush_cache",
        "/metrics",
        "/v1/responses/..%2f..%2fsleep/cancel",
    ] {
        assert_eq!([status("POST", path), status("GET", path)], [404; 2], "{path}");
    }
    assert!(stub.take_calls().is_empty());
    assert_eq!(["/health", "/ping", "/v1/models/m"].map(|path| status("GET", path)), [200; 3]);
    assert_eq!(
        (status("GET", "/v1/models/other").as_u16(), status("OPTIONS", "/v1/messages").as_u16()),
        (404, 200)
    );
}

#[test]
fn a_form_goes_to_its_model_and_unreadable_json_to_the_only_one() {
    let fleet = Proxied::start(0, &[]);
    let first = fleet.enlist(Stub::well("a"));
    let send = |path: &str, kind: &str, body: &[u8]| {
        let request = fleet.client.post(format!("{}{path}", fleet.url)).header("content-type", kind);
        request.body(body.to_vec()).send().unwrap().status()
    };
    let with_nan = br#"{"prompt":[1],"temperature":NaN}"#;
    assert_eq!(send("/v1/completions", "application/json", with_nan), 200);
    assert_eq!(first.take_calls()[0].body, with_nan);
    assert_eq!(send("/v1/completions", "application/json", br#"{"a":NaN,"kv_transfer_params":{}}"#), 400);

    let second = fleet.enlist_with(Stub::well("b").listing(&["whisper"]), json!({"model": "whisper"}));
    let part = |name| format!("--x\r\ncontent-disposition: form-data; name=\"{name}\"\r\n\r\n").into_bytes();
    let form = [&part("file")[..], b"\xff\x00\r\n", &part("model"), b"whisper\r\n--x--\r\n"].concat();
    for _ in 0..4 {
        assert_eq!(send("/v1/audio/transcriptions", "multipart/form-data; boundary=x", &form), 200);
        assert_eq!(second.take_calls()[0].body, form);
    }
    assert_eq!(send("/v1/completions", "application/json", with_nan), 400);
}

#[test]
fn every_form_of_a_prompt_goes_where_it_is_cached() {
    let fleet = Proxied::start(0, &[]);
    let stubs = ["a", "b", "c", "d"].map(|name| fleet.enlist(Stub::well(name)));
    let mut holders = stubs.iter().cycle();
    let mut expect = |path: &str, cached: Vec<u32>, request: Value| {
        let holder = holders.next().unwrap();
        fleet.cache(holder, &cached);
        for _ in 0..3 {
            assert!(
                fleet.ask(path, &request).1.contains(&format!("\"by\":\"{}\"", holder.name)),
                "{request}"
            );
        }
    };
    let text = |word: &str| word.repeat(300);
    let chat = |system: &str, user: &str| {
        prompt_of(
            &json!({"messages": [{"role": "system", "content": text(system)}, {"role": "user", "content": user}]}),
        )
    };
    let system = json!([{"type": "text", "text": "x-anthropic-billing-header: 1"}, {"type": "text", "text": text("ash ")}]);
    let messages = json!([{"role": "user", "content": [{"type": "text", "text": "hi"}]}]);
    expect(
        "/v1/messages",
        chat("ash ", "hi"),
        json!({"system": system, "messages": messages, "max_tokens": 1}),
    );
    expect("/v1/responses", chat("elm ", "hi"), json!({"instructions": text("elm "), "input": "hi"}));
    expect("/generate", ids_of(&text("fir ")), json!({"text": text("fir ")}));
    expect("/generate", prompt(1000, 64), json!({"input_ids": prompt(1000, 64)}));
    expect("/v1/completions", prompt(3000, 64), json!({"prompt": [prompt(3000, 64)]}));
    expect("/v1/completions", prompt(5000, 64), json!({"prompt": [prompt(5000, 70), prompt(5000, 65)]}));
    expect(
        "/v1/completions",
        ids_of(&text("oak ")),
        json!({"prompt": [text("oak ") + "one", text("oak ") + "two"]}),
    );

    let request = json!({"model": "m", "route": "/v1/responses", "instructions": text("elm "), "input": "hi", "store": false});
    assert_eq!(
        fleet.service.call("POST", "/v1/tokenize", &request).1["token_ids"],
        json!(chat("elm ", "hi"))
    );
    assert_eq!(fleet.service.call("POST", "/v1/score", &request).1["scores"][0]["worker"], "b");
    assert_eq!(
        fleet.service.call("POST", "/v1/route", with(request, json!({"route": "/v1/embeddings"}))).0,
        400
    );
}

#[test]
fn streams_arrive_as_they_were_sent_however_they_end() {
    let chunk =
        |finish: Value| format!("data: {}\n\n", json!({"choices": [{"text": "a", "finish_reason": finish}]}));
    let error = "data: {\"error\":{\"message\":\"oom\",\"code\":500}}\n\n";
    let streams = [
        ("/v1/messages", recording("messages")),
        ("/v1/responses", recording("responses")),
        ("/v1/completions", format!(": waiting\n\n{}data: [DONE]\n\n", chunk(Value::Null))),
        ("/v1/completions", format!("{}data: [DONE]\n\n", chunk("abort".into()))),
        ("/v1/completions", chunk("stop".into())),
        ("/v1/completions", format!("{}{error}data: [DONE]\n\n", chunk(Value::Null))),
        ("/v1/completions", format!("{}data: [DONE]\n\n", error.replace("500", "400"))),
        ("/v1/audio/transcriptions", "data: a\n\ndata: b".into()),
    ];
    let fleet = Proxied::start(0, &[]);
    let stubs = ["a", "b"].map(|name| fleet.enlist(Stub::well(name)));
    for (path, stream) in streams {
        for stub in &stubs {
            let stream = stream.clone();
            stub.follow(on_post(move |call| call.stream(&stream)));
        }
        assert_eq!(fleet.ask(path, &json!({"stream": true})), (200, stream));
        assert_eq!(stubs.iter().flat_map(|it| it.take_calls()).count(), 1);
    }
    fleet.expect_metric("leases 0");
}

#[test]
fn a_stream_that_breaks_is_tried_again_or_ends_in_its_routes_own_error() {
    for (path, name, output, ending) in [
        (
            "/v1/messages",
            "messages",
            "event: content_block_start",
            r#"{"type":"error","error":{"type":"api_error""#,
        ),
        (
            "/v1/responses",
            "responses",
            "event: response.output_item.added",
            r#"{"type":"error","sequence_number":"#,
        ),
    ] {
        let fleet = Proxied::start(0, &["--policy=round-robin"]);
        let whole = recording(name);
        let sending = |end: usize| {
            let stream = whole[..end].to_owned();
            on_post(move |call| call.stream(&stream))
        };
        let broken = fleet.enlist(Stub::start("broken", sending(whole.find(output).unwrap())));
        let well = fleet.enlist(Stub::start("well", sending(whole.len())));
        for _ in 0..2 {
            assert_eq!(fleet.ask(path, &json!({"stream": true})), (200, whole.clone()));
        }
        assert!(!broken.take_calls().is_empty());
        let cut = whole.rfind("event: ").unwrap();
        let cut = whole[..cut].rfind("event: ").unwrap();
        [&broken, &well].iter().for_each(|stub| stub.follow(sending(cut)));
        let heard = fleet.ask(path, &json!({"stream": true})).1;
        assert!(
            heard.strip_prefix(&whole[..cut]).unwrap().starts_with(&format!("event: error\ndata: {ending}")),
            "{heard}"
        );
    }
    let (status, text) = Proxied::start(0, &[]).ask("/v1/messages", &json!({"model": "m"}));
    assert!(
        status == 404 && text.starts_with(r#"{"type":"error","error":{"type":"not_found_error""#),
        "{text}"
    );
}

#[test]
fn a_stream_of_lines_is_not_held_back() {
    let fleet = Proxied::start(0, &[]);
    let script = |call: &mut Call| {
        call.send(200, "application/x-ndjson", "", "{}\n");
        call.hang()
    };
    let _stub = fleet.enlist(Stub::start("a", on_post(script)));
    let response = fleet.client.post(format!("{}/api/chat", fleet.url)).body("{}").send().unwrap();
    assert_eq!(BufReader::new(response).lines().next().unwrap().unwrap(), "{}");
}

#[test]
fn a_response_that_the_engine_will_truncate_is_not_scored() {
    let fleet = Proxied::start(1, &[]);
    for (output, reason) in [(1000, Value::Null), (2000, json!("unsupported"))] {
        let request = json!({"model": "m", "route": "/v1/responses", "input": "a".repeat(3000), "truncation": "auto", "max_output_tokens": output});
        assert_eq!(fleet.service.call("POST", "/v1/tokenize", request).1["fallback"]["reason"], reason);
    }
}

#[test]
fn a_long_answer_arrives_whole() {
    let answer = json!({"data": "é".repeat(3 << 20)}).to_string();
    let fleet = Proxied::start(0, &["--request-memory=2MiB"]);
    let sent = answer.clone();
    let _stub = fleet.enlist(Stub::start("a", on_post(move |call| call.reply(200, &sent))));
    assert!(fleet.ask("/v1/embeddings", &json!({})) == (200, answer));
    assert_eq!(fleet.ask("/v1/embeddings", &json!({"input": "a".repeat(3 << 20)})).0, 503);
    fleet.expect_metric("request_bytes 0");
}

#[test]
fn a_stored_response_is_found_on_its_worker_also_by_another_replica() {
    let storing = |name: &'static str| {
        Stub::start(name, move |call| {
            let (request, own) = (&call.request, format!("resp_{name}"));
            let named = request
                .path
                .split('/')
                .nth(3)
                .map(Value::from)
                .unwrap_or(request.json()["previous_response_id"].take());
            match &named {
                _ if !request.path.starts_with("/v1/responses") => {}
                Value::String(id) if *id != own => call.refuse(404),
                _ => call.reply(200, json!({"id": own})),
            }
        })
    };
    let stubs = ["a", "b", "c"].map(storing);
    let replicas = [(); 2].map(|()| Proxied::start(0, &["--policy=round-robin"]));
    for (fleet, stub) in replicas.iter().flat_map(|fleet| stubs.iter().map(move |stub| (fleet, stub))) {
        fleet.service.register(&stub.name, json!({"url": stub.url, "model": "m"}));
        eventually(|| fleet.row(&stub.name)["health"].take(), "healthy");
    }
    let stored = replicas[0].ask("/v1/responses", &json!({"input": "a"})).1;
    let id = serde_json::from_str::<Value>(&stored).unwrap()["id"].as_str().unwrap().to_owned();
    for (fleet, searches) in replicas.iter().zip([false, true]) {
        for _ in 0..3 {
            assert_eq!(
                fleet.ask("/v1/responses", &json!({"previous_response_id": id, "input": "b"})),
                (200, stored.clone())
            );
        }
        assert_eq!(stubs.iter().flat_map(|it| it.take_calls()).any(|it| !it.is_post()), searches);
        for _ in 0..3 {
            assert_eq!(fleet.ask(&format!("/v1/responses/{id}/cancel"), &json!({})).0, 200);
            assert_eq!(
                fleet.client.get(format!("{}/v1/responses/{id}", fleet.url)).send().unwrap().status(),
                200
            );
        }
        let unknown = fleet.ask("/v1/responses", &json!({"previous_response_id": "resp_x"}));
        assert!(unknown.0 == 404 && unknown.1.contains("the engine's words"));
        stubs.iter().for_each(|it| drop(it.take_calls()));
    }
    stubs[0].follow(Call::hang_up);
    assert_eq!(replicas[0].ask("/v1/responses", &json!({"previous_response_id": "resp_x"})).0, 503);
}
