//! Whether this replica should be sent requests.

use tokio::sync::watch;

#[derive(Debug, Default)]
pub struct Readiness(pub watch::Sender<Progress>);

#[derive(Clone, Copy, Debug, Default)]
pub struct Progress {
    /// The warm start is over, whatever came of it.
    pub(crate) is_restored: bool,
    /// No deadline ends this, or a rollout would replace good replicas with ones that know no worker.
    pub(crate) awaits_pods: bool,
    /// The same for replicas that cannot reach any of the pods.
    pub(crate) awaits_model: bool,
    pub is_stopping: bool,
}

impl Readiness {
    /// Why it is not ready.
    pub fn obstacle(&self) -> Option<&'static str> {
        if self.is_stopping() { Some("the service is stopping") } else { self.start_obstacle() }
    }

    pub fn is_stopping(&self) -> bool {
        self.0.borrow().is_stopping
    }

    /// Why it may not know all of its workers yet.
    pub fn start_obstacle(&self) -> Option<&'static str> {
        match *self.0.borrow() {
            Progress { awaits_pods: true, .. } => Some("Kubernetes has not listed the pods yet"),
            Progress { is_restored: false, .. } => Some("the warm start is still under way"),
            Progress { awaits_model: true, .. } => Some("no pod has told its model yet"),
            _ => None,
        }
    }

    pub fn is_restored(&self) -> bool {
        self.0.borrow().is_restored
    }

    pub async fn restored(&self) {
        self.0.subscribe().wait_for(|it| it.is_restored).await.map(drop).unwrap_or_default()
    }

    pub(crate) fn end_warm_start(&self) {
        self.0.send_modify(|it| it.is_restored = true);
    }
}
