//! Each incident has a counter and a line in the log, and the lines are limited.

use serde_json::{Value, json};

use crate::engine::{Engine, prompt};
use crate::eventually;
use crate::llm::Mishap;
use crate::process::Kvatlas;
use crate::proxied::{Proxied, chat};

/// Waits for this count, and for so many lines.
#[track_caller]
fn expect(service: &Kvatlas, kind: &str, count: usize, lines: usize) {
    let observe = || {
        let (page, series) = (service.metrics(), format!("kvatlas_incidents_total{{kind=\"{kind}\"}} "));
        let counted = page.lines().find_map(|line| line.strip_prefix(&series)?.parse().ok());
        let is_its = |line: &&str| {
            serde_json::from_str::<Value>(line)
                .is_ok_and(|it| it["incident"] == kind && it["worker"].is_string())
        };
        (counted, service.log().lines().filter(is_its).count())
    };
    eventually(observe, (Some(count), lines));
}

#[test]
fn a_restart_and_cache_resets_are_told_but_not_those_before_the_worker_was_followed() {
    let (service, folder) = (Kvatlas::start(&[]), tempfile::tempdir().unwrap());
    let [events, replay] =
        ["events", "replay"].map(|name| format!("ipc://{}/{name}", folder.path().display()));
    let cleared = || json!([{"type": "AllBlocksCleared"}]);
    let mut engine = Engine::at(&events, &replay, 8);
    engine.publish(cleared());
    service.register("a", engine.spec());
    engine.await_subscriber();
    eventually(|| service.column("last_seq"), json!([0]));
    engine.serve(&prompt(0, 2));
    engine.publish(cleared());
    expect(&service, "cache_reset", 1, 1);
    (0..29).for_each(|_| engine.publish(cleared()));
    expect(&service, "cache_reset", 30, 10);

    engine.serve(&prompt(50, 2));
    service.expect(&prompt(50, 2), &[("a", 32)]);
    expect(&service, "restart", 0, 0);
    drop(engine);
    expect(&service, "events_broken", 1, 1);
    // The old replay socket removes its file as it closes.
    eventually(|| std::os::unix::net::UnixStream::connect(folder.path().join("replay")).is_err(), true);
    let mut engine = Engine::at(&events, &replay, 8);
    engine.await_subscriber();
    engine.serve(&prompt(100, 2));
    expect(&service, "events_resumed", 1, 1);
    expect(&service, "restart", 1, 1);
}

#[test]
fn an_answer_that_breaks_off_and_is_resumed_is_told_without_its_prompt() {
    let fleet = Proxied::start(2, &["--resume=tokens"]);
    let request = chat(json!({"stream": true}));
    fleet.stream(&request, &[]);
    fleet.stream(&request, &[Mishap::Cut(4)]);
    expect(&fleet.service, "answer_broken", 1, 1);
    expect(&fleet.service, "answer_resumed", 1, 1);
    assert!(!fleet.service.log().contains("secret"));
}
