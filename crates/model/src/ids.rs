//! Ids. Those within a run derive from the run's own, so a replay gives the same ones.

use std::{borrow::Borrow, fmt};

use uuid::Uuid;

use crate::Millis;

macro_rules! text_ids {
    ($($(#[$doc:meta])* $name:ident,)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(String);

        impl $name {
            /// Takes text for an id of this kind.
            pub fn new(text: impl Into<String>) -> Self {
                Self(text.into())
            }

            /// The id as it is stored and shown.
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl From<$name> for String {
            fn from(id: $name) -> Self {
                id.0
            }
        }

        impl Borrow<str> for $name {
            fn borrow(&self) -> &str {
                &self.0
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(formatter)
            }
        }
    )*};
}

text_ids! {
    /// Names a run. Ids sort by age, which keeps indexes compact.
    RunId,
    /// Names a tool call. Providers have ids of their own, which may be empty or reused.
    CallId,
    /// Names an approval.
    ApprovalId,
    /// Names one append-only log. It is also unique across deployments.
    ConversationId,
    /// What a model calls a task that it started, such as `task_1`.
    TaskId,
    /// Names a session among those of its principal.
    SessionId,
    /// An organisation, whose data is kept apart from that of all others.
    Tenant,
    /// An authenticated caller within a tenant.
    Principal,
    /// The person that a run is for, as the principal that started it names them.
    User,
    /// Names a file's bytes, by their hash.
    FileId,
}

/// A task's number within its run. A child's is above its parent's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TaskNumber(pub u32);

/// Counts the claims and revocations of a task. Only a commit of the current epoch is accepted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Epoch(pub u32);

/// Names a process that runs agents, until it exits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ProcessId(pub u64);

impl Tenant {
    /// Whether text can name a tenant. That may be a domain.
    pub fn is_valid(name: &str) -> bool {
        retinue_proto::ids::is_valid(&name.replace('.', "-"))
    }
}

impl RunId {
    /// The id for a run that starts now.
    pub fn generate() -> Self {
        Self(format!("run_{}", Uuid::now_v7().simple()))
    }

    /// Sorts after the id of every run that began before `at`, and before the rest.
    pub fn boundary(at: Millis) -> Self {
        Self(format!("run_{:012x}", at.clamp(0, (1 << 48) - 1)))
    }

    /// The id of a task's `number`th call. It fits the 40 characters that providers allow.
    pub fn call(&self, task: TaskNumber, number: u32) -> CallId {
        CallId(format!("call_{}_{task}_{number}", self.random_digits()))
    }

    /// The id of a task's `number`th approval.
    pub fn approval(&self, task: TaskNumber, number: u32) -> ApprovalId {
        ApprovalId(format!("apr_{}_{task}_{number}", self.digits()))
    }

    /// The id of the conversation that a task's `number`th call creates.
    pub fn conversation(&self, task: TaskNumber, number: u32) -> ConversationId {
        ConversationId(format!("{self}_{task}_{number}"))
    }

    /// The id of the lead's conversation, if this run begins one.
    pub fn lead_conversation(&self) -> ConversationId {
        self.conversation(TaskNumber::LEAD, 0)
    }

    /// The id of a conversation's `number`th message, if this run adds it.
    pub fn message(&self, number: u32) -> String {
        format!("msg_{}_{number}", self.random_digits())
    }

    /// What tools and extensions receive as the idempotency key of a request.
    pub fn idempotency_key(&self, request: impl fmt::Display) -> String {
        format!("{self}.{request}")
    }

    fn random_digits(&self) -> &str {
        let digits = self.digits();
        digits.get(16..).unwrap_or(digits)
    }

    fn digits(&self) -> &str {
        self.0.strip_prefix("run_").unwrap_or(&self.0)
    }
}

impl ApprovalId {
    /// Sorts after the approvals of every run that began before `at`, and before the rest.
    pub fn boundary(at: Millis) -> Self {
        Self(format!("apr_{}", RunId::boundary(at).digits()))
    }

    /// The run that it belongs to, if it has the shape of an approval's id.
    pub fn run(&self) -> Option<RunId> {
        let (digits, _) = self.0.strip_prefix("apr_")?.split_once('_')?;
        Some(RunId(format!("run_{digits}")))
    }
}

impl FileId {
    /// Enough of it to tell two files of one name apart.
    pub fn short(&self) -> &str {
        self.0.get(5..13).unwrap_or("file")
    }
}

impl TaskId {
    /// The id of a conversation's `number`th task.
    pub fn numbered(number: u32) -> Self {
        Self(format!("task_{number}"))
    }

    /// A delegate tool's task has no number, and goes by the id of the call.
    pub fn of_delegate(call: &CallId) -> Self {
        Self(call.0.clone())
    }

    /// The number that [`TaskId::numbered`] was given.
    pub fn number(&self) -> Option<u32> {
        self.0.strip_prefix("task_")?.parse().ok()
    }
}

impl TaskNumber {
    /// The task that runs the lead and the agents that it hands off to.
    pub const LEAD: Self = Self(0);

    /// The number after this one.
    pub fn next(self) -> Self {
        Self(self.0 + 1)
    }
}

impl fmt::Display for TaskNumber {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

impl Epoch {
    /// The epoch after this one.
    pub fn next(self) -> Self {
        Self(self.0 + 1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn derived_ids_keep_their_stored_shapes() {
        let run = RunId::new("run_0123456789abcdef0011223344556677");
        let task = TaskNumber(3);
        assert_eq!(run.call(task, 7).as_str(), "call_0011223344556677_3_7");
        assert_eq!(run.lead_conversation().to_string(), format!("{run}_0_0"));
        assert_eq!(run.approval(task, 1).run(), Some(run));
    }

    #[test]
    fn a_boundary_parts_older_runs_from_newer_ones() {
        let before = retinue_proto::time::now();
        let run = RunId::generate();
        let after = retinue_proto::time::now() + 1;
        assert!(RunId::boundary(before) < run && run < RunId::boundary(after));
        assert!(run.approval(TaskNumber::LEAD, 1) < ApprovalId::boundary(after));
    }
}
