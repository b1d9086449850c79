//! The proxy's API keys, request ids and access log.

use serde_json::json;
use tempfile::NamedTempFile;

use crate::eventually;
use crate::process::command;
use crate::proxied::{Proxied, chat};
use crate::stub::Stub;

pub(crate) fn key_file(text: &str) -> (NamedTempFile, String) {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    let flag = format!("--proxy-keys={}", file.path().display());
    (file, flag)
}

#[test]
fn keys_are_required_replaced_by_the_engines_and_read_again() {
    let (file, flag) = key_file("\u{feff}[[keys]]\r\nkey = 'sk-first'\r\ntenant = 'équipe a'\r\n");
    let fleet = Proxied::start(0, &[&flag, "--engine-key=sk-engine", "--access-log"]);
    let keyed = Stub::start("a", |call| {
        if call.request.path != "/health" && call.request.header("authorization") != Some("Bearer sk-engine")
        {
            call.refuse(401)
        }
    });
    let stub = fleet.enlist_with(keyed, json!({"model": null}));
    let status =
        |name, value| fleet.post(&chat(json!({}))).header(name, value).send().unwrap().status().as_u16();
    assert_eq!([status("authorization", "Bearer sk-first"), status("x-api-key", "sk-first")], [200; 2]);
    assert_eq!([status("authorization", "Bearer sk-engine"), status("x-other", "sk-first")], [401; 2]);
    let get = |path| fleet.client.get(format!("{}{path}", fleet.url)).send().unwrap().status();
    assert_eq!([get("/health"), get("/v1/models")], [200, 401]);
    let preflight = fleet.client.request("OPTIONS".parse().unwrap(), format!("{}/v1/messages", fleet.url));
    assert!(!preflight.body("sk-first").send().unwrap().headers().contains_key("x-kvatlas-worker"));
    assert!(stub.calls.lock().unwrap().last().unwrap().body.is_empty());
    assert!(!format!("{:?}", stub.take_calls()).contains("sk-first"));
    let line = fleet.service.logged("request");
    let logged = ["tenant", "path", "status", "worker", "outcome"].map(|field| &line[field]);
    assert_eq!(json!(logged), json!(["équipe a", "/v1/chat/completions", 200, "a", "answered"]));

    std::fs::write(&file, "[[keys]]\nkey = sk-second\n").unwrap();
    assert!(
        fleet.service.logged("carrying on without a dependency")["cause"]
            .as_str()
            .unwrap()
            .contains("line 2")
    );
    assert_eq!(status("x-api-key", "sk-first"), 200);
    std::fs::write(&file, "[[keys]]\nkey = 'sk-second'\ntenant = 'b'\n").unwrap();
    eventually(|| [status("x-api-key", "sk-first"), status("x-api-key", "sk-second")], [401, 200]);
    assert!(["sk-", "a secret"].iter().all(|private| !fleet.service.log().contains(private)));
}

#[test]
fn a_bad_key_file_is_named_with_its_fault_and_without_its_keys() {
    for (text, words) in [
        ("", "keys = []"),
        ("sk-secret = 'a'", "[[keys]]"),
        ("[[keys]]\nkey = 'sk-secret'", "table 1: `tenant`"),
        ("[[keys]]\nkey = 'sk-secret and more'\ntenant = 'a'", "without spaces"),
        (
            "keys = [{key = 'sk-secret', tenant = 'a'}, {key = 'sk-secret', tenant = 'b'}]",
            "table 2: an earlier",
        ),
    ] {
        let (_file, flag) = key_file(text);
        let output = command(&["serve", "--listen=127.0.0.1:0", "--proxy-listen=127.0.0.1:0", &flag])
            .output()
            .unwrap();
        let said = String::from_utf8(output.stderr).unwrap();
        assert!(!output.status.success() && said.contains(words) && !said.contains("secret"), "{said}");
    }
}

#[test]
fn without_keys_of_its_own_the_proxy_lends_nobody_the_engines() {
    let fleet = Proxied::start(0, &["--engine-key=sk-engine"]);
    let stub = fleet.enlist(Stub::well("a"));
    fleet.complete(json!({}));
    assert_eq!(stub.take_calls()[0].header("authorization"), None);
}

#[test]
fn a_request_id_is_passed_on_or_made_unless_the_body_has_one() {
    let fleet = Proxied::start(0, &[]);
    let stub = fleet.enlist(Stub::well("a"));
    let ids = |more, given: Option<&str>| {
        let request = given.into_iter().fold(fleet.post(&chat(more)), |it, id| it.header("x-request-id", id));
        let told = request.send().unwrap().headers()["x-request-id"].to_str().unwrap().to_owned();
        (told, stub.take_calls()[0].header("x-request-id").map(str::to_owned))
    };
    assert_eq!(ids(json!({}), Some("mine")), ("mine".into(), Some("mine".into())));
    let (made, sent) = ids(json!({}), None);
    assert!(made.len() == 32 && sent == Some(made.clone()) && made != ids(json!({}), None).0);
    assert_eq!(ids(json!({"request_id": "mine"}), None).1, None);
}
