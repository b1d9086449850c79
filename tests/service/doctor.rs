//! `kvatlas doctor`.

use serde_json::{Value, json};

use crate::discovery::{Routes, vllm_rank};
use crate::engine::{Engine, prompt};
use crate::eventually;
use crate::process::Kvatlas;
use crate::proxied::with;
use crate::verification::{BASIC, alter, file_of, report, trace};

/// Expects these codes, and that the findings hold these words.
#[track_caller]
fn expect(arguments: &[&str], codes: &[&str], words: &str) {
    let observe = || {
        let (code, result, errors) = report(&[&["doctor", "--wait=300ms"], arguments].concat());
        let findings = result["findings"].as_array().unwrap_or_else(|| panic!("{errors}"));
        assert_eq!(code, Some(i32::from(!findings.is_empty())));
        let missing = Some(result.to_string()).filter(|text| !text.contains(words));
        (findings.iter().map(|finding| finding["code"].clone()).collect::<Value>(), missing)
    };
    eventually(observe, (json!(codes), None));
}

#[test]
fn an_engine_is_told_what_to_turn_on() {
    let (routes, mut engine) = (Routes::serve(), Engine::start());
    routes.set("/v1/models", json!({"data": [{"id": "m"}]}));
    routes.set("/kv_event_sources", json!({}));
    expect(&[&routes.url], &["events_off"], "--kv-events-config");
    routes.set("/kv_event_sources", json!({"0": {"endpoint": "tcp://127.0.0.1:1"}}));
    expect(&[&routes.url], &["nobody_bound", "no_replay"], "tcp://*:PORT");
    routes.set("/kv_event_sources", json!({"0": vllm_rank(&engine)}));
    routes.set("/server_info", json!({"disable_radix_cache": true}));
    expect(&[&routes.url], &["prefix_caching_off"], "--disable-radix-cache");
    routes.set(
        "/metrics",
        "vllm:cache_config_info{block_size=\"16\",enable_prefix_caching=\"False\"} 1.0".into(),
    );
    expect(&[&routes.url], &["prefix_caching_off"], "--enable-prefix-caching");
    engine.serve(&prompt(0, 2));
    expect(&[&routes.url], &[], "\"streams\":1");
}

#[test]
fn a_model_that_the_engine_does_not_serve_is_named() {
    let routes = Routes::serve();
    routes.set("/health", "".into());
    routes.set("/v1/models", json!({"data": [{"id": "m"}, {"id": "alias"}]}));
    let (service, engine) = (Kvatlas::start(&[]), Engine::start());
    let register =
        |model: &str| service.register("a", with(engine.spec(), json!({"url": routes.url, "model": model})));
    register("mm");
    expect(&[&service.url], &["model_differs"], r#"the engine serves \"m\""#);
    register("alias");
    eventually(|| service.column("listed_models"), json!([["m", "alias"]]));
    expect(&[&service.url], &[], "");
}

#[test]
fn an_address_that_cannot_be_examined_is_explained() {
    let (routes, service) = (Routes::serve(), Kvatlas::start(&["--proxy-listen=127.0.0.1:0"]));
    routes.set("/v1/models", json!({"data": [{"id": "m", "owned_by": "tensorrt_llm"}]}));
    let proxy = format!("http://{}", service.logged("proxying")["address"].as_str().unwrap());
    for (url, words) in
        [(&*routes.url, "their reader"), (&proxy, "is the proxy"), ("http://127.0.0.1:1", "does not answer")]
    {
        let (code, _, errors) = report(&["doctor", url]);
        assert!(code == Some(2) && errors.contains(words), "{errors}");
    }
}

#[test]
fn a_service_is_told_of_gaps_layouts_and_prompts() {
    let mut service = Kvatlas::start(&["--token=secret"]);
    service.token = Some("secret");
    assert!(report(&["doctor", &service.url]).2.contains("--token"));
    let target = [service.url.as_str(), "--token=secret"];
    expect(&target, &["no_workers"], "--worker");
    let mut engine = Engine::start();
    service.register("a", json!({"model": "m", "events": engine.events}));
    engine.await_subscriber();
    engine.serve(&prompt(0, 4));
    let other = file_of(&[json!([prompt(0, 2), prompt(900, 2)].concat())]);
    let with_prompt = [&target[..], &["--prompt", other.path().to_str().unwrap()]].concat();
    expect(&with_prompt, &["prompt_diverges", "no_replay"], "tokens 32 to 47");
    engine.serve_unheard(&[]);
    engine.serve(&[]);
    expect(&target, &["gaps", "no_replay"], "replay_endpoint");
    engine.socket.send_multipart([&b""[..], &3_u64.to_be_bytes(), b"{}"], 0).unwrap();
    expect(&target, &["unknown_layout", "gaps", "no_replay"], "not an array");
}

#[test]
fn a_capture_shows_mismatches_seeds_and_the_token_at_which_a_prompt_differs() {
    let mut lines = trace(BASIC);
    let path = |file: &tempfile::NamedTempFile| file.path().to_str().unwrap().to_owned();
    let (sound, mut tokens) = (file_of(&lines[..3]), lines[1]["token_ids"].clone());
    expect(&[&path(&sound)], &[], "");
    let asked = |prompt: Value| file_of(&[prompt]);
    expect(&[&path(&sound), "--prompt", &path(&asked(json!(tokens.as_array().unwrap()[..33])))], &[], "");
    let salted = asked(json!({"token_ids": tokens, "cache_salt": "s"}));
    expect(&[&path(&sound), "--prompt", &path(&salted)], &["prompt_misses"], "only 0 hit");
    let stored = std::mem::replace(&mut tokens[21], 999_999.into());
    let words = format!("token 21 (from 0) of the prompt is 999999, but line 3 stored {stored} there");
    expect(&[&path(&sound), "--prompt", &path(&file_of(&[tokens]))], &["prompt_diverges"], &words);

    let mut sibling = trace("plain/vllm-0.35.0-int-sha256_cbor");
    sibling
        .iter_mut()
        .filter(|line| line["kind"] == "message")
        .for_each(|line| line["frames"][0] = "b3RoZXI=".into());
    expect(&[&path(&file_of(&[sibling, lines.clone()].concat()))], &["differing_seeds"; 2], "PYTHONHASHSEED");
    alter(&mut lines, 20);
    expect(&[&path(&file_of(&lines))], &["hash_mismatch"], "hash_seed");
}

#[test]
fn an_sglang_that_cannot_be_asked_is_told_to_declare_its_kind_of_model() {
    let service = Kvatlas::start(&[]);
    let mut spec = json!({"model": "m", "events": "ipc:///nowhere", "hash_algorithm": "sglang_sha256"});
    let is_asked =
        || service.call("GET", "/v1/status", "").1["findings"].to_string().contains("model_kind_assumed");
    service.register("a", spec.clone());
    crate::eventually(is_asked, true);
    spec["loses_state"] = false.into();
    service.register("a", spec);
    assert!(!is_asked());
}
