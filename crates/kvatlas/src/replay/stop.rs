//! Where a replay ends.

use std::ops::ControlFlow;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};
use kvatlas_capture::Content;

use crate::playback::{Playback, Played, Track};
use crate::reading::{Moment, Reader};

#[derive(clap::Args)]
pub(super) struct StopFlags {
    /// Stop this long after the start, as in 90s, or at a time such as 2026-01-31T12:00:00Z
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    until_time: Option<Time>,

    /// Stop after the first batch with this sequence number
    #[arg(long, value_name = "NUMBER")]
    until_seq: Option<u64>,

    /// The worker whose batch that is. By default any
    #[arg(long, value_name = "NAME", requires = "until_seq")]
    worker: Option<String>,

    /// The rank whose batch that is. By default any
    #[arg(long, value_name = "NUMBER", requires = "until_seq")]
    rank: Option<u32>,
}

#[derive(Clone, Copy)]
enum Time {
    Elapsed(Duration),
    Unix(f64),
}

fn parse_time(text: &str) -> Result<Time> {
    if let Ok(duration) = humantime::parse_duration(text) {
        return Ok(Time::Elapsed(duration));
    }
    let time =
        humantime::parse_rfc3339_weak(text).ok().context("it is neither a duration nor a time in UTC")?;
    Ok(Time::Unix(time.duration_since(UNIX_EPOCH)?.as_secs_f64()))
}

impl StopFlags {
    /// Calls `after_each` when an item has been played.
    pub(super) fn play(
        &self,
        reader: &Reader,
        mut after_each: impl FnMut(&Playback, &Moment, &Content, Option<Played>) -> Result<()>,
    ) -> Result<Playback> {
        let (mut playback, mut has_stopped) = (Playback::new(), false);
        reader.read(|moment, content| {
            has_stopped = self.is_past(moment);
            if !has_stopped {
                let played = playback.play(moment, &content)?;
                after_each(&playback, moment, &content, played)?;
                if let Some(last) = played.filter(|&it| self.is_last(&playback.tracks[it.track], it)) {
                    playback.end_recovery(last.track)?;
                    has_stopped = true;
                }
            }
            Ok(if has_stopped { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
        })?;
        let until = if has_stopped { " before --until-time" } else { "" };
        ensure!(!playback.tracks.is_empty(), "{} has no event stream{until}", reader.name());
        if let Some(seq) = self.until_seq {
            let whose = if self.worker.is_some() || self.rank.is_some() { " of that stream" } else { "" };
            ensure!(
                has_stopped,
                "{} has no batch {seq}{whose}; kvatlas inspect lists its streams",
                reader.name()
            );
        }
        Ok(playback)
    }

    fn is_past(&self, moment: &Moment) -> bool {
        self.until_time.is_some_and(|end| match end {
            Time::Elapsed(end) => moment.elapsed > end,
            Time::Unix(end) => moment.time.is_some_and(|time| time > end),
        })
    }

    fn is_last(&self, Track { stream, .. }: &Track, played: Played) -> bool {
        played.batch.is_some_and(|(seq, _)| Some(seq) == self.until_seq)
            && self.worker.as_ref().is_none_or(|worker| worker == stream.worker())
            && self.rank.is_none_or(|rank| rank == stream.rank())
    }
}
