//! Events, usage and approvals in a sentence, for terminals and for callers of other protocols.

use crate::{
    api::RunState,
    api::Wait,
    api::{Approval, ApprovalKind, Run, Usage, event::Kind},
    time::Timestamp,
};

/// The start of a text that may be huge.
fn start(text: &str) -> &str {
    &text[..text.floor_char_boundary(400)]
}

impl Kind {
    /// What its agent does. `None` for events that are not worth a line.
    pub fn describe(&self) -> Option<String> {
        Some(match self {
            Self::RunStart(_) | Self::TaskStart(_) => "started".to_owned(),
            Self::ToolStart(call) => {
                format!("calls {} {}", call.tool_name, start(&call.arguments_json))
            }
            Self::ToolDone(done) => format!("{} returned {}", done.tool_name, start(&done.result)),
            Self::ToolError(failed) => {
                format!(
                    "{} failed: {}",
                    failed.tool_name,
                    start(&failed.error.as_ref()?.message)
                )
            }
            Self::ApprovalRequested(approval) => {
                format!("{} waits for a decision", approval.tool_name)
            }
            Self::Handoff(handoff) => format!("hands off to {}", handoff.to),
            Self::ProviderRetry(retry) => {
                format!("retries in {} ms: {}", retry.delay_ms, retry.reason)
            }
            Self::WaitStart(wait) => format!("waits for {}", wait.describe()),
            Self::WaitDone(done) if done.answered => {
                format!("goes on, since {} is back", done.name)
            }
            Self::WaitDone(done) => format!("no longer waits for {}", done.name),
            Self::ContextCompacted(compacted) if !compacted.notice.is_empty() => {
                compacted.notice.clone()
            }
            Self::ContextCompacted(compacted) => {
                format!(
                    "shortens its context of about {} tokens",
                    compacted.tokens_before
                )
            }
            Self::TaskDone(done) => format!("ended: {}", done.finish_reason().word()),
            Self::RunDone(run) => format!(
                "ended: {}; {}",
                run.finish_reason().word(),
                run.usage.as_ref()?.describe()
            ),
            _ => return None,
        })
    }
}

impl Usage {
    /// Input plus output, if both are known.
    pub fn total_tokens(&self) -> Option<u64> {
        Some(self.input_tokens?.saturating_add(self.output_tokens?))
    }

    /// Steps, tokens and cost in a few words.
    pub fn describe(&self) -> String {
        let mut text = format!("{} step(s) in all", self.model_calls);
        if let Some(tokens) = self.total_tokens().filter(|tokens| *tokens > 0) {
            text += &format!(", {tokens} tokens");
        }
        if let Some(cost) = self.cost_usd.filter(|cost| *cost > 0.0) {
            text += &format!(", ${cost:.4}");
        }
        if self.estimated_calls > 0 {
            text += &format!(
                ", with estimates for {} unfinished call(s)",
                self.estimated_calls
            );
        }
        text
    }
}

impl Wait {
    /// What is away, since when, and how that showed.
    pub fn describe(&self) -> String {
        let whole_seconds = self.since.map(|since| Timestamp { nanos: 0, ..since });
        let since = whole_seconds.map_or_else(String::new, |since| format!(" since {since}"));
        format!(
            "{} {}{since}: {}",
            self.kind().word(),
            self.name,
            start(&self.reason)
        )
    }
}

impl Approval {
    /// The agent that asks, with the sub-agents that it works under.
    pub fn asker(&self) -> String {
        if self.subagent_path.is_empty() {
            self.agent.clone()
        } else {
            self.subagent_path.join(" > ")
        }
    }

    /// In full: a reviewer must see everything that they approve.
    pub fn describe(&self) -> String {
        let who = self.asker();
        let call = format!("{} {}", self.tool_name, self.arguments_json);
        match (self.kind(), &self.question) {
            (ApprovalKind::Question, Some(question)) => {
                let options: String = question
                    .options
                    .iter()
                    .map(|option| format!("\n  - {option}"))
                    .collect();
                format!("{who} asks: {}{options}", question.text)
            }
            (ApprovalKind::Caller, _) => format!("{who} calls {call}"),
            (ApprovalKind::OutcomeUnknown, _) => {
                format!("{who} was interrupted in {call}, which may have taken effect.")
            }
            _ => format!("{who} wants to call {call}"),
        }
    }
}

impl Run {
    /// Whether it is paused or done.
    pub fn is_settled(&self) -> bool {
        matches!(self.state(), RunState::Paused | RunState::Done)
    }

    /// Its validated JSON if it has an output schema, or else its text.
    pub fn answer(&self) -> &str {
        self.object_json.as_ref().unwrap_or(&self.text)
    }

    /// Why it ended without an answer.
    pub fn describe_failure(&self) -> String {
        match &self.error {
            Some(error) => format!("{}: {}", error.code, error.message),
            None => format!(
                "the run ended without an answer ({})",
                self.finish_reason().word()
            ),
        }
    }
}
