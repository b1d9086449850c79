//! How an engine's process hashes its blocks, and finding that out from a prompt's first ones.

use std::collections::BTreeMap;
use std::sync::Arc;

use kvatlas_hash::{Algorithm, Chains, Extra, KeyStyle};
use serde::{Deserialize, Serialize};
use strum::VariantArray;

use super::sample::Sample;

/// What vLLM uses without `PYTHONHASHSEED`, and what most deployments set it to.
const USUAL_SEEDS: [&str; 2] = ["vllm-none-hash", "0"];
/// The smallest hash unit that is tried for larger blocks.
const SMALLEST_UNIT: usize = 8;

/// What a user or discovery says about an engine's hashes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct HashHints {
    /// No other is tried. With a seed, hashes that differ are mismatches from the first on.
    pub algorithm: Option<Algorithm>,
    pub seed: Option<String>,
    /// Saves learning it from a block with extra keys.
    pub style: Option<KeyStyle>,
    /// Each adapter's path, by its name. vLLM hashes it from 0.31, but puts it in no event.
    pub adapter_paths: Arc<BTreeMap<String, String>>,
}

/// The field names are part of the snapshot format.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Scheme {
    pub(crate) algorithm: Algorithm,
    pub(super) seed: String,
    /// Tokens in one link of the chain; a larger block has the hash of its last. `None` until a
    /// block has borne the scheme out.
    pub(crate) unit: Option<usize>,
    #[serde(skip)]
    adapter_paths: Arc<BTreeMap<String, String>>,
}

impl HashHints {
    /// The scheme, if the hints leave no choice.
    pub(super) fn given(&self) -> Option<Scheme> {
        let seed = self.seed.as_deref().or((self.algorithm == Some(Algorithm::Sglang)).then_some(""));
        Some(self.scheme(self.algorithm?, seed?))
    }

    pub(super) fn scheme(&self, algorithm: Algorithm, seed: &str) -> Scheme {
        let seed = if algorithm == Algorithm::Sglang { String::new() } else { seed.to_owned() };
        Scheme { algorithm, seed, unit: None, adapter_paths: self.adapter_paths.clone() }
    }

    pub(super) fn candidates(&self, more_seeds: &[String]) -> Vec<Scheme> {
        if let Some(given) = self.given() {
            return vec![given];
        }
        let seeds = || self.seed.iter().chain(more_seeds).map(String::as_str).chain(USUAL_SEEDS);
        // Integer digests do not fit in an event.
        let is_possible =
            |algorithm| self.algorithm.map_or(algorithm != Algorithm::Sha256Integer, |it| it == algorithm);
        let algorithms = Algorithm::VARIANTS.iter().copied().filter(|&algorithm| is_possible(algorithm));
        let mut all: Vec<_> =
            algorithms.flat_map(|it| seeds().map(move |seed| self.scheme(it, seed))).collect();
        all.dedup();
        all
    }
}

/// The candidate that gives one of a root store's hashes, and the style if the store shows it.
pub(super) fn detect(candidates: Vec<Scheme>, root: &Sample) -> Option<(Scheme, Option<KeyStyle>)> {
    let size = root.block_size;
    let smaller = (SMALLEST_UNIT..=size / 2).rev().filter(|&unit| size.is_multiple_of(unit)).take(16);
    let styles: &[_] =
        if root.has_keys_in(0) { &[KeyStyle::Tagged, KeyStyle::Bare] } else { &[KeyStyle::Bare] };
    let mut chains = Chains::default();
    for unit in [size].into_iter().chain(smaller) {
        for (mut scheme, &style) in
            candidates.iter().flat_map(|it| styles.iter().map(|style| (it.clone(), style)))
        {
            scheme.unit = Some(unit);
            chains.clear();
            root.begin(&mut chains, &scheme, style, None);
            root.push(&mut chains, &scheme);
            chains.hash_on_cpu();
            if chains.hashes(0).any(|(hash, _)| root.hashes.first() == Some(&hash)) {
                return Some((scheme, (styles.len() > 1).then_some(style)));
            }
        }
    }
    None
}

impl Scheme {
    pub(crate) fn name(&self) -> (Algorithm, String) {
        (self.algorithm, self.seed.clone())
    }

    pub(super) fn adapter_key<'a>(&'a self, name: &'a str) -> Extra<'a> {
        Extra::Adapter { name: name.as_bytes(), path: self.adapter_path(name).unwrap_or_default().as_bytes() }
    }

    pub(super) fn adapter_path(&self, name: &str) -> Option<&str> {
        self.adapter_paths.get(name).map(String::as_str).filter(|path| !path.is_empty())
    }
}
