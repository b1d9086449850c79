//! What a dispatcher is told.

use std::collections::BTreeMap;
use std::num::{NonZeroU16, NonZeroUsize};
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use kvatlas_capture::Rotation;
use kvatlas_engines::{HttpUrl, WorkerSpec};
use kvatlas_fleet::{Limits, VerifyMode};
use kvatlas_hash::BackendChoice;
use kvatlas_route::Policy;
use kvatlas_stream::Endpoint;
use serde::{Deserialize, Deserializer, de};

#[cfg(feature = "flags")]
use crate::flags::{choice, duration, size, switch, time};

pub(crate) const MAX_TIME: Duration = Duration::from_hours(365 * 24);
pub(crate) const QUEUE_LIMIT: usize = 2048;
const MAX_THREADS: usize = 256;

/// A dispatcher's settings. Start from [`Config::default`], or deserialize one in which every key is optional.
/// A time is written like `30s`, and an unknown key is an error.
#[derive(Deserialize)]
#[cfg_attr(feature = "flags", derive(clap::Args))]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Config {
    /// The workers, by their names
    #[cfg_attr(feature = "flags", arg(skip))]
    pub workers: BTreeMap<String, WorkerSpec>,
    /// Where engines may dial in
    #[cfg_attr(feature = "flags", arg(skip))]
    pub events_listen: Vec<Endpoint>,
    /// How a worker is chosen
    #[serde(deserialize_with = "by_name")]
    #[cfg_attr(feature = "flags", arg(long, value_name = "NAME", default_value = "default", value_parser = choice::<Policy>()))]
    pub policy: Policy,
    /// Hold requests while their workers are busy, or while they would evict sessions under way. By default on, with the default policy
    #[cfg_attr(feature = "flags", arg(long, value_name = "SWITCH", value_parser = switch()))]
    pub queue: Option<bool>,
    /// The longest that a request to the proxy or the picker is held
    #[serde(with = "humantime_serde")]
    #[cfg_attr(feature = "flags", arg(long, value_name = "TIME", default_value = time(Config::default().queue_timeout), value_parser = duration))]
    pub queue_timeout: Duration,
    /// The most requests that are held. By default 2048, or a sixth of the limit on open files if that is less
    #[cfg_attr(feature = "flags", arg(long, value_name = "COUNT"))]
    pub queue_limit: Option<usize>,
    /// Pair only prefill and decode workers whose known factors agree
    #[cfg_attr(feature = "flags", arg(long, value_name = "BOOL", default_value = "true"))]
    pub enforce_handshake_compat: bool,
    /// How long a lease that is never released counts as load
    #[serde(with = "humantime_serde")]
    #[cfg_attr(feature = "flags", arg(long, value_name = "TIME", default_value = time(Config::default().lease_timeout), value_parser = duration))]
    pub lease_timeout: Duration,
    /// How often engines are asked for their load while requests are routed
    #[serde(with = "humantime_serde")]
    #[cfg_attr(feature = "flags", arg(long, value_name = "TIME", default_value = time(Config::default().load_interval), value_parser = duration))]
    pub load_interval: Duration,
    /// A folder or a Hugging Face name for each model that does not use its own tokenizer
    #[cfg_attr(feature = "flags", arg(skip))]
    pub tokenizers: BTreeMap<String, String>,
    /// How long a request waits for its tokens before it is routed without them
    #[serde(with = "humantime_serde")]
    #[cfg_attr(feature = "flags", arg(long, value_name = "TIME", default_value = time(Config::default().tokenize_timeout), value_parser = duration))]
    pub tokenize_timeout: Duration,
    /// Compare token ids with an engine's, and have an engine tokenize what kvatlas cannot
    #[cfg_attr(feature = "flags", arg(long, value_name = "SWITCH", default_value = "on", action = clap::ArgAction::Set, value_parser = switch()))]
    pub engine_tokenize: bool,
    /// Threads for each of the API, the proxy, the picker and tokenizing. By default half of the cores, from 1 to 4
    #[cfg_attr(feature = "flags", arg(long, value_name = "COUNT"))]
    pub threads: Option<NonZeroU16>,
    /// Threads that read the engines' events. By default one for each core, and at most 4
    #[cfg_attr(feature = "flags", arg(long, value_name = "COUNT"))]
    pub ingest_threads: Option<NonZeroU16>,
    /// Share leases, predictions and registrations with other replicas through this Valkey or Redis
    #[cfg_attr(feature = "flags", arg(long, value_name = "URL", hide_env_values = true))]
    pub store: Option<String>,
    /// A Sentinel's URL. The host in the store's URL is then the name of its master. Repeatable
    #[cfg_attr(
        feature = "flags",
        arg(long, value_name = "URL", value_delimiter = ',', hide_env_values = true)
    )]
    pub store_sentinel: Vec<String>,
    /// The channel of the store that the replicas use
    #[cfg_attr(feature = "flags", arg(long, value_name = "NAME", default_value = Config::default().store_channel))]
    pub store_channel: String,
    /// Pass the workers that are registered over the API to the other replicas of the store, and take theirs
    #[cfg_attr(feature = "flags", arg(long, value_name = "BOOL", default_value = "true"))]
    pub share_registrations: bool,
    /// Write events, queries and decisions to this capture, which then holds prompts
    #[cfg_attr(feature = "flags", arg(long, value_name = "FILE"))]
    pub record: Option<PathBuf>,
    /// Keep a snapshot here, and start from it
    #[cfg_attr(feature = "flags", arg(long, value_name = "DIR"))]
    pub state_dir: Option<PathBuf>,
    /// The time between two snapshots
    #[serde(with = "humantime_serde")]
    #[cfg_attr(feature = "flags", arg(long, value_name = "TIME", default_value = time(Config::default().snapshot_interval), value_parser = duration))]
    pub snapshot_interval: Duration,
    /// Other replicas to start from
    #[cfg_attr(feature = "flags", arg(skip))]
    pub peers: Vec<HttpUrl>,
    /// How long a warm start may wait for all peers together
    #[serde(with = "humantime_serde")]
    #[cfg_attr(feature = "flags", arg(long, value_name = "TIME", default_value = time(Config::default().peer_timeout), value_parser = duration))]
    pub peer_timeout: Duration,
    /// The bearer token that callers must send, and that is sent to peers
    #[cfg_attr(feature = "flags", arg(long, hide_env_values = true))]
    pub token: Option<String>,
    /// The engines' API key, with which they are asked for their models and load
    #[cfg_attr(feature = "flags", arg(long, value_name = "KEY", hide_env_values = true))]
    pub engine_key: Option<String>,
    /// PEM certificates that are trusted for https:// workers and peers, besides the system's
    #[cfg_attr(feature = "flags", arg(long, value_name = "FILE"))]
    pub ca_file: Option<PathBuf>,
    /// The most that all blocks and the verifier's table may take. Past it the coldest blocks are dropped. By default 1GiB, or half of the container's memory if that is less
    #[cfg_attr(feature = "flags", arg(long, value_name = "SIZE", value_parser = size))]
    pub memory_limit: Option<usize>,
    /// The most blocks that one stream's tier may have if it announces no evictions
    #[cfg_attr(feature = "flags", arg(long, value_name = "COUNT", default_value_t = Config::default().silent_tier_blocks))]
    pub silent_tier_blocks: NonZeroUsize,
    /// The longest that a block counts in a tier that announces no evictions
    #[serde(with = "humantime_serde")]
    #[cfg_attr(feature = "flags", arg(long, value_name = "TIME", default_value = time(Config::default().silent_tier_age), value_parser = duration))]
    pub silent_tier_age: Duration,
    /// How long an unreachable stream keeps its blocks
    #[serde(with = "humantime_serde")]
    #[cfg_attr(feature = "flags", arg(long, value_name = "TIME", default_value = time(Config::default().forget_after), value_parser = duration))]
    pub forget_after: Duration,
    /// Check the engines' block hashes
    #[serde(deserialize_with = "by_name")]
    #[cfg_attr(feature = "flags", arg(long, value_name = "MODE", default_value = "sampled", value_parser = choice::<VerifyMode>()))]
    pub verify: VerifyMode,
    /// Where the engines' block hashes are checked
    #[serde(deserialize_with = "by_name")]
    #[cfg_attr(feature = "flags", arg(long, value_name = "BACKEND", default_value = "auto", value_parser = choice::<BackendChoice>()))]
    pub hash_backend: BackendChoice,
    /// A PYTHONHASHSEED to try for every worker. Repeatable
    #[cfg_attr(feature = "flags", arg(long, value_name = "SEED", value_delimiter = ','))]
    pub hash_seed: Vec<String>,
    #[doc(hidden)]
    #[serde(skip)]
    #[cfg_attr(feature = "flags", arg(skip = Config::default().queue_bytes))]
    pub queue_bytes: usize,
    #[doc(hidden)]
    #[serde(skip)]
    #[cfg_attr(feature = "flags", arg(skip = Config::default().rotation))]
    pub rotation: Rotation,
    #[doc(hidden)]
    #[serde(skip)]
    #[cfg(feature = "kubernetes")]
    #[cfg_attr(feature = "flags", arg(skip))]
    pub pods: Option<crate::pods::PodSettings>,
}

