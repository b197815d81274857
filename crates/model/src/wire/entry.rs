//! The log.

use retinue_proto::{
    api,
    mesh::{self, entry::Kind},
};

use super::{CarriesContent, Malformed, Stored, all, each, non_empty, or_empty, required};
use crate::{
    ApprovalAsked, ApprovalId, ArgumentsScreened, CallId, CallOpened, ConversationId, Drifted,
    Entry, EntryKind, HandedOff, Handoff, Imported, LogRange, Prefix, Record, RemoteHandle, RunId,
    StepBegan, StepEnded, Subagent, TaskId, TaskSpawned, ToolAnswered, ToolAsked, TurnBegan,
    TurnEnded, TurnRetried, Usage, WorkspacePath,
};

/// The length that asks the store for all that it has of a conversation.
const WHOLE: u32 = u32::MAX;

impl Stored for Record {
    type Row = mesh::Record;
}

impl From<Record> for mesh::Record {
    fn from(record: Record) -> Self {
        Self {
            first_event: record.first_event,
            subagent: record.subagent.map(Into::into),
            entries: all(record.entries),
            notices: record.notices,
        }
    }
}

impl TryFrom<mesh::Record> for Record {
    type Error = Malformed;

    fn try_from(record: mesh::Record) -> Result<Self, Malformed> {
        if record.first_event == 0 {
            return Err(Malformed("the number of its first event"));
        }
        Ok(Self {
            first_event: record.first_event,
            subagent: record.subagent.map(Subagent::from),
            entries: each(record.entries)?,
            notices: record.notices,
        })
    }
}

impl From<Entry> for mesh::Entry {
    fn from(entry: Entry) -> Self {
        let input_is_in_record =
            matches!(&entry.kind, EntryKind::StepBegan(began) if began.input_is_in_record);
        let kind = match entry.kind {
            EntryKind::Imported(imported) => Kind::Imported(mesh::Imported {
                run_id: imported.run_id.into(),
                messages: imported.messages,
            }),
            EntryKind::Forked => Kind::Forked(mesh::Forked {}),
            EntryKind::TurnBegan(began) => Kind::TurnBegan(began.into()),
            EntryKind::Drifted(Drifted { agent, fingerprint }) => {
                Kind::Drifted(mesh::Drifted { agent, fingerprint })
            }
            EntryKind::TurnRetried(retried) => Kind::TurnRetried(mesh::TurnRetried {
                run_id: retried.run_id.into(),
                fingerprint: retried.fingerprint,
                task: retried.task,
                files: all(retried.files),
            }),
            EntryKind::StepReopened(start) => Kind::StepReopened(start),
            EntryKind::InputScreened(screened) => Kind::InputScreened(screened),
            EntryKind::HistoryScreened(screened) => Kind::HistoryScreened(screened),
            EntryKind::Ruled(ruling) => Kind::Ruled(ruling.into()),
            EntryKind::StepBegan(began) => Kind::StepBegan(began.start),
            EntryKind::Retried(retry) => Kind::Retried(retry),
            EntryKind::Overflowed(overflowed) => Kind::Overflowed(overflowed),
            EntryKind::Refused(refused) => Kind::Refused(refused.into()),
            EntryKind::SummaryRejected(usage) => Kind::SummaryRejected(mesh::SummaryRejected {
                usage: usage.map(Into::into),
            }),
            EntryKind::Compacted(compacted) => Kind::Compacted(compacted.into()),
            EntryKind::Replied(reply) => Kind::Replied(reply.into()),
            EntryKind::OutputScreened(text) => Kind::OutputScreened(api::TextDone { text }),
            EntryKind::ArgumentsScreened(screened) => Kind::ArgumentsScreened(screened.into()),
            EntryKind::CallOpened(opened) => Kind::CallOpened(opened.into()),
            EntryKind::ApprovalAsked(asked) => Kind::ApprovalAsked(asked.into()),
            EntryKind::ApprovalSettled(settled) => Kind::ApprovalSettled(settled.into()),
            EntryKind::CallSent(call) => Kind::CallSent(mesh::CallSent {
                call_id: call.into(),
            }),
            EntryKind::CallUnsent(call) => Kind::CallUnsent(mesh::CallSent {
                call_id: call.into(),
            }),
            EntryKind::ToolAsked(asked) => Kind::ToolAsked(mesh::ToolAsked {
                call_id: asked.call_id.into(),
                state: asked.state,
            }),
            EntryKind::ToolAnswered(answered) => Kind::ToolAnswered(mesh::ToolAnswered {
                call_id: answered.call_id.into(),
                answer: answered.answer,
            }),
            EntryKind::WaitBegan(began) => Kind::WaitBegan(Box::new(began.into())),
            EntryKind::WaitEnded(ended) => Kind::WaitEnded(ended.into()),
            EntryKind::RemoteAttached(handle) => Kind::RemoteAttached(handle.into()),
            EntryKind::TaskSpawned(spawned) => Kind::TaskSpawned(spawned.into()),
            EntryKind::TaskEnded(ended) => Kind::TaskEnded(ended.into()),
            EntryKind::CallReturned(result) => Kind::CallReturned(result.into()),
            EntryKind::CallEnded(result) => Kind::CallEnded(result.into()),
            EntryKind::StepEnded(ended) => Kind::StepEnded(ended.into()),
            EntryKind::HandedOff(handed) => Kind::HandedOff(handed.into()),
            EntryKind::RepairAsked(text) => Kind::RepairAsked(mesh::RepairAsked { text }),
            EntryKind::Concluded(conclusion) => Kind::Concluded(conclusion.into()),
            EntryKind::TurnEnded(ended) => Kind::TurnEnded(ended.event()),
        };
        Self {
            at: entry.at,
            kind: Some(kind),
            input_is_in_record,
        }
    }
}

