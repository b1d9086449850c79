//! `--resume`: a stream that is cut anywhere gives what the engine alone would have.

use std::io::Read;
use std::sync::atomic::Ordering;

use serde_json::{Value, json};

use crate::eventually;
use crate::llm::{Mishap, REPLY, tokenizer};
use crate::proxied::{Heard, Proxied, chat, path_for, with};

fn resuming(flags: &[&str]) -> Proxied {
    Proxied::start(3, &[&["--resume=tokens", "--retry-budget=100000"], flags].concat())
}

fn streamed(more: Value) -> Value {
    with(chat(json!({"stream": true, "stream_options": {"include_usage": true}})), more)
}

fn completion(more: Value) -> Value {
    with(json!({"model": "m", "prompt": "a secret\n", "stream": true, "max_tokens": 99}), more)
}

/// Straight from a server, with the number of its events.
fn uncut(fleet: &Proxied, request: &Value) -> (Heard, usize) {
    fleet.plan(&[]);
    let sent =
        fleet.client.post(format!("{}{}", fleet.servers[0].url, path_for(request))).body(request.to_string());
    let stream = sent.send().unwrap().text().unwrap();
    (Heard::of(&stream), stream.matches("\n\n").count())
}

#[test]
fn a_cut_after_or_inside_any_event_changes_nothing() {
    let fleet = resuming(&[]);
    for request in [
        streamed(json!({})),
        streamed(json!({"stop": ["never there"]})),
        streamed(json!({"stop": ["END", "🙂!"]})),
        streamed(json!({"stop": ["END"], "include_stop_str_in_output": true})),
        streamed(json!({"stop": ["e"], "min_tokens": 5})),
        streamed(json!({"max_completion_tokens": 11, "stop": ["東京x"]})),
        streamed(json!({"return_token_ids": true, "stream_options": null})),
        completion(json!({"stop": ["END"], "stream_options": {"include_usage": true}})),
        completion(json!({"max_tokens": null})),
        completion(json!({"prompt": tokenizer::ids_of("ids\n"), "return_token_ids": true})),
    ] {
        let (expected, events) = uncut(&fleet, &request);
        assert!(expected.text.len() > 5 && REPLY.starts_with(&expected.text), "{expected:?}");
        for mishap in (0..=events + 2).flat_map(|sent| [Mishap::Cut(sent), Mishap::CutInside(sent)]) {
            assert_eq!(fleet.stream(&request, &[mishap]), expected, "{request} {mishap:?}");
        }
    }
    fleet.expect_nothing_open();
}

#[test]
fn appending_the_ids_would_not_have_been_enough_for_this_engine() {
    let fleet = resuming(&[]);
    let after = |bytes: usize, more| {
        let ids = [tokenizer::ids_of("a secret\n"), tokenizer::ids_of(REPLY)[..bytes].into()].concat();
        uncut(&fleet, &with(completion(more), json!({"prompt": ids}))).0.text
    };
    assert!(after(6, json!({})).starts_with("a secret"));
    assert!(after(REPLY.len() - 8, json!({"stop": ["END"]})).ends_with("three"));
    let request = completion(json!({"stop": ["END"], "return_token_ids": true}));
    fleet.plan(&[Mishap::Cut(3)]);
    let sent =
        fleet.client.post(format!("{}/v1/completions", fleet.servers[0].url)).body(request.to_string());
    let heard = Heard::of(&sent.send().unwrap().text().unwrap());
    assert_eq!((&*heard.text, heard.token_ids.len()), ("o", 3));
}

#[test]
fn chunks_of_several_tokens_are_cut_back_to_a_whole_character() {
    let (fleet, request) = (resuming(&[]), streamed(json!({})));
    for size in [2, 3, 5] {
        fleet.script.tokens_per_chunk.store(size, Ordering::SeqCst);
        let (expected, events) = uncut(&fleet, &request);
        for sent in 0..events {
            assert_eq!(
                fleet.stream(&request, &[Mishap::Cut(sent), Mishap::Cut(2)]),
                expected,
                "{size} {sent}"
            );
        }
    }
    fleet.script.tokens_per_chunk.store(6, Ordering::SeqCst);
    fleet
        .stream(&streamed(json!({"return_token_ids": true})), &[Mishap::Cut(2)])
        .expect_error("does not end where a token does");
}

#[test]
fn every_kind_of_failure_is_survived_and_two_in_a_row() {
    let (fleet, request) = (resuming(&["--stall-timeout=1s"]), streamed(json!({"stop": ["END"]})));
    let expected = uncut(&fleet, &request).0;
    for first in [Mishap::ErrorThenDone(7), Mishap::Abort(7), Mishap::Stall(7), Mishap::Status(503)] {
        for second in [Mishap::Cut(0), Mishap::Cut(5), Mishap::Status(500)] {
            assert_eq!(fleet.stream(&request, &[first, second]), expected, "{first:?} {second:?}");
            let servers: std::collections::HashSet<_> =
                fleet.seen().into_iter().map(|seen| seen.server).collect();
            assert_eq!(servers.len(), 3);
        }
    }
    fleet.expect_metric("proxy_faults_total{fault=\"stalled\"} 3");
    fleet.expect_nothing_open();
}

#[test]
fn comments_neither_begin_an_answer_nor_hide_a_stall() {
    let fleet = Proxied::start(2, &["--answer-timeout=1s", "--stall-timeout=1s"]);
    assert_eq!(fleet.stream(&streamed(json!({})), &[Mishap::Ping(0)]).text, REPLY);
    fleet.stream(&streamed(json!({})), &[Mishap::Ping(3)]).expect_error("stalled");
    fleet.plan(&[Mishap::Status(400)]);
    assert_eq!(fleet.post(&streamed(json!({}))).send().unwrap().status(), 400);
}

