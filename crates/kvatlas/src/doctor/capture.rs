//! Examining a capture, which unlike the index has the tokens themselves.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use anyhow::Result;
use kvatlas_events::{Decoder, EngineHash, Event};
use kvatlas_hash::{Backend, BackendChoice};
use kvatlas_stream::Capture;

use super::symptoms::{Hashes, Row, SAME_TOKENS};
use super::{Diagnosis, Finding, Prompt};
use crate::playback::{HashFlags, MODEL, Playback, Track};

pub(super) fn examine(path: &Path, hashes: HashFlags, prompt: Option<Prompt>) -> Result<Diagnosis> {
    let playback = Playback::verified(path, hashes, Backend::new(BackendChoice::Cpu)?)?;
    let row = |Track { stream, .. }: &Track| {
        let (report, other) = (stream.report(), playback.fleet.sibling_with_other_hashes(stream));
        Row {
            name: stream.worker().to_owned(),
            state: report.state.name().to_owned(),
            caveats: report
                .caveats
                .iter()
                .map(|it| (it.name().to_owned(), it.explanation().to_owned()))
                .collect(),
            error: report.error,
            gaps: report.counters.gaps,
            unreadable_batches: report.counters.unreadable_batches,
            hashes: Hashes {
                mismatched: report.hashes.mismatched,
                first_mismatched_batch: report.hashes.first_mismatch.map(|mismatch| mismatch.seq),
                differ_from: other.map(|other| other.worker().to_owned()),
            },
            ..Row::default()
        }
    };
    let findings = playback.tracks.values().flat_map(|track| row(track).findings());
    let divergence = prompt.map(|prompt| explain(&playback, prompt)).transpose()?.flatten();
    Ok((playback.tracks.len(), findings.chain(divergence).collect()))
}

/// Why a prompt would not hit in full at the capture's end, unless that is because it goes further than any stored.
fn explain(playback: &Playback, prompt: Prompt) -> Result<Option<Finding>> {
    anyhow::ensure!(
        !prompt.other_fields.contains_key("mm"),
        "a prompt with `mm` can be tried only on a service"
    );
    let (tokens, text) =
        (&prompt.token_ids[..], |field| prompt.other_fields.get(field).and_then(|it| it.as_str()));
    let asked =
        kvatlas_fleet::Prompt { tokens, adapter: text("lora_name"), salt: text("cache_salt"), media: &[] };
    let cached =
        playback.fleet.score(MODEL, asked, |scores| scores.rows.first().map_or(0, |row| row.hit.total()))?;
    let block_size =
        playback.tracks.values().find_map(|track| track.stream.report().block_size).unwrap_or(1) as usize;
    let reusable = &tokens[..tokens.len().saturating_sub(1) / block_size * block_size];
    let (equal, other) = longest_match(&playback.capture, reusable);
    Ok(match (other, reusable.get(equal)) {
        _ if cached + block_size <= equal => Some(Finding::new(
            "prompt_misses",
            format!("the prompt's first {equal} tokens were stored, but only {cached} hit"),
            "check `lora_name`, `cache_salt` and media; if they are the same, the blocks were evicted",
        )),
        (Some((line, stored)), Some(asked)) => {
            let cause = format!(
                "token {equal} (from 0) of the prompt is {asked}, but line {line} stored {stored} there"
            );
            Some(Finding::new("prompt_diverges", cause, SAME_TOKENS))
        }
        _ => None,
    })
}

/// Each block ever stored, under its parent, with its tokens and the line that first announced it.
type Children = HashMap<Option<EngineHash>, HashMap<EngineHash, (Vec<u32>, usize)>>;

fn stored_blocks(capture: &Capture) -> Children {
    let (mut children, mut decoder) = (Children::new(), Decoder::default());
    for recorded in &capture.messages {
        let Some(mut batch) = recorded.published().and_then(|it| decoder.open(it.payload).ok()) else {
            continue;
        };
        while let Ok(Some(event)) = batch.next_event() {
            let Event::Stored(stored) = event else { continue };
            let blocks = stored.tokens.chunks(stored.block_size.max(1) as usize).zip(stored.hashes);
            blocks.filter(|_| stored.is_dense()).fold(stored.parent, |parent, (tokens, &hash)| {
                children.entry(parent).or_default().entry(hash).or_insert((tokens.to_vec(), recorded.line));
                Some(hash)
            });
        }
    }
    children
}

/// How many of the prompt's tokens some stored chain has, and a line that stored another token next.
fn longest_match(capture: &Capture, prompt: &[u32]) -> (usize, Option<(usize, u32)>) {
    let (children, mut seen) = (stored_blocks(capture), HashSet::new());
    let (mut open, mut ends) = (vec![(None, 0)], Vec::new());
    while let Some((parent, start)) = open.pop() {
        for (&hash, (tokens, line)) in children.get(&parent).into_iter().flatten() {
            let equal =
                tokens.iter().zip(&prompt[start..]).take_while(|(stored, asked)| stored == asked).count();
            ends.push((start + equal, tokens.get(equal).map(|&stored| (*line, stored))));
            if equal == tokens.len() && seen.insert(hash) {
                open.push((Some(hash), start + equal));
            }
        }
    }
    let at = ends.iter().map(|end| end.0).max().unwrap_or(0);
    (at, ends.into_iter().filter(|end| end.0 == at).filter_map(|end| end.1).min())
}
