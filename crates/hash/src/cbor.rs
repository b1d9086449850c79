//! As much of canonical CBOR as vLLM's hashes use.

use crate::extras::Value;

pub(crate) const NULL: u8 = 0xf6;
pub(crate) const UNSIGNED: u8 = 0;
const NEGATIVE: u8 = 1 << 5;
pub(crate) const BYTES: u8 = 2 << 5;
const TEXT: u8 = 3 << 5;
pub(crate) const ARRAY: u8 = 4 << 5;

/// An item's kind and its number, in the shortest form: the bytes, and how many of them count.
#[inline]
pub(crate) fn head(kind: u8, number: u64) -> ([u8; 9], usize) {
    let (code, width) = match number {
        0..24 => (number as u8, 0),
        24..0x100 => (24, 1),
        0x100..0x1_0000 => (25, 2),
        0x1_0000..0x1_0000_0000 => (26, 4),
        _ => (27, 8),
    };
    let mut bytes = [kind | code; 9];
    bytes[1..].copy_from_slice(&number.unbounded_shl(64 - 8 * width).to_be_bytes());
    (bytes, 1 + width as usize)
}

/// Like [`head`] for an id, whose widths alternate at random, so this has no branch.
#[inline(always)]
pub(crate) fn token(id: u32) -> ([u8; 8], usize) {
    let class = u32::from(id >= 24) + u32::from(id >= 0x100) + u32::from(id >= 0x1_0000);
    let width = (1 << class) >> 1;
    let code = std::hint::select_unpredictable(class == 0, id, 23 + class);
    ((u64::from(code) << 56 | (u64::from(id) << (56 - 8 * width))).to_be_bytes(), 1 + width)
}

fn push_head(out: &mut Vec<u8>, kind: u8, number: u64) {
    let (bytes, length) = head(kind, number);
    out.extend_from_slice(&bytes[..length]);
}

pub(crate) fn text(out: &mut Vec<u8>, text: &[u8]) {
    push_head(out, TEXT, text.len() as u64);
    out.extend_from_slice(text);
}

pub(crate) fn write(out: &mut Vec<u8>, value: Value) {
    match value {
        Value::None => out.push(NULL),
        Value::Integer(number @ 0..) => push_head(out, UNSIGNED, number as u64),
        Value::Integer(number) => push_head(out, NEGATIVE, !number as u64),
        Value::Text(bytes) | Value::Tag(bytes) => text(out, bytes),
        Value::Bytes(bytes) => {
            push_head(out, BYTES, bytes.len() as u64);
            out.extend_from_slice(bytes);
        }
        Value::Begin(items) => push_head(out, ARRAY, items as u64),
        Value::End(_) => {}
    }
}
