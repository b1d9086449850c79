//! From pods to workers, by the conventions of a serving stack.

use std::net::SocketAddr;

use kube::ResourceExt;
use kvatlas_route::Role;

use crate::objects::Pod;

/// Both vLLM's and what the stacks give SGLang.
const USUAL_PORT: u16 = 8000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "kebab-case")]
pub enum Preset {
    LlmD,
    Aibrix,
}

impl Preset {
    pub(crate) fn labels(self) -> &'static str {
        match self {
            Self::LlmD => "llm-d.ai/inference-serving=true",
            Self::Aibrix => "model.aibrix.ai/kv-events-enabled=true,model.aibrix.ai/name",
        }
    }
}

/// One serving port of one pod.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Member {
    pub name: String,
    pub address: SocketAddr,
    /// The port's place among the pod's, which its engine adds to its event ports.
    pub position: u16,
    pub model: Option<String>,
    pub role: Option<Role>,
    /// It is ready, and not being deleted.
    pub takes_requests: bool,
    /// The event and replay ports of position 0, as the stack has them.
    pub usual_ports: Option<(u16, Option<u16>)>,
}

/// Without `ports`, each pod has one.
pub(crate) fn of<'a>(
    pods: impl Iterator<Item = &'a Pod>,
    ports: &[u16],
    preset: Option<Preset>,
) -> Vec<Member> {
    let mut members: Vec<_> = pods.filter_map(|pod| of_pod(pod, ports, preset)).flatten().collect();
    // An address can pass to a new pod before the old one is gone.
    members.sort_by(|a, b| (&a.name, b.takes_requests).cmp(&(&b.name, a.takes_requests)));
    members.dedup_by(|a, b| a.name == b.name);
    members
}

fn of_pod(pod: &Pod, ports: &[u16], preset: Option<Preset>) -> Option<Vec<Member>> {
    let status = pod.status.as_ref()?;
    let ip = status.address()?;
    let mark = |stack, name| {
        pod.labels()
            .get(name)
            .or(pod.annotations().get(name))
            .filter(|_| preset == Some(stack))
            .map(String::as_str)
    };
    let own_port = mark(Preset::Aibrix, "model.aibrix.ai/port").and_then(|port| port.parse().ok());
    let ports = if ports.is_empty() { &[own_port.unwrap_or(USUAL_PORT)] } else { ports };
    let is_active = |port: u16| {
        mark(Preset::LlmD, "llm-d.ai/active-ports")
            .is_none_or(|list| list.split(',').any(|item| item.trim().parse() == Ok(port)))
    };
    let member = |(&port, position): (&u16, u16)| {
        let (address, is_alone) = (SocketAddr::new(ip, port), ports.len() == 1);
        let suffix = if is_alone { String::new() } else { format!(":{port}") };
        Member {
            name: match preset {
                Some(Preset::LlmD) => address.to_string(),
                Some(Preset::Aibrix) => {
                    format!("{}/{}{suffix}", pod.namespace().unwrap_or_default(), pod.name_any())
                }
                None => format!("{}{suffix}", pod.name_any()),
            },
            address,
            position,
            model: mark(Preset::Aibrix, "model.aibrix.ai/name")
                .filter(|it| !it.is_empty())
                .map(str::to_owned),
            role: match mark(Preset::LlmD, "llm-d.ai/role") {
                Some("prefill") => Some(Role::Prefill),
                Some("decode") => Some(Role::Decode),
                _ => None,
            },
            takes_requests: status.is_ready() && pod.metadata.deletion_timestamp.is_none(),
            // The replay port is the next rank's event port.
            usual_ports: preset
                .map(|preset| if preset == Preset::LlmD { 5556 } else { 5557 })
                .map(|events| (events, is_alone.then_some(events + 1))),
        }
    };
    Some(ports.iter().zip(0..=u16::MAX).filter(|&(&port, _)| is_active(port)).map(member).collect())
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn pod(name: &str, ip: &str, state: &str, labels: Value) -> Pod {
        let conditions =
            [json!({"type": "Ready", "status": if state == "Ready" { "True" } else { "False" }})];
        let status = json!({"phase": state, "podIP": ip, "conditions": conditions});
        let metadata = json!({"name": name, "namespace": "ns", "labels": labels});
        serde_json::from_value(json!({"metadata": metadata, "spec": {}, "status": status})).unwrap()
    }

    #[test]
    fn each_stack_has_its_names_and_ports() {
        let labels = json!({"model.aibrix.ai/name": "m", "model.aibrix.ai/port": "9", "llm-d.ai/active-ports": "2, 3"});
        let pods = [pod("a", "fd00::1", "Ready", labels), pod("b", "", "Pending", json!({}))];
        for (preset, ports, expected) in [
            (None, &[][..], "a [fd00::1]:8000 0 None None;"),
            (None, &[1, 2], "a:1 [fd00::1]:1 0 None None;a:2 [fd00::1]:2 1 None None;"),
            (Some(Preset::Aibrix), &[], r#"ns/a [fd00::1]:9 0 Some("m") Some((5557, Some(5558)));"#),
            (Some(Preset::LlmD), &[1, 2], "[fd00::1]:2 [fd00::1]:2 1 None Some((5556, None));"),
        ] {
            let show = |it: &Member| {
                format!("{} {} {} {:?} {:?};", it.name, it.address, it.position, it.model, it.usual_ports)
            };
            assert_eq!(of(pods.iter(), ports, preset).iter().map(show).collect::<String>(), expected);
        }
    }

    #[test]
    fn a_reused_address_belongs_to_the_living_pod() {
        let pods = ["Running", "Ready", "Failed"].map(|state| pod(state, "1.0.0.1", state, json!({})));
        let members = of(pods.iter(), &[], Some(Preset::LlmD));
        assert!(members.len() == 1 && members[0].takes_requests && of(pods.iter(), &[], None).len() == 2);
    }
}
