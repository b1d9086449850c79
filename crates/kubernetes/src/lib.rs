//! The engine pods of a cluster, chosen by their labels or by an InferencePool.

// A part of the binary, and no interface for other programs.
#![doc(hidden)]

mod cluster;
mod members;
mod mirror;
mod objects;

pub use cluster::{Cluster, Selection};
pub use members::{Member, Preset};