impl Default for Config {
    fn default() -> Self {
        let limits = Limits::default();
        Self {
            workers: BTreeMap::new(),
            events_listen: Vec::new(),
            policy: Policy::Default,
            queue: None,
            queue_timeout: Duration::from_mins(2),
            queue_limit: None,
            queue_bytes: usize::MAX,
            enforce_handshake_compat: true,
            lease_timeout: Duration::from_mins(10),
            load_interval: Duration::from_millis(500),
            tokenizers: BTreeMap::new(),
            tokenize_timeout: Duration::from_secs(1),
            engine_tokenize: true,
            threads: None,
            ingest_threads: None,
            store: None,
            store_sentinel: Vec::new(),
            store_channel: "kvatlas".into(),
            share_registrations: true,
            record: None,
            state_dir: None,
            snapshot_interval: Duration::from_secs(30),
            peers: Vec::new(),
            peer_timeout: Duration::from_secs(30),
            token: None,
            engine_key: None,
            ca_file: None,
            memory_limit: None,
            silent_tier_blocks: NonZeroUsize::new(limits.silent_tier_blocks).unwrap_or(NonZeroUsize::MIN),
            silent_tier_age: limits.silent_tier_age,
            forget_after: limits.forget_after,
            verify: VerifyMode::Sampled,
            hash_backend: BackendChoice::Auto,
            hash_seed: Vec::new(),
            rotation: Rotation { bytes: 1 << 30, keep: None },
            #[cfg(feature = "kubernetes")]
            pods: None,
        }
    }
}

