//! The shapes of ids. All but a run's derive from that run's, so a replay gives the same ones.

use std::borrow::Cow;

use uuid::Uuid;

use crate::{mesh::Trace, time::Millis};

/// A new run id. Ids sort by time, which keeps indexes compact and lets claims favour older runs.
pub fn new_run() -> String {
    format!("run_{}", Uuid::now_v7().simple())
}

/// A session id for a caller that named none.
pub fn new_session(origin: &str) -> String {
    format!("{origin}_{}", Uuid::now_v7().simple())
}

/// Sorts after the id of every run that began before `at`, and before the rest.
pub fn runs_before(at: Millis) -> String {
    format!("run_{:012x}", at.max(0))
}

/// The same for the approvals of those runs.
pub fn approvals_before(at: Millis) -> String {
    format!("apr_{}", run_digits(&runs_before(at)))
}

fn run_digits(run_id: &str) -> &str {
    run_id.strip_prefix("run_").unwrap_or(run_id)
}

/// The id of a task's `number`th call. It fits the 40 characters that providers allow.
pub fn call(run_id: &str, task: u32, number: u32) -> String {
    let digits = run_digits(run_id);
    format!(
        "call_{}_{task}_{number}",
        digits.get(16..).unwrap_or(digits)
    )
}

/// The id of a task's `number`th approval.
pub fn approval(run_id: &str, task: u32, number: u32) -> String {
    format!("apr_{}_{task}_{number}", run_digits(run_id))
}

/// The run that an approval's id belongs to.
pub fn run_of_approval(approval_id: &str) -> Option<String> {
    Some(format!(
        "run_{}",
        approval_id.strip_prefix("apr_")?.split_once('_')?.0
    ))
}

/// The id of the conversation that a task's `number`th call creates; also unique across
/// deployments.
pub fn conversation(run_id: &str, task: u32, number: u32) -> String {
    format!("{run_id}_{task}_{number}")
}

/// What tools receive as `Idempotency-Key`.
pub fn idempotency_key(run_id: &str, call_id: &str) -> String {
    format!("{run_id}.{call_id}")
}

/// Whether text can be a session id, or any other id that a caller names.
pub fn is_valid(id: &str) -> bool {
    (1..=128).contains(&id.len())
        && id
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte))
}

/// FNV-1a: no defence against anybody, but the same in every process and every later version.
pub fn digest<'a>(seed: u64, parts: impl IntoIterator<Item = &'a str>) -> u64 {
    let bytes = parts
        .into_iter()
        .flat_map(|part| part.bytes().chain([0xff]));
    bytes.fold(seed ^ 0xcbf2_9ce4_8422_2325, |hash, byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
    })
}

/// A name that every provider accepts for a tool.
pub fn tool_name(name: &str) -> Cow<'_, str> {
    match name {
        "" => "unnamed".into(),
        name if name.len() <= 64 && is_valid(name) => name.into(),
        name => name
            .chars()
            .take(64)
            .map(|letter| {
                if letter.is_ascii_alphanumeric() || letter == '-' {
                    letter
                } else {
                    '_'
                }
            })
            .collect(),
    }
}

impl Trace {
    /// The `execute_tool` span of a call.
    pub fn tool_span(&self, call_id: &str) -> u64 {
        digest(self.root_span, [call_id]).max(1)
    }

    /// The `invoke_agent` span of the agent that a delegation or transfer started, or of the lead.
    pub fn agent_span(&self, started_by: Option<&str>) -> u64 {
        started_by.map_or(self.root_span, |call_id| (!self.tool_span(call_id)).max(1))
    }

    pub fn id(&self) -> u128 {
        self.trace_id
            .as_slice()
            .try_into()
            .map_or(0, u128::from_be_bytes)
    }

    pub fn hex_id(&self) -> String {
        format!("{:032x}", self.id())
    }

    /// The W3C `traceparent` header for work under `span`.
    pub fn traceparent(&self, span: u64) -> String {
        format!(
            "00-{:032x}-{span:016x}-{:02x}",
            self.id(),
            u8::from(self.sampled)
        )
    }
}
