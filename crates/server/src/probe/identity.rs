//! Which engine a worker is, and what it has loaded.

use serde_json::Value;

use crate::engine_api::EngineApi;
use crate::spec::Engine;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Identity {
    pub(crate) engine: Option<Engine>,
    /// The model as it was given to the engine, whatever name it is served under.
    pub(crate) root: Option<String>,
    pub(crate) context_tokens: Option<usize>,
}

impl Identity {
    pub(super) async fn ask(engine: EngineApi<'_>, given: Option<Engine>) -> Self {
        let list: Value = engine.get_json("/v1/models").await.ok().flatten().unwrap_or_default();
        let cards = list["data"].as_array().map_or(&[][..], Vec::as_slice);
        let card = cards.iter().find(|card| card["parent"].is_null()).unwrap_or(&Value::Null);
        let mut kind = given.or_else(|| Engine::of_owner(card["owned_by"].as_str()?));
        // An API key hides the models, but not the metrics.
        if let (None, Ok(Some(page))) =
            (kind, if kind.is_none() { engine.get("/metrics").await } else { Ok(None) })
        {
            let page = String::from_utf8_lossy(&page);
            kind = page.lines().find_map(|line| Engine::of_owner(line.split_once(':')?.0));
        }
        Self {
            engine: kind,
            root: card["root"]
                .as_str()
                .filter(|root| crate::spec::check_model(root).is_ok())
                .map(str::to_owned),
            context_tokens: card["max_model_len"].as_u64().map(|tokens| tokens as usize),
        }
    }
}
