//! The words that models, terminals and the chat protocol use for the contract's enums.

use crate::{
    api::WaitKind,
    api::{ApprovalKind, FinishReason, TaskStatus, UsageDimension, UsageRow},
};

impl FinishReason {
    /// As the chat protocol and the command line write it.
    pub fn word(self) -> &'static str {
        match self {
            Self::Unspecified => "unknown",
            Self::Stop => "stop",
            Self::Length => "length",
            Self::ContentFilter => "content-filter",
            Self::MaxSteps => "max-steps",
            Self::Aborted => "aborted",
            Self::Error => "error",
            Self::BudgetExceeded => "budget-exceeded",
            Self::Guardrail => "guardrail",
            Self::OutputInvalid => "output-invalid",
            Self::AwaitingApproval => "awaiting-approval",
            Self::ToolCalls => "tool-calls",
        }
    }

    /// Whether a turn that ended for this reason has an answer.
    pub fn answered(self) -> bool {
        matches!(self, Self::Stop | Self::Length)
    }

    /// Whether a run that ended for this reason was cut short, so that a retry can go on with it.
    pub fn is_retryable(self) -> bool {
        matches!(self, Self::Error | Self::Aborted | Self::BudgetExceeded)
    }

    /// The status of a task that ended for this reason.
    pub fn task_status(self) -> TaskStatus {
        match self {
            Self::Aborted => TaskStatus::Cancelled,
            reason if reason.answered() => TaskStatus::Done,
            _ => TaskStatus::Failed,
        }
    }
}

impl TaskStatus {
    /// As the chat protocol and the command line write it.
    pub fn word(self) -> &'static str {
        match self {
            Self::Unspecified => "unknown",
            Self::Queued => "queued",
            Self::Running => "running",
            Self::Done => "done",
            Self::Failed => "failed",
            Self::Cancelled => "cancelled",
            Self::AwaitingApproval => "awaiting-approval",
        }
    }
}

impl ApprovalKind {
    /// Whether a yes is not enough.
    pub fn needs_answer(self) -> bool {
        matches!(self, Self::Question | Self::Caller)
    }

    /// As the chat protocol and the command line write it.
    pub fn word(self) -> &'static str {
        match self {
            Self::Unspecified | Self::Tool => "tool",
            Self::Question => "question",
            Self::Caller => "caller",
            Self::OutcomeUnknown => "outcome-unknown",
        }
    }
}

impl WaitKind {
    /// As the chat protocol and the command line write it.
    pub fn word(self) -> &'static str {
        match self {
            Self::Unspecified => "unknown",
            Self::Provider => "provider",
            Self::Tool => "tool",
            Self::Extension => "extension",
            Self::ToolList => "tool-list",
            Self::Memory => "memory",
        }
    }
}

impl UsageRow {
    /// What the group has for one dimension.
    pub fn value(&self, dimension: UsageDimension) -> &str {
        match dimension {
            UsageDimension::Unspecified => "",
            UsageDimension::Tenant => &self.tenant,
            UsageDimension::Principal => &self.principal,
            UsageDimension::User => &self.user,
            UsageDimension::Agent => &self.agent,
            UsageDimension::Model => &self.model,
            UsageDimension::Day => &self.day,
            UsageDimension::Month => &self.month,
        }
    }
}
