//! What a runner measures: its slots, and what its model calls use.

use opentelemetry::{
    KeyValue, global,
    metrics::{Counter, Histogram},
};

use retinue_model::Spending;

use crate::Runner;

type Reading = fn(&Runner) -> u32;

pub(crate) fn observe_slots(runner: &Runner, service: &'static str) {
    let gauges: [(_, _, Reading); 2] = [
        (
            "retinue.slots.busy",
            "Tasks that this process holds",
            Runner::busy,
        ),
        (
            "retinue.slots.limit",
            "Tasks that it holds at most",
            Runner::slots,
        ),
    ];
    let meter = global::meter("retinue");
    for (name, description, read) in gauges {
        let runner = runner.clone();
        let gauge = meter
            .u64_observable_gauge(name)
            .with_description(description);
        gauge
            .with_callback(move |gauge| {
                gauge.observe(read(&runner).into(), &[KeyValue::new("role", service)])
            })
            .build();
    }
}

pub(crate) struct UsageMeter {
    tokens: Histogram<u64>,
    cost: Counter<f64>,
}

impl UsageMeter {
    pub fn new() -> Self {
        let meter = global::meter("retinue");
        let tokens = meter
            .u64_histogram("gen_ai.client.token.usage")
            .with_unit("{token}")
            .with_description("Tokens of one model call");
        Self {
            // The bounds that OpenTelemetry's GenAI conventions advise.
            tokens: tokens
                .with_boundaries((0..14).map(|power| 4_f64.powi(power)).collect())
                .build(),
            cost: meter
                .f64_counter("retinue.model.cost_usd")
                .with_description("Cost at the configured prices")
                .build(),
        }
    }

    pub fn record(&self, spending: &[Spending]) {
        for Spending { model, usage, .. } in spending {
            let (provider, name) = model.split_once('/').unwrap_or(("", ""));
            let provider = KeyValue::new("gen_ai.provider.name", provider.to_owned());
            let name = KeyValue::new("gen_ai.request.model", name.to_owned());
            for (kind, tokens) in [
                ("input", usage.input_tokens),
                ("output", usage.output_tokens),
            ] {
                if let Some(tokens) = tokens {
                    let kind = KeyValue::new("gen_ai.token.type", kind);
                    self.tokens
                        .record(tokens, &[provider.clone(), name.clone(), kind]);
                }
            }
            if let Some(cost) = usage.cost_usd {
                self.cost.add(cost, &[provider, name]);
            }
        }
    }
}