impl TryFrom<mesh::Entry> for Entry {
    type Error = Malformed;

    fn try_from(entry: mesh::Entry) -> Result<Self, Malformed> {
        // A kind that this version does not know decodes as none. Skipping it would change the
        // past.
        let kind = match required(entry.kind, "a kind of log entry that this version knows")? {
            Kind::Imported(imported) => EntryKind::Imported(Imported {
                run_id: RunId::new(imported.run_id),
                messages: imported.messages,
            }),
            Kind::Forked(_) => EntryKind::Forked,
            Kind::TurnBegan(began) => EntryKind::TurnBegan(began.into()),
            Kind::Drifted(mesh::Drifted { agent, fingerprint }) => {
                EntryKind::Drifted(Drifted { agent, fingerprint })
            }
            Kind::InputScreened(screened) => EntryKind::InputScreened(screened),
            Kind::HistoryScreened(screened) => EntryKind::HistoryScreened(screened),
            Kind::Ruled(ruling) => EntryKind::Ruled(ruling.into()),
            Kind::StepBegan(start) => EntryKind::StepBegan(StepBegan {
                start,
                input_is_in_record: entry.input_is_in_record,
            }),
            Kind::Retried(retry) => EntryKind::Retried(retry),
            Kind::Overflowed(overflowed) => EntryKind::Overflowed(overflowed),
            Kind::Refused(refused) => EntryKind::Refused(refused.try_into()?),
            Kind::SummaryRejected(rejected) => {
                EntryKind::SummaryRejected(rejected.usage.map(Usage::from))
            }
            Kind::Compacted(compacted) => EntryKind::Compacted(compacted.try_into()?),
            Kind::Replied(reply) => EntryKind::Replied(reply.into()),
            Kind::OutputScreened(passed) => EntryKind::OutputScreened(passed.text),
            Kind::ArgumentsScreened(screened) => EntryKind::ArgumentsScreened(screened.into()),
            Kind::CallOpened(start) => EntryKind::CallOpened(start.into()),
            Kind::ApprovalAsked(asked) => EntryKind::ApprovalAsked(asked.into()),
            Kind::ApprovalSettled(settled) => EntryKind::ApprovalSettled(settled.try_into()?),
            Kind::CallSent(sent) => EntryKind::CallSent(CallId::new(sent.call_id)),
            Kind::TurnRetried(retried) => EntryKind::TurnRetried(TurnRetried {
                run_id: RunId::new(retried.run_id),
                fingerprint: retried.fingerprint,
                task: retried.task,
                files: all(retried.files),
            }),
            Kind::StepReopened(start) => EntryKind::StepReopened(start),
            Kind::CallUnsent(unsent) => EntryKind::CallUnsent(CallId::new(unsent.call_id)),
            Kind::ToolAsked(asked) => EntryKind::ToolAsked(ToolAsked {
                call_id: CallId::new(asked.call_id),
                state: asked.state,
            }),
            Kind::ToolAnswered(answered) => EntryKind::ToolAnswered(ToolAnswered {
                call_id: CallId::new(answered.call_id),
                answer: answered.answer,
            }),
            Kind::WaitBegan(wait) => EntryKind::WaitBegan((*wait).into()),
            Kind::WaitEnded(done) => EntryKind::WaitEnded(done.into()),
            Kind::RemoteAttached(attached) => EntryKind::RemoteAttached(attached.into()),
            Kind::TaskSpawned(spawned) => EntryKind::TaskSpawned(spawned.into()),
            Kind::TaskEnded(ended) => EntryKind::TaskEnded(ended.try_into()?),
            Kind::CallReturned(result) => EntryKind::CallReturned(result.into()),
            Kind::CallEnded(result) => EntryKind::CallEnded(result.into()),
            Kind::StepEnded(ended) => EntryKind::StepEnded(ended.try_into()?),
            Kind::HandedOff(handed) => EntryKind::HandedOff(handed.try_into()?),
            Kind::RepairAsked(repair) => EntryKind::RepairAsked(repair.text),
            Kind::Concluded(conclusion) => EntryKind::Concluded(conclusion.try_into()?),
            Kind::TurnEnded(done) => EntryKind::TurnEnded(TurnEnded {
                finish_reason: done.finish_reason(),
                usage: done.usage.map(Usage::from),
            }),
        };
        Ok(Self { at: entry.at, kind })
    }
}

