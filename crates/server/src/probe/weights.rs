//! Noticing new weights and adapters, which make an engine's blocks useless with no event or a late one.

use std::collections::BTreeMap;
use std::sync::Arc;

use kvatlas_fleet::{Stream, StreamId};
use serde_json::Value;

use super::Identity;
use super::identity::json;
use crate::engine_api::{EngineApi, RequestError};
use crate::spec::Engine;

/// How often each stream had announced an empty cache, just before the engine was asked.
pub(super) struct Clears(BTreeMap<StreamId, u64>);

impl Clears {
    pub(super) fn of(streams: &[Arc<Stream>]) -> Self {
        Self(streams.iter().map(|stream| (stream.id(), stream.vitals().clears)).collect())
    }
}

/// The base model's weights, under any name that changes with them.
#[derive(Default)]
pub(super) struct WeightWatch(Option<(String, Clears)>);

impl WeightWatch {
    /// A stream that has announced a clear since the old weights were last seen needs no help.
    pub(super) fn observe(&mut self, version: String, clears: Clears, streams: &[Arc<Stream>]) {
        if let Some((_, Clears(before))) = self.0.as_ref().filter(|(before, _)| *before != version) {
            let unannounced = |it: &&Arc<Stream>| before.get(&it.id()) == Some(&it.vitals().clears);
            streams.iter().filter(unannounced).for_each(|stream| stream.presume_emptied());
        }
        self.0 = Some((version, clears));
    }

    pub(super) async fn ask_sglang(&mut self, engine: EngineApi<'_>, streams: &[Arc<Stream>]) {
        let clears = Clears::of(streams);
        if let Some(info) = json(engine, "/model_info").await.ok().filter(Value::is_object) {
            self.observe(info["weight_version"].to_string(), clears, streams);
        }
    }
}

/// Each adapter's path by its name, with SGLang's id for it if that is told.
type Listing = BTreeMap<String, (String, Option<String>)>;

#[derive(Default)]
pub(super) struct AdapterWatch(Option<Listing>);

impl AdapterWatch {
    /// Asks once, and then only while there are adapters. Returns their paths if these have changed.
    pub(super) async fn ask(
        &mut self,
        engine: EngineApi<'_>,
        identity: &Identity,
        streams: &[Arc<Stream>],
    ) -> Option<BTreeMap<String, String>> {
        if self.0.as_ref().is_some_and(Listing::is_empty)
            && !streams.iter().any(|it| it.vitals().holds_adapters)
        {
            return None;
        }
        let listing = list(engine, identity).await.ok()??;
        let before = self.0.replace(listing.clone()).unwrap_or_default();
        // These releases hash only the name, so the old blocks go on hitting.
        let keeps_blocks = identity.release.is_some_and(|it| ([0, 11, 1]..[0, 31, 0]).contains(&it));
        let is_gone =
            |name: &&String| listing.get(*name).is_none_or(|now| !keeps_blocks && *now != before[*name]);
        let gone: Vec<_> = before.keys().filter(is_gone).cloned().collect();
        streams.iter().for_each(|stream| stream.review_adapters(&gone));
        (listing != before).then(|| listing.into_iter().map(|(name, (path, _))| (name, path)).collect())
    }
}

/// `None` if the engine hides its models.
async fn list(engine: EngineApi<'_>, identity: &Identity) -> Result<Option<Listing>, RequestError> {
    let models = json(engine, "/v1/models").await?;
    let Some(cards) = models["data"].as_array() else { return Ok(None) };
    let adapters = || cards.iter().filter(|card| !card["parent"].is_null());
    let has_ids = identity.engine == Some(Engine::Sglang) && adapters().next().is_some();
    let info = if has_ids { json(engine, "/server_info").await? } else { Value::Null };
    let entry = |card: &Value| {
        let (name, path) = (card["id"].as_str()?, card["root"].as_str().unwrap_or_default());
        let id = info["internal_states"][0]["loaded_lora_ids"][name].as_str();
        Some((name.to_owned(), (path.to_owned(), id.map(str::to_owned))))
    };
    Ok(Some(adapters().filter_map(entry).collect()))
}
