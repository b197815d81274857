//! Rows in memory, written only from what a ledger says it has changed.

use std::collections::{BTreeMap, HashMap};

use retinue_agent::Conversation;
use retinue_proto::{
    api::{ApprovalState, Event},
    mesh::{NewRun, Prefix, Record, StoredApproval, StoredTask, entry},
};
use retinue_store::Ledger;

pub struct Database {
    pub ledger: Ledger,
    pub tasks: BTreeMap<u32, StoredTask>,
    /// Of the current run, settled ones too.
    pub approvals: BTreeMap<String, StoredApproval>,
    pub events: Vec<Event>,
    log: HashMap<String, Vec<Record>>,
}

impl Database {
    pub fn open(first: &NewRun) -> Self {
        let ledger = Ledger::open(first, None, 0).unwrap();
        Self {
            ledger,
            tasks: BTreeMap::new(),
            approvals: BTreeMap::new(),
            events: Vec::new(),
            log: HashMap::new(),
        }
    }

    pub fn follow_with(&mut self, next: &NewRun, now: i64) {
        self.ledger = Ledger::open(next, Some(self.ledger.stored()), now).unwrap();
        self.approvals.clear();
    }

    /// With `forget`, the ledger is then rebuilt from the rows, as another replica would.
    pub fn write(&mut self, forget: bool) {
        let changes = self.ledger.take_changes();
        for number in changes.tasks.into_keys() {
            match self.ledger.task(number) {
                Some(task) => self.tasks.insert(number, task.clone()),
                None => self.tasks.remove(&number),
            };
        }
        self.approvals.extend(changes.approvals);
        for row in changes.log {
            self.events.extend(self.ledger.events(&row.record));
            if !row.record.entries.is_empty() {
                let records = self.log.entry(row.conversation).or_default();
                assert_eq!(
                    records.len(),
                    row.position as usize,
                    "a conversation has one writer and no gaps"
                );
                records.push(row.record);
            }
        }
        if forget {
            let pending = self.approvals.values().filter(|stored| {
                stored.approval.as_ref().unwrap().state() == ApprovalState::Pending
            });
            self.ledger = Ledger::restore(
                self.ledger.stored().clone(),
                self.tasks.values().cloned(),
                pending.cloned(),
            );
        }
    }

    /// `base` is that of a conversation which has no record yet.
    pub fn replay(&self, prefix: Prefix, mut base: Option<Prefix>) -> Conversation {
        let mut lineage = Vec::new();
        let mut next = Some(prefix);
        while let Some(Prefix {
            conversation,
            length,
        }) = next
        {
            let records = self
                .log
                .get(&conversation)
                .map_or(&[][..], |records| &records[..length as usize]);
            next = match records
                .first()
                .and_then(|record| record.entries[0].kind.as_ref())
            {
                Some(entry::Kind::TurnBegan(began)) => began.base.clone(),
                _ => base.take(),
            };
            lineage.insert(0, records.to_vec());
        }
        let mut conversation = Conversation::default();
        lineage
            .into_iter()
            .flatten()
            .for_each(|record| conversation.replay(record));
        conversation
    }
}
