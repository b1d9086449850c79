//! SGLang gives the first rank's port, and the number of ranks.

use kvatlas_stream::{Endpoint, Source};
use serde::Deserialize;

use crate::discovery::{DiscoveryError, Sources, from_outside};
use crate::spec::consecutive_ranks;

#[derive(Deserialize)]
pub(super) struct ServerInfo {
    kv_events: Option<KvEvents>,
    /// The launch argument: JSON in a string.
    kv_events_config: Option<String>,
    /// Absent when the answer is from vLLM, which has a route of the same name.
    dp_size: Option<u32>,
}

#[derive(Deserialize)]
struct KvEvents {
    endpoint_host: String,
    endpoint_port_base: u16,
    replay_endpoint_port_base: Option<u16>,
    dp_size: u32,
}

#[derive(Deserialize)]
struct LaunchConfig {
    replay_endpoint: Option<String>,
}

pub(super) fn sources(info: ServerInfo, host: &str) -> Result<Sources, DiscoveryError> {
    let events = match info {
        ServerInfo { kv_events: Some(ref events), .. } => events,
        ServerInfo { kv_events_config: None, dp_size: Some(_), .. } => return Err(DiscoveryError::EventsOff),
        _ => return Err(DiscoveryError::NoRoute),
    };
    let at_port = |port| {
        let host_as_bound = events.endpoint_host.trim_matches(['[', ']']).to_owned();
        Endpoint::Tcp { host: host_as_bound, port }.to_string()
    };
    // Releases before 1.0.1 show the replay socket only among the launch arguments.
    let launched =
        || serde_json::from_str::<LaunchConfig>(info.kv_events_config.as_ref()?).ok()?.replay_endpoint;
    let replay = events.replay_endpoint_port_base.map(at_port).or_else(launched);
    let first = Source {
        events: from_outside(&at_port(events.endpoint_port_base), host)?,
        replay: replay.map(|replay| from_outside(&replay, host)).transpose()?,
    };
    Ok(consecutive_ranks(&first, events.dp_size)?)
}
