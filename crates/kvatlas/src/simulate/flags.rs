//! The traffic, the fleet and the timing model of a simulation.

use std::num::{NonZeroU32, NonZeroUsize};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::value_parser;
use kvatlas_sim::{Rule, Setup, Workload};

use crate::values::number_in;

const MAX_CACHE_TOKENS: f64 = 1e12;
const MAX_DURATION: Duration = Duration::from_hours(24);
const MAX_STEP: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub(crate) struct Flags {
    /// A trace in Mooncake's format, a capture with queries, agents' sessions in a file, an archive or a folder, or - for standard input
    #[arg(required_unless_present = "workload")]
    pub(super) trace: Option<PathBuf>,

    /// Generated traffic in place of a trace
    #[arg(long, value_name = "NAME", conflicts_with = "trace", value_parser = crate::values::choice::<Workload>())]
    pub(super) workload: Option<Workload>,

    /// Play sessions with this many users, who wait for each answer. Several counts, with commas, are compared
    #[arg(long, value_name = "COUNT", value_delimiter = ',', value_parser = value_parser!(u32).range(1..=10_000))]
    #[arg(conflicts_with_all = ["load", "hot_prefix"])]
    pub(super) users: Vec<u32>,

    /// How long those users go on
    #[arg(long, value_name = "TIME", default_value = "30m", requires = "users", value_parser = parse_duration)]
    pub(super) duration: Duration,

    /// The longest that a user pauses between two turns
    #[arg(long, value_name = "TIME", default_value = "1m", requires = "users", value_parser = parse_duration)]
    pub(super) max_pause: Duration,

    /// A turn whose first token comes within this time counts for the goodput
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = parse_duration)]
    ttft_target: Duration,

    /// How many workers there are
    #[arg(long, value_name = "COUNT", default_value = "8", value_parser = value_parser!(u16).range(1..=1024))]
    pub(super) workers: u16,

    /// The size of each worker's cache, as in 500k or 1M. Several, with commas, are compared
    #[arg(long, value_name = "TOKENS", default_value = "1M", value_delimiter = ',', value_parser = parse_tokens)]
    pub(super) cache_tokens: Vec<usize>,

    /// The size of each worker's offload tier in CPU memory. By default it has none
    #[arg(long, value_name = "TOKENS", value_parser = parse_tokens)]
    offload_tokens: Option<usize>,

    /// The policies to compare, with commas. By default all
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    #[arg(value_parser = crate::values::AnyCase(PossibleValuesParser::new(Rule::all().map(Rule::name))).try_map(find_rule))]
    pub(super) policy: Vec<Rule>,

    /// Whether the default policy has its queue. The policy no-queue never has
    #[arg(long, value_name = "SWITCH", default_value = "on", action = clap::ArgAction::Set, value_parser = kvatlas_dispatcher::flags::switch())]
    queue: bool,

    /// The longest that it holds a request
    #[arg(long, value_name = "TIME", default_value = "2m", value_parser = parse_duration)]
    queue_timeout: Duration,

    /// Let requests arrive this many times as fast
    #[arg(long, value_name = "FACTOR", default_value = "1", value_parser = number_in(0.001..=1000.0))]
    pub(super) load: f64,

    /// Put one prefix before this share of the requests
    #[arg(long, value_name = "SHARE", default_value = "0", value_parser = number_in(0.0..=1.0))]
    pub(super) hot_prefix: f64,

    /// The length of that prefix
    #[arg(long, value_name = "TOKENS", default_value = "8192", value_parser = value_parser!(u32).range(..=1 << 20))]
    pub(super) hot_prefix_tokens: u32,

    /// How many replicas of kvatlas take turns. Baselines are always one router
    #[arg(long, value_name = "COUNT", default_value = "1", value_parser = value_parser!(u16).range(1..=64))]
    replicas: u16,

    /// Let those replicas share their leases, as through a --store that takes no time
    #[arg(long)]
    share_leases: bool,

    /// The tokens that one of a trace's hash_ids stands for
    #[arg(long, value_name = "TOKENS", default_value = "512")]
    pub(super) tokens_per_id: NonZeroU32,

    /// The engines' block size. By default that of a trace's ids, and 16 for a capture
    #[arg(long, value_name = "TOKENS", value_parser = value_parser!(u32).range(1..=1 << 16))]
    block_size: Option<u32>,

    /// The length of each reply to a capture's queries, which do not record it
    #[arg(long, value_name = "TOKENS", default_value = "256")]
    pub(super) output_tokens: u32,

    /// The tokens that a worker prefills in a second
    #[arg(long, value_name = "TOKENS", default_value = "7000", value_parser = number_in(1.0..=1e9))]
    prefill_rate: f64,

    /// The tokens that a worker loads from its offload tier in a second
    #[arg(long, value_name = "TOKENS", default_value = "200000", value_parser = number_in(1.0..=1e12))]
    offload_rate: f64,

    /// The most tokens that a worker computes in one step
    #[arg(long, value_name = "TOKENS", default_value = "8192", value_parser = value_parser!(u32).range(16..))]
    step_tokens: u32,

    /// What each token of the decoding requests' contexts adds to the time for an output token
    #[arg(long, value_name = "TIME", default_value = "30ns", value_parser = parse_step)]
    context_token_time: Duration,

    /// The time for each output token
    #[arg(long, value_name = "TIME", default_value = "25ms", value_parser = parse_step)]
    output_token_time: Duration,

    /// The share by which each other request on a worker lengthens that time
    #[arg(long, value_name = "SHARE", default_value = "0", value_parser = number_in(0.0..=1.0))]
    batch_slowdown: f64,

    /// How long an event takes to reach the index
    #[arg(long, value_name = "TIME", default_value = "50ms", value_parser = parse_step)]
    event_delay: Duration,

    /// For tie-breaks and generated traffic
    #[arg(long, value_name = "NUMBER", default_value = "0")]
    pub(super) seed: u64,

    /// Write an HTML report with charts
    #[arg(long, value_name = "FILE")]
    pub(super) report: Option<PathBuf>,

    /// Print the result as JSON
    #[arg(long)]
    pub(super) json: bool,
}

