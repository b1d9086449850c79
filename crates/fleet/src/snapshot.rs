//! The snapshot format, which `docs/warm-starts.md` describes.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};

use kvatlas_index::{BlockKey, Branch, Holding, KeySeed};
use serde::{Deserialize, Serialize};
use thiserror::Error;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::cursor::{Link, Mark};
use crate::ledger::SavedLedger;
use crate::{Entry, Fleet, Stream};

const MAGIC: &[u8; 16] = b"kvatlas-snapshot";
const VERSION: u32 = 1;
const WORKER: u8 = b'W';
const STREAM: u8 = b'S';
/// Half of what engines keep by default. An exact stream this far behind beats a partial one.
const LIKELY_REPLAYABLE_BATCHES: u64 = 5000;

#[derive(Debug, Error)]
pub enum SnapshotError {
    #[error("it is not a kvatlas snapshot")]
    Foreign,
    #[error("its format version is {0}, and this build reads version {VERSION}")]
    Version(u32),
    #[error("its {factor} is {theirs:?}, and this build's is {ours:?}")]
    Incompatible { factor: String, theirs: String, ours: String },
    #[error("it is cut short")]
    Truncated,
    #[error("the checksum of its frame {0} is wrong")]
    Checksum(u64),
    #[error("a record in it cannot be decoded: {0}")]
    Undecodable(String),
    #[error(transparent)]
    Io(io::Error),
}

impl From<io::Error> for SnapshotError {
    fn from(error: io::Error) -> Self {
        if error.kind() == io::ErrorKind::UnexpectedEof { Self::Truncated } else { Self::Io(error) }
    }
}

impl From<rmp_serde::decode::Error> for SnapshotError {
    fn from(error: rmp_serde::decode::Error) -> Self {
        Self::Undecodable(error.to_string())
    }
}

/// What must be equal for one build to use another's keys and hashes.
#[derive(Debug, Serialize, Deserialize)]
struct Header {
    compatibility_hash: u64,
    factors: BTreeMap<String, String>,
}

impl Header {
    fn ours() -> Self {
        // Sample keys rather than names, so that no change to a key can go unnoticed.
        let key = BlockKey::of_tokens(&[1, 2, 3], KeySeed::BASE);
        let adapted = BlockKey::of_tokens(&[1, 2, 3], KeySeed::of_adapter("a"));
        let extended = key.with_lookahead(&[4]).with_media(b"m", -1).with_text(b"s").unmatchable(5);
        let samples = [("block key", key), ("adapter key", adapted), ("extra key", extended)];
        let factors: BTreeMap<_, _> =
            samples.map(|(name, key)| (name.to_owned(), format!("{:016x}", key.0))).into();
        let text: String = factors.iter().map(|(name, value)| format!("{name}={value}\n")).collect();
        Self { compatibility_hash: xxh3_64(text.as_bytes()), factors }
    }

    fn check(&self) -> Result<(), SnapshotError> {
        let ours = Self::ours();
        if self.compatibility_hash == ours.compatibility_hash {
            return Ok(());
        }
        let differing = ours
            .factors
            .keys()
            .chain(self.factors.keys())
            .find(|&name| self.factors.get(name) != ours.factors.get(name));
        let value = |header: &Self| match differing {
            Some(name) => header.factors.get(name).cloned().unwrap_or_default(),
            None => format!("{:016x}", header.compatibility_hash),
        };
        let factor = differing.map_or("compatibility hash", String::as_str).to_owned();
        Err(SnapshotError::Incompatible { factor, theirs: value(self), ours: value(&ours) })
    }
}

#[derive(Debug, Serialize, Deserialize)]
struct StreamHead {
    slot: u32,
    model: String,
    last: Mark,
    ledger: SavedLedger,
}

impl StreamHead {
    fn improves_on(&self, last: Mark, is_whole: bool) -> bool {
        if self.ledger.is_whole() != is_whole && self.last.seq.abs_diff(last.seq) <= LIKELY_REPLAYABLE_BATCHES
        {
            return !is_whole;
        }
        self.last.timestamp > last.timestamp
    }
}

/// Writes a snapshot, holding only one stream's bytes at a time.
#[derive(Debug)]
pub struct SnapshotWriter<W> {
    output: W,
    frames: u64,
}

impl<W: Write> SnapshotWriter<W> {
    pub fn new(mut output: W) -> io::Result<Self> {
        output.write_all(MAGIC)?;
        output.write_all(&VERSION.to_le_bytes())?;
        let mut writer = Self { output, frames: 0 };
        writer.frame(&rmp_serde::to_vec_named(&Header::ours()).map_err(io::Error::other)?)?;
        Ok(writer)
    }

    /// Writes a worker's registration, in the caller's own encoding. Its streams should follow.
    pub fn worker(&mut self, registration: &[u8]) -> io::Result<()> {
        self.frame(&[&[WORKER], registration].concat())
    }

