//! The entries that let a text into the view once the guardrails have seen it.

use retinue_model::{Content, File, HistoryScreened, InputScreened, Reply};

use super::{Conversation, Item, Step};

impl Conversation {
    /// The files of the turn's message, whether or not that is in the view yet.
    pub(crate) fn files_of_message(&self) -> Vec<File> {
        let in_view = || {
            self.view.items()[self.view.last_user_message()?]
                .contents()
                .next()
        };
        let message = self.turn.withheld.as_ref().or_else(in_view);
        message
            .into_iter()
            .flat_map(Content::files)
            .cloned()
            .collect()
    }

    pub(super) fn admit_input(
        &mut self,
        InputScreened {
            text,
            blocked,
            agents,
            caught_files,
        }: InputScreened,
    ) {
        self.turn.screened_by.extend(agents);
        let is_rewritten = text.is_some() || !caught_files.is_empty();
        if let Some(text) = text {
            self.turn.input = text;
        }
        let screen = |message: &mut Content| {
            if blocked {
                *message = Content::default();
            }
            message.set_text(self.turn.input.clone());
            message.mask_files(&caught_files);
        };
        if let Some(mut message) = self.turn.withheld.take() {
            screen(&mut message);
            self.view.push(Item::User(message));
        } else if is_rewritten {
            self.view.edit_last_user_message(screen);
        }
    }

    pub(super) fn admit_history(&mut self, screened: HistoryScreened) {
        self.view.replace(screened.replacements);
        self.view.mask_files(&screened.caught_files);
        self.view
            .extend_coverage(screened.guards, screened.items as usize);
        if let Some(arguments) = screened.transfer_arguments_json {
            self.handoffs.replace_arguments(arguments);
        }
    }

    pub(super) fn admit_output(&mut self, text: String) {
        if let Some(Step {
            reply: Some(reply), ..
        }) = &mut self.turn.step
        {
            self.turn.last_text.clone_from(&text);
            reply.text = text;
            reply.withheld = false;
        } else if let Some(remote) = &mut self.turn.remote
            && remote.withheld_answer.take().is_some()
        {
            self.take_reply(Reply {
                text,
                ..Reply::default()
            });
        }
    }
}
