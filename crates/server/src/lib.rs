//! The service: which workers to follow, how to start warm, and the HTTP API.

mod api;
mod dial_in;
mod discovery;
mod engine_api;
mod follow;
mod heap;
mod http;
mod probe;
mod registry;
mod service;
mod spec;
mod url;
mod verify;
mod warm;
mod worker;

pub use service::{Service, Settings, StartError};
pub use spec::{SpecError, WorkerSpec};
pub use url::{HttpUrl, UrlError};
