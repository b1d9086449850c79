//! A capture or trace, played into a fleet item by item.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use kvatlas_capture::{Content, Meta, ReadError};
use kvatlas_events::{Signal, peek_rank};
use kvatlas_fleet::{
    Entry, Fleet, HashHints, Limits, Report, State, Stream, StreamId, StreamOptions, UPKEEP_INTERVAL,
    Verification, Verifier, VerifyMode,
};
use kvatlas_hash::Backend;
use kvatlas_stream::Published;

use crate::reading::{Moment, printable};

/// Of a trace that names none.
const UNNAMED_MODEL: &str = "capture";
const MAX_TRACKS: usize = 1 << 18;
/// Half of what the verifier's queue takes.
const VERIFY_AT_BYTES: usize = 32 << 20;

/// One stream, from its opening to its end.
pub(crate) struct Track {
    pub(crate) stream: Arc<Stream>,
    /// As in a trace's messages. A capture has none.
    pub(crate) topic: Option<Vec<u8>>,
    /// As the recorder had it.
    recorded_state: Option<State>,
    last_report: Option<Report>,
}

impl Track {
    pub(crate) fn report(&self) -> Report {
        self.last_report.clone().unwrap_or_else(|| self.stream.report())
    }

    pub(crate) fn is_open(&self) -> bool {
        self.last_report.is_none()
    }

    /// Whether nothing is missing, here or in the recorder.
    pub(crate) fn is_exact(&self) -> bool {
        // One that is idle only here had its batches before the file began, or in records that were lost.
        matches!(
            (self.stream.state(), self.recorded_state),
            (State::Exact, None | Some(State::Exact | State::Idle)) | (State::Idle, None | Some(State::Idle))
        )
    }

    pub(crate) fn label(&self) -> String {
        format!("{} rank {}", printable(self.stream.worker()), self.stream.rank())
    }
}

/// What an item did.
#[derive(Clone, Copy)]
pub(crate) struct Played<'a> {
    pub(crate) track: usize,
    /// Its sequence number and payload.
    pub(crate) batch: Option<(u64, &'a [u8])>,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Key {
    Recorded(StreamId),
    Traced { topic: Vec<u8>, rank: u32 },
}

/// Takes a track's number and what the file says of its hashes, and gives what to go by.
pub(crate) type Hinter = Box<dyn Fn(usize, HashHints) -> HashHints>;

pub(crate) struct Playback {
    pub(crate) fleet: Fleet,
    pub(crate) tracks: Vec<Track>,
    pub(crate) meta: Meta,
    open: BTreeMap<Key, usize>,
    /// What cannot be read in a trace is charged to the stream that spoke last.
    last_traced: (Vec<u8>, u32),
    hinter: Hinter,
    verifier: Option<Verifier>,
    start: Instant,
    upkept: Duration,
}

impl Playback {
    pub(crate) fn new() -> Self {
        Self::with(Box::new(|_, recorded| recorded), None)
    }

    /// With a back end, it checks every block's hash.
    pub(crate) fn with(hinter: Hinter, backend: Option<Backend>) -> Self {
        let fleet = new_fleet(backend.is_some(), Vec::new());
        Self {
            verifier: backend.map(|backend| fleet.verifier(backend)),
            fleet,
            tracks: Vec::new(),
            meta: Meta::default(),
            open: BTreeMap::new(),
            last_traced: Default::default(),
            hinter,
            start: Instant::now(),
            upkept: Duration::ZERO,
        }
    }

    /// The track that a capture's id stands for just now.
    pub(crate) fn track_of(&self, id: StreamId) -> Option<&Track> {
        self.number_of(id).map(|track| &self.tracks[track])
    }

    /// Its place in `tracks`.
    pub(crate) fn number_of(&self, id: StreamId) -> Option<usize> {
        self.open.get(&Key::Recorded(id)).copied()
    }

    pub(crate) fn open_tracks(&self) -> impl Iterator<Item = &Track> {
        self.open.values().map(|&track| &self.tracks[track])
    }

    /// The model that a prompt is for. A trace has only one, whatever it is called.
    pub(crate) fn model_for<'a>(&'a self, named: Option<&'a str>) -> Result<&'a str> {
        if let Some(named) = named.filter(|_| self.tracks.last().is_some_and(|track| track.topic.is_none())) {
            return Ok(named);
        }
        let mut models = self.open_tracks().map(|track| track.stream.model());
        let first = models.next().unwrap_or(UNNAMED_MODEL);
        ensure!(
            models.all(|model| model == first),
            "the capture has several models, so the prompt needs `model`"
        );
        Ok(first)
    }

    /// On the fleet's clock.
    pub(crate) fn instant(&self, moment: &Moment) -> Instant {
        self.start + moment.elapsed
    }

