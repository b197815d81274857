//! Calls that have failed in the same way before, with no success in between.

use std::collections::{BTreeMap, BTreeSet};

use retinue_model::Failure;
use retinue_proto::ids;

use super::{Call, Phase, Step};

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Repeats {
    /// In how many steps each has failed, by a digest of the call and its error.
    failures: BTreeMap<u64, u32>,
    /// The least of those for the calls of the last step.
    of_last_step: u32,
}

impl Repeats {
    pub fn has_failed_before(&self, call: &Call, failure: &Failure) -> bool {
        self.failures.contains_key(&digest(call, failure))
    }

    /// How often all that the last step did has now failed.
    pub fn of_last_step(&self) -> u32 {
        self.of_last_step
    }

    pub(super) fn note(&mut self, step: &Step) {
        let failure_of = |call: &Call| match &call.phase {
            Phase::Ended(result) => Some(digest(call, result.error.as_ref()?)),
            _ => None,
        };
        let Some(failed) = step
            .calls
            .values()
            .map(failure_of)
            .collect::<Option<BTreeSet<_>>>()
        else {
            *self = Self::default();
            return;
        };
        let count = |digest| {
            let times = self.failures.entry(digest).or_default();
            *times += 1;
            *times
        };
        self.of_last_step = failed.into_iter().map(count).min().unwrap_or(0);
    }
}

fn digest(call: &Call, failure: &Failure) -> u64 {
    ids::digest(0, [call.name.as_str(), &call.arguments, &failure.message])
}
