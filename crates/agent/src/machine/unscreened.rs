//! Text that a guardrail may mask, and that therefore stays out of the log.
//!
//! It goes to the task's own row with each commit that changes it. So it outlasts a crash, and is
//! gone once the step has no more use for it.

use std::{collections::HashSet, mem};

use retinue_proto::{
    api::Decision,
    mesh::{self, PassedCall, Ruling},
};

#[derive(Debug, Default)]
pub(super) struct Unscreened {
    /// `None` until there is something, which most tasks never have.
    stored: Option<Box<mesh::Unscreened>>,
    changed: bool,
    /// The keys of the questions in flight whose answers belong here.
    awaited: HashSet<String>,
}

impl Unscreened {
    pub fn new(stored: Option<Box<mesh::Unscreened>>) -> Self {
        Self {
            stored,
            ..Self::default()
        }
    }

    /// What the next commit must store, if anything has changed.
    pub fn take_change(&mut self) -> Option<Box<mesh::Unscreened>> {
        if mem::take(&mut self.changed) {
            self.stored.clone()
        } else {
            None
        }
    }

    pub fn input(&self) -> Option<&str> {
        self.stored.as_ref()?.input.as_deref()
    }

    pub fn reply_text(&self) -> Option<&str> {
        self.stored.as_ref()?.reply_text.as_deref()
    }

    pub fn arguments(&self, call_id: &str) -> Option<&str> {
        self.stored
            .as_ref()?
            .arguments
            .get(call_id)
            .map(String::as_str)
    }

    pub fn decision(&self, call_id: &str) -> Option<&Decision> {
        self.stored.as_ref()?.decisions.get(call_id)
    }

    pub fn passed(&self, call_id: &str) -> Option<&PassedCall> {
        self.stored.as_ref()?.passed.get(call_id)
    }

    pub fn ruling(&self, key: &str) -> Option<&Ruling> {
        self.stored.as_ref()?.rulings.get(key)
    }

    pub fn hold_input(&mut self, input: Option<String>) {
        self.edit().input = input;
    }

    pub fn hold_reply_text(&mut self, text: Option<String>) {
        self.edit().reply_text = text;
    }

    pub fn hold_provider_json(&mut self, json: String) {
        self.edit().provider_json = json;
    }

    pub fn hold_arguments(&mut self, call_id: &str, arguments: String) {
        self.edit().arguments.insert(call_id.to_owned(), arguments);
    }

    pub fn hold_decision(&mut self, call_id: &str, decision: Decision) {
        self.edit().decisions.insert(call_id.to_owned(), decision);
    }

    pub fn hold_passed(&mut self, call_id: &str, passed: PassedCall) {
        self.edit().passed.insert(call_id.to_owned(), passed);
    }

    pub fn hold_ruling(&mut self, ruling: Ruling) {
        self.edit().rulings.insert(ruling.key.clone(), ruling);
    }

    pub fn await_ruling(&mut self, key: &str) {
        self.awaited.insert(key.to_owned());
    }

    /// Whether the answer with this key belongs here. It is asked once for each answer.
    pub fn was_awaited(&mut self, key: &str) -> bool {
        self.awaited.remove(key)
    }

    /// A guardrail has found something in the step, which the model's reasoning may quote too.
    pub fn drop_provider_json(&mut self) {
        if self
            .stored
            .as_ref()
            .is_some_and(|stored| !stored.provider_json.is_empty())
        {
            self.hold_provider_json(String::new());
        }
    }

    /// Forgets the answers whose keys start with `prefix`.
    pub fn forget_rulings(&mut self, prefix: &str) {
        let Some(stored) = &mut self.stored else {
            return;
        };
        let keys = stored
            .rulings
            .range(prefix.to_owned()..)
            .map(|(key, _)| key)
            .take_while(|key| key.starts_with(prefix));
        for key in keys.cloned().collect::<Vec<_>>() {
            stored.rulings.remove(&key);
            self.changed = true;
        }
    }

    pub fn forget_call(&mut self, call_id: &str) {
        let Some(stored) = &mut self.stored else {
            return;
        };
        self.changed |= stored.arguments.remove(call_id).is_some();
        self.changed |= stored.decisions.remove(call_id).is_some();
        self.changed |= stored.passed.remove(call_id).is_some();
        self.forget_rulings(&format!("{call_id}."));
    }

    /// Forgets all but the answers that last the turn. Returns what is left of the reply's
    /// `provider_json`.
    pub fn end_step(&mut self) -> String {
        let Some(stored) = &mut self.stored else {
            return String::new();
        };
        let ended = mem::take(&mut **stored);
        self.changed |= ended != **stored;
        stored.rulings = ended
            .rulings
            .into_iter()
            .filter(|(_, ruling)| ruling.lasting)
            .collect();
        // If the step is cut short, some of it was never screened.
        if ended.reply_text.is_none() && ended.arguments.is_empty() {
            ended.provider_json
        } else {
            String::new()
        }
    }

    pub fn end_turn(&mut self) {
        if self.stored.is_some() {
            *self.edit() = mesh::Unscreened::default();
        }
    }

    fn edit(&mut self) -> &mut mesh::Unscreened {
        self.changed = true;
        self.stored.get_or_insert_default()
    }
}
