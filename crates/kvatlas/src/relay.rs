//! `kvatlas relay`.

use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use kvatlas_engines::HttpUrl;
use kvatlas_engines::trtllm::{Polled, poll_events};
use kvatlas_events::Translated;
use kvatlas_stream::{Endpoint, Published, Publisher, Source};
use tracing::{info, warn};

#[derive(clap::Args)]
pub(crate) struct Flags {
    /// A TensorRT-LLM server, whose events nothing else may read
    url: String,

    /// Where rank 0 publishes. Each further rank takes the next port. Events hold prompts, and the sockets have no authentication
    #[arg(long, value_name = "ENDPOINT", default_value = "tcp://127.0.0.1:5557")]
    publish: Endpoint,

    /// Where rank 0 replays
    #[arg(long, value_name = "ENDPOINT", default_value = "tcp://127.0.0.1:5657")]
    replay: Endpoint,

    /// How many attention data-parallel ranks it has
    #[arg(long, value_name = "COUNT", default_value = "1", value_parser = clap::value_parser!(u32).range(1..=i64::from(kvatlas_events::MAX_RANKS)))]
    ranks: u32,
}

pub(crate) async fn run(flags: Flags) -> Result<ExitCode> {
    crate::logging::start(tracing::Level::INFO, crate::logging::Format::Text);
    let (url, mut publishers) = (flags.url.parse::<HttpUrl>()?, Vec::new());
    let takes_any_port = |endpoint: &Endpoint| matches!(endpoint, Endpoint::Tcp { port: 0, .. });
    ensure!(
        flags.ranks == 1 || ![&flags.publish, &flags.replay].into_iter().any(takes_any_port),
        "--ranks needs ports other than 0"
    );
    for rank in 0..flags.ranks {
        let of_rank = |first: &Endpoint| first.of_rank(rank).context("the ranks' ports would pass 65535");
        let publisher = Publisher::bind(&Source {
            events: of_rank(&flags.publish)?,
            replay: Some(of_rank(&flags.replay)?),
        })
        .await?;
        let Source { events, replay } = publisher.source();
        info!(rank, %events, replay = replay.as_ref().map(tracing::field::display), "publishing");
        publishers.push(publisher);
    }
    let (shutdown, mut last_complaint) = (crate::shutdown::requested()?, String::new());
    let client = kvatlas_engines::client::plain().map_err(anyhow::Error::from_boxed)?;
    let polling = poll_events(&url, &client, |polled| {
        let complaint = match polled {
            Polled::Connected => {
                last_complaint.clear();
                return info!(%url, "reading events");
            }
            Polled::Batch(Translated { rank, seq, payload }) => match publishers.get_mut(rank as usize) {
                Some(publisher) => {
                    return publisher.republish(Published { topic: b"", seq, payload: &payload });
                }
                None => "the engine has more ranks than --ranks, whose events are lost",
            },
            Polled::Failed { cause } => cause,
        };
        if last_complaint != complaint {
            warn!(cause = complaint, "events are not relayed");
            last_complaint = complaint.into();
        }
    });
    tokio::select! {
        () = shutdown => Ok(ExitCode::SUCCESS),
        never = polling => match never {},
    }
}
