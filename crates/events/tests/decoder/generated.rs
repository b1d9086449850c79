//! Random batches, sound and damaged, in every encoding that msgpack allows.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rmpv::Value;

use crate::comparable::decode;
use crate::plain;

fn one_of(names: &'static [&'static str]) -> impl Strategy<Value = Value> {
    prop::sample::select(names).prop_map(Value::from)
}

fn or_nil(value: impl Strategy<Value = Value>) -> impl Strategy<Value = Value> {
    prop_oneof![Just(Value::Nil), value]
}

fn array(item: impl Strategy<Value = Value>, length: usize) -> impl Strategy<Value = Value> {
    vec(item, length).prop_map(Value::Array)
}

fn anything() -> impl Strategy<Value = Value> + Clone {
    let scalar = prop_oneof![
        Just(Value::Nil),
        any::<bool>().prop_map(Value::from),
        (-3..300i64).prop_map(Value::from),
        (-4..4).prop_map(|halves| Value::F64(f64::from(halves) / 2.0)),
        "[a-z]{0,40}".prop_map(Value::from),
        vec(any::<u8>(), 0..20).prop_map(Value::Binary),
        vec(any::<u8>(), 0..20).prop_map(|data| Value::Ext(1, data)),
    ];
    scalar.prop_recursive(2, 8, 3, |inner| vec(inner, 0..3).prop_map(Value::Array))
}

fn hash() -> impl Strategy<Value = Value> {
    prop_oneof![
        any::<u64>().prop_map(Value::from),
        any::<i64>().prop_map(Value::from),
        vec(any::<u8>(), 32).prop_map(Value::Binary),
    ]
}

fn token() -> impl Strategy<Value = Value> {
    let fitting = (any::<u32>(), 0..32).prop_map(|(bits, shift)| Value::from(bits >> shift));
    prop_oneof![200 => fitting, 1 => Just(Value::from(1u64 << 40)), 1 => Just(Value::from(-1))]
}

fn fields(blocks: usize, size: usize, skipped: usize) -> impl Strategy<Value = Vec<(&'static str, Value)>> {
    let tokens = (blocks + skipped) * size;
    let key = prop_oneof![
        anything(),
        (-40..40i64).prop_map(|offset| Value::Array(vec!["id".into(), offset.into()]))
    ];
    let values = [
        array(hash(), blocks).boxed(),
        or_nil(hash()).boxed(),
        prop_oneof![4 => array(token(), tokens), 1 => array(array(token(), 2), tokens)].boxed(),
        Just(Value::from(size)).boxed(),
        or_nil((-1..3).prop_map(Value::from)).boxed(),
        or_nil(one_of(&["GPU", "gpu", "CPU"])).boxed(),
        or_nil(one_of(&["sql", ""])).boxed(),
        or_nil(array(or_nil(vec(key, 0..3).prop_map(Value::Array)), blocks)).boxed(),
        or_nil((0..3).prop_map(Value::from)).boxed(),
        or_nil(one_of(&["full_attention", "sliding_window", "mamba", "cross_attention"])).boxed(),
        or_nil(Just(Value::from(48))).boxed(),
        or_nil(one_of(&["LOCAL", "REMOTE"])).boxed(),
        or_nil(one_of(&["fs"])).boxed(),
        or_nil(one_of(&["tenant"])).boxed(),
        or_nil(array(array(token(), 1), blocks)).boxed(),
        anything().boxed(),
    ];
    let later = ["locality", "ownership", "cache_salt", "lookahead_token_ids", "novel"];
    let values = values.map(|value| prop_oneof![40 => value, 1 => anything()]);
    values.prop_map(move |values| plain::STORED_FIELDS.into_iter().chain(later).zip(values).collect())
}

