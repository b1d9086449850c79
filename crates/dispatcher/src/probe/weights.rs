//! Noticing new weights and adapters, which make an engine's blocks useless with no event or a late one.

use std::collections::BTreeMap;
use std::sync::Arc;

use kvatlas_engines::{AdapterListing, Identity};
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
    /// The engine is asked once, and then only while there are adapters.
    pub(super) fn is_needed(&self, identity: &Identity, streams: &[Arc<Stream>]) -> bool {
        self.0.as_ref().is_none_or(|listing| !listing.is_empty())
            || identity.lists_adapters
            || streams.iter().any(|it| it.vitals().holds_adapters)
    }

    /// Returns the adapters' paths if these have changed.
    pub(super) fn observe(
        &mut self,
        listing: AdapterListing,
        identity: &Identity,
        streams: &[Arc<Stream>],
    ) -> Option<BTreeMap<String, String>> {
        let before = self.0.replace(listing.clone()).unwrap_or_default();
        let keeps_blocks = identity.keeps_blocks_of_reloaded_adapters;
        let is_gone =
            |name: &&String| listing.get(*name).is_none_or(|now| !keeps_blocks && *now != before[*name]);
        let gone: Vec<_> = before.keys().filter(is_gone).cloned().collect();
        streams.iter().for_each(|stream| stream.review_adapters(&gone));
        (listing != before).then(|| listing.into_iter().map(|(name, (path, _))| (name, path)).collect())
    }
}
