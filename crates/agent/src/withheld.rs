//! Text that a guardrail may mask, and that therefore stays out of the log.
//!
//! It goes to the task's own row with each commit that changes it. So it outlasts a crash, and is
//! gone once the step has no more use for it.

use std::mem;

use retinue_model::{CallId, Decision, Lifetime, PassedCall, Ruling, Unscreened};

#[derive(Debug)]
pub(crate) struct Withheld {
    /// `None` until there is something, which most tasks never have.
    stored: Option<Box<Unscreened>>,
    is_changed: bool,
    /// The contents of the files that are being screened.
    in_memory: Vec<Ruling>,
}

impl Withheld {
    pub fn new(stored: Option<Box<Unscreened>>) -> Self {
        Self {
            stored,
            is_changed: false,
            in_memory: Vec::new(),
        }
    }

    /// What the next commit must store, if anything has changed.
    pub fn take_change(&mut self) -> Option<Box<Unscreened>> {
        if mem::take(&mut self.is_changed) {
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

    pub fn arguments(&self, call: &CallId) -> Option<&str> {
        self.stored
            .as_ref()?
            .arguments
            .get(call)
            .map(String::as_str)
    }

    pub fn decision(&self, call: &CallId) -> Option<&Decision> {
        self.stored.as_ref()?.decisions.get(call)
    }

    pub fn passed(&self, call: &CallId) -> Option<&PassedCall> {
        self.stored.as_ref()?.passed.get(call)
    }

    pub fn ruling(&self, key: &str) -> Option<&Ruling> {
        let in_memory = self.in_memory.iter().find(|ruling| ruling.key == key);
        in_memory.or_else(|| self.stored.as_ref()?.rulings.get(key))
    }

    pub fn set_input(&mut self, input: Option<String>) {
        self.edit().input = input;
    }

    pub fn set_reply_text(&mut self, text: Option<String>) {
        self.edit().reply_text = text;
    }

    pub fn hold_provider_json(&mut self, json: String) {
        self.edit().provider_json = json;
    }

    pub fn hold_arguments(&mut self, call: &CallId, arguments: String) {
        self.edit().arguments.insert(call.clone(), arguments);
    }

    pub fn hold_decision(&mut self, call: &CallId, decision: Decision) {
        self.edit().decisions.insert(call.clone(), decision);
    }

    pub fn hold_passed(&mut self, call: &CallId, passed: PassedCall) {
        self.edit().passed.insert(call.clone(), passed);
    }

    pub fn hold_ruling(&mut self, ruling: Ruling) {
        self.edit().rulings.insert(ruling.key.clone(), ruling);
    }

    pub fn hold_in_memory(&mut self, ruling: Ruling) {
        self.in_memory.push(ruling);
    }

    /// A guardrail has found something in the step, which the model's reasoning may quote too.
    pub fn drop_provider_json(&mut self) {
        if self
            .stored
            .as_ref()
            .is_some_and(|stored| !stored.provider_json.is_empty())
        {
            self.edit().provider_json.clear();
        }
    }

    /// Forgets the answers whose keys extend `parent` by one or more parts.
    pub fn forget_rulings_under(&mut self, parent: &str) {
        self.in_memory.retain(|ruling| {
            !ruling
                .key
                .strip_prefix(parent)
                .is_some_and(|rest| rest.starts_with('.'))
        });
        let Some(stored) = &mut self.stored else {
            return;
        };
        let prefix = format!("{parent}.");
        let later_keys = stored.rulings.range(prefix.clone()..).map(|(key, _)| key);
        let keys: Vec<_> = later_keys
            .take_while(|key| key.starts_with(&prefix))
            .cloned()
            .collect();
        for key in keys {
            stored.rulings.remove(&key);
            self.is_changed = true;
        }
    }

    pub fn forget_decision(&mut self, call: &CallId) {
        if let Some(stored) = &mut self.stored {
            self.is_changed |= stored.decisions.remove(call).is_some();
        }
    }

    pub fn forget_call(&mut self, call: &CallId) {
        let Some(stored) = &mut self.stored else {
            return;
        };
        self.is_changed |= stored.arguments.remove(call).is_some();
        self.is_changed |= stored.decisions.remove(call).is_some();
        self.is_changed |= stored.passed.remove(call).is_some();
        self.forget_rulings_under(call.as_str());
    }

    /// Forgets all but the answers that last the turn. Returns the reply's `provider_json`, if the
    /// guardrails have seen the whole step and found nothing.
    pub fn end_step(&mut self) -> Option<String> {
        let stored = self.stored.as_mut()?;
        let mut ended = mem::take(&mut **stored);
        self.is_changed |= ended != **stored;
        ended
            .rulings
            .retain(|_, ruling| ruling.lifetime == Lifetime::Turn);
        stored.rulings = ended.rulings;
        let was_all_screened = ended.reply_text.is_none() && ended.arguments.is_empty();
        (was_all_screened && !ended.provider_json.is_empty()).then_some(ended.provider_json)
    }

    pub fn end_turn(&mut self) {
        self.in_memory.clear();
        if self.stored.is_some() {
            *self.edit() = Unscreened::default();
        }
    }

    fn edit(&mut self) -> &mut Unscreened {
        self.is_changed = true;
        self.stored.get_or_insert_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reasoning_is_released_only_from_a_step_that_was_screened_whole() {
        let mut withheld = Withheld::new(None);
        withheld.hold_provider_json("reasoning".to_owned());
        withheld.set_reply_text(Some("unseen".to_owned()));
        assert_eq!(withheld.end_step(), None);
        assert_eq!(withheld.take_change(), Some(Box::default()));

        withheld.hold_provider_json("reasoning".to_owned());
        assert_eq!(withheld.end_step().as_deref(), Some("reasoning"));
    }
}
