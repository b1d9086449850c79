//! Values as Python prints them. The `tojson` filter of `transformers` is `json.dumps`.

use std::fmt::Write;

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, ErrorKind, Value};

use crate::python_numbers::{Digits, for_template};

const MAX_DEPTH: usize = 256;
const MAX_INDENT: usize = 64;

struct Writer {
    text: String,
    /// It writes Python's own literals, and not JSON's.
    is_repr: bool,
    ensure_ascii: bool,
    sort_keys: bool,
    indent: Option<String>,
    separators: [String; 2],
}

pub(crate) fn tojson(value: &Value, ensure_ascii: Option<Value>, options: Kwargs) -> Result<String, Error> {
    let indent = options.get::<Option<Value>>("indent")?.filter(|it| !it.is_none());
    let indent =
        indent.map(|it| it.as_usize().map_or(it.to_string(), |width| " ".repeat(width.min(MAX_INDENT))));
    let separators = match options.get::<Option<Vec<String>>>("separators")?.map(<[_; 2]>::try_from) {
        Some(Ok(given)) => given,
        _ => [if indent.is_some() { "," } else { ", " }.into(), ": ".into()],
    };
    let ensure_ascii =
        options.get::<Option<Value>>("ensure_ascii")?.or(ensure_ascii).is_some_and(|it| it.is_true());
    let sort_keys = options.get::<Option<Value>>("sort_keys")?.is_some_and(|it| it.is_true());
    options.assert_all_used()?;
    Writer { text: String::new(), is_repr: false, ensure_ascii, sort_keys, indent, separators }.write(value)
}

/// As `json.dumps` without options.
pub(crate) fn dumps(value: &serde_json::Value) -> String {
    Writer::on_one_line(false).write(&for_template(value)).unwrap_or_default()
}

impl Writer {
    fn on_one_line(is_repr: bool) -> Self {
        let separators = [", ", ": "].map(String::from);
        Self { text: String::new(), is_repr, ensure_ascii: true, sort_keys: false, indent: None, separators }
    }

    fn write(mut self, value: &Value) -> Result<String, Error> {
        self.value(value, 0).map(|()| self.text)
    }

    fn value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        match value.kind() {
            _ if depth > MAX_DEPTH => {
                return Err(Error::new(ErrorKind::InvalidOperation, "it is nested too deep"));
            }
            ValueKind::Seq | ValueKind::Iterable => self.items(value, ['[', ']'], depth)?,
            ValueKind::Map => self.items(value, ['{', '}'], depth)?,
            ValueKind::Number if value.is_integer() => write!(self.text, "{value}")?,
            ValueKind::Number if self.is_repr => self.text += &float(value.clone().try_into()?),
            ValueKind::Number => {
                self.text +=
                    &float(value.clone().try_into()?).replace("inf", "Infinity").replace("nan", "NaN")
            }
            _ if self.is_repr || value.downcast_object_ref::<Digits>().is_some() => {
                write!(self.text, "{value:?}")?
            }
            ValueKind::None => self.text += "null",
            ValueKind::Bool => self.text += if value.is_true() { "true" } else { "false" },
            ValueKind::String => self.string(value.as_str().unwrap_or_default())?,
            kind => return Err(Error::new(ErrorKind::InvalidOperation, format!("{kind} is not JSON"))),
        }
        Ok(())
    }

    fn items(&mut self, whole: &Value, [open, close]: [char; 2], depth: usize) -> Result<(), Error> {
        let is_map = open == '{';
        let mut items = whole.try_iter()?.collect::<Vec<_>>();
        if is_map && self.sort_keys {
            items.sort();
        }
        self.text.push(open);
        for (at, item) in items.iter().enumerate() {
            self.text += if at > 0 { &self.separators[0] } else { "" };
            self.new_line(depth + 1);
            if is_map {
                self.value(&if self.is_repr { item.clone() } else { item.to_string().into() }, depth)?;
                self.text += &self.separators[1];
            }
            self.value(&if is_map { whole.get_item(item)? } else { item.clone() }, depth + 1)?;
        }
        if !items.is_empty() {
            self.new_line(depth);
        }
        self.text.push(close);
        Ok(())
    }

    fn new_line(&mut self, depth: usize) {
        if let Some(indent) = &self.indent {
            self.text += "\n";
            self.text += &indent.repeat(depth);
        }
    }

    fn string(&mut self, text: &str) -> std::fmt::Result {
        let quoted = serde_json::Value::from(text).to_string();
        if !self.ensure_ascii {
            return self.text.write_str(&quoted);
        }
        quoted.encode_utf16().try_for_each(|unit| match u8::try_from(unit) {
            Ok(ascii @ ..0x7f) => self.text.write_char(ascii.into()),
            _ => write!(self.text, "\\u{unit:04x}"),
        })
    }
}

/// As Python's `str`.
pub(crate) fn string(value: &Value) -> String {
    let may_have_floats = matches!(value.kind(), ValueKind::Number | ValueKind::Seq | ValueKind::Map);
    let written = may_have_floats.then(|| Writer::on_one_line(true).write(value).ok());
    written.flatten().unwrap_or_else(|| value.to_string())
}

/// Rust's shortest form, but with Python's exponent.
fn float(number: f64) -> String {
    let text = format!("{number:?}").to_lowercase();
    match text.split_once('e').and_then(|(digits, power)| Some((digits, power.parse::<i32>().ok()?))) {
        Some((digits, power)) => format!("{digits}e{power:+03}"),
        None => text,
    }
}
