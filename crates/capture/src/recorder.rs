//! Taking records from any thread, and writing them on one of its own.

use std::collections::BTreeMap;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant, UNIX_EPOCH};

use kvatlas_fleet::{Entry, Journal, Scores, StreamId};
use parking_lot::{Condvar, Mutex};
use tracing::{info, warn};

use crate::outcome::OpenRequests;
use crate::output::Output;
use crate::record::Record;
use crate::{Booking, Lengths, Query, Rotation, Run};

/// A crash loses no more than this.
const WRITE_INTERVAL: Duration = Duration::from_millis(100);
/// So much is written without waiting for the interval.
const CHUNK_BYTES: usize = 1 << 20;
/// When the disk is so far behind, records are dropped and the capture shows a new run.
const MAX_QUEUED_BYTES: usize = 64 << 20;

/// Never waits for the disk.
#[derive(Debug)]
pub struct Recorder {
    id: u64,
    run: Run,
    open: Mutex<OpenRequests>,
    queue: Mutex<Queue>,
    wake: Condvar,
}

/// What has become of a recorder's records.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    pub batches: u64,
    pub queries: u64,
    /// Times that some were lost to a slow or failing disk.
    pub losses: u64,
}

#[derive(Debug, Default)]
struct Queue {
    records: Vec<u8>,
    /// They are the first of a section.
    begins: bool,
    /// Later ones were dropped.
    has_overflowed: bool,
    section: u64,
    /// What each section must repeat to stand alone: each stream's opening, hints, traits and state.
    standing: BTreeMap<(StreamId, u8), Vec<u8>>,
    capacities: BTreeMap<StreamId, u64>,
    is_closing: bool,
    tally: Tally,
}

/// The writing thread.
pub struct Recording {
    pub recorder: Arc<Recorder>,
    thread: Option<JoinHandle<io::Result<()>>>,
}

impl Recording {
    /// Appends to `path`, which only its owner may read afterwards.
    pub fn start(path: &Path, rotation: Rotation, run: Run) -> io::Result<Self> {
        let output = Output::open(path, rotation)?;
        let recorder = Arc::new(Recorder {
            id: fastrand::u64(..),
            run,
            open: Mutex::default(),
            queue: Mutex::default(),
            wake: Condvar::new(),
        });
        recorder.begin_section(&mut recorder.queue.lock(), 0);
        let own = recorder.clone();
        let thread = std::thread::Builder::new().name("record".into()).spawn(move || {
            catch_unwind(AssertUnwindSafe(|| own.write(output))).unwrap_or_else(|_| {
                warn!("the recording thread has failed, and the capture ends here");
                own.queue.lock().tally.losses += 1;
                Err(io::Error::other("the recording thread has failed"))
            })
        })?;
        Ok(Self { recorder, thread: Some(thread) })
    }

    /// Writes what is queued. Fails if anything was ever lost.
    pub fn finish(mut self) -> io::Result<()> {
        self.close()
    }

    fn close(&mut self) -> io::Result<()> {
        let Some(thread) = self.thread.take() else { return Ok(()) };
        self.recorder.queue.lock().is_closing = true;
        self.recorder.wake.notify_one();
        thread.join().map_err(|_| io::Error::other("the recording thread has failed"))?
    }
}

/// The thread holds the file's lock.
impl Drop for Recording {
    fn drop(&mut self) {
        self.close().unwrap_or_default();
    }
}

impl Recorder {
    pub fn query(&self, scores: &Scores, booking: Option<Booking>) {
        booking.into_iter().for_each(|it| self.open.lock().begin(it));
        self.note_query(scores, Query { routed: booking.map(|it| it.routed), ..Query::answered(scores) })
    }

    pub fn refusal(&self, scores: &Scores) {
        self.note_query(scores, Query { is_refused: true, ..Query::answered(scores) })
    }

    fn note_query(&self, scores: &Scores, mut query: Query) {
        // No batch may be noted between the look at the streams and this record.
        let queue = &mut self.queue.lock();
        query.changing = scores.changed_streams().collect();
        queue.tally.queries += 1;
        self.push(queue, &encode(&Record::Query(query)));
    }

    /// Like the next two, this does nothing for a lease whose query was not recorded.
    pub fn first_token(&self, lease: u64, now: Instant) {
        self.open.lock().change(lease, |it| it.note_first_token(now));
    }

    pub fn lengths(&self, lease: u64, lengths: Lengths) {
        self.open.lock().change(lease, |it| it.lengths = lengths);
    }

