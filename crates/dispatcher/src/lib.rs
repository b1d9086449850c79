//! kvatlas as a library, for a router that is written in Rust.
//!
//! A [`Dispatcher`] follows the KV-cache events of vLLM, SGLang and TensorRT-LLM workers on threads of its own. It
//! says how much of a prompt each worker has cached, and chooses a worker by that and by its load.
//!
//! ```no_run
//! use kvatlas_dispatcher::{Config, Dispatcher, Request};
//!
//! # async fn example() -> Result<(), Box<dyn std::error::Error>> {
//! let config: Config = serde_json::from_str(r#"{"workers": {"a": {"url": "http://engine-0:8000"}}}"#)?;
//! let dispatcher = Dispatcher::start(config).await?;
//! let mut ticket = dispatcher.dispatch(Request::new("MODEL", &[9906, 1917, 11])).await?;
//! // Send the request to `ticket.worker().url()`, and when its first token comes:
//! ticket.first_token();
//! // The load ends when the ticket is dropped.
//! # Ok(())
//! # }
//! ```

mod activity;
mod config;
mod dial_in;
mod dispatcher;
mod follow;
mod leases;
mod probe;
mod readiness;
mod rosters;
mod scope;
mod signals;
mod spans;
mod store;
mod ticket;
mod verify;
mod worker_set;

// The gateway is built on these. They are no interface for other programs.
#[doc(hidden)]
pub mod counters;
#[doc(hidden)]
pub mod dependencies;
#[cfg(feature = "flags")]
#[doc(hidden)]
pub mod flags;
#[doc(hidden)]
pub mod heap;
#[doc(hidden)]
pub mod history;
#[doc(hidden)]
pub mod incidents;
#[doc(hidden)]
pub mod lifecycle;
#[doc(hidden)]
pub mod names;
#[doc(hidden)]
pub mod outage;
#[cfg(feature = "kubernetes")]
#[doc(hidden)]
pub mod pods;
#[doc(hidden)]
pub mod queueing;
#[doc(hidden)]
pub mod registry;
#[doc(hidden)]
pub mod reuse;
#[doc(hidden)]
pub mod runtime;
#[doc(hidden)]
pub mod snapshots;
#[doc(hidden)]
pub mod supervisor;
#[doc(hidden)]
pub mod text;
#[doc(hidden)]
pub mod trace;
#[doc(hidden)]
pub mod waiting;
#[doc(hidden)]
pub mod worker;

pub use config::Config;
pub use dispatcher::{Dispatcher, Error, Request, Score};
pub use ticket::{Leg, Ticket};
#[doc(inline)]
pub use {
    kvatlas_engines::{Engine, WorkerSpec},
    kvatlas_fleet::{State, VerifyMode},
    kvatlas_hash::BackendChoice,
    kvatlas_route::{Policy, Role},
    lifecycle::StartError,
};
