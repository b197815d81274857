//! What a conversation remembers of its handoffs.

use retinue_model::{CallId, HandedOff, Handoff};

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Handoffs {
    in_force: Option<HandoffInForce>,
    in_turn: Vec<Handoff>,
}

/// The last handoff, for as long as its target keeps the conversation.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct HandoffInForce {
    pub handoff: Handoff,
    pub arguments_json: Option<String>,
}

impl Handoffs {
    pub fn in_force(&self) -> Option<&HandoffInForce> {
        self.in_force.as_ref()
    }

    pub fn count_in_turn(&self) -> u32 {
        self.in_turn.len() as u32
    }

    pub fn has_gone_in_turn(&self, from: &str, to: &str) -> bool {
        self.in_turn
            .iter()
            .any(|handoff| handoff.from == from && handoff.to == to)
    }

    /// The call that made this turn's latest handoff.
    pub fn last_transfer(&self) -> Option<&CallId> {
        let latest = self
            .in_force
            .as_ref()
            .filter(|_| !self.in_turn.is_empty())?;
        Some(&latest.handoff.call_id)
    }

    pub(super) fn begin_turn(&mut self, agent: &str) {
        self.in_turn.clear();
        self.in_force.take_if(|latest| latest.handoff.to != agent);
    }

    pub(super) fn note(&mut self, handed: &HandedOff) {
        self.in_turn.push(handed.handoff.clone());
        self.in_force = Some(HandoffInForce {
            handoff: handed.handoff.clone(),
            arguments_json: handed.arguments_json.clone(),
        });
    }

    pub(super) fn replace_arguments(&mut self, arguments_json: String) {
        if let Some(latest) = &mut self.in_force {
            latest.arguments_json = Some(arguments_json);
        }
    }
}
