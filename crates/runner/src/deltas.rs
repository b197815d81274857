//! The pieces of a reply that watchers get while a model is still writing it.

use retinue_agent::Prompt;
use retinue_proto::api::{Delta, event};

/// Most replies are shorter, and so take no commit for this.
const ESTIMATE_STEP_BYTES: u32 = 4096;

/// The current attempt at a step.
#[derive(Default)]
pub(crate) struct Deltas {
    step: u32,
    /// False if a guardrail comes first, or the reply is only a summary.
    is_streamed: bool,
    text_bytes: u32,
    reasoning_bytes: u32,
    /// How much of the reply the estimate of its cost covers.
    estimated_bytes: u32,
    /// A delta that waits for its step's start to be stored.
    held: Option<event::Kind>,
}

impl Deltas {
    pub fn of(prompt: &Prompt) -> Self {
        Self {
            step: prompt.step,
            is_streamed: prompt.streamed,
            ..Self::default()
        }
    }

    pub fn add_text(&mut self, text: String) {
        self.held = Some(event::Kind::TextDelta(delta(
            text,
            self.step,
            &mut self.text_bytes,
        )));
    }

    pub fn add_reasoning(&mut self, text: String) {
        let delta = delta(text, self.step, &mut self.reasoning_bytes);
        self.held = Some(event::Kind::ReasoningDelta(delta));
    }

    /// The next attempt's text begins at offset 0, which tells watchers to drop this one's.
    pub fn restart(&mut self) {
        self.text_bytes = 0;
        self.reasoning_bytes = 0;
        self.estimated_bytes = 0;
    }

    /// The reply's size, if it has grown enough to be worth a commit.
    pub fn take_growth(&mut self) -> Option<usize> {
        let bytes = self.text_bytes.saturating_add(self.reasoning_bytes);
        let has_grown =
            bytes - self.estimated_bytes > ESTIMATE_STEP_BYTES.max(self.estimated_bytes / 4);
        has_grown.then(|| {
            self.estimated_bytes = bytes;
            bytes as usize
        })
    }

    /// Whether this attempt has yet to say anything.
    pub fn is_blank(&self) -> bool {
        self.text_bytes == 0 && self.reasoning_bytes == 0
    }

    pub fn is_holding(&self) -> bool {
        self.held.is_some()
    }

    /// The delta that was held, if watchers may have it.
    pub fn release(&mut self) -> Option<event::Kind> {
        self.held.take().filter(|_| self.is_streamed)
    }
}

fn delta(text: String, step: u32, sent_bytes: &mut u32) -> Delta {
    let offset = *sent_bytes;
    *sent_bytes += text.len() as u32;
    Delta { text, offset, step }
}
