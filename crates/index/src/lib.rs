//! The radix index of cached blocks, and the rules that turn blocks into a hit.
//!
//! An [`Index`] is one tree shared by many workers. Each worker writes to it through its own
//! [`Holding`], which alone knows that worker's hashes. Readers take only the tree's lock, and a
//! writer holds that lock for one run of blocks at a time. Nothing here does I/O or reads a clock.

// A part of the binary, and no interface for other programs.
#![doc(hidden)]

#[cfg(target_endian = "big")]
compile_error!("block keys hash token ids as they lie in memory, which must be little-endian");

mod copies;
mod holding;
mod index;
mod key;
mod lock;
mod prefetch;
mod prompt;
mod rules;
mod tree;

pub use copies::Copies;
pub use holding::{Ancestry, Branch, Claim, Holding, Placement};
pub use index::{HolderId, Index, Scratch};
pub use key::{BlockKey, Geometry, KeySeed};
pub use prompt::{MediaForm, MediaItem, Prompt};
pub use rules::{Group, Path, Reach, Tier, gcd};
