//! Logs on stderr, and traces over OTLP as the standard `OTEL_*` variables say.

use std::{
    collections::HashMap,
    sync::{
        LazyLock,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use opentelemetry::{
    Context, InstrumentationScope, KeyValue,
    trace::{Span, SpanContext, TraceContextExt, TraceFlags, Tracer, TracerProvider},
};
use opentelemetry_sdk::{
    Resource,
    error::{OTelSdkError, OTelSdkResult},
    trace::{SdkTracer, SdkTracerProvider, SpanData, SpanExporter},
};
use retinue_model::{Millis, RunContext, Trace};
use tokio::{runtime::Handle, time::Instant};
use tracing::Level;
use tracing_subscriber::{Layer, filter, layer::SubscriberExt, util::SubscriberInitExt};

use crate::{
    collector::{Collector, count_dropped},
    otlp::{self, Signal, setting},
};

const MAX_CONTENT_BYTES: usize = 100_000;

/// For one batch of the spans that this process has made itself.
const EXPORT_TIMEOUT: Duration = Duration::from_secs(30);

/// The target of the spans that [`span!`](crate::span) makes. No other span is exported.
pub const SPAN_TARGET: &str = "run_trace";

/// A `tracing` span for a run's trace, with the arguments of [`tracing::info_span`].
///
/// It is disabled unless traces are exported and the code runs [`under`] a sampled span of a run.
/// So no work ever begins a trace of its own.
#[macro_export]
macro_rules! span {
    ($($arguments:tt)*) => {
        if $crate::telemetry::is_in_sampled_trace() {
            tracing::info_span!(target: $crate::telemetry::SPAN_TARGET, $($arguments)*)
        } else {
            tracing::Span::none()
        }
    };
}

/// The exporter of traces. It exists only when an endpoint is configured.
#[derive(Clone, Debug)]
pub struct Tracing {
    provider: SdkTracerProvider,
    /// For spans that began in another process, and so need a start time of their own.
    pub tracer: SdkTracer,
    /// For spans that are made from the log.
    pub collector: Collector,
    /// What spans record.
    pub detail: Detail,
}

/// What spans record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Detail {
    /// Names, times and usage.
    Outline,
    /// Also prompts, arguments and results.
    Content,
}

/// How a process logs.
#[derive(Clone, Copy)]
pub struct Logs {
    /// The least severe level that is written.
    pub level: Level,
    /// One JSON object to a line, in place of text.
    pub json: bool,
}

/// Installs the process's logger and, given an endpoint, its tracer.
pub fn init(role: &str, Logs { level, json }: Logs) -> Result<Option<Tracing>, String> {
    let tracing = Signal::Traces
        .is_configured()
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
            .with_target(SPAN_TARGET, filter::LevelFilter::OFF)
            .with_default(Level::ERROR),
    );
    let spans = tracing.as_ref().map(|tracing| {
        tracing_opentelemetry::layer()
            .with_tracer(tracing.tracer.clone())
            .with_location(false)
            .with_target(false)
            .with_threads(false)
            .with_tracked_inactivity(false)
            .with_filter(filter::Targets::new().with_target(SPAN_TARGET, Level::INFO))
    });
    // A list, because a layer that is `None` would have the registry keep every library's spans.
    let mut layers = vec![logs.boxed()];
    layers.extend(spans.map(Layer::boxed));
    tracing_subscriber::registry()
        .with(layers)
        .try_init()
        .map_err(|error| error.to_string())?;
    Ok(tracing)
}

