//! What spans several runs: starting one in a session, and deleting a session.
//!
//! A session has no row. Its runs have consecutive turn numbers under a unique index, so of two starts that saw
//! the same last run only one is stored, and the other looks again.

use std::time::Duration;

use retinue_proto::{
    Code, Failure,
    api::{self, BusyPolicy},
    mesh::{NewRun, StoredRun},
    time,
};

use crate::{
    Ledger, Shared,
    db::RunKey,
    ledger::{leaves_session_free, refuse_busy_session},
};

/// Each failed attempt means that another start succeeded.
const START_ATTEMPTS: u32 = 100;

/// Stopping a run takes one claim for each level of its tree.
const ERASE_PATIENCE: Duration = Duration::from_secs(10);

impl Shared {
    pub async fn start(&self, new: NewRun) -> Result<api::Run, Failure> {
        let context = new.context.clone().unwrap_or_default();
        let tenant = context.caller.as_ref().map_or("", |caller| &caller.tenant);
        let in_session = !context.session_id.is_empty();
        // A start that is refused may yet be the repeat of one that was accepted.
        let place = self.admit(tenant).await;
        for attempt in 0..START_ATTEMPTS {
            let previous = match in_session {
                true => self.db.run(tenant, RunKey::LastOfSession(&context.session_id)).await?,
                false => None,
            };
            let opened = Ledger::open(&new, previous.as_ref(), time::now());
            // Looked up after the session, or a repeat that races its original could be refused as busy.
            let same = match context.request_id.as_str() {
                "" if attempt == 0 && opened.is_ok() && place.is_ok() => None,
                "" => self.db.run(tenant, RunKey::Id(&context.id)).await?,
                request_id => self.db.run(tenant, RunKey::Request(request_id)).await?,
            };
            let (run, turn) = match same.map(bare) {
                Some(same) => (self.ledger(tenant, same.id()).await?.describe(), same.stored().turn),
                None => {
                    let ledger = match (opened, previous) {
                        // The run to wait for or decide is the one that has the conversation, not one queued behind it.
                        (Err(_), Some(last)) if last.waiting => {
                            return Err(refuse_busy_session(self.current_run(tenant, last).await?.stored()));
                        }
                        (opened, _) => opened?,
                    };
                    place.as_ref().map_err(Failure::clone)?;
                    let created = (ledger.describe(), ledger.stored().turn);
                    if !self.writer.create(ledger).await? {
                        continue;
                    }
                    created
                }
            };
            if new.if_busy() == BusyPolicy::Interrupt && run.state() == api::RunState::Queued {
                self.cancel_session(tenant, &run.session_id, turn - 1).await?;
            }
            return Ok(run);
        }
        Err(Code::SessionBusy.because("too many runs are being started in this session at once; try again"))
    }

    pub async fn ledger(&self, tenant: &str, run_id: &str) -> Result<Ledger, Failure> {
        let found = self.db.ledgers(&[run_id]).await?.pop();
        found.filter(|ledger| ledger.tenant() == tenant).ok_or_else(|| run_not_found(run_id))
    }

    pub async fn last_run(&self, tenant: &str, session_id: &str) -> Result<StoredRun, Failure> {
        let found = self.db.run(tenant, RunKey::LastOfSession(session_id)).await?;
        found.ok_or_else(|| Code::SessionNotFound.because(format!("there is no session {session_id}")))
    }

    /// The run that has a session's conversation, or had it last.
    pub async fn current_run(&self, tenant: &str, last: StoredRun) -> Result<Ledger, Failure> {
        let last = bare(last);
        if !last.stored().waiting {
            return Ok(last);
        }
        Ok(self.db.run(tenant, RunKey::CurrentOfSession(&last.context().session_id)).await?.map_or(last, bare))
    }

    /// A session from its last run, with the id of its current one.
    pub async fn describe_session(&self, tenant: &str, last: StoredRun) -> Result<(api::Session, String), Failure> {
        let context = last.context.clone().unwrap_or_default();
        let (runs, updated_at) = (last.turn, Some(time::timestamp(last.finished_at.max(context.created_at))));
        let current = self.current_run(tenant, last).await?;
        let (active_agent, state) = (current.stored().agent_name.clone(), current.stored().state);
        Ok((
            api::Session { id: context.session_id, active_agent, runs, last_run_id: context.id, state, updated_at },
            current.id().to_owned(),
        ))
    }

    pub async fn erase_session(&self, tenant: &str, session_id: &str) -> Result<(), Failure> {
        let give_up = tokio::time::Instant::now() + ERASE_PATIENCE;
        let mut cancelled_turn = 0;
        while tokio::time::Instant::now() < give_up {
            let last = self.last_run(tenant, session_id).await?;
            if leaves_session_free(&last) {
                let last_id = last.context.as_ref().map_or("", |context| &context.id);
                match self.db.erase_session(tenant, session_id, last_id).await {
                    Err(error) if error.is_refusal() => {}
                    outcome => return Ok(outcome?),
                }
            } else if last.turn > cancelled_turn {
                self.cancel_session(tenant, session_id, last.turn).await?;
                cancelled_turn = last.turn;
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        Err(Code::SessionBusy.because("the session's runs are cancelled but have not ended yet; delete it again"))
    }

    /// Latest first, so that no queued run gets to start.
    async fn cancel_session(&self, tenant: &str, session_id: &str, up_to_turn: u32) -> Result<(), Failure> {
        let unfinished = self.db.unfinished_runs_of(tenant, session_id).await?;
        for (run_id, _) in unfinished.into_iter().filter(|(_, turn)| *turn <= up_to_turn.into()) {
            self.writer.apply(&run_id, Ledger::cancel).await?;
        }
        Ok(())
    }
}

/// A run's own row, without its tasks and approvals.
pub(crate) fn bare(run: StoredRun) -> Ledger {
    Ledger::restore(run, [], [])
}

pub(crate) fn run_not_found(run_id: &str) -> Failure {
    Code::RunNotFound.because(format!("there is no run {run_id}"))
}
