//! Why a worker's URL does not serve, and since when.

use std::time::Instant;

use kvatlas_engines::RequestError;

#[derive(Clone, Debug)]
pub struct Outage {
    pub kind: OutageKind,
    pub cause: String,
    /// Its kind and its cause may have changed since.
    pub since: Instant,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OutageKind {
    NoAnswer,
    /// Its health check answers with an error.
    Refusing,
    Asleep,
}

impl Outage {
    pub fn new(kind: OutageKind, cause: impl ToString) -> Self {
        Self { kind, cause: cause.to_string(), since: Instant::now() }
    }
}

impl From<RequestError> for Outage {
    fn from(error: RequestError) -> Self {
        Self::new(if error.status.is_some() { OutageKind::Refusing } else { OutageKind::NoAnswer }, error)
    }
}
