//! The entries that shorten a view.

use retinue_proto::{api, mesh};

use super::{Malformed, required};
use crate::{Compacted, Refused, Removal, RemovalKind, Shortening, Usage};

impl From<Compacted> for mesh::Compacted {
    fn from(compacted: Compacted) -> Self {
        let mut message = Self {
            event: Some(compacted.event()),
            ..Self::default()
        };
        match compacted.method {
            Shortening::Pruned {
                items,
                pruning,
                keep_chars,
                ..
            } => {
                message.items = items;
                message.pruning = pruning.into();
                message.keep_chars = keep_chars;
            }
            Shortening::Summarised {
                items, kept, usage, ..
            } => {
                message.items = items;
                message.kept = kept;
                message.usage = usage.map(Into::into);
            }
            Shortening::Removed(removal) => message.removal = Some(removal.into()),
        }
        message
    }
}

impl TryFrom<mesh::Compacted> for Compacted {
    type Error = Malformed;

    fn try_from(compacted: mesh::Compacted) -> Result<Self, Malformed> {
        let pruning = compacted.pruning();
        let event: api::ContextCompacted = required(compacted.event, "a compaction's event")?;
        let method = match compacted.removal {
            Some(removal) => Shortening::Removed(removal.try_into()?),
            None if event.summary.is_empty() => Shortening::Pruned {
                items: compacted.items,
                pruning,
                keep_chars: compacted.keep_chars,
                results: event.pruned_results,
            },
            None => Shortening::Summarised {
                items: compacted.items,
                kept: compacted.kept,
                summary: event.summary,
                usage: compacted.usage.map(Usage::from),
            },
        };
        Ok(Self {
            tokens_before: event.tokens_before,
            method,
        })
    }
}

impl From<Removal> for mesh::Removal {
    fn from(removal: Removal) -> Self {
        Self {
            kind: removal.kind.into(),
            start: removal.items.start as u32,
            end: removal.items.end as u32,
        }
    }
}

impl TryFrom<mesh::Removal> for Removal {
    type Error = Malformed;

    fn try_from(removal: mesh::Removal) -> Result<Self, Malformed> {
        if removal.kind() == RemovalKind::Unspecified {
            return Err(Malformed("a kind of removal that this version knows"));
        }
        Ok(Self {
            kind: removal.kind(),
            items: removal.start as usize..removal.end as usize,
        })
    }
}

impl From<Refused> for mesh::Refused {
    fn from(refused: Refused) -> Self {
        Self {
            trial: Some(refused.trial.into()),
            model: refused.model,
            usage: refused.usage.map(Into::into),
        }
    }
}

impl TryFrom<mesh::Refused> for Refused {
    type Error = Malformed;

    fn try_from(refused: mesh::Refused) -> Result<Self, Malformed> {
        let trial: mesh::Removal = required(refused.trial, "what a refused step is tried without")?;
        Ok(Self {
            trial: trial.try_into()?,
            model: refused.model,
            usage: refused.usage.map(Usage::from),
        })
    }
}
