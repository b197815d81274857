//! Taking each of a step's calls to its one result.
//!
//! The order is: schema, hooks, permission rules, guardrails, mode, approval, execution, hooks. A
//! call that waits anywhere starts from the top at the next poll, and the rulings in the log bring
//! it back to the same place.

use retinue_config::{Action, Hook, LocalAgent, Stage};
use retinue_proto::{
    Code,
    api::{ApprovalKind, FinishReason, ToolStart},
    mesh::{CallResult, CallSent, PassedCall, entry::Kind},
};

use super::{Halt, Machine, handoffs::Transfer, policy::Topic};
use crate::{
    Effect, Offered, ToolCall,
    arguments::Arguments,
    conversation::{Call, Phase, Screening},
    results::{self, Refusal},
    team::{Member, Role},
};

/// A call with valid arguments for a tool that is on offer.
pub(super) struct Checked<'a> {
    pub id: &'a str,
    pub call: &'a Call,
    pub arguments: Arguments,
}

impl Checked<'_> {
    /// Models fill optional text with `""` when they mean to leave it out.
    pub fn text(&self, key: &str) -> Option<&str> {
        self.arguments.value[key]
            .as_str()
            .filter(|text| !text.is_empty())
    }

    pub fn answer(&self, content: impl ToString) -> Progress {
        Ok(results::success(
            self.id,
            &self.call.name,
            content.to_string(),
        ))
    }

    pub fn topic(&self, about: &str) -> Topic {
        Topic::of_arguments(self.id, self.call, about)
    }
}

/// How a call comes out of its hooks, rules and guardrails, unless they stop it.
enum Clearance<'a> {
    /// `asks` says that a rule asks for approval.
    Passed { checked: Checked<'a>, asks: bool },
    /// A hook gave its result.
    Supplied(String),
}

/// The result of a call that has run.
pub(super) type Progress = Result<CallResult, Halt>;

impl Machine {
    /// Ends the step once every call has its result.
    pub(super) fn advance_calls(
        &mut self,
        member: &Member,
        agent: &LocalAgent,
    ) -> Result<(), Halt> {
        let Some(step) = &self.log.turn.step else {
            return Ok(());
        };
        let answer = step
            .reply
            .as_ref()
            .filter(|reply| reply.calls.is_empty() && !reply.unfinished);
        let answered = answer.map(|reply| reply.finish_reason());
        let unfinished = step
            .calls
            .iter()
            .filter(|(_, call)| !matches!(call.phase, Phase::Ended(_)));
        let unfinished: Vec<_> = unfinished.map(|(id, _)| id.clone()).collect();
        let places = self
            .tool_concurrency(agent)
            .map_or(usize::MAX, |cap| cap as usize);

        let mut transfers = Transfers::default();
        let mut waiting = 0;
        for id in &unfinished {
            if waiting >= places {
                self.wait.eager = true;
                break;
            }
            self.open_call(id);
            match self.advance_call(id, member, &mut transfers) {
                Ok(result) => self.record(Kind::CallEnded(result)),
                // A transfer waits for all the others, so it must not hold a place that they need.
                Err(Halt::Wait) => {
                    waiting += usize::from(
                        transfers
                            .accepted
                            .as_ref()
                            .is_none_or(|transfer| transfer.call_id != *id),
                    )
                }
                Err(halt) => return Err(halt),
            }
        }
        match (waiting, transfers.accepted) {
            (1.., _) => return Err(Halt::Wait),
            (0, Some(transfer)) => self.hand_off(transfer)?,
            (0, None) => {
                self.end_step(FinishReason::ToolCalls);
                answered
                    .into_iter()
                    .for_each(|reason| self.take_answer(reason));
            }
        }
        Ok(())
    }

    pub(super) fn tool_concurrency(&self, agent: &LocalAgent) -> Option<u32> {
        agent.tool_concurrency.or(self.brief.tool_concurrency)
    }

    pub(super) fn offers(&self, tool: &Offered) -> bool {
        match &tool.role {
            Role::Own(_) | Role::Question | Role::Skill => true,
            Role::Task | Role::Status | Role::Await | Role::Cancel => self.may_delegate(),
            Role::Transfer(_) => self.depth() == 0,
        }
    }

    /// A call's event shows its arguments, so one whose arguments are withheld is opened only once
    /// they are screened.
    pub(super) fn open_call(&mut self, id: &str) {
        let is_due =
            |call: &&Call| call.phase == Phase::Unopened && call.screening != Screening::Withheld;
        let Some(call) = self.log.call(id).filter(is_due) else {
            return;
        };
        // Events can take the arguments from a reply in the same record, and a reply is always the
        // last thing spent.
        let with_reply =
            !self.draft.spending.is_empty() && call.screening == Screening::NotWithheld;
        let arguments_json = if with_reply {
            String::new()
        } else {
            call.arguments.clone()
        };
        self.record(Kind::CallOpened(ToolStart {
            tool_call_id: id.to_owned(),
            tool_name: call.name.clone(),
            arguments_json,
        }));
    }

