//! `prompt` and `messages` in the API, and where tokenizers come from.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, channel};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::engine::Engine;
use crate::llm::tokenizer::{self, ids_of, prompt_of};
use crate::process::{Kvatlas, command};
use crate::proxied::{Proxied, chat, with};
use crate::stub::{Call, Stub};

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

/// A hub with the simulated model, which tells the head of each request.
fn hub() -> (String, Receiver<String>) {
    let (listener, (sender, heads), folder) =
        (TcpListener::bind("127.0.0.1:0").unwrap(), channel(), tokenizer::folder());
    let url = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut socket in listener.incoming().flatten() {
            let head: String = BufReader::new(&socket)
                .lines()
                .map_while(Result::ok)
                .take_while(|it| !it.is_empty())
                .collect();
            let file = std::fs::read(
                folder.path().join(head.split(' ').nth(1).unwrap().rsplit('/').next().unwrap()),
            );
            let (is_refused, is_mirrored) = (head.contains("/refused/"), head.contains("/mirrored/"));
            sender.send(head).ok();
            let status = match &file {
                _ if is_refused => "404 X\r\nx-error-code: RepoNotFound",
                _ if is_mirrored => "404 X",
                Ok(_) => "200 X",
                Err(_) => "404 X\r\nx-error-code: EntryNotFound",
            };
            let head = format!("HTTP/1.1 {status}\r\nx-repo-commit: {COMMIT}\r\nconnection: close\r\n\r\n");
            socket.write_all(&[head.into_bytes(), file.unwrap_or_default()].concat()).ok();
        }
    });
    (url, heads)
}

#[test]
fn a_chat_scores_as_its_ids_do_and_media_leave_the_part_before_them() {
    let fleet = Proxied::start(2, &[]);
    let mut request = chat(
        json!({"messages": [{"role": "system", "content": "x".repeat(100)}, {"role": "user", "content": "y".repeat(100)}]}),
    );
    let ids = prompt_of(&request);
    fleet.servers[1].engine.lock().unwrap().serve(&ids);
    fleet.service.expect(&ids, &[("w1", 224)]);
    let call = |path, request: &Value| fleet.service.call("POST", path, request).1;
    assert_eq!(call("/v1/tokenize", &request), json!({"token_ids": ids}));
    assert_eq!(call("/v1/score", &request), call("/v1/score", &json!({"model": "m", "token_ids": ids})));
    let best = |more| call("/v1/score", &with(request.clone(), more))["scores"][0]["cached_tokens"].clone();
    assert_eq!(best(json!({"temperature": 0, "n": 1, "stream_options": {}})), 224);
    assert_eq!(best(json!({"messages": null, "prompt": ids, "max_tokens": 1})), 224);
    assert_eq!(best(json!({"echo": true})), Value::Null);
    assert_eq!(best(json!({"kv_transfer_params": {"prompt_token_ids": [1]}})), Value::Null);
    assert_eq!(call("/v1/tokenize", &json!({"model": "m", "prompt": "é"}))["token_ids"], json!(ids_of("é")));

    request["messages"][1]["content"] =
        json!([{"type": "text", "text": "y"}, {"type": "image_url", "image_url": {"url": "data:,"}}]);
    let answer = call("/v1/route", &request);
    assert_eq!(
        (&answer["worker"], &answer["cached_tokens"], &answer["fallback"]["reason"]),
        (&json!("w1"), &json!(96), &json!("media"))
    );
    assert_eq!(fleet.post(&request).send().unwrap().headers()["x-kvatlas-fallback"], "media");
    fleet.expect_metric("tokenize_fallbacks_total{reason=\"media\"} 2");
    assert_eq!(
        call("/v1/score", &chat(json!({"documents": vec![[0]; 150_000]})))["fallback"]["reason"],
        "too_long"
    );
    let tool_call =
        json!({"function": {"name": "f", "arguments": json!({"a": vec![0; 150_000]}).to_string()}});
    let calls = json!({"messages": [{"role": "assistant", "tool_calls": [&tool_call, &tool_call]}]});
    assert_eq!(call("/v1/score", &chat(calls))["fallback"]["reason"], "too_long");
    for (fields, words) in [
        (json!({"messages": null, "prompt": [1, -2]}), "`prompt` must be"),
        (json!({"temperature": 0, "cache_slat": "a"}), "`cache_slat`; did you mean `cache_salt`"),
        (json!({"messages": null, "token_ids": [1], "temperature": 0}), "`temperature`"),
        (json!({"prompt": "x"}), "exactly one"),
        (json!({"messages": [{}]}), "messages[0]"),
        (json!({"tools": [{}]}), "`tools`"),
    ] {
        let (status, answer) = fleet.service.call("POST", "/v1/score", chat(fields));
        assert!(status == 400 && answer["error"]["message"].as_str().unwrap().contains(words), "{answer}");
    }
}

