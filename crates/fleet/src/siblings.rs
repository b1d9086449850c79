//! Whether the workers of one model hash alike.

use std::sync::Arc;

use kvatlas_hash::Algorithm;

use crate::{Fleet, Stream};

/// How many siblings a stream is compared with.
const JURY: usize = 6;

impl Fleet {
    /// A stream of the same model that gives equal blocks other hashes, as most of those compared do.
    /// That takes nothing from scores, but they can share no offloaded block and cannot heal each other.
    pub fn sibling_with_other_hashes(&self, stream: &Stream) -> Option<Arc<Stream>> {
        let models = self.models.read();
        let streams = &models.get(stream.model()).filter(|_| stream.state().is_scored())?.streams;
        let scheme_of =
            |stream: &Stream| stream.inner.read().ledger.sampler.scheme().map(|scheme| scheme.name());
        let scheme = scheme_of(stream);
        let shared_root = stream.inner.read().ledger.cache.holding.as_ref().and_then(|it| it.shared_root());
        let is_sglang = |scheme: &Option<(Algorithm, String)>| matches!(scheme, Some((Algorithm::Sglang, _)));
        let differs = |other: &Stream| {
            let theirs = scheme_of(other);
            if !other.state().is_scored() || is_sglang(&theirs) != is_sglang(&scheme) {
                return None;
            }
            if scheme.is_some() && theirs.is_some() {
                return Some(scheme != theirs);
            }
            // Seeds that are random cannot be named, but show in a block that both have.
            let ((key, hash), mut hashes) = (shared_root?, Vec::new());
            let held = other.inner.read().ledger.cache.holding.as_ref()?.trace(&[key], &mut hashes);
            (held == 1).then(|| hashes != [hash])
        };
        let others = streams.iter().map(|(_, other)| other).filter(|other| other.holder != stream.holder);
        let verdicts = others.take(16 * JURY).filter_map(|other| Some((other, differs(other)?)));
        let (different, alike): (Vec<_>, Vec<_>) = verdicts.take(JURY).partition(|verdict| verdict.1);
        different.first().filter(|_| different.len() > alike.len()).map(|verdict| verdict.0.clone())
    }
}
