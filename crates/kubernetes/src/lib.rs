//! The engine pods of a cluster, chosen by their labels or by an InferencePool.

mod cluster;
mod members;
mod mirror;
mod objects;

pub use cluster::{Cluster, Selection};
pub use members::{Member, Preset, Role};
