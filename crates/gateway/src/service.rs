//! A dispatcher with its servers.

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use kvatlas_dispatcher::Config;
use kvatlas_dispatcher::lifecycle::Running;
use thiserror::Error;
use tokio::task::JoinSet;
use tracing::info;

use crate::api::{Access, Api};
use crate::http::HttpServer;
use crate::picker::Grpc;
use crate::proxy::Proxy;
use crate::{PickerSettings, ProxySettings};

const API_DRAIN_TIMEOUT: Duration = Duration::from_secs(5);

/// What the servers were told. By default there are none, and the service only follows its workers.
#[derive(Default)]
pub struct Settings {
    pub listen: Option<SocketAddr>,
    pub allow_unauthenticated: bool,
    pub proxy: Option<ProxySettings>,
    pub picker: Option<PickerSettings>,
    /// For the proxy and the picker.
    pub drain_timeout: Duration,
}

#[derive(Debug, Error)]
#[non_exhaustive]
pub enum StartError {
    #[error(
        "--listen {0} can be reached from other machines; give --token or --token-file, or waive that with --allow-unauthenticated"
    )]
    Unprotected(SocketAddr),
    #[error("cannot use {0}")]
    Unusable(String),
}

impl From<kvatlas_dispatcher::StartError> for StartError {
    fn from(kvatlas_dispatcher::StartError { setting, cause, .. }: kvatlas_dispatcher::StartError) -> Self {
        // Some causes begin with the value.
        Self::Unusable(match setting {
            "workers" => cause,
            "pods" => format!("Kubernetes: {cause}"),
            "record" => format!("the file for recording, {cause}"),
            "hash_backend" => format!("--hash-backend gpu: {cause}"),
            "state_dir" | "events_listen" => format!("--{} {cause}", setting.replace('_', "-")),
            _ => format!("--{}: {cause}", setting.replace('_', "-")),
        })
    }
}

fn unusable<E: std::fmt::Display>(flag: String) -> impl FnOnce(E) -> StartError {
    move |cause| StartError::Unusable(format!("{flag}: {cause}"))
}

pub struct Service {
    pub dispatcher: Running,
    api: Option<HttpServer>,
    /// The proxy and the picker.
    request_paths: Vec<HttpServer>,
    drain_timeout: Duration,
    _tasks: JoinSet<Infallible>,
}

impl Service {
    /// Returns once every port is open. The warm start goes on behind it.
    pub async fn start(config: Config, settings: Settings) -> Result<Self, StartError> {
        let access = match (config.token.clone(), settings.listen) {
            (Some(token), _) => Access::Token(token),
            _ if settings.allow_unauthenticated => Access::Unauthenticated,
            (_, Some(listen)) if !listen.ip().to_canonical().is_loopback() => {
                return Err(StartError::Unprotected(listen));
            }
            _ => Access::Loopback,
        };
        let threads = config.threads;
        let mut dispatcher = Running::start(config).await?;
        let (registry, text, mut page) =
            (&dispatcher.registry, &dispatcher.text, std::mem::take(&mut dispatcher.page));
        let (supervisor, mut request_paths, mut _tasks) = (&registry.supervisor, Vec::new(), JoinSet::new());
        if let Some(given @ ProxySettings { listen, .. }) = settings.proxy {
            let proxy = Proxy::new(given, registry.clone(), text.clone(), &mut page);
            let server = HttpServer::start(listen, threads, proxy, supervisor.clone())
                .map_err(unusable(format!("--proxy-listen {listen}")))?;
            info!(address = %server.address(), "proxying");
            request_paths.push(server);
        }
        if let Some(given @ PickerSettings { listen, .. }) = settings.picker {
            let made = Grpc::new(given, registry.clone(), text.clone(), &mut page).await;
            let (grpc, reporting) =
                made.map_err(unusable("--ext-proc-cert and --ext-proc-key".to_owned()))?;
            let server = HttpServer::start(listen, threads, grpc, supervisor.clone())
                .map_err(unusable(format!("--ext-proc-listen {listen}")))?;
            info!(address = %server.address(), "picking endpoints");
            _tasks.spawn(reporting);
            request_paths.push(server);
        }
        let serve = |listen| {
            let api = Api::new(registry.clone(), text.clone(), page, access);
            HttpServer::start(listen, threads, api, supervisor.clone())
                .inspect(|server| info!(address = %server.address(), "listening"))
                .map_err(unusable(format!("--listen {listen}")))
        };
        let api = settings.listen.map(serve).transpose()?;
        *registry.server_runtimes.lock() =
            request_paths.iter().chain(&api).flat_map(|it| it.runtimes.clone()).collect();
        Ok(Self { dispatcher, api, request_paths, drain_timeout: settings.drain_timeout, _tasks })
    }

    /// Where the API is served.
    pub fn address(&self) -> Option<SocketAddr> {
        self.api.as_ref().map(HttpServer::address)
    }

    /// Finishes the requests under way, the capture and a last snapshot.
    pub async fn stop(self) -> io::Result<()> {
        self.dispatcher.registry.readiness.send_modify(|it| it.is_stopping = true);
        futures_util::future::join_all(self.request_paths.into_iter().map(|it| it.stop(self.drain_timeout)))
            .await;
        if let Some(api) = self.api {
            api.stop(API_DRAIN_TIMEOUT).await;
        }
        self.dispatcher.stop().await
    }
}
