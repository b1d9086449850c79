//! How fast a backlog of one model's events is taken in, by one thread and by two.

use std::convert::identity;
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::sys::signal::{Signal, kill};

use super::engines::{Engines, payloads, verify};
use super::indexer::Service;
use super::process::Programs;
use crate::requests::Requests;
use crate::results::{Results, print_head, print_row};
use crate::workload::Workload;

const WORKERS: usize = 256;
const BACKLOGS: usize = 6;
/// It fits the sockets' buffers, so that the publishers need no core while it is read.
const BACKLOG_TURNOVERS: f64 = 0.125;

pub fn run(programs: &Programs, requests: &Requests, results: &Results) -> Result<()> {
    let medians = results.medians(&[1, 2], |threads| {
        let mut service = Service::kvatlas(&programs.kvatlas, &format!("--ingest-threads {threads}"))?;
        let (mut engines, mut workload) =
            (Engines::join(&mut service, WORKERS)?, Workload::new(requests, WORKERS));
        engines.play(&mut service, &mut workload, 1.25)?;
        let (mut blocks, mut seconds, before) = (0, 0.0, service.process.cpu_time()?);
        for _ in 0..BACKLOGS {
            let (end, mut messages) = (workload.turnovers() + BACKLOG_TURNOVERS, Vec::new());
            while workload.turnovers() < end {
                let round = workload.next_round(false);
                blocks += round.iter().map(|it| it.stored_blocks() + it.evicted.len()).sum::<usize>();
                messages.extend(payloads(&round, identity));
            }
            kill(service.process.pid(), Signal::SIGSTOP)?;
            messages.iter().try_for_each(|(worker, payload)| engines.send(*worker, payload))?;
            std::thread::sleep(Duration::from_millis(300));
            let began = Instant::now();
            kill(service.process.pid(), Signal::SIGCONT)?;
            engines.catch_up(&mut service)?;
            seconds += began.elapsed().as_secs_f64();
        }
        let cpu = service.process.cpu_time()?.since(before)[0];
        verify(&mut service, &workload)?;
        Ok([blocks as f64 / seconds / 1e6, cpu / blocks as f64 * 1e9])
    })?;
    print_head("A backlog of 256 workers", &["One thread", "Two threads", "Ratio"]);
    for (at, name) in ["million blocks a second", "CPU ns per block"].into_iter().enumerate() {
        let (one, two) = (medians[0][at], medians[1][at]);
        print_row(name, &[one, two], &format!(" {:.2}× |", two / one));
    }
    Ok(())
}
