//! JSON with the numbers that Python reads and `serde_json` does not: integers of any size, NaN and the infinities.
//!
//! Each is kept as a string, which has a mark and then the number's text.

use std::fmt;
use std::sync::Arc;

use minijinja::value::{Object, ObjectRepr};
use serde_json::Value;

const MARK: &str = "\u{10fffd}number\u{10fffd}";
/// A float of this size or more may have been an integer.
const LEAST_ROUNDED: f64 = i64::MAX as f64;

pub(crate) fn parse(json: &str) -> serde_json::Result<Value> {
    match serde_json::from_str(json) {
        Ok(value) if !may_be_rounded(&value) => Ok(value),
        _ => serde_json::from_str(&with_marks(json)),
    }
}

/// As compact JSON, with the numbers as they were.
pub(crate) fn print(value: &Value) -> String {
    let json = value.to_string();
    let opening = format!("\"{MARK}");
    let mut pieces = json.split(&opening);
    let first = pieces.next().unwrap_or_default().to_owned();
    pieces.fold(first, |json, piece| match piece.split_once('"').filter(|(word, _)| needs_mark(word)) {
        Some((word, rest)) if !json.ends_with('\\') && !rest.starts_with(':') => json + word + rest,
        // A client's text may have the mark too.
        _ => json + &opening + piece,
    })
}

fn may_be_rounded(value: &Value) -> bool {
    match value {
        Value::Number(number) => {
            number.is_f64() && number.as_f64().is_some_and(|it| it == 0.0 || it.abs() >= LEAST_ROUNDED)
        }
        Value::Array(items) => items.iter().any(may_be_rounded),
        Value::Object(fields) => fields.values().any(may_be_rounded),
        _ => false,
    }
}

fn is_integer(word: &str) -> bool {
    let digits = word.strip_prefix('-').unwrap_or(word);
    digits.starts_with(|first| matches!(first, '1'..='9')) && digits.bytes().all(|it| it.is_ascii_digit())
}

fn needs_mark(word: &str) -> bool {
    if is_integer(word) {
        return word.parse::<i64>().is_err();
    }
    let overflows =
        word.ends_with(|last: char| last.is_ascii_digit()) && word.parse().is_ok_and(f64::is_infinite);
    overflows || ["NaN", "Infinity", "-Infinity"].contains(&word)
}

fn with_marks(json: &str) -> String {
    let mut marked = String::with_capacity(json.len());
    let mut rest = json;
    while let Some(first) = rest.chars().next() {
        let is_in_word = |it: char| it.is_ascii_alphanumeric() || "+-.".contains(it);
        let length = match first {
            '"' => string_length(rest),
            _ if is_in_word(first) => rest.find(|it| !is_in_word(it)).unwrap_or(rest.len()),
            _ => first.len_utf8(),
        };
        let word;
        (word, rest) = rest.split_at(length);
        match word {
            "-0" => marked.push('0'),
            _ if needs_mark(word) => marked.extend(["\"", MARK, word, "\""]),
            _ => marked += word,
        }
    }
    marked
}

/// With its quotes.
fn string_length(json: &str) -> usize {
    let mut is_escaped = true;
    let is_end = |byte: u8| {
        let was_escaped = is_escaped;
        is_escaped = !was_escaped && byte == b'\\';
        !was_escaped && byte == b'"'
    };
    json.bytes().position(is_end).map_or(json.len(), |at| at + 1)
}

/// An integer that is too long for a template to compute with. It can still print it.
pub(crate) struct Digits(String);

impl fmt::Debug for Digits {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl Object for Digits {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }
}

pub(crate) fn for_template(value: &Value) -> minijinja::Value {
    match value {
        Value::Null => ().into(),
        Value::Bool(flag) => (*flag).into(),
        Value::Number(number) => match number.as_i128() {
            Some(whole) => i64::try_from(whole).map_or_else(|_| whole.into(), Into::into),
            None => number.as_f64().into(),
        },
        Value::String(text) => match text.strip_prefix(MARK).filter(|word| needs_mark(word)) {
            Some(word) if is_integer(word) => word
                .parse::<i128>()
                .map_or_else(|_| minijinja::Value::from_object(Digits(word.into())), Into::into),
            word => {
                word.and_then(|it| it.parse::<f64>().ok()).map_or_else(|| text.as_str().into(), Into::into)
            }
        },
        Value::Array(items) => items.iter().map(for_template).collect(),
        Value::Object(fields) => minijinja::Value::from_pairs(
            fields.iter().map(|(key, value)| (key.as_str(), for_template(value))),
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::python_json::{dumps, string};

    #[test]
    fn numbers_print_as_in_python() {
        let long = "9".repeat(50);
        let json = format!(r#"{{"\\\"1e999":[18446744073709551615,-{long},-0,-0.0,1e16,1E-7,1e999,NaN]}}"#);
        let value = parse(&json).unwrap();
        let numbers = format!("18446744073709551615, -{long}, 0, -0.0, 1e+16, 1e-07");
        assert_eq!(dumps(&value), format!(r#"{{"\\\"1e999": [{numbers}, Infinity, NaN]}}"#));
        assert_eq!(string(&for_template(&value)), format!(r#"{{'\\"1e999': [{numbers}, inf, nan]}}"#));
        assert_eq!(parse(&print(&value)).unwrap(), value);
        let text = serde_json::json!([format!("{MARK}0]"), format!("{MARK}1"), format!("\"{MARK}NaN")]);
        assert_eq!(print(&text), text.to_string());
        assert!(["[inf]", "[01]", "[+1]", "\"é"].iter().all(|json| parse(json).is_err()));
    }
}
