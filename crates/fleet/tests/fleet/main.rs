#![allow(clippy::unwrap_used)]

mod healing;
mod identity;
mod layers;
mod limits;
mod recovery;
mod rig;
mod simulation;
mod snapshots;
mod traces;
mod verification;
