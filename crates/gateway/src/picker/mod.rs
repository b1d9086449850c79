//! The Endpoint Picker, which Envoy asks over ext_proc. `docs/picker.md` describes it.

mod answer;
mod conversation;
mod messages;
mod pick;
mod settings;
mod tls;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use envoy_types::pb::envoy::service::ext_proc::v3::external_processor_server::{
    ExternalProcessor, ExternalProcessorServer, SERVICE_NAME,
};
use envoy_types::pb::envoy::service::ext_proc::v3::{ProcessingRequest, ProcessingResponse};
use futures_util::stream::BoxStream;
use hyper::server::conn::http2;
use hyper::service::{Service as _, service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use kvatlas_dispatcher::counters::{Counters, Page};
use kvatlas_dispatcher::registry::Registry;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::sync::{Notify, watch};
use tokio::time::timeout;
use tonic::{Status, Streaming};
use tonic_health::ServingStatus;
use tonic_health::pb::health_server::HealthServer;
use tonic_health::server::{HealthReporter, HealthService};

use self::conversation::Conversation;
pub(crate) use self::settings::PickerSettings;
use self::tls::Tls;
use crate::body::{BodyBudget, MAX_JSON_BYTES};
use crate::http::{Protocol, when_stopping};

const BODY_BUDGET_BYTES: usize = 256 << 20;
/// So that stalled uploads cannot crowd out ordinary requests.
const FREE_BODY_BYTES: usize = 128 << 10;
/// A buffered body comes as one message.
const MAX_MESSAGE_BYTES: usize = MAX_JSON_BYTES + (1 << 20);
/// Envoy opens another connection for more.
const MAX_STREAMS: u32 = 4096;
/// A gateway that has vanished must not keep its leases.
const KEEPALIVE: Duration = Duration::from_secs(20);

struct Picker {
    settings: PickerSettings,
    registry: Arc<Registry>,
    bodies: BodyBudget,
    outcomes: Counters,
}

struct Processor(Arc<Picker>);

#[tonic::async_trait]
impl ExternalProcessor for Processor {
    type ProcessStream = BoxStream<'static, Result<ProcessingResponse, Status>>;

    async fn process(
        &self,
        request: tonic::Request<Streaming<ProcessingRequest>>,
    ) -> Result<tonic::Response<Self::ProcessStream>, Status> {
        // The gateway's stream polls it, so when that ends it is dropped, and its leases with it.
        let conversation = Box::new(Conversation::new(self.0.clone(), request.into_inner()));
        let replies = futures_util::stream::unfold(conversation, |mut conversation| async {
            Some((conversation.next_reply().await.transpose()?, conversation))
        });
        Ok(tonic::Response::new(Box::pin(replies)))
    }
}

pub(crate) struct Grpc {
    processor: TowerToHyperService<ExternalProcessorServer<Processor>>,
    health: TowerToHyperService<HealthServer<HealthService>>,
    tls: Option<Tls>,
}

impl Grpc {
    /// With the task that keeps its health service true.
    pub(crate) async fn new(
        settings: PickerSettings,
        registry: Arc<Registry>,
        page: &mut Page,
    ) -> Result<(Self, impl Future<Output = Infallible> + use<>), String> {
        let tls = settings.ext_proc_cert.clone().zip(settings.ext_proc_key.clone());
        let tls = tls.map(|files| Tls::load(files, registry.clone())).transpose()?;
        let reporter = HealthReporter::new();
        reporter.set_service_status("liveness", ServingStatus::Serving).await;
        report_readiness(&reporter, false).await;
        let health = HealthServer::new(HealthService::from_health_reporter(reporter.clone()));
        let watched = registry.clone();
        let reporting = async move {
            let report = || async {
                let mut changes = watched.readiness.0.subscribe();
                loop {
                    report_readiness(&reporter, watched.readiness.obstacle().is_none()).await;
                    let Ok(()) = changes.changed().await else { return };
                }
            };
            watched.supervisor.keep("readiness", &report).await
        };
        let outcomes = Counters::register(page, "picks", "What the gateway was told", "outcome");
        let picker = Picker {
            settings,
            registry,
            bodies: BodyBudget::new(BODY_BUDGET_BYTES, FREE_BODY_BYTES),
            outcomes,
        };
        let processor = ExternalProcessorServer::new(Processor(picker.into()))
            .max_decoding_message_size(MAX_MESSAGE_BYTES);
        let processor = TowerToHyperService::new(processor);
        let health = TowerToHyperService::new(health);
        Ok((Self { processor, health, tls }, reporting))
    }

    async fn speak(
        self: &Arc<Self>,
        socket: impl AsyncRead + AsyncWrite + Unpin,
        stopping: watch::Receiver<bool>,
    ) {
        let has_asked = Notify::new();
        let service = service_fn(|request: hyper::Request<_>| {
            has_asked.notify_one();
            let this = self.clone();
            async move {
                if request.uri().path().starts_with("/grpc.health.") {
                    this.health.call(request).await
                } else {
                    this.processor.call(request).await
                }
            }
        });
        let mut builder = http2::Builder::new(TokioExecutor::new());
        builder.timer(TokioTimer::new()).max_concurrent_streams(MAX_STREAMS).keep_alive_interval(KEEPALIVE);
        let mut connection = std::pin::pin!(builder.serve_connection(TokioIo::new(socket), service));
        tokio::select! {
            _ = connection.as_mut() => {}
            // hyper would wait for ever for the preface.
            Err(_) = timeout(KEEPALIVE, has_asked.notified()) => {}
            () = when_stopping(stopping) => {
                connection.as_mut().graceful_shutdown();
                connection.await.unwrap_or_default();
            }
        }
    }
}

impl Protocol for Grpc {
    async fn serve(self: &Arc<Self>, socket: TcpStream, stopping: watch::Receiver<bool>) {
        match &self.tls {
            None => self.speak(socket, stopping).await,
            Some(tls) => {
                if let Some(socket) = tls.accept(socket).await {
                    self.speak(socket, stopping).await;
                }
            }
        }
    }
}

async fn report_readiness(reporter: &HealthReporter, is_ready: bool) {
    let status = if is_ready { ServingStatus::Serving } else { ServingStatus::NotServing };
    for service in ["", "readiness", SERVICE_NAME] {
        reporter.set_service_status(service, status).await;
    }
}
