//! Reading lists of token ids, which is most of the work of decoding.

#[cfg(target_arch = "x86_64")]
mod avx2;

use crate::error::Fault;
use crate::msgpack::{Head, Reader};
use crate::numbers::integer;

/// The token lists of one event.
#[derive(Debug, Default)]
pub(crate) struct Tokens {
    pub(crate) ids: Vec<u32>,
    /// The second member of each EAGLE pair; empty for plain ids.
    pub(crate) successors: Vec<u32>,
    pub(crate) first_wide: Option<usize>,
}

impl Tokens {
    pub(crate) fn clear(&mut self) {
        self.ids.clear();
        self.successors.clear();
        self.first_wide = None;
    }

    /// Reads the `count` items of a list of ids, or of pairs.
    pub(crate) fn read(&mut self, reader: &mut Reader, count: u32) -> Result<(), Fault> {
        if count > 0 && matches!({ *reader }.head()?, Head::Array(_)) {
            return (0..count).try_for_each(|_| self.read_pair(reader));
        }
        let count = count as usize;
        loop {
            #[cfg(target_arch = "x86_64")]
            avx2::read_ids(&mut reader.rest, count - self.ids.len(), &mut self.ids);
            read_compact(&mut reader.rest, count - self.ids.len(), &mut self.ids);
            if self.ids.len() == count {
                return Ok(());
            }
            let id = self.read_any(reader)?;
            self.ids.push(id);
        }
    }

    fn read_pair(&mut self, reader: &mut Reader) -> Result<(), Fault> {
        if reader.head()? != Head::Array(2) {
            return Err(Fault::Invalid);
        }
        let (id, successor) = (self.read_any(reader)?, self.read_any(reader)?);
        self.ids.push(id);
        self.successors.push(successor);
        Ok(())
    }

    fn read_any(&mut self, reader: &mut Reader) -> Result<u32, Fault> {
        Ok(u32::try_from(integer::<u64>(reader.head()?)?).unwrap_or_else(|_| {
            self.first_wide.get_or_insert(self.ids.len());
            u32::MAX
        }))
    }
}

/// Appends up to `most` ids in the four unsigned forms that engines write. It stops early at any
/// other form and near the end of the input.
fn read_compact(input: &mut &[u8], most: usize, ids: &mut Vec<u32>) {
    let mut rest = *input;
    for _ in 0..most {
        let Some(&[marker, a, b, c, d]) = rest.first_chunk() else { break };
        // Widths alternate at random, so this selects rather than branches.
        let log_width = marker.wrapping_sub(0xcc);
        let immediate = marker < 0x80;
        if !immediate & (log_width > 2) {
            break;
        }
        let width = if immediate { 0 } else { 1 << (log_width & 3) };
        let value = (u64::from(u32::from_be_bytes([a, b, c, d])) >> (32 - 8 * width)) as u32;
        ids.push(if immediate { marker.into() } else { value });
        rest = &rest[1 + width..];
    }
    *input = rest;
}
