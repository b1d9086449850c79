//! Examining a capture, which unlike the index has the tokens themselves.

use std::collections::{HashMap, HashSet};
use std::ops::ControlFlow;
use std::path::Path;

use anyhow::Result;
use kvatlas_capture::Place;
use kvatlas_diagnosis::Severity::Degraded;
use kvatlas_diagnosis::{Finding, SAME_TOKENS, Span, WorkerRow};
use kvatlas_events::{Decoder, EngineHash, Event};
use kvatlas_hash::{Backend, BackendChoice};

use super::{Examination, requests};
use crate::playback::Playback;
use crate::reading::Reader;
use crate::values::PromptFile;
use crate::verified::{HashFlags, Verified};

pub(super) fn examine(path: &Path, hashes: HashFlags, prompt: Option<PromptFile>) -> Result<Examination> {
    let verified = Verified::play(path, hashes, Backend::new(BackendChoice::Cpu)?)?;
    let playback = &verified.playback;
    let of_streams = playback.tracks.iter().flat_map(|track| {
        let fleet = track.is_open().then_some(&playback.fleet);
        WorkerRow::default().with(&track.stream, track.report(), fleet).findings(Span::Whole)
    });
    let of_requests = requests::examine(&verified.reader)?;
    let divergence = prompt.map(|prompt| explain(&verified, prompt)).transpose()?.flatten();
    Ok(Examination {
        streams: playback.tracks.len(),
        diagnosis: of_requests.into_iter().chain(of_streams).chain(divergence).collect(),
        groups: Vec::new(),
    })
}

/// Why a prompt would not hit in full at the capture's end, unless that is because it goes further than any stored.
fn explain(Verified { reader, playback }: &Verified, prompt: PromptFile) -> Result<Option<Finding>> {
    let (tokens, model) = (prompt.prompt()?.tokens, playback.model_for(prompt.model.as_deref())?);
    let cached = playback
        .fleet
        .score(model, prompt.prompt()?, |scores| scores.rows.first().map_or(0, |row| row.hit.total()))?;
    let block_size = playback.tracks.iter().find_map(|track| track.report().block_size).unwrap_or(1) as usize;
    let reusable = &tokens[..tokens.len().saturating_sub(1) / block_size * block_size];
    let (equal, other) = longest_match(&stored_blocks(reader, reusable)?, reusable);
    Ok(match (other, reusable.get(equal)) {
        _ if cached + block_size <= equal => Some(Degraded.finding(
            "prompt_misses",
            format!("the prompt's first {equal} tokens were stored, but only {cached} hit"),
            "check `lora_name`, `cache_salt` and media; if they are the same, the blocks were evicted",
        )),
        (Some((place, stored)), Some(asked)) => {
            let cause = format!(
                "token {equal} (from 0) of the prompt is {asked}, but {} stored {stored} there",
                place.within()
            );
            Some(Degraded.finding("prompt_diverges", cause, SAME_TOKENS))
        }
        _ => None,
    })
}

/// Each block ever stored, under its parent, with its tokens and the place that first announced it.
type Children = HashMap<Option<EngineHash>, HashMap<EngineHash, (Vec<u32>, Place)>>;

/// Only those that can lie on the prompt's path or branch off it, since the rest may not fit in memory.
fn stored_blocks(reader: &Reader, prompt: &[u32]) -> Result<Children> {
    let (mut children, mut decoder, mut playback) = (Children::new(), Decoder::default(), Playback::new());
    let mut ends_on_path = HashMap::from([(None, 0)]);
    reader.read(|moment, content| {
        let batch = playback.play(moment, &content)?.and_then(|played| played.batch);
        let Some(mut batch) = batch.and_then(|(_, payload)| decoder.open(payload).ok()) else {
            return Ok(ControlFlow::Continue(()));
        };
        while let Ok(Some(event)) = batch.next_event() {
            let Event::Stored(stored) = event else { continue };
            let blocks = stored.tokens.chunks(stored.block_size.max(1) as usize).zip(stored.hashes);
            blocks.filter(|_| stored.is_dense()).try_fold(stored.parent, |parent, (tokens, &hash)| {
                let start = *ends_on_path.get(&parent)?;
                let siblings = children.entry(parent).or_default();
                siblings.entry(hash).or_insert_with(|| (tokens.to_vec(), moment.place.clone()));
                if prompt[start..].starts_with(tokens) {
                    ends_on_path.insert(Some(hash), start + tokens.len());
                }
                Some(Some(hash))
            });
        }
        Ok(ControlFlow::Continue(()))
    })?;
    Ok(children)
}

/// How many of the prompt's tokens some stored chain has, and a place that stored another token next.
fn longest_match(children: &Children, prompt: &[u32]) -> (usize, Option<(Place, u32)>) {
    let (mut open, mut ends, mut seen) = (vec![(None, 0)], Vec::new(), HashSet::new());
    while let Some((parent, start)) = open.pop() {
        for (&hash, (tokens, place)) in children.get(&parent).into_iter().flatten() {
            let equal =
                tokens.iter().zip(&prompt[start..]).take_while(|(stored, asked)| stored == asked).count();
            ends.push((start + equal, tokens.get(equal).map(|&stored| (place.clone(), stored))));
            if equal == tokens.len() && seen.insert(hash) {
                open.push((Some(hash), start + equal));
            }
        }
    }
    let at = ends.iter().map(|end| end.0).max().unwrap_or(0);
    (at, ends.into_iter().filter(|end| end.0 == at).filter_map(|end| end.1).min())
}
