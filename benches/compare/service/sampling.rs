//! What sampled verification adds to ingest, on events whose hashes are vLLM's real ones.

use std::time::Duration;

use anyhow::{Result, ensure};
use hashbrown::HashMap;
use kvatlas_events::EngineHash;
use kvatlas_hash::Chains;

use super::engines::{Engines, payloads, verify};
use super::indexer::Service;
use super::process::Programs;
use crate::requests::Requests;
use crate::results::{Results, print_head, print_row};
use crate::workload::{Workload, tokens_of};

const WORKERS: usize = 64;
const TURNOVERS: f64 = 5.0;

/// Both services run at once and take each round in turn, so that they share the machine's noise.
pub fn run(programs: &Programs, requests: &Requests, results: &Results) -> Result<()> {
    let (mut workload, mut real, mut chains) =
        (Workload::new(requests, WORKERS), HashMap::new(), Chains::default());
    let (mut rounds, mut blocks, mut stored) = (Vec::new(), 0, 0);
    while workload.turnovers() < TURNOVERS {
        let round = workload.next_round(false);
        crate::hash::fill(
            &mut chains,
            &round.iter().map(|served| tokens_of(&served.blocks)).collect::<Vec<_>>(),
        );
        chains.hash_on_cpu();
        for (at, served) in round.iter().enumerate() {
            real.extend(served.blocks.iter().copied().zip(chains.hashes(at).map(|hash| EngineHash(hash.0))));
            (stored, blocks) =
                (stored + served.stored_blocks(), blocks + served.stored_blocks() + served.evicted.len());
        }
        rounds.push(payloads(&round, |block| real[&block]));
    }
    let [off, sampled, share] = results.medians(&[()], |()| {
        let mut sides = Vec::new();
        for flags in ["--verify off", ""] {
            let mut service = Service::kvatlas(&programs.kvatlas, flags)?;
            sides.push((Engines::join(&mut service, WORKERS)?, service.process.cpu_time()?, service));
        }
        for (number, round) in rounds.iter().enumerate() {
            for side in [number % 2, 1 - number % 2] {
                let (engines, _, service) = &mut sides[side];
                round.iter().try_for_each(|(worker, payload)| engines.send(*worker, payload))?;
                engines.await_applied(service)?;
            }
        }
        std::thread::sleep(Duration::from_millis(300));
        let cost =
            |side: usize| Ok::<_, anyhow::Error>(sides[side].2.process.cpu_time()?.since(sides[side].1)[0]);
        let (off, sampled, service) = (cost(0)?, cost(1)?, &mut sides[1].2);
        verify(service, &workload)?;
        let rows = service.rows()?;
        let sum = |field| rows.iter().filter_map(|row| row["hashes"][field].as_f64()).sum::<f64>();
        ensure!(sum("verified") > 0.0 && sum("mismatched") == 0.0, "verification went wrong: {rows:?}");
        Ok([
            off / blocks as f64 * 1e9,
            sampled / blocks as f64 * 1e9,
            100.0 * sum("verified") / stored as f64,
        ])
    })?[0];
    print_head("Verification", &["off", "sampled", "Added"]);
    print_row(
        "ingest, CPU ns per block stored or removed",
        &[off, sampled],
        &format!(" {:.1}% |", 100.0 * (sampled / off - 1.0)),
    );
    print_row("% of stored blocks verified", &[0.0, share], " |");
    Ok(())
}
