//! The few fields that are read of pods and pools. Whole pods would take many times the memory.

use std::collections::BTreeMap;
use std::net::IpAddr;

use kube::core::{ApiResource, GroupVersionKind, NotUsed, Object};
use serde::Deserialize;

pub(crate) type Pod = Object<NotUsed, PodStatus>;
pub(crate) type Pool = Object<PoolSpec, NotUsed>;

pub(crate) fn pods() -> ApiResource {
    ApiResource::from_gvk(&GroupVersionKind::gvk("", "v1", "Pod"))
}

pub(crate) fn pools() -> ApiResource {
    ApiResource::from_gvk(&GroupVersionKind::gvk("inference.networking.k8s.io", "v1", "InferencePool"))
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct PodStatus {
    phase: String,
    #[serde(rename = "podIP")]
    pod_ip: String,
    conditions: Vec<Condition>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Condition {
    r#type: String,
    status: String,
}

impl PodStatus {
    /// A pod that has ended keeps an address, which may be another's by now.
    pub(crate) fn address(&self) -> Option<IpAddr> {
        self.pod_ip.parse().ok().filter(|_| !matches!(&*self.phase, "Succeeded" | "Failed"))
    }

    pub(crate) fn is_ready(&self) -> bool {
        self.conditions.iter().any(|it| it.r#type == "Ready" && it.status == "True")
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct PoolSpec {
    selector: Selector,
    target_ports: Vec<Port>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Selector {
    match_labels: BTreeMap<String, String>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
struct Port {
    number: u16,
}

impl PoolSpec {
    pub(crate) fn labels(&self) -> impl Iterator<Item = String> {
        self.selector.match_labels.iter().map(|(name, value)| format!("{name}={value}"))
    }

    pub(crate) fn ports(&self) -> Vec<u16> {
        self.target_ports.iter().map(|port| port.number).collect()
    }
}
