//! Sending the calls that a tool outside the loop carries out.

use std::{collections::HashMap, sync::Arc, task::Poll};

use retinue_config::Tool;
use retinue_model::{CallId, CallResult, EntryKind, Failure, WorkspacePath};

use crate::{
    ToolCall, WorkspaceAccess,
    arguments::CheckedCall,
    context::Context,
    outbox::CallState,
    team::Member,
    waits::{self, Attempt},
    workspace,
};

/// A call waits for its place before it is recorded as sent. So a process that loses its task
/// meanwhile leaves no doubt about the call, and the next one simply makes it.
#[derive(Debug, Default)]
pub(crate) struct OwnTools {
    /// How the waits ended that have ended since the last poll.
    reserved: HashMap<CallId, Result<(), Failure>>,
}

impl OwnTools {
    /// Ready only if the call fails before it is sent.
    pub fn send(
        &mut self,
        cx: &mut Context,
        member: &Member,
        checked: &CheckedCall<'_>,
        tool: &Arc<Tool>,
    ) -> Poll<CallResult> {
        if cx.outbox.is_draining() {
            return Poll::Pending;
        }
        let first_run = cx
            .log()
            .turn
            .step
            .as_ref()
            .and_then(|step| step.run_id.as_ref())
            .unwrap_or(&cx.scope.run.id);

        let path = checked
            .arguments
            .text("path")
            .filter(|_| tool.action.is_provided());
        let path = path.and_then(|path| WorkspacePath::parse(path).ok());
        let call = ToolCall {
            number: checked.call.number,
            workspace: member.agent.local().map_or(WorkspaceAccess::None, |agent| {
                workspace::access(tool, agent)
            }),
            seen: path.and_then(|path| cx.log().workspace.seen(&path).cloned()),
            agent: member.agent.clone(),
            id: checked.call.id.clone(),
            idempotency_key: first_run.idempotency_key(&checked.call.id),
            name: checked.tool.name.clone(),
            tool: tool.clone(),
            sandboxed: cx.policies().require_sandbox(),
            arguments: checked.arguments.json.clone(),
            resumption: checked.call.resumption.as_deref().cloned(),
            may_be_repeated: tool.repeatable || checked.call.is_approved_for_repeat,
        };
        if !waits::may_try(cx, || call.dependency(), || Attempt::Call(call.id.clone())) {
            return Poll::Pending;
        }
        if tool.action.needs_reservation() {
            match self.reserved.remove(&call.id) {
                Some(Ok(())) => {}
                Some(Err(failure)) => {
                    cx.outbox.require_commit();
                    return Poll::Ready(call.failed(failure));
                }
                None => {
                    cx.outbox.reserve(call);
                    return Poll::Pending;
                }
            }
        }
        if !call.is_repeatable() {
            cx.record(EntryKind::CallSent(call.id.clone()));
        }
        cx.outbox.call_tool(call);
        Poll::Pending
    }

    pub fn take_reservation(&mut self, cx: &mut Context, id: CallId, outcome: Result<(), Failure>) {
        if cx.outbox.finish_call(&id, CallState::Reserving) {
            self.reserved.insert(id, outcome);
        }
    }

    /// A reservation lasts for one poll, so that one which is no longer needed blocks no other
    /// call.
    pub fn end_poll(&mut self) {
        self.reserved.clear();
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::{conversation::Phase, testing::*};

    #[test]
    fn a_call_counts_as_sent_only_once_it_has_its_place() {
        let mut cx = context(json!({ "tools": ["write"] }));
        let id = reply_with(&mut cx, &[("write", json!({}))]).remove(0);
        let mut tools = OwnTools::default();
        let send = |tools: &mut OwnTools, cx: &mut Context| {
            with_checked(cx, &id, |cx, checked| {
                tools.send(cx, &member(cx), checked, checked.tool.definition().unwrap())
            })
        };

        assert!(send(&mut tools, &mut cx).is_pending());
        assert_ne!(cx.log().phase(&id), Some(&Phase::Sent));

        tools.take_reservation(&mut cx, id.clone(), Ok(()));
        assert!(send(&mut tools, &mut cx).is_pending());
        assert_eq!(cx.log().phase(&id), Some(&Phase::Sent));
    }
}
