//! `replay --check`: the index's answers against the recorded ones.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{Write, stdout};
use std::process::ExitCode;

use anyhow::{Result, ensure};
use kvatlas_capture::{Content, Outcome, Place, Query, ReadError};
use kvatlas_fleet::{Score, StreamId};
use serde::Serialize;

use crate::playback::{Playback, Track};
use crate::reading::{Moment, printable};

const MAX_EXAMPLES: usize = 10;
/// As many as a recorder waits for.
const MAX_OPEN: usize = 1 << 16;

#[derive(Default, Serialize)]
pub(super) struct Check {
    queries: u64,
    wrong: u64,
    /// Answers that differ where the index knows that it has missed something.
    inexact: u64,
    /// Queries with a worker that is not compared, since a batch of it was being applied.
    overlapped: u64,
    /// Routed queries whose engine told its hit.
    answered: u64,
    /// Those of them that hit more than their score, as when another request has just computed the same prefix.
    too_low: u64,
    examples: Vec<Difference>,
    /// By their leases: the routed queries that were right so far, and whose outcome is yet to come.
    #[serde(skip)]
    open: BTreeMap<u64, Prediction>,
}

struct Prediction {
    place: Place,
    track: usize,
    tokens: usize,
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
        match content {
            Content::Run(_) => self.open.clear(),
            Content::Query(query) => self.consider_query(playback, moment, query)?,
            Content::Outcome(outcome) => self.consider_outcome(playback, outcome),
            _ => {}
        }
        Ok(())
    }

    fn consider_outcome(&mut self, playback: &Playback, outcome: &Outcome) {
        let Some((Prediction { place, track, tokens }, delivered)) =
            self.open.remove(&outcome.lease).zip(outcome.lengths.cached_tokens)
        else {
            return;
        };
        self.answered += 1;
        self.too_low += u64::from(tokens < delivered);
        if tokens > delivered {
            self.count_wrong(&place, playback.tracks.get(track), delivered, tokens);
        }
    }

    fn count_wrong(&mut self, place: &Place, track: Option<&Track>, recorded: usize, replayed: usize) {
        self.wrong += 1;
        if self.examples.len() < MAX_EXAMPLES {
            let stream = track.map(Track::label).unwrap_or_default();
            self.examples.push(Difference { place: place.to_string(), stream, recorded, replayed });
        }
    }

    fn consider_query(&mut self, playback: &Playback, moment: &Moment, query: &Query) -> Result<()> {
        let Query { scores, cached_tokens, changing, routed, .. } = query;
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
            self.count_wrong(&moment.place, track, recorded, replayed);
            return Ok(());
        }
        self.inexact += u64::from(!differences.is_empty());
        if let Some((routed, track)) = routed.and_then(|it| Some((it, playback.number_of(it.stream)?))) {
            let tokens = scores.iter().flatten().find(|it| it.0 == routed.stream).map_or(0, |it| it.1);
            self.open.insert(routed.lease, Prediction { place: moment.place.clone(), track, tokens });
            if self.open.len() > MAX_OPEN {
                self.open.pop_first();
            }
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
            if self.answered > 0 {
                let Self { answered, too_low, .. } = self;
                writeln!(
                    out,
                    "{answered} were compared with the engines' hits, and {too_low} hit more than their score"
                )?;
            }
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
