//! A run keeps every file that its log names.

use retinue_model::{CaughtFile, Content, Entry, EntryKind, File};
use retinue_proto::api;

use crate::Ledger;

/// A file that a run keeps.
#[derive(Clone, Debug)]
pub struct HeldFile {
    /// The file.
    pub file: File,
    /// How far the lead's conversation had got when a log named it, so that a fork can tell whether
    /// it needs the file; `None` while only a waiting message has it.
    pub position: Option<u32>,
    /// Who may download it; `None` leaves that as it is, which is at first the owner alone.
    pub audience: Option<Audience>,
}

/// Who may download a file of a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Audience {
    /// Its owner, and those who may inspect the run.
    Owner,
    /// Its reviewers too, who see only the run's own turn, as guardrails have left it.
    Reviewers,
}

impl Ledger {
    /// Call it once the entries are in the log.
    pub(crate) fn hold_files_in(&mut self, entries: &[Entry]) {
        let position = self.last_position();
        for entry in entries {
            for (file, audience) in files_in(&entry.kind) {
                self.hold(HeldFile {
                    file,
                    position,
                    audience,
                });
            }
        }
    }

    /// For a message that no log has yet.
    pub(crate) fn hold_files_of(&mut self, message: &Content) {
        for file in message.files() {
            self.hold(HeldFile {
                file: file.clone(),
                position: None,
                audience: None,
            });
        }
    }

    fn hold(&mut self, new: HeldFile) {
        let held = self.changes.files.entry(new.file.id.clone());
        let held = held.or_insert_with(|| new.clone());
        held.position = held.position.or(new.position);
        held.audience = new.audience.or(held.audience);
    }

    /// The place of the last record in the lead's conversation.
    pub(crate) fn last_position(&self) -> Option<u32> {
        self.run.conversation.as_ref()?.length.checked_sub(1)
    }
}

fn files_in(entry: &EntryKind) -> Vec<(File, Option<Audience>)> {
    let of_turn = |file: &File| (file.clone(), Some(Audience::Reviewers));
    let of_history = |file: &api::File| (File::from(file.clone()), None);
    match entry {
        EntryKind::TurnBegan(began) => began.message.files().map(of_turn).collect(),
        EntryKind::TurnRetried(retried) => retried.files.iter().map(of_turn).collect(),
        EntryKind::CallEnded(result) => result.content.files().map(of_turn).collect(),
        EntryKind::Replied(reply) => reply.files.iter().map(of_turn).collect(),
        EntryKind::InputScreened(screened) => {
            screened.caught_files.iter().flat_map(versions_of).collect()
        }
        EntryKind::HistoryScreened(screened) => {
            screened.caught_files.iter().flat_map(versions_of).collect()
        }
        EntryKind::Imported(imported) => {
            let files = imported.messages.iter().flat_map(|message| &message.files);
            files.map(of_history).collect()
        }
        _ => Vec::new(),
    }
}

fn versions_of(caught: &CaughtFile) -> Vec<(File, Option<Audience>)> {
    let mut versions = Vec::new();
    if let Some(original) = &caught.original
        && !caught.earlier
    {
        versions.push((original.clone().into(), Some(Audience::Owner)));
    }
    if let Some(copy) = &caught.copy {
        versions.push((
            copy.clone().into(),
            (!caught.earlier).then_some(Audience::Reviewers),
        ));
    }
    versions
}
