//! What the proxy is told.

use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use kvatlas_dispatcher::{Config, Engine, Policy, Role, WorkerSpec, flags};
use kvatlas_engines::transfer::TransferSettings;
use kvatlas_engines::trtllm::Schedule;

#[derive(clap::Args)]
pub(crate) struct ProxySettings {
    /// Serve the engines' inference routes here, and pass each request to the best worker
    #[arg(long, value_name = "ADDR", value_parser = flags::address)]
    pub(crate) proxy_listen: Option<SocketAddr>,

    /// A PEM certificate chain, with which the proxy speaks TLS
    #[arg(long, value_name = "FILE")]
    pub(crate) proxy_tls_cert: Option<PathBuf>,

    /// The PEM key of the proxy's certificate
    #[arg(long, value_name = "FILE")]
    pub(crate) proxy_tls_key: Option<PathBuf>,

    /// A TOML file with the API keys that the proxy requires, each with its tenant. It may change
    #[arg(long, value_name = "FILE")]
    pub(super) proxy_keys: Option<PathBuf>,

    /// Log a line for each of the proxy's requests, without its prompt
    #[arg(long, value_name = "BOOL", default_value = "false")]
    pub(super) access_log: bool,

    /// Tell the proxy's clients their predicted hit, which shows how much of another's prompt they have guessed
    #[arg(long, value_name = "BOOL", default_value = "false")]
    pub(super) reveal_hits: bool,

    /// What the proxy does when a worker fails
    #[arg(long, value_name = "LEVEL", default_value = "retry", value_parser = flags::choice::<Resume>())]
    pub(super) resume: Resume,

    /// The most workers that one request is sent to
    #[arg(long, value_name = "COUNT", default_value = "3")]
    pub(super) max_attempts: NonZeroUsize,

    /// The most further attempts that all requests together may make in a burst, besides one for every five recent answers
    #[arg(long, value_name = "COUNT", default_value = "1000", value_parser = clap::value_parser!(u32).range(1..=1 << 24))]
    pub(super) retry_budget: u32,

    /// How long a worker has for the first token of a stream, or may show no progress on a whole answer
    #[arg(long, value_name = "TIME", default_value = "10m", value_parser = flags::duration)]
    pub(super) answer_timeout: Duration,

    /// How long a stream may pause after its first token
    #[arg(long, value_name = "TIME", default_value = "2m", value_parser = flags::duration)]
    pub(super) stall_timeout: Duration,

    /// After each turn, bring its reply to the prefill worker of the next
    #[arg(long, value_name = "BOOL", default_value = "false")]
    pub(super) warm_prefill: bool,

    /// How warming brings a reply to the prefill worker
    #[arg(long, value_name = "WAY", default_value = "request", value_parser = flags::choice::<WarmBy>())]
    pub(super) warm_by: WarmBy,

    /// The order in which TensorRT-LLM's prefill and decode requests are sent
    #[arg(long, value_name = "ORDER", default_value = "context-first", value_parser = flags::choice::<Schedule>())]
    pub(super) trtllm_schedule: Schedule,

    /// The internal_request_auth_key of TensorRT-LLM's workers
    #[arg(long, value_name = "KEY", hide_env_values = true)]
    pub(super) trtllm_auth_key: Option<String>,
}

impl ProxySettings {
    pub(super) fn warming(&self) -> Option<WarmBy> {
        self.warm_prefill.then_some(self.warm_by)
    }

    pub(super) fn transfer(&self) -> TransferSettings<'_> {
        TransferSettings {
            trtllm_schedule: self.trtllm_schedule,
            trtllm_auth_key: self.trtllm_auth_key.as_deref(),
        }
    }

    pub(crate) fn check(&self, config: &Config) -> Result<()> {
        let transfers = self.warm_by == WarmBy::Transfer;
        let are_all =
            |is: fn(&WorkerSpec) -> bool| !config.workers.is_empty() && config.workers.values().all(is);
        for (does_nothing, why) in [
            (
                self.warm_prefill && are_all(|it| it.role == Some(Role::Both)),
                "--warm-prefill needs workers with the roles prefill and decode",
            ),
            (
                transfers && are_all(|it| it.engine == Some(Engine::Sglang)),
                "SGLang cannot transfer a reply back; use --warm-by request",
            ),
            (
                self.warm_prefill && self.proxy_listen.is_none(),
                "--warm-prefill needs --proxy-listen, since only the proxy sees replies",
            ),
            (
                self.warm_prefill && config.policy != Policy::Default,
                "--warm-prefill needs --policy default, since no other sends a turn to its prefix",
            ),
            (
                self.proxy_listen.is_none()
                    && (self.access_log || self.proxy_keys.is_some() || self.proxy_tls_cert.is_some()),
                "--proxy-keys, --proxy-tls-cert and --access-log need --proxy-listen",
            ),
            (transfers && !self.warm_prefill, "--warm-by transfer needs --warm-prefill"),
            (
                transfers && self.trtllm_schedule == Schedule::GenerationFirst,
                "--warm-by transfer needs TensorRT-LLM's C++ runtime, and generation-first its Python one; use --warm-by request",
            ),
        ] {
            ensure!(!does_nothing, why);
        }
        ensure!(
            self.proxy_listen.is_some() || self.resume != Resume::Tokens,
            "--resume tokens needs --proxy-listen"
        );
        Ok(())
    }
}

/// How far the proxy goes when a worker fails.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "kebab-case")]
pub(super) enum Resume {
    Off,
    /// Tries another worker while nothing has reached the client.
    Retry,
    /// Also continues a broken stream.
    Tokens,
}

/// How a reply gets to the next turn's prefill worker.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "kebab-case")]
pub(super) enum WarmBy {
    /// It computes the reply again.
    Request,
    /// It fetches the reply from the decode worker.
    Transfer,
}
