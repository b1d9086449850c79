//! What kvatlas knows of each engine: how it is discovered and asked, how it reads a request, and how it hands blocks over.
//!
//! Each engine has a module, which implements `Integration`.

// A part of the binary, and no interface for other programs.
#![doc(hidden)]

mod api;
pub mod client;
pub mod discovery;
mod engine;
mod identity;
mod load;
mod models;
pub mod priority;
pub mod scope;
mod sglang;
pub mod spec;
pub mod steering;
pub mod tokenization;
pub mod transfer;
pub mod trtllm;
mod url;
mod vllm;

pub use api::{EngineApi, Miss, RequestError, read_body};
pub use engine::{Engine, LiveState, Quirks};
pub use identity::Identity;
pub use load::{LoadRoute, Reading};
pub use models::{AdapterListing, Listing, ModelList};
pub use spec::{SpecError, WorkerSpec};
pub use url::{HttpUrl, UrlError};
