//! Whether this replica should be sent requests.

use crate::registry::Registry;

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Readiness {
    /// The warm start is over, whatever came of it.
    pub(crate) is_warm: bool,
    /// No deadline ends this, or a rollout would replace good replicas with ones that know no worker.
    pub(crate) awaits_pods: bool,
    /// The same for replicas that cannot reach any of the pods.
    pub(crate) awaits_model: bool,
    pub(crate) is_stopping: bool,
}

impl Readiness {
    pub(crate) fn obstacle(&self) -> Option<&'static str> {
        match self {
            Self { is_stopping: true, .. } => Some("the service is stopping"),
            Self { awaits_pods: true, .. } => Some("Kubernetes has not listed the pods yet"),
            Self { is_warm: false, .. } => Some("the warm start is still under way"),
            Self { awaits_model: true, .. } => Some("no pod has told its model yet"),
            _ => None,
        }
    }
}

impl Registry {
    /// Why it is not ready.
    pub(crate) fn obstacle(&self) -> Option<&'static str> {
        self.readiness.borrow().obstacle()
    }

    pub(crate) fn is_warm(&self) -> bool {
        self.readiness.borrow().is_warm
    }

    pub(crate) fn warmed(&self) -> impl Future<Output = ()> + use<> {
        let mut readiness = self.readiness.subscribe();
        async move { readiness.wait_for(|it| it.is_warm).await.map(drop).unwrap_or_default() }
    }

    pub(crate) fn end_warm_start(&self) {
        self.readiness.send_modify(|it| it.is_warm = true);
    }
}
