//! kvatlas beside its peers, on one workload in one run. `docs/performance.md` has the method.

mod chart;
mod hash;
mod index;
mod queue;
mod requests;
mod results;
mod service;
mod text;
mod workload;

use std::path::PathBuf;

use anyhow::Result;
use clap::{Parser, ValueEnum};

use crate::requests::Requests;
use crate::results::Results;
use crate::service::Programs;

#[derive(Parser)]
struct Flags {
    /// What to measure; by default everything
    parts: Vec<Part>,
    /// A Mooncake trace, in place of the generated chats
    #[arg(long)]
    trace: Option<PathBuf>,
    /// Each figure is the median of this many runs
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u8).range(1..))]
    runs: u8,
    /// The fleet sizes for `index`
    #[arg(long, value_delimiter = ',', default_value = "8,64,512")]
    workers: Vec<std::num::NonZeroUsize>,
    /// The folder that `make tokenizers` writes
    #[arg(long, default_value = "../target/tokenizers")]
    tokenizers: PathBuf,
    /// Draw the ratios into this SVG file
    #[arg(long)]
    chart: Option<PathBuf>,
    #[command(flatten)]
    programs: Programs,
    /// Cargo passes it to every benchmark
    #[arg(long, hide = true)]
    bench: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    Index,
    Service,
    Routing,
    Queue,
    Text,
    Proxy,
    Turns,
    Streams,
    Following,
    Cores,
    Restarts,
    Latency,
    Scale,
    Churn,
    Hash,
    Sampling,
    /// Needs a card, so it runs only when named
    Gpu,
}

fn main() -> Result<()> {
    let Flags { parts, trace, runs, workers, chart, programs, tokenizers, .. } = Flags::parse();
    let requests = trace.as_deref().map_or(Ok(Requests::generated()), Requests::read)?;
    let qwen = tokenizers.join("qwen-vocabulary");
    let mut results = Results::new(runs.into());
    for part in Part::value_variants()
        .iter()
        .filter(|part| (parts.is_empty() && **part != Part::Gpu) || parts.contains(part))
    {
        match part {
            Part::Index => {
                workers.iter().try_for_each(|count| index::run(&requests, count.get(), &mut results))
            }
            Part::Service => service::cost::run(&programs, &requests, &mut results),
            Part::Routing => service::routing::run(&programs, &results),
            Part::Queue => queue::run(&results),
            Part::Text => text::run(&tokenizers, &results),
            Part::Proxy => service::proxy::run(&programs, &results),
            Part::Turns => service::turns::run(&programs, &qwen, &mut results),
            Part::Streams => service::streams::run(&programs, &qwen, &results),
            Part::Following => service::following::run(&programs, &qwen),
            Part::Cores => service::cores::run(&programs, &requests, &results),
            Part::Restarts => service::restarts::run(&programs),
            Part::Latency => service::latency::run(&programs, &requests, &mut results),
            Part::Scale => service::growth::scale(&programs, &requests, &mut results),
            Part::Hash => hash::cpu(&programs, &results),
            Part::Gpu => hash::gpu(&results),
            Part::Sampling => service::sampling::run(&programs, &requests, &results),
            Part::Churn => service::growth::churn(&programs, &requests),
        }?;
    }
    chart.map_or(Ok(()), |path| Ok(std::fs::write(path, chart::draw(&results.ratios))?))
}