    /// Writes a stream, unless it has had no batch. `slot` tells it from its worker's others.
    /// The stream is locked while it is copied, but not while the copy is encoded or written.
    pub fn stream(&mut self, slot: u32, stream: &Stream) -> io::Result<()> {
        let inner = stream.inner.read();
        let Some(last) = inner.cursor.last else { return Ok(()) };
        let head = StreamHead { slot, model: stream.model().to_owned(), last, ledger: inner.ledger.save() };
        let branches: Vec<_> = inner.ledger.cache.holding.iter().flat_map(Holding::branches).collect();
        drop(inner);
        let mut record = vec![STREAM];
        rmp_serde::encode::write_named(&mut record, &head).map_err(io::Error::other)?;
        for branch in branches {
            rmp_serde::encode::write_named(&mut record, &branch).map_err(io::Error::other)?;
        }
        self.frame(&record)
    }

    /// Writes the end marker, without which a reader refuses the snapshot.
    pub fn finish(mut self) -> io::Result<W> {
        self.frame(&[])?;
        self.output.flush()?;
        Ok(self.output)
    }

    fn frame(&mut self, body: &[u8]) -> io::Result<()> {
        self.output.write_all(&(body.len() as u64).to_le_bytes())?;
        self.output.write_all(body)?;
        self.output.write_all(&xxh3_64_with_seed(body, self.frames).to_le_bytes())?;
        self.frames += 1;
        Ok(())
    }
}

/// One item of a snapshot.
#[derive(Debug)]
pub enum Record {
    /// What was given to [`SnapshotWriter::worker`].
    Worker(Vec<u8>),
    Stream(Box<SavedStream>),
}

/// A stream of the worker before it, for [`Fleet::restore`].
#[derive(Debug)]
pub struct SavedStream {
    head: StreamHead,
    record: Vec<u8>,
    branches_start: usize,
}

impl SavedStream {
    pub(crate) fn parse(record: Vec<u8>) -> Result<Self, SnapshotError> {
        let mut rest = record.get(1..).unwrap_or_default();
        let head = rmp_serde::from_read(&mut rest)?;
        Ok(Self { head, branches_start: record.len() - rest.len(), record })
    }

    pub fn slot(&self) -> u32 {
        self.head.slot
    }

    pub fn model(&self) -> &str {
        &self.head.model
    }
}

/// Reads a snapshot. Each frame's checksum is verified before it is decoded.
#[derive(Debug)]
pub struct SnapshotReader<R> {
    input: R,
    frames: u64,
}

impl<R: Read> SnapshotReader<R> {
    /// Reads and checks the header.
    pub fn new(input: R) -> Result<Self, SnapshotError> {
        let mut reader = Self { input, frames: 0 };
        let mut magic = Vec::new();
        reader.input.by_ref().take(MAGIC.len() as u64).read_to_end(&mut magic)?;
        if !MAGIC.starts_with(&magic) {
            return Err(SnapshotError::Foreign);
        }
        match u32::from_le_bytes(reader.fixed()?) {
            VERSION => rmp_serde::from_slice::<Header>(&reader.frame()?)?.check()?,
            other => return Err(SnapshotError::Version(other)),
        }
        Ok(reader)
    }

    /// Gives `None` at the end marker.
    pub fn next_record(&mut self) -> Result<Option<Record>, SnapshotError> {
        let record = self.frame()?;
        match record.split_first() {
            None => Ok(None),
            Some((&WORKER, registration)) => Ok(Some(Record::Worker(registration.to_vec()))),
            Some((&STREAM, _)) => Ok(Some(Record::Stream(Box::new(SavedStream::parse(record)?)))),
            Some((kind, _)) => Err(SnapshotError::Undecodable(format!("its kind is {kind}"))),
        }
    }

    fn frame(&mut self) -> Result<Vec<u8>, SnapshotError> {
        let (length, mut body) = (u64::from_le_bytes(self.fixed()?), Vec::new());
        self.input.by_ref().take(length).read_to_end(&mut body)?;
        if u64::from_le_bytes(self.fixed()?) != xxh3_64_with_seed(&body, self.frames) {
            return Err(SnapshotError::Checksum(self.frames));
        }
        self.frames += 1;
        Ok(body)
    }

    fn fixed<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        self.input.read_exact(&mut bytes).map(|()| bytes)
    }
}

impl Fleet {
    /// Gives saved blocks to a stream that has never connected. They are scored only once its
    /// engine has proved to be the process that they came from.
    ///
    /// Blocks of another model, or counted by another rule, are passed over, as are those that
    /// are no better than what another snapshot gave.
    pub fn restore(&self, stream: &Stream, saved: SavedStream) -> Result<(), SnapshotError> {
        let SavedStream { head, record, branches_start } = saved;
        let outcome = stream.update(|inner| {
            let same_rule = head.ledger.ignore_repeated_stores == inner.ledger.options.ignore_repeated_stores;
            if inner.closed
                || inner.cursor.link != Link::NeverUp
                || head.model != stream.model()
                || !same_rule
                || inner
                    .cursor
                    .last
                    .is_some_and(|last| !head.improves_on(last, inner.ledger.cache.is_whole()))
            {
                return Ok(());
            }
            inner.ledger.notes.note(Entry::Restored(&record));
            inner.ledger.restore(head.ledger);
            let mut rest = &record[branches_start..];
            while let (Some(holding), false) = (&mut inner.ledger.cache.holding, rest.is_empty()) {
                holding.graft(&rmp_serde::from_read::<_, Branch>(&mut rest)?);
            }
            inner.cursor.last = Some(head.last);
            Ok(())
        });
        self.keep_memory_limit();
        outcome.inspect_err(|_| stream.start_afresh())
    }
}
