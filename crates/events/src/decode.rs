//! Batches, and the two layouts of the events in them: tagged arrays and maps.

use crate::fields::{Field, Fields, Lists};
use crate::msgpack::{Head, Reader};
use crate::numbers::{hash, integer};
use crate::{BatchError, EngineHash, Event, Skip, SkipReason};

/// After an event with more list items than this, the buffers are given back.
const KEPT_ITEMS: usize = 1 << 18;

/// Decodes batches. Keep one and reuse it: once warm, it does not allocate.
#[derive(Debug, Default)]
pub struct Decoder {
    lists: Lists,
}

impl Decoder {
    /// Starts on a payload, `[timestamp, events, rank?, …]`.
    pub fn open<'a>(&'a mut self, payload: &'a [u8]) -> Result<Batch<'a>, BatchError> {
        let Lists { hashes, tokens, lookahead } = &self.lists;
        if hashes.capacity() + tokens.ids.capacity() + lookahead.capacity() > KEPT_ITEMS {
            self.lists = Lists::default();
        }
        Ok(Batch { frame: Frame::open(payload)?, lists: &mut self.lists, around_hash: None })
    }
}

/// A batch being read: call [`Batch::next_event`] until it gives `None`, then [`Batch::finish`].
#[derive(Debug)]
pub struct Batch<'a> {
    frame: Frame<'a>,
    lists: &'a mut Lists,
    /// The bytes of the last event before and after its hash, if it has just one.
    around_hash: Option<[&'a [u8]; 2]>,
}

impl Batch<'_> {
    /// The publisher's clock, in seconds (Mooncake: milliseconds).
    pub fn timestamp(&self) -> f64 {
        self.frame.timestamp
    }

    /// Whether the next event is written as a map, and not as an array.
    pub fn next_is_map(&self) -> bool {
        matches!({ self.frame.reader }.head(), Ok(Head::Map(_)))
    }

    #[inline]
    pub fn next_event(&mut self) -> Result<Option<Event<'_>>, BatchError> {
        let Some(left) = self.frame.events_left.checked_sub(1) else { return Ok(None) };
        self.frame.events_left = left;
        let mut fields = Fields::new(self.lists);
        let input = self.frame.reader.rest;
        let kind = read_event(&mut self.frame.reader, &mut fields, self.lists)?;
        let place = |left: usize| input.len() - left;
        let event = &input[..place(self.frame.reader.rest.len())];
        self.around_hash =
            fields.only_hash.map(|(before, after)| [&event[..place(before)], &event[place(after)..]]);
        let skipped = |reason, may_remove| Event::Skipped(Skip { reason, may_remove });
        Ok(Some(match kind {
            Kind::Stored => {
                fields.into_stored(self.lists).map_or_else(|why| skipped(why, false), Event::Stored)
            }
            Kind::Removed => {
                fields.into_removed(self.lists).map_or_else(|why| skipped(why, true), Event::Removed)
            }
            Kind::Cleared => Event::Cleared,
            Kind::Unknown { may_remove } => skipped(SkipReason::UnknownType, may_remove),
            Kind::Untyped => skipped(SkipReason::Untyped, true),
        }))
    }

    /// Steps over the next events for as long as they differ from the last one only in their single hash, and
    /// appends those hashes. vLLM sends such an event for each block that it evicts.
    #[inline]
    pub fn read_repeats(&mut self, hashes: &mut Vec<EngineHash>) {
        let Some([before, after]) = self.around_hash else { return };
        while self.frame.events_left > 0
            && let Some(mut reader) = self.frame.reader.rest.strip_prefix(before).map(|rest| Reader { rest })
            && let Ok(Ok(hash)) = reader.head().map(hash)
            && let Some(rest) = reader.rest.strip_prefix(after)
        {
            hashes.push(hash);
            (self.frame.reader.rest, self.frame.events_left) = (rest, self.frame.events_left - 1);
        }
    }

    /// Reads to the end of the payload, and returns the data-parallel rank if the batch has one.
    pub fn finish(self) -> Result<Option<u32>, BatchError> {
        self.frame.finish()
    }
}

/// A batch's timestamp, without reading its events.
pub fn peek_timestamp(payload: &[u8]) -> Result<f64, BatchError> {
    Ok(Frame::open(payload)?.timestamp)
}

