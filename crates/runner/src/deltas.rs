//! The pieces of a reply that watchers get while a model is still writing it.

use retinue_agent::Prompt;
use retinue_proto::api::{Delta, event};

/// The current attempt at a step.
#[derive(Default)]
pub(crate) struct Deltas {
    step: u32,
    /// False if a guardrail comes first, or the reply is only a summary.
    is_streamed: bool,
    text_bytes: u32,
    reasoning_bytes: u32,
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
