//! Files, which are sent again with each request for as long as the model sees them.

use std::ops::Range;

use retinue_model::{File, Removal, RemovalKind};
use retinue_proto::limits::MAX_FILE_BYTES;

use super::window::count_within;
use crate::{Item, conversation::View};

/// As much as one message may have.
const MAX_BYTES: u64 = MAX_FILE_BYTES as u64;
/// Anthropic takes a hundred pictures.
const MAX_SHOWN: u64 = 80;

/// Half go at once, since each removal voids the provider's cache. The user's last message keeps
/// its own, and so does the newest item that has any.
pub(super) fn excess(view: &View) -> Vec<Removal> {
    let weights = || view.items().iter().rev().map(|item| weight(item));
    if weights().sum::<u64>() <= MAX_BYTES {
        return Vec::new();
    }
    let kept = count_within(weights(), MAX_BYTES / 2);
    let end = (view.items().len() - kept).min(newest(view));
    let request = view.last_user_message().unwrap_or(0);
    let mut removals: Vec<_> = [0..end.min(request), request + 1..end].map(within).into();
    removals.retain(|removal| view.has(removal));
    removals
}

/// The place of the last item with a file that the model sees.
pub(crate) fn newest(view: &View) -> usize {
    let mut items = view.items().iter();
    items.rposition(|item| weight(item) > 0).unwrap_or(0)
}

pub(crate) fn within(items: Range<usize>) -> Removal {
    Removal {
        kind: RemovalKind::Files,
        items,
    }
}

/// Roughly how many tokens the files of these items take.
pub(crate) fn tokens(view: &View, items: Range<usize>) -> u64 {
    let files = view.items()[items]
        .iter()
        .flat_map(|item| item.shown_files());
    files.map(File::estimated_tokens).sum()
}

fn weight(item: &Item) -> u64 {
    let weigh = |file: &File| u64::from(file.size).max(MAX_BYTES / MAX_SHOWN);
    item.shown_files().map(weigh).sum()
}
