//! Taking each of a step's calls to its one result.

use std::sync::Arc;

use retinue_config::{Action, LocalAgent, Tool};
use retinue_proto::{
    Code,
    api::{ApprovalKind, FinishReason, ToolStart},
    mesh::{CallResult, CallSent, entry::Kind},
};
use serde_json::{Map, Value};

use super::{Machine, handoffs::Transfer};
use crate::{
    Effect, Offered, ToolCall,
    conversation::{Call, Phase},
    results::{self, Refusal},
    team::{Member, Role},
};

/// A call with valid arguments for a tool that is on offer.
pub(super) struct Checked<'a> {
    pub id: &'a str,
    pub call: &'a Call,
    pub arguments: Value,
}

impl Checked<'_> {
    /// Models fill optional text with `""` when they mean to leave it out.
    pub fn text(&self, key: &str) -> Option<&str> {
        self.arguments[key].as_str().filter(|text| !text.is_empty())
    }

    pub fn answer(&self, content: impl ToString) -> Progress {
        Ok(Some(results::success(self.id, &self.call.name, content.to_string())))
    }
}

/// A call's result, or `None` while it waits.
pub(super) type Progress = Result<Option<CallResult>, Refusal>;

impl Machine {
    /// Returns whether every call has its result, and so the step has ended.
    pub(super) fn advance_calls(&mut self, member: &Member, agent: &LocalAgent) -> bool {
        let Some(step) = &self.log.turn.step else { return false };
        let answered = step.reply.as_ref().filter(|reply| reply.calls.is_empty()).map(|reply| reply.finish_reason());
        let unfinished = step.calls.iter().filter(|(_, call)| !matches!(call.phase, Phase::Ended(_)));
        let unfinished: Vec<_> = unfinished.map(|(id, _)| id.clone()).collect();
        let places = self.tool_concurrency(agent).map_or(usize::MAX, |cap| cap as usize);

        let mut transfer = None;
        let mut waiting = 0;
        for id in &unfinished {
            if waiting >= places {
                self.wait.eager = true;
                break;
            }
            self.open_call(id);
            match self.advance_call(id, member, &mut transfer) {
                Some(result) => self.record(Kind::CallEnded(result)),
                // A transfer waits for all the others, so it must not hold a place that they need.
                None => waiting += usize::from(transfer.as_ref().is_none_or(|transfer| transfer.call_id != *id)),
            }
        }
        match (waiting, transfer, answered) {
            (1.., ..) => return false,
            (0, Some(transfer), _) => self.hand_off(transfer),
            (0, None, answered) => {
                self.end_step(FinishReason::ToolCalls);
                answered.into_iter().for_each(|reason| self.take_answer(reason));
            }
        }
        true
    }

    pub(super) fn tool_concurrency(&self, agent: &LocalAgent) -> Option<u32> {
        agent.tool_concurrency.or(self.brief.tool_concurrency)
    }

    pub(super) fn offers(&self, tool: &Offered) -> bool {
        match &tool.role {
            Role::Own(_) | Role::Question => true,
            Role::Task | Role::Status | Role::Await | Role::Cancel => self.may_delegate(),
            Role::Transfer(handoff) => self.may_hand_off(handoff),
        }
    }

    pub(super) fn open_call(&mut self, id: &str) {
        let Some(call) = self.log.call(id).filter(|call| call.phase == Phase::Unopened) else { return };
        // Only a reply's own commit has spending in it, and its events can take the arguments from the reply.
        let arguments_json = if self.draft.spending.is_empty() { call.arguments.clone() } else { String::new() };
        self.record(Kind::CallOpened(ToolStart {
            tool_call_id: id.to_owned(),
            tool_name: call.name.clone(),
            arguments_json,
        }));
    }

