//! Comparing our ids with an engine's, and using the engine's.

use std::sync::mpsc::{Receiver, channel};
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

use crate::eventually;
use crate::llm::tokenizer::{self, prompt_of};
use crate::process::Kvatlas;
use crate::proxied::{Proxied, chat, with};
use crate::stub::{Call, Request, Stub};

/// As with a template of its own.
fn other_ids(request: &Value) -> Vec<u32> {
    [vec![7; 32], prompt_of(request)].concat()
}

/// Has the stub answer at one path, and returns what it is asked there.
fn tokenize_at(stub: &Stub, path: &'static str, answer: fn(&Value) -> Value) -> Receiver<Request> {
    let (sender, asked) = channel();
    stub.tokenize_by(move |call| {
        if call.request.path != path {
            return call.refuse(404);
        }
        sender.send(call.request.clone()).ok();
        call.reply(200, answer(&call.request.json()))
    });
    asked
}

fn fleet_of(owner: &'static str, flags: &[&str]) -> (Proxied, Arc<Stub>) {
    let fleet = Proxied::start(0, flags);
    let stub = fleet.enlist(Stub::of_owner("a", owner, |_| {}));
    (fleet, stub)
}

fn tokenize(service: &Kvatlas, request: &Value) -> Value {
    service.call("POST", "/v1/tokenize", request).1
}

fn findings(service: &Kvatlas) -> String {
    service.call("GET", "/v1/status", "").1["findings"].to_string()
}

#[test]
fn an_engine_with_another_template_is_noticed_and_then_asked() {
    let by_tokens: fn(&Value) -> Value = |body| json!({"tokens": other_ids(body)});
    let by_rendering: fn(&Value) -> Value = |body| json!({"token_ids": other_ids(body)});
    for (owner, path, answer, source) in [
        ("vllm", "/tokenize", by_tokens, "tokenize_route"),
        ("vllm", "/v1/chat/completions/render", by_rendering, "render"),
        ("sglang", "/v1/tokenize", by_tokens, "tokenize_route"),
    ] {
        let (fleet, stub) = fleet_of(owner, &[]);
        let asked = tokenize_at(&stub, path, answer);
        let request = chat(json!({"temperature": 0, "user": "private"}));
        let expected = json!({"token_ids": other_ids(&request), "source": source});
        eventually(|| tokenize(&fleet.service, &request), expected);
        assert!(asked.try_iter().all(|it| it.json()["user"].is_null()));
        eventually(|| findings(&fleet.service).contains("prompt_format_fault"), true);
        assert!(!fleet.service.log().contains("a secret"));

        // Our own ids are known to be wrong, so they must not be scored.
        stub.tokenize_by(|call| call.refuse(500));
        let answer = fleet.service.call("POST", "/v1/route", &request).1;
        assert_eq!(
            json!([answer["prompt_tokens"], answer["fallback"]["reason"], answer["knowledge"]]),
            json!([0, "differs", "affinity"])
        );
    }
}

#[test]
fn an_engine_that_agrees_is_asked_again_only_when_a_length_differs() {
    let (fleet, stub) = fleet_of("vllm", &[]);
    let asked = tokenize_at(&stub, "/tokenize", |body| json!({"tokens": prompt_of(body)}));
    let request = chat(json!({}));
    let answer_with = |ids: Vec<u32>| {
        stub.follow(move |call| {
            if call.request.is_post() {
                call.reply(200, json!({"choices": [], "usage": {"prompt_tokens": ids.len()}}))
            }
        })
    };
    answer_with(prompt_of(&request));
    let ask = || assert_eq!(fleet.ask("/v1/chat/completions", &request).0, 200);
    eventually(|| (ask(), asked.try_recv().is_ok()).1, true);
    (0..20).for_each(|_| ask());
    assert!(asked.try_recv().is_err());

    tokenize_at(&stub, "/tokenize", |body| json!({"tokens": other_ids(body)}));
    answer_with(other_ids(&request));
    eventually(
        || (ask(), tokenize(&fleet.service, &request)["token_ids"].take()).1,
        json!(other_ids(&request)),
    );
}

