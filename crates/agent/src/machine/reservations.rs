//! Calls that wait for a place, or for their server to start.
//!
//! The wait comes before a call is recorded as sent. So a process that loses its task meanwhile
//! leaves no doubt about the call, and the next one simply makes it.

use std::collections::{HashMap, HashSet};

use retinue_proto::Failure;

#[derive(Debug, Default)]
pub(super) struct Reservations {
    waiting: HashSet<String>,
    answered: HashMap<String, Result<(), Failure>>,
}

impl Reservations {
    pub fn request(&mut self, call_id: &str) {
        self.waiting.insert(call_id.to_owned());
    }

    pub fn is_waiting(&self, call_id: &str) -> bool {
        self.waiting.contains(call_id)
    }

    pub fn any_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }

    pub fn answer(&mut self, call_id: &str, outcome: Result<(), Failure>) {
        if let Some(call_id) = self.waiting.take(call_id) {
            self.answered.insert(call_id, outcome);
        }
    }

    /// How a call's wait ended, if it has.
    pub fn take(&mut self, call_id: &str) -> Option<Result<(), Failure>> {
        self.answered.remove(call_id)
    }

    /// A reservation lasts for one poll, so that one which is no longer needed blocks no other
    /// call.
    pub fn expire(&mut self) {
        self.answered.clear();
    }

    pub fn cancel(&mut self, call_id: &str) {
        self.waiting.remove(call_id);
    }
}
