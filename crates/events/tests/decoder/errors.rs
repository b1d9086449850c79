//! Each way in which a batch or an event can be wrong.

use kvatlas_events::{Attention, BatchError, Decoder, EngineHash, Event, Skip, SkipReason, Stored};
use serde_json::{Value, json};

use crate::comparable::{decode, describe};

fn pack(value: Value) -> Vec<u8> {
    rmp_serde::to_vec(&value).unwrap()
}

/// Checks what `event` decodes to, and that the event after it is unharmed.
#[track_caller]
fn check(event: Value, expected: Event) {
    let (_, events, _) = decode(&pack(json!([1.0, [event, ["AllBlocksCleared"]]]))).unwrap();
    assert_eq!(events, [describe(expected), describe(Event::Cleared)]);
}

#[track_caller]
fn check_skip(event: Value, reason: SkipReason, may_remove: bool) {
    check(event, Event::Skipped(Skip { reason, may_remove }));
}

#[test]
fn a_batch_is_an_array_of_two_or_more() {
    for wrong in [json!({"events": []}), json!(7), json!([]), json!([1.0])] {
        assert_eq!(decode(&pack(wrong)), Err(BatchError::NotABatch));
    }
    assert_eq!(decode(&pack(json!([1.0, 7]))), Err(BatchError::Events));
    assert_eq!(decode(&pack(json!([1.0, [], -1]))), Err(BatchError::Rank));
    assert_eq!(decode(&pack(json!([1.0, [], null]))), Ok((1.0, vec![], None)));
    assert_eq!(decode(&pack(json!([1.0, [], 3, {"later": [1]}]))), Ok((1.0, vec![], Some(3))));
}

#[test]
fn a_timestamp_is_any_number() {
    assert_eq!(decode(&pack(json!(["noon", []]))), Err(BatchError::Timestamp));
    assert_eq!(decode(&pack(json!([1700, []]))), Ok((1700.0, vec![], None)));
}

#[test]
fn broken_msgpack_is_named() {
    assert_eq!(decode(b""), Err(BatchError::Truncated));
    assert_eq!(decode(b"\x92\x01\x91\xc1"), Err(BatchError::ReservedByte));
    assert_eq!(decode(b"\x92\x01\x90\x00"), Err(BatchError::TrailingBytes));
    assert_eq!(decode(&[&b"\x92\x01"[..], &[0x91; 100_000]].concat()), Err(BatchError::TooDeep));
}

#[test]
fn a_declared_length_reserves_nothing() {
    let hashes = b"\x92\x01\x91\x95\xabBlockStored\xdd\xff\xff\xff\xff\x01";
    let tokens = b"\x92\x01\x91\x95\xabBlockStored\x90\xc0\xdd\xff\xff\xff\xff\x01";
    for payload in [&hashes[..], tokens, b"\x93\x00\xdd\xff\xff\xff\xff"] {
        let heap = allocation_counter::measure(|| assert_eq!(decode(payload), Err(BatchError::Truncated)));
        assert!(heap.bytes_total < 4096, "{heap:?}");
    }
}

#[test]
fn an_event_without_a_type_may_have_been_a_removal() {
    for event in [json!(7), json!(null), json!([]), json!([1, 2]), json!({"block_hashes": [1]})] {
        check_skip(event, SkipReason::Untyped, true);
    }
}

#[test]
fn an_unknown_type_is_a_loss_only_if_its_name_says_so() {
    check_skip(json!(["Novelty", [1]]), SkipReason::UnknownType, false);
    check_skip(json!({"type": "Novelty"}), SkipReason::UnknownType, false);
    check_skip(json!({"type": "BlocksEvicted"}), SkipReason::UnknownType, true);
}

#[test]
fn too_few_fields() {
    check_skip(json!(["BlockStored", [1], null, [1, 2]]), SkipReason::MissingField, false);
    check_skip(json!({"type": "BlockStored", "block_hashes": [1]}), SkipReason::MissingField, false);
    check_skip(json!(["BlockRemoved"]), SkipReason::MissingField, true);
}

#[test]
fn tokens_must_be_whole_blocks() {
    check_skip(json!(["BlockStored", [1], null, [1, 2, 3], 2]), SkipReason::Ragged, false);
    check_skip(json!(["BlockStored", [1, 2], null, [1, 2], 2]), SkipReason::Ragged, false);
}

