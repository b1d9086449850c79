//! The service: which workers to follow, how to start warm, the HTTP API, the proxy and the picker.

// A part of the binary, and no interface for other programs.
#![doc(hidden)]

mod api;
mod body;
mod counters;
mod dependencies;
mod dial_in;
mod discovery;
mod engine_api;
mod error;
mod follow;
mod gist;
mod heap;
mod history;
mod http;
mod leg;
mod picker;
mod pods;
mod poll;
mod probe;
mod proxy;
mod readiness;
mod recording;
mod registry;
mod reuse;
mod roster;
mod scope;
mod service;
mod spec;
mod steering;
mod store;
mod supervisor;
mod text;
mod token_json;
mod transceiver;
mod url;
mod verify;
mod warm;
mod worker;

pub use picker::{BodyMode, PickerSettings};
pub use pods::PodSettings;
pub use poll::{Polled, poll_events};
pub use proxy::{ProxySettings, Resume, Schedule, WarmBy};
pub use service::{Service, Settings, StartError};
pub use spec::{Engine, SpecError, WorkerSpec};
pub use store::StoreSettings;
pub use text::TextSettings;
pub use url::{HttpUrl, UrlError};
