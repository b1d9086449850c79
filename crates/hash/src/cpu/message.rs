//! The bytes that are hashed for one block.

use crate::{Algorithm, Digest, cbor, pickle};

struct Cursor<'a> {
    buffer: &'a mut [u8],
    length: usize,
}

impl Cursor<'_> {
    #[inline(always)]
    fn put(&mut self, bytes: &[u8]) {
        self.buffer[self.length..][..bytes.len()].copy_from_slice(bytes);
        self.length += bytes.len();
    }

    /// Writes all of `bytes`, which takes one instruction, and keeps only the first.
    #[inline(always)]
    fn put_first<const N: usize>(&mut self, (bytes, kept): ([u8; N], usize)) {
        self.buffer[self.length..][..N].copy_from_slice(&bytes);
        self.length += kept;
    }

    #[inline(always)]
    fn put_tail(&mut self, tail: &[u8], none: u8) {
        if tail.is_empty() { self.put(&[none]) } else { self.put(tail) }
    }
}

/// Returns the message's length. The buffer must have the chain's `message_bytes`.
#[inline]
pub(super) fn write(
    buffer: &mut [u8],
    algorithm: Algorithm,
    parent: &Digest,
    block: (&[u32], &[u8]),
) -> usize {
    let ((tokens, tail), mut out) = (block, Cursor { buffer, length: 0 });
    let parent_bytes = (parent.0, algorithm.digest_bytes());
    if algorithm == Algorithm::Sglang {
        out.put_first((parent.0, if *parent == Digest::NONE { 0 } else { parent.0.len() }));
        out.put(bytemuck::cast_slice(tokens));
        out.put(tail);
    } else if algorithm.is_cbor() {
        out.put(&[cbor::ARRAY | 3]);
        if algorithm == Algorithm::Sha256Cbor64 {
            out.put_first(cbor::head(cbor::UNSIGNED, algorithm.published(parent, &Digest::NONE)));
        } else {
            out.put_first(cbor::head(cbor::BYTES, parent_bytes.1 as u64));
            out.put_first(parent_bytes);
        }
        out.put_first(cbor::head(cbor::ARRAY, tokens.len() as u64));
        tokens.iter().for_each(|&id| out.put_first(cbor::token(id)));
        out.put_tail(tail, cbor::NULL);
    } else {
        out.put_first((pickle::PREAMBLE, pickle::HEAD_BYTES));
        if algorithm == Algorithm::Sha256Integer {
            out.put_first(pickle::long(&parent.0));
        } else {
            out.put(&[pickle::SHORT_BYTES, parent_bytes.1 as u8]);
            out.put_first(parent_bytes);
            out.put(&[pickle::MEMOIZE]);
        }
        out.put_first(([pickle::MARK], usize::from(tokens.len() > 3)));
        tokens.iter().for_each(|&id| out.put_first(pickle::token(id)));
        out.put(&pickle::tuple_end(tokens.len()));
        out.put_tail(tail, pickle::NONE);
        out.put(&pickle::tuple_end(3));
        out.put(&[pickle::STOP]);
        let frame_bytes = (out.length - pickle::HEAD_BYTES) as u64;
        out.buffer[pickle::PREAMBLE.len()..pickle::HEAD_BYTES].copy_from_slice(&frame_bytes.to_le_bytes());
    }
    out.length
}
