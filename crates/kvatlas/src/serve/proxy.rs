//! The proxy's settings.

use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::ArgAction;
use clap::builder::BoolishValueParser;
use kvatlas_engines::transfer::TransferSettings;
use kvatlas_engines::trtllm::Schedule;
use kvatlas_engines::{Engine, WorkerSpec};
use kvatlas_gateway::{ProxySettings, Resume, WarmBy};
use kvatlas_route::{Policy, Role};

use super::workers::Workers;
use crate::values;

#[derive(Debug, clap::Args)]
pub(super) struct ProxyFlags {
    /// Serve the OpenAI routes here, and pass each request to the best worker
    #[arg(long, value_name = "ADDR", value_parser = values::address)]
    proxy_listen: Option<SocketAddr>,

    /// Tell the proxy's clients their predicted hit, which shows how much of another's prompt they have guessed
    #[arg(long, value_name = "BOOL", action = ArgAction::Set, value_parser = BoolishValueParser::new())]
    #[arg(num_args = 0..=1, require_equals = true, default_value = "false", default_missing_value = "true")]
    reveal_hits: bool,

    /// What the proxy does when a worker fails
    #[arg(long, value_name = "LEVEL", default_value = "retry", value_parser = values::choice::<Resume>())]
    resume: Resume,

    /// The most workers that one request is sent to
    #[arg(long, value_name = "COUNT", default_value = "3")]
    max_attempts: NonZeroUsize,

    /// The most further attempts that all requests together may make in a burst
    #[arg(long, value_name = "COUNT", default_value = "1000")]
    retry_budget: NonZeroUsize,

    /// How long a worker has for a whole answer, or for the first token of a stream
    #[arg(long, value_name = "TIME", default_value = "10m", value_parser = values::duration)]
    answer_timeout: Duration,

    /// How long a stream may pause after its first token
    #[arg(long, value_name = "TIME", default_value = "2m", value_parser = values::duration)]
    stall_timeout: Duration,

    /// After each turn, bring its reply to the prefill worker of the next
    #[arg(long, value_name = "BOOL", action = ArgAction::Set, value_parser = BoolishValueParser::new())]
    #[arg(num_args = 0..=1, require_equals = true, default_value = "false", default_missing_value = "true")]
    warm_prefill: bool,

    /// How warming brings a reply to the prefill worker
    #[arg(long, value_name = "WAY", default_value = "request", value_parser = values::choice::<WarmBy>())]
    warm_by: WarmBy,

    /// The order in which TensorRT-LLM's prefill and decode requests are sent
    #[arg(long, value_name = "ORDER", default_value = "context-first", value_parser = values::choice::<Schedule>())]
    trtllm_schedule: Schedule,

    /// The internal_request_auth_key of TensorRT-LLM's workers
    #[arg(long, value_name = "KEY", hide_env_values = true)]
    trtllm_auth_key: Option<String>,
}

impl ProxyFlags {
    pub(super) fn into_settings(self, policy: Policy, workers: &Workers) -> Result<Option<ProxySettings>> {
        let transfers = self.warm_by == WarmBy::Transfer;
        let are_all =
            |is: fn(&WorkerSpec) -> bool| !workers.is_empty() && workers.iter().all(|(_, spec)| is(spec));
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
                self.warm_prefill && policy != Policy::Default,
                "--warm-prefill needs --policy default, since no other sends a turn to its prefix",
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
        Ok(self.proxy_listen.map(|listen| ProxySettings {
            listen,
            reveals_hits: self.reveal_hits,
            resume: self.resume,
            max_attempts: self.max_attempts.get(),
            retry_budget: self.retry_budget.get(),
            answer_timeout: self.answer_timeout,
            stall_timeout: self.stall_timeout,
            warm_by: self.warm_prefill.then_some(self.warm_by),
            transfer: TransferSettings {
                trtllm_schedule: self.trtllm_schedule,
                trtllm_auth_key: self.trtllm_auth_key,
            },
        }))
    }
}
