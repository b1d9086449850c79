//! A dispatcher with its servers.

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::{Args, FromArgMatches};
use kvatlas_dispatcher::heap::default_limit;
use kvatlas_dispatcher::lifecycle::Running;
use kvatlas_dispatcher::{Config, StartError, flags};
use tokio::task::JoinSet;
use tracing::info;

use crate::api::{Access, Api};
use crate::flows::FlowSettings;
use crate::http::{Capacity, HttpServer, connection_limit};
use crate::intake::Intake;
use crate::memory::Budget;
use crate::picker::{Grpc, PickerSettings};
use crate::proxy::{Proxy, ProxySettings};
use crate::tls::{Tls, TlsFiles};

const API_DRAIN_TIMEOUT: Duration = Duration::from_secs(5);

/// What the servers are told.
#[derive(clap::Args)]
pub struct Settings {
    /// The address of the API
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8080", value_parser = flags::address)]
    listen: SocketAddr,

    /// A PEM certificate chain, with which the API speaks TLS
    #[arg(long, value_name = "FILE")]
    api_tls_cert: Option<PathBuf>,

    /// The PEM key of the API's certificate
    #[arg(long, value_name = "FILE")]
    api_tls_key: Option<PathBuf>,

    /// Listen beyond loopback without a token
    #[arg(long, value_name = "BOOL", default_value = "false")]
    allow_unauthenticated: bool,

    #[command(flatten)]
    proxy: ProxySettings,

    #[command(flatten)]
    picker: PickerSettings,

    #[command(flatten)]
    flows: FlowSettings,

    /// The most that requests and their answers may take. By default 1GiB, or a quarter of the container's memory if that is less
    #[arg(long, value_name = "SIZE", value_parser = flags::size)]
    request_memory: Option<usize>,

    /// How long the proxy and the picker go on taking requests after SIGTERM, so that a balancer can notice
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = flags::duration_or_zero)]
    shutdown_delay: Duration,

    /// How long their requests may go on after that
    #[arg(long, value_name = "TIME", default_value = "10m", value_parser = flags::duration)]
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
        "state_dir" | "events_listen" | "ca_file" => {
            anyhow!("cannot use --{} {cause}", setting.replace('_', "-"))
        }
        _ => anyhow!("cannot use --{}: {cause}", setting.replace('_', "-")),
    })
}

pub struct Service {
    pub dispatcher: Running,
    api: HttpServer,
    /// The proxy and the picker.
    request_paths: Vec<HttpServer>,
    shutdown_delay: Duration,
    drain_timeout: Duration,
    _tasks: JoinSet<Infallible>,
}

impl Service {
    /// Returns once every port is open. The warm start goes on behind it.
    pub async fn start(mut config: Config, settings: Settings) -> Result<Self> {
        let Settings {
            listen,
            allow_unauthenticated,
            mut proxy,
            mut picker,
            shutdown_delay,
            drain_timeout,
            ..
        } = settings;
        picker.check()?;
        proxy.check(&config)?;
        settings
            .flows
            .check(config.has_queue() && proxy.proxy_listen.or(picker.ext_proc_listen).is_some())?;
        let api_tls =
            TlsFiles::of(settings.api_tls_cert, settings.api_tls_key, "--api-tls", "api_certificate")?;
        let proxy_tls = TlsFiles::of(
            proxy.proxy_tls_cert.take(),
            proxy.proxy_tls_key.take(),
            "--proxy-tls",
            "proxy_certificate",
        )?;
        let picker_tls = TlsFiles::of(
            picker.ext_proc_cert.take(),
            picker.ext_proc_key.take(),
            "--ext-proc",
            "certificate",
        )?;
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
        let capacity = Capacity {
            threads: config.thread_count(),
            connection_limit: connection_limit(config.queue_limit)?,
        };
        // A flood that waits must leave connections for the other tenants.
        config.queue_limit.get_or_insert(capacity.connection_limit as usize / 2);
        let request_memory = settings.request_memory.unwrap_or_else(|| default_limit(4));
        // The other half is for the requests under way, and for those that would displace a waiting one.
        config.queue_bytes = request_memory / 2;
        let mut dispatcher = start_dispatcher(config).await?;
        let registry = &dispatcher.registry;
        let mut page = std::mem::take(&mut dispatcher.page);
        let mut request_paths = Vec::new();
        let mut _tasks = JoinSet::new();
        let memory = Budget::new(request_memory);
        page.register_collector(Box::new(memory.clone()));
        let intake = Arc::new(Intake {
            registry: registry.clone(),
            memory: memory.clone(),
            stored: Default::default(),
            flows: settings.flows,
            traffic: Arc::default(),
        });
        let traffic = intake.traffic.clone();
        let load = |files: Option<TlsFiles>| files.map(|it| it.load(registry)).transpose();
        if let Some(listen) = proxy.proxy_listen {
            let proxy = Proxy::new(proxy, intake.clone(), &mut page)?;
            _tasks.extend(proxy.keys.clone().map(|keys| keys.follow(registry.clone())));
            let server =
                HttpServer::start(listen, capacity, proxy, load(proxy_tls)?, registry.supervisor.clone())
                    .with_context(|| format!("cannot use --proxy-listen {listen}"))?;
            info!(address = %server.address(), "proxying");
            request_paths.push(server);
        }
        if let Some(listen) = picker.ext_proc_listen {
            let tls = load(picker_tls)?.map_or_else(Tls::self_signed, Ok)?;
            let (grpc, reporting) = Grpc::new(picker, intake, &mut page).await;
            let server = HttpServer::start(listen, capacity, grpc, Some(tls), registry.supervisor.clone())
                .with_context(|| format!("cannot use --ext-proc-listen {listen}"))?;
            info!(address = %server.address(), "picking endpoints");
            _tasks.spawn(reporting);
            request_paths.push(server);
        }
        let api = Api::new(registry.clone(), page, memory, traffic, access);
        let api = HttpServer::start(listen, capacity, api, load(api_tls)?, registry.supervisor.clone())
            .with_context(|| format!("cannot use --listen {listen}"))?;
        info!(address = %api.address(), "listening");
        *registry.server_runtimes.lock() =
            request_paths.iter().chain([&api]).flat_map(|it| it.runtimes.clone()).collect();
        Ok(Self { dispatcher, api, request_paths, shutdown_delay, drain_timeout, _tasks })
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

    /// Says that it is not ready, and finishes the requests of the proxy and the picker. Dropping this cuts them off.
    pub async fn drain(&mut self, waits_for_balancer: bool) {
        self.dispatcher.registry.readiness.0.send_modify(|it| it.is_stopping = true);
        self.dispatcher.registry.router.drain();
        let servers = std::mem::take(&mut self.request_paths);
        if waits_for_balancer && !servers.is_empty() {
            tokio::time::sleep(self.shutdown_delay).await;
        }
        futures_util::future::join_all(servers.into_iter().map(|it| it.stop(self.drain_timeout))).await;
    }

    /// Finishes the requests under way, the capture and a last snapshot.
    pub async fn stop(mut self) -> io::Result<()> {
        self.drain(false).await;
        self.api.stop(API_DRAIN_TIMEOUT).await;
        self.dispatcher.stop().await
    }
}
