//! The decoder agrees with a plain one, and a fleet takes whatever they read. Each batch has its length before it.
#![no_main]

#[path = "../../../crates/events/tests/decoder/comparable.rs"]
mod comparable;
#[allow(dead_code)]
#[path = "../../../crates/events/tests/decoder/plain.rs"]
mod plain;

use std::time::Instant;

use kvatlas_events::{Decoder, Event, Signal};
use kvatlas_fleet::{Fleet, Limits, Prompt, StreamOptions, Verification, VerifyMode};
use kvatlas_hash::{Backend, BackendChoice};
use rmpv::Value;

/// The plain decoder has no rule for text that is not UTF-8, for a key that repeats, or for two salts.
fn is_regular(value: &Value) -> bool {
    match value {
        Value::String(text) => text.is_str(),
        Value::Array(items) => items.iter().all(is_regular),
        Value::Map(entries) => {
            let count = |wanted: &Value| entries.iter().filter(|(key, _)| key == wanted).count();
            entries.iter().all(|(key, value)| count(key) == 1 && is_regular(key) && is_regular(value))
                && !(value["lora_name"].is_map() && count(&"cache_salt".into()) > 0)
        }
        _ => true,
    }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let fleet =
        Fleet::verifying(Limits::default(), Verification { mode: VerifyMode::All, seeds: Vec::new() });
    let (stream, now, mut rest) = (fleet.open("w", 0, "m", StreamOptions::default()), Instant::now(), input);
    fleet.handle(&stream, Signal::Connected { can_replay: false }, now);
    let (mut tokens, mut decoder, mut seq) = (Vec::new(), Decoder::default(), 0);
    while let [low, high, after @ ..] = rest {
        let payload;
        (payload, rest) = after.split_at(after.len().min(u16::from_le_bytes([*low, *high & 0x7f]).into()));
        if let Ok(ours) = comparable::decode(payload)
            && rmpv::decode::read_value(&mut { payload }).is_ok_and(|it| is_regular(&it))
        {
            assert_eq!(Some(ours), plain::decode(payload));
        }
        // The top bit makes a gap.
        seq += u64::from(high >> 7);
        fleet.handle(&stream, Signal::Live { seq, payload }, now);
        seq += 1;
        let Ok(mut batch) = decoder.open(payload) else { continue };
        while let Ok(Some(event)) = batch.next_event() {
            if let Event::Stored(stored) = event {
                tokens.truncate(if stored.parent.is_some() { tokens.len() } else { 0 });
                tokens.extend(stored.tokens);
            }
        }
        let prompt = Prompt { tokens: &tokens, ..Prompt::default() };
        let is_sound =
            fleet.score("m", prompt, |scores| scores.rows.iter().all(|it| it.hit.total() <= tokens.len()));
        assert_eq!(is_sound, Ok(true));
    }
    fleet.verifier(Backend::new(BackendChoice::Cpu).expect("the CPU")).drain();
    fleet.upkeep(now);
    stream.report();
    fleet.close(&stream);
});