    /// Never refuses: a refusal is the call's result.
    fn advance_call(&mut self, id: &str, member: &Member, transfers: &mut Transfers) -> Progress {
        if self.calls_in_flight.contains(id) || self.reservations.is_waiting(id) {
            return Err(Halt::Wait);
        }
        let call = self.log.call(id).ok_or(Halt::Wait)?;
        let name = call.name.clone();
        let is_transfer = member.is_transfer(&name);
        let ran = match &call.phase {
            Phase::Asked(_) => Err(Halt::Wait),
            Phase::Returned(result) => return self.finish_result(result.clone(), member),
            Phase::Delegated(task_id) => self.follow_task(id, &name, &task_id.clone()),
            // Which transfer is the first cannot be told while an earlier one waits for a hook or a
            // person.
            _ if is_transfer && transfers.undecided => Err(Halt::Wait),
            _ => self.dispatch(id, &call.clone(), member, &mut transfers.accepted),
        };
        transfers.undecided |=
            is_transfer && matches!(ran, Err(Halt::Wait)) && transfers.accepted.is_none();
        match ran {
            Ok(result) if !self.hooks(Hook::AfterTool).is_empty() => {
                self.record(Kind::CallReturned(result.clone()));
                self.after_tool(result)
            }
            // It may no longer pass a changed schema or rule, but it did once and was sent.
            Err(Halt::Refuse(_))
                if self
                    .log
                    .call(id)
                    .is_some_and(|call| call.phase == Phase::Sent) =>
            {
                let tool = member
                    .tools
                    .get(&name)
                    .and_then(|offered| offered.definition());
                self.ask_about_lost_call(id, tool.map(AsRef::as_ref))
            }
            Err(Halt::Refuse(refusal)) => Ok(results::failure(id, &name, refusal)),
            ran => ran,
        }
    }

    /// Takes a result that a tool has returned through whatever must see it before the model does.
    fn finish_result(&mut self, result: CallResult, member: &Member) -> Progress {
        let mut result = self.after_tool(result)?;
        let tool = member
            .tools
            .get(&result.tool_name)
            .and_then(|offered| offered.definition());
        if result.error.is_none()
            && tool.is_some_and(|tool| matches!(tool.action, Action::Recall(..)))
        {
            result.content =
                self.screen_notes(Topic::of_call(&result.call_id, "notes"), result.content)?;
        }
        Ok(result)
    }

    fn dispatch(
        &mut self,
        id: &str,
        call: &Call,
        member: &Member,
        transfer: &mut Option<Transfer>,
    ) -> Progress {
        if let Some(result) = self.result_of_decision(id, call)? {
            return Ok(result);
        }
        let tool = self.find_tool(member, &call.name);
        let found = tool.as_ref().ok().copied();
        let cleared = tool
            .map_err(Halt::from)
            .and_then(|tool| Ok((tool, self.clear(id, call, tool)?)));
        if call.screening == Screening::Withheld
            && !matches!(cleared, Err(Halt::Wait | Halt::End(_)))
        {
            let passed = match &cleared {
                Ok((_, Clearance::Passed { checked, asks })) => Some(PassedCall {
                    arguments_json: checked.arguments.json.clone(),
                    asks: *asks,
                }),
                _ => None,
            };
            let masked = self.reveal_arguments(id, call, found, passed)?;
            // A schema's complaint quotes the arguments, so it is made again from what may be shown
            // of them.
            if let (Some(masked), Some(tool), Err(Halt::Refuse(refusal))) =
                (masked, found, &cleared)
                && refusal.failure.code == Code::ToolArgumentsInvalid
            {
                Arguments::check(tool, &masked)?;
                return Err(Code::ToolArgumentsInvalid
                    .because("The arguments do not fit the tool's schema.")
                    .into());
            }
        }
        let (tool, checked, rule_asks) = match cleared? {
            (tool, Clearance::Passed { checked, asks }) => (tool, checked, asks),
            (_, Clearance::Supplied(result)) => {
                return Ok(results::success(id, &call.name, result));
            }
        };
        // Ahead of its turn, since nobody should be asked about a call that the mode then denies.
        self.apply_mode(tool)?;
        self.pass_approval(&checked, tool, rule_asks)?;
        self.note_final_arguments(&checked);
        match &tool.role {
            Role::Own(_) => self.call_own_tool(&checked, tool),
            Role::Task => self.start_task(&checked),
            Role::Status => self.report_status(&checked),
            Role::Await => self.await_tasks(&checked),
            Role::Cancel => self.cancel_task(&checked),
            Role::Question => self.ask_question(&checked),
            Role::Skill => load_skill(&checked, member),
            Role::Transfer(handoff) => self.accept_transfer(&checked, handoff, transfer),
        }
    }

