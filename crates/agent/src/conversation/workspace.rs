//! What a conversation knows of the workspace.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
};

use retinue_config::builtin_tools::READ_FILE;
use retinue_model::{Answer, CallResult, FileId, Ruling, WorkspacePath};

/// Begins the key of the consultation that puts a file of the conversation there.
const ATTACHED: &str = "attached.";

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Knowledge {
    /// The version of each file that its agent last read or wrote.
    seen: BTreeMap<WorkspacePath, FileId>,
    /// Those that this step has read. The model has yet to be shown them.
    just_read: BTreeMap<WorkspacePath, FileId>,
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
        let key = format!("{ATTACHED}{digest}");
        (!self.attached.contains(&key)).then_some(key)
    }

    pub(super) fn note_result(&mut self, result: &CallResult) {
        let Some(sighting) = &result.sighting else {
            return;
        };
        let path = sighting.path.clone();
        if result.tool_name == READ_FILE {
            self.just_read.insert(path, sighting.id.clone());
        } else {
            self.just_read.remove(&path);
            self.seen.insert(path, sighting.id.clone());
        }
    }

    pub(super) fn begin_step(&mut self) {
        self.seen.extend(mem::take(&mut self.just_read));
    }

    pub(super) fn note_ruling(&mut self, ruling: &Ruling) {
        if ruling.key.starts_with(ATTACHED) && ruling.answer == Answer::Proceed {
            self.attached.insert(ruling.key.clone());
        }
    }
}
