//! Tasks. The contracts call a [`TaskSpec`] a `Brief`, and spread a [`TaskState`] over many fields.

use std::collections::BTreeMap;

use retinue_proto::{
    api,
    mesh::{self, Stage, signal},
};

use super::{CarriesContent, Malformed, Stored, all, each, optional, rebox, required};
use crate::{
    Activity, BudgetShare, CallId, ConversationId, Epoch, LastHolder, Lease, Opening, Placement,
    Prefix, ProcessId, Queue, Signal, SignalKind, Subagent, Task, TaskId, TaskNumber, TaskSpec,
    TaskState, Unscreened, Wait, WakeOn,
};

impl Stored for Task {
    type Row = mesh::StoredTask;
}

impl From<&TaskState> for Stage {
    fn from(state: &TaskState) -> Self {
        match state {
            TaskState::Runnable => Self::Runnable,
            TaskState::Claimed(_) => Self::Claimed,
            TaskState::Parked(_) => Self::Parked,
            TaskState::HeldBack => Self::HeldBack,
            TaskState::Ended(_) => Self::Ended,
        }
    }
}

impl From<Task> for mesh::StoredTask {
    fn from(task: Task) -> Self {
        let mut row = Self {
            number: task.number.0,
            parent: task.parent.map(|parent| parent.0),
            brief: Some(task.spec.into()),
            stage: Stage::from(&task.state).into(),
            epoch: task.epoch.0,
            lost_leases: task.lost_leases,
            length: task.length,
            opening: task.opening.map(Into::into),
            stop: task.stop.map(Into::into),
            inbox: all(task.inbox),
            children: task.children,
            unscreened: task.unscreened.map(Into::into),
            queued_at: task.queued_at,
            waits: all(task.waits),
            was_parked: task.was_parked,
            share: task.share.map(BudgetShare::cost),
            share_is_wanted: matches!(task.share, Some(BudgetShare::Wanted(_))),
            if_abandoned: task.if_abandoned.map(rebox),
            last_change: task.last_change,
            ..Self::default()
        };
        match task.last_holder {
            Some(LastHolder::Released(process)) => row.holder = process.0,
            Some(LastHolder::Lapsed(process)) => {
                row.holder = process.0;
                row.lapsed = true;
            }
            None => {}
        }
        match task.state {
            TaskState::Runnable | TaskState::HeldBack => {}
            TaskState::Claimed(lease) => {
                row.holder = lease.holder.0;
                row.lease_ms = lease.duration_ms;
                row.last_commit = lease.last_commit;
                row.only_waiting = lease.activity == Activity::Queueing;
            }
            TaskState::Parked(wait) => {
                row.awaited = wait.children.into_iter().map(|child| child.0).collect();
                row.eager = wait.wake_on == WakeOn::Any;
                row.wake_at = wait.wake_at;
            }
            TaskState::Ended(signal) => row.end = Some((*signal).into()),
        }
        row
    }
}

impl TryFrom<mesh::StoredTask> for Task {
    type Error = Malformed;

    fn try_from(row: mesh::StoredTask) -> Result<Self, Malformed> {
        let holder = ProcessId(row.holder);
        let last_holder = if row.holder == 0 || row.stage() == Stage::Claimed {
            None
        } else if row.lapsed {
            Some(LastHolder::Lapsed(holder))
        } else {
            Some(LastHolder::Released(holder))
        };
        let state = match row.stage() {
            Stage::Unspecified => return Err(Malformed("the task's state")),
            Stage::Runnable => TaskState::Runnable,
            Stage::HeldBack => TaskState::HeldBack,
            Stage::Claimed => TaskState::Claimed(Lease {
                holder,
                duration_ms: row.lease_ms,
                last_commit: row.last_commit,
                activity: if row.only_waiting {
                    Activity::Queueing
                } else {
                    Activity::Working
                },
            }),
            Stage::Parked => TaskState::Parked(Wait {
                children: row.awaited.into_iter().map(TaskNumber).collect(),
                wake_on: if row.eager { WakeOn::Any } else { WakeOn::All },
                wake_at: row.wake_at,
            }),
            Stage::Ended => TaskState::Ended(Box::new(required(row.end, "the task's end")?)),
        };
        let spec: TaskSpec = required(row.brief, "what the task is")?;
        if row.parent.is_some() != spec.subagent.is_some() {
            return Err(Malformed("the task's place in the tree"));
        }
        Ok(Self {
            number: TaskNumber(row.number),
            parent: row.parent.map(TaskNumber),
            spec,
            state,
            epoch: Epoch(row.epoch),
            last_holder,
            lost_leases: row.lost_leases,
            length: row.length,
            opening: row.opening.map(Opening::from),
            stop: optional(row.stop)?,
            inbox: each(row.inbox)?,
            children: row.children,
            unscreened: row.unscreened.map(Into::into),
            queued_at: row.queued_at,
            waits: all(row.waits),
            was_parked: row.was_parked,
            share: match row.share_is_wanted {
                true => row.share.map(BudgetShare::Wanted),
                false => row.share.map(BudgetShare::Held),
            },
            if_abandoned: row.if_abandoned.map(rebox),
            last_change: row.last_change,
        })
    }
}

