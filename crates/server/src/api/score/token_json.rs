//! The quick path for `token_ids`, which is nearly all of a request's bytes.

const KEY: &[u8] = b"\"token_ids\"";

/// Parses the ids into `tokens`, and returns the body with that array emptied. Gives up on anything
/// unusual, and soon after `limit` ids. The rest of the body is not checked.
pub(super) fn extract(json: &[u8], tokens: &mut Vec<u32>, limit: usize) -> Option<Vec<u8>> {
    tokens.clear();
    let (before, items) = json.split_at(find_array(json)?);
    Some([before, read_ids(items, tokens, limit)?].concat())
}

/// The position after the opening bracket of the outermost object's `token_ids`.
fn find_array(json: &[u8]) -> Option<usize> {
    let (mut at, mut depth) = (0, 0_usize);
    loop {
        match json.get(at)? {
            b'{' | b'[' => depth += 1,
            b'}' | b']' => depth = depth.checked_sub(1)?,
            b'"' => {
                let value = json[at..].strip_prefix(KEY).and_then(|rest| skip_space(rest).strip_prefix(b":"));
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
fn read_ids<'a>(items: &'a [u8], tokens: &mut Vec<u32>, limit: usize) -> Option<&'a [u8]> {
    let mut rest = skip_space(items);
    if rest.starts_with(b"]") {
        return Some(rest);
    }
    while tokens.len() <= limit {
        let (id, after) = read_id(skip_space(rest))?;
        tokens.push(id);
        rest = match skip_space(after) {
            [b',', next @ ..] => next,
            end @ [b']', ..] => return Some(end),
            _ => return None,
        };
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
