//! Runs and their deliveries.

use std::sync::Arc;

use retinue_proto::{api, mesh, time};

use super::{Malformed, Stored, all, format_of, non_empty, optional, or_empty, required};
use crate::{
    Caller, Delivery, DeliveryKind, Limits, NewRun, Prefix, Principal, Record, RequestKey, Run,
    RunContext, RunId, RunState, RunUsage, Session, SessionId, Spent, TaskNumber, Tenant, Trace,
    TraceCursor, User, Workspace,
};

/// A run as clients see it, without its pending approvals and messages.
pub fn describe_run(run: &Run) -> api::Run {
    let context = &run.context;
    let mut described = api::Run {
        id: context.id.to_string(),
        agent: context.agent.clone(),
        session_id: context.session_label().to_owned(),
        state: api::RunState::from(&run.state).into(),
        finish_reason: run.finish_reason().into(),
        agent_name: run.active_agent.clone(),
        steps: run.steps,
        usage: Some((&run.usage).into()),
        last_event: run.last_event,
        created_at: Some(time::timestamp(context.created_at)),
        trace_id: or_empty(context.trace.as_ref().map(Trace::hex_id)),
        metadata: context.metadata.clone(),
        principal: context.caller.principal.to_string(),
        retry_of: or_empty(context.retry_of.clone()),
        user: context.user_label().to_owned(),
        forked_from: or_empty(context.forked_from.clone()),
        ..api::Run::default()
    };
    if let RunState::Done { outcome, at } = &run.state {
        described.text.clone_from(&outcome.text);
        described
            .object_json
            .clone_from(&outcome.conclusion.object_json);
        described.error = outcome.conclusion.error.clone().map(Into::into);
        described
            .background_tasks
            .clone_from(&outcome.background_tasks);
        described.files = all(outcome.files.clone());
        described.finished_at = Some(time::timestamp(*at));
    }
    described
}

/// A run as lists and the feed give it: without its answer.
pub fn summarize_run(run: &Run) -> api::Run {
    api::Run {
        text: String::new(),
        object_json: None,
        files: Vec::new(),
        ..describe_run(run)
    }
}

/// The events of one of a run's records, complete with its result if they include its end.
pub fn describe_events(run: &Run, record: &Record) -> Vec<api::Event> {
    let mut events = record.events(run.id());
    if let Some(api::Event {
        kind: Some(api::event::Kind::RunDone(result)),
        ..
    }) = events.last_mut()
    {
        **result = describe_run(run);
    }
    events
}

impl Stored for Run {
    type Row = mesh::StoredRun;
}

impl From<&RunState> for api::RunState {
    fn from(state: &RunState) -> Self {
        match state {
            RunState::Queued(_) => Self::Queued,
            RunState::Running => Self::Running,
            RunState::Paused => Self::Paused,
            RunState::Done { .. } => Self::Done,
        }
    }
}

impl From<&Run> for mesh::StoredRun {
    fn from(run: &Run) -> Self {
        let mut row = Self {
            context: Some(RunContext::clone(&run.context).into()),
            version: run.version,
            format: run.format,
            state: api::RunState::from(&run.state).into(),
            turn: run.turn,
            previous_id: or_empty(run.previous.clone()),
            waiting: run.awaits_turn(),
            lead: run.conversation.clone().map(Into::into),
            agent_name: run.active_agent.clone(),
            steps: run.steps,
            last_event: run.last_event,
            last_task: run.last_task.0,
            last_signal: run.last_signal,
            usage: Some((&run.usage).into()),
            spent_tokens: run.spent.tokens,
            spent_usd: run.spent.usd,
            spent_ms: run.spent.millis,
            clock_since: run.spent.clock_since,
            workspace: (run.workspace != Workspace::default()).then(|| run.workspace.into()),
            ..Self::default()
        };
        match &run.state {
            RunState::Queued(opening) => row.queued = Some(opening.clone().into()),
            RunState::Running | RunState::Paused => {}
            RunState::Done { outcome, at } => {
                row.outcome = Some((**outcome).clone().into());
                row.finished_at = *at;
            }
        }
        row
    }
}

impl TryFrom<mesh::StoredRun> for Run {
    type Error = Malformed;

