//! Watching the API server.

use std::convert::Infallible;
use std::error::Error;
use std::time::Duration;

use kube::runtime::watcher;
use kube::{Api, Client, Config};
use tokio::time::{Instant, sleep};

use crate::mirror::Mirror;
use crate::objects::{self, Pod, Pool, PoolSpec};
use crate::{Member, Preset, members};

const FIRST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Debug)]
pub struct Selection {
    /// By default that of the pod, or of the kubeconfig's context.
    pub namespace: Option<String>,
    /// With a pool, it narrows the pool's own.
    pub labels: Option<String>,
    pub pool: Option<String>,
    pub preset: Option<Preset>,
    /// For pods outside a pool.
    pub ports: Vec<u16>,
}

pub struct Cluster {
    client: Client,
    namespace: String,
    selection: Selection,
}

impl Cluster {
    /// Reads the kubeconfig or the pod's service account. It does not reach the server yet.
    pub async fn new(selection: Selection) -> Result<Self, String> {
        let mut config = Config::infer().await.map_err(|error| error.to_string())?;
        config.connect_timeout = Some(CONNECT_TIMEOUT);
        let namespace = selection.namespace.clone().unwrap_or_else(|| config.default_namespace.clone());
        Ok(Self {
            client: Client::try_from(config).map_err(|error| error.to_string())?,
            namespace,
            selection,
        })
    }

    /// Tells all members at each change, and what is wrong, if anything. While they cannot be
    /// known it tells only the latter.
    pub async fn follow(&self, mut tell: impl FnMut(Option<Vec<Member>>, Option<String>)) -> Infallible {
        let mut pause = FIRST_PAUSE;
        loop {
            let began = Instant::now();
            let Err(error) = self.watch(&mut tell).await;
            // Watches end in many ordinary ways. What matters is whether the next one begins.
            if began.elapsed() > LONGEST_PAUSE && matches!(error, watcher::Error::WatchError(_)) {
                pause = FIRST_PAUSE;
            } else {
                tell(None, Some(explain(&error)));
                pause = if began.elapsed() > LONGEST_PAUSE {
                    FIRST_PAUSE
                } else {
                    LONGEST_PAUSE.min(pause * 3 / 2)
                };
            }
            sleep(pause).await;
        }
    }

    async fn watch(
        &self,
        tell: &mut impl FnMut(Option<Vec<Member>>, Option<String>),
    ) -> watcher::Result<Infallible> {
        let Selection { labels, pool, preset, ports, .. } = &self.selection;
        let Some(name) = pool else {
            let labels = labels.as_deref().or(preset.map(Preset::labels)).unwrap_or_default();
            return self.watch_pods(labels, ports, tell).await;
        };
        let api = Api::namespaced_with(self.client.clone(), &self.namespace, &objects::pools());
        let mut pools =
            Mirror::<Pool>::new(api, watcher::Config::default().fields(&format!("metadata.name={name}")));
        let mut spec = next_spec(&mut pools, None).await?;
        loop {
            let own: Vec<_> = spec.iter().flat_map(PoolSpec::labels).collect();
            let ports = spec.as_ref().map(PoolSpec::ports).unwrap_or_default();
            let pods = async {
                if own.is_empty() || ports.is_empty() {
                    let fault = if spec.is_some() { "has no labels or no ports" } else { "does not exist" };
                    let message = format!("the InferencePool {name:?} in {:?} {fault}", self.namespace);
                    tell(Some(Vec::new()), Some(message));
                    return std::future::pending().await;
                }
                self.watch_pods(&[&own[..], labels.as_slice()].concat().join(","), &ports, tell).await
            };
            spec = tokio::select! {
                next = next_spec(&mut pools, Some(&spec)) => next?,
                failure = pods => return failure,
            };
        }
    }

    async fn watch_pods(
        &self,
        labels: &str,
        ports: &[u16],
        tell: &mut impl FnMut(Option<Vec<Member>>, Option<String>),
    ) -> watcher::Result<Infallible> {
        let api = Api::namespaced_with(self.client.clone(), &self.namespace, &objects::pods());
        let mut pods = Mirror::<Pod>::new(api, watcher::Config::default().labels(labels));
        loop {
            pods.changed().await?;
            let Selection { labels, pool, preset, .. } = &self.selection;
            let selecting = preset.filter(|_| labels.is_none() && pool.is_none());
            let engines = pods.objects.values().filter(|pod| selecting.is_none_or(|it| it.is_engine(pod)));
            tell(Some(members::of(engines, ports, *preset)), None);
        }
    }
}

/// Waits until the pool differs from what is `known`. Its status changes often, and means nothing here.
async fn next_spec(
    pools: &mut Mirror<Pool>,
    known: Option<&Option<PoolSpec>>,
) -> watcher::Result<Option<PoolSpec>> {
    loop {
        pools.changed().await?;
        let spec = pools.objects.values().next().map(|pool| pool.spec.clone());
        if known != Some(&spec) {
            return Ok(spec);
        }
    }
}

fn explain(error: &watcher::Error) -> String {
    use watcher::Error::{InitialListFailed, WatchError, WatchStartFailed};
    match error {
        InitialListFailed(kube::Error::Api(status)) if status.code == 404 => {
            "the cluster does not have the resource inferencepools.inference.networking.k8s.io/v1".to_owned()
        }
        InitialListFailed(kube::Error::Api(status))
        | WatchStartFailed(kube::Error::Api(status))
        | WatchError(status) => {
            format!("the API server answers {}: {}", status.code, status.message)
        }
        _ => {
            let causes = std::iter::successors(Some(error as &dyn Error), |&error| error.source());
            format!("cannot watch the API server: {}", causes.last().unwrap_or(error))
        }
    }
}
