//! The outages that a run's tasks are waiting out, so that clients need not read its events.

use retinue_model::{Entry, EntryKind, Task};
use retinue_proto::api;

use crate::Ledger;

/// Thousands of sub-agents can wait for one provider, and a few of them say it all.
const MAX_DESCRIBED: usize = 100;

pub(crate) fn follow(task: &mut Task, entries: &[Entry]) {
    for entry in entries {
        match &entry.kind {
            EntryKind::WaitBegan(began) => task.waits.push(began.clone()),
            EntryKind::WaitEnded(ended) => task
                .waits
                .retain(|wait| wait.dependency != ended.dependency),
            _ => {}
        }
    }
}

impl Ledger {
    pub(crate) fn describe_waits(&self) -> Vec<api::Wait> {
        let waits = self.tasks.all().flat_map(|task| {
            task.waits.iter().map(|wait| api::Wait {
                subagent: task.spec.subagent.clone().map(Into::into),
                ..wait.clone().into()
            })
        });
        waits.take(MAX_DESCRIBED).collect()
    }
}
