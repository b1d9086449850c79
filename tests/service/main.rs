//! The binary as its users meet it, with libzmq as the engines.
#![allow(clippy::unwrap_used)]

mod access;
mod adapters;
mod affinity;
mod api;
mod captures;
mod configuration;
mod disaggregation;
mod discovery;
mod doctor;
mod dynamo;
mod engine;
mod engine_ids;
mod findings;
mod health;
mod incidents;
mod library;
mod llm;
mod names;
mod oracles;
mod process;
mod proxied;
mod proxy;
mod queue;
mod released;
mod reload;
mod resume;
mod routes;
mod routing;
mod scopes;
mod simulation;
mod streams;
mod stub;
mod text;
mod traits;
mod trtllm;
mod verification;
mod warm;
mod what_if;

use std::fmt::Debug;
use std::time::{Duration, Instant};

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../fixtures");
/// Only a failing test waits this long.
const PATIENCE: Duration = Duration::from_secs(30);

#[track_caller]
fn eventually<T: PartialEq<U> + Debug, U: Debug>(mut observe: impl FnMut() -> T, expected: U) {
    let deadline = Instant::now() + PATIENCE;
    while let observed = observe()
        && observed != expected
    {
        assert!(Instant::now() < deadline, "still {observed:?}, and not {expected:?}");
        std::thread::sleep(Duration::from_millis(2));
    }
}

#[test]
fn the_demo_predicts_every_hit_and_needs_no_file() {
    let folder = tempfile::tempdir().unwrap();
    let output = process::command(&["demo", "--once"]).current_dir(&folder).output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    assert!(
        output.status.success() && text.contains("1600 of 1600") && text.contains("status page at http://"),
        "{text}"
    );
}
