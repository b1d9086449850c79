//! What two workers must agree on to pass KV blocks between them.

use std::collections::BTreeMap;

use xxhash_rust::xxh3::xxh3_64;

/// What may differ, such as the tensor-parallel size, is not among them.
pub const FACTORS: [&str; 12] = [
    "engine",
    "version",
    "connector",
    "transceiver_runtime",
    "transfer_mode",
    "model",
    "dtype",
    "kv_cache_dtype",
    "attention_backend",
    "hybrid_kv_cache_manager",
    "speculative",
    "block_size",
];

/// By [`FACTORS`]. `None` is unknown, which is no mismatch.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Compat {
    values: [Option<String>; FACTORS.len()],
    hash: u64,
}

impl Compat {
    pub fn of(value: impl Fn(&'static str) -> Option<String>) -> Self {
        let values = FACTORS.map(value);
        let known = FACTORS
            .iter()
            .zip(&values)
            .filter_map(|(name, value)| Some(format!("{name}={}\0", value.as_ref()?)));
        Self { hash: xxh3_64(known.collect::<String>().as_bytes()), values }
    }

    pub fn hash(&self) -> u64 {
        self.hash
    }

    pub fn factors(&self) -> BTreeMap<String, Option<String>> {
        FACTORS.into_iter().map(String::from).zip(self.values.clone()).collect()
    }

    /// Each factor with our value and theirs.
    pub fn differences<'a>(
        &'a self,
        other: &'a Self,
    ) -> impl Iterator<Item = (&'static str, &'a str, &'a str)> {
        let pairs = FACTORS.into_iter().zip(self.values.iter().zip(&other.values));
        let known =
            pairs.filter_map(|(name, (ours, theirs))| Some((name, ours.as_deref()?, theirs.as_deref()?)));
        known.filter(|(_, ours, theirs)| ours != theirs)
    }

    pub fn admits(&self, other: &Self) -> bool {
        self.hash == other.hash || self.differences(other).next().is_none()
    }
}
