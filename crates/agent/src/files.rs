//! Passing files on. A prompt for a sub-agent, or an answer, takes the files that it names.

use std::collections::HashSet;

use retinue_model::{Content, File, MAX_FILES};

use crate::context::Context;

/// A prompt, with those of the conversation's files that it names.
pub(crate) fn prompt_with_files(cx: &Context, prompt: &str) -> Content {
    let files = named_in(prompt, cx.log().view.files_from(0));
    Content::with_files(prompt.to_owned(), files)
}

/// Those that the answer names of the files that this turn's calls gave. Whoever gets it has the
/// others already. A remote agent chooses its own.
pub(crate) fn of_answer(cx: &Context, answer: &str) -> Vec<File> {
    if let Some(remote) = &cx.log().turn.remote {
        return remote.files.clone();
    }
    let view = &cx.log().view;
    let after_request = view.last_user_message().map_or(0, |place| place + 1);
    named_in(answer, view.files_from(after_request))
}

/// Those of the turn's message and of its results so far.
pub(crate) fn of_turn(cx: &Context) -> Vec<File> {
    let log = cx.log();
    if let Some(message) = &log.turn.withheld {
        return message.files().cloned().collect();
    }
    let request = log.view.last_user_message().unwrap_or(0);
    log.view.files_from(request).cloned().collect()
}

/// Of several with one name, the newest counts.
fn named_in<'a>(text: &str, newest_first: impl Iterator<Item = &'a File>) -> Vec<File> {
    let mut names = HashSet::new();
    let named = newest_first.filter(|file| names.insert(&file.name) && file.is_named_in(text));
    let mut files: Vec<_> = named.take(MAX_FILES).cloned().collect();
    files.reverse();
    files
}
