//! The services as processes: events over libzmq in, HTTP answers out.

pub mod cost;
mod engines;
pub mod growth;
mod http;
pub mod latency;
mod process;
pub mod proxy;
pub mod routing;
pub mod sampling;

pub use self::process::Programs;
