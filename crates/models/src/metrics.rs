//! How long each request to a provider takes and how it ends, after OpenTelemetry's GenAI
//! conventions 1.41.

use std::{sync::LazyLock, time::Duration};

use opentelemetry::{
    KeyValue, global,
    metrics::{Counter, Histogram},
};
use retinue_config::Model;

use crate::fault::{Fault, FaultKind};

struct Instruments {
    duration: Histogram<f64>,
    first_chunk: Histogram<f64>,
    errors: Counter<u64>,
}

static INSTRUMENTS: LazyLock<Instruments> = LazyLock::new(|| {
    let meter = global::meter("retinue");
    let seconds = |name, about| {
        // The bounds that the conventions advise, and three more for models that think.
        let bounds = (0..17).map(|power| 0.01 * 2_f64.powi(power)).collect();
        let histogram = meter
            .f64_histogram(name)
            .with_unit("s")
            .with_description(about);
        histogram.with_boundaries(bounds).build()
    };
    Instruments {
        duration: seconds(
            "gen_ai.client.operation.duration",
            "Time of one request to a model",
        ),
        first_chunk: seconds(
            "gen_ai.client.operation.time_to_first_chunk",
            "Time until a model's first token",
        ),
        errors: meter
            .u64_counter("retinue.model.errors")
            .with_description("Requests to a model that failed")
            .build(),
    }
});

pub(crate) fn record_request(model: &Model, took: Duration, fault: Option<&Fault>) {
    let mut labels = labels(model);
    // Also for no error, since Prometheus sees no increase in a series that begins at 1.
    INSTRUMENTS.errors.add(u64::from(fault.is_some()), &labels);
    labels.extend(fault.map(|fault| KeyValue::new("error.type", word_for(fault.kind))));
    INSTRUMENTS.duration.record(took.as_secs_f64(), &labels);
}

pub(crate) fn record_first_chunk(model: &Model, took: Duration) {
    INSTRUMENTS
        .first_chunk
        .record(took.as_secs_f64(), &labels(model));
}

fn labels(model: &Model) -> Vec<KeyValue> {
    vec![
        KeyValue::new("gen_ai.operation.name", "chat"),
        KeyValue::new("gen_ai.provider.name", model.provider.name.clone()),
        KeyValue::new("gen_ai.request.model", model.name.clone()),
    ]
}

fn word_for(kind: FaultKind) -> &'static str {
    match kind {
        FaultKind::Permanent => "refused",
        FaultKind::Garbled => "garbled",
        FaultKind::Unreachable => "unreachable",
        FaultKind::Failing => "failing",
        FaultKind::Throttled => "throttled",
    }
}
