//! `replay --check`: the index's answers against the recorded ones.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{Write, stdout};
use std::process::ExitCode;

use anyhow::{Result, ensure};
use kvatlas_capture::{Content, Query, ReadError};
use kvatlas_fleet::{Score, StreamId};
use serde::Serialize;

use crate::playback::{Playback, Track};
use crate::reading::{Moment, printable};

const MAX_EXAMPLES: usize = 10;

#[derive(Default, Serialize)]
pub(super) struct Check {
    queries: u64,
    wrong: u64,
    /// Answers that differ where the index knows that it has missed something.
    inexact: u64,
    /// Queries with a worker that is not compared, since a batch of it was being applied.
    overlapped: u64,
    examples: Vec<Difference>,
}

#[derive(Serialize)]
struct Difference {
    place: String,
    stream: String,
    recorded: usize,
    replayed: usize,
}

impl Check {
    pub(super) fn consider(&mut self, playback: &Playback, moment: &Moment, content: &Content) -> Result<()> {
        let Content::Query(query @ Query { scores, cached_tokens, changing, .. }) = content else {
            return Ok(());
        };
        if scores.is_none() && cached_tokens.is_none() {
            return Ok(());
        }
        let replayed = score(playback, query).map_err(|cause| ReadError::new(&moment.place, cause))?;
        let of = |track: &Track| replayed.get(&track.stream.id()).copied().unwrap_or(0);
        let mut differences = Vec::new();
        if let Some(scores) = scores {
            let known =
                scores.iter().filter_map(|&(id, tokens)| Some((playback.track_of(id)?.stream.id(), tokens)));
            let recorded: BTreeMap<_, _> = known.collect();
            // By worker, since one rank's blocks may bound the scores of the others.
            let changing: BTreeSet<_> =
                changing.iter().filter_map(|&id| Some(playback.track_of(id)?.stream.worker())).collect();
            self.overlapped += u64::from(!changing.is_empty());
            for track in playback.open_tracks().filter(|it| !changing.contains(it.stream.worker())) {
                let recorded = recorded.get(&track.stream.id()).copied().unwrap_or(0);
                if recorded != of(track) {
                    // A tier's or the memory's limit may have applied in one and not in the other.
                    differences.push((Some(track), recorded, of(track), track.is_exact()));
                }
            }
        }
        if let &Some(delivered) = cached_tokens {
            let track = playback.open_tracks().max_by_key(|track| of(track));
            let predicted = track.map_or(0, of);
            if predicted != delivered {
                let is_wrong = predicted > delivered || track.is_none_or(Track::is_exact);
                differences.push((track, delivered, predicted, is_wrong));
            }
        }
        self.queries += 1;
        if let Some(&(track, recorded, replayed, _)) = differences.iter().find(|(.., is_wrong)| *is_wrong) {
            self.wrong += 1;
            if self.examples.len() < MAX_EXAMPLES {
                let stream = track.map(Track::label).unwrap_or_default();
                self.examples.push(Difference {
                    place: moment.place.to_string(),
                    stream,
                    recorded,
                    replayed,
                });
            }
        } else if !differences.is_empty() {
            self.inexact += 1;
        }
        Ok(())
    }

    pub(super) fn conclude(self, name: &str, as_json: bool) -> Result<ExitCode> {
        ensure!(
            self.queries > 0,
            "{name} has no query with an answer to check; kvatlas serve --record writes them"
        );
        let mut out = stdout().lock();
        if as_json {
            writeln!(out, "{}", serde_json::to_string(&self)?)?;
        } else {
            for Difference { place, stream, recorded, replayed } in &self.examples {
                writeln!(
                    out,
                    "{}: {recorded} tokens were cached on {stream}, but the index says {replayed}",
                    printable(place)
                )?;
            }
            writeln!(out, "{} queries, {} wrong", self.queries, self.wrong)?;
            if self.overlapped > 0 {
                writeln!(
                    out,
                    "{} overlapped a batch, and were checked for the other workers",
                    self.overlapped
                )?;
            }
            if self.inexact > 0 {
                writeln!(out, "{} more differ on streams that are known not to be exact", self.inexact)?;
            }
        }
        Ok(if self.wrong == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }
}

fn score(playback: &Playback, query: &Query) -> Result<BTreeMap<StreamId, usize>> {
    let model = playback.model_for(query.model.as_deref())?;
    let row = |it: &Score| (it.stream.id(), it.hit.total());
    if playback.open_tracks().all(|track| track.stream.model() != model) {
        return Ok(BTreeMap::new());
    }
    Ok(playback.fleet.score(model, query.prompt(), |scores| scores.rows.iter().map(row).collect())?)
}
