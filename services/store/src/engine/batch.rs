//! One run's part of a batch, from the work that has arrived for it to the rows that must be
//! written.

use retinue_ledger::{Applied, BrokenInvariant, Changes, Command, Grant, Holder, Ledger};
use retinue_model::{Assignment, Claim, ClaimStatus, Millis, ProcessId, RunId};

use super::{RowState, backlog::Unserved, links::Links, requests::Work};
use crate::metrics::RunMeter;

pub(super) struct RunBatch {
    pub id: RunId,
    /// `None` if there is no such run.
    pub ledger: Option<Box<Ledger>>,
    pub rows: RowState,
    pub work: Vec<Work>,
    /// Whether another store has changed the run in a way that its holders here must hear of.
    pub has_news: bool,
    pub assigned: Vec<(ProcessId, Assignment)>,
    /// The slots that its tasks have been given, until they are claimed.
    pub grants: Vec<Grant>,
    pub unserved: Unserved,
    /// Set by [`RunBatch::seal`] if there is something to write.
    pub changes: Option<Changes>,
    /// The claims whose slots this batch has freed.
    ended: Vec<Holder>,
    is_changed: bool,
    incidents: Vec<Incident>,
}

/// What an operator should hear of, once it is certain because it has been written.
enum Incident {
    LeaseExpired(Claim),
    Inconsistent(BrokenInvariant),
}

impl RunBatch {
    pub fn new(id: RunId, ledger: Option<Box<Ledger>>, work: Vec<Work>) -> Self {
        Self {
            id,
            ledger,
            rows: RowState::Sound,
            work,
            has_news: false,
            assigned: Vec::new(),
            grants: Vec::new(),
            unserved: Vec::new(),
            changes: None,
            ended: Vec::new(),
            is_changed: false,
            incidents: Vec::new(),
        }
    }

    pub fn creates(&self) -> bool {
        matches!(self.work.first(), Some(Work::Create { .. }))
    }

    /// Applies the work in order, and frees the slots of the claims that it ends.
    pub fn apply_work(&mut self, links: &mut Links, now: Millis) {
        // Even a refusal is written, since only a write proves that the ledger was current.
        let was_final = self
            .ledger
            .as_ref()
            .is_some_and(|ledger| ledger.run().is_final());
        self.is_changed = self.rows == RowState::Damaged || (!was_final && !self.work.is_empty());

        for work in &mut self.work {
            match (&mut *work, &mut self.ledger) {
                (Work::Create { ledger: new, .. }, ledger @ None) => *ledger = new.take(),
                (
                    Work::Apply {
                        command, applied, ..
                    },
                    Some(ledger),
                ) => {
                    *applied = apply(ledger, command, now, &mut self.incidents);
                }
                (Work::Create { .. }, Some(_)) | (Work::Apply { .. }, None) => {}
            }
            if let (Some((process, commit)), Some(ledger)) = (work.as_commit(), &self.ledger)
                && ledger.status(&commit.claim) != ClaimStatus::Held
                && links.free_slot(process, &commit.claim)
            {
                self.ended.push(Holder {
                    process,
                    claim: commit.claim.clone(),
                });
            }
        }
        for holder in self.ledger.iter().flat_map(|ledger| ledger.revoked()) {
            if links.free_slot(holder.process, &holder.claim) {
                self.ended.push(holder.clone());
            }
        }
    }

    /// Claims the tasks that have been given slots.
    pub fn claim_tasks(&mut self, now: Millis) {
        let Some(ledger) = self.ledger.as_mut().filter(|_| !self.grants.is_empty()) else {
            return;
        };
        self.is_changed = true;
        let processes: Vec<_> = self.grants.iter().map(|grant| grant.process).collect();
        let claim = Command::Claim(std::mem::take(&mut self.grants));
        if let Some(Applied::Claimed(assignments)) = apply(ledger, &claim, now, &mut self.incidents)
        {
            self.assigned = processes.into_iter().zip(assignments).collect();
        }
    }

    /// Nothing more is applied in this batch.
    pub fn seal(&mut self, now: Millis) {
        if self.is_changed {
            self.changes = self.ledger.as_mut().map(|ledger| ledger.take_changes(now));
        }
    }

    pub fn to_write(&self) -> Option<(&Ledger, &Changes)> {
        Some((self.ledger.as_deref()?, self.changes.as_ref()?))
    }

    /// For a batch that was not written. Applied again, a commit may keep a claim that it gave up
    /// here, since parking is refused once there is a signal.
    pub fn undo_slots(&self, links: &mut Links) {
        for (process, assignment) in &self.assigned {
            links.free_slot(*process, &assignment.claim);
        }
        for holder in &self.ended {
            links.take_slot(holder);
        }
    }

    pub fn report_incidents(&self, meter: &RunMeter) {
        let run_id = self.id.as_str();
        for incident in &self.incidents {
            match incident {
                Incident::LeaseExpired(claim) => {
                    meter.count_lost_lease();
                    tracing::warn!(
                        run_id,
                        task = claim.task.0,
                        "a lease has run out; its process has died, stalled or been cut off"
                    );
                }
                Incident::Inconsistent(broken) => {
                    tracing::error!(run_id, "failing a run, since {broken}; please report this");
                }
            }
        }
    }
}

fn apply(
    ledger: &mut Ledger,
    command: &Command,
    now: Millis,
    incidents: &mut Vec<Incident>,
) -> Option<Applied> {
    match ledger.apply(command, now) {
        Ok(applied) => {
            if let Applied::Expired(claim) = &applied {
                incidents.push(Incident::LeaseExpired(claim.clone()));
            }
            Some(applied)
        }
        Err(broken) => {
            incidents.push(Incident::Inconsistent(broken));
            None
        }
    }
}
