//! Pods as workers.

use std::convert::Infallible;
use std::sync::Arc;

use kvatlas_engines::WorkerSpec;
use kvatlas_kubernetes::{Cluster, Member, Selection};
use kvatlas_route::Role;
use kvatlas_stream::{Endpoint, Source};
use parking_lot::Mutex;

use crate::registry::Registry;
use crate::worker::Origin;
use crate::worker_set::WorkerSet;

pub struct PodSettings {
    pub selection: Selection,
    pub model: Option<String>,
    /// The event and replay ports of a pod's first serving port, if they are not to be learned.
    pub ports: Option<(u16, Option<u16>)>,
    pub dial_in: bool,
}

/// Runs until it is dropped.
pub async fn follow(cluster: Cluster, settings: PodSettings, registry: Arc<Registry>) -> Infallible {
    let workers = Mutex::new(WorkerSet::new(registry.clone(), Origin::Kubernetes));
    let tell = |members: Option<Vec<Member>>, fault: Option<String>| {
        let refusal = members.and_then(|members| {
            let is_any_ready = members.iter().any(|it| it.takes_requests);
            let overlap = settings.overlap(&members);
            let outcome =
                workers.lock().replace(members.into_iter().map(|it| (it.name.clone(), settings.spec_of(it))));
            registry.readiness.0.send_modify(|it| {
                it.awaits_model = is_any_ready && (it.awaits_model || it.awaits_pods);
                it.awaits_pods &= fault.is_some();
            });
            outcome.err().or(overlap)
        });
        registry.dependencies.note("kubernetes", fault.or(refusal));
    };
    registry.supervisor.keep("kubernetes", || cluster.follow(tell)).await
}

impl PodSettings {
    fn overlap(&self, members: &[Member]) -> Option<String> {
        let (events, Some(replay)) = self.ports? else { return None };
        let is_too_close = members.iter().any(|member| member.position >= events.abs_diff(replay));
        is_too_close.then(|| {
            "--kube-events-port and --kube-replay-port overlap; each serving port takes the next of both"
                .into()
        })
    }

    fn spec_of(&self, member: Member) -> WorkerSpec {
        let at = |port: u16| {
            Some(Endpoint::Tcp {
                host: member.address.ip().to_string(),
                port: port.checked_add(member.position)?,
            })
        };
        let source = |(events, replay): (u16, Option<u16>)| {
            Some(Source { events: at(events)?, replay: replay.and_then(at) })
        };
        let (events, replay) = self.ports.and_then(source).map(|it| (it.events, it.replay)).unzip();
        let mut spec = WorkerSpec::default();
        spec.model = self.model.clone().or(member.model);
        spec.url = format!("http://{}", member.address).parse().ok();
        (spec.events, spec.replay) = (events, replay.flatten());
        spec.usual_source = member.usual_ports.and_then(source);
        spec.dials_in = self.dial_in;
        spec.cordoned = !member.takes_requests;
        spec.role = member.role;
        spec.serves_alone = spec.role == Some(Role::Decode);
        spec
    }
}