/// Whether the code that is running is [`under`] a sampled span.
pub fn is_in_sampled_trace() -> bool {
    Context::map_current(|context| context.span().span_context().is_sampled())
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

/// The instrumentation scope of all of Retinue's spans.
pub fn scope() -> InstrumentationScope {
    InstrumentationScope::builder("retinue")
        .with_version(env!("CARGO_PKG_VERSION"))
        .build()
}

/// The identity of a span of a run's trace.
pub fn span_context(trace: &Trace, span: u64) -> SpanContext {
    let flags = TraceFlags::default().with_sampled(trace.sampled);
    SpanContext::new(
        trace.id.into(),
        span.into(),
        flags,
        true,
        trace.state.parse().unwrap_or_default(),
    )
}

/// The context for work under a span of a run's trace.
pub fn under(run: &RunContext, span: u64) -> Context {
    match &run.trace {
        Some(trace) => Context::new().with_remote_span_context(span_context(trace, span)),
        None => Context::new(),
    }
}

impl Tracing {
    fn new(role: &str) -> Result<Self, String> {
        let resource = resource(role);
        let mut otlp = otlp::span_exporter()?;
        otlp.set_resource(&resource);
        let collector = Collector::new(otlp);
        let exporter = Exporter {
            collector: collector.clone(),
            runtime: Handle::current(),
            is_failing: AtomicBool::new(false),
        };
        let provider = SdkTracerProvider::builder()
            .with_resource(resource)
            .with_batch_exporter(exporter)
            .build();
        let detail = match setting("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT").as_deref()
        {
            Some("true" | "span_only" | "span_and_event") => Detail::Content,
            _ => Detail::Outline,
        };
        Ok(Self {
            tracer: provider.tracer_with_scope(scope()),
            provider,
            collector,
            detail,
        })
    }

    /// Adds a span for a wait that ends now. A `tracing` span could not begin in the past.
    pub fn record_wait(&self, name: &'static str, since: Millis, parent: &Context) {
        if parent.span().span_context().is_sampled() {
            // The two times are from the clocks of two machines.
            let start = (UNIX_EPOCH + Duration::from_millis(since as u64)).min(SystemTime::now());
            let span = self.tracer.span_builder(name).with_start_time(start);
            span.start_with_context(&self.tracer, parent).end();
        }
    }

    /// Sends the spans that are still buffered.
    pub async fn shut_down(self) {
        tokio::task::spawn_blocking(move || self.provider.shutdown())
            .await
            .ok();
    }
}

/// The SDK batches on a thread of its own, but the exporter's sockets need the runtime.
#[derive(Debug)]
struct Exporter {
    collector: Collector,
    runtime: Handle,
    is_failing: AtomicBool,
}

impl SpanExporter for Exporter {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        let mut by_trace = HashMap::<_, Vec<_>>::new();
        for span in batch {
            by_trace
                .entry(span.span_context.trace_id())
                .or_default()
                .push(span);
        }
        let parcels: Vec<_> = by_trace.into_values().collect();
        let collector = self.collector.clone();
        let sending = self.runtime.spawn(async move {
            let unsent = collector
                .send(&parcels, Instant::now() + EXPORT_TIMEOUT)
                .await;
            for index in unsent.parcels {
                count_dropped(parcels[index].len());
            }
            unsent.cause
        });
        let cause = sending.await.map_err(|_| OTelSdkError::AlreadyShutdown)?;
        let was_failing = self.is_failing.swap(cause.is_some(), Ordering::Relaxed);
        if let Some(cause) = cause
            && !was_failing
        {
            tracing::warn!("cannot export traces, so the spans of model calls are lost: {cause}");
        }
        Ok(())
    }
}

/// Whose work a span is.
pub fn attributes_of(run: &RunContext) -> Vec<KeyValue> {
    let mut attributes = vec![
        KeyValue::new("retinue.tenant", run.caller.tenant.to_string()),
        KeyValue::new("retinue.principal", run.caller.principal.to_string()),
    ];
    if let Some(session) = &run.session {
        attributes.push(KeyValue::new(
            "gen_ai.conversation.id",
            session.id.to_string(),
        ));
    }
    if let Some(user) = &run.user {
        attributes.push(KeyValue::new("user.id", user.to_string()));
    }
    attributes
}

/// As much of a text as a span records.
pub fn content(text: &str) -> &str {
    &text[..text.floor_char_boundary(MAX_CONTENT_BYTES)]
}
