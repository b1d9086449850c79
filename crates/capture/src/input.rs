//! Reading captures and traces as people save them.

use std::cell::Cell;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read, Seek};
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use flate2::read::MultiGzDecoder;
use lzma_rust2::XzReader;
use serde::Deserializer;
use serde::de::{SeqAccess, Visitor};
use serde_json::value::RawValue;
use thiserror::Error;

use crate::chunks::{ChunkReader, MAGIC, Step};
use crate::lines::{self, Fault};
use crate::record::Record;
use crate::{Content, Item, Place, Run, parts};

const MAX_LINE_BYTES: u64 = 256 << 20;
const BUFFER_BYTES: usize = 1 << 16;
const MAX_COMPRESSIONS: usize = 2;
const TAR_HEADER_BYTES: u64 = 512;
const TAR_MAGIC_AT: usize = 257;
const BOM: &[u8] = "\u{feff}".as_bytes();
const STANDARD_INPUT: &str = "standard input";

#[derive(Debug, Error)]
#[error("cannot read {place}: {cause}")]
pub struct ReadError {
    place: String,
    cause: String,
}

impl ReadError {
    pub fn new(place: impl ToString, cause: impl ToString) -> Self {
        Self { place: place.to_string(), cause: cause.to_string() }
    }
}

/// How far reading has come, in bytes as they are stored.
#[derive(Clone, Copy, Debug)]
pub struct Reading {
    pub done: u64,
    pub total: Option<u64>,
}

/// A file after its earlier parts, or standard input.
pub struct Input {
    name: Arc<str>,
    files: Vec<PathBuf>,
    /// A copy of what could otherwise be read only once.
    spool: Option<File>,
}

impl Input {
    /// `-` is standard input.
    pub fn open(path: &Path) -> Result<Self, ReadError> {
        if path == Path::new("-") {
            return Ok(Self { name: STANDARD_INPUT.into(), files: Vec::new(), spool: None });
        }
        let mut files: Vec<_> =
            parts::list(path).unwrap_or_default().into_iter().map(|(_, part)| part).collect();
        match path.metadata() {
            Ok(_) => files.push(path.to_owned()),
            // A crash may come between moving one part aside and beginning the next.
            Err(_) if !files.is_empty() => {}
            Err(error) => return Err(ReadError::new(name_of(path), error)),
        }
        Ok(Self { name: name_of(path), files, spool: None })
    }

    /// The traces and archives in a folder, in the order of their names.
    pub fn open_folder(path: &Path) -> Result<Self, ReadError> {
        let listed = path
            .read_dir()
            .and_then(|entries| entries.map(|it| Ok(it?.path())).collect::<io::Result<Vec<_>>>());
        let mut files = listed.map_err(|error| ReadError::new(name_of(path), error))?;
        files.retain(|it| is_trace_name(it) && it.is_file());
        files.sort();
        if files.is_empty() {
            return Err(ReadError::new(name_of(path), "the folder has no .json, .jsonl or .tar file"));
        }
        Ok(Self { name: name_of(path), files, spool: None })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// Lets it be read again. A pipe is copied to a temporary file that has no name.
    pub fn make_repeatable(&mut self) -> Result<(), ReadError> {
        let copy = |source: &mut dyn Read| {
            let mut spool = tempfile::tempfile()?;
            io::copy(source, &mut spool).map(|_| spool)
        };
        let spool = match &self.files[..] {
            _ if self.spool.is_some() => return Ok(()),
            [] => copy(&mut io::stdin()),
            [only] if !only.is_file() => File::open(only).and_then(|mut pipe| copy(&mut pipe)),
            _ => return Ok(()),
        };
        self.spool = Some(spool.map_err(|error| ReadError::new(&self.name, error))?);
        Ok(())
    }

    /// Gives each item to `visit`, until that breaks or fails.
    pub fn read<E: From<ReadError>>(
        &self,
        mut visit: impl FnMut(Item, Reading) -> Result<ControlFlow<()>, E>,
    ) -> Result<(), E> {
        let size = |path: &PathBuf| path.metadata().ok().filter(|it| it.is_file()).map(|it| it.len());
        let total = match &self.spool {
            Some(spool) => spool.metadata().ok().map(|it| it.len()),
            None => self.files.iter().map(size).sum::<Option<u64>>().filter(|_| !self.files.is_empty()),
        };
        let done = Cell::new(0);
        let mut reader =
            Reader { visit: |item: Item| visit(item, Reading { done: done.get(), total }), section: None };
        let counted = |source| Counted { source, done: &done };
        if let Some(mut spool) = self.spool.as_ref() {
            spool.rewind().map_err(|error| ReadError::new(&self.name, error))?;
            return reader.file(self.name.clone(), counted(Box::new(spool))).map(drop);
        }
        if self.files.is_empty() {
            return reader.file(self.name.clone(), counted(Box::new(io::stdin()))).map(drop);
        }
        for path in &self.files {
            let file = File::open(path).map_err(|error| ReadError::new(name_of(path), error))?;
            if reader.file(name_of(path), counted(Box::new(file)))?.is_break() {
                break;
            }
        }
        Ok(())
    }
}

fn name_of(path: &Path) -> Arc<str> {
    path.display().to_string().replace(char::is_control, "\u{fffd}").into()
}

/// Beside the traces there may be a licence, or the hidden files that macOS adds.
fn is_trace_name(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    !name.starts_with('.')
        && name.split('.').skip(1).any(|it| matches!(it, "json" | "jsonl" | "ndjson" | "tar" | "tgz"))
}

/// Gives each item of a JSON array to a function, until that returns false.
struct EachItem<F>(F);

impl<'de, F: FnMut(&RawValue) -> bool> Visitor<'de> for EachItem<F> {
    type Value = ();

    fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("an array")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<(), A::Error> {
        while items.next_element::<Box<RawValue>>()?.is_some_and(|item| (self.0)(&item)) {}
        Ok(())
    }
}

struct Counted<'a> {
    source: Box<dyn Read + 'a>,
    done: &'a Cell<u64>,
}

impl Read for Counted<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.source.read(buffer).inspect(|&bytes| self.done.update(|done| done + bytes as u64))
    }
}

/// Takes off gzip, zstd and xz, and says whether a capture is under them.
fn unwrap<'a>(mut source: Box<dyn Read + 'a>) -> io::Result<(bool, Box<dyn Read + 'a>)> {
    for _ in 0..=MAX_COMPRESSIONS {
        let mut start = Vec::new();
        source.by_ref().take(MAGIC.len() as u64).read_to_end(&mut start)?;
        let whole = Cursor::new(start.clone()).chain(source);
        source = match start[..] {
            [0x1f, 0x8b, ..] => Box::new(MultiGzDecoder::new(whole)),
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
                Box::new(zstd::Decoder::new(whole)?)
            }
            [0xfd, b'7', b'z', b'X', b'Z', ..] => Box::new(XzReader::new(whole, true)),
            [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => {
                return Err(io::Error::other("it is UTF-16; save it as UTF-8"));
            }
            _ if start.starts_with(b"kvatlas-snapshot") => return Err(io::Error::other("it is a snapshot")),
            _ => return Ok((!start.is_empty() && MAGIC.starts_with(&start), Box::new(whole))),
        };
    }
    Err(io::Error::other("it is compressed too many times over"))
}

/// Its first bytes, and all of it.
fn peek(mut source: impl Read) -> io::Result<(Vec<u8>, impl Read)> {
    let mut start = Vec::new();
    match source.by_ref().take(TAR_HEADER_BYTES).read_to_end(&mut start) {
        // Reading on meets it again, after what came before.
        Err(error) if error.kind() != io::ErrorKind::UnexpectedEof => Err(error),
        _ => Ok((start.clone(), Cursor::new(start).chain(source))),
    }
}

struct Reader<V> {
    visit: V,
    /// The run and number of the last section, unless that was cut short.
    section: Option<(u64, u64)>,
}

impl<E: From<ReadError>, V: FnMut(Item) -> Result<ControlFlow<()>, E>> Reader<V> {
    fn file(&mut self, file: Arc<str>, source: Counted) -> Result<ControlFlow<()>, E> {
        let (is_capture, source) = unwrap(Box::new(source)).map_err(|error| ReadError::new(&file, error))?;
        if is_capture {
            return self.records(
                Place { file, number: 1, is_line: false },
                BufReader::with_capacity(BUFFER_BYTES, source),
            );
        }
        let (start, source) = peek(source).map_err(|error| ReadError::new(&file, error))?;
        if start.get(TAR_MAGIC_AT..).is_some_and(|it| it.starts_with(b"ustar")) {
            return self.archive(&file, source);
        }
        self.json(file, &start, source)
    }

    fn archive(&mut self, file: &str, source: impl Read) -> Result<ControlFlow<()>, E> {
        let broken = |error| ReadError::new(file, error);
        for entry in tar::Archive::new(source).entries().map_err(broken)? {
            let entry = entry.map_err(broken)?;
            let path = entry.path().map_err(broken)?.into_owned();
            if entry.header().entry_type().is_file() && is_trace_name(&path) {
                let (start, source) = unwrap(Box::new(entry)).and_then(|(_, it)| peek(it)).map_err(broken)?;
                if self.json(format!("{file}: {}", name_of(&path)).into(), &start, source)?.is_break() {
                    return Ok(ControlFlow::Break(()));
                }
            }
        }
        Ok(ControlFlow::Continue(()))
    }

    fn json(&mut self, file: Arc<str>, start: &[u8], source: impl Read) -> Result<ControlFlow<()>, E> {
        let mut source = BufReader::with_capacity(BUFFER_BYTES, source);
        let text = start.strip_prefix(BOM).unwrap_or(start);
        if !text.trim_ascii_start().starts_with(b"[") {
            return self.lines(Place { file, number: 1, is_line: true }, source);
        }
        source
            .read_exact(&mut vec![0; start.len() - text.len()])
            .map_err(|error| ReadError::new(&file, error))?;
        self.array(Place { file, number: 1, is_line: false }, source)
    }

