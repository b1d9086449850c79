//! What a decision costs beside a score.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::engines::Engines;
use super::http::{Connection, request};
use super::indexer::Service;
use super::process::Programs;
use crate::results::{Results, print_head, print_row, within};
use crate::workload::{BLOCK_TOKENS, tokens_of};

/// With whether every worker has a prefill, so that a decision has to look at them all.
const FLEETS: [(usize, bool); 5] = [(8, false), (64, false), (512, false), (4096, false), (4096, true)];
const PROMPT_BLOCKS: [usize; 2] = [64, 768];
const CONNECTIONS: usize = 8;
/// As many leases are open at the end of a round.
const ROUND: usize = 256;
const ROUNDS: usize = 40;

pub fn run(programs: &Programs, results: &Results) -> Result<()> {
    let medians = results.medians(&FLEETS, |&fleet| measure(programs, fleet))?;
    print_head("CPU µs", &["Score", "Route", "Release", "Route over score", "Target"]);
    for (&(workers, is_busy), figures) in FLEETS.iter().zip(medians) {
        for (blocks, figures) in PROMPT_BLOCKS.iter().zip(figures.chunks(3)) {
            let name = format!(
                "{workers}{} workers, {}k tokens",
                if is_busy { " busy" } else { "" },
                blocks * BLOCK_TOKENS / 1024
            );
            print_row(&name, figures, &within(figures[1] / figures[0], 1.3));
        }
    }
    Ok(())
}

fn measure(programs: &Programs, (workers, is_busy): (usize, bool)) -> Result<[f64; 6]> {
    let mut service = Service::kvatlas(&programs.kvatlas, "")?;
    let shares: Vec<_> = (0..workers).map(|worker| if worker < 4 { PROMPT_BLOCKS[1] } else { 32 }).collect();
    let mut engines = Engines::join(&mut service, workers)?;
    let tokens = tokens_of(&engines.share(&mut service, &shares)?);
    let mut connections =
        (0..CONNECTIONS).map(|_| Connection::open(service.port)).collect::<Result<Vec<_>>>()?;
    let chosen = service.call("POST", "/v1/route", &json!({"model": "m", "token_ids": tokens}))?;
    ensure!(
        chosen["cached_tokens"].as_u64() > Some(32 * BLOCK_TOKENS as u64),
        "no holder was chosen: {chosen}"
    );
    connections[0].call(&release(chosen.to_string().as_bytes())?)?;
    for worker in (0..workers).filter(|_| is_busy) {
        let body = json!({"model": "m", "token_ids": [1], "workers": [worker.to_string()]});
        service.call("POST", "/v1/route", &body)?;
    }
    let mut figures = [0.0; 6];
    for (blocks, figures) in PROMPT_BLOCKS.into_iter().zip(figures.chunks_mut(3)) {
        let prompt = &tokens[..blocks * BLOCK_TOKENS];
        service.check(prompt, &shares.iter().map(|&share| share.min(blocks)).collect::<Vec<_>>())?;
        // One row, as in a decision, so that the length of its answer does not count against a score.
        let body = json!({"model": "m", "token_ids": prompt, "limit": 1});
        let [scores, routes] =
            ["/v1/score", "/v1/route"].map(|path| vec![request("POST", path, &body); ROUND]);
        let mut timed = |figure: usize, requests: &[Vec<u8>]| {
            let (before, answers) = (service.process.cpu_time()?, exchange(&mut connections, requests)?);
            figures[figure] += service.process.cpu_time()?.since(before)[0] * 1e6 / (ROUND * ROUNDS) as f64;
            anyhow::Ok(answers)
        };
        for _ in 0..ROUNDS {
            timed(0, &scores)?;
            let releases =
                timed(1, &routes)?.iter().map(|answer| release(answer)).collect::<Result<Vec<_>>>()?;
            timed(2, &releases)?;
        }
    }
    Ok(figures)
}

fn release(answer: &[u8]) -> Result<Vec<u8>> {
    let answer: Value = serde_json::from_slice(answer)?;
    Ok(request(
        "DELETE",
        &format!("/v1/leases/{}", answer["lease"].as_str().context("no lease")?),
        &Value::Null,
    ))
}

fn exchange(connections: &mut [Connection], requests: &[Vec<u8>]) -> Result<Vec<Vec<u8>>> {
    let mut answers = Vec::new();
    for at in 0..requests.len() + CONNECTIONS {
        let connection = &mut connections[at % CONNECTIONS];
        if at >= CONNECTIONS {
            answers.push(connection.receive()?.to_vec());
        }
        requests.get(at).map_or(Ok(()), |request| connection.send(request))?;
    }
    Ok(answers)
}
