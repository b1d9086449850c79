#![allow(clippy::unwrap_used)]

mod comparable;
mod engines;
mod errors;
mod generated;
mod plain;
