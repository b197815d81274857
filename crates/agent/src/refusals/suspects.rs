//! The parts of a view that a provider may be refusing, with the smallest loss first.
//!
//! The user's last message is never a suspect in its own turn: an answer without it is no answer.
//! Its files are, since the model is then told that it cannot see them.

use std::{ops::Range, sync::Arc};

use retinue_model::{FinishReason, Removal, RemovalKind};

use crate::{
    Ground, Item,
    compaction::{files, pictures},
    conversation::View,
};

pub(super) fn of_refusal(view: &View, ground: Ground) -> Vec<Removal> {
    let places = Places::of(view);
    let mut suspects = match ground {
        Ground::Overflow if files::tokens(view, 0..places.end) > view.tokens() / 2 => {
            places.files(view)
        }
        Ground::Overflow => Vec::new(),
        Ground::TooLarge => {
            let pictures = [2, 4, 8, u64::MAX].map(|parts| pictures::oldest(view, parts));
            [pictures.into(), places.files(view)].concat()
        }
        Ground::Filter => [
            places.narrow(),
            places.files(view),
            places.latest_results(),
            places.wide(),
        ]
        .concat(),
        Ground::Invalid => [
            places.media(),
            places.provider_state(),
            places.narrow(),
            places.wide(),
        ]
        .concat(),
    };
    suspects.retain(|suspect| view.has(suspect));
    // A refusal that does not come again was about none of them.
    if matches!(ground, Ground::Filter | Ground::Invalid) && !suspects.is_empty() {
        suspects.insert(0, Removal::NOTHING);
    }
    suspects
}

/// Each of these tries is paid for and may work by chance, so more is risked only as more turns
/// fail.
pub(super) fn of_withheld_reply(view: &View) -> Vec<Removal> {
    let places = Places::of(view);
    let unanswered = view.items().get(places.unanswered()).unwrap_or(&[]);
    let mut suspects = match unanswered.iter().filter(|item| is_message(item)).count() {
        _ if unanswered.is_empty() => Vec::new(),
        0 | 1 => places.texts(),
        _ => [places.narrow(), places.wide()].concat(),
    };
    suspects.retain(|suspect| view.has(suspect));
    suspects
}

fn is_message(item: &Arc<Item>) -> bool {
    matches!(**item, Item::User(_))
}

/// Where in a view the parts are that no provider has taken yet.
struct Places {
    /// The last step whose reply was not withheld. All before it has been taken once.
    last_step: Option<usize>,
    /// The message that began that step's turn.
    last_turn: usize,
    request: usize,
    end: usize,
}

impl Places {
    fn of(view: &View) -> Self {
        let items = view.items();
        let was_answered = |item: &Arc<Item>| match &**item {
            Item::Step { reply, .. } => reply.finish_reason != FinishReason::ContentFilter,
            Item::User(_) | Item::Note(_) => false,
        };
        let last_step = items.iter().rposition(was_answered);
        Self {
            last_step,
            last_turn: items[..last_step.unwrap_or(0)]
                .iter()
                .rposition(is_message)
                .unwrap_or(0),
            request: view.last_user_message().unwrap_or(0),
            end: items.len(),
        }
    }

    /// What earlier turns added and never had an answer to.
    fn unanswered(&self) -> Range<usize> {
        self.last_step.map_or(0, |step| step + 1)..self.request
    }

    /// The same, with the step before it.
    fn since_last_step(&self) -> Range<usize> {
        self.last_step.unwrap_or(0)..self.request
    }

    /// The older ones, and then all.
    fn files(&self, view: &View) -> Vec<Removal> {
        [0..files::newest(view), 0..self.end]
            .map(files::within)
            .into()
    }

    /// What no provider has taken yet, and then all, since the model may have changed.
    fn media(&self) -> Vec<Removal> {
        let ranges = [self.last_step.unwrap_or(0)..self.end, 0..self.end];
        let of_range = |items: Range<usize>| {
            [RemovalKind::Pdfs, RemovalKind::Media].map(|kind| Removal {
                kind,
                items: items.clone(),
            })
        };
        ranges.into_iter().flat_map(of_range).collect()
    }

    fn provider_state(&self) -> Vec<Removal> {
        removals(RemovalKind::ProviderState, Some(0..self.end))
    }

    fn texts(&self) -> Vec<Removal> {
        removals(
            RemovalKind::Texts,
            [self.unanswered(), self.since_last_step()],
        )
    }

    fn narrow(&self) -> Vec<Removal> {
        let pictures = removals(RemovalKind::Pictures, [self.unanswered(), 0..self.request]);
        [pictures, self.texts()].concat()
    }

    /// Those of this turn.
    fn latest_results(&self) -> Vec<Removal> {
        let step = self.last_step.filter(|step| *step > self.request);
        removals(RemovalKind::Texts, step.map(|step| step..self.end))
    }

    /// One failed turn is no reason to risk whole messages.
    fn wide(&self) -> Vec<Removal> {
        if self.unanswered().is_empty() {
            return Vec::new();
        }
        let last_turn = self.last_turn..self.request;
        let ranges = [
            self.since_last_step(),
            last_turn,
            0..self.request / 2,
            0..self.request,
        ];
        removals(RemovalKind::Items, ranges)
    }
}

fn removals(kind: RemovalKind, ranges: impl IntoIterator<Item = Range<usize>>) -> Vec<Removal> {
    ranges
        .into_iter()
        .map(|items| Removal { kind, items })
        .collect()
}
