//! The flags that choose pods.

use std::num::NonZeroU16;

use anyhow::{Result, ensure};
use kvatlas_dispatcher::pods::PodSettings;
use kvatlas_kubernetes::{Preset, Selection};

#[derive(Debug, clap::Args)]
pub(super) struct PodFlags {
    /// Follow the pods that have these labels, as in app=vllm
    #[arg(long, value_name = "LABELS", value_parser = not_blank)]
    kube_selector: Option<String>,

    /// Follow the pods and ports of this InferencePool
    #[arg(long, value_name = "NAME", value_parser = object_name)]
    kube_pool: Option<String>,

    /// Take the labels, ports and names of this stack
    #[arg(long, value_name = "STACK", value_parser = crate::values::choice::<Preset>())]
    kube_preset: Option<Preset>,

    /// The pods' namespace. By default the one that kvatlas runs in
    #[arg(long, value_name = "NAME", value_parser = object_name)]
    kube_namespace: Option<String>,

    /// A serving port of pods outside a pool. By default 8000. Repeatable
    #[arg(long, value_name = "PORT", value_delimiter = ',')]
    kube_port: Vec<NonZeroU16>,

    /// The pods' event port, if it is not to be learned
    #[arg(long, value_name = "PORT")]
    kube_events_port: Option<NonZeroU16>,

    /// The pods' replay port, which goes with their event port
    #[arg(long, value_name = "PORT")]
    kube_replay_port: Option<NonZeroU16>,
}

impl PodFlags {
    pub(super) fn are_given(&self) -> bool {
        self.kube_selector.is_some() || self.kube_pool.is_some() || self.kube_preset.is_some()
    }

    pub(super) fn into_settings(
        self,
        model: Option<String>,
        takes_dial_in: bool,
    ) -> Result<Option<PodSettings>> {
        let (events, replay) = (self.kube_events_port.map(u16::from), self.kube_replay_port.map(u16::from));
        ensure!(events.is_some() || replay.is_none(), "--kube-replay-port needs --kube-events-port");
        ensure!(
            events.is_none() || events != replay,
            "--kube-events-port and --kube-replay-port must differ"
        );
        if !self.are_given() {
            ensure!(
                self.kube_namespace.is_none() && self.kube_port.is_empty() && events.is_none(),
                "a namespace or ports for pods need --kube-selector, --kube-pool or --kube-preset"
            );
            return Ok(None);
        }
        ensure!(
            self.kube_pool.is_none() || self.kube_port.is_empty(),
            "a --kube-pool has its own ports; leave --kube-port out"
        );
        Ok(Some(PodSettings {
            model,
            ports: events.map(|events| (events, replay)),
            dial_in: takes_dial_in && events.is_none() && self.kube_preset == Some(Preset::LlmD),
            selection: Selection {
                namespace: self.kube_namespace,
                labels: self.kube_selector,
                pool: self.kube_pool,
                preset: self.kube_preset,
                ports: self.kube_port.into_iter().map(u16::from).collect(),
            },
        }))
    }
}

fn not_blank(text: &str) -> Result<String> {
    ensure!(!text.trim().is_empty(), "it would match every pod");
    Ok(text.to_owned())
}

fn object_name(text: &str) -> Result<String> {
    let is_allowed = |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'.');
    ensure!(!text.is_empty() && text.bytes().all(is_allowed), "it may have only a-z, 0-9, - and .");
    Ok(text.to_owned())
}
