//! The flags that name workers.

use std::collections::HashSet;

use anyhow::{Context, bail};
use kvatlas_engines::WorkerSpec;
use kvatlas_stream::Endpoint;

pub(crate) type Workers = Vec<(String, WorkerSpec)>;

#[derive(Debug, clap::Args)]
pub(crate) struct WorkerFlags {
    /// An engine's HTTP address, or its ZMQ event endpoint with --model. Repeatable
    #[arg(long, value_name = "URL", value_delimiter = ',', hide_env_values = true)]
    worker: Vec<String>,

    /// The model of the workers that flags name
    #[arg(long, value_name = "NAME")]
    pub(super) model: Option<String>,

    /// Bind for engines that dial in with the topic kv@NAME@MODEL. Repeatable
    #[arg(long, value_name = "ENDPOINT", value_delimiter = ',')]
    pub(crate) events_listen: Vec<Endpoint>,
}

impl WorkerFlags {
    pub(crate) fn has_idle_model(&self) -> bool {
        self.model.is_some() && self.worker.is_empty()
    }

    /// With the `[[workers]]` of a configuration file.
    pub(crate) fn named(&self, tables: Workers) -> anyhow::Result<Workers> {
        let mut workers = Vec::new();
        // Addresses are parsed here, since clap's errors would quote any password in them.
        for (text, number) in self.worker.iter().zip(1..) {
            let (name, mut spec) =
                parse_worker(text).with_context(|| format!("cannot use --worker number {number}"))?;
            if spec.url.is_none() && self.model.is_none() {
                bail!("--worker {name} is a ZMQ endpoint, which does not tell its model; give --model");
            }
            spec.model.clone_from(&self.model);
            workers.push((name, spec));
        }
        workers.extend(tables);
        let mut names = HashSet::new();
        if let Some((name, _)) = workers.iter().find(|(name, _)| !names.insert(name)) {
            bail!("the worker {name:?} is given twice");
        }
        Ok(workers)
    }
}

/// A worker is named after its address.
fn parse_worker(text: &str) -> anyhow::Result<(String, WorkerSpec)> {
    let mut spec = WorkerSpec::default();
    let name = match text.split_once("://") {
        Some(("tcp" | "ipc", name)) => {
            spec.events = Some(text.parse()?);
            name.into()
        }
        Some((scheme @ ("http" | "https"), _)) => {
            spec.url.insert(text.parse()?).to_string().split_off(scheme.len() + "://".len())
        }
        _ => bail!("it must start with http://, https://, tcp:// or ipc://"),
    };
    Ok((name, spec))
}
