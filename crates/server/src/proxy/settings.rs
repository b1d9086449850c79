//! What the proxy was told. `docs/configuration.md` describes each setting.

use std::str::FromStr;
use std::time::Duration;

/// How far the proxy goes when a worker fails.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Resume {
    Off,
    /// Tries another worker while nothing has reached the client.
    Retry,
    /// Also continues a broken stream.
    Tokens,
}

impl FromStr for Resume {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        match name {
            "off" => Ok(Self::Off),
            "retry" => Ok(Self::Retry),
            "tokens" => Ok(Self::Tokens),
            _ => Err("it must be off, retry or tokens"),
        }
    }
}

pub struct ProxySettings {
    pub listen: std::net::SocketAddr,
    pub resume: Resume,
    pub max_attempts: usize,
    pub retry_budget: usize,
    pub answer_timeout: Duration,
    pub stall_timeout: Duration,
    pub warm_by: Option<WarmBy>,
    pub trtllm_schedule: Schedule,
    pub trtllm_auth_key: Option<String>,
}

/// How a reply gets to the next turn's prefill worker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum WarmBy {
    /// It computes the reply again.
    Request,
    /// It fetches the reply from the decode worker.
    Transfer,
}

impl FromStr for WarmBy {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        match name {
            "request" => Ok(Self::Request),
            "transfer" => Ok(Self::Transfer),
            _ => Err("it must be request or transfer"),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Schedule {
    ContextFirst,
    GenerationFirst,
}

impl FromStr for Schedule {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        match name {
            "context-first" => Ok(Self::ContextFirst),
            "generation-first" => Ok(Self::GenerationFirst),
            _ => Err("it must be context-first or generation-first"),
        }
    }
}