#[test]
fn a_stalled_tokenizer_holds_up_neither_ids_nor_routing() {
    let slow = tokenizer::folder_with(
        "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}",
    );
    let service = Kvatlas::start(&[
        &format!("--tokenizer=m={}", slow.path().display()),
        "--tokenize-timeout=5ms",
        "--threads=1",
    ]);
    let _engine = service.join("a");
    service.call("POST", "/v1/tokenize", json!({"model": "m", "prompt": ""}));
    let mut reasons: Vec<_> =
        (0..300).map(|_| service.call("POST", "/v1/route", chat(json!({}))).1).collect();
    assert!(reasons.iter().all(|answer| answer["worker"] == "a"));
    reasons = reasons.into_iter().map(|mut answer| answer["fallback"]["reason"].take()).collect();
    assert!(
        reasons[0] == "deadline" && reasons.iter().all(|it| it == "deadline" || it == "overloaded"),
        "{reasons:?}"
    );
    assert_eq!(
        service.call("POST", "/v1/score", json!({"model": "m", "token_ids": [1]})).1,
        json!({"prompt_tokens": 1, "scores": []})
    );
}

#[test]
fn a_tokenizer_is_fetched_by_the_models_name_once_and_never_for_a_topic() {
    let ((endpoint, heads), home) = (hub(), tempfile::tempdir().unwrap());
    let start = |offline: &str| {
        let mut serve = command(&["serve", "--listen=127.0.0.1:0", "--events-listen=tcp://127.0.0.1:0"]);
        serve
            .env("HF_ENDPOINT", &endpoint)
            .env("HF_HOME", home.path())
            .env("HF_TOKEN", "t0ken")
            .env("HF_HUB_OFFLINE", offline);
        let service = Kvatlas::spawn(&mut serve);
        service.register("a", json!({"model": "org/m", "events": "ipc:///nowhere"}));
        service
    };
    let tokenize =
        |service: &Kvatlas, model| service.call("POST", "/v1/tokenize", chat(json!({"model": model}))).1;
    let (expected, service) = (json!({"token_ids": prompt_of(&chat(json!({})))}), start("1"));
    assert!(tokenize(&service, "org/m")["fallback"]["message"].as_str().unwrap().contains("HF_HUB_OFFLINE"));
    assert_eq!(service.call("GET", "/readyz", "").0, 200);
    let status = service.call("GET", "/v1/status", "").1;
    assert!(status["findings"].as_array().unwrap().iter().any(|it| it["code"] == "tokenizer_fault"));
    service.call("DELETE", "/v1/workers/a", "");
    crate::eventually(
        || service.call("GET", "/v1/workers", "").1["dependencies"].take(),
        json!({"tokenizer": null}),
    );

    let service = start("");
    let mut engine =
        Engine::dial(service.logged("listening for engines")["endpoint"].as_str().unwrap(), "kv@b@m");
    engine.serve(&crate::engine::prompt(0, 1));
    service.expect(&crate::engine::prompt(0, 1), &[("b", 16)]);
    assert!(tokenize(&service, "m")["fallback"]["reason"] == "no_tokenizer" && heads.try_recv().is_err());

    assert_eq!(tokenize(&service, "org/m"), expected);
    let asked: Vec<_> = heads.try_iter().collect();
    assert!(
        asked[0].starts_with("GET /org/m/resolve/main/")
            && asked[1].contains(COMMIT)
            && asked[1].contains("Bearer t0ken"),
        "{asked:?}"
    );
    assert!(home.path().join(format!("hub/models--org--m/snapshots/{COMMIT}/tokenizer.json")).exists());
    assert!(tokenize(&start(""), "org/m") == expected && heads.try_recv().is_err());
    assert!(!service.log().contains("t0ken"));
}