    /// The schema, hooks, rules and guardrails.
    fn clear<'a>(
        &mut self,
        id: &'a str,
        call: &'a Call,
        tool: &Offered,
    ) -> Result<Clearance<'a>, Halt> {
        let passed = self
            .unscreened
            .passed(id)
            .filter(|_| matches!(call.screening, Screening::Done { .. }));
        let asked = passed.is_some_and(|passed| passed.asks);
        let held = self
            .unscreened
            .arguments(id)
            .or(passed.map(|passed| passed.arguments_json.as_str()));
        let arguments = Arguments::check(tool, held.unwrap_or(call.latest_arguments()))?;
        let mut checked = Checked {
            id,
            call,
            arguments,
        };
        if matches!(&call.screening, Screening::Done { checks } if *checks == self.checks_digest(&call.name))
        {
            // What hooks and guardrails were shown is gone, so their verdict stands. The rules may
            // have changed since.
            let asks = self.apply_rules(checked.topic("rule"), &checked, tool)? || asked;
            return Ok(Clearance::Passed { checked, asks });
        }
        if let Some(supplied) = self.before_tool(&mut checked, tool)? {
            return Ok(Clearance::Supplied(supplied));
        }
        let mut asks = self.apply_rules(checked.topic("rule"), &checked, tool)? || asked;
        if self.screen_arguments(&mut checked, tool)? {
            asks |= self.apply_rules(checked.topic("rule_again"), &checked, tool)?;
        }
        Ok(Clearance::Passed { checked, asks })
    }

    fn find_tool<'m>(&self, member: &'m Member, name: &str) -> Result<&'m Offered, Refusal> {
        member
            .tools
            .get(name)
            .map(AsRef::as_ref)
            .filter(|tool| self.offers(tool))
            .ok_or_else(|| {
                let offered: Vec<_> = member
                    .tools
                    .values()
                    .filter(|tool| self.offers(tool))
                    .map(|tool| tool.name.as_str())
                    .collect();
                Refusal::from(
                    Code::ToolNotFound.because(format!("There is no tool named '{name}'.")),
                )
                .with("available", offered)
            })
    }

    fn call_own_tool(&mut self, checked: &Checked<'_>, offered: &Offered) -> Progress {
        let Some(tool) = offered.definition() else {
            return Err(Halt::Wait);
        };
        match &tool.action {
            Action::Caller => return self.ask_about_tool(checked, offered, ApprovalKind::Caller),
            Action::Delegate(delegate) => return self.start_delegate(checked, delegate),
            _ if self.draining => return Err(Halt::Wait),
            _ => {}
        }
        let call = ToolCall {
            id: checked.id.to_owned(),
            name: offered.name.clone(),
            tool: tool.clone(),
            sandboxed: self.is_sandboxed(),
            arguments: checked.arguments.json.clone(),
        };
        self.must_commit = true;
        if tool.action.needs_reservation() {
            match self.reservations.take(&call.id) {
                Some(Ok(())) => {}
                Some(Err(failure)) => return Ok(call.result(Err(failure))),
                None => {
                    self.reservations.request(&call.id);
                    self.effects.push(Effect::Reserve(call));
                    return Err(Halt::Wait);
                }
            }
        }
        if !tool.repeatable {
            self.record(Kind::CallSent(CallSent {
                call_id: call.id.clone(),
            }));
        }
        self.calls_in_flight.insert(call.id.clone());
        self.effects.push(Effect::CallTool(call));
        Err(Halt::Wait)
    }

    pub(super) fn take_result(&mut self, result: CallResult) {
        if self.calls_in_flight.remove(&result.call_id) {
            self.record_result(result);
        }
    }

    /// A process that lost this task heard back from a tool after all.
    pub(super) fn take_late_result(&mut self, result: CallResult) {
        if self
            .log
            .call(&result.call_id)
            .is_some_and(|call| !matches!(call.phase, Phase::Returned(_) | Phase::Ended(_)))
        {
            self.withdraw_approval(&result.call_id);
            self.calls_in_flight.remove(&result.call_id);
            self.reservations.cancel(&result.call_id);
            self.give_up_screening(&result.call_id);
            match self.log.turn.remote {
                Some(_) if self.log.turn.conclusion.is_some() || self.stop.is_some() => {}
                Some(_) => self.accept_remote_answer(result.content),
                None => self.record_result(result),
            }
        }
    }

    fn record_result(&mut self, result: CallResult) {
        // Which tool a name stands for is only known while its call is being advanced.
        let may_be_notes = result.tool_name.starts_with("recall_") && self.guards(Stage::Input);
        self.record_now(if self.hooks(Hook::AfterTool).is_empty() && !may_be_notes {
            Kind::CallEnded(result)
        } else {
            Kind::CallReturned(result)
        });
    }
}

/// What a pass over a step's calls has found out about its transfers.
#[derive(Default)]
struct Transfers {
    accepted: Option<Transfer>,
    undecided: bool,
}

fn load_skill(checked: &Checked<'_>, member: &Member) -> Progress {
    let mut skills = member
        .agent
        .local()
        .into_iter()
        .flat_map(|agent| &agent.skills);
    checked.answer(
        skills
            .find(|skill| checked.text("name") == Some(&skill.name))
            .map_or("", |skill| &skill.body),
    )
}
