//! The ways in which a model's view gets shorter. The log keeps everything.

use std::ops::Range;

use retinue_proto::api;

use crate::{Pruning, RemovalKind, Usage};

/// See [`crate::EntryKind::Compacted`].
#[derive(Clone, Debug, PartialEq)]
pub struct Compacted {
    /// The estimated size of the view before.
    pub tokens_before: u64,
    /// What becomes of it.
    pub method: Shortening,
}

/// The ways to shorten a view.
#[derive(Clone, Debug, PartialEq)]
pub enum Shortening {
    /// Results are cut.
    Pruned {
        /// In how many items, from the oldest.
        items: u32,
        /// Which of their results.
        pruning: Pruning,
        /// How many characters each keeps.
        keep_chars: u32,
        /// How many were longer than that.
        results: u32,
    },
    /// A summary takes the place of the oldest items.
    Summarised {
        /// How many.
        items: u32,
        /// The places of those that stay beside it, apart from the user's last message.
        kept: Vec<u32>,
        /// The summary, which is never empty.
        summary: String,
        /// What writing it used.
        usage: Option<Usage>,
    },
    /// Something leaves it.
    Removed(Removal),
}

/// Something that leaves some of a view's items.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Removal {
    /// What.
    pub kind: RemovalKind,
    /// The places of those items.
    pub items: Range<usize>,
}

/// See [`crate::EntryKind::Refused`].
#[derive(Clone, Debug, PartialEq)]
pub struct Refused {
    /// What the step is tried without next. It leaves the view only if that works.
    pub trial: Removal,
    /// The `provider/model` that refused.
    pub model: String,
    /// The call's usage, if the refusal came as a reply.
    pub usage: Option<Usage>,
}

impl Removal {
    /// One that changes no view.
    pub const NOTHING: Self = Self {
        kind: RemovalKind::Texts,
        items: 0..0,
    };

    /// What leaves, for people.
    pub fn subject(&self) -> &'static str {
        match self.kind {
            RemovalKind::Pictures => "earlier pictures",
            RemovalKind::Pdfs => "the contents of some PDFs",
            RemovalKind::Media | RemovalKind::Files => "the contents of some files",
            RemovalKind::ProviderState => "earlier reasoning and hosted tools' blocks",
            RemovalKind::Texts => "messages and results that the provider refused",
            RemovalKind::Items | RemovalKind::Unspecified if self.items.start == 0 => {
                "the oldest messages"
            }
            RemovalKind::Items | RemovalKind::Unspecified => "the latest of the earlier messages",
        }
    }
}

impl Compacted {
    pub(crate) fn event(&self) -> api::ContextCompacted {
        let mut event = api::ContextCompacted {
            tokens_before: self.tokens_before,
            ..Default::default()
        };
        match &self.method {
            Shortening::Pruned { results, .. } => event.pruned_results = *results,
            Shortening::Summarised { summary, .. } => event.summary.clone_from(summary),
            Shortening::Removed(removal) => {
                event.notice = format!("The model no longer sees {}.", removal.subject());
            }
        }
        event
    }
}
