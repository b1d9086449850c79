//! As much of Python's pickle, protocol 5, as vLLM's hashes use.

use crate::extras::Value;

/// The protocol, and the start of a frame whose 8-byte length follows.
pub(crate) const PREAMBLE: [u8; 3] = [0x80, 5, 0x95];
pub(crate) const HEAD_BYTES: usize = PREAMBLE.len() + 8;
pub(crate) const NONE: u8 = b'N';
pub(crate) const MARK: u8 = b'(';
pub(crate) const SHORT_BYTES: u8 = b'C';
/// Gives the object just written the next slot, by which a repeat of it is written.
pub(crate) const MEMOIZE: u8 = 0x94;
pub(crate) const STOP: u8 = b'.';
const LONG: u8 = 0x8a;

/// What ends a tuple of this many items. Above three it must have begun with [`MARK`].
#[inline]
pub(crate) fn tuple_end(items: usize) -> [u8; 2] {
    [if items > 3 { b't' } else { 0x84 + items as u8 }, MEMOIZE]
}

/// The bytes of an id, and how many of them count. Widths alternate at random, so this has no branch.
#[inline(always)]
pub(crate) fn token(id: u32) -> ([u8; 8], usize) {
    let class = usize::from(id >= 0x100) + usize::from(id >= 0x1_0000) + usize::from(id >= 1 << 31);
    // The opcode, how far the id is shifted after it, and the length.
    const FORMS: [(u16, u8, u8); 4] =
        [(0x4b, 8, 2), (0x4d, 8, 3), (0x4a, 8, 5), (5 << 8 | LONG as u16, 16, 7)];
    let (opcode, shift, length) = FORMS[class];
    ((u64::from(id) << shift | u64::from(opcode)).to_le_bytes(), length.into())
}

/// A digest read as an unsigned big-endian integer: the bytes, and how many of them count.
pub(crate) fn long(digest: &[u8; 32]) -> ([u8; 35], usize) {
    let zeros = digest.iter().take_while(|&&byte| byte == 0).count();
    let length = 32 - zeros + usize::from(digest.get(zeros).is_some_and(|&top| top >= 0x80));
    let mut bytes = [0; 35];
    bytes[..2].copy_from_slice(&[LONG, length as u8]);
    bytes[2..].iter_mut().zip(digest.iter().rev()).for_each(|(to, from)| *to = *from);
    (bytes, 2 + length)
}

pub(crate) fn lone_text(out: &mut Vec<u8>, text: &[u8]) {
    let mut body = Vec::new();
    Writer::new(0).write(&mut body, Value::Text(text));
    body.push(STOP);
    out.extend([&PREAMBLE[..], &(body.len() as u64).to_le_bytes(), &body].concat());
}

pub(crate) struct Writer<'a> {
    next_slot: u32,
    /// Strings of which Python has only one object, with their slots.
    shared: Vec<(&'a [u8], u32)>,
}

impl<'a> Writer<'a> {
    pub(crate) fn new(slots_taken: u32) -> Self {
        Self { next_slot: slots_taken, shared: Vec::new() }
    }

    pub(crate) fn write(&mut self, out: &mut Vec<u8>, value: Value<'a>) {
        match value {
            Value::None => out.push(NONE),
            Value::Integer(number) => integer(out, number),
            Value::Tag(text) | Value::Text(text @ [_]) => {
                match self.shared.iter().find(|seen| seen.0 == text) {
                    Some(&(_, slot @ ..0x100)) => out.extend([b'h', slot as u8]),
                    Some(&(_, slot)) => out.extend([b'j'].into_iter().chain(slot.to_le_bytes())),
                    None => {
                        self.shared.push((text, self.next_slot));
                        self.sized(out, [0x8c, b'X'], text);
                    }
                }
            }
            Value::Text(text) => self.sized(out, [0x8c, b'X'], text),
            Value::Bytes(bytes) => self.sized(out, [SHORT_BYTES, b'B'], bytes),
            Value::Begin(items) => out.extend((items > 3).then_some(MARK)),
            Value::End(items) => {
                out.extend(tuple_end(items));
                self.next_slot += 1;
            }
        }
    }

    fn sized(&mut self, out: &mut Vec<u8>, [short, long]: [u8; 2], bytes: &[u8]) {
        match u8::try_from(bytes.len()) {
            Ok(length) => out.extend([short, length]),
            Err(_) => out.extend([long].into_iter().chain((bytes.len() as u32).to_le_bytes())),
        }
        out.extend_from_slice(bytes);
        out.push(MEMOIZE);
        self.next_slot += 1;
    }
}

fn integer(out: &mut Vec<u8>, number: i64) {
    if let Ok(id) = u32::try_from(number) {
        let (bytes, length) = token(id);
        out.extend_from_slice(&bytes[..length]);
    } else if let Ok(negative) = i32::try_from(number) {
        out.extend([b'J'].into_iter().chain(negative.to_le_bytes()));
    } else {
        let length = (64 - (number ^ number >> 63).leading_zeros() as usize) / 8 + 1;
        out.extend([LONG, length as u8].into_iter().chain(number.to_le_bytes().into_iter().take(length)));
    }
}
