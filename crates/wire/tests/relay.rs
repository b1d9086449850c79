//! A real vLLM's streams, passed on and continued without a socket.
#![allow(clippy::unwrap_used)]

use kvatlas_wire::{Continuation, Flow, Members, Relay, Route};
use serde_json::{Value, json};

const REQUEST: &str = r#"{"messages":[],"prompt":"","stream":true,"stream_options":{"include_usage":true}}"#;
const RECORDINGS: [(Route, &str); 2] = [
    (Route::Chat, include_str!("../../../fixtures/samples/vllm-0.32.0-server/stream-chat.sse")),
    (Route::Completions, include_str!("../../../fixtures/samples/vllm-0.32.0-server/stream-completion.sse")),
];

fn chunks(stream: &str) -> Vec<Value> {
    stream.split("data: ").filter_map(|event| serde_json::from_str(event).ok()).collect()
}

fn text(chunk: &Value) -> Option<&str> {
    let choice = &chunk["choices"][0];
    choice["text"].as_str().or(choice["delta"]["content"].as_str())
}

/// What the engine would send if it were given these ids, which are its prompt and the start of its reply.
fn continued(recording: &str, ids: &Value) -> String {
    let mut all = chunks(recording);
    let prompt_tokens = all.last().unwrap()["usage"]["prompt_tokens"].as_u64().unwrap() as usize;
    let inherited = ids.as_array().unwrap().len() - prompt_tokens;
    all.retain(|chunk| text(chunk) != Some(""));
    all.drain(..inherited);
    all[0]["prompt_token_ids"] = ids.clone();
    let usage = &mut all.last_mut().unwrap()["usage"];
    usage["completion_tokens"] = json!(usage["completion_tokens"].as_u64().unwrap() as usize - inherited);
    all.iter().map(|chunk| format!("data: {chunk}\n\n")).collect::<String>() + "data: [DONE]\n\n"
}

#[test]
fn a_stream_passes_unchanged_however_its_bytes_arrive() {
    for (route, recording) in RECORDINGS {
        for size in [1, 7, 300, recording.len()] {
            let mut relay = Relay::new(route, true);
            let flows: Vec<_> = recording.as_bytes().chunks(size).map(|it| relay.push(it).unwrap()).collect();
            assert_eq!(flows.iter().position(|&it| it == Flow::Done), Some(flows.len() - 1));
            assert_eq!(relay.out, recording.as_bytes());
            assert_eq!(relay.usage().unwrap().cached_tokens().is_some(), recording.contains("cached_tokens"));
        }
    }
}

#[test]
fn a_stream_that_is_cut_at_any_byte_is_continued_to_the_same_answer() {
    let request = Members::parse(REQUEST).unwrap();
    for (route, recording) in RECORDINGS {
        let whole = chunks(recording);
        for cut in 0..recording.len() - 1 {
            let mut relay = Relay::new(route, true);
            let continuation =
                relay.continuation.insert(Continuation::new(route, &request, true).unwrap().into());
            continuation.begin(&request, None, None).unwrap();
            assert_eq!(relay.push(&recording.as_bytes()[..cut]), Ok(Flow::More));
            let continuation = relay.continuation.as_mut().unwrap();
            if continuation.after_break(None, &mut relay.out) == Ok(Flow::More) {
                let (_, next) = continuation.begin(&request, None, None).unwrap();
                let given =
                    [next.small("kv_transfer_params")["prompt_token_ids"].take(), next.small("prompt")];
                let rest = given.iter().find(|it| it.is_array()).map(|ids| continued(recording, ids));
                relay.begin_stream();
                assert_eq!(relay.push(rest.as_deref().unwrap_or(recording).as_bytes()), Ok(Flow::Done));
            }
            let heard = chunks(str::from_utf8(&relay.out).unwrap());
            let summary = |all: &[Value]| {
                let usage = &all.last().unwrap()["usage"];
                (all.iter().filter_map(text).collect::<String>(), usage["total_tokens"].clone())
            };
            assert_eq!(summary(&heard), summary(&whole), "{route:?}, cut at {cut}");
            assert!(relay.out.ends_with(b"data: [DONE]\n\n"));
        }
    }
}