impl From<TaskSpec> for mesh::Brief {
    fn from(spec: TaskSpec) -> Self {
        Self {
            agent: spec.agent,
            subagent: spec.subagent.map(Into::into),
            queue: spec.queue.into(),
            conversation: spec.conversation.into(),
            background_slots: match spec.placement {
                Placement::Foreground => 0,
                Placement::Background { slots } => slots,
            },
            max_steps: spec.max_steps,
            tool_concurrency: spec.tool_concurrency,
            call_path: spec.call_path,
            overseers: spec.ancestors,
            supplied: spec.supplied,
        }
    }
}

impl From<mesh::Brief> for TaskSpec {
    fn from(brief: mesh::Brief) -> Self {
        Self {
            agent: brief.agent,
            subagent: brief.subagent.map(Subagent::from),
            queue: Queue::new(brief.queue),
            conversation: ConversationId::new(brief.conversation),
            placement: match brief.background_slots {
                0 => Placement::Foreground,
                slots => Placement::Background { slots },
            },
            max_steps: brief.max_steps,
            tool_concurrency: brief.tool_concurrency,
            call_path: brief.call_path,
            ancestors: brief.overseers,
            supplied: brief.supplied,
        }
    }
}

impl From<Subagent> for api::Subagent {
    fn from(subagent: Subagent) -> Self {
        Self {
            name: subagent.name,
            depth: subagent.depth,
            tool_call_id: subagent.call_id.into(),
            task_id: subagent.task_id.into(),
            description: subagent.description,
            parent: subagent.parent.map(|parent| Box::new((*parent).into())),
        }
    }
}

impl From<api::Subagent> for Subagent {
    fn from(subagent: api::Subagent) -> Self {
        Self {
            name: subagent.name,
            depth: subagent.depth,
            call_id: CallId::new(subagent.tool_call_id),
            task_id: TaskId::new(subagent.task_id),
            description: subagent.description,
            parent: subagent.parent.map(|parent| Box::new((*parent).into())),
        }
    }
}

impl From<Opening> for mesh::Opening {
    fn from(opening: Opening) -> Self {
        Self {
            base: opening.base.map(Into::into),
            is_retry: opening.is_retry,
            ..Self::carrying(opening.message)
        }
    }
}

impl From<mesh::Opening> for Opening {
    fn from(mut opening: mesh::Opening) -> Self {
        Self {
            message: opening.take_content(),
            base: opening.base.map(Prefix::from),
            is_retry: opening.is_retry,
        }
    }
}

impl From<Signal> for mesh::Signal {
    fn from(signal: Signal) -> Self {
        let mut message = Self {
            number: signal.number,
            ..Self::default()
        };
        message.kind = Some(match signal.kind {
            SignalKind::TaskEnded(ended) => signal::Kind::TaskEnded(ended.into()),
            SignalKind::LateResult(result) => signal::Kind::LateResult(result.into()),
            SignalKind::ApprovalSettled {
                settled,
                unscreened,
            } => {
                message.unscreened = unscreened.map(|decision| Box::new((*decision).into()));
                signal::Kind::ApprovalSettled(settled.into())
            }
        });
        message
    }
}

impl TryFrom<mesh::Signal> for Signal {
    type Error = Malformed;

    fn try_from(message: mesh::Signal) -> Result<Self, Malformed> {
        let kind = match required(message.kind, "a kind of signal that this version knows")? {
            signal::Kind::TaskEnded(ended) => SignalKind::TaskEnded(ended.try_into()?),
            signal::Kind::LateResult(result) => SignalKind::LateResult(result.into()),
            signal::Kind::ApprovalSettled(settled) => SignalKind::ApprovalSettled {
                settled: settled.try_into()?,
                unscreened: message
                    .unscreened
                    .map(|decision| Box::new((*decision).into())),
            },
        };
        Ok(Self {
            number: message.number,
            kind,
        })
    }
}

impl From<Box<Unscreened>> for Box<mesh::Unscreened> {
    fn from(text: Box<Unscreened>) -> Self {
        Self::new(mesh::Unscreened {
            input: text.input,
            reply_text: text.reply_text,
            provider_json: text.provider_json,
            arguments: convert_map(text.arguments, String::from),
            decisions: convert_map(text.decisions, String::from),
            rulings: convert_map(text.rulings, String::from),
            passed: convert_map(text.passed, String::from),
        })
    }
}

impl From<Box<mesh::Unscreened>> for Box<Unscreened> {
    fn from(text: Box<mesh::Unscreened>) -> Self {
        Self::new(Unscreened {
            input: text.input,
            reply_text: text.reply_text,
            provider_json: text.provider_json,
            arguments: convert_map(text.arguments, CallId::new),
            decisions: convert_map(text.decisions, CallId::new),
            rulings: convert_map(text.rulings, String::from),
            passed: convert_map(text.passed, CallId::new),
        })
    }
}

fn convert_map<K, V: Into<W>, L: Ord, W>(
    map: BTreeMap<K, V>,
    convert_key: impl Fn(K) -> L,
) -> BTreeMap<L, W> {
    map.into_iter()
        .map(|(key, value)| (convert_key(key), value.into()))
        .collect()
}
