//! How much of a view has been through each agent's input guardrails.
//!
//! A *guard* names an agent's guardrails, by its name and their digest, and one sort of text. It
//! covers the first items of the view. While it is in force it covers all of them, since text of
//! that sort then passes it on the way in.

use std::collections::{BTreeMap, BTreeSet};

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Coverage {
    items: BTreeMap<String, usize>,
    in_force: BTreeSet<String>,
}

impl Coverage {
    pub fn is_in_force(&self, guard: &str) -> bool {
        self.in_force.contains(guard)
    }

    /// How many items a guard that is not in force covers; `None` if it has never seen the
    /// conversation.
    pub fn items(&self, guard: &str) -> Option<usize> {
        self.items.get(guard).copied()
    }

    pub fn extend(&mut self, guards: Vec<String>, items: usize, of_all: usize) {
        for guard in guards {
            if items >= of_all {
                self.in_force.insert(guard.clone());
            }
            let covered = self.items.entry(guard).or_default();
            *covered = items.max(*covered);
        }
    }

    /// Other agents may have the conversation from here on.
    pub fn suspend(&mut self, items: usize) {
        for guard in std::mem::take(&mut self.in_force) {
            self.items.insert(guard, items);
        }
    }

    /// Follows a change to the view. `moved` takes a count of items before it to the count after
    /// it.
    pub fn remap(&mut self, moved: impl Fn(usize) -> usize) {
        for covered in self.items.values_mut() {
            *covered = moved(*covered);
        }
    }
}
