//! Engines, traffic and whole fleets that need no model.

// A part of the binary, and no interface for other programs.
#![doc(hidden)]

mod arrival;
mod chat;
mod engine;
mod pool;
mod script;
mod simulation;
mod users;
mod workload;

pub use arrival::{Arrival, HotPrefix, MAX_PROMPT_TOKENS};
pub use chat::{Chats, Turn};
pub use engine::Engine;
pub use pool::BlockPool;
pub use script::{Script, ScriptBuilder};
pub use simulation::{Outcome, Pooled, Rule, Setup, Simulation};
pub use users::{Crowd, Sessions};
pub use workload::Workload;
