//! The engines' own hashes: learning how a stream makes them, checking them, and computing them
//! for a prompt where events alone cannot place a block.

mod prompt;
mod recent;
mod sample;
mod sampler;
mod scheme;
mod verifier;

pub(crate) use self::prompt::PromptHashes;
pub(crate) use self::sampler::{Queue, Sampler};
pub use self::sampler::{Verification, VerifyMode};
pub use self::scheme::HashHints;
pub(crate) use self::scheme::Scheme;
pub use self::verifier::{HashReport, Mismatch, Verifier};
