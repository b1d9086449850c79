//! The HTTP API, the proxy and the picker, each an adapter of the dispatcher.

// A part of the binary, and no interface for other programs.
#![doc(hidden)]

mod api;
mod body;
mod connection;
mod error;
mod flows;
mod http;
mod intake;
mod memory;
mod picker;
mod proxy;
mod request;
mod service;
mod stored;
mod telemetry;
mod tls;
mod traffic;

pub use proxy::ACCESS_LOG;
pub use service::{Service, Settings, start_dispatcher};
pub use telemetry::Telemetry;
