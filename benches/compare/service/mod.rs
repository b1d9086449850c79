//! The services as processes: events over ZMQ in, HTTP answers out.

mod chats;
pub mod cores;
pub mod cost;
mod engines;
pub mod following;
pub mod growth;
mod http;
mod indexer;
pub mod latency;
mod process;
pub mod proxy;
pub mod restarts;
mod routers;
pub mod routing;
pub mod sampling;
pub mod streams;
pub mod turns;
mod vllm;

pub use self::process::Programs;
