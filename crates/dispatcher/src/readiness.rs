//! Whether this replica should be sent requests.

use crate::registry::Registry;

#[derive(Clone, Copy, Debug, Default)]
pub struct Readiness {
    /// The warm start is over, whatever came of it.
    pub is_restored: bool,
    /// No deadline ends this, or a rollout would replace good replicas with ones that know no worker.
    pub(crate) awaits_pods: bool,
    /// The same for replicas that cannot reach any of the pods.
    pub(crate) awaits_model: bool,
    pub is_stopping: bool,
}

impl Readiness {
    pub fn obstacle(&self) -> Option<&'static str> {
        match self {
            Self { is_stopping: true, .. } => Some("the service is stopping"),
            Self { awaits_pods: true, .. } => Some("Kubernetes has not listed the pods yet"),
            Self { is_restored: false, .. } => Some("the warm start is still under way"),
            Self { awaits_model: true, .. } => Some("no pod has told its model yet"),
            _ => None,
        }
    }
}

impl Registry {
    /// Why it is not ready.
    pub fn obstacle(&self) -> Option<&'static str> {
        self.readiness.borrow().obstacle()
    }

    pub fn is_restored(&self) -> bool {
        self.readiness.borrow().is_restored
    }

    pub fn restored(&self) -> impl Future<Output = ()> + use<> {
        let mut readiness = self.readiness.subscribe();
        async move { readiness.wait_for(|it| it.is_restored).await.map(drop).unwrap_or_default() }
    }

    pub(crate) fn end_warm_start(&self) {
        self.readiness.send_modify(|it| it.is_restored = true);
    }
}