#[test]
fn a_model_that_is_formatted_in_code_is_left_to_its_engine() {
    for (config, file) in [
        (json!({"architectures": ["DeepseekV32ForCausalLM"]}), "README.md"),
        (json!({"model_type": "mistral"}), "consolidated.safetensors"),
    ] {
        let folder = tokenizer::folder();
        std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
        std::fs::write(folder.path().join(file), "").unwrap();
        let service = Kvatlas::start(&[&format!("--tokenizer=m={}", folder.path().display())]);
        let block = json!({"type": "tool_use", "id": "c", "name": "f", "input": {"é": 1}});
        let messages =
            json!([{"role": "assistant", "content": [{"type": "thinking", "thinking": "hm"}, block]}]);
        let request = json!({"model": "m", "route": "/v1/messages", "messages": messages});
        assert_eq!(tokenize(&service, &request)["fallback"]["reason"], "in_code");
        assert_eq!(tokenize(&service, &json!({"model": "m", "prompt": "a"})), json!({"token_ids": [97]}));

        let stub = Stub::well("a");
        let asked = tokenize_at(&stub, "/tokenize", |_| json!({"tokens": [5]}));
        service.register("a", with(stub.engine.lock().unwrap().spec(), json!({"url": stub.url})));
        eventually(|| tokenize(&service, &request)["token_ids"].take(), json!([5]));
        let sent = asked.recv().unwrap().json()["messages"][0].take();
        assert_eq!(
            (&sent["reasoning"], &sent["tool_calls"][0]["function"]["arguments"]),
            (&json!("hm"), &json!(r#"{"\u00e9": 1}"#))
        );
    }
}

#[test]
fn an_engine_is_asked_about_inline_media_but_never_about_a_url() {
    let (fleet, stub) = fleet_of("vllm", &[]);
    let asked = tokenize_at(&stub, "/v1/chat/completions/render", |_| {
        let places = json!({"image": [{"offset": 1, "length": 2}]});
        json!({"token_ids": [1, 9, 9, 2], "features": {"mm_hashes": {"image": ["h"]}, "mm_placeholders": places}})
    });
    let with_image = |url: &str| {
        let content = json!([{"type": "image_url", "image_url": {"url": url}}]);
        tokenize(&fleet.service, &chat(json!({"messages": [{"role": "user", "content": content}]})))
    };
    eventually(|| with_image("data:,")["mm"].take(), json!([{"hash": "h", "offset": 1, "length": 2}]));
    asked.try_iter().for_each(drop);
    assert_eq!(with_image(&format!("{}/image", stub.url))["fallback"]["reason"], "media");
    assert!(asked.try_recv().is_err());
}

#[test]
fn a_silent_engine_is_left_alone_and_none_is_asked_with_the_switch_off() {
    for (flag, most_calls) in [("--engine-tokenize=on", 2), ("--engine-tokenize=off", 0)] {
        let empty = tempfile::tempdir().unwrap();
        let service = Kvatlas::start(&[
            flag,
            &format!("--tokenizer=m={}", empty.path().display()),
            "--tokenize-timeout=200ms",
        ]);
        let (stub, calls) = (Stub::well("a"), Arc::new(Mutex::new(0)));
        let count = calls.clone();
        stub.tokenize_by(move |call: &mut Call| {
            *count.lock().unwrap() += 1;
            call.hang()
        });
        service.register("a", with(stub.engine.lock().unwrap().spec(), json!({"url": stub.url})));
        eventually(|| service.column("health"), json!(["healthy"]));
        let route = || service.call("POST", "/v1/route", chat(json!({}))).1["worker"].take();
        eventually(|| (route(), *calls.lock().unwrap() >= most_calls.min(1)).1, true);
        assert!((0..10).all(|_| route() == "a") && *calls.lock().unwrap() <= most_calls);
    }
}
