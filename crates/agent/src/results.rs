//! Results of calls: their shape, and the caps on how much of them a model sees.

use std::collections::BTreeMap;

use retinue_config::Mismatch;
use retinue_model::{
    CallId, CallResult, Code, Failure, MAX_ERROR_CHARS, WorkspacePath, clip, excerpt, fair_share,
};
use serde_json::{Map, Value};

const MAX_NAME_CHARS: usize = 200;

/// Where an error result says what to do next.
pub(crate) const ADVICE_KEY: &str = "next";

/// A failure, with details that help the model to correct its call.
#[derive(Debug)]
pub(crate) struct Refusal {
    pub failure: Failure,
    details: Map<String, Value>,
}

impl Refusal {
    pub fn with(mut self, key: &str, value: impl Into<Value>) -> Self {
        self.details.insert(key.to_owned(), value.into());
        self
    }
}

impl From<Failure> for Refusal {
    fn from(failure: Failure) -> Self {
        Self {
            failure,
            details: Map::new(),
        }
    }
}

impl From<Mismatch> for Refusal {
    fn from(mismatch: Mismatch) -> Self {
        let mut refusal = Self::from(
            Code::ToolArgumentsInvalid.because(format!("Invalid arguments: {}", mismatch.message)),
        );
        if !mismatch.property.is_empty() {
            refusal = refusal.with("property", clip(&mismatch.property, MAX_NAME_CHARS));
        }
        match mismatch.allowed {
            Some(allowed) => refusal.with("allowed", allowed),
            None => refusal,
        }
    }
}

pub(crate) fn failure(call_id: &CallId, tool_name: &str, refusal: Refusal) -> CallResult {
    let failure = refusal
        .failure
        .code
        .because(excerpt(&refusal.failure.message, MAX_ERROR_CHARS));
    let mut content = Map::new();
    content.insert("error".to_owned(), failure.message.as_str().into());
    content.insert("code".to_owned(), failure.code.name().into());
    content.insert("toolName".to_owned(), tool_name.into());
    content.extend(refusal.details);
    content.insert(ADVICE_KEY.to_owned(), advice(failure.code).into());
    CallResult {
        error: Some(failure),
        ..CallResult::success(call_id, tool_name, Value::Object(content).to_string())
    }
}

fn advice(code: Code) -> &'static str {
    match code {
        Code::ToolArgumentsInvalid => "Correct the arguments, and call it again.",
        Code::ToolNotFound => "Use one of the available tools, or answer without one.",
        Code::ToolRejected => "Do not repeat it unchanged. Follow any note, or tell the user.",
        Code::ToolDenied | Code::GuardrailBlocked | Code::SubagentDepthExceeded => {
            "Do not try this again. Go on without it, or say that it is not allowed."
        }
        Code::WorkspaceConflict => "Read what is there now, and base your change on that.",
        Code::HandoffRefused => "Do not try this transfer again.",
        Code::SubagentTaskNotFound => {
            "To start a new task, call `task` with only `agent` and `prompt`. \
             A taskId must be one that an earlier result gave you."
        }
        Code::SubagentTaskBusy => "Wait for that task's answer, or start a new task.",
        Code::Cancelled => "Make the call again only if it is still needed and took no effect.",
        _ => {
            "If it took no effect and you can avoid the cause, try once more. \
             Otherwise go on without it, or say what failed."
        }
    }
}

/// Follows a result that is cut.
pub(crate) fn where_to_read_on(path: &WorkspacePath) -> String {
    format!("\n[All of it is in the workspace, at {path}. Read on with read_file or search_files.]")
}

/// Bounds a name or label that a model or a remote made up.
pub(crate) fn label(text: &str) -> String {
    clip(text, MAX_NAME_CHARS).into_owned()
}

/// The limit for each of a step's results that must be cut.
pub(crate) fn cuts(results: &[&CallResult], each: usize, step: usize) -> BTreeMap<CallId, u32> {
    // A character is at least a byte, so most steps need no counting.
    let bytes: usize = results
        .iter()
        .map(|result| result.content.text().len())
        .sum();
    if bytes <= each.min(step) {
        return BTreeMap::new();
    }
    let sizes: Vec<_> = results
        .iter()
        .map(|result| result.content.text().chars().count())
        .collect();
    let own_cap = |(result, size): (&&CallResult, &usize)| match result.capped {
        true => *size,
        false => each.min(*size),
    };
    let capped: Vec<_> = results.iter().zip(&sizes).map(own_cap).collect();
    let share = fair_share(capped.clone(), step);
    let mut cuts = BTreeMap::new();
    for ((result, size), capped) in results.iter().zip(sizes).zip(capped) {
        let limit = capped.min(share);
        if size > limit {
            cuts.insert(result.call_id.clone(), limit as u32);
        }
    }
    cuts
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_steps_cap_falls_on_its_longest_results() {
        let results = [("short", 10), ("long", 700), ("longer", 5000)]
            .map(|(id, size)| CallResult::success(&CallId::new(id), "t", "x".repeat(size)));
        let results: Vec<_> = results.iter().collect();
        assert_eq!(
            cuts(&results, 800, 10_000),
            BTreeMap::from([(CallId::new("longer"), 800)])
        );
        assert_eq!(
            cuts(&results, 800, 1010),
            BTreeMap::from([(CallId::new("long"), 500), (CallId::new("longer"), 500)])
        );
    }
}
