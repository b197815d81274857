//! The rows of the log, and the events that they stand for.
//!
//! Stored event numbers depend on which entries give an event, so that may never change for an
//! entry that an earlier version could have written.

use std::collections::HashMap;

use retinue_proto::{
    api::{self, Event, event::Kind},
    time,
};

use crate::{
    CallId, CallOpened, CallResult, Compacted, Entry, EntryKind, Failure, FinishReason, Handoff,
    Prefix, ProviderRetry, RunId, StepEnded, StepStart, Subagent, TaskStart, TurnEnded, WaitBegan,
    WaitEnded,
};

const MAX_INPUT_BYTES: usize = 1 << 20;

/// One row of the log: what one commit added to a conversation, and what the store added to the
/// run.
#[derive(Clone, Debug, PartialEq)]
pub struct Record {
    /// The number of the first event that it gives.
    pub first_event: u32,
    /// The sub-agent that wrote the entries; `None` for the lead.
    pub subagent: Option<Subagent>,
    /// The conversation's new entries.
    pub entries: Vec<Entry>,
    /// Events of the store's own, which follow those of the entries.
    pub notices: Vec<Event>,
}

/// What an entry tells watchers. It borrows, since most events are only counted.
enum News<'a> {
    TaskStart(TaskStart),
    Drift { agent: &'a str },
    StepStart(&'a StepStart),
    Retry(&'a ProviderRetry),
    WaitStart(&'a WaitBegan),
    WaitEnd(&'a WaitEnded),
    Compacted(&'a Compacted),
    Text(&'a str),
    CallStart(&'a CallOpened),
    CallEnd(&'a CallResult),
    StepEnd(&'a StepEnded),
    Handoff(&'a Handoff),
    Error(&'a Failure),
    TaskEnd(&'a TurnEnded),
}

impl Entry {
    /// Whether the entry gives an event. None gives more than one.
    pub fn has_event(&self) -> bool {
        self.news().is_some()
    }

    fn news(&self) -> Option<News<'_>> {
        match &self.kind {
            EntryKind::TurnBegan(began) => began.task.map(News::TaskStart),
            EntryKind::TurnRetried(retried) => retried.task.map(News::TaskStart),
            EntryKind::StepReopened(start) => Some(News::StepStart(start)),
            EntryKind::Drifted(drift) => Some(News::Drift {
                agent: &drift.agent,
            }),
            EntryKind::StepBegan(began) => Some(News::StepStart(&began.start)),
            EntryKind::Retried(retry) => Some(News::Retry(retry)),
            EntryKind::WaitBegan(began) => Some(News::WaitStart(began)),
            EntryKind::WaitEnded(ended) => Some(News::WaitEnd(ended)),
            EntryKind::Compacted(compacted) => Some(News::Compacted(compacted)),
            EntryKind::Replied(reply) if reply.withheld || reply.text.is_empty() => None,
            EntryKind::Replied(reply) => Some(News::Text(&reply.text)),
            EntryKind::OutputScreened(text) if text.is_empty() => None,
            EntryKind::OutputScreened(text) => Some(News::Text(text)),
            EntryKind::CallOpened(opened) => Some(News::CallStart(opened)),
            EntryKind::CallEnded(result) => Some(News::CallEnd(result)),
            EntryKind::StepEnded(ended) => Some(News::StepEnd(ended)),
            EntryKind::HandedOff(handed) => Some(News::Handoff(&handed.handoff)),
            EntryKind::Concluded(conclusion) if conclusion.finish_reason == FinishReason::Error => {
                conclusion.error.as_ref().map(News::Error)
            }
            EntryKind::TurnEnded(ended) => Some(News::TaskEnd(ended)),
            EntryKind::Imported(_)
            | EntryKind::Forked
            | EntryKind::InputScreened(_)
            | EntryKind::HistoryScreened(_)
            | EntryKind::Ruled(_)
            | EntryKind::Overflowed(_)
            | EntryKind::Refused(_)
            | EntryKind::SummaryRejected(_)
            | EntryKind::ArgumentsScreened(_)
            | EntryKind::ApprovalAsked(_)
            | EntryKind::ApprovalSettled(_)
            | EntryKind::CallSent(_)
            | EntryKind::CallUnsent(_)
            | EntryKind::ToolAsked(_)
            | EntryKind::ToolAnswered(_)
            | EntryKind::RemoteAttached(_)
            | EntryKind::TaskSpawned(_)
            | EntryKind::TaskEnded(_)
            | EntryKind::CallReturned(_)
            | EntryKind::RepairAsked(_)
            | EntryKind::Concluded(_) => None,
        }
    }
}

impl Record {
    /// The conversation that this one branched from, if this is its first record.
    pub fn base(&self) -> Option<&Prefix> {
        match &self.entries.first()?.kind {
            EntryKind::TurnBegan(began) => began.base.as_ref(),
            _ => None,
        }
    }

    /// Its events, numbered. `run_done` is left empty, since the run's row holds the result.
    pub fn events(&self, run_id: &RunId) -> Vec<Event> {
        let arguments = self.arguments_by_call();
        let subagent = self.subagent.clone().map(api::Subagent::from);
        let of_entries = self
            .entries
            .iter()
            .enumerate()
            .filter_map(|(index, entry)| {
                let mut kind = entry.news()?.into_event(&arguments);
                if let Kind::StepStart(start) = &mut kind
                    && matches!(&entry.kind, EntryKind::StepBegan(began) if began.input_is_in_record)
                    && let Some(message) = message_in(&self.entries[..index])
                {
                    start.input = input_for_event(message);
                }
                Some(Event {
                    kind: Some(kind),
                    time: Some(time::timestamp(entry.at)),
                    subagent: subagent.clone(),
                    ..Event::default()
                })
            });
        of_entries
            .chain(self.notices.iter().cloned())
            .zip(self.first_event..)
            .map(|(event, number)| Event {
                run_id: run_id.to_string(),
                number,
                ..event
            })
            .collect()
    }

    fn arguments_by_call(&self) -> HashMap<&CallId, &str> {
        let mut arguments = HashMap::new();
        for entry in &self.entries {
            if let EntryKind::Replied(reply) = &entry.kind {
                arguments.extend(
                    reply
                        .calls
                        .iter()
                        .map(|call| (&call.id, call.arguments.as_str())),
                );
            }
        }
        arguments
    }
}

/// The user's message as these entries leave it, if they hold its text. The first step's own entry
/// has the text only if those before it in its record do not.
pub fn message_in(entries: &[Entry]) -> Option<&str> {
    entries.iter().rev().find_map(|entry| match &entry.kind {
        EntryKind::TurnBegan(began) if !began.withheld => Some(began.message.text()),
        EntryKind::InputScreened(screened) => screened.text.as_deref(),
        _ => None,
    })
}

/// As much of a message as keeps its event within what gRPC clients accept.
pub fn input_for_event(message: &str) -> String {
    message[..message.floor_char_boundary(MAX_INPUT_BYTES)].to_owned()
}

impl News<'_> {
    fn into_event(self, arguments: &HashMap<&CallId, &str>) -> Kind {
        match self {
            Self::TaskStart(start) => Kind::TaskStart(start),
            Self::Drift { agent } => Kind::AgentDrift(api::AgentDrift {
                agent: agent.to_owned(),
            }),
            Self::StepStart(start) => Kind::StepStart(start.clone()),
            Self::Retry(retry) => Kind::ProviderRetry(retry.clone()),
            Self::WaitStart(began) => Kind::WaitStart(Box::new(began.clone().into())),
            Self::WaitEnd(ended) => Kind::WaitDone(ended.clone().into()),
            Self::Compacted(compacted) => Kind::ContextCompacted(compacted.event()),
            Self::Text(text) => Kind::TextDone(api::TextDone {
                text: text.to_owned(),
            }),
            Self::CallStart(opened) => {
                let in_reply = arguments.get(&opened.call_id).copied();
                let arguments = opened.arguments_json.as_deref().or(in_reply);
                Kind::ToolStart(api::ToolStart {
                    tool_call_id: opened.call_id.to_string(),
                    tool_name: opened.tool_name.clone(),
                    arguments_json: arguments.unwrap_or("").to_owned(),
                })
            }
            Self::CallEnd(result) => result_event(result),
            Self::StepEnd(ended) => Kind::StepDone(ended.event()),
            Self::Handoff(handoff) => Kind::Handoff(handoff.clone().into()),
            Self::Error(error) => Kind::Error(error.clone().into()),
            Self::TaskEnd(ended) => Kind::TaskDone(ended.event()),
        }
    }
}

fn result_event(result: &CallResult) -> Kind {
    let tool_call_id = result.call_id.to_string();
    let tool_name = result.tool_name.clone();
    match &result.error {
        None => Kind::ToolDone(api::ToolDone {
            tool_call_id,
            tool_name,
            result: result.content.text().to_owned(),
            files: result.content.files().cloned().map(Into::into).collect(),
        }),
        Some(error) => Kind::ToolError(api::ToolError {
            tool_call_id,
            tool_name,
            error: Some(error.clone().into()),
        }),
    }
}

impl StepEnded {
    pub(crate) fn event(&self) -> api::StepDone {
        api::StepDone {
            step: self.step,
            finish_reason: self.finish_reason.into(),
            usage: self.usage.map(Into::into),
        }
    }
}

impl TurnEnded {
    pub(crate) fn event(&self) -> api::TaskDone {
        api::TaskDone {
            finish_reason: self.finish_reason.into(),
            usage: self.usage.map(Into::into),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Reply, RequestedCall};

    #[test]
    fn events_are_numbered_without_the_entries_that_give_none() {
        let call_id = CallId::new("call_1");
        let call = RequestedCall {
            id: call_id.clone(),
            provider_id: String::new(),
            name: "read".to_owned(),
            arguments: r#"{"path":"a"}"#.to_owned(),
            provider_json: String::new(),
            withheld: false,
        };
        let opened = CallOpened {
            call_id: call_id.clone(),
            tool_name: "read".to_owned(),
            arguments_json: None,
        };
        let kinds = [
            EntryKind::Replied(Reply {
                calls: vec![call],
                ..Reply::default()
            }),
            EntryKind::CallOpened(opened),
            EntryKind::CallSent(call_id),
        ];
        let record = Record {
            first_event: 7,
            subagent: None,
            entries: kinds
                .into_iter()
                .map(|kind| Entry { at: 0, kind })
                .collect(),
            notices: vec![Event::default()],
        };

        let events = record.events(&RunId::new("run_1"));
        assert_eq!(
            events.iter().map(|event| event.number).collect::<Vec<_>>(),
            [7, 8]
        );
        let Some(Kind::ToolStart(start)) = &events[0].kind else {
            panic!("{events:?}")
        };
        assert_eq!(start.arguments_json, r#"{"path":"a"}"#);
    }
}
