//! What a conversation knows of its latest turn.

use std::{collections::BTreeMap, mem};

use retinue_model::{
    Conclusion, Content, Dependency, File, FinishReason, Millis, Reply, Ruling, RunId, Usage,
};

use super::{Phase, Step, repeats, retry};
use crate::RemoteRequest;

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct LatestTurn {
    /// `None` before the first turn.
    pub(super) run_id: Option<RunId>,
    /// The text of the user's message.
    pub input: String,
    /// The rest of that message, while it waits to be screened and is not in the view.
    pub withheld: Option<Content>,
    /// The agents whose input guardrails it has passed.
    pub screened_by: Vec<String>,
    pub rulings: BTreeMap<String, Ruling>,
    pub agent: String,
    pub fingerprint: String,
    pub steps: u32,
    pub steps_by_agent: BTreeMap<String, u32>,
    pub calls: u32,
    pub repair_asked: bool,
    pub repeats: repeats::Repeats,
    pub usage: Usage,
    pub(super) last_text: String,
    /// The last text before that which was not blank, if the same agent wrote it.
    pub(super) earlier_text: String,
    /// What it is waiting for, and since when.
    pub waits: BTreeMap<Dependency, Millis>,
    pub step: Option<Step>,
    pub(super) last_step: retry::LastStep,
    pub(super) void_step: Option<retry::VoidStep>,
    /// How it ended, if a hook then failed to hear of that.
    pub unannounced: Option<Conclusion>,
    pub remote: Option<RemoteExchange>,
    pub conclusion: Option<Conclusion>,
}

impl LatestTurn {
    /// Its text, if it ends now for this reason. A model that writes its report beside a last call
    /// often has nothing to add after it.
    pub fn text(&self, reason: FinishReason) -> &str {
        if reason == FinishReason::Stop && self.last_text.trim().is_empty() {
            &self.earlier_text
        } else {
            &self.last_text
        }
    }

    pub(super) fn note_text(&mut self, text: String) {
        let before = mem::replace(&mut self.last_text, text);
        if !before.trim().is_empty() {
            self.earlier_text = before;
        }
    }
}

/// A remote turn has no steps, only one call that may pause and go on.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct RemoteExchange {
    pub phase: Phase,
    /// What to send next.
    pub request: RemoteRequest,
    /// Its answer, while that waits to be screened.
    pub withheld_answer: Option<Reply>,
    /// The files of its answer.
    pub files: Vec<File>,
}