    pub fn end(&self, lease: u64, is_served: bool, now: Instant) {
        let Some(outcome) = self.open.lock().end(lease, is_served, now) else { return };
        let record = encode(&Record::Outcome(outcome));
        self.push(&mut self.queue.lock(), &record);
    }

    /// Only a change is recorded.
    pub fn capacity(&self, stream: StreamId, tokens: u64) {
        let queue = &mut self.queue.lock();
        let is_open = queue.standing.contains_key(&(stream, 0));
        if is_open && queue.capacities.insert(stream, tokens) != Some(tokens) {
            self.push(queue, &encode(&Record::Capacity(stream, tokens)));
        }
    }

    pub fn tally(&self) -> Tally {
        self.queue.lock().tally
    }

    fn push(&self, queue: &mut Queue, record: &[u8]) {
        queue.has_overflowed |= queue.records.len() > MAX_QUEUED_BYTES;
        if !queue.has_overflowed && !queue.is_closing {
            queue.records.extend_from_slice(record);
        }
        if queue.records.len() >= CHUNK_BYTES {
            self.wake.notify_one();
        }
    }

    /// A section whose number skips one does not go on from the last.
    fn begin_section(&self, queue: &mut Queue, step: u64) {
        queue.section += step;
        let Run { hash_seeds, policy } = self.run.clone();
        queue.records = encode(&Record::Begin { run: self.id, number: queue.section, hash_seeds, policy });
        queue.records.extend(queue.standing.values().flatten());
        // The next reports of the engines' load record them again.
        queue.capacities.clear();
        (queue.begins, queue.has_overflowed) = (true, false);
    }

    fn write(&self, mut output: Output) -> io::Result<()> {
        let (mut first_loss, mut is_failing) = (None, false);
        loop {
            let is_full = output.is_full();
            let mut queue = self.queue.lock();
            if !queue.is_closing && queue.records.len() < CHUNK_BYTES {
                self.wake.wait_for(&mut queue, WRITE_INTERVAL);
            }
            let (records, begins) = (std::mem::take(&mut queue.records), std::mem::take(&mut queue.begins));
            let (has_overflowed, is_closing) = (queue.has_overflowed, queue.is_closing);
            // A section that has only just begun rotates the file itself.
            if has_overflowed || (is_full && !begins && !records.is_empty()) {
                self.begin_section(&mut queue, 1 + u64::from(has_overflowed));
            }
            drop(queue);
            let written = if records.is_empty() { Ok(()) } else { output.write(&records, begins) };
            if written.is_err() {
                self.begin_section(&mut self.queue.lock(), 2);
            }
            let loss = written.err().or(has_overflowed.then(|| io::Error::other("the disk is too slow")));
            match (std::mem::replace(&mut is_failing, loss.is_some()), loss) {
                (false, Some(error)) => {
                    warn!(%error, "the capture is losing records");
                    self.queue.lock().tally.losses += 1;
                    first_loss.get_or_insert(error);
                }
                (true, None) => info!("the capture is being written again"),
                _ => {}
            }
            if is_closing {
                return first_loss.map_or_else(|| output.sync(), Err);
            }
        }
    }
}

impl Journal for Recorder {
    fn note(&self, stream: StreamId, entry: Entry) {
        let (record, queue) = (encode(&Record::Stream(stream, entry.clone())), &mut self.queue.lock());
        self.push(queue, &record);
        match entry {
            Entry::Opened { .. } => drop(queue.standing.insert((stream, 0), record)),
            Entry::Hints(_) => drop(queue.standing.insert((stream, 1), record)),
            Entry::Traits(_) => drop(queue.standing.insert((stream, 2), record)),
            Entry::State(_) => drop(queue.standing.insert((stream, 3), record)),
            Entry::Closed => {
                (0..4).for_each(|kind| drop(queue.standing.remove(&(stream, kind))));
                queue.capacities.remove(&stream);
            }
            Entry::Batch { .. } => queue.tally.batches += 1,
            Entry::Restored(_) | Entry::AdapterGone(_) | Entry::Break(_) | Entry::Expired => {}
        }
    }
}

/// A length, and then the time and the record.
fn encode(record: &Record) -> Vec<u8> {
    let microseconds = UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64;
    let mut bytes = vec![0; 4];
    // Writing these types to memory cannot fail.
    rmp_serde::encode::write_named(&mut bytes, &(microseconds, record)).unwrap_or_default();
    let length = (bytes.len() - 4) as u32;
    bytes[..4].copy_from_slice(&length.to_le_bytes());
    bytes
}
