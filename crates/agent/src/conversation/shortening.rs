//! The entries that shorten the view, and the attempts at that.

use retinue_model::{Compacted, Refused, Shortening, Usage};

use super::{Conversation, retry::LastStep};

impl Conversation {
    pub(super) fn compact(&mut self, compacted: Compacted) {
        // They name places in the view as it was.
        if let Some(step) = &mut self.turn.step {
            step.refusals.clear();
        }
        match compacted.method {
            Shortening::Pruned {
                items,
                pruning,
                keep_chars,
                ..
            } => {
                self.view
                    .prune(items as usize, pruning, keep_chars as usize);
            }
            Shortening::Summarised {
                items,
                kept,
                summary,
                usage,
            } => {
                self.add_usage(usage);
                self.turn.last_step = LastStep::Finished;
                self.view.summarise(items as usize, &kept, summary);
            }
            Shortening::Removed(removal) => {
                self.turn.last_step = LastStep::Finished;
                self.view.remove(&removal);
            }
        }
    }

    pub(super) fn note_refusal(&mut self, refused: Refused) {
        self.add_usage(refused.usage);
        if let Some(step) = &mut self.turn.step {
            step.refusals.push(refused);
        }
    }

    pub(super) fn note_rejected_summary(&mut self, usage: Option<Usage>) {
        self.add_usage(usage);
        if let Some(step) = &mut self.turn.step {
            step.rejected_summaries += 1;
        }
    }
}
