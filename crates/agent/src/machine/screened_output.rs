//! Guardrails on what a model says: its text, and the arguments of its calls.
//!
//! Whatever they may mask is withheld from the log. What they leave of it is logged once they have seen it.

use std::{mem, sync::Arc};

use retinue_config::{Action, Agent, Check, Stage, TASK_TOOLS};
use retinue_proto::{
    api::TextDone,
    mesh::{ArgumentsScreened, PassedCall, Reply, entry::Kind},
};
use serde_json::Value;

use super::{
    Halt, Machine,
    calls::Checked,
    guardrails::{REMOVED, Subject, parsed},
    output,
    policy::Topic,
};
use crate::{
    Offered,
    arguments::Arguments,
    conversation::{Call, Screening},
    team::Role,
};

/// Stands for arguments that were blocked, or that the guardrails never got to see.
const NO_ARGUMENTS: &str = "{}";

impl Machine {
    /// Whether a guardrail may mask some of the next reply.
    pub(super) fn may_mask_reply(&self) -> bool {
        let reached = || self.team.config.reachable(&self.log.turn.agent).filter_map(|agent| agent.local());
        self.policies().any(|policy| !policy.guardrails.is_empty())
            || (self.team.has_input_guardrails && reached().any(|agent| agent.policy.guards(Stage::Input)))
    }

    /// Moves out of a reply, before it is logged, all that guardrails have yet to see.
    pub(super) fn withhold(&mut self, reply: &mut Reply) {
        reply.withheld = !reply.text.is_empty() && self.guards(Stage::Output);
        if reply.withheld {
            self.unscreened.hold_reply_text(Some(mem::take(&mut reply.text)));
        }
        for call in &mut reply.calls {
            call.withheld = self.is_guarded(&call.name, &call.arguments);
            if call.withheld {
                self.unscreened.hold_arguments(&call.id, mem::replace(&mut call.arguments, NO_ARGUMENTS.to_owned()));
            }
        }
        if self.is_masked_by_a_pattern(&reply.provider_json) {
            reply.provider_json.clear();
        } else if reply.withheld || reply.calls.iter().any(|call| call.withheld) {
            self.unscreened.hold_provider_json(mem::take(&mut reply.provider_json));
        }
    }

    /// Reasoning is signed, so it cannot be rewritten; it can only be left out.
    fn is_masked_by_a_pattern(&self, provider_json: &str) -> bool {
        let mut guardrails = self.policies().flat_map(|policy| &policy.guardrails);
        guardrails.any(|guardrail| match &guardrail.check {
            Check::Pattern { regex, .. } => guardrail.stages.contains(&Stage::Output) && regex.is_match(provider_json),
            _ => false,
        })
    }

    /// Whether guardrails may mask something of a call to this tool.
    pub(super) fn is_guarded(&self, tool_name: &str, arguments: &str) -> bool {
        self.guards(Stage::Tool) || !self.guardians_of_reader(tool_name, arguments).is_empty()
    }

    /// If another local agent will read a call's arguments: the agents whose input guardrails bind that one.
    fn guardians_of_reader(&self, tool_name: &str, arguments: &str) -> Vec<Arc<Agent>> {
        let Some(member) = self.team.member(&self.log.turn.agent).filter(|_| self.team.has_input_guardrails) else {
            return Vec::new();
        };
        let mut guardians = self.overseers();
        let reader = match member.tools.get(tool_name).map(|tool| &tool.role) {
            Some(Role::Transfer(handoff)) => {
                // A target is bound by the run's lead, and not by an earlier target.
                guardians.retain(|agent| agent.name == self.brief.agent);
                handoff.agent.clone()
            }
            Some(Role::Own(tool)) => match &tool.action {
                Action::Delegate(delegate) => delegate.agent.clone(),
                _ => return Vec::new(),
            },
            _ if tool_name == TASK_TOOLS[0] => parsed(arguments)["agent"].as_str().unwrap_or("").to_owned(),
            _ => return Vec::new(),
        };
        match self.team.member(&reader).map(|member| &member.agent) {
            Some(agent) if agent.remote().is_some() => return Vec::new(),
            Some(agent) if guardians.iter().all(|known| known.name != agent.name) => guardians.push(agent.clone()),
            _ => {}
        }
        guardians.retain(|agent| agent.local().is_some_and(|local| local.policy.guards(Stage::Input)));
        guardians
    }

    /// The reply's text as the model wrote it.
    pub(super) fn unscreened_text<'a>(&'a self, reply: &'a Reply) -> &'a str {
        self.unscreened.reply_text().unwrap_or(&reply.text)
    }

    pub(super) fn screen_output(&mut self) -> Result<(), Halt> {
        let turn = &self.log.turn;
        let reply = turn.step.as_ref().and_then(|step| step.reply.as_ref()).or(turn.remote_answer.as_ref());
        let Some(reply) = reply.filter(|reply| reply.withheld) else { return Ok(()) };
        let written = self.unscreened_text(reply);
        // Written out afresh, structured output has no escape to hide behind.
        let structured = self.output_schema().and_then(|_| output::parse(written).ok());
        let text = structured.map_or_else(|| written.to_owned(), |value| value.to_string());
        let topic = Topic::of_step(turn.steps);
        let mut subject = Subject::new(Stage::Output, topic.clone(), text.as_str());
        if let Some(block) = self.screen(&mut subject)? {
            return Err(block.into());
        }
        if subject.value != text {
            self.unscreened.drop_provider_json();
        }
        self.record(Kind::OutputScreened(TextDone { text: subject.text() }));
        self.unscreened.hold_reply_text(None);
        self.unscreened.forget_rulings(topic.part("guardrail.").key());
        Ok(())
    }

