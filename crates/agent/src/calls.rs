//! Taking each of a step's calls to its one result.

use std::task::{Poll, ready};

use retinue_config::{Action, Hook, Stage};
use retinue_model::{ApprovalKind, CallId, CallResult, EntryKind, FinishReason};

use crate::{
    approvals::{self, NewApproval},
    arguments::CheckedCall,
    checks::{self, Verdict},
    consult::Key,
    context::Context,
    conversation::{Call, Phase},
    delegate,
    handoffs::Transfers,
    hooks, inquiries, loops,
    own_tools::OwnTools,
    progress::{Halt, Progress, done, halt},
    results, screening, steps,
    tasks::Tasks,
    team::{Member, ToolKind},
    workspace,
};

/// One pass over the calls of the open step.
pub(crate) struct CallPass<'a> {
    member: &'a Member,
    tasks: &'a mut Tasks,
    own_tools: &'a mut OwnTools,
    transfers: Transfers,
}

impl<'a> CallPass<'a> {
    pub fn new(member: &'a Member, tasks: &'a mut Tasks, own_tools: &'a mut OwnTools) -> Self {
        Self {
            member,
            tasks,
            own_tools,
            transfers: Transfers::default(),
        }
    }

    /// Ready once every call has its result, and the step has ended.
    pub fn advance(mut self, cx: &mut Context) -> Progress<()> {
        let calls = cx.log().open_calls();
        let unfinished = calls.filter(|call| !matches!(call.phase, Phase::Ended(_)));
        let unfinished: Vec<_> = unfinished
            .map(|call| (call.id.clone(), call.name.clone()))
            .collect();
        let places = cx.tool_concurrency();

        let mut waiting = 0;
        let mut order = workspace::Order::default();
        for (id, tool_name) in &unfinished {
            if places.is_some_and(|places| waiting >= places) {
                cx.outbox.wake_on_any_child();
                break;
            }
            if !order.allows(self.member, tool_name) {
                order.note_unfinished(self.member, tool_name);
                continue;
            }
            steps::open_call(cx, id);
            match self.advance_call(cx, id)? {
                Poll::Ready(result) => cx.record(EntryKind::CallEnded(loops::advise(cx, result))),
                // A transfer waits for all the others, so it must not hold a place that they need.
                Poll::Pending if self.transfers.has_accepted(id) => {}
                Poll::Pending => {
                    order.note_unfinished(self.member, tool_name);
                    waiting += 1;
                }
            }
        }
        if waiting > 0 {
            return Poll::Pending;
        }
        ready!(workspace::keep_long_results(cx, self.member));
        if let Some(transfer) = self.transfers.into_accepted() {
            return transfer.carry_out(cx);
        }
        steps::end(cx, FinishReason::ToolCalls);
        done(())
    }

    /// A refusal becomes the call's result, so this halts only to end the turn.
    fn advance_call(&mut self, cx: &mut Context, id: &CallId) -> Progress<CallResult> {
        ready!(inquiries::take_decision(cx, id))?;
        let Some(call) = cx.log().call(id).filter(|_| !cx.outbox.has_call(id)) else {
            return Poll::Pending;
        };
        let tool_name = call.name.clone();
        let is_transfer = self.member.is_transfer(&tool_name);
        let progress = match &call.phase {
            Phase::Asked(_) => Poll::Pending,
            Phase::Returned(result) => return self.finish_result(cx, result.clone()),
            Phase::Delegated(task_id) => self.tasks.result_of(cx, &call.clone(), &task_id.clone()),
            Phase::Ended(_) => unreachable!("only a call's own pass ends it"),
            Phase::Unopened | Phase::Open | Phase::Decided(..) | Phase::Sent => {
                if is_transfer && self.transfers.has_undecided() {
                    Poll::Pending
                } else {
                    self.check_and_run(cx, &call.clone())
                }
            }
        };
        if is_transfer && progress.is_pending() {
            self.transfers.note_waiting();
        }
        match ready!(progress) {
            Ok(result) if cx.policies().have_hook(Hook::AfterTool) => {
                cx.record(EntryKind::CallReturned(result.clone()));
                hooks::after_tool(cx, result)
            }
            Ok(result) => done(result),
            Err(Halt::End(conclusion)) => halt(conclusion),
            Err(Halt::Refuse(refusal)) => match cx.log().call(id) {
                // It may no longer pass a changed schema or rule, but it did once and was sent.
                Some(call) if call.phase == Phase::Sent => {
                    let tool = self.member.own_tool(&tool_name).map(AsRef::as_ref);
                    NewApproval::about_lost_call(cx, call, tool).raise_and_wait(cx)
                }
                _ => done(results::failure(id, &tool_name, refusal)),
            },
        }
    }