    fn try_from(row: mesh::StoredRun) -> Result<Self, Malformed> {
        let state = match row.state() {
            api::RunState::Unspecified => return Err(Malformed("the run's state")),
            api::RunState::Queued => RunState::Queued(required(row.queued, "the user's message")?),
            api::RunState::Running => RunState::Running,
            api::RunState::Paused => RunState::Paused,
            api::RunState::Done => RunState::Done {
                outcome: Box::new(required(row.outcome, "the run's outcome")?),
                at: row.finished_at,
            },
        };
        Ok(Self {
            context: Arc::new(required(row.context, "the run's context")?),
            version: row.version,
            format: format_of(row.format),
            state,
            turn: row.turn,
            previous: non_empty(row.previous_id).map(RunId::new),
            conversation: row.lead.map(Prefix::from),
            active_agent: row.agent_name,
            steps: row.steps,
            last_event: row.last_event,
            last_task: TaskNumber(row.last_task),
            last_signal: row.last_signal,
            workspace: row
                .workspace
                .map_or_else(Workspace::default, Workspace::from),
            usage: row.usage.map_or_else(RunUsage::default, RunUsage::from),
            spent: Spent {
                tokens: row.spent_tokens,
                usd: row.spent_usd,
                millis: row.spent_ms,
                clock_since: row.clock_since,
            },
        })
    }
}

impl From<NewRun> for mesh::NewRun {
    fn from(new: NewRun) -> Self {
        Self {
            context: Some(new.context.into()),
            opening: Some(new.opening.into()),
            if_busy: new.if_busy.into(),
            format: new.format,
            history: new.history,
        }
    }
}

impl TryFrom<mesh::NewRun> for NewRun {
    type Error = Malformed;

    fn try_from(new: mesh::NewRun) -> Result<Self, Malformed> {
        Ok(Self {
            if_busy: new.if_busy(),
            context: required(new.context, "the run's context")?,
            opening: required(new.opening, "the user's message")?,
            format: format_of(new.format),
            history: new.history,
        })
    }
}

impl From<RunContext> for mesh::RunContext {
    fn from(context: RunContext) -> Self {
        let mut message = Self {
            id: context.id.into(),
            agent: context.agent,
            metadata: context.metadata,
            trace: context.trace.map(Into::into),
            limits: Some(context.limits),
            caps: context.caps,
            registered: context.registered,
            approval_webhooks: context.approval_webhooks,
            run_webhooks: context.run_webhooks,
            created_at: context.created_at,
            max_subagent_depth: context.max_subagent_depth,
            permission_mode: context.permission_mode.into(),
            retry_of: or_empty(context.retry_of),
            user: or_empty(context.user),
            own_user: context.is_own_user,
            caller_tools: context.caller_tools,
            forked_from: or_empty(context.forked_from),
            ..Self::default()
        };
        if let Some(session) = context.session {
            message.session_id = session.id.into();
            if session.owner != context.caller.principal {
                message.session_owner = session.owner.into();
            }
        }
        if let Some(request) = context.request {
            message.request_id = request.id;
            message.request_digest = or_empty(request.digest);
        }
        message.caller = Some(context.caller.into());
        message
    }
}

impl TryFrom<mesh::RunContext> for RunContext {
    type Error = Malformed;

    fn try_from(context: mesh::RunContext) -> Result<Self, Malformed> {
        let permission_mode = context.permission_mode();
        let caller: Caller = required(context.caller, "the run's caller")?;
        let session = non_empty(context.session_id).map(|id| Session {
            id: SessionId::new(id),
            owner: non_empty(context.session_owner)
                .map_or_else(|| caller.principal.clone(), Principal::new),
        });
        let request = non_empty(context.request_id).map(|id| RequestKey {
            id,
            digest: non_empty(context.request_digest),
        });
        Ok(Self {
            id: RunId::new(non_empty(context.id).ok_or(Malformed("the run's id"))?),
            caller,
            user: non_empty(context.user).map(User::new),
            is_own_user: context.own_user,
            caller_tools: context.caller_tools,
            forked_from: non_empty(context.forked_from).map(SessionId::new),
            agent: context.agent,
            session,
            request,
            metadata: context.metadata,
            trace: optional(context.trace)?,
            limits: context.limits.unwrap_or(NO_LIMITS),
            caps: context.caps,
            registered: context.registered,
            approval_webhooks: context.approval_webhooks,
            run_webhooks: context.run_webhooks,
            created_at: context.created_at,
            max_subagent_depth: context.max_subagent_depth,
            permission_mode,
            retry_of: non_empty(context.retry_of).map(RunId::new),
        })
    }
}

