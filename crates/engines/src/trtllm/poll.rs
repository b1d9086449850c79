//! Reading TensorRT-LLM's events from its HTTP route. Reading drains it, so an engine can have only one reader.

use std::convert::Infallible;
use std::time::{Duration, Instant, UNIX_EPOCH};

use kvatlas_events::{Translated, TrtllmTranslator};
use reqwest::Client;
use serde_json::Value;
use tokio::time::sleep;

use crate::{EngineApi, HttpUrl};

const IDLE_PAUSE: Duration = Duration::from_millis(20);
const FAILURE_PAUSE: Duration = Duration::from_secs(1);

pub enum Polled<'a> {
    Connected,
    Batch(Translated),
    Failed { cause: &'a str },
}

/// Runs until it is dropped.
pub async fn poll_events(url: &HttpUrl, client: &Client, mut consume: impl FnMut(Polled)) -> Infallible {
    let mut translator = TrtllmTranslator::default();
    let mut is_connected = false;
    // A reader tells a restart from a repeat by the time, which therefore must not go back.
    let epoch = UNIX_EPOCH.elapsed().unwrap_or_default();
    let began = Instant::now();
    let engine = EngineApi { url, client };
    loop {
        if !is_connected && let Ok(info) = engine.get_json::<Value>("/server_info").await {
            translator.block_size = info.unwrap_or_default()["tokens_per_block"]
                .as_u64()
                .filter(|&it| it > 0)
                .map(|it| it as usize);
        }
        let batches =
            engine.drain("/kv_cache_events").await.map_err(|error| error.to_string()).and_then(|json| {
                // The parser's message may quote a salt or a token.
                let unreadable = |error: serde_json::Error| {
                    format!("its events cannot be read, from column {}", error.column())
                };
                translator.translate(&json, (epoch + began.elapsed()).as_secs_f64()).map_err(unreadable)
            });
        let was_connected = std::mem::replace(&mut is_connected, batches.is_ok());
        match batches {
            Ok(batches) => {
                if !was_connected {
                    consume(Polled::Connected);
                }
                batches.into_iter().for_each(|batch| consume(Polled::Batch(batch)));
            }
            Err(cause) => consume(Polled::Failed { cause: &cause }),
        }
        sleep(if is_connected { IDLE_PAUSE } else { FAILURE_PAUSE }).await;
    }
}
