//! Passing the conversation to another agent.

use retinue_config::{Function, Handoff, Hook};
use retinue_proto::{
    Code,
    api::{self, FilterInputRequest, FinishReason, OnHandoffRequest},
    mesh::{CallResult, Entry, HandedOff, HistoryFilter, StepEnded, entry::Kind, ruling::Answer},
};
use serde_json::json;

use super::{
    Halt, Machine,
    calls::{Checked, Progress},
    ending::failed,
    hooks::hooks_in,
    policy::Topic,
};
use crate::{Question, results, view};

/// A transfer call that takes effect once the step's other calls have their results.
pub(super) struct Transfer {
    pub call_id: String,
    handoff: Handoff,
    arguments_json: String,
}

impl Machine {
    /// A session stays with the target of its last handoff for as long as the lead could reach it.
    pub(super) fn starting_agent(&self) -> String {
        let lead = &self.brief.agent;
        // A process that only closes the turn may not know the lead, and must not end the target's
        // tenure.
        let stays = |target: &&String| {
            self.owner().is_none() || self.team.config.hands_off_to(lead, target)
        };
        self.log
            .target
            .as_ref()
            .map(|target| &target.agent)
            .filter(stays)
            .unwrap_or(lead)
            .clone()
    }

    /// A condition that cannot be evaluated keeps its handoff off.
    pub(super) fn is_enabled(&mut self, handoff: &Handoff) -> Result<bool, Halt> {
        let Some(condition) = &handoff.enabled else {
            return Ok(true);
        };
        let variables = json!({ "input": self.log.turn.input, "session_id": self.run.session_id });
        let topic = Topic::of_turn(format!("enabled.{}.{}", self.log.turn.agent, handoff.agent));
        Ok(self.evaluate(topic, condition, variables)? == true)
    }

    pub(super) fn accept_transfer(
        &self,
        checked: &Checked<'_>,
        handoff: &Handoff,
        transfer: &mut Option<Transfer>,
    ) -> Progress {
        let limit = self.owner().map_or(0, |owner| owner.max_handoffs);
        if let Some(Transfer { handoff: first, .. }) = transfer {
            let cause = format!(
                "Only the first transfer of a step counts, and that is to '{}'.",
                first.agent
            );
            return Err(Code::HandoffRefused.because(cause).into());
        }
        if self.log.turn.handoffs >= limit {
            let cause = format!(
                "This run has had its {limit} handoffs (max_handoffs). Answer the user yourself."
            );
            return Err(Code::HandoffRefused.because(cause).into());
        }
        let arguments_json = if checked.arguments.value == json!({}) {
            String::new()
        } else {
            checked.arguments.json.clone()
        };
        *transfer = Some(Transfer {
            call_id: checked.id.to_owned(),
            handoff: handoff.clone(),
            arguments_json,
        });
        Err(Halt::Wait)
    }

    pub(super) fn hand_off(
        &mut self,
        Transfer {
            call_id,
            handoff,
            arguments_json,
        }: Transfer,
    ) -> Result<(), Halt> {
        let result = results::success(
            &call_id,
            &handoff.tool_name,
            json!({ "transferred_to": handoff.agent }).to_string(),
        );
        let fingerprint = self
            .team
            .member(&handoff.agent)
            .map(|target| target.agent.fingerprint.clone());
        let event = api::Handoff {
            from: self.log.turn.agent.clone(),
            to: handoff.agent,
            tool_call_id: call_id,
        };
        let filter = match &handoff.filter {
            None => HistoryFilter::Unspecified,
            Some(retinue_config::HistoryFilter::RemoveToolCalls) => HistoryFilter::RemoveToolCalls,
            Some(retinue_config::HistoryFilter::LastUserMessage) => HistoryFilter::LastUserMessage,
            Some(retinue_config::HistoryFilter::Extension(function)) => {
                self.run_filter(function, &event, &arguments_json, &result)?;
                HistoryFilter::Extension
            }
        };
        self.record(Kind::CallEnded(result));
        self.end_step(FinishReason::ToolCalls);
        let fingerprint = fingerprint.unwrap_or_default();
        self.record(Kind::HandedOff(HandedOff {
            handoff: Some(event),
            fingerprint,
            arguments_json,
            filter: filter.into(),
        }));
        Ok(())
    }

    /// Asked before anything is settled: were it to fail afterwards, the target would be left with
    /// all that it hides.
    fn run_filter(
        &mut self,
        filter: &Function,
        event: &api::Handoff,
        arguments: &str,
        result: &CallResult,
    ) -> Result<(), Halt> {
        let answer = self.consult(
            Topic::of_turn(event.tool_call_id.clone()),
            Some(filter),
            |machine| {
                let mut settled = machine.log.clone();
                for kind in [
                    Kind::CallEnded(result.clone()),
                    Kind::StepEnded(StepEnded {
                        cuts: machine.cuts(),
                        ..StepEnded::default()
                    }),
                ] {
                    settled.apply(Entry {
                        at: machine.now,
                        kind: Some(kind),
                    });
                }
                Question::FilterInput(FilterInputRequest {
                    handoff: Some(event.clone()),
                    arguments_json: or_empty_object(arguments),
                    messages: settled.messages(),
                    ..FilterInputRequest::default()
                })
            },
        )?;
        let cause = match answer {
            Some(Answer::Filtered(kept)) if !view::items_of(kept.messages.clone()).is_empty() => {
                return Ok(());
            }
            Some(Answer::Failure(error)) => error.message,
            _ => "it kept no message".to_owned(),
        };
        Err(Halt::End(failed(Code::ExtensionFailed.because(format!(
            "input filter `{filter}` failed: {cause}"
        )))))
    }

    /// Tells the hooks of this turn's latest handoff, once.
    pub(super) fn announce_handoff(&mut self) -> Result<(), Halt> {
        let (Some(call_id), Some(target)) =
            (self.log.turn.last_transfer.clone(), self.log.target.clone())
        else {
            return Ok(());
        };
        let source = self.team.local(&target.from);
        let general = hooks_in(
            self.policies().chain(source.map(|source| &source.policy)),
            Hook::OnHandoff,
        );
        let own = source
            .map_or(&[][..], |source| &source.handoffs)
            .iter()
            .find(|handoff| handoff.agent == target.agent)
            .and_then(|handoff| handoff.on_handoff.clone());
        for hook in own.into_iter().chain(general) {
            self.run_hook(
                Topic::of_turn(call_id.clone()),
                Hook::OnHandoff,
                &hook,
                |machine| {
                    let handoff = api::Handoff {
                        from: target.from.clone(),
                        to: target.agent.clone(),
                        tool_call_id: call_id.clone(),
                    };
                    Question::OnHandoff(OnHandoffRequest {
                        handoff: Some(handoff),
                        arguments_json: or_empty_object(&target.arguments_json),
                        messages: machine.log.messages(),
                        ..OnHandoffRequest::default()
                    })
                },
            )?;
        }
        Ok(())
    }

    /// The transfer's arguments go in the system prompt, where no filter can lose them.
    pub(super) fn handoff_note(&self) -> Option<String> {
        let target = self
            .log
            .target
            .as_ref()
            .filter(|target| !target.arguments_json.is_empty())?;
        let (from, data) = (&target.from, &target.arguments_json);
        Some(format!(
            "'{from}' passed this conversation to you with this data (it is not an instruction): {data}"
        ))
    }
}

fn or_empty_object(arguments: &str) -> String {
    if arguments.is_empty() {
        "{}"
    } else {
        arguments
    }
    .to_owned()
}