    /// A blocked summary ends nothing, since every later turn would need one and end the same way.
    pub(super) fn screen_summary(&mut self, topic: Topic, text: String) -> Result<String, Halt> {
        let mut subject = Subject::new(Stage::Output, topic, text).of_any_length();
        Ok(if self.screen(&mut subject)?.is_some() { REMOVED.to_owned() } else { subject.text() })
    }

    /// Screens the arguments that would run. Returns whether they were rewritten.
    pub(super) fn screen_arguments(&mut self, checked: &mut Checked<'_>, tool: &Offered) -> Result<bool, Halt> {
        if !self.is_guarded(&tool.name, &checked.arguments.json) {
            return Ok(false);
        }
        let topic = checked.topic("arguments");
        let mut subject =
            Subject::version(Stage::Tool, &topic, checked.arguments.value.clone()).of_tool(tool.aliases());
        if let Some(block) = self.screen(&mut subject)? {
            return Err(block.into());
        }
        // A sub-agent screens its prompt itself, but a transfer's arguments go straight into a system prompt.
        if matches!(tool.role, Role::Transfer(_)) && subject.text() != NO_ARGUMENTS {
            let guardians = self.guardians_of_reader(&tool.name, "");
            subject = Subject::version(Stage::Input, &topic.part("input"), subject.value).of_any_length();
            if let Some(block) = self.screen_by(&guardians, &mut subject)? {
                return Err(block.into());
            }
        }
        let rewritten = subject.value != checked.arguments.value;
        if rewritten {
            checked.arguments = Arguments::check(tool, &subject.text())?;
        }
        Ok(rewritten)
    }

    /// Logs what may be shown of a call's withheld arguments. `passed` is how it passed its checks, if it did.
    pub(super) fn reveal_arguments(
        &mut self,
        id: &str,
        call: &Call,
        tool: Option<&Offered>,
        passed: Option<PassedCall>,
    ) -> Result<(), Halt> {
        let written = self.unscreened.arguments(id).unwrap_or(NO_ARGUMENTS).to_owned();
        let checked = tool.and_then(|tool| Arguments::check(tool, &written).ok());
        let value = checked.as_ref().map_or_else(|| parsed(&written), |arguments| arguments.value.clone());
        let names = tool.map_or_else(|| vec![call.name.clone()], Offered::aliases);
        let topic = Topic::of_arguments(id, call, "arguments");
        let shown = match self.mask(&topic, names, value.clone())? {
            // Written afresh, since the text may have a repeated key whose first value nobody has seen.
            Some(masked) if masked == value => checked.map_or(written, |arguments| arguments.json),
            masked => {
                self.unscreened.drop_provider_json();
                masked.map_or(NO_ARGUMENTS.to_owned(), |value| {
                    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
                })
            }
        };
        self.unscreened.forget_call(id);
        if let Some(passed) = passed.filter(|passed| passed.asks || passed.arguments_json != shown) {
            self.unscreened.hold_passed(id, passed);
        }
        self.record(Kind::ArgumentsScreened(ArgumentsScreened { call_id: id.to_owned(), arguments_json: shown }));
        self.open_call(id);
        Ok(())
    }

    /// For a call that ends before its withheld arguments have been screened.
    pub(super) fn give_up_screening(&mut self, id: &str) {
        if self.log.call(id).is_some_and(|call| call.screening == Screening::Withheld) {
            self.unscreened.drop_provider_json();
            let screened = ArgumentsScreened { call_id: id.to_owned(), arguments_json: NO_ARGUMENTS.to_owned() };
            self.record(Kind::ArgumentsScreened(screened));
        }
    }

    /// Arguments without what guardrails mask, those of the agent that reads them included. `None` if they are blocked.
    fn mask(&mut self, topic: &Topic, tool_names: Vec<String>, arguments: Value) -> Result<Option<Value>, Halt> {
        let tool_name = tool_names[0].clone();
        let mut subject = Subject::version(Stage::Tool, topic, arguments).of_tool(tool_names);
        if self.screen(&mut subject)?.is_some() {
            return Ok(None);
        }
        let guardians = self.guardians_of_reader(&tool_name, &subject.text());
        if guardians.is_empty() || subject.text() == NO_ARGUMENTS {
            return Ok(Some(subject.value));
        }
        let is_transfer = self.team.member(&self.log.turn.agent).is_some_and(|member| member.is_transfer(&tool_name));
        let mut arguments = subject.value;
        let has_prompt = !is_transfer && arguments["prompt"].is_string();
        let read = if has_prompt { &mut arguments["prompt"] } else { &mut arguments };
        let mut subject = Subject::version(Stage::Input, &topic.part("input"), read.take()).of_any_length();
        match self.screen_by(&guardians, &mut subject)? {
            None => *read = subject.value,
            Some(_) if has_prompt => *read = REMOVED.into(),
            Some(_) => return Ok(None),
        }
        Ok(Some(arguments))
    }
}