    fn array(&mut self, mut place: Place, source: impl Read) -> Result<ControlFlow<()>, E> {
        let mut outcome = Ok(ControlFlow::Continue(()));
        let take = |item: &RawValue| {
            outcome = match lines::parse(item.get().as_bytes()) {
                Ok((time, content)) => (self.visit)(Item { place: place.clone(), time, content }),
                Err(Fault::Other(cause)) => Err(ReadError::new(&place, cause).into()),
                Err(Fault::Unfinished) => Err(ReadError::new(&place, "it is unfinished").into()),
            };
            place.number += 1;
            matches!(outcome, Ok(ControlFlow::Continue(())))
        };
        let mut parser = serde_json::Deserializer::from_reader(source);
        let parsed = parser.deserialize_seq(EachItem(take)).and_then(|()| parser.end());
        match parsed {
            Err(error) if matches!(outcome, Ok(ControlFlow::Continue(()))) => {
                Err(ReadError::new(place, error).into())
            }
            _ => outcome,
        }
    }

    fn lines(&mut self, mut place: Place, mut source: impl BufRead) -> Result<ControlFlow<()>, E> {
        let mut line = Vec::new();
        loop {
            line.clear();
            let parsed = match source.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line) {
                Ok(0) => return Ok(ControlFlow::Continue(())),
                Ok(bytes) if bytes as u64 == MAX_LINE_BYTES => {
                    Err(format!("it is longer than {MAX_LINE_BYTES} bytes").into())
                }
                Ok(_) => match line.strip_prefix(BOM).unwrap_or(&line).trim_ascii() {
                    [] => Ok(None),
                    json => lines::parse(json).map(Some),
                },
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Err(Fault::Unfinished),
                Err(error) => Err(error.to_string().into()),
            };
            match parsed {
                Ok(None) => {}
                Ok(Some((time, content))) => {
                    if (self.visit)(Item { place: place.clone(), time, content })?.is_break() {
                        return Ok(ControlFlow::Break(()));
                    }
                }
                Err(Fault::Unfinished) if !line.ends_with(b"\n") => {
                    return (self.visit)(Item { place, time: None, content: Content::Cut });
                }
                Err(Fault::Unfinished) => {
                    return Err(ReadError::new(place, "its JSON object does not end on that line").into());
                }
                Err(Fault::Other(cause)) => return Err(ReadError::new(place, cause).into()),
            }
            place.number += 1;
        }
    }

    fn records(&mut self, mut place: Place, source: impl Read) -> Result<ControlFlow<()>, E> {
        let mut chunks = ChunkReader::new(source);
        loop {
            let flow = match chunks.step() {
                Ok(Step::End) => return Ok(ControlFlow::Continue(())),
                Ok(Step::Chunk(records)) => self.chunk(&mut place, &records)?,
                Ok(Step::Cut) => self.cut(&place)?,
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return self.cut(&place),
                Err(error) => return Err(ReadError::new(place, error).into()),
            };
            if flow.is_break() {
                return Ok(flow);
            }
        }
    }

    fn cut(&mut self, place: &Place) -> Result<ControlFlow<()>, E> {
        self.section = None;
        (self.visit)(Item { place: place.clone(), time: None, content: Content::Cut })
    }

    fn chunk(&mut self, place: &mut Place, mut records: &[u8]) -> Result<ControlFlow<()>, E> {
        while !records.is_empty() {
            let framed = records
                .split_first_chunk()
                .and_then(|(length, rest)| rest.split_at_checked(u32::from_le_bytes(*length) as usize));
            let (bytes, rest) =
                framed.ok_or_else(|| ReadError::new(&place, "it is longer than its chunk"))?;
            let decoded: Result<(u64, Record), _> = rmp_serde::from_slice(bytes);
            let (microseconds, record) =
                decoded.map_err(|error| ReadError::new(&place, format!("{:.200}", error.to_string())))?;
            let content = match record {
                Record::Begin { run, number, hash_seeds, policy } => {
                    let goes_on = self.section.replace((run, number)) == Some((run, number.wrapping_sub(1)));
                    (!goes_on).then_some(Content::Run(Run { hash_seeds, policy }))
                }
                Record::Stream(stream, entry) => Some(Content::Stream(stream, entry)),
                Record::Query(query) => Some(Content::Query(query)),
                Record::Outcome(outcome) => Some(Content::Outcome(outcome)),
                Record::Capacity(stream, tokens) => Some(Content::Capacity(stream, tokens)),
            };
            let time = Some(microseconds as f64 / 1e6);
            if let Some(content) = content
                && (self.visit)(Item { place: place.clone(), time, content })?.is_break()
            {
                return Ok(ControlFlow::Break(()));
            }
            (records, place.number) = (rest, place.number + 1);
        }
        Ok(ControlFlow::Continue(()))
    }
}
