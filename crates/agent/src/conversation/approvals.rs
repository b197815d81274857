//! What a conversation remembers of its approvals.

use std::collections::BTreeMap;

use retinue_model::{ApprovalAsked, ApprovalKind, Decider, Decision};

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Approvals {
    raised_in_turn: u32,
    /// The tools that a person has approved for the current agent, with their fingerprints then.
    approved: BTreeMap<String, String>,
}

impl Approvals {
    pub fn raised_in_turn(&self) -> u32 {
        self.raised_in_turn
    }

    /// Whether a tool that needs approval once has had it, and has not changed since.
    pub fn has_approved(&self, tool_name: &str, fingerprint: &str) -> bool {
        self.approved
            .get(tool_name)
            .is_some_and(|approved| approved == fingerprint)
    }

    pub(super) fn begin_turn(&mut self) {
        self.raised_in_turn = 0;
    }

    pub(super) fn note_raised(&mut self) {
        self.raised_in_turn += 1;
    }

    /// Only a person's plain yes lasts: a rule speaks for one call, and an edit says that the call
    /// was wrong.
    pub(super) fn note_decision(
        &mut self,
        tool: String,
        asked: &ApprovalAsked,
        decision: &Decision,
    ) {
        let is_plain_yes = decision.approved && decision.edit.is_none();
        let is_by_a_person = matches!(decision.decided_by, Decider::Person(_));
        if asked.kind == ApprovalKind::Tool && is_plain_yes && is_by_a_person {
            self.approved.insert(tool, asked.fingerprint.clone());
        }
    }

    /// What was approved for one agent does not pass to the next.
    pub(super) fn revoke_all(&mut self) {
        self.approved.clear();
    }
}
