//! An engine's `/v1/models`.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use reqwest::header::HeaderMap;
use serde::Deserialize;

use crate::spec::check_model;
use crate::{Engine, EngineApi, RequestError};

/// Each adapter's path by its name, with the engine's id for it if that is told.
pub type AdapterListing = BTreeMap<String, (String, Option<String>)>;

const MAX_LISTED_NAMES: usize = 16_384;

/// The names under which a worker answers.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Listing {
    pub all: Arc<BTreeSet<String>>,
    /// Those of the base model.
    pub bases: BTreeSet<String>,
}

#[derive(Default, Deserialize)]
pub struct ModelList {
    data: Vec<ModelCard>,
}

#[derive(Deserialize)]
pub(crate) struct ModelCard {
    pub id: String,
    parent: Option<String>,
    pub root: Option<String>,
    owned_by: Option<String>,
    /// A value of another type must not cost the rest of the list.
    #[serde(default)]
    pub(crate) max_model_len: serde_json::Value,
}

impl ModelList {
    /// `None` if there is no such route.
    pub async fn ask(api: EngineApi<'_>) -> Result<Option<Self>, RequestError> {
        api.get_json("/v1/models").await
    }

    /// With the headers that hold a client's API key.
    pub async fn ask_as(api: EngineApi<'_>, credentials: HeaderMap) -> Result<Option<Self>, RequestError> {
        api.get_json_as("/v1/models", credentials).await
    }

    pub fn listing(&self) -> Listing {
        let cards = || self.data.iter().filter(|card| check_model(&card.id).is_ok()).take(MAX_LISTED_NAMES);
        Listing {
            all: Arc::new(cards().map(|card| card.id.clone()).collect()),
            bases: cards().filter(|card| card.parent.is_none()).map(|card| card.id.clone()).collect(),
        }
    }

    /// Also `None` if the list is refused, as with an API key, or is not one.
    pub async fn ask_if_shown(api: EngineApi<'_>) -> Result<Option<Self>, RequestError> {
        match Self::ask(api).await {
            Err(RequestError { status: Some(status), .. }) if !status.is_server_error() => Ok(None),
            answer => answer,
        }
    }

    /// The base model, under each of its names.
    pub(crate) fn bases(&self) -> impl Iterator<Item = &ModelCard> {
        self.data.iter().filter(|card| card.parent.is_none())
    }

    pub fn names(&self) -> impl Iterator<Item = String> {
        self.bases().map(|card| card.id.clone()).filter(|name| check_model(name).is_ok())
    }

    pub fn engine(&self) -> Option<Engine> {
        Engine::of_owner(self.bases().next()?.owned_by.as_ref()?)
    }

    pub fn adapter_paths(&self) -> BTreeMap<String, String> {
        let adapters = self.data.iter().filter(|card| card.parent.is_some());
        adapters.map(|card| (card.id.clone(), card.root.clone().unwrap_or_default())).collect()
    }

    pub async fn ask_adapters(
        &self,
        api: EngineApi<'_>,
        engine: Option<Engine>,
    ) -> Result<AdapterListing, RequestError> {
        let paths = self.adapter_paths();
        let mut ids = serde_json::Value::Null;
        if let Some(engine) = engine.filter(|_| !paths.is_empty()) {
            ids = engine.integration().adapter_ids(api).await?;
        }
        let entry = |(name, path): (String, _)| (name.clone(), (path, ids[name].as_str().map(str::to_owned)));
        Ok(paths.into_iter().map(entry).collect())
    }
}
