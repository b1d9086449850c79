//! The proxy's settings.

use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::time::Duration;

use anyhow::{Result, ensure};
use kvatlas_server::{ProxySettings, Resume};

use crate::values;

#[derive(Debug, clap::Args)]
pub(super) struct ProxyFlags {
    /// Serve the OpenAI routes here, and pass each request to the best worker
    #[arg(long, value_name = "ADDR")]
    proxy_listen: Option<SocketAddr>,

    /// What the proxy does when a worker fails: off, retry or tokens
    #[arg(long, value_name = "LEVEL", default_value = "retry")]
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

    /// How long a stream may pause after that
    #[arg(long, value_name = "TIME", default_value = "2m", value_parser = values::duration)]
    stall_timeout: Duration,

    /// How long the proxy's requests may go on after SIGTERM
    #[arg(long, value_name = "TIME", default_value = "20s", value_parser = values::duration)]
    drain_timeout: Duration,
}

impl ProxyFlags {
    pub(super) fn into_settings(self) -> Result<Option<ProxySettings>> {
        ensure!(
            self.proxy_listen.is_some() || self.resume != Resume::Tokens,
            "--resume tokens needs --proxy-listen"
        );
        Ok(self.proxy_listen.map(|listen| ProxySettings {
            listen,
            resume: self.resume,
            max_attempts: self.max_attempts.get(),
            retry_budget: self.retry_budget.get(),
            answer_timeout: self.answer_timeout,
            stall_timeout: self.stall_timeout,
            drain_timeout: self.drain_timeout,
        }))
    }
}
