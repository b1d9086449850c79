//! The booking of one request on one incarnation of a worker.

use std::fmt;
use std::str::FromStr;
use std::time::Instant;

use serde::{Deserialize, Serialize};

use crate::prediction::PredictionId;

/// Written as 32 hexadecimal digits. No other router, nor this one after a restart, gives the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct LeaseId {
    pub(crate) router: u64,
    pub(crate) number: u64,
}

impl LeaseId {
    /// No other lease of its router has the same.
    pub fn number(self) -> u64 {
        self.number
    }
}

impl fmt::Display for LeaseId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:032x}", u128::from(self.router) << 64 | u128::from(self.number))
    }
}

impl FromStr for LeaseId {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let is_whole = text.len() == 32 && text.bytes().all(|byte| byte.is_ascii_hexdigit());
        let bits = u128::from_str_radix(text, 16).ok().filter(|_| is_whole);
        let bits = bits.ok_or("a lease is 32 hexadecimal digits")?;
        Ok(Self { router: (bits >> 64) as u64, number: bits as u64 })
    }
}

/// How a request ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Ending {
    /// The worker may have computed the prompt, so its events may still be on their way.
    Served,
    /// It has not, so nothing is predicted any longer.
    Failed,
}

/// The tokens of a prompt, and those that the best candidate and the chosen one had cached.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Forecast {
    pub prompt: u32,
    pub available: u32,
    pub chosen: u32,
}

#[derive(Debug)]
pub(crate) struct Lease {
    /// A peer's lease keeps the id that the peer gave it.
    pub(crate) id: LeaseId,
    pub(crate) forecast: Option<Forecast>,
    pub(crate) pool: usize,
    pub(crate) seat: usize,
    pub(crate) incarnation: u64,
    pub(crate) prediction: Option<PredictionId>,
    /// The key of its session.
    pub(crate) session: Option<u64>,
    pub(crate) booked: Instant,
}
