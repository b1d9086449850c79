//! Whether the workers of one model hash alike.

use std::sync::Arc;

use crate::{Fleet, Stream};

impl Fleet {
    /// A stream of the same model that gives equal blocks other hashes. That takes nothing from
    /// scores, but the two can share no offloaded block and cannot heal each other.
    pub fn sibling_with_other_hashes(&self, stream: &Stream) -> Option<Arc<Stream>> {
        let models = self.models.read();
        let streams = &models.get(stream.model())?.streams;
        let (scheme, shared_root) = {
            let ledger = &stream.inner.read().ledger;
            (
                ledger.sampler.report().scheme,
                ledger.cache.holding.as_ref().and_then(|holding| holding.shared_root()),
            )
        };
        // Seeds that are random cannot be named, but show in a block that both have.
        let by_block = shared_root.and_then(|(holder, key, hash)| {
            let (other, mut hashes) = (streams.get(holder.0 as usize)?, Vec::new());
            let held = other.inner.read().ledger.cache.holding.as_ref()?.trace(&[key], &mut hashes);
            (held == 1 && hashes != [hash]).then_some(other)
        });
        let by_name = || {
            let scheme = scheme?;
            let mut others =
                streams.iter().map(|(_, other)| other).filter(|other| other.holder != stream.holder);
            let (other, theirs) =
                others.find_map(|it| Some((it, it.inner.read().ledger.sampler.report().scheme?)))?;
            (scheme != theirs).then_some(other)
        };
        by_block
            .or_else(by_name)
            .filter(|other| other.state().is_scored() && stream.state().is_scored())
            .cloned()
    }
}
