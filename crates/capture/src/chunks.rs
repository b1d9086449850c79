//! The container: sections of checksummed chunks, each section one zstd stream.
//!
//! A recorder never looks at what a file already has. After a crash it just begins another
//! section, and the reader finds that inside the chunk that was cut short.

use std::collections::VecDeque;
use std::io::{self, Read, Write};

use xxhash_rust::xxh3::xxh3_64;
use zstd::stream::raw::{self, Operation};

pub(crate) const MAGIC: &[u8; 16] = b"kvatlas-capture\n";
/// Version 2 only adds kinds of records and fields, so one reader takes both.
const VERSION: u32 = 2;
/// A length, its complement and a checksum: as long as [`MAGIC`], which no head can equal.
const HEAD_BYTES: usize = 16;
const COMPRESSION_LEVEL: i32 = 1;
/// 16 MiB, so that a chat's next turn can refer to the one before.
const WINDOW_LOG: u32 = 24;
const MAX_CHUNK_BYTES: usize = 1 << 30;

pub(crate) struct SectionWriter(zstd::Encoder<'static, Vec<u8>>);

impl SectionWriter {
    pub(crate) fn begin(output: &mut Vec<u8>) -> io::Result<Self> {
        output.extend(MAGIC.iter().chain(&VERSION.to_le_bytes()));
        let mut encoder = zstd::Encoder::new(Vec::new(), COMPRESSION_LEVEL)?;
        encoder.window_log(WINDOW_LOG)?;
        encoder.long_distance_matching(true)?;
        Ok(Self(encoder))
    }

    pub(crate) fn chunk(&mut self, records: &[u8], output: &mut Vec<u8>) -> io::Result<()> {
        self.0.write_all(records)?;
        self.0.flush()?;
        let body = std::mem::take(self.0.get_mut());
        let length = u32::try_from(body.len()).map_err(io::Error::other)?;
        output.extend([length, !length].iter().flat_map(|half| half.to_le_bytes()));
        output.extend(xxh3_64(&body).to_le_bytes());
        output.extend(body);
        Ok(())
    }
}

pub(crate) enum Step {
    /// Whole records.
    Chunk(Vec<u8>),
    Cut,
    End,
}

pub(crate) struct ChunkReader<R> {
    read_too_far: VecDeque<u8>,
    input: R,
    decoder: Option<raw::Decoder<'static>>,
}

impl<R: Read> ChunkReader<R> {
    pub(crate) fn new(input: R) -> Self {
        Self { read_too_far: VecDeque::new(), input, decoder: None }
    }

    pub(crate) fn step(&mut self) -> io::Result<Step> {
        loop {
            let mut bytes = Vec::new();
            self.take(HEAD_BYTES, &mut bytes)?;
            let Ok(head) = <[u8; HEAD_BYTES]>::try_from(&bytes[..]) else {
                return Ok(if bytes.is_empty() { Step::End } else { Step::Cut });
            };
            let word = |bytes: &[u8]| bytes.try_into().ok().map(u32::from_le_bytes);
            if &head == MAGIC {
                self.take(4, &mut bytes)?;
                match word(&bytes[HEAD_BYTES..]) {
                    Some(1..=VERSION) => self.decoder = Some(raw::Decoder::new()?),
                    Some(other) => {
                        let fault = format!(
                            "its format version is {other}, and this build reads versions 1 to {VERSION}"
                        );
                        return self.resume_after(bytes, &fault);
                    }
                    None => return Ok(Step::Cut),
                }
                continue;
            }
            let length = word(&head[..4]).filter(|&length| Some(!length) == word(&head[4..8]));
            let Some(length) = length.map(|it| it as usize).filter(|&length| length <= MAX_CHUNK_BYTES)
            else {
                return self.resume_after(bytes, "it is damaged: a chunk has no valid head");
            };
            let is_whole = self.take(length, &mut bytes)?;
            return match &mut self.decoder {
                Some(decoder) if is_whole && xxh3_64(&bytes[HEAD_BYTES..]).to_le_bytes() == head[8..] => {
                    decompress(decoder, &bytes[HEAD_BYTES..]).map(Step::Chunk)
                }
                _ if !is_whole && find_section(&bytes).is_none() => Ok(Step::Cut),
                _ => self.resume_after(bytes, "it is damaged: a chunk's checksum is wrong"),
            };
        }
    }

    /// Returns whether there were so many.
    fn take(&mut self, count: usize, bytes: &mut Vec<u8>) -> io::Result<bool> {
        match (&mut self.read_too_far).chain(&mut self.input).take(count as u64).read_to_end(bytes) {
            // An outer gzip or zstd that is cut short.
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof && !bytes.is_empty() => Ok(false),
            outcome => Ok(outcome? == count),
        }
    }

    /// `bytes` are no chunk. That is a cut if a section begins inside them, or after the zeros with
    /// which a file system fills what it did not get to write.
    fn resume_after(&mut self, mut bytes: Vec<u8>, fault: &str) -> io::Result<Step> {
        let (unsound, ends_in_zeros) = (bytes.len(), bytes.ends_with(&[0; 8]));
        let mut has_more = self.take(HEAD_BYTES, &mut bytes)?;
        let mut start = find_section(&bytes).filter(|&start| start < unsound);
        if start.is_none() && ends_in_zeros {
            bytes.drain(..unsound);
            while has_more && bytes.iter().all(|&byte| byte == 0) {
                bytes.clear();
                has_more = self.take(1 << 16, &mut bytes)?;
            }
            self.take(HEAD_BYTES, &mut bytes)?;
            let zeros = bytes.iter().take_while(|&&byte| byte == 0).count();
            start = Some(zeros).filter(|&at| at == bytes.len() || bytes[at..].starts_with(MAGIC));
        }
        bytes.drain(..start.ok_or_else(|| io::Error::other(fault))?);
        bytes.extend(&self.read_too_far);
        (self.read_too_far, self.decoder) = (bytes.into(), None);
        Ok(Step::Cut)
    }
}

/// After the first byte.
fn find_section(bytes: &[u8]) -> Option<usize> {
    bytes.windows(MAGIC.len()).skip(1).position(|window| window == MAGIC).map(|at| at + 1)
}

fn decompress(decoder: &mut raw::Decoder, mut body: &[u8]) -> io::Result<Vec<u8>> {
    let (mut records, mut piece) = (Vec::new(), vec![0; 1 << 17]);
    loop {
        let status = decoder.run_on_buffers(body, &mut piece)?;
        records.extend_from_slice(&piece[..status.bytes_written]);
        body = &body[status.bytes_read..];
        if records.len() > MAX_CHUNK_BYTES {
            return Err(io::Error::other(format!("a chunk holds more than {MAX_CHUNK_BYTES} bytes")));
        }
        if body.is_empty() && status.bytes_written < piece.len() {
            return Ok(records);
        }
    }
}