impl Flags {
    pub(super) fn setup(&self, cache_tokens: usize, usual_block_size: NonZeroU32) -> Result<Setup> {
        let block_size = self.block_size.and_then(NonZeroU32::new).unwrap_or(usual_block_size);
        ensure!(
            cache_tokens >= block_size.get() as usize,
            "--cache-tokens is less than one block of {block_size}"
        );
        let count = |count: u16| NonZeroUsize::new(count.into()).unwrap_or(NonZeroUsize::MIN);
        Ok(Setup {
            workers: count(self.workers),
            cache_tokens,
            offload_tokens: self.offload_tokens.unwrap_or(0),
            block_size,
            step_tokens: self.step_tokens as usize,
            offload_tokens_per_second: self.offload_rate,
            context_token_time: self.context_token_time,
            ttft_target: self.ttft_target,
            prefill_tokens_per_second: self.prefill_rate,
            output_token_time: self.output_token_time,
            batch_slowdown: self.batch_slowdown,
            event_delay: self.event_delay,
            queue_timeout: self.queue.then_some(self.queue_timeout),
            replicas: count(self.replicas),
            shares_leases: self.share_leases,
            seed: self.seed,
        })
    }
}

fn find_rule(name: String) -> Result<Rule> {
    Rule::all().find(|rule| rule.name() == name).context("there is no such policy")
}

fn parse_tokens(text: &str) -> Result<usize> {
    let units = [('k', 1e3), ('K', 1e3), ('M', 1e6), ('G', 1e9)];
    let with_unit = units.iter().find_map(|&(unit, factor)| Some((text.strip_suffix(unit)?, factor)));
    let (number, factor) = with_unit.unwrap_or((text, 1.0));
    let tokens = number.parse().ok().map(|number: f64| number * factor);
    let tokens = tokens.filter(|tokens| (1.0..=MAX_CACHE_TOKENS).contains(tokens));
    Ok(tokens.context("it must be a number of tokens from 1 to 1000G, as in 500k or 1M")?.round() as usize)
}

fn parse_duration(text: &str) -> Result<Duration> {
    let duration = humantime::parse_duration(text)?;
    ensure!(!duration.is_zero() && duration <= MAX_DURATION, "it must be above zero, and at most a day");
    Ok(duration)
}

fn parse_step(text: &str) -> Result<Duration> {
    let duration = humantime::parse_duration(text)?;
    ensure!(duration <= MAX_STEP, "it must be at most a minute");
    Ok(duration)
}