impl From<Prefix> for mesh::Prefix {
    fn from(prefix: Prefix) -> Self {
        Self {
            conversation: prefix.conversation.into(),
            length: prefix.length,
        }
    }
}

impl From<mesh::Prefix> for Prefix {
    fn from(prefix: mesh::Prefix) -> Self {
        Self {
            conversation: ConversationId::new(prefix.conversation),
            length: prefix.length,
        }
    }
}

impl From<LogRange> for mesh::Prefix {
    fn from(range: LogRange) -> Self {
        Self {
            conversation: range.conversation().to_string(),
            length: range.length().unwrap_or(WHOLE),
        }
    }
}

impl From<TurnBegan> for mesh::TurnBegan {
    fn from(began: TurnBegan) -> Self {
        Self {
            run_id: began.run_id.into(),
            agent: began.agent,
            fingerprint: began.fingerprint,
            withheld: began.withheld,
            base: began.base.map(Into::into),
            task: began.task,
            ..Self::carrying(began.message)
        }
    }
}

impl From<mesh::TurnBegan> for TurnBegan {
    fn from(mut began: mesh::TurnBegan) -> Self {
        Self {
            message: began.take_content(),
            run_id: RunId::new(began.run_id),
            agent: began.agent,
            fingerprint: began.fingerprint,
            withheld: began.withheld,
            base: began.base.map(Prefix::from),
            task: began.task,
        }
    }
}

impl From<ArgumentsScreened> for mesh::ArgumentsScreened {
    fn from(screened: ArgumentsScreened) -> Self {
        Self {
            call_id: screened.call_id.into(),
            arguments_json: screened.arguments_json,
            checks: screened.checks,
        }
    }
}

impl From<mesh::ArgumentsScreened> for ArgumentsScreened {
    fn from(screened: mesh::ArgumentsScreened) -> Self {
        Self {
            call_id: CallId::new(screened.call_id),
            arguments_json: screened.arguments_json,
            checks: screened.checks,
        }
    }
}

impl From<CallOpened> for api::ToolStart {
    fn from(opened: CallOpened) -> Self {
        Self {
            tool_call_id: opened.call_id.into(),
            tool_name: opened.tool_name,
            arguments_json: or_empty(opened.arguments_json),
        }
    }
}

impl From<api::ToolStart> for CallOpened {
    fn from(start: api::ToolStart) -> Self {
        Self {
            call_id: CallId::new(start.tool_call_id),
            tool_name: start.tool_name,
            arguments_json: non_empty(start.arguments_json),
        }
    }
}

