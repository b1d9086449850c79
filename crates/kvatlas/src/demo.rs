//! `kvatlas demo`: a small router in front of simulated engines, which knows only the HTTP API.

use std::io::{Write, stdout};
use std::net::SocketAddr;
use std::num::NonZeroU32;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Context;
use kvatlas_server::Service;
use kvatlas_sim::{BlockPool, Chats, Engine};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

const MODEL: &str = "demo";
const ENGINES: usize = 4;
const BLOCK_SIZE: NonZeroU32 = NonZeroU32::new(16).expect("not zero");
/// Few enough that chats are evicted between their turns.
const BLOCKS_PER_ENGINE: usize = 640;
const CHATS_AT_ONCE: usize = 16;
const REQUESTS: usize = 400;
const SHOWN_EVERY: usize = 25;
const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(20);

#[derive(clap::Args)]
pub(crate) struct Flags {
    /// End after the summary
    #[arg(long)]
    once: bool,

    /// The address of the API, on loopback. Port 0 takes any free one
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:0")]
    listen: SocketAddr,
}

pub(crate) async fn run(flags: Flags) -> anyhow::Result<ExitCode> {
    anyhow::ensure!(
        flags.listen.ip().is_loopback(),
        "the demo has no token, so --listen must be on loopback"
    );
    let settings = crate::serve::Flags::parse_alone(&[format!("--listen={}", flags.listen)])?;
    let service = Service::start(settings.into_settings(Vec::new())?).await?;
    let api = Api {
        url: format!("http://{}", service.address().context("the service has no API")?),
        client: reqwest::Client::builder().no_proxy().build()?,
    };
    let mut engines = Vec::new();
    for number in 0..ENGINES {
        let engine = Engine::start(BlockPool::new(BLOCK_SIZE, BLOCKS_PER_ENGINE, number as u64)).await?;
        api.register(number, &engine).await?;
        engines.push(engine);
    }
    let system_prompt: Vec<u32> = (1..=33).collect();
    let all_exact = send_traffic(&api, &mut engines, &system_prompt).await?;

    let shutdown = crate::shutdown::requested()?;
    let hint =
        if flags.once { "Without --once the service stays up for" } else { "Try this, and end with Ctrl-C" };
    let body = json!({"model": MODEL, "token_ids": system_prompt});
    writeln!(stdout(), "\n{hint}:\n  curl {}/v1/score -d '{body}'", api.url)?;
    if !flags.once {
        shutdown.await;
    }
    service.stop().await?;
    Ok(if all_exact { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Returns whether every score was the engine's own figure.
async fn send_traffic(api: &Api, engines: &mut [Engine], system_prompt: &[u32]) -> anyhow::Result<bool> {
    writeln!(
        stdout(),
        "{ENGINES} simulated engines publish over ZMQ. One request in {SHOWN_EVERY} is shown.\n"
    )?;
    writeln!(stdout(), "request  chat  prompt  worker    predicted  actual")?;
    let (mut exact, mut prompt_tokens, mut cached_tokens) = (0, 0, 0);
    let mut computed = [0; ENGINES];
    for (turn, request) in Chats::new(system_prompt, CHATS_AT_ONCE, 1).zip(1..=REQUESTS) {
        let scores = api.scores(&turn.prompt).await?;
        let is_exact = |&(engine, score): &(&Engine, usize)| engine.pool.cached_tokens(&turn.prompt) == score;
        exact += engines.iter().zip(scores).filter(is_exact).count();
        // Every engine soon has the system prompt, so only a longer hit says where a chat belongs.
        let merit =
            |&at: &usize| (scores[at].saturating_sub(system_prompt.len()), std::cmp::Reverse(computed[at]));
        let chosen = (0..ENGINES).max_by_key(merit).unwrap_or_default();
        let actual = engines[chosen].serve(&turn);
        api.catch_up(chosen, &engines[chosen]).await?;
        let (chat, length, worker, predicted) = (turn.chat, turn.prompt.len(), name(chosen), scores[chosen]);
        computed[chosen] += length - actual;
        (prompt_tokens, cached_tokens) = (prompt_tokens + length, cached_tokens + actual);
        if request % SHOWN_EVERY == 0 {
            writeln!(stdout(), "{request:7}  {chat:4}  {length:6}  {worker:8}  {predicted:9}  {actual:6}")?;
        }
    }
    let (scores, share) = (REQUESTS * ENGINES, 100 * cached_tokens / prompt_tokens.max(1));
    writeln!(stdout(), "\n{exact} of {scores} scores equal the engine's cached_tokens.")?;
    writeln!(stdout(), "{share}% of {prompt_tokens} prompt tokens came from cache.")?;
    Ok(exact == scores)
}

fn name(engine: usize) -> String {
    format!("engine-{engine}")
}

struct Api {
    url: String,
    client: reqwest::Client,
}

#[derive(Deserialize)]
struct Scores {
    scores: Vec<Score>,
}

#[derive(Deserialize)]
struct Score {
    worker: String,
    cached_tokens: usize,
}

impl Api {
    async fn register(&self, number: usize, engine: &Engine) -> anyhow::Result<()> {
        let source = engine.publisher.source();
        let replay = source.replay.as_ref().map(ToString::to_string);
        let body = json!({"model": MODEL, "events": source.events.to_string(), "replay": replay});
        let request = self.client.put(format!("{}/v1/workers/{}", self.url, name(number)));
        request.json(&body).send().await?.error_for_status()?;
        Ok(())
    }

    async fn scores(&self, prompt: &[u32]) -> anyhow::Result<[usize; ENGINES]> {
        let request = self.client.post(format!("{}/v1/score", self.url));
        let response = request.json(&json!({"model": MODEL, "token_ids": prompt})).send().await?;
        let Scores { scores } = response.error_for_status()?.json().await?;
        let of_engine = |number| scores.iter().find(|score| score.worker == name(number));
        Ok(std::array::from_fn(|number| of_engine(number).map_or(0, |score| score.cached_tokens)))
    }

    /// Waits until the service has applied all that an engine has published.
    async fn catch_up(&self, number: usize, engine: &Engine) -> anyhow::Result<()> {
        let polling = async {
            loop {
                let list: Value =
                    self.client.get(format!("{}/v1/workers", self.url)).send().await?.json().await?;
                let row = &list["workers"][number];
                if row["last_seq"].as_u64() == engine.publisher.last_seq() && row["state"] == "exact" {
                    return Ok(());
                }
                sleep(Duration::from_millis(1)).await;
            }
        };
        timeout(CATCH_UP_TIMEOUT, polling).await.with_context(|| format!("{} was not heard", name(number)))?
    }
}
