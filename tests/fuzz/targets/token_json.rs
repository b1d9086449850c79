//! The quick path for ids agrees with serde_json on whatever it takes.
#![no_main]

use kvatlas_wire::{Members, token_json};
use serde_json::Value;

libfuzzer_sys::fuzz_target!(|json: &[u8]| {
    let mut ids = Vec::new();
    let Some((rest, _)) = token_json::extract(json, "token_ids", &mut ids) else { return };
    let [whole, rest] = [json, &rest].map(|json| serde_json::from_slice::<Value>(json).ok());
    assert_eq!(whole.is_some(), rest.is_some());
    let (Some(whole), Some(mut rest)) = (whole, rest) else { return };
    // Of two such keys serde_json keeps the last, and the API refuses the body.
    let members = Members::parse(json.to_vec()).expect("an object");
    if members.entries().filter(|&(name, _)| name == "token_ids").count() == 1 {
        rest["token_ids"] = ids.into();
        assert_eq!(whole, rest);
    }
});
