//! Guardrails on the arguments of a call: those that run, and the copy that is logged and shown.

use std::sync::Arc;

use retinue_config::{Action, Agent, Hook, Stage, TASK_TOOLS, fingerprint};
use retinue_proto::mesh::{ArgumentsScreened, PassedCall, entry::Kind};
use serde_json::Value;

use super::{
    Halt, Machine,
    calls::Checked,
    delegation::is_plain_prompt,
    guardrails::{REMOVED, Subject, parsed},
    policy::Topic,
};
use crate::{
    Offered,
    arguments::Arguments,
    conversation::{Call, Screening},
    team::Role,
};

/// Stands for arguments that were blocked, or that the guardrails never got to see.
pub(super) const NO_ARGUMENTS: &str = "{}";

impl Machine {
    pub(super) fn checks_digest(&self, tool_name: &str) -> String {
        let mut checks: Vec<_> = self
            .hooks(Hook::BeforeTool)
            .iter()
            .map(ToString::to_string)
            .collect();
        checks.extend(
            self.policies()
                .map(|policy| policy.tool_fingerprint.clone()),
        );
        let readers = self.guardians_of_reader(tool_name, "");
        checks.extend(
            readers
                .iter()
                .filter_map(|agent| Some(agent.local()?.policy.input_fingerprint.clone())),
        );
        fingerprint(checks)
    }

    /// Whether guardrails may mask something of a call to this tool.
    pub(super) fn is_guarded(&self, tool_name: &str, arguments: &str) -> bool {
        self.guards(Stage::Tool) || !self.guardians_of_reader(tool_name, arguments).is_empty()
    }

    /// If another local agent will read a call's arguments: the agents whose input guardrails bind
    /// that one.
    fn guardians_of_reader(&self, tool_name: &str, arguments: &str) -> Vec<Arc<Agent>> {
        let Some(member) = self
            .team
            .member(&self.log.turn.agent)
            .filter(|_| self.team.has_input_guardrails)
        else {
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
            _ if tool_name == TASK_TOOLS[0] => {
                parsed(arguments)["agent"].as_str().unwrap_or("").to_owned()
            }
            _ => return Vec::new(),
        };
        match self.team.member(&reader).map(|member| &member.agent) {
            Some(agent) if agent.remote().is_some() => return Vec::new(),
            Some(agent) if guardians.iter().all(|known| known.name != agent.name) => {
                guardians.push(agent.clone())
            }
            _ => {}
        }
        guardians.retain(|agent| {
            agent
                .local()
                .is_some_and(|local| local.policy.guards(Stage::Input))
        });
        guardians
    }

