//! A capture, played into a fleet.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::BufReader;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use kvatlas_events::{Signal, peek_rank};
use kvatlas_fleet::{Fleet, HashHints, Limits, Mismatch, Stream, StreamOptions, Verification, VerifyMode};
use kvatlas_hash::{Algorithm, Backend};
use kvatlas_server::{HttpUrl, WorkerSpec};
use kvatlas_stream::Capture;

pub(crate) const MODEL: &str = "capture";
/// Half of what the queue takes.
const BATCH_BYTES: usize = 32 << 20;
const MAX_STREAMS: usize = 16_384;

/// What may be known of a captured engine's hashes.
#[derive(clap::Args)]
pub(crate) struct HashFlags {
    /// Use this hash algorithm, and try no other
    #[arg(long, value_name = "NAME")]
    hash_algorithm: Option<Algorithm>,

    /// The engine's PYTHONHASHSEED, if it is neither unset nor 0
    #[arg(long, value_name = "SEED")]
    hash_seed: Option<String>,

    /// An adapter's path as the engine was given it. Repeatable
    #[arg(long, value_name = "NAME=PATH", value_parser = parse_pair)]
    lora_path: Vec<(String, String)>,
}

impl HashFlags {
    pub(crate) fn are_given(&self) -> bool {
        self.hash_algorithm.is_some() || self.hash_seed.is_some() || !self.lora_path.is_empty()
    }

    pub(crate) fn spec_for(self, url: &HttpUrl) -> WorkerSpec {
        WorkerSpec {
            url: Some(url.clone()),
            hash_algorithm: self.hash_algorithm.map(|algorithm| algorithm.to_string()),
            hash_seed: self.hash_seed,
            lora_paths: Some(self.lora_path.into_iter().collect()),
            ..WorkerSpec::default()
        }
    }
}

fn parse_pair(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(name, path)| (name.into(), path.into())).ok_or("it must be NAME=PATH")
}

/// A topic and a rank.
type StreamKey = (Vec<u8>, u32);

pub(crate) struct Playback {
    pub(crate) capture: Capture,
    pub(crate) fleet: Fleet,
    pub(crate) backend: Backend,
    pub(crate) tracks: BTreeMap<StreamKey, Track>,
}

pub(crate) struct Track {
    pub(crate) stream: Arc<Stream>,
    /// The line of each batch, by its ordinal.
    lines: BTreeMap<u64, usize>,
}

impl Playback {
    /// Plays it twice: to learn each stream's scheme, and to check every block from the first on.
    pub(crate) fn verified(path: &Path, flags: HashFlags, backend: Backend) -> Result<Self> {
        let read = || Ok::<_, anyhow::Error>(Capture::read(BufReader::new(File::open(path)?))?);
        let capture = read().with_context(|| format!("cannot read the capture {path:?}"))?;
        let paths = capture.meta.lora_paths.clone().into_iter().flatten().chain(flags.lora_path);
        let (algorithm, seed, adapter_paths) =
            (flags.hash_algorithm, flags.hash_seed, Arc::new(paths.collect()));
        let given = HashHints { algorithm, seed, adapter_paths, style: None };
        let fleet = |mode| {
            let verification = Verification { mode, seeds: capture.meta.hash_seed.iter().cloned().collect() };
            Fleet::verifying(Limits { memory_bytes: usize::MAX, ..Limits::default() }, verification)
        };
        let scouted = play(&capture, &fleet(VerifyMode::All), |_| given.clone(), || ())?;
        let hints = |key: &StreamKey| {
            let report = scouted[key].stream.report();
            let recorded = capture.meta.hash_algo.as_ref().and_then(|name| name.parse().ok());
            let (algorithm, seed) = match report.hashes.scheme {
                // Each process may have a seed of its own.
                _ if report.counters.restarts > 0 => (None, None),
                Some((algorithm, seed)) => (Some(algorithm), Some(seed)),
                None => (recorded, capture.meta.hash_seed.clone()),
            };
            HashHints {
                algorithm: given.algorithm.or(algorithm),
                seed: given.seed.clone().or(seed),
                ..given.clone()
            }
        };
        let fleet = fleet(VerifyMode::All);
        let mut verifier = fleet.verifier(backend);
        let tracks = play(&capture, &fleet, hints, || {
            if verifier.queued_bytes() > BATCH_BYTES {
                verifier.drain();
            }
        })?;
        verifier.drain();
        Ok(Self { capture, fleet, backend: verifier.backend, tracks })
    }

    /// With its line.
    pub(crate) fn first_mismatch(&self) -> Option<(usize, Mismatch)> {
        let of_track = |track: &Track| {
            let mismatch = track.stream.report().hashes.first_mismatch?;
            Some((*track.lines.get(&mismatch.ordinal)?, mismatch))
        };
        self.tracks.values().filter_map(of_track).min_by_key(|(line, _)| *line)
    }
}

fn play(
    capture: &Capture,
    fleet: &Fleet,
    hints: impl Fn(&StreamKey) -> HashHints,
    mut after_each: impl FnMut(),
) -> Result<BTreeMap<StreamKey, Track>> {
    let (mut tracks, mut key, now) = (BTreeMap::new(), StreamKey::default(), Instant::now());
    for recorded in &capture.messages {
        // What cannot be read is charged to the stream that spoke last.
        let message = recorded.published();
        if let Some(message) = message {
            key =
                (message.topic.to_vec(), peek_rank(message.payload).map_or(key.1, Option::unwrap_or_default));
        }
        let track = tracks.entry(key.clone()).or_insert_with(|| {
            let name = if key.0.is_empty() { "engine".into() } else { String::from_utf8_lossy(&key.0) };
            let stream = fleet.open(&name, key.1, MODEL, StreamOptions::default());
            stream.set_hash_hints(hints(&key));
            fleet.handle(&stream, Signal::Connected { can_replay: false }, now);
            Track { stream, lines: BTreeMap::new() }
        });
        let signal =
            message.map_or(Signal::Malformed, |it| Signal::Live { seq: it.seq, payload: it.payload });
        fleet.handle(&track.stream, signal, now);
        track.lines.entry(track.stream.report().counters.batches).or_insert(recorded.line);
        ensure!(tracks.len() <= MAX_STREAMS, "the capture has more than {MAX_STREAMS} streams");
        after_each();
    }
    Ok(tracks)
}
