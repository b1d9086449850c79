//! From pods to workers, by the conventions of a serving stack.

use std::net::SocketAddr;

use kube::ResourceExt;
use kvatlas_route::Role;

use crate::objects::Pod;

/// Both vLLM's and what the stacks give SGLang.
const USUAL_PORT: u16 = 8000;
const GUIDE: &str = "llm-d.ai/guide";
const ROLE: &str = "llm-d.ai/role";

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "kebab-case")]
pub enum Preset {
    LlmD,
    Aibrix,
}

impl Preset {
    /// What the API server can select by.
    pub(crate) fn labels(self) -> &'static str {
        match self {
            // Its pods have either of two sets of labels, which no selector can say.
            Self::LlmD => "",
            Self::Aibrix => "model.aibrix.ai/kv-events-enabled=true,model.aibrix.ai/name",
        }
    }

    /// Whether a pod that those labels have selected is one of the stack's engines.
    pub(crate) fn is_engine(self, pod: &Pod) -> bool {
        let has = |name| pod.labels().contains_key(name);
        self != Self::LlmD
            || pod.labels().get("llm-d.ai/inference-serving").is_some_and(|it| it == "true")
            || (has(GUIDE) && (has(ROLE) || has("llm-d.ai/model")))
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
        let of_pool = pod.annotations().get("inference.networking.k8s.io/active-ports").map(String::as_str);
        mark(Preset::LlmD, "llm-d.ai/active-ports")
            .or(of_pool)
            .is_none_or(|list| list.split(',').any(|item| item.trim().parse() == Ok(port)))
    };
    let role = match mark(Preset::LlmD, ROLE) {
        // It only encodes media.
        Some("encode") => return None,
        Some("prefill" | "encode-prefill") => Some(Role::Prefill),
        Some("decode") => Some(Role::Decode),
        _ => None,
    };
    let usual_ports = preset.map(|preset| match preset {
        Preset::LlmD if pod.labels().contains_key(GUIDE) => (5556, 5559),
        Preset::LlmD => (5556, 5557),
        Preset::Aibrix => (5557, 5558),
    });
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
            role,
            takes_requests: status.is_ready() && pod.metadata.deletion_timestamp.is_none(),
            // With more ports than that, the replay port is another rank's event port.
            usual_ports: usual_ports.map(|(events, replay)| {
                (events, (ports.len() <= usize::from(replay - events)).then_some(replay))
            }),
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
    fn llm_d_pods_are_known_by_their_labels_and_those_that_only_encode_are_left_out() {
        for (labels, expected) in [
            (json!({"llm-d.ai/inference-serving": "true"}), "None Some((5556, Some(5557)))"),
            (json!({GUIDE: "g", ROLE: "decode"}), "Some(Decode) Some((5556, Some(5559)))"),
            (json!({GUIDE: "g", ROLE: "encode-prefill"}), "Some(Prefill) Some((5556, Some(5559)))"),
            (json!({GUIDE: "g", ROLE: "encode"}), ""),
            (json!({GUIDE: "g", "app": "gateway"}), ""),
        ] {
            let pods = [pod("a", "1.0.0.1", "Ready", labels)];
            let members = of(pods.iter().filter(|it| Preset::LlmD.is_engine(it)), &[], Some(Preset::LlmD));
            let show = |it: &Member| format!("{:?} {:?}", it.role, it.usual_ports);
            assert_eq!(members.iter().map(show).collect::<String>(), expected);
        }
    }

    #[test]
    fn a_pod_serves_only_on_its_active_ports() {
        let mut pod = pod("a", "1.0.0.1", "Ready", json!({}));
        pod.annotations_mut().insert("inference.networking.k8s.io/active-ports".into(), "1, 3".into());
        let members = of([&pod].into_iter(), &[1, 2, 3], None);
        assert_eq!(members.iter().map(|it| it.position).collect::<Vec<_>>(), [0, 2]);
    }

    #[test]
    fn a_reused_address_belongs_to_the_living_pod() {
        let pods = ["Running", "Ready", "Failed"].map(|state| pod(state, "1.0.0.1", state, json!({})));
        let members = of(pods.iter(), &[], Some(Preset::LlmD));
        assert!(members.len() == 1 && members[0].takes_requests && of(pods.iter(), &[], None).len() == 2);
    }
}
