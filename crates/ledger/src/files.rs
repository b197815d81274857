//! A run keeps every file that its log names.

use retinue_model::{Entry, EntryKind, File, HistoryScreened, InputScreened};

use crate::Ledger;

/// A file that a run keeps.
#[derive(Clone, Debug)]
pub struct HeldFile {
    /// The file.
    pub file: File,
    /// How far the lead's conversation had got when a log named it, so that a fork can tell whether
    /// it needs the file; `None` while only a waiting message has it.
    pub position: Option<u32>,
}

impl Ledger {
    /// Call it once the entries are in the log.
    pub(crate) fn hold_files_in(&mut self, entries: &[Entry]) {
        let position = self.last_position();
        for entry in entries {
            match &entry.kind {
                EntryKind::TurnBegan(began) => self.hold(began.message.files().cloned(), position),
                EntryKind::CallEnded(result) => {
                    self.hold(result.content.files().cloned(), position);
                }
                EntryKind::Replied(reply) => self.hold(reply.files.iter().cloned(), position),
                EntryKind::Imported(imported) => {
                    let files = imported.messages.iter().flat_map(|message| &message.files);
                    self.hold(files.cloned().map(File::from), position);
                }
                EntryKind::TurnRetried(retried) => {
                    self.hold(retried.files.iter().cloned(), position)
                }
                EntryKind::InputScreened(InputScreened { masked_files, .. })
                | EntryKind::HistoryScreened(HistoryScreened { masked_files, .. }) => {
                    let copies = masked_files.iter().filter_map(|masked| masked.copy.clone());
                    self.hold(copies.map(File::from), position);
                }
                _ => {}
            }
        }
    }

    pub(crate) fn hold(&mut self, files: impl Iterator<Item = File>, position: Option<u32>) {
        for file in files {
            let held = self.changes.files.entry(file.id.clone());
            let held = held.or_insert(HeldFile { file, position });
            held.position = held.position.or(position);
        }
    }

    /// The place of the last record in the lead's conversation.
    pub(crate) fn last_position(&self) -> Option<u32> {
        self.run.conversation.as_ref()?.length.checked_sub(1)
    }
}
