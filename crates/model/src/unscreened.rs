//! Text that guardrails have yet to see.

use std::collections::BTreeMap;

use crate::{CallId, Decision, PassedCall, Ruling};

/// Text that a guardrail may mask. It must outlast a crash but stay out of the log, so it is kept
/// in its task's row, and only for as long as the step needs it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Unscreened {
    /// The user's message.
    pub input: Option<String>,
    /// The text of the latest reply.
    pub reply_text: Option<String>,
    /// What the provider attached to that reply, which can quote any of it.
    pub provider_json: String,
    /// The model's arguments, or a reviewer's edit.
    pub arguments: BTreeMap<CallId, String>,
    /// Decisions, each with its answer or its note.
    pub decisions: BTreeMap<CallId, Decision>,
    /// By key: what extensions have said about such text.
    pub rulings: BTreeMap<String, Ruling>,
    /// Calls that have passed their checks, where the log alone does not tell how.
    pub passed: BTreeMap<CallId, PassedCall>,
}
