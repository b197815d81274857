//! The events that a log record stands for.
//!
//! Stored event numbers depend on which entries give an event, so that may never change for an
//! existing kind.

use std::collections::HashMap;

use crate::{
    api::{self, Event, event::Kind},
    mesh::{Entry, Record, entry},
    time,
};

impl Entry {
    /// Whether the entry gives an event. None gives more than one.
    pub fn has_event(&self) -> bool {
        match &self.kind {
            Some(entry::Kind::TurnBegan(began)) => began.task.is_some(),
            Some(entry::Kind::Replied(reply)) => !reply.text.is_empty() && !reply.withheld,
            Some(entry::Kind::OutputScreened(passed)) => !passed.text.is_empty(),
            Some(entry::Kind::Concluded(conclusion)) => {
                conclusion.finish_reason() == api::FinishReason::Error
            }
            Some(
                entry::Kind::StepBegan(_)
                | entry::Kind::Retried(_)
                | entry::Kind::CallOpened(_)
                | entry::Kind::CallEnded(_)
                | entry::Kind::StepEnded(_)
                | entry::Kind::HandedOff(_)
                | entry::Kind::Drifted(_)
                | entry::Kind::Compacted(_)
                | entry::Kind::TurnEnded(_),
            ) => true,
            _ => false,
        }
    }
}

impl Record {
    /// The record's events, numbered. `run_done` is left empty, since the run's row holds its
    /// result.
    pub fn events(&self, run_id: &str) -> Vec<Event> {
        let arguments: HashMap<&str, &str> = self
            .entries
            .iter()
            .filter_map(|entry| match &entry.kind {
                Some(entry::Kind::Replied(reply)) => Some(&reply.calls),
                _ => None,
            })
            .flatten()
            .map(|call| (call.id.as_str(), call.arguments.as_str()))
            .collect();
        let derived = self
            .entries
            .iter()
            .filter(|entry| entry.has_event())
            .map(|entry| Event {
                time: Some(time::timestamp(entry.at)),
                subagent: self.subagent.clone(),
                kind: entry
                    .kind
                    .as_ref()
                    .and_then(|kind| event_of(kind, &arguments)),
                ..Event::default()
            });
        derived
            .chain(self.notices.iter().cloned())
            .zip(self.first_event..)
            .map(|(event, number)| Event {
                run_id: run_id.to_owned(),
                number,
                ..event
            })
            .collect()
    }
}

fn event_of(entry: &entry::Kind, arguments: &HashMap<&str, &str>) -> Option<Kind> {
    Some(match entry {
        entry::Kind::TurnBegan(began) => Kind::TaskStart(began.task?),
        entry::Kind::StepBegan(start) => Kind::StepStart(start.clone()),
        entry::Kind::Retried(retry) => Kind::ProviderRetry(retry.clone()),
        entry::Kind::Replied(reply) => Kind::TextDone(api::TextDone {
            text: reply.text.clone(),
        }),
        entry::Kind::OutputScreened(passed) => Kind::TextDone(passed.clone()),
        entry::Kind::Compacted(compacted) => Kind::ContextCompacted(compacted.event.clone()?),
        entry::Kind::CallOpened(start) => {
            let mut start = start.clone();
            if start.arguments_json.is_empty()
                && let Some(arguments) = arguments.get(start.tool_call_id.as_str())
            {
                start.arguments_json = (*arguments).to_owned();
            }
            Kind::ToolStart(start)
        }
        entry::Kind::CallEnded(result) => {
            let (tool_call_id, tool_name) = (result.call_id.clone(), result.tool_name.clone());
            match &result.error {
                None => Kind::ToolDone(api::ToolDone {
                    tool_call_id,
                    tool_name,
                    result: result.content.clone(),
                }),
                error => Kind::ToolError(api::ToolError {
                    tool_call_id,
                    tool_name,
                    error: error.clone(),
                }),
            }
        }
        entry::Kind::StepEnded(ended) => Kind::StepDone(ended.done.clone()?),
        entry::Kind::HandedOff(handed) => Kind::Handoff(handed.handoff.clone()?),
        entry::Kind::Drifted(drift) => Kind::AgentDrift(api::AgentDrift {
            agent: drift.agent.clone(),
        }),
        entry::Kind::Concluded(conclusion) => Kind::Error(conclusion.error.clone()?),
        entry::Kind::TurnEnded(done) => Kind::TaskDone(done.clone()),
        _ => return None,
    })
}

impl api::Subagent {
    /// Agent names from the outermost sub-agent down to this one.
    pub fn path(&self) -> Vec<String> {
        let mut names: Vec<_> = std::iter::successors(Some(self), |place| place.parent.as_deref())
            .map(|place| place.name.clone())
            .collect();
        names.reverse();
        names
    }
}