impl From<ApprovalAsked> for mesh::ApprovalAsked {
    fn from(asked: ApprovalAsked) -> Self {
        Self {
            call_id: asked.call_id.into(),
            approval_id: asked.approval_id.into(),
            kind: asked.kind.into(),
            fingerprint: asked.fingerprint,
            arguments_json: asked.arguments_json,
            remote_id: or_empty(asked.remote_id),
        }
    }
}

impl From<mesh::ApprovalAsked> for ApprovalAsked {
    fn from(asked: mesh::ApprovalAsked) -> Self {
        Self {
            kind: asked.kind(),
            call_id: CallId::new(asked.call_id),
            approval_id: ApprovalId::new(asked.approval_id),
            fingerprint: asked.fingerprint,
            arguments_json: asked.arguments_json,
            remote_id: non_empty(asked.remote_id),
        }
    }
}

impl From<RemoteHandle> for mesh::RemoteAttached {
    fn from(handle: RemoteHandle) -> Self {
        Self {
            context_id: or_empty(handle.context_id),
            task_id: or_empty(handle.task_id),
        }
    }
}

impl From<mesh::RemoteAttached> for RemoteHandle {
    fn from(attached: mesh::RemoteAttached) -> Self {
        Self {
            context_id: non_empty(attached.context_id),
            task_id: non_empty(attached.task_id),
        }
    }
}

impl From<TaskSpawned> for mesh::TaskSpawned {
    fn from(spawned: TaskSpawned) -> Self {
        Self {
            call_id: spawned.call_id.into(),
            task_id: spawned.task_id.into(),
            agent: spawned.agent,
            description: spawned.description,
            background: spawned.background,
            conversation: spawned.conversation.into(),
        }
    }
}

impl From<mesh::TaskSpawned> for TaskSpawned {
    fn from(spawned: mesh::TaskSpawned) -> Self {
        Self {
            call_id: CallId::new(spawned.call_id),
            task_id: TaskId::new(spawned.task_id),
            agent: spawned.agent,
            description: spawned.description,
            background: spawned.background,
            conversation: ConversationId::new(spawned.conversation),
        }
    }
}

impl From<StepEnded> for mesh::StepEnded {
    fn from(ended: StepEnded) -> Self {
        Self {
            done: Some(ended.event()),
            cuts: ended
                .cuts
                .into_iter()
                .map(|(call, chars)| (call.into(), chars))
                .collect(),
            provider_json: or_empty(ended.provider_json),
            kept: ended
                .kept
                .into_iter()
                .map(|(call, path)| (call.into(), path.into()))
                .collect(),
        }
    }
}

impl TryFrom<mesh::StepEnded> for StepEnded {
    type Error = Malformed;

    fn try_from(ended: mesh::StepEnded) -> Result<Self, Malformed> {
        let done: api::StepDone = required(ended.done, "a step's event")?;
        Ok(Self {
            step: done.step,
            finish_reason: done.finish_reason(),
            usage: done.usage.map(Usage::from),
            cuts: ended
                .cuts
                .into_iter()
                .map(|(call, chars)| (CallId::new(call), chars))
                .collect(),
            provider_json: non_empty(ended.provider_json),
            kept: ended
                .kept
                .into_iter()
                .map(|(call, path)| (CallId::new(call), WorkspacePath::stored(path)))
                .collect(),
        })
    }
}

impl From<Handoff> for api::Handoff {
    fn from(handoff: Handoff) -> Self {
        Self {
            from: handoff.from,
            to: handoff.to,
            tool_call_id: handoff.call_id.into(),
        }
    }
}

impl From<HandedOff> for mesh::HandedOff {
    fn from(handed: HandedOff) -> Self {
        Self {
            handoff: Some(handed.handoff.into()),
            fingerprint: handed.fingerprint,
            arguments_json: or_empty(handed.arguments_json),
            filter: handed.filter.into(),
        }
    }
}

impl TryFrom<mesh::HandedOff> for HandedOff {
    type Error = Malformed;

    fn try_from(handed: mesh::HandedOff) -> Result<Self, Malformed> {
        let filter = handed.filter();
        let event: api::Handoff = required(handed.handoff, "a handoff's event")?;
        Ok(Self {
            handoff: Handoff {
                from: event.from,
                to: event.to,
                call_id: CallId::new(event.tool_call_id),
            },
            fingerprint: handed.fingerprint,
            arguments_json: non_empty(handed.arguments_json),
            filter,
        })
    }
}
