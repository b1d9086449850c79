//! vLLM lists the sockets of each rank.

use std::collections::BTreeMap;

use kvatlas_events::MAX_RANKS;
use kvatlas_stream::Source;
use serde::Deserialize;

use crate::SpecError;
use crate::discovery::{DiscoveryError, Sources, from_outside};

#[derive(Deserialize)]
pub(super) struct RankConfig {
    enable_kv_cache_events: Option<bool>,
    publisher: Option<String>,
    endpoint: Option<String>,
    replay_endpoint: Option<String>,
}

pub(super) fn sources(ranks: BTreeMap<u32, RankConfig>, host: &str) -> Result<Sources, DiscoveryError> {
    if ranks.len() > MAX_RANKS as usize {
        return Err(SpecError::Ranks.into());
    }
    let mut sources = Sources::new();
    for (rank, config) in ranks {
        let is_on =
            config.enable_kv_cache_events != Some(false) && config.publisher.as_deref() != Some("null");
        if let Some(events) = config.endpoint.filter(|_| is_on) {
            let replay = config.replay_endpoint.map(|replay| from_outside(&replay, host)).transpose()?;
            sources.insert(rank, Source { events: from_outside(&events, host)?, replay });
        }
    }
    if sources.is_empty() { Err(DiscoveryError::EventsOff) } else { Ok(sources) }
}
