#![allow(clippy::unwrap_used)]

mod adapters;
mod healing;
mod identity;
mod layers;
mod limits;
mod recovery;
mod repeats;
mod rig;
mod simulation;
mod snapshots;
mod traces;
mod traits;
mod verification;
