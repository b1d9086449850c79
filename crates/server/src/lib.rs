//! The service: which workers to follow, how to start warm, the HTTP API and the proxy.

mod api;
mod dial_in;
mod discovery;
mod engine_api;
mod follow;
mod heap;
mod http;
mod poll;
mod probe;
mod proxy;
mod registry;
mod reuse;
mod service;
mod spec;
mod text;
mod token_json;
mod transceiver;
mod url;
mod verify;
mod warm;
mod worker;

pub use poll::{Polled, poll_events};
pub use proxy::{ProxySettings, Resume, Schedule, WarmBy};
pub use service::{Service, Settings, StartError};
pub use spec::{Engine, SpecError, WorkerSpec};
pub use text::TextSettings;
pub use url::{HttpUrl, UrlError};