fn event() -> impl Strategy<Value = Value> {
    let name = prop_oneof![
        6 => Just(Value::from("BlockStored")),
        2 => Just(Value::from("BlockRemoved")),
        1 => one_of(&["AllBlocksCleared", "Novelty", "BlockEvicted"]),
    ];
    let fields =
        (0..4usize, 0..24usize, 0..2usize).prop_flat_map(|(blocks, size, more)| fields(blocks, size, more));
    let shaped = (name, fields, 0..24usize, any::<bool>(), 0..17usize).prop_map(
        |(name, mut fields, kept, map, turn)| {
            fields.truncate(kept);
            if !map && name.as_str() == Some("BlockRemoved") {
                fields.retain(|(field, _)| plain::REMOVED_FIELDS.contains(field));
            }
            fields.insert(0, ("type", name));
            if !map {
                return Value::Array(fields.into_iter().map(|(_, value)| value).collect());
            }
            let turn = turn % fields.len();
            fields.rotate_left(turn);
            Value::Map(fields.into_iter().map(|(name, value)| (name.into(), value)).collect())
        },
    );
    // A random text could spell a word such as "drop", which the plain decoder does not look for.
    prop_oneof![20 => shaped, 1 => anything().prop_filter("named", |value| !value[0].is_str())]
}

/// Encodes like `rmpv`, but often in a wider form than needed, as Go's encoder does.
fn encode(value: &Value, widen: &mut impl Iterator<Item = u8>, out: &mut Vec<u8>) {
    use rmp::encode as write;
    match (value, value.as_u64(), widen.next().unwrap()) {
        (_, Some(number @ 0..=0xffff_ffff), 0) => write::write_u32(out, number as u32).unwrap(),
        (_, Some(number), 1) => write::write_u64(out, number).unwrap(),
        (Value::Integer(number), _, 2) if number.is_i64() => {
            write::write_i64(out, number.as_i64().unwrap()).unwrap()
        }
        (Value::Array(items), _, choice) => {
            match choice {
                0 => out.extend([0xdd].into_iter().chain((items.len() as u32).to_be_bytes())),
                _ => drop(write::write_array_len(out, items.len() as u32)),
            }
            items.iter().for_each(|item| encode(item, widen, out));
        }
        (Value::Map(entries), ..) => {
            write::write_map_len(out, entries.len() as u32).unwrap();
            entries.iter().flat_map(|(key, value)| [key, value]).for_each(|item| encode(item, widen, out));
        }
        _ => rmpv::encode::write_value(out, value).unwrap(),
    }
}

fn payload() -> impl Strategy<Value = Vec<u8>> {
    let timestamp = prop_oneof![20 => Just(Value::F64(1.5)), 1 => anything()];
    let rank = prop_oneof![20 => or_nil((0..9).prop_map(Value::from)), 1 => anything()];
    let parts = (timestamp, vec(event(), 0..4), rank, anything(), 2..5usize, vec(0..40u8, 1..30));
    parts.prop_map(|(timestamp, events, rank, later, kept, widen)| {
        let mut out = Vec::new();
        let batch = Value::Array([timestamp, Value::Array(events), rank, later][..kept].to_vec());
        encode(&batch, &mut widen.into_iter().cycle(), &mut out);
        out
    })
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1500, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn agrees_with_the_plain_decoder(payload in payload()) {
        prop_assert_eq!(decode(&payload).ok(), plain::decode(&payload));
    }

    #[test]
    fn a_cut_payload_is_an_error(payload in payload(), cut: prop::sample::Index) {
        prop_assert!(decode(&payload[..cut.index(payload.len())]).is_err());
    }

    #[test]
    fn a_damaged_payload_is_accepted_only_if_it_is_a_batch(
        mut payload in payload(),
        damage in vec(any::<(prop::sample::Index, u8)>(), 1..4),
    ) {
        for (at, byte) in damage {
            *at.get_mut(&mut payload) = byte;
        }
        if let Ok((_, events, _)) = decode(&payload) {
            prop_assert_eq!(Some(events.len()), plain::decode(&payload).map(|batch| batch.1.len()));
        }
    }
}
