//! Fixing what a run keeps for life: its budget, depth, trace and registered agents.

use std::collections::HashMap;

use opentelemetry::{
    Context,
    propagation::TextMapPropagator,
    trace::{SpanKind, TraceContextExt},
};
use opentelemetry_sdk::{
    propagation::TraceContextPropagator,
    trace::{SamplingDecision, ShouldSample},
};
use prost::Message;
use retinue_config::{Config, Webhook};
use retinue_mesh::telemetry::Tracing;
use retinue_proto::{
    Code, FORMAT, Failure,
    api::StartRunRequest,
    mesh::{LaunchRequest, Limits, NewRun, Opening, RunContext, Trace},
};

use crate::Shared;

/// The sampler that `OTEL_TRACES_SAMPLER` names. It decides once for the whole run.
pub(crate) struct Sampling(Box<dyn ShouldSample>);

impl Sampling {
    pub fn from_env() -> Self {
        Self(opentelemetry_sdk::trace::Config::default().sampler)
    }

    /// Continues the caller's trace if its headers are valid, and otherwise begins one.
    fn trace(&self, traceparent: String, tracestate: String, tracing: Option<&Tracing>) -> Trace {
        let headers = HashMap::from([
            ("traceparent".to_owned(), traceparent),
            ("tracestate".to_owned(), tracestate),
        ]);
        let context = TraceContextPropagator::new().extract_with_context(&Context::new(), &headers);
        let span = context.span();
        let parent = Some(span.span_context()).filter(|parent| parent.is_valid());
        let trace_id =
            parent.map_or_else(|| fastrand::u128(1..).into(), |parent| parent.trace_id());
        let verdict = self.0.should_sample(
            Some(&context),
            trace_id,
            "invoke_agent",
            &SpanKind::Internal,
            &[],
            &[],
        );
        let sampled = verdict.decision == SamplingDecision::RecordAndSample;
        Trace {
            trace_id: trace_id.to_bytes().to_vec(),
            parent_span: parent.map_or(0, |parent| u64::from_be_bytes(parent.span_id().to_bytes())),
            root_span: fastrand::u64(1..),
            sampled,
            state: parent
                .map(|parent| parent.trace_state().header())
                .unwrap_or_default(),
            exported: sampled && tracing.is_some(),
            has_content: tracing.is_some_and(|tracing| tracing.content),
        }
    }
}

impl Shared {
    pub async fn prepare(&self, request: LaunchRequest) -> Result<NewRun, Failure> {
        let LaunchRequest {
            run_id,
            caller,
            start,
            traceparent,
            tracestate,
            rights,
        } = request;
        let rights = rights.unwrap_or_default();
        let start = start.unwrap_or_default();
        let configured = self.setting.config();
        let context = if configured.agents.contains_key(&start.agent)
            && rights.allow(&start.agent, self.entries.contains(&start.agent))
        {
            settings_of(configured, &start.agent)?
        } else {
            let registry = self
                .registry(caller.as_ref().map_or("", |caller| &caller.tenant))
                .await?;
            let registered = registry.needed_by(&start.agent, &rights)?;
            RunContext {
                registered,
                ..settings_of(&registry.config, &start.agent)?
            }
        };
        let context = RunContext {
            id: run_id,
            caller,
            request_digest: digest_of(&start),
            agent: start.agent,
            session_id: start.session_id,
            request_id: start.request_id,
            metadata: start.metadata,
            permission_mode: start.permission_mode,
            trace: Some(self.sampling.trace(
                traceparent,
                tracestate,
                self.setting.tracing.as_ref(),
            )),
            ..context
        };
        let opening = Opening {
            input: start.input,
            images: start.images,
            base: None,
        };
        Ok(NewRun {
            context: Some(context),
            opening: Some(opening),
            if_busy: start.if_busy,
            format: FORMAT,
        })
    }
}

/// Tells a repeat of a request from another with the same id. How it waits for a busy session is no
/// part of it.
fn digest_of(start: &StartRunRequest) -> String {
    if start.request_id.is_empty() {
        return String::new();
    }
    let request = StartRunRequest {
        if_busy: 0,
        ..start.clone()
    };
    retinue_config::fingerprint([request.encode_to_vec()])
}

fn settings_of(config: &Config, name: &str) -> Result<RunContext, Failure> {
    let lead = config
        .agents
        .get(name)
        .and_then(|agent| agent.local())
        .ok_or_else(|| {
            Code::InvalidArgument.because(format!(
                "agent `{name}` is remote; run an agent that lists it under `subagents`"
            ))
        })?;
    if let Some(pool) = config
        .agents
        .get(name)
        .and_then(|agent| agent.pool.as_ref())
    {
        let cause = format!(
            "agent `{name}` runs only in pool `{pool}`; run an agent that lists it under `subagents`"
        );
        return Err(Code::InvalidArgument.because(cause));
    }
    let limits = Limits {
        max_tokens: lead.limits.max_tokens,
        max_cost_usd: lead.limits.max_cost_usd,
        max_duration_ms: lead
            .limits
            .max_duration
            .map(|duration| duration.as_millis() as u64),
    };
    let webhooks = |wants: fn(&Webhook) -> bool| {
        config
            .webhooks
            .iter()
            .filter(|(_, webhook)| wants(webhook))
            .map(|(name, _)| name.clone())
            .collect()
    };
    Ok(RunContext {
        limits: Some(limits),
        max_subagent_depth: lead.max_subagent_depth,
        approval_webhooks: webhooks(|webhook| webhook.on_approval),
        run_webhooks: webhooks(|webhook| webhook.on_run_done),
        ..RunContext::default()
    })
}
