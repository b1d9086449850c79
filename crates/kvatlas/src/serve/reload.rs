//! Following the workers of a configuration file as it changes.

use std::convert::Infallible;
use std::path::Path;
use std::time::Duration;

use kvatlas_gateway::Service;
use tokio::task::spawn_blocking;
use tokio::time::sleep;
use tracing::{info, warn};

use super::file::{self, CommandLine, Merged};

const INTERVAL: Duration = Duration::from_millis(500);

/// It compares contents, which works whether the file is rewritten, renamed over or relinked.
pub(super) async fn follow(
    path: &Path,
    first: String,
    given: CommandLine<'_>,
    service: &mut Service,
) -> Infallible {
    // A pipe can be read only once.
    if !path.is_file() {
        return std::future::pending().await;
    }
    let settings = file::merge(&first, given).map(|merged| merged.other_settings).unwrap_or_default();
    let (mut applied, mut last_seen) = (Ok(first.clone()), Ok(first));
    loop {
        sleep(INTERVAL).await;
        let own = path.to_owned();
        let Ok(seen) = spawn_blocking(move || file::read_text(&own).map_err(|error| error.to_string())).await
        else {
            continue;
        };
        // A file that is being written must not pass for a shorter list.
        if std::mem::replace(&mut last_seen, seen.clone()) != seen || seen == applied {
            continue;
        }
        applied = seen;
        let workers = applied.clone().map_err(anyhow::Error::msg).and_then(|text| {
            let is_blank = text.parse().is_ok_and(|table: toml::Table| table.is_empty());
            anyhow::ensure!(!is_blank, "it is empty; write `workers = []` to remove them all");
            let Merged { flags, tables, other_settings } = file::merge(&text, given)?;
            if other_settings != settings {
                warn!("settings other than the workers take effect only after a restart");
            }
            flags.named_workers(tables)
        });
        if let Ok(workers) = &workers {
            info!(workers = workers.len(), "the configuration has changed");
        }
        service
            .dispatcher
            .reconfigure(workers.map_err(|error| format!("cannot use --config {path:?}: {error:#}")));
    }
}
