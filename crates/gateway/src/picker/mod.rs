//! The Endpoint Picker, which Envoy asks over ext_proc. `docs/picker.md` describes it.

mod answer;
mod conversation;
mod incoming;
mod messages;
mod pick;
mod retries;
mod settings;

use std::convert::Infallible;
use std::sync::Arc;

use axum::body::Body;
use axum::response::Response;
use envoy_types::pb::envoy::service::ext_proc::v3::external_processor_server::{
    ExternalProcessor, ExternalProcessorServer, SERVICE_NAME,
};
use envoy_types::pb::envoy::service::ext_proc::v3::{ProcessingRequest, ProcessingResponse};
use futures_util::stream::BoxStream;
use hyper::body::Incoming;
use hyper::service::Service as _;
use hyper_util::service::TowerToHyperService;
use kvatlas_dispatcher::counters::{Counters, Page};
use kvatlas_dispatcher::registry::Registry;
use tonic::{Status, Streaming};
use tonic_health::ServingStatus;
use tonic_health::pb::health_server::HealthServer;
use tonic_health::server::{HealthReporter, HealthService};

use self::conversation::Conversation;
pub(crate) use self::settings::PickerSettings;
use crate::body::MAX_JSON_BYTES;
use crate::connection::Handler;
use crate::intake::Intake;

/// A buffered body comes as one message.
const MAX_MESSAGE_BYTES: usize = MAX_JSON_BYTES + (1 << 20);

struct Picker {
    settings: PickerSettings,
    registry: Arc<Registry>,
    intake: Arc<Intake>,
    outcomes: Counters,
    retries: retries::Retries,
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
}

impl Grpc {
    /// With the task that keeps its health service true.
    pub(crate) async fn new(
        settings: PickerSettings,
        intake: Arc<Intake>,
        page: &mut Page,
    ) -> (Self, impl Future<Output = Infallible> + use<>) {
        let registry = intake.registry.clone();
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
        let picker = Picker { settings, registry, intake, outcomes, retries: Default::default() };
        let processor = ExternalProcessorServer::new(Processor(picker.into()))
            .max_decoding_message_size(MAX_MESSAGE_BYTES);
        let processor = TowerToHyperService::new(processor);
        let health = TowerToHyperService::new(health);
        (Self { processor, health }, reporting)
    }
}

impl Handler for Grpc {
    const IS_GRPC: bool = true;

    async fn answer(self: &Arc<Self>, request: hyper::Request<Incoming>) -> Response {
        let Ok(response) = match request.uri().path().starts_with("/grpc.health.") {
            true => self.health.call(request).await,
            false => self.processor.call(request).await,
        };
        response.map(Body::new)
    }
}

async fn report_readiness(reporter: &HealthReporter, is_ready: bool) {
    let status = if is_ready { ServingStatus::Serving } else { ServingStatus::NotServing };
    for service in ["", "readiness", SERVICE_NAME] {
        reporter.set_service_status(service, status).await;
    }
}