impl Config {
    #[doc(hidden)]
    pub fn thread_count(&self) -> usize {
        self.threads.map_or((cores() / 2).clamp(1, 4), |given| given.get().into())
    }

    pub(crate) fn ingest_thread_count(&self) -> usize {
        self.ingest_threads.map_or(cores().min(4), |given| given.get().into())
    }

    #[doc(hidden)]
    pub fn has_queue(&self) -> bool {
        self.queue.unwrap_or(self.policy == Policy::Default)
    }

    /// The error has the setting, and what is wrong with it.
    pub(crate) fn check(&self) -> Result<(), (&'static str, String)> {
        let times = [
            ("queue_timeout", self.queue_timeout),
            ("lease_timeout", self.lease_timeout),
            ("load_interval", self.load_interval),
            ("tokenize_timeout", self.tokenize_timeout),
            ("snapshot_interval", self.snapshot_interval),
            ("peer_timeout", self.peer_timeout),
            ("silent_tier_age", self.silent_tier_age),
            ("forget_after", self.forget_after),
        ];
        match times.into_iter().find(|&(_, time)| time.is_zero() || time > MAX_TIME) {
            Some((setting, _)) => Err((setting, "it must be above zero, and at most 365 days".into())),
            None if self.thread_count() > MAX_THREADS => {
                Err(("threads", format!("it must be at most {MAX_THREADS}")))
            }
            None if self.ingest_thread_count() > MAX_THREADS => {
                Err(("ingest_threads", format!("it must be at most {MAX_THREADS}")))
            }
            None if self.store.is_none() && !self.store_sentinel.is_empty() => Err((
                "store_sentinel",
                "it needs a store like redis://MASTER, with the name of the master".into(),
            )),
            None if self.has_queue() && self.policy != Policy::Default => Err((
                "queue",
                format!("the policy {} has no queue; only the default one has", self.policy.name()),
            )),
            None => Ok(()),
        }
    }
}

fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, NonZeroUsize::get)
}

fn by_name<'de, D: Deserializer<'de>, T: FromStr + strum::VariantNames>(from: D) -> Result<T, D::Error> {
    let name = String::deserialize(from)?.to_ascii_lowercase();
    name.parse().map_err(|_| de::Error::unknown_variant(&name, T::VARIANTS))
}
