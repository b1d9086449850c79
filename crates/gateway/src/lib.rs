//! The HTTP API, the proxy and the picker, each an adapter of the dispatcher.

// A part of the binary, and no interface for other programs.
#![doc(hidden)]

mod api;
mod body;
mod error;
mod http;
mod picker;
mod proxy;
mod request;
mod service;

pub use service::{Service, Settings, start_dispatcher};
