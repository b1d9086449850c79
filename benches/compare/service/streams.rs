//! Many open streams: the cost of a chunk beside nginx's, and the memory during and after them.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Result, ensure};
use tokio::time::sleep;

use super::chats::{Chats, Client, runtime};
use super::process::{MIB, Programs};
use super::routers::{Kind, Router};
use super::vllm::{Behaviour, Servers};
use crate::results::{Results, print_head, print_row, within};

const WORKERS: usize = 64;
const CLIENTS: usize = 2000;
const STEP: Duration = Duration::from_millis(64);
const REPLY_TOKENS: usize = 170;
const PROMPT_BYTES: usize = 48_000;
const WINDOW: Duration = Duration::from_secs(3);
const REST: Duration = Duration::from_secs(5);

pub fn run(programs: &Programs, tokenizer: &Path, results: &Results) -> Result<()> {
    let mut chats = Chats::new(tokenizer)?;
    // One prompt for all, and no events, so that neither a cache of pieces nor the index grows.
    let messages = [chats.opening(), vec![chats.message("user", PROMPT_BYTES)]].concat();
    let request = chats.request(&messages)?;
    let medians = results.medians(&[Kind::Nginx, Kind::Kvatlas], |&kind| {
        let behaviour = Behaviour { step: STEP, reply_tokens: REPLY_TOKENS, ..Behaviour::default() };
        let runtime = runtime()?;
        let servers = runtime.block_on(Servers::start(WORKERS, behaviour))?;
        runtime.block_on(measure(&Router::start(kind, programs, &servers.urls, tokenizer)?, &request))
    })?;
    print_head("2,000 open streams", &["nginx", "kvatlas", "Ratio", "Target"]);
    let names = [
        "CPU µs for a chunk",
        "of that, in the kernel",
        "resident MiB before",
        "while they are open",
        "5 s after they have ended",
        "5 s after the clients have left",
    ];
    for (at, name) in names.into_iter().enumerate() {
        let figures = [medians[0][at], medians[1][at]];
        let verdict = if at == 0 { within(figures[1] / figures[0], 1.2) } else { " | |".into() };
        print_row(name, &figures, &verdict);
    }
    Ok(())
}

async fn measure(Router { port, process, .. }: &Router, request: &Arc<[u8]>) -> Result<[f64; 6]> {
    let resident = || anyhow::Ok(process.resident_bytes()? / MIB);
    let (at_start, received, mut turns) = (resident()?, Arc::new(AtomicUsize::new(0)), Vec::new());
    for number in 0..CLIENTS {
        let client = Client::connect(*port, received.clone()).await?;
        turns.push(tokio::spawn(client.ask(request.clone(), REPLY_TOKENS)));
        if number % 10 == 0 {
            sleep(Duration::from_millis(5)).await;
        }
    }
    sleep(WINDOW).await;
    let (before, earlier) = (process.cpu_time()?, received.load(Relaxed));
    sleep(WINDOW).await;
    let chunks = (received.load(Relaxed) - earlier) as f64;
    let expected = CLIENTS as f64 * WINDOW.div_duration_f64(STEP);
    ensure!(
        chunks > 0.8 * expected,
        "only {chunks} of {expected} chunks came in time, so the load was another"
    );
    let [all, kernel] = process.cpu_time()?.since(before).map(|seconds| seconds * 1e6 / chunks);
    let (open, mut clients) = (resident()?, Vec::new());
    for turn in turns {
        clients.push(turn.await??);
    }
    sleep(REST).await;
    let ended = resident()?;
    drop(clients);
    sleep(REST).await;
    Ok([all, kernel, at_start, open, ended, resident()?])
}
