//! CPU and memory beside Dynamo's standalone indexer.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::engines::{Engines, verify};
use super::http::Connection;
use super::indexer::Service;
use super::process::Programs;
use crate::requests::Requests;
use crate::results::{Results, print_head};
use crate::workload::{BLOCK_TOKENS, Workload, tokens_of};

const WORKERS: usize = 64;
const TURNOVERS: f64 = 3.0;
const PROMPT_BLOCKS: [usize; 3] = [64, 768, 8192];
const CONNECTIONS: usize = 8;
const SCORING_TIME: Duration = Duration::from_secs(2);

pub fn run(programs: &Programs, requests: &Requests, results: &mut Results) -> Result<()> {
    let starts: [fn(&Programs) -> Result<Service>; 3] = [
        |programs| Service::dynamo(programs, ""),
        |programs| Service::dynamo(programs, "--threads 1"),
        |programs| Service::kvatlas(&programs.kvatlas, ""),
    ];
    let medians = results.medians(&starts, |start| measure(start(programs)?, requests))?;
    print_head("Service", &["Dynamo", "Dynamo, one thread", "kvatlas", "In the kernel", "Ratio", "Target"]);
    let rows = [
        ("ingest, CPU ns per block stored or removed", 20.0),
        ("memory, bytes per held block", 5.0),
        ("score 1k tokens, CPU µs", 5.0),
        ("score 12k tokens, CPU µs", 5.0),
        ("score 128k tokens, CPU µs", 10.0),
    ];
    for (row, (name, target)) in rows.into_iter().enumerate() {
        let (theirs, ours) = ([medians[0][2 * row], medians[1][2 * row]], &medians[2][2 * row..]);
        results.compare(("Service", name), &theirs, ours[0], ours[1], target);
    }
    Ok(())
}

/// Each figure, and then the kernel's part of it.
fn measure(mut service: Service, requests: &Requests) -> Result<[f64; 10]> {
    let mut workload = Workload::new(requests, WORKERS);
    let resident = service.process.resident_bytes()?;
    let mut engines = Engines::join(&mut service, WORKERS)?;
    let before = service.process.cpu_time()?;
    let blocks = engines.play(&mut service, &mut workload, TURNOVERS)?;
    let mut figures =
        service.process.cpu_time()?.since(before).map(|seconds| seconds / blocks as f64 * 1e9).to_vec();
    figures
        .extend([(service.process.resident_bytes()? - resident) / workload.held_blocks() as f64, f64::NAN]);
    verify(&mut service, &workload)?;

    let shares: Vec<_> = (0..WORKERS).map(|worker| if worker < 4 { PROMPT_BLOCKS[2] } else { 32 }).collect();
    let tokens = tokens_of(&engines.share(&mut service, &shares)?);
    for blocks in PROMPT_BLOCKS {
        let prompt = &tokens[..blocks * BLOCK_TOKENS];
        service.check(prompt, &shares.iter().map(|&share| share.min(blocks)).collect::<Vec<_>>())?;
        figures.extend(cpu_per_request(&service, prompt)?.map(|seconds| seconds * 1e6));
    }
    Ok(std::array::from_fn(|at| figures[at]))
}

fn cpu_per_request(service: &Service, prompt: &[u32]) -> Result<[f64; 2]> {
    let request = service.score_request(prompt);
    let mut connections =
        (0..CONNECTIONS).map(|_| Connection::open(service.port)).collect::<Result<Vec<_>>>()?;
    connections[0].send(&request)?;
    let length = connections[0].receive()?.len();
    let (before, deadline, mut sent) =
        (service.process.cpu_time()?, Instant::now() + SCORING_TIME, CONNECTIONS);
    connections.iter_mut().try_for_each(|connection| connection.send(&request))?;
    while Instant::now() < deadline {
        for connection in &mut connections {
            // Dynamo's rows come in any order.
            ensure!(connection.receive()?.len() == length, "the answer has changed");
            connection.send(&request)?;
        }
        sent += CONNECTIONS;
    }
    connections.iter_mut().try_for_each(|connection| connection.receive().map(drop))?;
    Ok(service.process.cpu_time()?.since(before).map(|seconds| seconds / sent as f64))
}
