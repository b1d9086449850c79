//! What it costs to follow a large fleet whose workers have URLs, while requests flow.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::Result;
use tokio::time::{Instant, interval};

use super::chats::{Chats, Client, runtime};
use super::process::Programs;
use super::routers::Router;
use super::vllm::{Behaviour, Servers};
use crate::results::{print_head, print_row};

const WORKERS: usize = 1024;
const REQUEST_PAUSE: Duration = Duration::from_millis(10);
const STEP: Duration = Duration::from_millis(250);
const REPLY_TOKENS: usize = 32;
const PROMPT_BYTES: usize = 2000;
/// Both the warm-up and the measurement take this long.
const PHASE: Duration = Duration::from_secs(24);

pub fn run(programs: &Programs, tokenizer: &Path) -> Result<()> {
    let mut chats = Chats::new(tokenizer)?;
    let mut write = |_| {
        let messages = [chats.opening(), vec![chats.message("user", PROMPT_BYTES)]].concat();
        chats.request(&messages)
    };
    let requests: Vec<_> =
        (0..2 * PHASE.div_duration_f64(REQUEST_PAUSE) as usize).map(&mut write).collect::<Result<_>>()?;
    let earlier = programs.baseline.as_ref().map(|program| ("the baseline build", program, 0, false));
    let cases = earlier.into_iter().chain([
        ("at full pace, with whole pages", &programs.kvatlas, 1, true),
        ("beside another router", &programs.kvatlas, 1, false),
        ("as the only router", &programs.kvatlas, 0, false),
    ]);
    let columns = [
        "CPU ms a second",
        "Of that, ingest",
        "Probes a second",
        "MB a second",
        "CPU µs a request",
        "Requests at the chosen worker",
    ];
    print_head("Following 1,024 workers", &[&columns[..], &["First row over this"]].concat());
    let mut first = None;
    for (name, program, other_requests, ignores_names) in cases {
        let (prompts, runtime) = (chats.prompts.clone(), runtime()?);
        let behaviour =
            Behaviour { step: STEP, reply_tokens: REPLY_TOKENS, prompts, other_requests, ignores_names };
        let servers = runtime.block_on(Servers::start(WORKERS, behaviour))?;
        let router = Router::kvatlas(program, &servers.urls, tokenizer)?;
        let figures = runtime.block_on(measure(&router, &servers, &requests))?;
        print_row(name, &figures, &format!(" {:.1}× |", *first.get_or_insert(figures[0]) / figures[0]));
    }
    println!(
        "\nThe target for the last row is 10× less CPU than the first, with no more requests at the chosen worker."
    );
    Ok(())
}

async fn measure(
    Router { port, process, .. }: &Router,
    servers: &Servers,
    requests: &[Arc<[u8]>],
) -> Result<[f64; 6]> {
    let totals = || {
        let seconds = |prefix| process.seconds_of(&process.threads_named(prefix)?);
        let serving = seconds("http")? + seconds("tokenize")?;
        let [probes, bytes] =
            [&servers.shared.probes, &servers.shared.probe_bytes].map(|it| it.load(Relaxed) as f64);
        let following = seconds("")? - serving;
        anyhow::Ok([
            following * 1e3,
            seconds("ingest")? * 1e3,
            probes,
            bytes / 1e6,
            serving * 1e6,
            servers.shared.company.load(Relaxed) as f64,
        ])
    };
    let (mut pace, mut turns, mut start) = (interval(REQUEST_PAUSE), Vec::new(), (Instant::now(), [0.0; 6]));
    for (number, request) in requests.iter().cloned().enumerate() {
        pace.tick().await;
        if number == requests.len() / 2 {
            start = (Instant::now(), totals()?);
        }
        let client = Client::connect(*port, Arc::default()).await?;
        turns.push(tokio::spawn(async { client.ask(request, REPLY_TOKENS).await.map(drop) }));
    }
    let (seconds, end) = (start.0.elapsed().as_secs_f64(), totals()?);
    for turn in turns {
        turn.await??;
    }
    let measured = (requests.len() / 2) as f64;
    let units = [seconds, seconds, seconds, seconds, measured, measured];
    Ok(std::array::from_fn(|at| (end[at] - start.1[at]) / units[at]))
}