const NO_LIMITS: Limits = Limits {
    max_tokens: None,
    max_cost_usd: None,
    max_duration_ms: None,
};

impl From<Caller> for mesh::Caller {
    fn from(caller: Caller) -> Self {
        Self {
            tenant: caller.tenant.into(),
            principal: caller.principal.into(),
            roles: caller.roles,
        }
    }
}

impl From<mesh::Caller> for Caller {
    fn from(caller: mesh::Caller) -> Self {
        Self {
            tenant: Tenant::new(caller.tenant),
            principal: Principal::new(caller.principal),
            roles: caller.roles,
        }
    }
}

impl From<Trace> for mesh::Trace {
    fn from(trace: Trace) -> Self {
        Self {
            trace_id: trace.id.to_be_bytes().to_vec(),
            parent_span: trace.parent_span.unwrap_or(0),
            root_span: trace.root_span,
            sampled: trace.sampled,
            state: trace.state,
            exported: trace.exported,
            has_content: trace.has_content,
        }
    }
}

impl TryFrom<mesh::Trace> for Trace {
    type Error = Malformed;

    fn try_from(trace: mesh::Trace) -> Result<Self, Malformed> {
        let id = trace
            .trace_id
            .try_into()
            .map_err(|_| Malformed("a trace id of 16 bytes"))?;
        Ok(Self {
            id: u128::from_be_bytes(id),
            parent_span: (trace.parent_span != 0).then_some(trace.parent_span),
            root_span: trace.root_span,
            sampled: trace.sampled,
            state: trace.state,
            exported: trace.exported,
            has_content: trace.has_content,
        })
    }
}

const NOTHING_SENT: TraceCursor = TraceCursor {
    sent_event: 0,
    shown_event: 0,
    failing_since: None,
};

impl Stored for Delivery {
    type Row = mesh::Delivery;
}

impl From<&DeliveryKind> for mesh::Destination {
    fn from(kind: &DeliveryKind) -> Self {
        match kind {
            DeliveryKind::Approval { .. } | DeliveryKind::RunEnd { .. } => Self::Webhook,
            DeliveryKind::Trace(_) => Self::Collector,
        }
    }
}

impl From<Delivery> for mesh::Delivery {
    fn from(delivery: Delivery) -> Self {
        let mut message = Self {
            id: delivery.id,
            tenant: delivery.tenant.into(),
            run_id: delivery.run_id.into(),
            created_at: delivery.created_at,
            ..Self::default()
        };
        match delivery.kind {
            DeliveryKind::Approval { webhook, approval } => {
                message.webhook = webhook;
                message.approval = Some(*approval);
            }
            DeliveryKind::RunEnd { webhook } => message.webhook = webhook,
            DeliveryKind::Trace(cursor) => message.cursor = Some(cursor),
        }
        message
    }
}

impl TryFrom<mesh::Delivery> for Delivery {
    type Error = Malformed;

    fn try_from(delivery: mesh::Delivery) -> Result<Self, Malformed> {
        let kind = match (non_empty(delivery.webhook), delivery.approval) {
            (Some(webhook), Some(approval)) => DeliveryKind::Approval {
                webhook,
                approval: Box::new(approval),
            },
            (Some(webhook), None) => DeliveryKind::RunEnd { webhook },
            (None, None) => DeliveryKind::Trace(delivery.cursor.unwrap_or(NOTHING_SENT)),
            (None, Some(_)) => return Err(Malformed("the approval's webhook")),
        };
        Ok(Self {
            id: delivery.id,
            tenant: Tenant::new(delivery.tenant),
            run_id: RunId::new(delivery.run_id),
            kind,
            created_at: delivery.created_at,
        })
    }
}
