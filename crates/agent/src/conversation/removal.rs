//! What is left of an item when something is taken out of it.

use retinue_model::{Content, FileKind, FinishReason, RemovalKind};

use super::{Item, ShownResult};

const NO_PICTURE: &str = "[A picture was here. It was left out, because the model's provider \
    refused it or there was no room for it.]";
const NO_MESSAGE: &str =
    "[A message was here. It was left out, because the model's provider refused it.]";
const NO_RESULT: &str = "[The call ended, but its result was left out, because the model's \
    provider refused it. Go on without it.]";
pub(super) const NO_HISTORY: &str = "[Earlier messages were left out, because the model's \
    provider refused them or there was no room for them.]";

/// What takes the item's place; `None` if it has nothing of this kind.
pub(super) fn without(kind: RemovalKind, item: &Item) -> Option<Vec<Item>> {
    match kind {
        RemovalKind::Pictures => without_pictures(item),
        RemovalKind::ProviderState => without_provider_state(item).map(|item| vec![item]),
        RemovalKind::Pdfs => with_unseen_files(item, &[FileKind::Pdf]),
        RemovalKind::Media => with_unseen_files(item, &[FileKind::Pdf, FileKind::Picture]),
        RemovalKind::Files => {
            with_unseen_files(item, &[FileKind::Pdf, FileKind::Picture, FileKind::Text])
        }
        RemovalKind::Texts => without_texts(item),
        RemovalKind::Items | RemovalKind::Unspecified => Some(Vec::new()),
    }
}

fn without_pictures(item: &Item) -> Option<Vec<Item>> {
    let Item::User(message) = item else {
        return None;
    };
    item.pictures().next()?;
    let others = message
        .attachments()
        .iter()
        .filter(|part| part.file().is_some());
    let rest = Content::new(message.text().to_owned(), others.cloned());
    let rest = (!rest.parts().is_empty()).then_some(Item::User(rest));
    let notice = Item::Note(NO_PICTURE.to_owned());
    Some(rest.into_iter().chain([notice]).collect())
}

/// The files stay, so that the model can pass them on and clients still list them.
fn with_unseen_files(item: &Item, kinds: &[FileKind]) -> Option<Vec<Item>> {
    item.shown_files()
        .find(|file| kinds.contains(&file.kind()))?;
    let mut item = item.clone();
    if let Item::User(message) = &mut item {
        message.hide_files(kinds);
    }
    for result in item.results_mut() {
        result.content.hide_files(kinds);
        if let Some(whole) = &mut result.unpruned {
            whole.hide_files(kinds);
        }
    }
    Some(vec![item])
}

fn without_provider_state(item: &Item) -> Option<Item> {
    let Item::Step {
        author,
        reply,
        results,
    } = item
    else {
        return None;
    };
    let mut bare = reply.clone();
    bare.provider_json.clear();
    bare.unfinished = false;
    for call in &mut bare.calls {
        call.provider_json.clear();
    }
    (bare != *reply).then(|| Item::Step {
        author: author.clone(),
        reply: bare,
        results: results.clone(),
    })
}

fn without_texts(item: &Item) -> Option<Vec<Item>> {
    match item {
        Item::User(_) => Some(vec![Item::Note(NO_MESSAGE.to_owned())]),
        Item::Note(_) => None,
        Item::Step { reply, .. } if reply.finish_reason == FinishReason::ContentFilter => {
            Some(Vec::new())
        }
        Item::Step { results, .. } => {
            let is_gone = |result: &ShownResult| result.content.text() == NO_RESULT;
            if results.iter().all(is_gone) {
                return None;
            }
            let mut item = item.clone();
            for result in item.results_mut() {
                *result = ShownResult::new(NO_RESULT.into(), result.is_error);
            }
            Some(vec![item])
        }
    }
}
