//! Decisions whose text must meet an agent's guardrails before it is stored for good.

use crate::{api::Decision, ids, mesh::Withholding};

impl Decision {
    /// The same with those parts emptied, or `None` if it has none of them.
    pub fn withhold(&self, parts: Withholding) -> Option<Self> {
        let mut public = self.clone();
        if parts.words {
            // A note can stand for the answer. Otherwise only a rejection's reaches the model.
            if !self.approved || self.result.as_ref() == Some(&self.note) {
                public.note.clear();
            }
            public.result = self.result.as_ref().map(|_| String::new());
        }
        if parts.edit {
            public.arguments_json = self.arguments_json.as_ref().map(|_| String::new());
        }
        (public != *self).then_some(Self {
            withheld: true,
            ..public
        })
    }

    /// Enough to tell it from another decision, and far too short to work its text out from.
    pub fn checksum(&self) -> u32 {
        let parts = format!(
            "{} {:?} {:?}",
            self.approved, self.arguments_json, self.result
        );
        (ids::digest(0, [parts.as_str()]) % 65_521) as u32
    }
}
