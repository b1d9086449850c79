//! What a capture holds, without any of its tokens.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};

use kvatlas_capture::Content;
use kvatlas_events::{Attention, Decoder, Event, Stored};
use kvatlas_fleet::Entry;
use serde::Serialize;

use super::blocks::{Blocks, Clock, Duplication, Lifetimes, Prefix};
use super::streams::StreamSummary;
use crate::playback::{Playback, Played, Track};
use crate::reading::Moment;
use crate::table;

const MAX_LAYOUTS: usize = 256;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
struct Layout {
    form: &'static str,
    block_size: u32,
    medium: String,
    group: u32,
    attention: String,
}

impl Layout {
    fn of(stored: &Stored, is_map: bool) -> Self {
        let attention = match stored.attention {
            Attention::Unstated => "unstated".into(),
            Attention::Full => "full".into(),
            Attention::Window(tokens) => format!("window of {tokens}"),
            Attention::Mamba => "mamba".into(),
            Attention::Other => "other".into(),
        };
        Self {
            form: if is_map { "map" } else { "array" },
            block_size: stored.block_size,
            medium: stored.location.medium.unwrap_or("GPU").into(),
            group: stored.location.group,
            attention,
        }
    }
}

#[derive(Default)]
pub(super) struct Survey {
    /// So far only its time and its counts.
    summary: Summary,
    layouts: BTreeMap<Layout, u64>,
    restarts_seen: BTreeMap<usize, u64>,
    /// By worker and rank: the time of the latest batch, and its track.
    latest: BTreeMap<(String, u32), (f64, usize)>,
    /// The tracks that begin with a new process of a worker that an earlier track followed.
    restarted: BTreeSet<usize>,
    blocks: Blocks,
}

impl Survey {
    pub(super) fn consider(
        &mut self,
        playback: &Playback,
        moment: &Moment,
        content: &Content,
        played: Option<Played>,
        decoder: &mut Decoder,
    ) {
        self.summary.seconds = moment.elapsed.as_secs_f64();
        match (content, played) {
            (Content::Query(query), _) => {
                self.summary.queries += 1;
                self.summary.decisions += u64::from(query.routed.is_some());
            }
            (Content::Request(_), _) => self.summary.requests += 1,
            (Content::Outcome(outcome), _) => self.summary.outcomes += u64::from(outcome.is_served),
            (Content::Run(_), _) => self.blocks.clear_all(),
            (Content::Stream(_, Entry::Closed | Entry::Expired), Some(played)) => {
                self.blocks.clear(played.track)
            }
            (_, Some(Played { track, batch: Some(batch) })) => {
                self.consider_batch(track, &playback.tracks[track], batch, decoder);
            }
            _ => {}
        }
    }

    fn consider_batch(
        &mut self,
        number: usize,
        track: &Track,
        (seq, payload): (u64, &[u8]),
        decoder: &mut Decoder,
    ) {
        let restarts = track.report().counters.restarts;
        if self.restarts_seen.insert(number, restarts).is_some_and(|seen| seen != restarts) {
            self.blocks.clear(number);
        }
        let Ok(mut batch) = decoder.open(payload) else { return };
        let seat = (track.stream.worker().to_owned(), track.stream.rank());
        let (seconds, latest) = (batch.timestamp(), self.latest.entry(seat).or_insert((f64::MIN, number)));
        let clock = Clock { seconds, is_repeated: latest.1 != number && seconds <= latest.0 };
        if !clock.is_repeated {
            if latest.1 != number && seq == 0 && restarts == 0 {
                self.restarted.insert(number);
            }
            *latest = (seconds, number);
        }
        while let (is_map, Ok(Some(event))) = (batch.next_is_map(), batch.next_event()) {
            self.blocks.apply(number, track.stream.model(), &event, clock);
            if let Event::Stored(stored) = event {
                let layout = Layout::of(&stored, is_map);
                if self.layouts.len() < MAX_LAYOUTS || self.layouts.contains_key(&layout) {
                    *self.layouts.entry(layout).or_default() += 1;
                }
            }
        }
    }

    pub(super) fn conclude(self, playback: &Playback) -> Summary {
        Summary {
            streams: StreamSummary::of_all(&playback.tracks, &self.restarted),
            layouts: self.layouts.into_iter().map(|(layout, stores)| LayoutUse { layout, stores }).collect(),
            lifetimes: self.blocks.lifetimes(),
            hottest_prefixes: self.blocks.hottest(),
            duplication: self.blocks.duplication,
            ..self.summary
        }
    }
}

#[derive(Serialize)]
struct LayoutUse {
    #[serde(flatten)]
    layout: Layout,
    stores: u64,
}

#[derive(Default, Serialize)]
pub(super) struct Summary {
    seconds: f64,
    queries: u64,
    decisions: u64,
    /// Of those, the ones that were served.
    outcomes: u64,
    requests: u64,
    streams: Vec<StreamSummary>,
    layouts: Vec<LayoutUse>,
    lifetimes: Lifetimes,
    hottest_prefixes: Vec<Prefix>,
    duplication: Duplication,
}

impl Summary {
    pub(super) fn write(&self, out: &mut impl Write) -> io::Result<()> {
        let Self { seconds, queries, decisions, outcomes, requests, .. } = self;
        if *requests > 0 {
            writeln!(out, "{requests} requests in {seconds:.1} s, for kvatlas simulate.")?;
            if self.streams.is_empty() {
                return Ok(());
            }
        }
        writeln!(
            out,
            "{seconds:.1} s, with {queries} queries, of which {decisions} were routed and {outcomes} are known to have been served.\n"
        )?;
        table::write(out, &StreamSummary::HEAD, &self.streams)?;

        writeln!(out, "\nLayouts")?;
        let layouts = self.layouts.iter().map(|LayoutUse { layout, stores }| {
            (&layout.medium, layout.form, layout.block_size, layout.group, &layout.attention, stores)
        });
        table::write(out, &["medium", "form", "block size", "group", "attention", "stores"], layouts)?;

        match self.lifetimes {
            Lifetimes { evicted_blocks, p10: Some(p10), p50: Some(p50), p90: Some(p90) } => writeln!(
                out,
                "\n{evicted_blocks} blocks were evicted: a tenth within {p10} s, half within {p50} s, nine tenths within {p90} s."
            )?,
            _ => writeln!(out, "\nNo block was seen both stored and evicted.")?,
        }
        let Duplication { blocks, distinct_blocks } = self.duplication;
        let copies = table::percent((blocks - distinct_blocks) as f64 / blocks.max(1) as f64);
        writeln!(
            out,
            "At their fullest the streams held {blocks} blocks, of which {copies} were copies of another's."
        )?;

        writeln!(out, "\nHottest prefixes")?;
        table::write(out, &["prefix", "tokens", "continuations", "most streams"], &self.hottest_prefixes)
    }
}