#[test]
fn only_the_hubs_word_on_one_file_marks_it_as_absent_in_the_shared_cache() {
    let ((endpoint, _heads), cache) = (hub(), tempfile::tempdir().unwrap());
    let mut serve = command(&["serve", "--listen=127.0.0.1:0"]);
    let service = Kvatlas::spawn(serve.env("HF_ENDPOINT", endpoint).env("HF_HUB_CACHE", cache.path()));
    for (model, words, is_marked) in
        [("refused", "HF_TOKEN", false), ("mirrored", "no tokenizer.json", false), ("m", "", true)]
    {
        let folder = cache.path().join(format!("models--{model}"));
        std::fs::create_dir_all(folder.join("refs")).unwrap();
        std::fs::write(folder.join("refs/main"), COMMIT).unwrap();
        service.register(model, json!({"model": model, "events": "ipc:///nowhere"}));
        let answer = service.call("POST", "/v1/tokenize", chat(json!({"model": model}))).1;
        assert!(answer["fallback"]["message"].as_str().unwrap_or_default().contains(words), "{answer}");
        assert_eq!(folder.join(".no_exist").exists(), is_marked, "{model}");
    }
}

/// A service whose one worker serves `org/tuned` as `m`, and whose hub is the stub with this script.
fn behind_hub(script: impl Fn(&mut Call) + Send + Sync + 'static) -> (Kvatlas, [Arc<Stub>; 2], TempDir) {
    let (files, cache) = (tokenizer::folder(), tempfile::tempdir().unwrap());
    let hub = Stub::start("hub", move |call| {
        script(call);
        let name = call.request.path.rsplit('/').next().unwrap();
        std::fs::read_to_string(files.path().join(name)).into_iter().for_each(|file| call.reply(200, file));
    });
    let worker = Stub::start("a", |call| {
        if call.request.path == "/v1/models" {
            call.reply(200, json!({"data": [{"id": "m", "root": "org/tuned", "owned_by": "vllm"}]}))
        }
    });
    let mut serve = command(&["serve", "--listen=127.0.0.1:0", "--tokenize-timeout=300ms"]);
    let service = Kvatlas::spawn(serve.env("HF_ENDPOINT", &hub.url).env("HF_HUB_CACHE", cache.path()));
    service.register("a", json!({"url": worker.url, "model": "m"}));
    crate::eventually(|| service.column("health"), json!(["healthy"]));
    (service, [hub, worker], cache)
}

#[test]
fn a_passing_fault_of_the_hub_is_tried_again_and_brings_no_other_models_files() {
    for file in ["tokenizer.json", "chat_template.jinja"] {
        let (has_failed, (sender, paths)) = (AtomicBool::new(false), channel());
        let (service, _stubs, _cache) = behind_hub(move |call| {
            sender.send(call.request.path.clone()).unwrap();
            if call.request.path.ends_with(file) && !has_failed.swap(true, Ordering::SeqCst) {
                call.refuse(503)
            } else if call.request.path.ends_with(".jinja") {
                call.reply(200, "own")
            }
        });
        let ids = || service.call("POST", "/v1/tokenize", chat(json!({}))).1["token_ids"].take();
        crate::eventually(ids, json!(ids_of("own")));
        assert!(paths.try_iter().all(|path| path.starts_with("/org/tuned/")));
    }
}

#[test]
fn sglangs_tokenizer_is_found_behind_its_served_name() {
    let (service, folder) = (Kvatlas::start(&[]), tokenizer::folder());
    let info = json!({"model_path": "/absent", "tokenizer_path": folder.path()});
    let stub = Stub::of_owner("a", "sglang", move |call| {
        if call.request.path == "/model_info" {
            call.reply(200, &info)
        }
    });
    service.register("a", json!({"url": stub.url, "model": "m"}));
    crate::eventually(|| service.column("health"), json!(["healthy"]));
    let answer = || service.call("POST", "/v1/tokenize", json!({"model": "m", "prompt": "a"})).1;
    crate::eventually(answer, json!({"token_ids": [97]}));
}