    /// Screens the arguments that would run. Returns whether they were rewritten.
    pub(super) fn screen_arguments(
        &mut self,
        checked: &mut Checked<'_>,
        tool: &Offered,
    ) -> Result<bool, Halt> {
        if !self.is_guarded(&tool.name, &checked.arguments.json) {
            return Ok(false);
        }
        let topic = checked.topic("arguments");
        let mut subject = Subject::version(Stage::Tool, &topic, checked.arguments.value.clone())
            .of_tool(tool.aliases());
        if let Some(block) = self.screen(&mut subject)? {
            return Err(block.into());
        }
        // A sub-agent screens its prompt itself, but a transfer's arguments go straight into a
        // system prompt.
        if matches!(tool.role, Role::Transfer(_)) && subject.text() != NO_ARGUMENTS {
            let guardians = self.guardians_of_reader(&tool.name, "");
            subject =
                Subject::version(Stage::Input, &topic.part("input"), subject.value).of_any_length();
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

    /// Logs what may be shown of a call's withheld arguments. `passed` is how it passed its checks,
    /// if it did. Returns what is shown if some of it is masked.
    pub(super) fn reveal_arguments(
        &mut self,
        id: &str,
        call: &Call,
        tool: Option<&Offered>,
        passed: Option<PassedCall>,
    ) -> Result<Option<String>, Halt> {
        let written = self
            .unscreened
            .arguments(id)
            .unwrap_or(NO_ARGUMENTS)
            .to_owned();
        let checked = tool.and_then(|tool| Arguments::check(tool, &written).ok());
        let value = checked
            .as_ref()
            .map_or_else(|| parsed(&written), |arguments| arguments.value.clone());
        let names = tool.map_or_else(|| vec![call.name.clone()], Offered::aliases);
        let topic = Topic::of_arguments(id, call, "arguments");
        let mut masked = self.mask(&topic, names, value.clone())?;
        if !call.edits.is_empty()
            && let Some(edit) = masked
        {
            // The model is told of an edit, which is a person's words.
            let mut subject =
                Subject::version(Stage::Input, &topic.part("edit"), edit).of_any_length();
            masked = self
                .screen(&mut subject)?
                .is_none()
                .then_some(subject.value);
        }
        let is_masked = masked.as_ref() != Some(&value);
        // Always written afresh, since the text may have a repeated key whose first value nobody
        // has seen.
        let shown = match checked {
            Some(arguments) if !is_masked => arguments.json,
            _ => text_of(masked),
        };
        if is_masked {
            self.unscreened.drop_provider_json();
        }
        self.unscreened.forget_call(id);
        if let Some(passed) = passed.filter(|passed| passed.asks || passed.arguments_json != shown)
        {
            self.unscreened.hold_passed(id, passed);
        }
        let checks = self.checks_digest(&call.name);
        self.record(Kind::ArgumentsScreened(ArgumentsScreened {
            call_id: id.to_owned(),
            arguments_json: shown.clone(),
            checks,
        }));
        self.open_call(id);
        Ok(is_masked.then_some(shown))
    }

    /// The arguments as a reviewer sees them: without what the sub-agent that reads them would
    /// mask.
    pub(super) fn arguments_for_reviewer(
        &mut self,
        checked: &Checked<'_>,
        tool: &Offered,
    ) -> Result<String, Halt> {
        // A transfer's have been through those guardrails already.
        if matches!(tool.role, Role::Transfer(_)) || !self.team.has_input_guardrails {
            return Ok(checked.arguments.json.clone());
        }
        let masked = self.mask_for_reader(
            &checked.topic("arguments"),
            &tool.name,
            checked.arguments.value.clone(),
        )?;
        Ok(if masked.as_ref() == Some(&checked.arguments.value) {
            checked.arguments.json.clone()
        } else {
            text_of(masked)
        })
    }

    /// For a call that ends before its withheld arguments have been screened.
    pub(super) fn give_up_screening(&mut self, id: &str) {
        if self
            .log
            .call(id)
            .is_some_and(|call| call.screening == Screening::Withheld)
        {
            self.unscreened.drop_provider_json();
            let screened = ArgumentsScreened {
                call_id: id.to_owned(),
                arguments_json: NO_ARGUMENTS.to_owned(),
                ..ArgumentsScreened::default()
            };
            self.record(Kind::ArgumentsScreened(screened));
        }
    }

    /// Arguments without what guardrails mask, those of the agent that reads them included. `None`
    /// if they are blocked.
    fn mask(
        &mut self,
        topic: &Topic,
        tool_names: Vec<String>,
        arguments: Value,
    ) -> Result<Option<Value>, Halt> {
        let tool_name = tool_names[0].clone();
        let mut subject = Subject::version(Stage::Tool, topic, arguments).of_tool(tool_names);
        if self.screen(&mut subject)?.is_some() {
            return Ok(None);
        }
        self.mask_for_reader(topic, &tool_name, subject.value)
    }

    fn mask_for_reader(
        &mut self,
        topic: &Topic,
        tool_name: &str,
        mut arguments: Value,
    ) -> Result<Option<Value>, Halt> {
        let text = arguments.to_string();
        let guardians = self.guardians_of_reader(tool_name, &text);
        if guardians.is_empty() || text == NO_ARGUMENTS {
            return Ok(Some(arguments));
        }
        let is_transfer = self
            .team
            .member(&self.log.turn.agent)
            .is_some_and(|member| member.is_transfer(tool_name));
        let has_prompt = match tool_name == TASK_TOOLS[0] {
            true => arguments["prompt"].is_string(),
            false => !is_transfer && is_plain_prompt(&arguments),
        };
        let read = if has_prompt {
            &mut arguments["prompt"]
        } else {
            &mut arguments
        };
        let mut subject =
            Subject::version(Stage::Input, &topic.part("input"), read.take()).of_any_length();
        match self.screen_by(&guardians, &mut subject)? {
            None => *read = subject.value,
            Some(_) if has_prompt => *read = REMOVED.into(),
            Some(_) => return Ok(None),
        }
        Ok(Some(arguments))
    }
}

/// Arguments that are not JSON are screened as one text, and stay that.
fn text_of(masked: Option<Value>) -> String {
    match masked {
        None => NO_ARGUMENTS.to_owned(),
        Some(Value::String(text)) => text,
        Some(value) => value.to_string(),
    }
}
