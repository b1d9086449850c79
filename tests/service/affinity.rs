//! Conversations that stay on their workers although ids or events are missing.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::eventually;
use crate::proxied::Proxied;
use crate::stub::Stub;

/// Plays six conversations in turns on three workers, and returns what each decision went by.
fn converse(fleet: &Proxied, model: &str, path: &str, opening: impl Fn(usize) -> Value) -> BTreeSet<String> {
    let mut knowledge = BTreeSet::new();
    let workers = [0, 1, 2].map(|turn| {
        Vec::from_iter((0..6).map(|number| {
            let mut messages = vec![json!({"role": "user", "content": opening(number)})];
            messages.resize(1 + turn, json!({"role": "user", "content": "and so on ".repeat(30)}));
            let field = if path == "/v1/responses" { "input" } else { "messages" };
            let request = fleet.client.post(format!("{}{path}", fleet.url));
            let response = request.json(&json!({"model": model, field: messages})).send().unwrap();
            let header = |name: &str| response.headers()[name].to_str().unwrap().to_owned();
            assert_eq!(header("x-kvatlas-cached-tokens"), "0");
            knowledge.insert(header("x-kvatlas-knowledge"));
            header("x-kvatlas-worker")
        }))
    });
    assert!(
        workers.iter().all(|it| *it == workers[0]) && BTreeSet::from_iter(&workers[0]).len() > 1,
        "{workers:?}"
    );
    knowledge
}

fn fleet_of(model: &'static str) -> (Proxied, impl Sized) {
    let empty = tempfile::tempdir().unwrap();
    let fleet =
        Proxied::start(0, &["--reveal-hits", &format!("--tokenizer=unknown={}", empty.path().display())]);
    let stubs = Vec::from_iter(["a", "b", "c"].map(|name| Stub::well(name).listing(&[model])));
    for stub in &stubs {
        fleet.service.register(&stub.name, json!({"url": stub.url, "model": model}));
    }
    eventually(|| fleet.service.column("health"), json!(vec!["healthy"; 3]));
    (fleet, (stubs, empty))
}

#[test]
fn each_route_keeps_its_conversations_together_without_events_and_without_a_tokenizer() {
    for model in ["m", "unknown"] {
        let (fleet, _stubs) = fleet_of(model);
        for path in ["/v1/chat/completions", "/v1/messages", "/v1/responses"] {
            let opening = |number| format!("{path} {number} ").repeat(200).into();
            assert_eq!(converse(&fleet, model, path, opening), ["affinity".into()].into());
        }
    }
}

#[test]
fn conversations_that_differ_only_in_an_image_are_told_apart() {
    let (fleet, _stubs) = fleet_of("m");
    let opening = |number| json!([{"type": "image_url", "image_url": {"url": format!("data:,{number}")}}]);
    converse(&fleet, "m", "/v1/chat/completions", opening);
}
