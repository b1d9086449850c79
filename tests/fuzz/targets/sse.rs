//! Events are the same however their bytes arrive, and no stream makes its readers panic.
#![no_main]

use kvatlas_wire::{Continuation, Events, Flow, Members, Relay, Route, Step, Turn};

const REQUEST: &str =
    r#"{"model":"m","stream":true,"messages":[{"role":"user","content":"a"}],"prompt":"a"}"#;

fn events(stream: &[u8], piece_bytes: usize) -> Vec<Vec<u8>> {
    let (mut events, mut all) = (Events::default(), Vec::new());
    for piece in stream.chunks(piece_bytes) {
        events.push(piece).expect("a short event");
        all.extend(std::iter::from_fn(|| events.pop().map(<[u8]>::to_vec)));
    }
    all
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [choice, stream @ ..] = input else { return };
    let all = events(stream, usize::MAX);
    assert!(all == events(stream, usize::from(*choice) + 1) && stream.starts_with(&all.concat()));

    for route in [Route::Chat, Route::Messages, Route::Responses, Route::Generate, Route::Other] {
        let mut relay = Relay::new(route, true);
        relay.push(stream).expect("a short event");
        assert!(stream.starts_with(&relay.out));
    }

    let (mut turn, out) = (Turn::default(), &mut Vec::new());
    let is = |bit: u8| choice >> bit & 1 == 1;
    let route = if is(0) { Route::Chat } else { Route::Completions };
    let more = [
        ("stop", serde_json::json!(["é!", "the"])),
        ("max_tokens", 9.into()),
        ("return_token_ids", true.into()),
    ];
    let more: Vec<_> =
        more.into_iter().zip(2..).filter(|&(_, bit)| is(bit)).map(|(field, _)| field).collect();
    let request = Members::parse(REQUEST).expect("JSON").rewrite(|_| false, &more);
    turn.hides_ids = is(5);
    all.iter().for_each(|event| turn.pass_event(event, out));
    turn.one_token_request(route, &request, None);

    let mut continuation =
        Continuation::new(route, &request, is(1)).expect("a request that can be continued");
    let decode = |ids: &[u32], _| Some(ids.iter().map(|&id| char::from(id as u8)).collect());
    let mut all = all.iter();
    while all.len() > 0 && continuation.begin(&request, Some(64), is(6).then_some("no_stop_trim")).is_ok() {
        // A comment stands for a break.
        let mut part = all.by_ref().take_while(|event| !kvatlas_wire::is_comment(event));
        let ending = part.find_map(|event| {
            Some(continuation.take(event, out).ok()).filter(|step| matches!(step, None | Some(Step::Done)))
        });
        if ending == Some(Some(Step::Done)) || continuation.after_break(Some(&decode), out) != Ok(Flow::More)
        {
            break;
        }
    }
});
