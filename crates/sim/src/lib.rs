//! Engines and traffic that need no model.

mod chat;
mod engine;
mod pool;

pub use chat::{Chats, Turn};
pub use engine::Engine;
pub use pool::BlockPool;