/// A batch's data-parallel rank, without decoding its events.
pub fn peek_rank(payload: &[u8]) -> Result<Option<u32>, BatchError> {
    Frame::open(payload)?.finish()
}

/// The array around the events.
#[derive(Debug)]
struct Frame<'a> {
    reader: Reader<'a>,
    timestamp: f64,
    events_left: u32,
    items_after_events: u32,
}

impl<'a> Frame<'a> {
    fn open(payload: &'a [u8]) -> Result<Self, BatchError> {
        let mut reader = Reader { rest: payload };
        let Head::Array(items @ 2..) = reader.head()? else { return Err(BatchError::NotABatch) };
        let timestamp = match reader.head()? {
            Head::Float(time) if time.is_finite() => time,
            Head::Unsigned(time) => time as f64,
            Head::Negative(time) => time as f64,
            _ => return Err(BatchError::Timestamp),
        };
        let Head::Array(events_left) = reader.head()? else { return Err(BatchError::Events) };
        Ok(Self { reader, timestamp, events_left, items_after_events: items - 2 })
    }

    fn finish(mut self) -> Result<Option<u32>, BatchError> {
        (0..self.events_left).try_for_each(|_| self.reader.skip())?;
        let rank = match if self.items_after_events > 0 { self.reader.head()? } else { Head::Nil } {
            Head::Nil => None,
            head => Some(integer(head).map_err(|_| BatchError::Rank)?),
        };
        (1..self.items_after_events).try_for_each(|_| self.reader.skip())?;
        if self.reader.rest.is_empty() { Ok(rank) } else { Err(BatchError::TrailingBytes) }
    }
}

#[derive(Clone, Copy)]
enum Kind {
    Stored,
    Removed,
    Cleared,
    Unknown { may_remove: bool },
    Untyped,
}

impl Kind {
    #[inline(always)]
    fn named(name: Option<&[u8]>) -> Self {
        match name {
            Some(b"BlockStored") => Self::Stored,
            Some(b"BlockRemoved") => Self::Removed,
            Some(b"AllBlocksCleared") => Self::Cleared,
            Some(name) => Self::Unknown { may_remove: sounds_like_removal(name) },
            None => Self::Untyped,
        }
    }
}

/// Distrusting the cache at every new type of event would zero all scores after an engine upgrade,
/// so only the types whose names suggest a loss count as one.
#[cold]
fn sounds_like_removal(name: &[u8]) -> bool {
    const STEMS: [&str; 9] =
        ["remov", "clear", "evict", "delet", "drop", "free", "reset", "invalid", "expir"];
    STEMS.iter().any(|stem| name.windows(stem.len()).any(|part| part.eq_ignore_ascii_case(stem.as_bytes())))
}

#[inline(always)]
fn read_event<'a>(
    reader: &mut Reader<'a>,
    fields: &mut Fields<'a>,
    lists: &mut Lists,
) -> Result<Kind, BatchError> {
    let start = *reader;
    let mut kind = Kind::Untyped;
    match reader.head()? {
        Head::Array(items @ 1..) => {
            kind = Kind::named(read_name(reader)?);
            fields.positional = true;
            let order = match kind {
                Kind::Stored => Field::STORED_ORDER,
                Kind::Removed => Field::REMOVED_ORDER,
                _ => &[],
            };
            for position in 0..items as usize - 1 {
                match order.get(position) {
                    Some(&field) => fields.read(field, reader, lists)?,
                    None => reader.skip()?,
                }
            }
        }
        Head::Map(entries) => {
            for _ in 0..entries {
                match read_name(reader)? {
                    Some(b"type") => kind = Kind::named(read_name(reader)?),
                    name => match name.and_then(Field::named) {
                        Some(field) => fields.read(field, reader, lists)?,
                        None => reader.skip()?,
                    },
                }
            }
        }
        _ => {
            *reader = start;
            reader.skip()?;
        }
    }
    Ok(kind)
}

/// Steps over one value, and returns it if it is text.
#[inline(always)]
fn read_name<'a>(reader: &mut Reader<'a>) -> Result<Option<&'a [u8]>, BatchError> {
    let start = *reader;
    if let Head::Text(name) = reader.head()? {
        return Ok(Some(name));
    }
    *reader = start;
    reader.skip().map(|()| None)
}
