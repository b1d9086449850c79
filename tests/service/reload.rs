//! A configuration file that changes under a running service.

use std::os::unix::fs::symlink;

use serde_json::json;

use crate::engine::{Engine, prompt};
use crate::eventually;
use crate::process::Kvatlas;

fn table(name: &str, engine: &Engine) -> String {
    format!("[[workers]]\nname = {name:?}\nmodel = \"m\"\nevents = {:?}\n", engine.events)
}

#[test]
fn workers_follow_the_file_and_a_bad_one_loses_none() {
    let folder = tempfile::tempdir().unwrap();
    let (path, mut versions) = (folder.path().join("kvatlas.toml"), 0..);
    // As the kubelet replaces a ConfigMap.
    let mut publish = |text: &str| {
        let (version, link) =
            (folder.path().join(versions.next().unwrap().to_string()), folder.path().join("link"));
        std::fs::write(&version, text).unwrap();
        symlink(version, &link).and_then(|()| std::fs::rename(&link, &path)).unwrap();
    };
    let (mut a, b, tokens) = (Engine::start(), Engine::start(), prompt(1, 2));
    publish(&table("a", &a));
    let service = Kvatlas::start(&[&format!("--config={}", path.display())]);
    a.await_subscriber();
    a.serve(&tokens);
    let _by_api = service.join("c");

    publish(&("threads = 2\n".to_owned() + &table("a", &a) + &table("b", &b)));
    eventually(|| service.column("name"), json!(["a", "b", "c"]));
    service.logged("settings other than the workers take effect only after a restart");

    let fault = || service.call("GET", "/v1/workers", "").1["dependencies"]["config"].take();
    for (text, words) in [
        ("[[workers]]\nname = \"a\"\nmodle = 1", "modle"),
        ("# none", "empty"),
        ("model = \"x\"", "no --worker"),
        ("[[work", "line 1"),
    ] {
        publish(text);
        eventually(|| fault().as_str().is_some_and(|fault| fault.contains(words)), true);
        assert_eq!(service.column("name"), json!(["a", "b", "c"]));
    }
    assert!(service.metrics().contains("kvatlas_dependency_up{dependency=\"config\"} 0"));
    assert_eq!(service.call("GET", "/v1/status", "").1["findings"][0]["code"], "config_fault");

    service.register("b", b.spec());
    publish(&table("a", &a));
    eventually(fault, json!(null));
    assert_eq!(service.column("origin"), json!(["config", "api", "api"]));
    publish(&(table("a", &a) + &table("b", &b)));
    eventually(|| service.column("origin"), json!(["config", "config", "api"]));
    publish(&table("a", &a));
    eventually(|| service.column("name"), json!(["a", "c"]));
    eventually(fault, json!(null));
    service.expect(&tokens, &[("a", 32)]);
}
