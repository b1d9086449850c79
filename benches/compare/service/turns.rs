//! What a whole streamed turn of a chat costs, beside other routers.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Result, ensure};
use tokio::time::sleep;

use super::chats::{Chats, Client, runtime};
use super::process::Programs;
use super::routers::{Kind, Router};
use super::vllm::{Behaviour, Servers};
use crate::results::{Results, print_head, print_row};

const WORKERS: usize = 8;
const CLIENTS: usize = 64;
const STEP: Duration = Duration::from_millis(5);
const REPLY_TOKENS: usize = 500;
/// With the system message, about 12k tokens.
const FIRST_BYTES: usize = 48_000;
const LATER_BYTES: [(&str, usize); 2] = [("assistant", 2000), ("user", 400)];
const ARRIVAL_PAUSE: Duration = Duration::from_millis(10);

/// A request for each client.
type Round = Vec<Arc<[u8]>>;

pub fn run(programs: &Programs, tokenizer: &Path, results: &mut Results) -> Result<()> {
    let mut chats = Chats::new(tokenizer)?;
    // The first round only warms the router up.
    let mut rounds: [Round; 3] = Default::default();
    for _ in 0..CLIENTS {
        let [other, mut messages] =
            [(); 2].map(|()| [chats.opening(), vec![chats.message("user", FIRST_BYTES)]].concat());
        rounds[0].push(chats.request(&other)?);
        rounds[1].push(chats.request(&messages)?);
        messages.extend(LATER_BYTES.map(|(role, bytes)| chats.message(role, bytes)));
        rounds[2].push(chats.request(&messages)?);
    }
    let kinds = [Kind::Smg, Kind::VllmRouter, Kind::Kvatlas, Kind::Nginx];
    let medians = results.medians(&kinds, |&kind| {
        let (prompts, runtime) = (chats.prompts.clone(), runtime()?);
        let behaviour = Behaviour { step: STEP, reply_tokens: REPLY_TOKENS, prompts, ..Behaviour::default() };
        let servers = runtime.block_on(Servers::start(WORKERS, behaviour))?;
        let router = Router::start(kind, programs, &servers.urls, tokenizer)?;
        runtime.block_on(measure(&router, &servers, &rounds))
    })?;
    let later_tokens = chats.prompts.iter().skip(2).step_by(3).map(Vec::len).sum::<usize>() as f64;
    let hits: Vec<_> = medians.iter().map(|figures| 100.0 * figures[4] / later_tokens).collect();
    ensure!(hits[2] > 90.0, "kvatlas sent later turns to workers that had only {:.0}% of them", hits[2]);
    print_head("A streamed chat", &["SMG", "vllm-router", "kvatlas", "nginx", "Ratio", "Target"]);
    for (at, name) in [(0, "first turn, CPU ms"), (2, "later turn, CPU ms")] {
        let [smg, vllm, ours, nginx] = std::array::from_fn(|kind| medians[kind][at]);
        results.compare(("Chat", name), &[smg, vllm], ours, nginx, 2.0);
        print_row("of that, in the kernel", &Vec::from_iter(medians.iter().map(|it| it[at + 1])), " | |");
    }
    print_row("% of the later turn in the worker's cache", &hits, " | |");
    println!("\nA later turn has {:.0} tokens on average.", later_tokens / CLIENTS as f64);
    Ok(())
}

/// For the first and the later turn, the CPU time and the kernel's part of it. Then the later turns' cached tokens.
async fn measure(router: &Router, servers: &Servers, rounds: &[Round; 3]) -> Result<[f64; 5]> {
    let (mut clients, mut costs) = (Vec::new(), Vec::new());
    for _ in 0..CLIENTS {
        clients.push(Client::connect(router.port, Arc::default()).await?);
    }
    for round in rounds {
        servers.shared.cached_tokens.store(0, Relaxed);
        let (before, mut turns) = (router.process.cpu_time()?, Vec::new());
        for (client, request) in clients.drain(..).zip(round) {
            turns.push(tokio::spawn(client.ask(request.clone(), REPLY_TOKENS)));
            sleep(ARRIVAL_PAUSE).await;
        }
        for turn in turns {
            clients.push(turn.await??);
        }
        costs.extend(router.process.cpu_time()?.since(before).map(|seconds| seconds * 1e3 / CLIENTS as f64));
    }
    costs.push(servers.shared.cached_tokens.load(Relaxed) as f64);
    Ok(std::array::from_fn(|at| costs[2 + at]))
}
