//! Server-sent events.

use std::borrow::Cow;

use crate::{Failure, Fault};

/// A first chunk may hold the ids of the longest prompt.
const MAX_EVENT_BYTES: usize = 32 << 20;
/// The buffer gives back the room beyond this once a long event has passed.
const KEPT_BYTES: usize = 16 << 10;
pub(crate) const DONE: &[u8] = b"[DONE]";

/// Splits bytes into whole events, so that half of one never reaches a client.
#[derive(Default)]
pub struct Events {
    buffer: Vec<u8>,
    start: usize,
    /// The beginning of the last line, and how far that has been searched for its end.
    line: usize,
    searched: usize,
}

impl Events {
    pub fn push(&mut self, bytes: &[u8]) -> Result<(), Failure> {
        let used = std::mem::take(&mut self.start);
        self.buffer.drain(..used);
        (self.line, self.searched) = (self.line - used, self.searched - used);
        if self.buffer.is_empty() && bytes.len() <= KEPT_BYTES {
            self.buffer.shrink_to(KEPT_BYTES);
        }
        if self.buffer.len() > MAX_EVENT_BYTES {
            return Err(Fault::Malformed.with(format!("an event is longer than {MAX_EVENT_BYTES} bytes")));
        }
        self.buffer.extend_from_slice(bytes);
        Ok(())
    }

    /// With the blank line that ends it.
    pub fn pop(&mut self) -> Option<&[u8]> {
        while let Some(found) = memchr::memchr(b'\n', &self.buffer[self.searched..]) {
            self.searched += found + 1;
            let line = std::mem::replace(&mut self.line, self.searched);
            if matches!(self.buffer[line..self.line], [b'\n'] | [b'\r', b'\n']) {
                return Some(&self.buffer[std::mem::replace(&mut self.start, self.line)..self.line]);
            }
        }
        self.searched = self.buffer.len();
        None
    }

    /// Whether these bytes would come out as one event, and so need not go through the buffer.
    #[inline]
    pub(crate) fn is_next_event(&self, bytes: &[u8]) -> bool {
        let first_end = memchr::memchr(b'\n', bytes).filter(|_| bytes.starts_with(b"data:"));
        self.start == self.buffer.len()
            && self.buffer.capacity() <= KEPT_BYTES
            && first_end.is_some_and(|at| &bytes[at..] == b"\n\n")
    }

    /// What follows the last whole event.
    pub(crate) fn rest(&self) -> &[u8] {
        &self.buffer[self.start..]
    }

    pub fn heap_bytes(&self) -> usize {
        self.buffer.capacity()
    }
}

/// `None` for a comment.
pub(crate) fn data(event: &[u8]) -> Option<Cow<'_, [u8]>> {
    let ends = memchr::memchr_iter(b'\n', event).chain([event.len()]);
    let lines = ends.scan(0, |start, end| Some(&event[std::mem::replace(start, end + 1)..end]));
    let lines = lines.filter_map(|line| line.strip_prefix(b"data:"));
    lines.map(|line| Cow::from(line.trim_ascii())).reduce(|mut all, line| {
        all.to_mut().push(b'\n');
        all.to_mut().extend_from_slice(&line);
        all
    })
}

pub fn is_comment(event: &[u8]) -> bool {
    data(event).is_none()
}

pub fn write_event(out: &mut Vec<u8>, data: impl ToString) {
    out.extend([b"data: ", data.to_string().as_bytes(), b"\n\n"].concat());
}

/// Writes an event with other data. Its name and its other lines stay.
pub(crate) fn write_with_data(out: &mut Vec<u8>, event: &[u8], data: impl ToString) {
    let is_kept = |line: &&[u8]| !line.starts_with(b"data:") && !line.trim_ascii().is_empty();
    out.extend(event.split_inclusive(|&byte| byte == b'\n').filter(is_kept).flatten());
    write_event(out, data);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn events_are_the_same_however_their_bytes_arrive() {
        let stream = b": ping\n\ndata: a\r\n\r\nevent: x\ndata:b\ndata: c\n\ndata: half\n";
        for size in 1..=stream.len() {
            let mut events = Events::default();
            let mut seen = Vec::new();
            for piece in stream.chunks(size) {
                events.push(piece).unwrap();
                while let Some(event) = events.pop() {
                    seen.push(data(event).map(Cow::into_owned));
                }
            }
            assert_eq!(seen, [None, Some(b"a".into()), Some(b"b\nc".into())]);
        }
    }

    #[test]
    fn an_endless_event_is_a_fault() {
        let mut events = Events::default();
        let piece = vec![b'x'; 1 << 20];
        let fault = (0..40).find_map(|_| events.push(&piece).err().or_else(|| events.pop().and(None)));
        assert_eq!(fault.unwrap().fault, Fault::Malformed);
    }
}