    pub(crate) fn play<'a>(&mut self, moment: &Moment, content: &'a Content) -> Result<Option<Played<'a>>> {
        let now = self.instant(moment);
        if moment.elapsed >= self.upkept + UPKEEP_INTERVAL {
            self.upkept = moment.elapsed;
            self.fleet.upkeep(now);
        }
        let played = match content {
            Content::Run(run) => {
                self.begin_run(run.hash_seeds.clone());
                None
            }
            Content::Meta(meta) => {
                if self.open.is_empty() {
                    self.begin_run(meta.hash_seed.iter().cloned().collect());
                    self.meta = meta.clone();
                }
                None
            }
            Content::Stream(id, entry) => {
                self.play_entry(*id, entry, now).map_err(|cause| ReadError::new(&moment.place, cause))?
            }
            Content::Message(frames) => Some(self.play_message(frames, now)),
            _ => None,
        };
        if self.tracks.len() > MAX_TRACKS {
            Err(ReadError::new(&moment.place, format!("there are more than {MAX_TRACKS} streams")))?;
        }
        if self.verifier.as_ref().is_some_and(|verifier| verifier.queued_bytes() > VERIFY_AT_BYTES) {
            self.verify();
        }
        Ok(played)
    }

    /// The recorder withheld a stream's scores while more replayed batches were to come.
    pub(crate) fn end_recovery(&self, track: usize) -> Result<()> {
        let connected = Entry::State(State::Exact);
        Ok(self.fleet.repeat(&self.tracks[track].stream, &connected, self.start + self.upkept)?)
    }

    /// Checks the blocks that are still waiting for it.
    pub(crate) fn verify(&mut self) -> Option<&Backend> {
        let verifier = self.verifier.as_mut()?;
        verifier.drain();
        Some(&verifier.backend)
    }

    fn begin_run(&mut self, seeds: Vec<String>) {
        self.verify();
        for (_, track) in std::mem::take(&mut self.open) {
            self.tracks[track].last_report = Some(self.tracks[track].stream.report());
            self.fleet.close(&self.tracks[track].stream);
        }
        self.fleet = new_fleet(self.verifier.is_some(), seeds);
        self.verifier = self.verifier.take().map(|verifier| self.fleet.verifier(verifier.backend));
    }

    fn add_track(&mut self, key: Key, stream: Arc<Stream>, hints: HashHints) -> usize {
        let track = self.tracks.len();
        stream.set_hash_hints((self.hinter)(track, hints));
        let topic = if let Key::Traced { topic, .. } = &key { Some(topic.clone()) } else { None };
        self.tracks.push(Track { stream, topic, recorded_state: None, last_report: None });
        self.open.insert(key, track);
        track
    }

    fn play_entry<'a>(
        &mut self,
        id: StreamId,
        entry: &'a Entry,
        now: Instant,
    ) -> Result<Option<Played<'a>>, String> {
        let key = Key::Recorded(id);
        let track = match (self.open.get(&key), entry) {
            (Some(_), Entry::Opened { .. }) => return Ok(None),
            (Some(&track), _) => track,
            (None, Entry::Opened { worker, rank, model, options }) => {
                let stream = self.fleet.open(worker, *rank, model, *options);
                self.add_track(key.clone(), stream, HashHints::default())
            }
            // A stream's tasks may outlive it by a moment.
            (None, _) => return Ok(None),
        };
        if let Entry::State(state) = *entry {
            self.tracks[track].recorded_state = Some(state);
        }
        if let Entry::Closed = entry {
            self.verify();
            self.tracks[track].last_report = Some(self.tracks[track].stream.report());
            self.open.remove(&key);
        }
        let stream = &self.tracks[track].stream;
        match entry {
            Entry::Hints(hints) => stream.set_hash_hints((self.hinter)(track, hints.clone().into_owned())),
            _ => self.fleet.repeat(stream, entry, now).map_err(|error| error.to_string())?,
        }
        let batch = if let Entry::Batch { seq, payload, .. } = *entry { Some((seq, payload)) } else { None };
        Ok(Some(Played { track, batch }))
    }

    fn play_message<'a>(&mut self, frames: &'a [Vec<u8>], now: Instant) -> Played<'a> {
        let message = Published::from_frames(&frames.iter().map(Vec::as_slice).collect::<Vec<_>>());
        if let Some(Published { topic, payload, .. }) = message {
            let rank = peek_rank(payload).map_or(self.last_traced.1, Option::unwrap_or_default);
            self.last_traced = (topic.to_vec(), rank);
        }
        let (topic, rank) = self.last_traced.clone();
        let key = Key::Traced { topic, rank };
        let track = self.open.get(&key).copied().unwrap_or_else(|| {
            let topic = &self.last_traced.0;
            let name = if topic.is_empty() { "engine".into() } else { String::from_utf8_lossy(topic) };
            let model = self.meta.model.as_deref().unwrap_or(UNNAMED_MODEL);
            let stream = self.fleet.open(&name, rank, model, StreamOptions::default());
            let adapter_paths = Arc::new(self.meta.lora_paths.clone().unwrap_or_default());
            self.fleet.handle(&stream, Signal::Connected { can_replay: false }, now);
            self.add_track(key, stream, HashHints { adapter_paths, ..HashHints::default() })
        });
        let signal =
            message.map_or(Signal::Malformed, |it| Signal::Live { seq: it.seq, payload: it.payload });
        self.fleet.handle(&self.tracks[track].stream, signal, now);
        Played { track, batch: message.map(|it| (it.seq, it.payload)) }
    }
}

/// The file says when a stream's blocks were given up.
fn new_fleet(verifies: bool, seeds: Vec<String>) -> Fleet {
    let limits = Limits { memory_bytes: usize::MAX, forget_after: Duration::MAX, ..Limits::default() };
    Fleet::verifying(
        limits,
        Verification { mode: if verifies { VerifyMode::All } else { VerifyMode::Off }, seeds },
    )
}
