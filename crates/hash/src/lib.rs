//! The block hashes of vLLM and SGLang, bit for bit. `docs/verification.md` gives the algorithms.
//!
//! Work is laid out as [`Chains`], which either back end takes.

// A part of the binary, and no interface for other programs.
#![doc(hidden)]

mod algorithm;
mod backend;
mod cbor;
mod chains;
mod cpu;
mod cuda;
mod extras;
mod pickle;

pub use algorithm::{Algorithm, Digest, UnknownAlgorithm};
pub use backend::{Backend, BackendChoice};
pub use chains::Chains;
pub use cuda::{GpuError, compile_kernel};
pub use extras::{Extra, Extras, KeyStyle};
