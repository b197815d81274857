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
use retinue_config::{Config, Tool};
use retinue_mesh::telemetry::{Detail, Tracing};
use retinue_model::{
    Caller, Code, Failure, Limits, NewRun, Opening, RequestKey, RunContext, RunId, Session,
    SessionId, Trace, User, wire, wire::CarriesContent,
};
use retinue_proto::{
    FORMAT,
    api::{File, StartRunRequest},
    mesh::{LaunchRequest, StartRights},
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
        let kind = SpanKind::Internal;
        let sampling =
            self.0
                .should_sample(Some(&context), trace_id, "invoke_agent", &kind, &[], &[]);
        let sampled = sampling.decision == SamplingDecision::RecordAndSample;
        Trace {
            id: u128::from_be_bytes(trace_id.to_bytes()),
            parent_span: parent.map(|parent| u64::from_be_bytes(parent.span_id().to_bytes())),
            root_span: fastrand::u64(1..),
            sampled,
            state: parent.map_or_else(String::new, |parent| parent.trace_state().header()),
            exported: sampled && tracing.is_some(),
            has_content: tracing.is_some_and(|tracing| tracing.detail == Detail::Content),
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
            retry_of,
            own_user,
        } = request;
        let caller: Caller = wire::required(caller, "the caller")?;
        let mut start: StartRunRequest = wire::required(start, "the request")?;
        // A gateway of format 1 sends none, and lets every caller start every agent.
        let rights = rights.unwrap_or_default();

        let mut run = RunContext::new(RunId::new(run_id), caller, start.agent.clone());
        run.caller_tools.clone_from(&start.caller_tools);
        self.apply_agent(&mut run, &rights).await?;
        run.retry_of = wire::non_empty(retry_of).map(RunId::new);
        run.request = run
            .retry_of
            .as_ref()
            .map(retry_key)
            .or_else(|| request_key(&start));
        run.permission_mode = start.permission_mode();
        run.trace = Some(self.sampling.trace(
            traceparent,
            tracestate,
            self.resources.tracing.as_ref(),
        ));
        let if_busy = start.if_busy();
        let opening = match run.retry_of {
            Some(_) => Opening::retry(),
            None => Opening::with(start.take_content()),
        };
        run.user = wire::non_empty(start.user).map(User::new);
        run.is_own_user = own_user;
        run.metadata = start.metadata;
        run.session = wire::non_empty(start.session_id).map(|id| Session {
            owner: run.caller.principal.clone(),
            id: SessionId::new(id),
        });

        Ok(NewRun {
            context: run,
            opening,
            if_busy,
            format: FORMAT,
            history: start.history,
        })
    }

    /// Checks that the caller may start the run's agent. A configured one needs no read.
    async fn apply_agent(&self, run: &mut RunContext, rights: &StartRights) -> Result<(), Failure> {
        let configured = self.resources.config();
        let is_entry = self.entries.contains(&run.agent);
        if configured.agents.contains_key(&run.agent) && rights.allow(&run.agent, is_entry) {
            return apply_settings(run, configured);
        }
        let registry = self.registry(run.caller.tenant.as_str()).await?;
        run.registered = registry.needed_by(&run.agent, rights)?;
        check_prices(run, &registry.config)?;
        apply_settings(run, &registry.config)
    }
}

/// The digest tells a repeat of a request from another with the same id. How it waits for a busy
/// session is no part of it.
fn request_key(start: &StartRunRequest) -> Option<RequestKey> {
    let id = wire::non_empty(start.request_id.clone())?;
    let mut request = StartRunRequest {
        if_busy: 0,
        ..start.clone()
    };
    let of_history = request
        .history
        .iter_mut()
        .flat_map(|message| &mut message.files);
    for file in request.files.iter_mut().chain(of_history) {
        // An upload loses its name once a run has used it.
        *file = File {
            id: std::mem::take(&mut file.id),
            ..File::default()
        };
    }
    Some(RequestKey {
        id,
        digest: Some(retinue_config::fingerprint([request.encode_to_vec()])),
    })
}

/// A run has one retry, however often that is asked for.
fn retry_key(run_id: &RunId) -> RequestKey {
    RequestKey {
        id: format!("retry:{run_id}"),
        digest: Some("retry".to_owned()),
    }
}

fn apply_settings(run: &mut RunContext, config: &Config) -> Result<(), Failure> {
    let name = &run.agent;
    let cannot_lead = |reason: &str| {
        let remedy = "run an agent that lists it under `subagents`";
        Code::InvalidArgument.because(format!("agent `{name}` {reason}; {remedy}"))
    };
    let agent = config.agents.get(name);
    let lead = agent
        .and_then(|agent| agent.local())
        .ok_or_else(|| cannot_lead("is remote"))?;
    if let Some(pool) = agent.and_then(|agent| agent.pool.as_ref()) {
        return Err(cannot_lead(&format!("runs only in pool `{pool}`")));
    }

    run.limits = Limits {
        max_tokens: lead.limits.max_tokens,
        max_cost_usd: lead.limits.max_cost_usd,
        max_duration_ms: lead
            .limits
            .max_duration
            .map(|duration| duration.as_millis() as u64),
    };
    run.caps.clone_from(&config.spending_caps);
    run.max_subagent_depth = lead.max_subagent_depth;
    if !run.caller_tools.is_empty() {
        check_caller_tools(run, config)?;
    }
    for (name, webhook) in &config.webhooks {
        if webhook.on_approval {
            run.approval_webhooks.push(name.clone());
        }
        if webhook.on_run_done {
            run.run_webhooks.push(name.clone());
        }
    }
    Ok(())
}

/// An agent that was registered before there was a cap in dollars was never asked for prices.
fn check_prices(run: &RunContext, config: &Config) -> Result<(), Failure> {
    let mut caps = config.spending_caps.iter();
    let Some(cap) = caps.find(|cap| cap.max_cost_usd.is_some()) else {
        return Ok(());
    };
    let agents = config
        .reachable(&run.agent)
        .filter_map(|agent| agent.local());
    let mut models = agents.flat_map(|agent| &agent.models);
    match models.find(|model| model.price.is_none() && !model.is_scripted()) {
        None => Ok(()),
        Some(model) => Err(Code::ConfigInvalid.because(format!(
            "`{}` has no price, so the spending cap `{}` cannot count its cost; add it under \
             `prices`, or give the agent another model",
            model.id, cap.name
        ))),
    }
}

/// They go to each agent of the run that has `caller_tools`.
fn check_caller_tools(run: &RunContext, config: &Config) -> Result<(), Failure> {
    let agents = config
        .reachable(&run.agent)
        .filter_map(|agent| agent.local());
    let takers: Vec<_> = agents.filter(|agent| agent.caller_tools).collect();
    if takers.is_empty() {
        return Err(Code::InvalidArgument.because(format!(
            "agent `{}` takes no tools from its caller; give it `caller_tools: true`",
            run.agent
        )));
    }
    for tool in Tool::all_of_caller(&run.caller_tools)? {
        if takers.iter().any(|agent| agent.has_tool(&tool.name)) {
            return Err(Code::InvalidArgument.because(format!(
                "the agent has a tool `{}` already; give the caller tool another name",
                tool.name
            )));
        }
    }
    Ok(())
}