    fn check_and_run(&mut self, cx: &mut Context, call: &Call) -> Progress<CallResult> {
        match ready!(checks::check(cx, call, self.member))? {
            Verdict::Answered(result) => done(result),
            Verdict::Ask(checked, kind) => ask(cx, &checked, kind),
            Verdict::Run(checked) => {
                hooks::note_final_arguments(cx, &call.id, &checked.arguments.json);
                self.run(cx, &checked)
            }
        }
    }

    fn run(&mut self, cx: &mut Context, checked: &CheckedCall<'_>) -> Progress<CallResult> {
        match &checked.tool.kind {
            ToolKind::Builtin(builtin) => (builtin.call)(cx, self.tasks, checked),
            ToolKind::Transfer(handoff) => {
                self.transfers.accept(cx, checked, handoff)?;
                Poll::Pending
            }
            ToolKind::Own(tool) => match &tool.action {
                Action::Caller => ask(cx, checked, ApprovalKind::Caller),
                Action::Delegate(settings) => delegate::call(cx, self.tasks, checked, settings),
                _ => self.own_tools.send(cx, self.member, checked, tool).map(Ok),
            },
        }
    }

    /// Takes a result that a tool has returned through whatever must see it before the model does.
    fn finish_result(&self, cx: &mut Context, result: CallResult) -> Progress<CallResult> {
        let mut result = ready!(hooks::after_tool(cx, result))?;
        if result.error.is_none() && recalls_notes(self.member, &result.tool_name) {
            let key = Key::of_call(&result.call_id, "notes");
            let notes = result.content.take_text();
            result
                .content
                .set_text(ready!(screening::input::screen_notes(cx, key, notes)));
        }
        done(result)
    }
}

/// Stores what a tool has returned. `member` is the agent with all its tools, if that is known yet.
pub(crate) fn record_result(cx: &mut Context, member: Option<&Member>, result: CallResult) {
    let may_be_notes = cx.policies().have_guardrail(Stage::Input)
        && cx.agent().is_some_and(|agent| !agent.memory.is_empty())
        && member.is_none_or(|member| recalls_notes(member, &result.tool_name));
    if may_be_notes || cx.policies().have_hook(Hook::AfterTool) {
        cx.record_now(EntryKind::CallReturned(result));
    } else {
        cx.record_now(EntryKind::CallEnded(loops::advise(cx, result)));
    }
}

/// The same for a result that reached a process after it had lost this task.
pub(crate) fn record_late_result(cx: &mut Context, member: Option<&Member>, result: CallResult) {
    let id = &result.call_id;
    if matches!(
        cx.log().phase(id),
        None | Some(Phase::Returned(_) | Phase::Ended(_))
    ) {
        return;
    }
    approvals::withdraw(cx, id);
    cx.outbox.forget_call(id);
    screening::arguments::give_up(cx, id);
    record_result(cx, member, result);
}

fn ask(cx: &mut Context, checked: &CheckedCall<'_>, kind: ApprovalKind) -> Progress<CallResult> {
    ready!(NewApproval::about(cx, checked, kind)).raise_and_wait(cx)
}

fn recalls_notes(member: &Member, tool_name: &str) -> bool {
    member
        .own_tool(tool_name)
        .is_some_and(|tool| matches!(tool.action, Action::Recall(..)))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::*;

    fn advance(cx: &mut Context, own_tools: &mut OwnTools) -> Progress<()> {
        CallPass::new(&member(cx), &mut Tasks::default(), own_tools).advance(cx)
    }

    #[test]
    fn a_call_starts_only_when_there_is_a_place_for_it() {
        let mut cx = context(json!({ "tools": ["read"], "tool_concurrency": 1 }));
        let mut own_tools = OwnTools::default();
        let ids = reply_with(&mut cx, &[("read", json!({})), ("read", json!({}))]);
        assert!(advance(&mut cx, &mut own_tools).is_pending());
        assert_eq!(effects(&mut cx).len(), 1);
        assert_eq!(cx.log().phase(&ids[1]), Some(&Phase::Unopened));
    }

    #[test]
    fn a_refusal_becomes_the_result_and_the_step_ends() {
        let mut cx = context(json!({}));
        reply_with(&mut cx, &[("invented", json!({}))]);
        ready(advance(&mut cx, &mut OwnTools::default())).unwrap();
        let is_refusal = |entry: &retinue_model::Entry| matches!(&entry.kind, EntryKind::CallEnded(result) if result.error.is_some());
        assert!(commit(&mut cx).entries.iter().any(is_refusal));
        assert!(cx.log().turn.step.is_none());
    }
}
