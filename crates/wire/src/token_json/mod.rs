//! The quick path for an array of ids, which is nearly all of a request's bytes.

#[cfg(target_arch = "x86_64")]
mod avx2;

use std::ops::Range;

/// After the vector path gives up, this many ids are read singly before it is tried again.
const SINGLE_IDS: usize = 8;

/// Parses the field's ids into `tokens`. Returns the body with that array emptied, and where the array was.
/// Gives up on anything unusual, and soon after the most ids that a prompt may have. The rest is not checked.
pub fn extract(json: &[u8], name: &str, tokens: &mut Vec<u32>) -> Option<(Vec<u8>, Range<usize>)> {
    tokens.clear();
    #[cfg(target_arch = "x86_64")]
    let read_many = avx2::read_ids;
    #[cfg(not(target_arch = "x86_64"))]
    let read_many = |_, at, _: &mut _, _| at;
    let start = find_array(json, name.as_bytes())?;
    let after = read_ids(json, start, tokens, crate::MAX_TOKENS, read_many)?;
    Some(([&json[..start], after].concat(), start - 1..json.len() - after.len() + 1))
}

/// The position after the opening bracket of the outermost object's `key`.
fn find_array(json: &[u8], key: &[u8]) -> Option<usize> {
    let mut at = 0;
    let mut depth = 0_usize;
    loop {
        match json.get(at)? {
            b'{' | b'[' => depth += 1,
            b'}' | b']' => depth = depth.checked_sub(1)?,
            b'"' => {
                let rest = json[at + 1..].strip_prefix(key).and_then(|rest| rest.strip_prefix(b"\""));
                let value = rest.and_then(|rest| skip_space(rest).strip_prefix(b":"));
                if let (1, Some(value)) = (depth, value) {
                    return Some(json.len() - skip_space(value).strip_prefix(b"[")?.len());
                }
                at += 1;
                while *json.get(at)? != b'"' {
                    at += if json[at] == b'\\' { 2 } else { 1 };
                }
            }
            _ => {}
        }
        at += 1;
    }
}

/// Returns the input from the closing bracket on.
fn read_ids<'a>(
    json: &'a [u8],
    start: usize,
    tokens: &mut Vec<u32>,
    limit: usize,
    read_many: impl Fn(&'a [u8], usize, &mut Vec<u32>, usize) -> usize,
) -> Option<&'a [u8]> {
    let mut rest = &json[start..];
    if let end @ [b']', ..] = skip_space(rest) {
        return Some(end);
    }
    while tokens.len() <= limit {
        rest = &json[read_many(json, json.len() - rest.len(), tokens, limit)..];
        for _ in 0..SINGLE_IDS {
            let (id, after) = read_id(skip_space(rest))?;
            tokens.push(id);
            rest = match skip_space(after) {
                [b',', next @ ..] => next,
                end @ [b']', ..] => return Some(end),
                _ => return None,
            };
        }
    }
    None
}

#[inline]
fn read_id(text: &[u8]) -> Option<(u32, &[u8])> {
    let length = text.iter().take(11).take_while(|byte| byte.is_ascii_digit()).count();
    let (digits @ ([_] | [b'1'..=b'9', ..]), rest) = text.split_at(length) else { return None };
    let id = digits.iter().fold(0_u64, |id, digit| id * 10 + u64::from(digit - b'0'));
    Some((id.try_into().ok()?, rest))
}

/// JSON's white space, which unlike ASCII's has no form feed.
#[inline]
fn skip_space(mut text: &[u8]) -> &[u8] {
    while let [b' ' | b'\t' | b'\n' | b'\r', rest @ ..] = text {
        text = rest;
    }
    text
}

#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::Index;
    use proptest::test_runner::RngSeed;

    use super::*;

    const HEAD: &[u8] = br#"{"token_ids":["#;

    fn lists() -> impl Strategy<Value = Vec<u8>> {
        let id = (any::<u32>(), prop_oneof![60 => 6..32_u32, 1 => 0..6_u32]).prop_map(|(id, cut)| id >> cut);
        let noise = prop_oneof![any::<u8>(), prop::sample::select(&b"0 ,]/:\n"[..])];
        let changes = prop::collection::vec((any::<Index>(), noise), 0..3);
        (prop::collection::vec(id, 0..700), any::<bool>(), changes).prop_map(|(ids, spaced, changes)| {
            let ids: Vec<_> = ids.iter().map(u32::to_string).collect();
            let mut list =
                format!(r#"{}],"workers":[1,2,3]{:64}"#, ids.join(if spaced { ", " } else { "," }), "")
                    .into_bytes();
            changes.into_iter().for_each(|(at, byte)| *at.get_mut(&mut list) = byte);
            [HEAD, &list].concat()
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 4000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
        })]

        #[test]
        fn the_vector_path_agrees_with_the_portable_one(json in lists()) {
            let (mut wide, mut portable) = (Vec::new(), Vec::new());
            let rest = read_ids(&json, HEAD.len(), &mut wide, usize::MAX, avx2::read_ids);
            prop_assert_eq!(rest, read_ids(&json, HEAD.len(), &mut portable, usize::MAX, |_, at, _, _| at));
            prop_assert_eq!(wide, portable);
        }
    }

    #[test]
    fn the_vector_path_takes_what_encoders_write_where_the_processor_can() {
        for separator in [",", ", "] {
            let json = [HEAD, format!("151643{separator}").repeat(2000).as_bytes()].concat();
            let mut tokens = Vec::new();
            avx2::read_ids(&json, HEAD.len(), &mut tokens, usize::MAX);
            assert_eq!(tokens.len() > 1980, is_x86_feature_detected!("avx2"));
        }
    }
}
