//! Ten thousand streams, through a restart of all their engines at once and through one of kvatlas.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use kvatlas_events::{Attention, Location};
use kvatlas_stream::{Publisher, Source};
use nix::sys::signal::{Signal, kill};
use serde_json::{Value, json};

use super::chats::runtime;
use super::engines::payload;
use super::indexer::Service;
use super::process::{MIB, Programs, eventually};
use crate::results::{print_head, print_row};
use crate::workload::{BLOCK_TOKENS, block_hash, tokens_of};

const STREAMS: usize = 10_000;
/// Several workers follow each, so that this process needs fewer descriptors.
const PUBLISHERS: usize = 500;
const CHAINS: u64 = 4;
const CHAIN_BLOCKS: usize = 256;
const REST: Duration = Duration::from_secs(30);

pub fn run(programs: &Programs) -> Result<()> {
    let (runtime, folder) = (runtime()?, tempfile::tempdir()?);
    let flags = format!("--state-dir {} --snapshot-interval 1h", folder.path().display());
    let mut service = Service::kvatlas(&programs.kvatlas, &flags)?;
    let mut publishers = Vec::new();
    for _ in 0..PUBLISHERS {
        publishers.push(runtime.block_on(Publisher::on_loopback())?);
    }
    let sources: Vec<_> = publishers.iter().map(|it| it.source().clone()).collect();
    for (worker, Source { events, replay }) in sources.iter().cycle().take(STREAMS).enumerate() {
        service.put(worker, &json!({"model": "m", "events": events, "replay": replay}))?;
    }
    fill(&mut publishers, 1);
    await_exact(&mut service, 1)?;

    drop(publishers);
    service.await_all(STREAMS, |row| row["state"] == "down")?;
    let began = Instant::now();
    let mut publishers: Vec<_> =
        sources.iter().map(|at| runtime.block_on(Publisher::bind(at))).collect::<Result<_, _>>()?;
    fill(&mut publishers, 2);
    await_exact(&mut service, 2)?;
    let restart = began.elapsed();

    std::thread::sleep(REST);
    let before = service.process.cpu_time()?;
    std::thread::sleep(REST);
    let resting = service.process.cpu_time()?.since(before)[0] / REST.as_secs_f64();
    let resident = service.process.resident_bytes()? / MIB;

    kill(service.process.pid(), Signal::SIGTERM)?;
    service.process.wait()?;
    let began = Instant::now();
    let mut service = Service::kvatlas(&programs.kvatlas, &flags)?;
    eventually(|| service.call("GET", "/readyz", &Value::Null))?;
    let ready = began.elapsed();
    let restored = service.rows()?.iter().filter(|row| row["blocks"] != 0).count();
    ensure!(restored == STREAMS, "only {restored} streams had their blocks when it was ready");
    await_exact(&mut service, 2)?;
    let exact = began.elapsed();
    let with_gaps = service.rows()?.iter().filter(|row| row["gaps"] != 0).count();
    ensure!(with_gaps == 0, "{with_gaps} streams could not go on from the snapshot");

    print_head("10,000 streams with 10 million blocks", &["kvatlas"]);
    print_row("all engines restart: seconds until all streams are exact", &[restart.as_secs_f64()], "");
    print_row("warm start: seconds until ready", &[ready.as_secs_f64()], "");
    print_row("warm start: seconds until all streams are exact", &[exact.as_secs_f64()], "");
    print_row("at rest: CPU ms a second", &[resting * 1e3], "");
    print_row("at rest: resident MiB", &[resident], "");
    Ok(())
}

fn chain(process: u64, publisher: usize, number: u64) -> Vec<kvatlas_events::EngineHash> {
    (0..CHAIN_BLOCKS)
        .map(|block| block_hash(process << 60 | (publisher as u64) << 40 | number << 32, block))
        .collect()
}

/// Mostly before kvatlas has connected, so that it needs replay.
fn fill(publishers: &mut [Publisher], process: u64) {
    for (at, publisher) in publishers.iter_mut().enumerate() {
        for hashes in (0..CHAINS).map(|number| chain(process, at, number)) {
            let (tokens, place) = (tokens_of(&hashes), (Location::default(), Attention::Full));
            publisher.publish(&payload(|batch| {
                batch.stored(None, &hashes, (&tokens, BLOCK_TOKENS as u32), place)
            }));
        }
    }
}

/// Each stream must be exact with this process's blocks, and with no others.
fn await_exact(service: &mut Service, process: u64) -> Result<()> {
    service
        .await_all(STREAMS, |row| row["state"] == "exact" && row["blocks"] == CHAINS * CHAIN_BLOCKS as u64)?;
    for publisher in [0, PUBLISHERS - 1] {
        let truth =
            (0..STREAMS).map(|worker| if worker % PUBLISHERS == publisher { CHAIN_BLOCKS } else { 0 });
        service.check(&tokens_of(&chain(process, publisher, 0)), &Vec::from_iter(truth))?;
    }
    service.check(&tokens_of(&chain(process - 1, 0, 0)), &[0; STREAMS])
}
