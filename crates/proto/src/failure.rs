//! Error codes, and the error that carries one.

use crate::api;

macro_rules! codes {
    ($($variant:ident $name:literal $grpc:ident,)*) => {
        /// A stable error code. `docs/errors.md` gives the cause and remedy of each.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Code {
            $(#[doc = concat!("`", $name, "`")] $variant,)*
        }

        impl Code {
            /// Every code.
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            /// As clients see it.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }

            /// The status of an RPC that fails with it.
            #[cfg(feature = "grpc")]
            pub fn grpc(self) -> tonic::Code {
                match self {
                    $(Self::$variant => tonic::Code::$grpc,)*
                }
            }
        }
    };
}

codes! {
    InvalidArgument "INVALID_ARGUMENT" InvalidArgument,
    ConfigInvalid "CONFIG_INVALID" InvalidArgument,
    Unauthenticated "UNAUTHENTICATED" Unauthenticated,
    PermissionDenied "PERMISSION_DENIED" PermissionDenied,
    RouteNotFound "ROUTE_NOT_FOUND" NotFound,
    AgentNotFound "AGENT_NOT_FOUND" NotFound,
    RunNotFound "RUN_NOT_FOUND" NotFound,
    SessionNotFound "SESSION_NOT_FOUND" NotFound,
    ApprovalNotFound "APPROVAL_NOT_FOUND" NotFound,
    FileNotFound "FILE_NOT_FOUND" NotFound,
    SessionExists "SESSION_EXISTS" AlreadyExists,
    SessionBusy "SESSION_BUSY" Aborted,
    SessionAwaitingApproval "SESSION_AWAITING_APPROVAL" Aborted,
    ApprovalAlreadyDecided "APPROVAL_ALREADY_DECIDED" Aborted,
    RunNotRetryable "RUN_NOT_RETRYABLE" Aborted,
    RequestIdReused "REQUEST_ID_REUSED" InvalidArgument,
    RequestTooLarge "REQUEST_TOO_LARGE" OutOfRange,
    UnsupportedMediaType "UNSUPPORTED_MEDIA_TYPE" InvalidArgument,
    ResourceExhausted "RESOURCE_EXHAUSTED" ResourceExhausted,
    QuotaExceeded "QUOTA_EXCEEDED" ResourceExhausted,
    SpendingCapReached "SPENDING_CAP_REACHED" ResourceExhausted,
    CursorExpired "CURSOR_EXPIRED" InvalidArgument,
    DeadlineExceeded "DEADLINE_EXCEEDED" DeadlineExceeded,
    Unavailable "UNAVAILABLE" Unavailable,
    NewerFormat "NEWER_FORMAT" Unavailable,
    DataDamaged "DATA_DAMAGED" DataLoss,
    Internal "INTERNAL" Internal,

    // The rest describe runs and tool calls; no RPC fails with them.
    Cancelled "CANCELLED" Unknown,
    BudgetExceeded "BUDGET_EXCEEDED" Unknown,
    LimitExceeded "LIMIT_EXCEEDED" Unknown,
    OutputInvalid "OUTPUT_INVALID" Unknown,
    AgentDrift "AGENT_DRIFT" Unknown,
    ProviderKeyMissing "PROVIDER_KEY_MISSING" Unknown,
    ProviderFailed "PROVIDER_FAILED" Unknown,
    TaskAbandoned "TASK_ABANDONED" Unknown,
    TaskUnclaimed "TASK_UNCLAIMED" Unknown,
    ToolNotFound "TOOL_NOT_FOUND" Unknown,
    ToolArgumentsInvalid "TOOL_ARGUMENTS_INVALID" Unknown,
    ToolFailed "TOOL_FAILED" Unknown,
    ToolTimeout "TOOL_TIMEOUT" Unknown,
    ToolRejected "TOOL_REJECTED" Unknown,
    ToolDenied "TOOL_DENIED" Unknown,
    WorkspaceConflict "WORKSPACE_CONFLICT" Unknown,
    ToolSourceFailed "TOOL_SOURCE_FAILED" Unknown,
    ExtensionFailed "EXTENSION_FAILED" Unknown,
    HookFailed "HOOK_FAILED" Unknown,
    GuardrailBlocked "GUARDRAIL_BLOCKED" Unknown,
    ContextOverflow "CONTEXT_OVERFLOW" Unknown,
    HandoffRefused "HANDOFF_REFUSED" Unknown,
    SubagentNotFound "SUBAGENT_NOT_FOUND" Unknown,
    SubagentFailed "SUBAGENT_FAILED" Unknown,
    SubagentDepthExceeded "SUBAGENT_DEPTH_EXCEEDED" Unknown,
    SubagentTaskBusy "SUBAGENT_TASK_BUSY" Unknown,
    SubagentTaskNotFound "SUBAGENT_TASK_NOT_FOUND" Unknown,
    RemoteUnauthorized "REMOTE_UNAUTHORIZED" Unknown,
    RemoteRequestFailed "REMOTE_REQUEST_FAILED" Unknown,
}

impl Code {
    /// The reverse of [`Code::name`].
    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|code| code.name() == name)
    }

    /// A failure with this code. The message names the cause and, where there is one, the fix.
    pub fn because(self, message: impl Into<String>) -> Failure {
        Failure {
            code: self,
            message: message.into(),
        }
    }
}

/// An error that may cross a service boundary or reach a user.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}: {message}", code.name())]
pub struct Failure {
    /// What kind of failure it is.
    pub code: Code,
    /// Its cause and, where there is one, the fix.
    pub message: String,
}

impl Failure {
    /// Whether the same call may succeed later, or on another replica.
    pub fn is_transient(&self) -> bool {
        matches!(self.code, Code::Unavailable | Code::NewerFormat)
    }
}

impl From<Failure> for api::Error {
    fn from(failure: Failure) -> Self {
        Self {
            code: failure.code.name().to_owned(),
            message: failure.message,
        }
    }
}

impl From<api::Error> for Failure {
    fn from(error: api::Error) -> Self {
        Code::from_name(&error.code)
            .unwrap_or(Code::Internal)
            .because(error.message)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_errors_page_lists_every_code() {
        let page = include_str!("../../../docs/errors.md");
        let missing: Vec<_> = Code::ALL
            .iter()
            .filter(|code| !page.contains(&format!("`{}`", code.name())))
            .collect();
        assert!(missing.is_empty(), "{missing:?}");
    }
}
