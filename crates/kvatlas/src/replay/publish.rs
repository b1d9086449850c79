//! `replay --publish`: a capture's batches on ZMQ sockets again.

use std::collections::HashMap;
use std::io::{Write, stdout};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use kvatlas_capture::Content;
use kvatlas_fleet::Entry;
use kvatlas_stream::{Endpoint, Published, Publisher, Source};
use serde_json::json;
use tokio::time::{Instant, sleep, sleep_until};

use super::stop::StopFlags;
use crate::playback::{Playback, Played, Track};
use crate::reading::{Reader, warn};
use crate::{table, values};

const MAX_STREAMS: usize = 4096;
/// From a stream's port to its replay port, unless there are more streams than that.
const REPLAY_PORT_DISTANCE: u32 = 100;

#[derive(clap::Args)]
#[group(id = "publishing")]
pub(super) struct Flags {
    /// Publish the first stream here, and each further one on the next port. With port 0, on any
    #[arg(long, value_name = "ENDPOINT")]
    pub(super) publish: Option<Endpoint>,

    /// How many times as fast as recorded to publish, or max
    #[arg(long, value_name = "FACTOR", default_value = "1", value_parser = parse_speed, requires = "publish")]
    speed: f64,

    /// How long subscribers have to connect before the first batch
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = values::duration_or_zero, requires = "publish")]
    delay: Duration,

    /// How long the sockets stay open after the last batch
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = values::duration_or_zero, requires = "publish")]
    linger: Duration,
}

fn parse_speed(text: &str) -> Result<f64> {
    if text == "max" { Ok(f64::INFINITY) } else { values::number_in(0.001..=1e6)(text) }
}

/// A worker and a rank, which keep their sockets through restarts.
type StreamName = (String, u32);

fn name_of(track: &Track) -> StreamName {
    (track.stream.worker().to_owned(), track.stream.rank())
}

pub(super) fn run(
    reader: &Reader,
    first: &Endpoint,
    flags: &Flags,
    stop: &StopFlags,
    as_json: bool,
) -> Result<ExitCode> {
    let names = scan(reader, stop)?;
    crate::serve::raise_file_limit();
    // Its own thread serves the sockets while this one reads.
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
    let distance = REPLAY_PORT_DISTANCE.max(names.len() as u32);
    let mut publishers = HashMap::new();
    for (name, number) in names.iter().zip(0..) {
        let source =
            source_of(first, number, distance).context("the ports for --publish would pass 65535")?;
        publishers.insert(name.clone(), runtime.block_on(Publisher::bind(&source))?);
    }
    print_sources(&names, &publishers, as_json)?;

    let start = Instant::now() + flags.delay;
    stop.play(reader, |playback, moment, _, played| {
        let Some(Played { track, batch: Some((seq, payload)) }) = played else { return Ok(()) };
        let track = &playback.tracks[track];
        // A capture that is still being written may have grown since it was scanned.
        let Some(publisher) = publishers.get_mut(&name_of(track)) else { return Ok(()) };
        let due = start + Duration::from_secs_f64(moment.elapsed.as_secs_f64() / flags.speed);
        runtime.block_on(async {
            if due > Instant::now() {
                sleep_until(due).await;
            }
            publisher.has_room().await;
        });
        let named = || format!("kv@{}@{}", track.stream.worker(), track.stream.model()).into_bytes();
        publisher.republish(Published { topic: &track.topic.clone().unwrap_or_else(named), seq, payload });
        Ok(())
    })?;
    runtime.block_on(async {
        for publisher in publishers.values() {
            publisher.is_drained().await;
        }
        sleep(flags.linger).await;
    });
    Ok(ExitCode::SUCCESS)
}

/// The streams that have batches, by name.
fn scan(reader: &Reader, stop: &StopFlags) -> Result<Vec<StreamName>> {
    let mut has_snapshot = false;
    let Playback { tracks, .. } = stop.play(reader, |_, _, content, _| {
        has_snapshot |= matches!(content, Content::Stream(_, Entry::Restored(_)));
        Ok(())
    })?;
    if has_snapshot {
        warn("the recorder began from a snapshot, whose blocks cannot be published");
    }
    let mut names: Vec<_> =
        tracks.iter().filter(|track| track.report().counters.batches > 0).map(name_of).collect();
    names.sort();
    names.dedup();
    ensure!(!names.is_empty(), "{} has no batch to publish", reader.name());
    ensure!(names.len() <= MAX_STREAMS, "{} has more than {MAX_STREAMS} streams", reader.name());
    Ok(names)
}

fn source_of(first: &Endpoint, number: u32, distance: u32) -> Option<Source> {
    let (events, replay) = match first {
        Endpoint::Tcp { port: 0, .. } => (first.clone(), first.clone()),
        Endpoint::Tcp { .. } => (first.of_rank(number)?, first.of_rank(number + distance)?),
        Endpoint::Ipc(path) => (
            first.of_rank(number)?,
            Endpoint::Ipc(format!("{}_replay", path.display()).into()).of_rank(number)?,
        ),
    };
    Some(Source { events, replay: Some(replay) })
}

fn print_sources(
    names: &[StreamName],
    publishers: &HashMap<StreamName, Publisher>,
    as_json: bool,
) -> Result<()> {
    let rows = names.iter().map(|name| {
        let Source { events, replay } = publishers[name].source();
        let replay = replay.as_ref().map(Endpoint::to_string);
        json!({"worker": name.0, "rank": name.1, "events": events.to_string(), "replay": replay})
    });
    let mut out = stdout().lock();
    if as_json {
        writeln!(out, "{}", json!({"streams": rows.collect::<Vec<_>>()}))?;
    } else {
        table::write(&mut out, &["worker", "rank", "events", "replay"], rows)?;
    }
    Ok(out.flush()?)
}
