//! `kvatlas demo`: a small gateway in front of simulated engines, which knows only the HTTP API.

use std::collections::VecDeque;
use std::io::{Write, stdout};
use std::net::SocketAddr;
use std::num::NonZeroU32;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Context;
use kvatlas_dispatcher::Config;
use kvatlas_gateway::{Service, Settings};
use kvatlas_sim::{BlockPool, Chats, Engine, Turn};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

const MODEL: &str = "demo";
const ENGINES: usize = 4;
const BLOCK_SIZE: NonZeroU32 = NonZeroU32::new(16).expect("not zero");
/// Few enough that chats are evicted between their turns.
const BLOCKS_PER_ENGINE: usize = 640;
const CHATS_AT_ONCE: usize = 16;
/// A request decodes until so many later ones have come.
const REQUESTS_AT_ONCE: usize = 6;
const REQUESTS: usize = 400;
const SHOWN_EVERY: usize = 25;
/// Between the requests that keep the status page moving.
const LATER_PAUSE: Duration = Duration::from_millis(100);
const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(20);

#[derive(clap::Args)]
pub(crate) struct Flags {
    /// End after the summary
    #[arg(long)]
    once: bool,

    /// The address of the API, on loopback. Port 0 takes any free one
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:0", value_parser = crate::values::address)]
    listen: SocketAddr,
}

pub(crate) async fn run(flags: Flags) -> anyhow::Result<ExitCode> {
    anyhow::ensure!(
        flags.listen.ip().is_loopback(),
        "the demo has no token, so --listen must be on loopback"
    );
    let service =
        Service::start(Config::default(), Settings { listen: Some(flags.listen), ..Settings::default() })
            .await?;
    let mut api = Api {
        releases: VecDeque::new(),
        url: format!("http://{}", service.address().context("the service has no API")?),
        client: reqwest::Client::builder().no_proxy().build()?,
    };
    let mut engines = Vec::new();
    for number in 0..ENGINES {
        let engine = Engine::start(BlockPool::new(BLOCK_SIZE, BLOCKS_PER_ENGINE, 0)).await?;
        api.register(number, &engine).await?;
        engines.push(engine);
    }
    let system_prompt: Vec<u32> = (1..=33).collect();
    let mut turns = Chats::new(&system_prompt, CHATS_AT_ONCE, 1);
    let all_exact = send_traffic(&mut api, &mut engines, &mut turns).await?;

    let shutdown = crate::shutdown::requested()?;
    let hint = if flags.once {
        "Without --once the chats go on, and there is"
    } else {
        "The chats go on until Ctrl-C. Try"
    };
    let (url, body) = (&api.url, json!({"model": MODEL, "token_ids": system_prompt}));
    writeln!(stdout(), "\n{hint}:\n  the status page at {url}/\n  curl {url}/v1/score -d '{body}'")?;
    let go_on = async {
        for turn in turns.take_while(|_| !flags.once) {
            api.serve(&turn, &mut engines).await?;
            sleep(LATER_PAUSE).await;
        }
        anyhow::Ok(())
    };
    tokio::select! {
        () = shutdown => {}
        outcome = go_on => outcome?,
    }
    service.stop().await?;
    Ok(if all_exact { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Returns whether every score was the engine's own figure.
async fn send_traffic(
    api: &mut Api,
    engines: &mut [Engine],
    turns: &mut impl Iterator<Item = Turn>,
) -> anyhow::Result<bool> {
    writeln!(
        stdout(),
        "{ENGINES} simulated engines publish over ZMQ. One request in {SHOWN_EVERY} is shown.\n"
    )?;
    writeln!(stdout(), "request  chat  prompt  worker    predicted  actual")?;
    let (mut exact, mut prompt_tokens, mut cached_tokens) = (0, 0, 0);
    for (request, turn) in (1..=REQUESTS).zip(turns) {
        let scores = api.scores(&turn.prompt).await?;
        let is_exact = |&(engine, score): &(&Engine, usize)| engine.pool.cached_tokens(&turn.prompt) == score;
        exact += engines.iter().zip(scores).filter(is_exact).count();
        let (chosen, actual) = api.serve(&turn, engines).await?;
        let (chat, length, worker, predicted) = (turn.chat, turn.prompt.len(), name(chosen), scores[chosen]);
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
    /// What is to be called when each request under way ends.
    releases: VecDeque<String>,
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

#[derive(Deserialize)]
struct Route {
    worker: String,
    lease: String,
}

impl Api {
    /// Returns the engine that was chosen, and its hit.
    async fn serve(&mut self, turn: &Turn, engines: &mut [Engine]) -> anyhow::Result<(usize, usize)> {
        let Route { worker, lease } = self.ask("route", &turn.prompt).await?;
        let chosen = (0..ENGINES).find(|&number| name(number) == worker).context("no engine was chosen")?;
        let actual = engines[chosen].serve(turn);
        self.catch_up(chosen, &engines[chosen]).await?;
        let lease = format!("{}/v1/leases/{lease}", self.url);
        self.client.post(format!("{lease}/first-token")).send().await?.error_for_status()?;
        self.releases.push_front(format!("{lease}?cached_tokens={actual}"));
        for release in self.releases.split_off(self.releases.len().min(REQUESTS_AT_ONCE)) {
            self.client.delete(release).send().await?.error_for_status()?;
        }
        Ok((chosen, actual))
    }

    async fn ask<T: DeserializeOwned>(&self, route: &str, prompt: &[u32]) -> anyhow::Result<T> {
        // A visitor may register other workers.
        let names: Vec<_> = (0..ENGINES).map(name).collect();
        let request = self.client.post(format!("{}/v1/{route}", self.url));
        let response =
            request.json(&json!({"model": MODEL, "token_ids": prompt, "workers": names})).send().await?;
        Ok(response.error_for_status()?.json().await?)
    }

    async fn register(&self, number: usize, engine: &Engine) -> anyhow::Result<()> {
        let source = engine.publisher.source();
        let replay = source.replay.as_ref().map(ToString::to_string);
        let body = json!({"model": MODEL, "events": source.events.to_string(), "replay": replay});
        let request = self.client.put(format!("{}/v1/workers/{}", self.url, name(number)));
        request.json(&body).send().await?.error_for_status()?;
        Ok(())
    }

    async fn scores(&self, prompt: &[u32]) -> anyhow::Result<[usize; ENGINES]> {
        let Scores { scores } = self.ask("score", prompt).await?;
        let of_engine = |number| scores.iter().find(|score| score.worker == name(number));
        Ok(std::array::from_fn(|number| of_engine(number).map_or(0, |score| score.cached_tokens)))
    }

    /// Waits until the service has applied all that an engine has published.
    async fn catch_up(&self, number: usize, engine: &Engine) -> anyhow::Result<()> {
        let polling = async {
            loop {
                let list: Value =
                    self.client.get(format!("{}/v1/workers", self.url)).send().await?.json().await?;
                let mut rows = list["workers"]
                    .as_array()
                    .into_iter()
                    .flatten()
                    .filter(|row| row["name"] == name(number));
                if rows.any(|row| {
                    row["last_seq"].as_u64() == engine.publisher.last_seq() && row["state"] == "exact"
                }) {
                    return Ok(());
                }
                sleep(Duration::from_millis(1)).await;
            }
        };
        timeout(CATCH_UP_TIMEOUT, polling).await.with_context(|| format!("{} was not heard", name(number)))?
    }
}
