//! The traffic, the fleet and the timing model of a simulation.

use std::num::{NonZeroU32, NonZeroUsize};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::value_parser;
use kvatlas_sim::{HotPrefix, Rule, Setup, Workload};

use crate::values::number_in;

pub(super) const MAX_WORKERS: usize = 1024;
/// As `serve` has by default.
pub(super) const QUEUE_TIMEOUT: Duration = Duration::from_secs(120);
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

    /// A fleet meets the target if the first tokens of this share of the turns come in time
    #[arg(long, value_name = "SHARE", default_value = "0.9", value_parser = number_in(0.01..=1.0))]
    pub(super) target_share: f64,

    /// The model whose requests and workers are taken from a capture. By default the one with the most requests
    #[arg(long, value_name = "NAME", conflicts_with_all = ["workload", "users"])]
    pub(super) model: Option<String>,

    /// How many workers there are. Several counts, with commas, are compared [default: a capture's, or 8]
    #[arg(long, value_name = "COUNT", value_delimiter = ',', value_parser = value_parser!(u16).range(1..=MAX_WORKERS as i64))]
    pub(super) workers: Vec<u16>,

    /// The size of each worker's cache, as in 500k or 1M. Several, with commas, are compared [default: a capture's, or 1M]
    #[arg(long, value_name = "TOKENS", value_delimiter = ',', value_parser = parse_tokens)]
    pub(super) cache_tokens: Vec<usize>,

    /// The size of each worker's offload tier in CPU memory [default: a capture's, or none]
    #[arg(long, value_name = "TOKENS", value_parser = parse_tokens)]
    offload_tokens: Option<usize>,

    /// The policies to compare, with commas. By default all
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    #[arg(value_parser = crate::values::AnyCase(PossibleValuesParser::new(Rule::all().map(Rule::name))).try_map(find_rule))]
    pub(super) policy: Vec<Rule>,

    /// Whether the default policy has its queue. The policy no-queue never has
    #[arg(long, value_name = "SWITCH", default_value = "on", action = clap::ArgAction::Set, value_parser = kvatlas_dispatcher::flags::switch())]
    queue: bool,

    /// The longest that it holds a request [default: a capture's, or 2m]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    queue_timeout: Option<Duration>,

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

    /// The engines' block size. By default a capture's, or that of a trace's ids
    #[arg(long, value_name = "TOKENS", value_parser = value_parser!(u32).range(1..=1 << 16))]
    block_size: Option<u32>,

    /// The length of each reply that a capture has not recorded
    #[arg(long, value_name = "TOKENS", default_value = "256")]
    pub(super) output_tokens: u32,

    /// The tokens that a worker prefills in a second [default: a capture's, or 7000]
    #[arg(long, value_name = "TOKENS", value_parser = number_in(1.0..=1e9))]
    prefill_rate: Option<f64>,

    /// The tokens that a worker loads from its offload tier in a second
    #[arg(long, value_name = "TOKENS", default_value = "200000", value_parser = number_in(1.0..=1e12))]
    offload_rate: f64,

    /// The most tokens that a worker computes in one step [default: a capture's, or 8192]
    #[arg(long, value_name = "TOKENS", value_parser = value_parser!(u32).range(16..))]
    step_tokens: Option<u32>,

    /// What each token of the decoding requests' contexts adds to the time for an output token [default: 30ns, or none if a capture tells that time]
    #[arg(long, value_name = "TIME", value_parser = parse_step)]
    context_token_time: Option<Duration>,

    /// The time for each output token [default: a capture's, or 25ms]
    #[arg(long, value_name = "TIME", value_parser = parse_step)]
    output_token_time: Option<Duration>,

    /// The share by which each other request on a worker lengthens that time [default: a capture's, or 0]
    #[arg(long, value_name = "SHARE", value_parser = number_in(0.0..=1.0))]
    batch_slowdown: Option<f64>,

    /// How long an event takes to reach the index
    #[arg(long, value_name = "TIME", default_value = "50ms", value_parser = parse_step)]
    event_delay: Duration,

    /// For tie-breaks and generated traffic
    #[arg(long, value_name = "NUMBER", default_value = "0")]
    pub(super) seed: u64,

    /// Write an HTML report, with the smallest fleet that meets the target and with charts
    #[arg(long, value_name = "FILE")]
    pub(super) report: Option<PathBuf>,

    /// Print the result as JSON
    #[arg(long)]
    pub(super) json: bool,
}

impl Flags {
    /// For what neither a flag nor a capture says.
    pub(super) fn usual_setup(&self, block_size: NonZeroU32) -> Setup {
        Setup {
            workers: count(8),
            cache_tokens: 1_000_000,
            offload_tokens: 0,
            block_size,
            step_tokens: 8192,
            prefill_tokens_per_second: 7000.0,
            offload_tokens_per_second: self.offload_rate,
            output_token_time: Duration::from_millis(25),
            context_token_time: Duration::from_nanos(30),
            batch_slowdown: 0.0,
            event_delay: self.event_delay,
            queue_timeout: Some(QUEUE_TIMEOUT),
            replicas: NonZeroUsize::MIN,
            shares_leases: false,
            ttft_target: self.ttft_target,
            seed: self.seed,
        }
    }

    /// `base` with what the flags change, for each of their sizes of a fleet.
    pub(super) fn setups(&self, base: Setup) -> Result<Vec<Setup>> {
        let base = Setup {
            offload_tokens: self.offload_tokens.unwrap_or(base.offload_tokens),
            block_size: self.block_size.and_then(NonZeroU32::new).unwrap_or(base.block_size),
            step_tokens: self.step_tokens.map_or(base.step_tokens, |it| it as usize),
            prefill_tokens_per_second: self.prefill_rate.unwrap_or(base.prefill_tokens_per_second),
            output_token_time: self.output_token_time.unwrap_or(base.output_token_time),
            context_token_time: self.context_token_time.unwrap_or(base.context_token_time),
            batch_slowdown: self.batch_slowdown.unwrap_or(base.batch_slowdown),
            queue_timeout: self.queue_timeout.or(base.queue_timeout).filter(|_| self.queue),
            replicas: count(self.replicas),
            shares_leases: self.share_leases,
            ..base
        };
        let workers = or_else(self.workers.iter().copied().map(count).collect(), base.workers);
        let mut setups = Vec::new();
        for cache_tokens in or_else(self.cache_tokens.clone(), base.cache_tokens) {
            let size = base.block_size;
            ensure!(cache_tokens >= size.get() as usize, "--cache-tokens is less than one block of {size}");
            setups.extend(workers.iter().map(|&workers| Setup { workers, cache_tokens, ..base }));
        }
        Ok(setups)
    }

    pub(super) fn hot_prefix(&self) -> Option<HotPrefix> {
        (self.hot_prefix > 0.0).then(|| HotPrefix::new(self.hot_prefix_tokens as usize, self.hot_prefix))
    }
}

fn count(count: u16) -> NonZeroUsize {
    NonZeroUsize::new(count.into()).unwrap_or(NonZeroUsize::MIN)
}

fn or_else<T>(given: Vec<T>, usual: T) -> Vec<T> {
    if given.is_empty() { vec![usual] } else { given }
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
