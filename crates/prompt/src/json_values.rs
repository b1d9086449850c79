//! The limit on a request's JSON values, each of which takes some hundred bytes once it is parsed.

use crate::{Reason, Shortfall};

const MAX_VALUES: usize = 200_000;

/// Call it before these texts are parsed.
pub(crate) fn check<'a>(texts: impl Iterator<Item = &'a [u8]> + Clone) -> Result<(), Shortfall> {
    let bytes: usize = texts.clone().map(<[u8]>::len).sum();
    if bytes > 2 * MAX_VALUES && texts.map(count).sum::<usize>() > MAX_VALUES {
        return Err(Reason::TooLong.with(format!("the request has more than {MAX_VALUES} JSON values")));
    }
    Ok(())
}

fn count(json: &[u8]) -> usize {
    let mut bytes = json.iter();
    let mut is_in_string = false;
    let mut count = 0;
    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' => drop(bytes.next()),
            b'"' => is_in_string = !is_in_string,
            b',' | b'[' | b'{' if !is_in_string => count += 1,
            _ => {}
        }
    }
    count
}