#[test]
fn a_worker_that_ignores_the_ids_is_caught_and_asked_for_a_completion() {
    let (fleet, request) = (resuming(&[]), streamed(json!({})));
    let expected = uncut(&fleet, &request).0;
    assert_eq!(fleet.stream(&request, &[Mishap::Cut(5), Mishap::IgnoreIds]), expected);
    assert_eq!(fleet.seen()[2].path, "/v1/completions");
}

#[test]
fn what_cannot_be_continued_ends_in_an_error_and_is_forwarded_untouched() {
    let fleet = resuming(&[]);
    let image = json!([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]);
    for (field, value) in [
        ("n", json!(2)),
        ("tools", json!([{"type": "function", "function": {"name": "f"}}])),
        ("response_format", json!({"type": "json_object"})),
        ("logprobs", json!(true)),
        ("echo", json!(true)),
        ("include_reasoning", json!(false)),
        ("stop", json!(["</think>"])),
        ("messages", image),
    ] {
        let request = streamed(json!({field: value}));
        fleet.stream(&request, &[Mishap::Cut(4)]).expect_error(&format!("`{field}`"));
        assert_eq!(fleet.seen().iter().map(|seen| &seen.body).collect::<Vec<_>>(), [&request.to_string()]);
        assert_eq!(fleet.stream(&request, &[Mishap::Cut(0)]).text, REPLY);
    }
    fleet.stream(&streamed(json!({})), &[Mishap::Cut(4), Mishap::Status(400)]).expect_error("400");
    fleet.expect_nothing_open();
}

#[test]
fn attempts_are_limited_for_a_request_and_for_all() {
    let (request, cuts) = (streamed(json!({})), [Mishap::Cut(3); 9]);
    let fleet = Proxied::start(4, &["--resume=tokens"]);
    fleet.stream(&request, &cuts).expect_error("--max-attempts");
    assert_eq!(fleet.seen().len(), 3);
    Proxied::start(1, &["--resume=tokens"]).stream(&request, &cuts).expect_error("no other worker");
    let fleet = Proxied::start(3, &["--resume=tokens", "--retry-budget=1"]);
    eventually(|| fleet.stream(&request, &cuts).endings[0].contains("--retry-budget"), true);
}

#[test]
fn the_lower_levels_go_no_further_than_they_say() {
    let (retrying, off) = (Proxied::start(2, &[]), Proxied::start(2, &["--resume=off"]));
    let request = streamed(json!({}));
    for early in [Mishap::CutInside(0), Mishap::ErrorThenDone(0), Mishap::Status(503)] {
        assert_eq!(retrying.stream(&request, &[early]).text, REPLY);
        off.plan(&[early]);
        assert!(
            off.post(&request).send().unwrap().text().unwrap().contains("\"error\"") && off.seen().len() == 1
        );
    }
    retrying.stream(&request, &[Mishap::CutInside(4)]).expect_error("--resume is not tokens");
    retrying.plan(&[Mishap::Cut(0)]);
    let answer: Value = retrying.post(&chat(json!({}))).send().unwrap().json().unwrap();
    assert_eq!(answer["choices"][0]["message"]["content"], REPLY);
}

#[test]
fn what_no_other_worker_continues_ends_as_the_engine_ended_it() {
    let (fleet, request) = (Proxied::start(1, &["--resume=tokens"]), streamed(json!({"stop": ["Zü!"]})));
    for (mishap, endings) in [
        (Mishap::Abort(6), &["abort", "37+5=42", "[DONE]"][..]),
        (Mishap::ErrorThenDone(6), &["oom", "[DONE]"]),
        (Mishap::DoneEarly(6), &["[DONE]"]),
    ] {
        let heard = fleet.stream(&request, &[mishap]);
        assert_eq!((&*heard.text, heard.endings), ("one Z", endings.iter().map(|&it| it.into()).collect()));
    }
}

#[test]
fn an_unbroken_answer_keeps_its_hit_after_a_stop_string() {
    let (fleet, request) = (resuming(&[]), streamed(json!({"stop": ["END"]})));
    let stream = fleet.post(&request).send().unwrap().text().unwrap();
    assert!(stream.contains("\"cached_tokens\"") && Heard::of(&stream).text.ends_with("EN "), "{stream}");
}

#[test]
fn a_client_that_leaves_during_a_resume_takes_everything_with_it() {
    let fleet = resuming(&[]);
    fleet.plan(&[Mishap::Cut(3), Mishap::Stall(0)]);
    let mut response = fleet.post(&streamed(json!({}))).send().unwrap();
    response.read_exact(&mut [0]).unwrap();
    eventually(|| fleet.seen().len(), 2);
    fleet.expect_metric("leases 1");
    drop(response);
    fleet.expect_nothing_open();
    fleet.expect_metric("proxy_requests_total{outcome=\"cancelled\"} 1");
    assert_eq!(fleet.seen().len(), 2);
}

#[test]
fn the_last_attempts_failure_is_the_one_that_the_client_sees() {
    let fleet = Proxied::start(2, &["--max-attempts=2"]);
    fleet.plan(&[Mishap::Status(503), Mishap::ErrorThenDone(0)]);
    let response = fleet.post(&streamed(json!({}))).send().unwrap();
    assert!(response.status() == 200 && response.text().unwrap().contains("oom"));
}
