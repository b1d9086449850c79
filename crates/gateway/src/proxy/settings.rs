//! What the proxy was told. `docs/configuration.md` describes each setting.

use std::time::Duration;

use kvatlas_engines::transfer::TransferSettings;

/// How far the proxy goes when a worker fails.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "kebab-case")]
#[non_exhaustive]
pub enum Resume {
    Off,
    /// Tries another worker while nothing has reached the client.
    Retry,
    /// Also continues a broken stream.
    Tokens,
}

pub struct ProxySettings {
    pub listen: std::net::SocketAddr,
    pub reveals_hits: bool,
    pub resume: Resume,
    pub max_attempts: usize,
    pub retry_budget: usize,
    pub answer_timeout: Duration,
    pub stall_timeout: Duration,
    pub warm_by: Option<WarmBy>,
    pub transfer: TransferSettings,
}

/// How a reply gets to the next turn's prefill worker.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "kebab-case")]
#[non_exhaustive]
pub enum WarmBy {
    /// It computes the reply again.
    Request,
    /// It fetches the reply from the decode worker.
    Transfer,
}
