//! What the rules have done since the ledger was last written.

use std::collections::BTreeMap;

use retinue_model::{
    Approval, ApprovalId, Claim, ConversationId, Delivery, DeliveryKind, EntryKind, FileId, Millis,
    ProcessId, Record, Spending, Subagent, TaskNumber, WorkspaceFile, WorkspacePath,
};
use retinue_proto::{
    api::{Event, RunChangeKind, event},
    time,
};

use crate::{HeldFile, Ledger};

/// The rows to write beside the run's own, and who must hear of them afterwards.
#[derive(Clone, Debug, Default)]
pub struct Changes {
    /// Tasks to write, or to delete if the ledger no longer has them.
    pub tasks: BTreeMap<TaskNumber, Deadline>,
    /// Approvals that were raised or settled.
    pub approvals: BTreeMap<ApprovalId, Approval>,
    /// New rows of the log.
    pub log: Vec<LogRow>,
    /// Files that the run keeps from now on.
    pub files: BTreeMap<FileId, HeldFile>,
    /// New versions of the workspace's files; `None` for one that is deleted.
    pub workspace: BTreeMap<WorkspacePath, Option<WorkspaceFile>>,
    /// Model calls to add to the usage of their tenant, user and agent.
    pub spending: Vec<Spending>,
    /// What to add to the feed of all runs.
    pub milestones: Vec<Milestone>,
    /// Webhooks and traces to send.
    pub deliveries: Vec<Delivery>,
    /// Claims for which there is a signal, or which have been taken away.
    pub holders_to_tell: Vec<Holder>,
    /// Whether the run paused or ended.
    pub came_to_rest: bool,
    /// Whether a parked task has an ended child that did not wake it. A later tick will.
    pub wake_up_deferred: bool,
}

impl Changes {
    /// Whether a task has set about a model call.
    pub fn begins_a_step(&self) -> bool {
        let mut entries = self.log.iter().flat_map(|row| &row.record.entries);
        entries.any(|entry| matches!(entry.kind, EntryKind::StepBegan(_)))
    }
}

/// What becomes of a task's deadline: the end of its lease, or of its wait for a claim.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Deadline {
    /// It stays as it is.
    Keep,
    /// It starts afresh.
    Restart,
}

/// A claim, with the process that has it or had it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Holder {
    /// The process.
    pub process: ProcessId,
    /// The claim.
    pub claim: Claim,
}

/// A record, with its place in the log.
#[derive(Clone, Debug)]
pub struct LogRow {
    /// Its conversation.
    pub conversation: ConversationId,
    /// Its place there, from 0.
    pub position: u32,
    /// The number of its last event, if it has any.
    pub last_event: Option<u32>,
    /// The record.
    pub record: Record,
}

/// A run's start, pause, resumption or end, for the feed of all runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Milestone {
    /// Which of those.
    pub kind: RunChangeKind,
    /// The number of its event.
    pub event: u32,
    /// When it happened.
    pub at: Millis,
}

impl Ledger {
    /// Adds an event of the store's own.
    pub(crate) fn notice(&mut self, kind: event::Kind, subagent: Option<Subagent>, now: Millis) {
        self.run.last_event += 1;
        let number = self.run.last_event;
        if let Some(kind) = change_of(&kind) {
            self.changes.milestones.push(Milestone {
                kind,
                event: number,
                at: now,
            });
        }
        let event = Event {
            time: Some(time::timestamp(now)),
            subagent: subagent.map(Into::into),
            kind: Some(kind),
            ..Event::default()
        };
        if let Some(row) = self.changes.log.last_mut() {
            row.record.notices.push(event);
            row.last_event = Some(number);
            return;
        }
        self.changes.log.push(LogRow {
            // No conversation has the run's own id, so it can key the records that belong to none.
            conversation: ConversationId::new(self.run.id().as_str()),
            position: number,
            last_event: Some(number),
            record: Record {
                first_event: number,
                subagent: None,
                entries: Vec::new(),
                notices: vec![event],
            },
        });
    }

    pub(crate) fn deliver(&mut self, kind: DeliveryKind, now: Millis) {
        let context = &self.run.context;
        let delivery = Delivery::new(context.caller.tenant.clone(), context.id.clone(), kind, now);
        self.changes.deliveries.push(delivery);
    }
}

fn change_of(event: &event::Kind) -> Option<RunChangeKind> {
    match event {
        event::Kind::RunStart(_) => Some(RunChangeKind::Started),
        event::Kind::RunPaused(_) => Some(RunChangeKind::Paused),
        event::Kind::RunResumed(_) => Some(RunChangeKind::Resumed),
        event::Kind::RunDone(_) => Some(RunChangeKind::Done),
        _ => None,
    }
}
