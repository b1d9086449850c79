//! A capture played with every block's hash checked.

use std::ops::ControlFlow;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, ensure};
use kvatlas_capture::Place;
use kvatlas_engines::{HttpUrl, WorkerSpec};
use kvatlas_fleet::{HashHints, Mismatch};
use kvatlas_hash::{Algorithm, Backend, BackendChoice};

use crate::playback::{Playback, Track};
use crate::reading::Reader;

/// What may be known of a captured engine's hashes.
#[derive(Clone, clap::Args)]
pub(crate) struct HashFlags {
    /// Use this hash algorithm, and try no other
    #[arg(long, value_name = "NAME")]
    hash_algorithm: Option<Algorithm>,

    /// The engine's PYTHONHASHSEED, if it is neither unset nor 0
    #[arg(long, value_name = "SEED")]
    hash_seed: Option<String>,

    /// An adapter's path as the engine was given it. Repeatable
    #[arg(long, value_name = "NAME=PATH", value_parser = crate::values::pair)]
    lora_path: Vec<(String, String)>,
}

impl HashFlags {
    pub(crate) fn are_given(&self) -> bool {
        self.hash_algorithm.is_some() || self.hash_seed.is_some() || !self.lora_path.is_empty()
    }

    pub(crate) fn spec_for(self, url: &HttpUrl) -> WorkerSpec {
        let mut spec = WorkerSpec::default();
        spec.url = Some(url.clone());
        spec.hash_algorithm = self.hash_algorithm.map(|algorithm| algorithm.to_string());
        spec.hash_seed = self.hash_seed;
        spec.lora_paths = Some(self.lora_path.into_iter().collect());
        spec
    }

    fn before(&self, recorded: HashHints) -> HashHints {
        let paths = (*recorded.adapter_paths).clone().into_iter().chain(self.lora_path.clone());
        HashHints {
            algorithm: self.hash_algorithm.or(recorded.algorithm),
            seed: self.hash_seed.clone().or(recorded.seed),
            adapter_paths: Arc::new(paths.collect()),
            style: recorded.style,
        }
    }
}

pub(crate) struct Verified {
    pub(crate) reader: Reader,
    pub(crate) playback: Playback,
}

impl Verified {
    /// Plays it twice: to learn each stream's scheme, and to check every block from the first on.
    pub(crate) fn play(path: &Path, flags: HashFlags, backend: Backend) -> Result<Self> {
        let reader = Reader::repeatable(path)?;
        let play = |mut playback: Playback| {
            reader
                .read(|moment, content| playback.play(moment, &content).map(|_| ControlFlow::Continue(())))?;
            playback.verify();
            anyhow::Ok(playback)
        };
        let (given, scout) = (flags.clone(), Backend::new(BackendChoice::Cpu)?);
        let scouted = play(Playback::with(Box::new(move |_, recorded| given.before(recorded)), Some(scout)))?;
        ensure!(!scouted.tracks.is_empty(), "{} has no event stream", reader.name());
        let noted = scouted.meta.hash_algo.as_ref().and_then(|name| name.parse().ok());
        let learn = |track: &Track| match track.report() {
            // Each process may have a seed of its own.
            report if report.counters.restarts > 0 => (None, None),
            report => {
                report.hashes.scheme.map_or((noted, scouted.meta.hash_seed.clone()), |it| Some(it).unzip())
            }
        };
        let learned: Vec<_> = scouted.tracks.iter().map(learn).collect();
        drop(scouted);
        let hinter = move |track: usize, recorded| {
            let known = flags.before(recorded);
            let (algorithm, seed) = learned.get(track).cloned().unwrap_or_default();
            HashHints { algorithm: known.algorithm.or(algorithm), seed: known.seed.clone().or(seed), ..known }
        };
        let playback = play(Playback::with(Box::new(hinter), Some(backend)))?;
        Ok(Self { reader, playback })
    }

    pub(crate) fn first_mismatch(&self) -> Result<Option<(Place, Mismatch)>> {
        let mismatches: Vec<_> =
            self.playback.tracks.iter().map(|it| it.report().hashes.first_mismatch).collect();
        if mismatches.iter().all(Option::is_none) {
            return Ok(None);
        }
        let (mut again, mut first) = (Playback::new(), None);
        self.reader.read(|moment, content| {
            first = again.play(moment, &content)?.and_then(|played| {
                let mismatch = (*mismatches.get(played.track)?)?;
                let is_reached = again.tracks[played.track].stream.batches() >= mismatch.ordinal;
                is_reached.then(|| (moment.place.clone(), mismatch))
            });
            Ok(if first.is_some() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
        })?;
        Ok(first)
    }
}
