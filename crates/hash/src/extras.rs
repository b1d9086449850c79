//! The third element of what vLLM hashes: a block's extra keys and lookahead tokens.

use crate::{Algorithm, cbor, pickle};

/// How extra keys enter a hash. Blocks without any hash alike in both.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum KeyStyle {
    /// As events show them: vLLM up to 0.30, and SGLang's default format.
    Bare,
    /// With their kind: vLLM from 0.31, and SGLang's `dynamo` format.
    #[default]
    Tagged,
}

/// In the order in which vLLM puts them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Extra<'a> {
    Adapter {
        name: &'a [u8],
        path: &'a [u8],
    },
    /// Up to vLLM 0.11.0.
    AdapterNumber(i64),
    /// The offset is there from vLLM 0.19.
    Media {
        id: &'a [u8],
        offset: Option<i64>,
    },
    Salt(&'a [u8]),
    Embeddings(&'a [u8]),
}

/// All of a block's identity but its parent and tokens.
#[derive(Clone, Copy, Debug, Default)]
pub struct Extras<'a> {
    pub keys: &'a [Extra<'a>],
    /// For SGLang, the token after the page makes it a page of EAGLE pairs.
    pub lookahead: &'a [u32],
}

/// A piece of a Python value, in the order in which it is written.
#[derive(Clone, Copy)]
pub(crate) enum Value<'a> {
    None,
    Integer(i64),
    Text(&'a [u8]),
    /// A string literal in vLLM's source, and so one object wherever it appears.
    Tag(&'a [u8]),
    Bytes(&'a [u8]),
    /// Around a tuple of this many items.
    Begin(usize),
    End(usize),
}

impl<'a> Extras<'a> {
    /// Writes nothing for Python's `None`.
    pub(crate) fn serialize(self, algorithm: Algorithm, style: KeyStyle, out: &mut Vec<u8>) {
        // The parent, unless it is an integer, and the tuple of tokens have come before.
        let mut pickler = pickle::Writer::new(if algorithm == Algorithm::Sha256Integer { 1 } else { 2 });
        let mut write =
            |value| if algorithm.is_cbor() { cbor::write(out, value) } else { pickler.write(out, value) };
        let Self { keys, lookahead } = self;
        if !lookahead.is_empty() {
            write(Value::Begin(1 + lookahead.len()));
        }
        if !keys.is_empty() {
            write(Value::Begin(keys.len()));
            keys.iter().for_each(|&key| write_key(key, style, &mut write));
            write(Value::End(keys.len()));
        } else if !lookahead.is_empty() {
            write(Value::None);
        }
        if !lookahead.is_empty() {
            lookahead.iter().for_each(|&id| write(Value::Integer(id.into())));
            write(Value::End(1 + lookahead.len()));
        }
    }
}

fn write_key<'a>(key: Extra<'a>, style: KeyStyle, write: &mut impl FnMut(Value<'a>)) {
    use Value::{Bytes, Integer, Tag, Text};
    let items: &[Value] = match (key, style) {
        (Extra::AdapterNumber(number), _) => &[Integer(number)],
        (Extra::Media { id, offset: None }, _) => &[Text(id)],
        (Extra::Adapter { name: text, .. } | Extra::Salt(text), KeyStyle::Bare) => &[Text(text)],
        (Extra::Media { id, offset: Some(offset) }, KeyStyle::Bare) => &[Text(id), Integer(offset)],
        (Extra::Embeddings(digest), KeyStyle::Bare) => &[Bytes(digest)],
        (Extra::Adapter { name, path }, KeyStyle::Tagged) => &[Tag(b"lora"), Text(name), Text(path)],
        (Extra::Media { id, offset: Some(offset) }, KeyStyle::Tagged) => {
            &[Tag(b"mm"), Text(id), Integer(offset)]
        }
        (Extra::Salt(salt), KeyStyle::Tagged) => &[Tag(b"cache_salt"), Text(salt)],
        (Extra::Embeddings(digest), KeyStyle::Tagged) => &[Tag(b"prompt_embeds"), Bytes(digest)],
    };
    if let [alone] = items {
        return write(*alone);
    }
    write(Value::Begin(items.len()));
    items.iter().for_each(|&item| write(item));
    write(Value::End(items.len()));
}
