//! What a dispatcher is told.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::num::NonZeroUsize;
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

use crate::pods::PodSettings;

/// A dispatcher's settings. Start from [`Config::default`], or deserialize one in which every key is optional.
/// A time is written like `30s`, and an unknown key is an error.
#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Config {
    /// The workers, by their names.
    pub workers: BTreeMap<String, WorkerSpec>,
    /// Where engines may dial in.
    #[serde(deserialize_with = "each_parsed")]
    pub events_listen: Vec<Endpoint>,
    /// How a worker is chosen.
    #[serde(deserialize_with = "by_name")]
    pub policy: Policy,
    /// Pair only prefill and decode workers whose known factors agree.
    pub enforce_handshake_compat: bool,
    /// How long a lease that is never released counts as load.
    #[serde(deserialize_with = "time")]
    pub lease_timeout: Duration,
    /// How often engines are asked for their load while requests are routed.
    #[serde(deserialize_with = "time")]
    pub load_interval: Duration,
    /// A folder or a Hugging Face name for each model that does not use its own tokenizer.
    pub tokenizers: BTreeMap<String, String>,
    /// How long a request waits for its tokens.
    #[serde(deserialize_with = "time")]
    pub tokenize_timeout: Duration,
    /// Threads for tokenizing.
    pub threads: NonZeroUsize,
    /// A Valkey or Redis, through which replicas share their leases.
    pub store: Option<String>,
    /// The channel that those replicas use.
    pub store_channel: String,
    /// A capture to write. It holds prompts.
    pub record: Option<PathBuf>,
    /// A folder in which to keep a snapshot, and to start from.
    pub state_dir: Option<PathBuf>,
    /// The time between two snapshots.
    #[serde(deserialize_with = "time")]
    pub snapshot_interval: Duration,
    /// Other replicas to start from.
    #[serde(deserialize_with = "each_parsed")]
    pub peers: Vec<HttpUrl>,
    /// How long all peers together may take.
    #[serde(deserialize_with = "time")]
    pub peer_timeout: Duration,
    /// The secret that the replicas share.
    pub token: Option<String>,
    /// The most bytes that all blocks may take.
    pub memory_limit: usize,
    /// The most blocks that one stream's tier may have if it announces no evictions.
    pub silent_tier_blocks: usize,
    /// The longest that a block counts in such a tier.
    #[serde(deserialize_with = "time")]
    pub silent_tier_age: Duration,
    /// How long an unreachable stream keeps its blocks.
    #[serde(deserialize_with = "time")]
    pub forget_after: Duration,
    /// Which of the engines' block hashes are checked.
    #[serde(deserialize_with = "by_name")]
    pub verify: VerifyMode,
    /// Where they are checked.
    #[serde(deserialize_with = "by_name")]
    pub hash_backend: BackendChoice,
    /// Values of `PYTHONHASHSEED` to try for every worker.
    pub hash_seeds: Vec<String>,
    #[doc(hidden)]
    #[serde(skip)]
    pub rotation: Rotation,
    #[doc(hidden)]
    #[serde(skip)]
    pub pods: Option<PodSettings>,
}

impl Default for Config {
    fn default() -> Self {
        let (limits, cores) =
            (Limits::default(), std::thread::available_parallelism().map_or(1, NonZeroUsize::get));
        Self {
            workers: BTreeMap::new(),
            events_listen: Vec::new(),
            policy: Policy::Default,
            enforce_handshake_compat: true,
            lease_timeout: Duration::from_mins(10),
            load_interval: Duration::from_millis(500),
            tokenizers: BTreeMap::new(),
            tokenize_timeout: Duration::from_secs(1),
            threads: NonZeroUsize::new((cores / 2).min(4)).unwrap_or(NonZeroUsize::MIN),
            store: None,
            store_channel: "kvatlas".into(),
            record: None,
            state_dir: None,
            snapshot_interval: Duration::from_secs(30),
            peers: Vec::new(),
            peer_timeout: Duration::from_secs(30),
            token: None,
            memory_limit: limits.memory_bytes,
            silent_tier_blocks: limits.silent_tier_blocks,
            silent_tier_age: limits.silent_tier_age,
            forget_after: limits.forget_after,
            verify: VerifyMode::Sampled,
            hash_backend: BackendChoice::Auto,
            hash_seeds: Vec::new(),
            rotation: Rotation { bytes: 1 << 30, keep: None },
            pods: None,
        }
    }
}

fn each_parsed<'de, D: Deserializer<'de>, T: FromStr<Err: Display>>(from: D) -> Result<Vec<T>, D::Error> {
    Vec::<String>::deserialize(from)?.iter().map(|text| text.parse().map_err(de::Error::custom)).collect()
}

fn by_name<'de, D: Deserializer<'de>, T: FromStr + strum::VariantNames>(from: D) -> Result<T, D::Error> {
    let name = String::deserialize(from)?.to_ascii_lowercase();
    name.parse().map_err(|_| de::Error::unknown_variant(&name, T::VARIANTS))
}

fn time<'de, D: Deserializer<'de>>(from: D) -> Result<Duration, D::Error> {
    humantime::parse_duration(&String::deserialize(from)?).map_err(de::Error::custom)
}
