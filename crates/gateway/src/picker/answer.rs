//! What a worker's answer says of its lease: when the prefill ended, and what the hit was.

use kvatlas_dispatcher::Ticket;
use kvatlas_wire::{Events, Watcher};

/// The usage of a longer answer that is not a stream goes unread.
const MAX_WHOLE_BYTES: usize = 256 << 10;

enum Reading {
    Stream(Events),
    Whole(Vec<u8>),
    Abandoned,
}

/// Of a success.
pub(super) struct Answer {
    ticket: Ticket,
    reading: Reading,
    watcher: Watcher,
}

impl Answer {
    pub(super) fn new(ticket: Ticket, is_stream: bool) -> Self {
        let reading = if is_stream { Reading::Stream(Events::default()) } else { Reading::Whole(Vec::new()) };
        Self { ticket, reading, watcher: Watcher::default() }
    }

    pub(super) fn read(&mut self, piece: &[u8]) {
        let is_readable = match &mut self.reading {
            Reading::Stream(events) => {
                if !piece.is_empty() {
                    self.ticket.first_token();
                }
                let is_readable = events.push(piece).is_ok();
                while let Some(event) = events.pop() {
                    self.watcher.note_usage(event);
                }
                is_readable
            }
            Reading::Whole(body) if body.len() + piece.len() <= MAX_WHOLE_BYTES => {
                body.extend_from_slice(piece);
                true
            }
            _ => false,
        };
        if !is_readable {
            self.reading = Reading::Abandoned;
        }
    }
}

impl Drop for Answer {
    fn drop(&mut self) {
        if let Reading::Whole(body) = &self.reading {
            self.watcher.read(body).unwrap_or_default();
        }
        self.ticket.answers.compare(self.watcher.usage);
    }
}
