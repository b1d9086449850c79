//! Everything that changes a stream, in a form from which another fleet can repeat it.
//!
//! Entries are taken after batches have been put in order, so that playing them back needs
//! neither sockets nor timing. Their serde names are part of the capture format.

use std::borrow::Cow;
use std::fmt::Debug;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use serde::{Deserialize, Serialize};

use crate::cursor::{Break, Link};
use crate::{Fleet, HashHints, SavedStream, SnapshotError, State, Stream, StreamOptions, Traits};

/// Names a stream for as long as its fleet exists.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct StreamId(pub u64);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Entry<'a> {
    Opened {
        worker: &'a str,
        rank: u32,
        model: &'a str,
        options: StreamOptions,
    },
    Hints(Cow<'a, HashHints>),
    Traits(Traits),
    /// This adapter was unloaded or replaced.
    AdapterGone(&'a str),
    /// A stream's record in a snapshot.
    Restored(#[serde(with = "serde_bytes")] &'a [u8]),
    Batch {
        seq: u64,
        #[serde(with = "serde_bytes")]
        payload: &'a [u8],
        replayed: bool,
    },
    Break(Break),
    State(State),
    /// The stream was unreachable for so long that its blocks were given up.
    Expired,
    Closed,
}

/// Hears of each entry under its stream's lock, and so must not wait.
pub trait Journal: Debug + Send + Sync {
    fn note(&self, stream: StreamId, entry: Entry);
}

#[derive(Debug)]
pub(crate) struct Tap {
    pub(crate) journal: Arc<dyn Journal>,
    /// Counts the changes that have ended, by which a score tells those that overlapped it.
    clock: AtomicU64,
}

impl Tap {
    pub(crate) fn now(&self) -> u64 {
        self.clock.load(Ordering::SeqCst)
    }

    /// Call it with the stream locked.
    pub(crate) fn time<T>(&self, stream: &Stream, change: impl FnOnce() -> T) -> T {
        stream.changed_at.store(u64::MAX, Ordering::SeqCst);
        let result = change();
        stream.changed_at.store(self.clock.fetch_add(1, Ordering::SeqCst) + 1, Ordering::SeqCst);
        result
    }
}

/// A stream's way to its fleet's journal.
#[derive(Debug)]
pub(crate) struct Notes {
    pub(crate) id: StreamId,
    pub(crate) journal: Option<Arc<dyn Journal>>,
}

impl Notes {
    #[inline]
    pub(crate) fn note(&self, entry: Entry) {
        if let Some(journal) = &self.journal {
            journal.note(self.id, entry);
        }
    }
}

impl Fleet {
    /// Tells `journal` all that happens to the streams opened from now on.
    pub fn with_journal(self, journal: Arc<dyn Journal>) -> Self {
        Self { tap: Some(Tap { journal, clock: AtomicU64::default() }), ..self }
    }

    /// Does to a stream what an entry says was done to another. Opening it is up to the caller.
    pub fn repeat(&self, stream: &Stream, entry: &Entry, now: Instant) -> Result<(), SnapshotError> {
        match *entry {
            Entry::Opened { .. } => {}
            Entry::Hints(ref hints) => stream.set_hash_hints(hints.clone().into_owned()),
            Entry::Traits(traits) => stream.set_traits(Some(traits)),
            Entry::AdapterGone(name) => stream.update(|inner| inner.ledger.drop_adapter(name)),
            Entry::Restored(record) => self.restore(stream, SavedStream::parse(record.to_vec())?)?,
            Entry::Batch { seq, payload, replayed } => stream.update(|inner| {
                inner.cursor.apply_in_order(seq, payload, replayed, &mut inner.ledger);
                inner.ledger.expire_tiers(&self.limits, now);
            }),
            Entry::Break(cause) => stream.update(|inner| inner.cursor.repeat(cause, &mut inner.ledger)),
            Entry::State(state) => stream.update(|inner| {
                inner.is_withheld = state == State::Recovering;
                inner.cursor.link = match state {
                    State::Connecting => Link::NeverUp,
                    State::Down => Link::Down,
                    _ => Link::Up,
                };
            }),
            Entry::Expired => stream.start_afresh(),
            Entry::Closed => self.close(stream),
        }
        self.keep_memory_limit();
        Ok(())
    }
}
