//! A reply's text, apart from the reasoning that some servers leave at its start in `<think>` tags.

use std::mem;

use retinue_model::FinishReason;

use crate::wire::Received;

const OPEN: &str = "<think>";
const CLOSE: &str = "</think>";

#[derive(Default)]
pub(super) struct Content {
    text: String,
    thoughts: String,
    /// What may be the first part of a tag.
    held: String,
    place: Place,
}

#[derive(Default, PartialEq)]
enum Place {
    #[default]
    Start,
    InTags,
    /// In the blank lines after them.
    AfterTags,
    Text,
}

impl Content {
    pub fn take(&mut self, piece: &str, received: &mut Received) {
        match self.place {
            Place::Text => received.text(&mut self.text, piece),
            Place::Start => self.take_start(piece, received),
            Place::InTags => self.take_thought(piece, received),
            Place::AfterTags => {
                let piece = piece.trim_start();
                if !piece.is_empty() {
                    self.place = Place::Text;
                    self.take(piece, received);
                }
            }
        }
    }

    fn take_start(&mut self, piece: &str, received: &mut Received) {
        /// Room for the blank lines before a tag.
        const MAX_HELD_BYTES: usize = 64;
        let so_far = mem::take(&mut self.held) + piece;
        let start = so_far.trim_start();
        if let Some(rest) = start.strip_prefix(OPEN) {
            self.place = Place::InTags;
            self.take(rest, received);
        } else if OPEN.starts_with(start) && so_far.len() <= MAX_HELD_BYTES {
            self.held = so_far;
        } else {
            self.place = Place::Text;
            self.take(&so_far, received);
        }
    }

    fn take_thought(&mut self, piece: &str, received: &mut Received) {
        let mut thought = mem::take(&mut self.held) + piece;
        if let Some((last, rest)) = thought.split_once(CLOSE) {
            received.reasoning(&mut self.thoughts, last);
            self.place = Place::AfterTags;
            return self.take(rest, received);
        }
        let tag = thought.rfind('<');
        if let Some(tag) = tag.filter(|tag| CLOSE.starts_with(&thought[*tag..])) {
            self.held = thought.split_off(tag);
        }
        received.reasoning(&mut self.thoughts, &thought);
    }

    pub fn into_text(self, reason: FinishReason) -> String {
        match self.place {
            Place::Start => self.held,
            // A whole reply that never closes the tag only begins with that word.
            Place::InTags if reason == FinishReason::Stop => {
                format!("{OPEN}{}{}", self.thoughts, self.held)
            }
            Place::InTags | Place::AfterTags | Place::Text => self.text,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_tags_at_the_start_hold_reasoning_however_the_reply_is_cut_up() {
        for (reply, expected) in [
            ("\n<think>1 < 2 </b></think>\n\n{\"n\": 1}", "{\"n\": 1}"),
            ("Use <think>tags</think>", "Use <think>tags</think>"),
            ("<think> is a tag </", "<think> is a tag </"),
            (" <thin", " <thin"),
        ] {
            for size in 1..=reply.len() {
                let mut content = Content::default();
                for piece in reply.as_bytes().chunks(size) {
                    content.take(str::from_utf8(piece).unwrap(), &mut Received::default());
                }
                assert_eq!(content.into_text(FinishReason::Stop), expected, "{size}");
            }
        }
    }
}
