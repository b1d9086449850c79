//! Scoring latency while events pour in.
//!
//! The publishers take what the service's ingest thread leaves of one core, and the client shares another
//! with its HTTP thread. So what is measured is the locks and caches, and not the scheduler.

use std::sync::mpsc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use kvatlas_events::BatchWriter;
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

use super::engines::{Engines, payload, payloads};
use super::http::Connection;
use super::indexer::Service;
use super::process::Programs;
use crate::requests::Requests;
use crate::results::{Results, print_head, print_row, quantile};
use crate::workload::{Workload, tokens_of};

const WORKERS: usize = 64;
/// They publish nothing, so the right answer for their prompt stays the same.
const WITNESSES: usize = 64;
const PROMPT_BLOCKS: usize = 768;
const PHASE: Duration = Duration::from_secs(3);
const THIS_THREAD: Pid = Pid::from_raw(0);

pub fn run(programs: &Programs, requests: &Requests, results: &mut Results) -> Result<()> {
    let (mut workload, mut messages) = (Workload::new(requests, WORKERS), Vec::new());
    messages.extend((0..WORKERS).map(|worker| (worker, payload(BatchWriter::cleared))));
    while workload.turnovers() < 4.0 {
        messages.extend(payloads(&workload.next_round(false), std::convert::identity));
    }
    let allowed = sched_getaffinity(THIS_THREAD)?;
    let cores: Vec<_> = (0..CpuSet::count()).filter(|&core| allowed.is_set(core) == Ok(true)).collect();
    ensure!(cores.len() >= 2, "latency needs two cores");
    let folder = tempfile::tempdir()?;
    let record = format!("--record {}", folder.path().join("capture").display());
    let medians = results.medians(&[(0.0, ""), (0.25, ""), (0.0, &record), (0.25, &record)], |&load| {
        // On a thread of its own, which may keep the core and the priority that it is given.
        let run = || measure(programs, &messages, load, [cores[0], cores[cores.len() - 1]]);
        std::thread::scope(|scope| scope.spawn(run).join()).ok().context("the publisher panicked")?
    })?;
    print_head("Scoring 12k tokens", &["Idle", "During ingest", "Recording, idle", "Recording ingest"]);
    let names = ["p50, µs", "p99, µs", "p99.9, µs", "longest, µs", "cores used by ingest"];
    for (at, name) in names.into_iter().enumerate() {
        print_row(name, &Vec::from_iter(medians.iter().map(|figures| figures[at])), "");
    }
    Ok(())
}

fn pin(thread: Pid, core: usize) -> Result<()> {
    let mut only = CpuSet::new();
    only.set(core)?;
    Ok(sched_setaffinity(thread, &only)?)
}

/// This thread, and those that it starts, will run only while the core has nothing else to do.
fn give_way() -> Result<()> {
    // SAFETY: the parameters outlive the call, which only reads them.
    let outcome =
        unsafe { libc::sched_setscheduler(0, libc::SCHED_IDLE, &libc::sched_param { sched_priority: 0 }) };
    Ok(nix::errno::Errno::result(outcome).map(drop)?)
}

/// Returns four quantiles and the share of a core that ingest really took.
fn measure(
    programs: &Programs,
    messages: &[(usize, Vec<u8>)],
    (load, flags): (f64, &str),
    cores: [usize; 2],
) -> Result<[f64; 5]> {
    let [ingest_core, scoring_core] = cores;
    pin(THIS_THREAD, scoring_core)?;
    let mut service = Service::kvatlas(&programs.kvatlas, &format!("--ingest-threads 1 {flags}"))?;
    let ingest = service.process.threads_named("ingest")?;
    ingest.iter().try_for_each(|&thread| pin(thread, ingest_core))?;
    let (port, (start, started)) = (service.port, mpsc::channel::<Vec<u8>>());
    let client = std::thread::spawn(move || latencies(port, &started.recv()?));
    pin(THIS_THREAD, ingest_core)?;
    give_way()?;
    let mut engines = Engines::join(&mut service, WORKERS + WITNESSES)?;
    let mut shares = [vec![1; WORKERS], vec![32; WITNESSES]].concat();
    shares[WORKERS..][..4].fill(PROMPT_BLOCKS);
    let request = {
        let chain = engines.share(&mut service, &shares)?;
        service.score_request(&tokens_of(&chain))
    };
    messages.iter().try_for_each(|(worker, payload)| engines.send(*worker, payload))?;
    engines.catch_up(&mut service)?;

    let ingest_seconds = || service.process.seconds_of(&ingest);
    let (began, before) = (Instant::now(), ingest_seconds()?);
    let share = || Ok::<_, anyhow::Error>((ingest_seconds()? - before) / began.elapsed().as_secs_f64());
    start.send(request)?;
    let mut endless = messages.iter().cycle();
    while !client.is_finished() {
        if share()? < load {
            endless.by_ref().take(50).try_for_each(|(worker, payload)| engines.send(*worker, payload))?;
        }
        // Lets libzmq's own thread send what is queued.
        std::thread::sleep(Duration::from_micros(200));
    }
    let (share, latencies) = (share()?, client.join().ok().context("the client panicked")??);
    ensure!(share >= 0.9 * load, "ingest took only {share:.2} of a core");
    let [p50, p99, p999, longest] = [0.5, 0.99, 0.999, 1.0 - 1e-9].map(|at| quantile(latencies.clone(), at));
    Ok([p50, p99, p999, longest, share])
}

fn latencies(port: u16, request: &[u8]) -> Result<Vec<f64>> {
    let (mut connection, mut latencies) = (Connection::open(port)?, Vec::new());
    connection.send(request)?;
    let (first_answer, deadline) = (connection.receive()?.to_vec(), Instant::now() + PHASE);
    while let began = Instant::now()
        && began < deadline
    {
        connection.send(request)?;
        ensure!(connection.receive()? == first_answer, "the answer has changed");
        latencies.push(began.elapsed().as_secs_f64() * 1e6);
    }
    Ok(latencies)
}
