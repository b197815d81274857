//! The rows that one flush writes, laid out for `sql/write_*.sql`.

use prost::Message;
use retinue_proto::{
    api::ApprovalState,
    mesh::{Destination, Stage},
};
use serde::Serialize;

use super::{CLAIM_DEADLINE_MS, approvals::record_of};
use crate::ledger::{Changes, Ledger, queue_of};

/// Each table is a JSON array of rows, and all rows' messages share one buffer. Both databases can
/// unpack that in a fixed statement, whatever the size of the batch.
#[derive(Default)]
pub(crate) struct Batch {
    runs: Table,
    tasks: Table,
    removed_tasks: Table,
    log: Table,
    approvals: Table,
    deliveries: Table,
    messages: Vec<u8>,
}

/// JSON so far, and how many rows that is.
#[derive(Default)]
struct Table(Vec<u8>, u64);

impl Table {
    fn push(&mut self, row: impl Serialize) {
        self.1 += 1;
        self.0.push(if self.0.is_empty() { b'[' } else { b',' });
        serde_json::to_writer(&mut self.0, &row).expect("text and numbers always serialize");
    }

    fn finish(mut self) -> String {
        self.0
            .extend_from_slice(if self.0.is_empty() { b"[]" } else { b"]" });
        String::from_utf8(self.0).expect("JSON is UTF-8")
    }
}

impl Batch {
    pub fn is_empty(&self) -> bool {
        self.runs.0.is_empty()
    }

    pub(super) fn rows(&self) -> u64 {
        self.runs.1
            + self.tasks.1
            + self.removed_tasks.1
            + self.log.1
            + self.approvals.1
            + self.deliveries.1
    }

    pub(super) fn has_approvals_or_deliveries(&self) -> bool {
        self.approvals.1 + self.deliveries.1 > 0
    }

    pub fn add(&mut self, ledger: &Ledger, changes: &Changes) {
        let (id, tenant, run, context) = (
            ledger.id(),
            ledger.tenant(),
            ledger.stored(),
            ledger.context(),
        );
        let [session, previous, request] =
            [&context.session_id, &run.previous_id, &context.request_id].map(non_empty);
        let (at, size) = self.store(run);
        let (version, state, waiting, wake_at) =
            (run.version, run.state, run.waiting, ledger.wake_at());
        self.runs.push((
            id,
            version,
            state,
            waiting,
            wake_at,
            tenant,
            &context.agent,
            session,
            run.turn,
            previous,
            request,
            context.principal(),
            session.map(|_| context.owner_of_session()),
            at,
            size,
        ));

        for (number, fresh_deadline) in &changes.tasks {
            let Some(task) = ledger.task(*number) else {
                self.removed_tasks.push((id, number));
                continue;
            };
            let patience = if task.stage() == Stage::Claimed {
                i64::from(task.lease_ms)
            } else {
                CLAIM_DEADLINE_MS
            };
            let (at, size) = self.store(task);
            self.tasks.push((
                id,
                number,
                task.stage,
                task.epoch,
                queue_of(task),
                fresh_deadline.then_some(patience),
                at,
                size,
            ));
        }
        for row in &changes.log {
            let (at, size) = self.store(&row.record);
            self.log.push((
                id,
                &row.conversation,
                row.position,
                row.last_event,
                at,
                size,
            ));
        }
        for (approval_id, stored) in &changes.approvals {
            let pending = stored
                .approval
                .as_ref()
                .is_some_and(|approval| approval.state() == ApprovalState::Pending);
            let (record_at, record_size) = self.store(&record_of(stored));
            let (at, size) = self.store(stored);
            self.approvals.push((
                id,
                approval_id,
                tenant,
                pending,
                context.principal(),
                record_at,
                record_size,
                at,
                size,
            ));
        }
        for delivery in &changes.deliveries {
            let destination = if delivery.webhook.is_empty() {
                Destination::Collector
            } else {
                Destination::Webhook
            };
            let (at, size) = self.store(delivery);
            self.deliveries
                .push((id, &delivery.id, i32::from(destination), at, size));
        }
    }

    /// Returns where the message starts, counting from 1 as SQL does, and its length.
    fn store(&mut self, message: &impl Message) -> (usize, usize) {
        let start = self.messages.len();
        message
            .encode(&mut self.messages)
            .expect("a vector grows as needed");
        (start + 1, self.messages.len() - start)
    }

    pub(super) fn finish(self) -> ([String; 6], Vec<u8>) {
        let tables = [
            self.runs,
            self.tasks,
            self.removed_tasks,
            self.log,
            self.approvals,
            self.deliveries,
        ];
        (tables.map(Table::finish), self.messages)
    }
}

fn non_empty(text: &String) -> Option<&String> {
    Some(text).filter(|text| !text.is_empty())
}
