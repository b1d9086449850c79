//! vLLM's `extra_keys`: what a block's identity holds besides its parent and tokens.

use crate::error::Fault;
use crate::msgpack::{Head, Reader};
use crate::numbers::integer;

/// One key of one block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExtraKey<'a> {
    /// An adapter's name, a salt, or in vLLM 0.17 and 0.18 a media item. The wire does not say which.
    Text(&'a [u8]),
    /// A media item, and its start less the block's start.
    Media { id: &'a [u8], offset: i64 },
    /// A key that no prompt can be described with, such as a digest of prompt embeddings.
    Opaque,
}

/// The keys of all blocks of an event, read from the payload on demand.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ExtraKeys<'a> {
    reader: Reader<'a>,
    /// Zero when no block has a key, so that plain prompts pay nothing.
    blocks_left: u32,
    keys_left: u32,
    blocks_begun: usize,
}

impl<'a> ExtraKeys<'a> {
    /// Checks and steps over the `blocks` items of the list.
    pub(crate) fn read(reader: &mut Reader<'a>, blocks: u32) -> Result<Self, Fault> {
        let start = *reader;
        let mut any = false;
        for _ in 0..blocks {
            match reader.head()? {
                Head::Nil => {}
                Head::Array(keys) => {
                    any |= keys > 0;
                    (0..keys).try_for_each(|_| reader.skip())?;
                }
                _ => return Err(Fault::Invalid),
            }
        }
        Ok(if any { Self { reader: start, blocks_left: blocks, ..Self::default() } } else { Self::default() })
    }
}

impl<'a> Iterator for ExtraKeys<'a> {
    /// The index of a hash in the event, and one of its keys, in the engine's order.
    type Item = (usize, ExtraKey<'a>);

    fn next(&mut self) -> Option<Self::Item> {
        while self.keys_left == 0 {
            self.blocks_left = self.blocks_left.checked_sub(1)?;
            self.blocks_begun += 1;
            if let Head::Array(keys) = self.reader.head().ok()? {
                self.keys_left = keys;
            }
        }
        self.keys_left -= 1;
        let key = known_key(self.reader).unwrap_or(ExtraKey::Opaque);
        self.reader.skip().ok()?;
        Some((self.blocks_begun - 1, key))
    }
}

fn known_key(mut reader: Reader<'_>) -> Option<ExtraKey<'_>> {
    match reader.head().ok()? {
        Head::Text(text) => Some(ExtraKey::Text(text)),
        Head::Array(2) => match reader.head().ok()? {
            Head::Text(id) => Some(ExtraKey::Media { id, offset: integer(reader.head().ok()?).ok()? }),
            _ => None,
        },
        _ => None,
    }
}
