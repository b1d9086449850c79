//! `kvatlas demo`: the service in front of simulated engines.

mod tokenizer;

use std::collections::VecDeque;
use std::io::{Write, stdout};
use std::net::SocketAddr;
use std::num::NonZeroU32;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use kvatlas_capture::Lengths;
use kvatlas_dispatcher::registry::Registry;
use kvatlas_dispatcher::{Config, Ticket};
use kvatlas_fleet::{Prompt, State, Stream};
use kvatlas_gateway::Service;
use kvatlas_route::{Decision, Demand, Profile};
use kvatlas_sim::{BlockPool, Chats, Engine, Turn};
use serde_json::json;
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
    let mut config = Config::default();
    let mut engines = Vec::new();
    for number in 0..ENGINES {
        let engine = Engine::start(BlockPool::new(BLOCK_SIZE, BLOCKS_PER_ENGINE, 0)).await?;
        let source = engine.publisher.source();
        let spec = json!({"model": MODEL, "events": source.events, "replay": source.replay});
        config.workers.insert(name(number), serde_json::from_value(spec)?);
        engines.push(engine);
    }
    // Without the status page nothing needs it, and the demo also runs where no file can be written.
    let files = (!flags.once)
        .then(tokenizer::write_files)
        .transpose()
        .context("cannot write the demo's tokenizer")?;
    config.tokenizers.extend(files.iter().map(|it| (MODEL.into(), it.path().display().to_string())));
    let service = Service::on_loopback(config, flags.listen).await?;
    let mut gateway =
        Gateway { registry: service.dispatcher.registry.clone(), engines, under_way: VecDeque::new() };
    let system_prompt: Vec<u32> = tokenizer::SYSTEM_PROMPT.bytes().map(u32::from).collect();
    let mut turns = Chats::new(&system_prompt, CHATS_AT_ONCE, 1);
    let all_exact = send_traffic(&mut gateway, &mut turns).await?;

    let shutdown = crate::shutdown::requested()?;
    let hint = if flags.once {
        "Without --once the chats go on, and there is"
    } else {
        "The chats go on until Ctrl-C. Try"
    };
    let (url, body) =
        (service.url(), json!({"model": MODEL, "messages": [{"role": "user", "content": "Hello"}]}));
    writeln!(stdout(), "\n{hint}:\n  the status page at {url}/\n  curl {url}/v1/score -d '{body}'")?;
    let go_on = async {
        for turn in turns.take_while(|_| !flags.once) {
            gateway.serve(&turn).await?;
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
async fn send_traffic(gateway: &mut Gateway, turns: &mut impl Iterator<Item = Turn>) -> anyhow::Result<bool> {
    writeln!(
        stdout(),
        "{ENGINES} simulated engines publish over ZMQ. One request in {SHOWN_EVERY} is shown.\n"
    )?;
    writeln!(stdout(), "request  chat  prompt  worker    predicted  actual")?;
    let (mut exact, mut prompt_tokens, mut cached_tokens) = (0, 0, 0);
    for (request, turn) in (1..=REQUESTS).zip(turns) {
        let scores = gateway.scores(&turn.prompt)?;
        let is_exact = |&(engine, score): &(&Engine, usize)| engine.pool.cached_tokens(&turn.prompt) == score;
        exact += gateway.engines.iter().zip(scores).filter(is_exact).count();
        let (chosen, actual) = gateway.serve(&turn).await?;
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

/// A small router in front of the engines.
struct Gateway {
    registry: Arc<Registry>,
    engines: Vec<Engine>,
    under_way: VecDeque<Ticket>,
}

impl Gateway {
    /// Returns the engine that was chosen, and its hit.
    async fn serve(&mut self, turn: &Turn) -> anyhow::Result<(usize, usize)> {
        // A visitor may register other workers.
        let number_of = |worker: &str| (0..ENGINES).find(|&number| name(number) == worker);
        let admits = |stream: &Stream, _: &Profile| number_of(stream.worker()).is_some();
        let demand = Demand { admits: Some(&admits), ..Demand::default() };
        let mut ticket = self.registry.dispatch(MODEL, Prompt::new(&turn.prompt, None, None, &[]), demand)?;
        let Decision { stream, forecast, lease, .. } = &ticket.answers.decision;
        let chosen = number_of(stream.worker()).context("no engine was chosen")?;
        let actual = self.engines[chosen].serve(turn);
        let told = Lengths { cached_tokens: Some(actual), ..Lengths::default() };
        self.registry.compare(*lease, forecast.map(|it| (stream.worker(), it)), told);
        let applied = async {
            while (stream.state(), stream.report().last_seq)
                != (State::Exact, self.engines[chosen].publisher.last_seq())
            {
                sleep(Duration::from_millis(1)).await;
            }
        };
        timeout(CATCH_UP_TIMEOUT, applied)
            .await
            .with_context(|| format!("{} was not heard", name(chosen)))?;
        ticket.first_token();
        self.under_way.push_front(ticket);
        self.under_way.truncate(REQUESTS_AT_ONCE);
        Ok((chosen, actual))
    }

    fn scores(&self, prompt: &[u32]) -> anyhow::Result<[usize; ENGINES]> {
        Ok(self.registry.score(MODEL, Prompt::new(prompt, None, None, &[]), |scores| {
            let of_engine = |number| scores.rows.iter().find(|row| row.stream.worker() == name(number));
            std::array::from_fn(|number| of_engine(number).map_or(0, |row| row.hit.total()))
        })?)
    }
}