#[test]
fn tokens_need_a_positive_block_size() {
    for size in [json!(0), json!(-2), json!(null)] {
        check_skip(json!(["BlockStored", [1], null, [1, 2], size]), SkipReason::BlockSize, false);
    }
}

#[test]
fn a_field_of_the_wrong_type() {
    check_skip(json!(["BlockStored", [1], null, [1, -2], 2]), SkipReason::InvalidField, false);
    check_skip(json!(["BlockStored", [1], null, [1, 2.5], 2]), SkipReason::InvalidField, false);
    check_skip(json!(["BlockRemoved", [1, true]]), SkipReason::InvalidField, true);
    check_skip(json!(["BlockRemoved", [1], 7]), SkipReason::InvalidField, true);
}

#[test]
fn a_repeated_field_is_refused() {
    let field = b"\xacblock_hashes\x91\x01";
    let payload = [&b"\x92\x01\x91\x83\xa4type\xacBlockRemoved"[..], field, field].concat();
    let skip = Skip { reason: SkipReason::InvalidField, may_remove: true };
    assert_eq!(decode(&payload).unwrap().1, [describe(Event::Skipped(skip))]);
}

#[test]
fn stores_without_tokens_are_placeholders() {
    let placeholder = Stored { hashes: &[EngineHash(1)], ..Stored::default() };
    let aibrix = json!(["BlockStored", [1], null, [], 0]);
    let mooncake = json!({
        "type": "BlockStored", "event_type": "stored", "block_hashes": [1], "seq_hashes": [1],
        "parent_block_hash": null, "token_ids": null, "block_size": null,
    });
    check(aibrix, Event::Stored(Stored { old_layout: true, omits_extra_keys: true, ..placeholder }));
    check(mooncake, Event::Stored(placeholder));
}

#[test]
fn the_decoder_is_reusable_after_an_error() {
    let mut decoder = Decoder::default();
    let whole = pack(json!([1.0, [["BlockStored", [1], null, [5, 6], 2]]]));
    assert!(decoder.open(&whole[..whole.len() - 2]).unwrap().next_event().is_err());
    let mut batch = decoder.open(&whole).unwrap();
    assert!(matches!(batch.next_event(), Ok(Some(Event::Stored(Stored { tokens: [5, 6], .. })))));
}

#[test]
fn a_kind_of_cache_that_is_not_utf8_is_an_unknown_one() {
    let event = json!({"type": "BlockStored", "block_hashes": [], "parent_block_hash": null, "token_ids": [], "block_size": 0, "kv_cache_spec_kind": "?"});
    let mut payload = pack(json!([1.0, [event]]));
    *payload.last_mut().unwrap() = 0xff;
    let expected = Stored { attention: Attention::Other, ..Stored::default() };
    assert_eq!(decode(&payload).unwrap().1, [describe(Event::Stored(expected))]);
}

#[test]
fn repeats_end_at_a_removal_that_differs_in_more_than_its_one_hash() {
    use kvatlas_events::{BatchWriter, Decoder, EngineHash, Location};

    let (gpu, cpu) = (Location::default(), Location { medium: Some("CPU"), ..Location::default() });
    let mut writer = BatchWriter::default();
    for (hashes, location) in
        [(&[1][..], gpu), (&[2], gpu), (&[u64::MAX], gpu), (&[3], cpu), (&[4, 5], cpu), (&[6, 7], cpu)]
    {
        writer.removed(&Vec::from_iter(hashes.iter().copied().map(EngineHash)), location);
    }
    let (payload, mut decoder, mut found) = (writer.finish(0.0, 7), Decoder::default(), Vec::new());
    let mut batch = decoder.open(&payload).unwrap();
    while batch.next_event().unwrap().is_some() {
        let mut repeats = Vec::new();
        batch.read_repeats(&mut repeats);
        found.push(Vec::from_iter(repeats.iter().map(|hash| hash.0)));
    }
    assert_eq!((found, batch.finish()), (vec![vec![2, u64::MAX], vec![], vec![], vec![]], Ok(Some(7))));
}
