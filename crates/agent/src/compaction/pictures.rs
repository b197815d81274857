//! Pictures, which take few tokens and many bytes.

use retinue_model::{Part, Removal, RemovalKind};

use super::window::count_within;
use crate::conversation::View;

/// In base64 this is under the 20 MB that the strictest of the large providers takes in a request.
const MAX_BYTES: u64 = 14_000_000;
/// Anthropic takes a hundred.
const MAX_PICTURES: u64 = 80;

/// Those in the first `items`. The user's last message keeps its own.
pub(crate) fn before(view: &View, items: usize) -> Removal {
    let request = view.last_user_message().unwrap_or(0);
    Removal {
        kind: RemovalKind::Pictures,
        items: 0..items.min(request),
    }
}

/// The oldest, so that only one in `parts` of all pictures' bytes is left.
pub(crate) fn oldest(view: &View, parts: u64) -> Removal {
    let sizes = || {
        view.items()
            .iter()
            .rev()
            .map(|item| weight(item.pictures()))
    };
    let newest = count_within(sizes(), sizes().sum::<u64>() / parts);
    before(view, view.items().len() - newest)
}

/// Half go at once, since each removal voids the provider's cache.
pub(super) fn excess(view: &View) -> Option<Removal> {
    let total: u64 = view
        .items()
        .iter()
        .map(|item| weight(item.pictures()))
        .sum();
    if total <= MAX_BYTES {
        return None;
    }
    Some(oldest(view, 2)).filter(|removal| view.has(removal))
}

/// A small picture, or one that the provider fetches, still counts towards the limit on their
/// number.
fn weight<'a>(pictures: impl Iterator<Item = &'a Part>) -> u64 {
    let weigh = |picture: &Part| (picture.bytes() as u64).max(MAX_BYTES / MAX_PICTURES);
    pictures.map(weigh).sum()
}
