//! A msgpack cursor that borrows from its input and never allocates.

use crate::BatchError;

/// Engines nest six deep. The limit bounds the stack that skipping a value takes.
const MAX_DEPTH: u32 = 32;

/// A scalar, or the header of a container whose items follow.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Head<'a> {
    Nil,
    Unsigned(u64),
    Negative(i64),
    Float(f64),
    Text(&'a [u8]),
    Binary(&'a [u8]),
    Array(u32),
    Map(u32),
    /// A boolean or an extension. No field takes one.
    Other,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Reader<'a> {
    pub(crate) rest: &'a [u8],
}

impl<'a> Reader<'a> {
    #[inline(always)]
    pub(crate) fn head(&mut self) -> Result<Head<'a>, BatchError> {
        let [marker] = self.fixed()?;
        Ok(match marker {
            0x00..=0x7f => Head::Unsigned(marker.into()),
            0x80..=0x8f => Head::Map((marker & 0x0f).into()),
            0x90..=0x9f => Head::Array((marker & 0x0f).into()),
            0xa0..=0xbf => Head::Text(self.take((marker & 0x1f).into())?),
            0xc0 => Head::Nil,
            0xcf => Head::Unsigned(u64::from_be_bytes(self.fixed()?)),
            _ => self.uncommon_head(marker)?,
        })
    }

    fn uncommon_head(&mut self, marker: u8) -> Result<Head<'a>, BatchError> {
        Ok(match marker {
            0xc2 | 0xc3 => Head::Other,
            0xc4..=0xc6 => Head::Binary(self.sized(marker - 0xc4)?),
            0xc7..=0xc9 => {
                let length = self.unsigned(marker - 0xc7)?;
                self.take(1)?;
                self.take(length)?;
                Head::Other
            }
            0xca => Head::Float(f32::from_be_bytes(self.fixed()?).into()),
            0xcb => Head::Float(f64::from_be_bytes(self.fixed()?)),
            0xcc..=0xce => Head::Unsigned(self.unsigned(marker - 0xcc)?.into()),
            0xd0 => signed(i8::from_be_bytes(self.fixed()?).into()),
            0xd1 => signed(i16::from_be_bytes(self.fixed()?).into()),
            0xd2 => signed(i32::from_be_bytes(self.fixed()?).into()),
            0xd3 => signed(i64::from_be_bytes(self.fixed()?)),
            0xd4..=0xd8 => {
                self.take(1 + (1 << (marker - 0xd4)))?;
                Head::Other
            }
            0xd9..=0xdb => Head::Text(self.sized(marker - 0xd9)?),
            0xdc | 0xdd => Head::Array(self.unsigned(marker - 0xdb)?),
            0xde | 0xdf => Head::Map(self.unsigned(marker - 0xdd)?),
            0xe0..=0xff => Head::Negative(marker.cast_signed().into()),
            _ => return Err(BatchError::ReservedByte),
        })
    }

    /// Steps over one whole value.
    pub(crate) fn skip(&mut self) -> Result<(), BatchError> {
        self.skip_within(MAX_DEPTH)
    }

    fn skip_within(&mut self, depth: u32) -> Result<(), BatchError> {
        let items = match self.head()? {
            Head::Array(items) => u64::from(items),
            Head::Map(entries) => 2 * u64::from(entries),
            _ => return Ok(()),
        };
        let depth = depth.checked_sub(1).ok_or(BatchError::TooDeep)?;
        (0..items).try_for_each(|_| self.skip_within(depth))
    }

    /// A big-endian integer of `1 << log_width` bytes.
    #[inline(always)]
    fn unsigned(&mut self, log_width: u8) -> Result<u32, BatchError> {
        Ok(match log_width {
            0 => u8::from_be_bytes(self.fixed()?).into(),
            1 => u16::from_be_bytes(self.fixed()?).into(),
            _ => u32::from_be_bytes(self.fixed()?),
        })
    }

    fn sized(&mut self, log_width: u8) -> Result<&'a [u8], BatchError> {
        let length = self.unsigned(log_width)?;
        self.take(length)
    }

    #[inline(always)]
    fn fixed<const N: usize>(&mut self) -> Result<[u8; N], BatchError> {
        let (bytes, rest) = self.rest.split_first_chunk().ok_or(BatchError::Truncated)?;
        self.rest = rest;
        Ok(*bytes)
    }

    #[inline(always)]
    fn take(&mut self, length: u32) -> Result<&'a [u8], BatchError> {
        self.rest.split_off(..length as usize).ok_or(BatchError::Truncated)
    }
}

fn signed(value: i64) -> Head<'static> {
    u64::try_from(value).map_or(Head::Negative(value), Head::Unsigned)
}