    fn advance_call(&mut self, id: &str, member: &Member, transfer: &mut Option<Transfer>) -> Option<CallResult> {
        let call = self.log.call(id)?;
        if self.calls_in_flight.contains(id) || matches!(call.phase, Phase::Asked(_)) {
            return None;
        }
        let name = call.name.clone();
        let progress = match &call.phase {
            Phase::Delegated(task_id) => self.follow_task(id, &name, &task_id.clone()),
            _ => self.dispatch(id, &call.clone(), member, transfer),
        };
        progress.unwrap_or_else(|refusal| Some(results::failure(id, &name, refusal)))
    }

    fn dispatch(&mut self, id: &str, call: &Call, member: &Member, transfer: &mut Option<Transfer>) -> Progress {
        if let Some(result) = self.result_of_decision(id, call)? {
            return Ok(Some(result));
        }
        let tool = self.find_tool(member, &call.name)?;
        let mut arguments = parse_arguments(&call.arguments)?;
        if !matches!(tool.role, Role::Own(_) | Role::Transfer(_)) {
            arguments.retain(|_, value| !value.is_null());
        }
        let checked = Checked { id, call, arguments: arguments.into() };
        tool.input.check(&checked.arguments)?;
        match &tool.role {
            Role::Own(tool) => self.call_own_tool(&checked, tool),
            Role::Task => self.start_task(&checked),
            Role::Status => self.report_status(&checked),
            Role::Await => self.await_tasks(&checked),
            Role::Cancel => self.cancel_task(&checked),
            Role::Question => self.ask_question(&checked),
            Role::Transfer(handoff) => self.accept_transfer(&checked, handoff, transfer),
        }
    }

    fn find_tool<'m>(&self, member: &'m Member, name: &str) -> Result<&'m Offered, Refusal> {
        member.tools.get(name).map(AsRef::as_ref).filter(|tool| self.offers(tool)).ok_or_else(|| {
            let offered: Vec<_> =
                member.tools.values().filter(|tool| self.offers(tool)).map(|tool| tool.name.as_str()).collect();
            Refusal::from(Code::ToolNotFound.because(format!("There is no tool named '{name}'.")))
                .with("available", offered)
        })
    }

    fn call_own_tool(&mut self, checked: &Checked<'_>, tool: &Arc<Tool>) -> Progress {
        if let Some(kind) = self.approval_needed(checked, tool) {
            return self.ask_about_tool(checked, tool, kind);
        }
        match &tool.action {
            Action::Caller => self.ask_about_tool(checked, tool, ApprovalKind::Caller),
            Action::Delegate(delegate) => self.start_delegate(checked, delegate),
            _ if self.draining => Ok(None),
            Action::Http(_) | Action::Command(_) => {
                let id = checked.id.to_owned();
                if !tool.repeatable {
                    self.record(Kind::CallSent(CallSent { call_id: id.clone() }));
                }
                self.must_commit = true;
                self.calls_in_flight.insert(id.clone());
                // Sent as parsed: with a repeated key, the tool could otherwise read a value that nobody checked.
                let arguments = checked.arguments.to_string();
                self.effects.push(Effect::CallTool(ToolCall { id, tool: tool.clone(), arguments }));
                Ok(None)
            }
        }
    }

    pub(super) fn take_result(&mut self, result: CallResult) {
        if self.calls_in_flight.remove(&result.call_id) {
            self.record_now(Kind::CallEnded(result));
        }
    }

    /// A process that lost this task heard back from a tool after all.
    pub(super) fn take_late_result(&mut self, result: CallResult) {
        if self.log.call(&result.call_id).is_some_and(|call| !matches!(call.phase, Phase::Ended(_))) {
            self.withdraw_approval(&result.call_id);
            self.calls_in_flight.remove(&result.call_id);
            self.record_now(Kind::CallEnded(result));
        }
    }
}

fn parse_arguments(text: &str) -> Result<Map<String, Value>, Refusal> {
    serde_json::from_str(text).map_err(|error| {
        let cause = if error.is_data() { "not a JSON object".to_owned() } else { format!("not whole JSON ({error})") };
        Code::ToolArgumentsInvalid.because(format!("The arguments are {cause}, so the tool was not called.")).into()
    })
}
