//! Exporting spans over OTLP, as OpenTelemetry's variables say.

use anyhow::{Context, Result};
use opentelemetry::{KeyValue, global};
use opentelemetry_otlp::tonic_types::transport::ClientTlsConfig;
use opentelemetry_otlp::{SpanExporter, WithTonicConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::SdkTracerProvider;
use tracing::{info, warn};

pub struct Telemetry(SdkTracerProvider);

/// An empty one counts as unset.
fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|it| it.trim().to_ascii_lowercase()).filter(|it| !it.is_empty())
}

/// The one for traces has precedence over the general one.
fn exporter_variable(name: &str) -> Option<String> {
    variable(&format!("OTEL_EXPORTER_OTLP_TRACES_{name}"))
        .or_else(|| variable(&format!("OTEL_EXPORTER_OTLP_{name}")))
}

impl Telemetry {
    /// `None` unless the variables turn tracing on. The runtime that calls this must go on running until [`Telemetry::stop`].
    pub fn start() -> Result<Option<Self>> {
        let endpoint = exporter_variable("ENDPOINT");
        let is_chosen = |names: String| names.split(',').any(|it| it.trim() == "otlp");
        let is_wanted = variable("OTEL_TRACES_EXPORTER").map_or(endpoint.is_some(), is_chosen);
        if !is_wanted || variable("OTEL_SDK_DISABLED").is_some_and(|it| it == "true") {
            return Ok(None);
        }
        let is_secure = endpoint.is_some_and(|it| !it.starts_with("http://"));
        let exporter = match exporter_variable("PROTOCOL").as_deref() {
            // Left to itself, the exporter would trust no authority.
            Some("grpc") if is_secure => SpanExporter::builder()
                .with_tonic()
                .with_tls_config(ClientTlsConfig::new().with_native_roots())
                .build(),
            Some("grpc" | "http/protobuf") | None => SpanExporter::builder().build(),
            Some(other) => {
                anyhow::bail!("OTEL_EXPORTER_OTLP_PROTOCOL is {other:?}; it must be http/protobuf or grpc")
            }
        };
        let exporter = exporter.context("cannot use the OTEL_EXPORTER_OTLP variables")?;
        let is_named = variable("OTEL_SERVICE_NAME").is_some()
            || variable("OTEL_RESOURCE_ATTRIBUTES").is_some_and(|it| it.contains("service.name"));
        let own = [("service.version", env!("CARGO_PKG_VERSION"))]
            .into_iter()
            .chain((!is_named).then_some(("service.name", "kvatlas")));
        let resource =
            Resource::builder().with_attributes(own.map(|(key, value)| KeyValue::new(key, value))).build();
        let provider =
            SdkTracerProvider::builder().with_resource(resource).with_batch_exporter(exporter).build();
        global::set_text_map_propagator(TraceContextPropagator::new());
        global::set_tracer_provider(provider.clone());
        kvatlas_dispatcher::trace::turn_on();
        info!("tracing");
        Ok(Some(Self(provider)))
    }

    /// Sends the last spans, for at most five seconds.
    pub async fn stop(self) {
        if let Ok(Err(error)) = tokio::task::spawn_blocking(move || self.0.shutdown()).await {
            warn!(%error, "the last spans were not sent");
        }
    }
}
