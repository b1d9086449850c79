//! The proxy's own API keys, from a file that may change.

use std::collections::HashMap;
use std::convert::Infallible;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use hyper::HeaderMap;
use kvatlas_dispatcher::registry::Registry;
use kvatlas_engines::client::bearer;
use kvatlas_engines::spec::check_name;
use kvatlas_route::FlowKey;
use parking_lot::RwLock;
use sha2::{Digest, Sha256};
use tokio::task::spawn_blocking;
use tokio::time::sleep;
use tracing::info;

use crate::error::{ApiError, Code};

const MAX_FILE_BYTES: u64 = 16 << 20;
const LOOK_INTERVAL: Duration = Duration::from_millis(500);

/// Tenants by the hashes of their keys, so that the time of a lookup tells nothing of a key.
type Tenants = HashMap<[u8; 32], FlowKey>;

pub(crate) struct Keys {
    path: PathBuf,
    tenants: RwLock<Tenants>,
}

impl Keys {
    pub(super) fn load(path: PathBuf) -> Result<Self> {
        let tenants = read(&path).and_then(|text| parse(&text)).with_context(|| unusable(&path))?;
        Ok(Self { path, tenants: tenants.into() })
    }

    /// OpenAI's clients send a key as a bearer token, and Anthropic's in a header of its own.
    pub(super) fn flow_of(&self, headers: &HeaderMap) -> Result<FlowKey, ApiError> {
        let given = [crate::api::bearer_token(headers), headers.get("x-api-key").map(|it| it.as_bytes())];
        let tenants = self.tenants.read();
        let known = given.into_iter().flatten().find_map(|key| tenants.get(&digest(key)).cloned());
        known.ok_or_else(|| {
            Code::Unauthorized
                .with("the API key is missing or wrong; send `Authorization: Bearer KEY` or `x-api-key`")
        })
    }

    /// While the file cannot be used, the last keys stay.
    pub(crate) async fn follow(self: Arc<Self>, registry: Arc<Registry>) -> Infallible {
        // A pipe can be read only once.
        if !self.path.is_file() {
            return std::future::pending().await;
        }
        let (mut last_seen, mut applied) = (None, None);
        loop {
            sleep(LOOK_INTERVAL).await;
            let path = self.path.clone();
            let seen = spawn_blocking(move || read(&path).map_err(|error| error.to_string())).await.ok();
            // A file that is being written must not pass for a shorter list.
            if std::mem::replace(&mut last_seen, seen.clone()) != seen || applied == seen {
                continue;
            }
            applied = seen;
            let Some(text) = applied.clone() else { continue };
            let outcome = text.map_err(anyhow::Error::msg).and_then(|text| parse(&text)).map(|tenants| {
                if *self.tenants.read() != tenants {
                    info!(keys = tenants.len(), "the API keys have changed");
                    *self.tenants.write() = tenants;
                }
            });
            let fault = outcome.with_context(|| unusable(&self.path)).err();
            registry.dependencies.note("keys", fault.map(|error| format!("{error:#}")));
        }
    }
}

fn unusable(path: &Path) -> String {
    format!("cannot use --proxy-keys {path:?}")
}

fn digest(key: &[u8]) -> [u8; 32] {
    Sha256::digest(key.trim_ascii()).into()
}

fn read(path: &Path) -> Result<String> {
    let mut text = String::new();
    std::fs::File::open(path)?.take(MAX_FILE_BYTES + 1).read_to_string(&mut text)?;
    ensure!(text.len() as u64 <= MAX_FILE_BYTES, "it is longer than {MAX_FILE_BYTES} bytes");
    Ok(text)
}

/// Parsers' own messages quote values, so none of them is passed on.
fn parse(text: &str) -> Result<Tenants> {
    let mut file: toml::Table = text.parse().map_err(|error: toml::de::Error| {
        let before = text.bytes().take(error.span().map_or(0, |span| span.start));
        anyhow!("line {}: {}", before.filter(|&byte| byte == b'\n').count() + 1, error.message())
    })?;
    let keys = file.remove("keys").context("it has no [[keys]] table; write `keys = []` to admit nobody")?;
    ensure!(file.is_empty(), "it may hold nothing but [[keys]] tables");
    let mut tenants = Tenants::new();
    for (table, number) in
        keys.as_array().context("`keys` must be written as [[keys]] tables")?.iter().zip(1..)
    {
        let mut add = || {
            let text = |name| {
                table
                    .get(name)
                    .and_then(toml::Value::as_str)
                    .with_context(|| format!("`{name}` must be a text in quotes"))
            };
            let (key, tenant) = (text("key")?, text("tenant")?.trim());
            let is_known = |name: &String| ["key", "tenant", "priority"].contains(&name.as_str());
            ensure!(
                table.as_table().is_some_and(|it| it.keys().all(is_known)),
                "it may have only `key`, `tenant` and `priority`"
            );
            let priority = table.get("priority").map_or(Some(0), |it| it.as_integer()?.try_into().ok());
            let priority = priority
                .context("`priority` must be a whole number of at most nine digits, without quotes")?;
            let flow = FlowKey { priority, tenant: tenant.into() };
            bearer(key).map_err(anyhow::Error::msg)?;
            ensure!(check_name(tenant).is_ok(), "`tenant` must have 1 to 253 bytes and no control character");
            let before = tenants.insert(digest(key.as_bytes()), flow.clone());
            ensure!(
                before.is_none_or(|it| it == flow),
                "an earlier table gives its key to another tenant or priority"
            );
            Ok(())
        };
        add().with_context(|| format!("[[keys]] table {number}"))?;
    }
    Ok(tenants)
}
