//! Noticing new weights and adapters, which make an engine's blocks useless with no event or a late one.

use std::collections::BTreeMap;
use std::sync::Arc;

use kvatlas_engines::{AdapterListing, EngineApi, Identity, ModelList};
use kvatlas_fleet::{Stream, StreamId};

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
}

#[derive(Default)]
pub(super) struct AdapterWatch(Option<AdapterListing>);

impl AdapterWatch {
    /// Asks once, and then only while there are adapters. Returns their paths if these have changed.
    pub(super) async fn ask(
        &mut self,
        engine: EngineApi<'_>,
        identity: &Identity,
        streams: &[Arc<Stream>],
    ) -> Option<BTreeMap<String, String>> {
        if self.0.as_ref().is_some_and(AdapterListing::is_empty)
            && !identity.lists_adapters
            && !streams.iter().any(|it| it.vitals().holds_adapters)
        {
            return None;
        }
        let listing = ModelList::ask_adapters(engine, identity.engine).await.ok()??;
        let before = self.0.replace(listing.clone()).unwrap_or_default();
        let keeps_blocks = identity.keeps_blocks_of_reloaded_adapters;
        let is_gone =
            |name: &&String| listing.get(*name).is_none_or(|now| !keeps_blocks && *now != before[*name]);
        let gone: Vec<_> = before.keys().filter(is_gone).cloned().collect();
        for stream in streams {
            stream.review_adapters(&gone);
            listing.keys().for_each(|name| stream.add_adapter(name));
        }
        (listing != before).then(|| listing.into_iter().map(|(name, (path, _))| (name, path)).collect())
    }
}
