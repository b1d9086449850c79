//! Choosing a worker for a prompt, and counting the load that this puts on it.
//!
//! A [`Router`] has a target for each stream of a fleet. It takes the fleet's scores and returns a
//! [`Plan`] with its leases. Nothing here does I/O or reads a clock.

// A part of the binary, and no interface for other programs.
#![doc(hidden)]

mod admission;
mod affinity;
mod compat;
mod decision;
mod ejection;
mod flow;
mod lease;
mod load;
mod marks;
mod names;
mod pairing;
mod policy;
mod prediction;
mod queue;
mod recent;
mod router;
mod sessions;
mod sharing;
mod state;
mod submission;
mod target;
mod usage;

pub use affinity::Knowledge;
pub use compat::{Compat, FACTORS};
pub use decision::{Candidate, Decision, Demand, Filter, Purpose, RouteError};
pub use ejection::{Change, Outcome};
pub use flow::FlowKey;
pub use lease::{Ending, Forecast, LeaseId};
pub use load::{EngineLoad, Load};
pub use marks::{Fingerprint, Fingerprinter};
pub use policy::Policy;
pub use queue::{FlowReport, POLL_INTERVAL, QueueLimits, QueueReport, Reason, Wait, WaiterId};
pub use recent::Recent;
pub use router::{Router, Settings, Standing, Totals};
pub use sessions::Returned;
pub use sharing::{BULLETIN_INTERVAL, Bulletin};
pub use submission::{Plan, Submitted};
pub use target::{Contact, Health, Profile, Role};
