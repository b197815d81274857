//! What a conversation knows of the workspace.

use std::collections::{BTreeMap, BTreeSet};

use retinue_model::{Answer, CallResult, FileId, Ruling, WorkspacePath};

/// Begins the key of the consultation that puts a file of the conversation there.
const ATTACHED: &str = "attached.";

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Knowledge {
    /// The version of each file that its agent last read or wrote.
    seen: BTreeMap<WorkspacePath, FileId>,
    /// The keys of those consultations that have succeeded.
    attached: BTreeSet<String>,
}

impl Knowledge {
    pub fn seen(&self, path: &WorkspacePath) -> Option<&FileId> {
        self.seen.get(path)
    }

    /// The key for putting a file at this path, unless that has been done.
    pub fn key_to_attach(&self, path: &WorkspacePath) -> Option<String> {
        let digest = retinue_config::fingerprint([path.as_str()]);
        Some(format!("{ATTACHED}{digest}")).filter(|key| !self.attached.contains(key))
    }

    pub(super) fn note_result(&mut self, result: &CallResult) {
        if let Some(sighting) = &result.sighting {
            self.seen.insert(sighting.path.clone(), sighting.id.clone());
        }
    }

    pub(super) fn note_ruling(&mut self, ruling: &Ruling) {
        if ruling.key.starts_with(ATTACHED) && ruling.answer == Answer::Proceed {
            self.attached.insert(ruling.key.clone());
        }
    }
}
