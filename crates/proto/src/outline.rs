//! What a trace needs of a deleted run: what happened and when, and nothing that anybody wrote.
//!
//! Fields are named one by one, so that a new one is not kept by mistake.

use crate::{
    api::{
        Error, Event, ProviderRetry, StepStart, Subagent, ToolDone, ToolError, ToolStart,
        event::Kind,
    },
    mesh::{Outcome, RunContext, StoredRun},
};

impl Event {
    /// Without its content. It has no kind if a trace has no use for it.
    pub fn outline(self) -> Self {
        let subagent = self.subagent.map(|subagent| Subagent {
            name: subagent.name,
            depth: subagent.depth,
            tool_call_id: subagent.tool_call_id,
            task_id: subagent.task_id,
            ..Subagent::default()
        });
        Self {
            time: self.time,
            subagent,
            kind: self.kind.and_then(outline_of),
            ..Self::default()
        }
    }
}

fn outline_of(kind: Kind) -> Option<Kind> {
    Some(match kind {
        Kind::RunStart(_) | Kind::Handoff(_) | Kind::TaskStart(_) | Kind::TaskDone(_) => kind,
        Kind::StepStart(StepStart {
            step, agent, model, ..
        }) => Kind::StepStart(StepStart {
            step,
            agent,
            model,
            ..StepStart::default()
        }),
        Kind::ToolStart(ToolStart {
            tool_call_id,
            tool_name,
            ..
        }) => Kind::ToolStart(ToolStart {
            tool_call_id,
            tool_name,
            ..ToolStart::default()
        }),
        Kind::ToolDone(ToolDone {
            tool_call_id,
            tool_name,
            ..
        }) => Kind::ToolDone(ToolDone {
            tool_call_id,
            tool_name,
            ..ToolDone::default()
        }),
        Kind::ToolError(ToolError {
            tool_call_id,
            tool_name,
            error,
        }) => Kind::ToolError(ToolError {
            tool_call_id,
            tool_name,
            error: error.map(code_of),
        }),
        Kind::ProviderRetry(ProviderRetry { model, .. }) => Kind::ProviderRetry(ProviderRetry {
            model,
            ..ProviderRetry::default()
        }),
        Kind::Error(error) => Kind::Error(code_of(error)),
        Kind::RunDone(_) => Kind::RunDone(Box::default()),
        _ => return None,
    })
}

impl StoredRun {
    /// Without its content.
    pub fn outline(self) -> Self {
        let context = self.context.map(|context| RunContext {
            id: context.id,
            caller: context.caller,
            agent: context.agent,
            session_id: context.session_id,
            trace: context.trace,
            retry_of: context.retry_of,
            created_at: context.created_at,
            ..RunContext::default()
        });
        let outcome = self.outcome.map(|outcome| Outcome {
            finish_reason: outcome.finish_reason,
            error: outcome.error.map(code_of),
            ..Outcome::default()
        });
        Self {
            context,
            outcome,
            state: self.state,
            last_event: self.last_event,
            usage: self.usage,
            finished_at: self.finished_at,
            format: self.format,
            ..Self::default()
        }
    }
}

fn code_of(error: Error) -> Error {
    Error {
        code: error.code,
        ..Error::default()
    }
}
