//! The process's metrics: always as Prometheus text, and over OTLP too given an endpoint.

use std::{sync::LazyLock, time::Duration};

use opentelemetry::{global, metrics::Counter};
use opentelemetry_sdk::{
    error::OTelSdkResult,
    metrics::{SdkMeterProvider, Temporality, data::ResourceMetrics, exporter::PushMetricExporter},
};
use prometheus::{Registry, TextEncoder};
use tokio::runtime::Handle;

use crate::{
    otlp::{self, Signal},
    telemetry,
};

/// Counts a call to another service, or a message on a stream to one.
pub fn count_request() {
    static REQUESTS: LazyLock<Counter<u64>> = LazyLock::new(|| {
        global::meter("retinue")
            .u64_counter("retinue.mesh.requests")
            .with_description("Calls and messages to other services")
            .build()
    });
    REQUESTS.add(1, &[]);
}

/// The process's metrics, for Prometheus and over OTLP.
#[derive(Clone)]
pub struct Metrics {
    provider: SdkMeterProvider,
    registry: Registry,
}

impl Metrics {
    /// Call it before any service starts: instruments that are made earlier record nothing.
    pub fn init(role: &str) -> Result<Self, String> {
        let registry = Registry::new();
        let scraped = opentelemetry_prometheus::exporter()
            .with_registry(registry.clone())
            .scope_info_enabled(false)
            .build();
        let mut provider = SdkMeterProvider::builder()
            .with_resource(telemetry::resource(role))
            .with_reader(scraped.map_err(|error| error.to_string())?);
        if Signal::Metrics.is_configured() {
            let otlp = otlp::metric_exporter()?;
            provider = provider.with_periodic_exporter(Exporter {
                otlp,
                runtime: Handle::current(),
            });
        }
        let provider = provider.build();
        global::set_meter_provider(provider.clone());
        Ok(Self { provider, registry })
    }

    /// In Prometheus's text format.
    pub fn as_text(&self) -> String {
        TextEncoder::new()
            .encode_to_string(&self.registry.gather())
            .unwrap_or_default()
    }

    /// Sends the last readings.
    pub async fn shut_down(self) {
        tokio::task::spawn_blocking(move || self.provider.shutdown())
            .await
            .ok();
    }
}

/// The SDK exports from a thread of its own, but the exporter's sockets need the runtime.
struct Exporter {
    otlp: opentelemetry_otlp::MetricExporter,
    runtime: Handle,
}

impl PushMetricExporter for Exporter {
    async fn export(&self, metrics: &ResourceMetrics) -> OTelSdkResult {
        self.runtime.block_on(self.otlp.export(metrics))
    }

    fn force_flush(&self) -> OTelSdkResult {
        self.otlp.force_flush()
    }

    fn shutdown_with_timeout(&self, timeout: Duration) -> OTelSdkResult {
        self.otlp.shutdown_with_timeout(timeout)
    }

    fn temporality(&self) -> Temporality {
        self.otlp.temporality()
    }
}
