//! A dispatcher with its servers.

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::{Args, FromArgMatches};
use kvatlas_dispatcher::lifecycle::Running;
use kvatlas_dispatcher::{Config, StartError, flags};
use tokio::task::JoinSet;
use tracing::info;

use crate::api::{Access, Api};
use crate::http::HttpServer;
use crate::picker::{Grpc, PickerSettings};
use crate::proxy::{Proxy, ProxySettings};

const API_DRAIN_TIMEOUT: Duration = Duration::from_secs(5);

/// What the servers are told.
#[derive(clap::Args)]
pub struct Settings {
    /// The address of the API
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8080", value_parser = flags::address)]
    listen: SocketAddr,

    /// Listen beyond loopback without a token
    #[arg(long, value_name = "BOOL", default_value = "false")]
    allow_unauthenticated: bool,

    #[command(flatten)]
    proxy: ProxySettings,

    #[command(flatten)]
    picker: PickerSettings,

    /// How long the proxy's and the picker's requests may go on after SIGTERM
    #[arg(long, value_name = "TIME", default_value = "20s", value_parser = flags::duration)]
    drain_timeout: Duration,
}

/// Starts a dispatcher, and words its error for a command line.
pub async fn start_dispatcher(config: Config) -> Result<Running> {
    // Some causes begin with the value.
    Running::start(config).await.map_err(|StartError { setting, cause, .. }| match setting {
        "workers" => anyhow!("cannot use {cause}"),
        "pods" => anyhow!("cannot use Kubernetes: {cause}"),
        "record" => anyhow!("cannot use the file for recording, {cause}"),
        "hash_backend" => anyhow!("cannot use --hash-backend gpu: {cause}"),
        "state_dir" | "events_listen" => anyhow!("cannot use --{} {cause}", setting.replace('_', "-")),
        _ => anyhow!("cannot use --{}: {cause}", setting.replace('_', "-")),
    })
}

pub struct Service {
    pub dispatcher: Running,
    api: HttpServer,
    /// The proxy and the picker.
    request_paths: Vec<HttpServer>,
    drain_timeout: Duration,
    _tasks: JoinSet<Infallible>,
}

impl Service {
    /// Returns once every port is open. The warm start goes on behind it.
    pub async fn start(config: Config, settings: Settings) -> Result<Self> {
        let Settings { listen, allow_unauthenticated, proxy, picker, drain_timeout } = settings;
        picker.check()?;
        proxy.check(&config)?;
        let may_have_url = config.pods.is_some()
            || config.workers.is_empty()
            || config.workers.values().any(|it| it.url.is_some());
        ensure!(
            may_have_url || proxy.proxy_listen.or(picker.ext_proc_listen).is_none(),
            "the proxy and the picker need workers with an HTTP address; a [[workers]] table takes `url` beside `events`"
        );
        let access = match config.token.clone() {
            Some(token) => Access::Token(token),
            None if allow_unauthenticated => Access::Unauthenticated,
            None if listen.ip().to_canonical().is_loopback() => Access::Loopback,
            None => bail!(
                "--listen {listen} can be reached from other machines; give --token or --token-file, or waive that with --allow-unauthenticated"
            ),
        };
        let threads = config.thread_count();
        let mut dispatcher = start_dispatcher(config).await?;
        let registry = &dispatcher.registry;
        let mut page = std::mem::take(&mut dispatcher.page);
        let mut request_paths = Vec::new();
        let mut _tasks = JoinSet::new();
        if let Some(listen) = proxy.proxy_listen {
            let proxy = Proxy::new(proxy, registry.clone(), &mut page);
            let server = HttpServer::start(listen, threads, proxy, registry.supervisor.clone())
                .with_context(|| format!("cannot use --proxy-listen {listen}"))?;
            info!(address = %server.address(), "proxying");
            request_paths.push(server);
        }
        if let Some(listen) = picker.ext_proc_listen {
            let made = Grpc::new(picker, registry.clone(), &mut page).await;
            let (grpc, reporting) =
                made.map_err(|cause| anyhow!("cannot use --ext-proc-cert and --ext-proc-key: {cause}"))?;
            let server = HttpServer::start(listen, threads, grpc, registry.supervisor.clone())
                .with_context(|| format!("cannot use --ext-proc-listen {listen}"))?;
            info!(address = %server.address(), "picking endpoints");
            _tasks.spawn(reporting);
            request_paths.push(server);
        }
        let api = Api::new(registry.clone(), page, access);
        let api = HttpServer::start(listen, threads, api, registry.supervisor.clone())
            .with_context(|| format!("cannot use --listen {listen}"))?;
        info!(address = %api.address(), "listening");
        *registry.server_runtimes.lock() =
            request_paths.iter().chain([&api]).flat_map(|it| it.runtimes.clone()).collect();
        Ok(Self { dispatcher, api, request_paths, drain_timeout, _tasks })
    }

    /// With only the API, which has no token.
    pub async fn on_loopback(config: Config, listen: SocketAddr) -> Result<Self> {
        ensure!(listen.ip().is_loopback(), "there is no token, so --listen must be on loopback");
        let defaults = Settings::augment_args(clap::Command::default()).try_get_matches_from([""])?;
        Self::start(config, Settings { listen, ..Settings::from_arg_matches(&defaults)? }).await
    }

    /// Of the API.
    pub fn url(&self) -> String {
        format!("http://{}", self.api.address())
    }

    /// Finishes the requests under way, the capture and a last snapshot.
    pub async fn stop(self) -> io::Result<()> {
        self.dispatcher.registry.readiness.0.send_modify(|it| it.is_stopping = true);
        futures_util::future::join_all(self.request_paths.into_iter().map(|it| it.stop(self.drain_timeout)))
            .await;
        self.api.stop(API_DRAIN_TIMEOUT).await;
        self.dispatcher.stop().await
    }
}
