//! Logs on stderr, and traces over OTLP as the standard `OTEL_*` variables say.

use std::{
    env,
    sync::{Arc, LazyLock},
};

use opentelemetry::{
    Context, InstrumentationScope, KeyValue,
    trace::{SpanContext, TraceContextExt, TraceFlags, TracerProvider},
};
use opentelemetry_sdk::{
    Resource,
    error::{OTelSdkError, OTelSdkResult},
    trace::{SdkTracer, SdkTracerProvider, SpanData, SpanExporter},
};
use retinue_proto::mesh::Trace;
use tokio::runtime::Handle;
use tracing::Level;
use tracing_subscriber::{Layer, filter, layer::SubscriberExt, util::SubscriberInitExt};

/// Exists only when an endpoint is configured.
#[derive(Clone, Debug)]
pub struct Tracing {
    provider: SdkTracerProvider,
    pub tracer: SdkTracer,
    exporter: Exporter,
    /// Whether prompts, arguments and results are recorded.
    pub content: bool,
}

#[derive(Clone, Copy)]
pub struct Logs {
    pub level: Level,
    /// One JSON object to a line, in place of text.
    pub json: bool,
}

/// Installs the process's logger and, given an endpoint, its tracer.
pub fn init(role: &str, Logs { level, json }: Logs) -> Result<Option<Tracing>, String> {
    let tracing = is_configured("TRACES")
        .then(|| Tracing::new(role))
        .transpose()?;
    let logs = tracing_subscriber::fmt::layer()
        .with_writer(std::io::stderr)
        .with_target(false);
    let logs = if json {
        logs.json()
            .flatten_event(true)
            .with_span_list(false)
            .boxed()
    } else {
        logs.boxed()
    };
    // Libraries log what they send, secrets included, so their levels stay down whatever ours is.
    let logs = logs.with_filter(
        filter::Targets::new()
            .with_target("retinue", level)
            .with_target("rmcp", filter::LevelFilter::OFF)
            .with_default(Level::ERROR),
    );
    tracing_subscriber::registry()
        .with(logs)
        .try_init()
        .map_err(|error| error.to_string())?;
    Ok(tracing)
}

fn setting(name: &str) -> Option<String> {
    env::var(name)
        .ok()
        .filter(|value| !value.is_empty())
        .map(|value| value.to_lowercase())
}

/// `signal` is `TRACES` or `METRICS`.
pub(crate) fn is_configured(signal: &str) -> bool {
    setting("OTEL_EXPORTER_OTLP_ENDPOINT")
        .or_else(|| setting(&format!("OTEL_EXPORTER_OTLP_{signal}_ENDPOINT")))
        .is_some()
        && setting("OTEL_SDK_DISABLED").is_none_or(|value| value != "true")
        && setting(&format!("OTEL_{signal}_EXPORTER")).is_none_or(|value| value != "none")
}

/// Each process is an instance of its own, or the counters of replicas would overwrite one another.
pub(crate) fn resource(role: &str) -> Resource {
    static INSTANCE: LazyLock<String> = LazyLock::new(|| format!("{:016x}", fastrand::u64(..)));
    let is_set = |key: &str| {
        setting("OTEL_RESOURCE_ATTRIBUTES")
            .is_some_and(|attributes| attributes.contains(&format!("{key}=")))
    };
    let name = (!is_set("service.name") && setting("OTEL_SERVICE_NAME").is_none())
        .then(|| KeyValue::new("service.name", role.to_owned()));
    let instance = (!is_set("service.instance.id"))
        .then(|| KeyValue::new("service.instance.id", INSTANCE.as_str()));
    Resource::builder()
        .with_attributes(name.into_iter().chain(instance))
        .build()
}

pub fn scope() -> InstrumentationScope {
    InstrumentationScope::builder("retinue")
        .with_version(env!("CARGO_PKG_VERSION"))
        .build()
}

/// The identity of a span of a run's trace.
pub fn span_context(trace: &Trace, span: u64) -> SpanContext {
    let flags = TraceFlags::default().with_sampled(trace.sampled);
    SpanContext::new(
        trace.id().into(),
        span.into(),
        flags,
        true,
        trace.state.parse().unwrap_or_default(),
    )
}

/// The context for work under a span of a run's trace.
pub fn under(trace: &Trace, span: u64) -> Context {
    Context::new().with_remote_span_context(span_context(trace, span))
}

impl Tracing {
    fn new(role: &str) -> Result<Self, String> {
        let resource = resource(role);
        let mut otlp = opentelemetry_otlp::SpanExporter::builder()
            .build()
            .map_err(|error| {
                format!("cannot export traces: {error}; check the OTEL_EXPORTER_OTLP_* variables")
            })?;
        otlp.set_resource(&resource);
        let exporter = Exporter {
            otlp: Arc::new(otlp),
            runtime: Handle::current(),
        };
        let provider = SdkTracerProvider::builder()
            .with_resource(resource)
            .with_batch_exporter(exporter.clone())
            .build();
        let content = setting("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT")
            .is_some_and(|value| matches!(value.as_str(), "true" | "span_only" | "span_and_event"));
        Ok(Self {
            tracer: provider.tracer_with_scope(scope()),
            provider,
            exporter,
            content,
        })
    }

    /// Sends spans now, and says whether the collector took them.
    pub async fn export(&self, spans: Vec<SpanData>) -> OTelSdkResult {
        self.exporter.export(spans).await
    }

    /// Sends the spans that are still buffered.
    pub async fn shut_down(self) {
        tokio::task::spawn_blocking(move || self.provider.shutdown())
            .await
            .ok();
    }
}

/// The SDK batches on a thread of its own, but the exporter's sockets need the runtime.
#[derive(Clone, Debug)]
struct Exporter {
    otlp: Arc<opentelemetry_otlp::SpanExporter>,
    runtime: Handle,
}

impl SpanExporter for Exporter {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        let otlp = self.otlp.clone();
        let exported = self
            .runtime
            .spawn(async move { otlp.export(batch).await })
            .await;
        exported.unwrap_or(Err(OTelSdkError::AlreadyShutdown))
    }
}
