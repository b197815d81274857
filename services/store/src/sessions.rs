//! What spans several runs: starting one in a session, and deleting a session.
//!
//! A session has no row. Its runs have consecutive turn numbers under a unique index, so of two
//! starts that saw the same last run only one is stored, and the other looks again.

use std::time::Duration;

use retinue_proto::{
    Code, Failure,
    api::{self, BusyPolicy},
    mesh::{NewRun, RunContext, StoredRun},
    time,
};

use crate::{
    Ledger, Shared,
    db::{RunKey, SessionKey},
    ledger::{leaves_session_free, refuse_busy_session},
};

/// Each failed attempt means that another start succeeded.
const START_ATTEMPTS: u32 = 100;

/// Stopping a run takes one claim for each level of its tree.
const ERASE_PATIENCE: Duration = Duration::from_secs(10);

impl Shared {
    pub async fn start(&self, new: NewRun) -> Result<api::Run, Failure> {
        let context = new.context.clone().unwrap_or_default();
        let session = SessionKey::of(&context);
        let in_session = !context.session_id.is_empty();
        // A start that is refused may yet be the repeat of one that was accepted.
        let place = self.admit(context.tenant()).await;
        self.adopt(&context.id).await?;
        for attempt in 0..START_ATTEMPTS {
            let previous = match in_session {
                true => self.find_run(RunKey::LastOfSession(session)).await?,
                false => None,
            };
            let opened = Ledger::open(&new, previous.as_ref(), time::now());
            // Looked up after the session, or a repeat that races its original could be refused as
            // busy.
            let same = match context.request_id.as_str() {
                "" if attempt == 0 && opened.is_ok() && place.is_ok() => None,
                "" => self.find_run(RunKey::Id(&context.id)).await?,
                _ => self.find_run(RunKey::Request(&context)).await?,
            };
            let (run, turn) = match same.map(bare) {
                Some(same) => {
                    check_repeat(same.context(), &context)?;
                    self.adopt(same.id()).await?;
                    (self.ledger(same.id()).await?.describe(), same.stored().turn)
                }
                None => {
                    let ledger = match (opened, previous) {
                        // The run to wait for or decide is the one that has the conversation, not
                        // one queued behind it.
                        (Err(_), Some(last)) if last.waiting => {
                            return Err(refuse_busy_session(
                                self.current_run(last).await?.stored(),
                            ));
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
                self.cancel_session(session, turn - 1).await?;
            }
            return Ok(run);
        }
        Err(Code::SessionBusy
            .because("too many runs are being started in this session at once; try again"))
    }

    /// The principal whose session a request means. Without `owner`, there must be only one that it
    /// could be.
    pub async fn session_owner(
        &self,
        tenant: &str,
        owner: String,
        session_id: &str,
    ) -> Result<String, Failure> {
        if !owner.is_empty() {
            return Ok(owner);
        }
        let mut owners = self.db.owners_of_session(tenant, session_id).await?;
        if owners.len() > 1 {
            let cause =
                format!("several principals have a session {session_id}; name one in `principal`");
            return Err(Code::InvalidArgument.because(cause));
        }
        owners.pop().ok_or_else(|| session_not_found(session_id))
    }

    pub async fn last_run(&self, session: SessionKey<'_>) -> Result<StoredRun, Failure> {
        self.find_run(RunKey::LastOfSession(session))
            .await?
            .ok_or_else(|| session_not_found(session.id))
    }

    /// The run that has a session's conversation, or had it last.
    pub async fn current_run(&self, last: StoredRun) -> Result<Ledger, Failure> {
        let last = bare(last);
        if !last.stored().waiting {
            return Ok(last);
        }
        Ok(self
            .find_run(RunKey::CurrentOfSession(SessionKey::of(last.context())))
            .await?
            .map_or(last, bare))
    }

    /// A session from its last run, with the id of its current one.
    pub async fn describe_session(
        &self,
        last: StoredRun,
    ) -> Result<(api::Session, String), Failure> {
        let context = last.context.clone().unwrap_or_default();
        let (runs, updated_at) = (
            last.turn,
            Some(time::timestamp(last.finished_at.max(context.created_at))),
        );
        let principal = context.owner_of_session().to_owned();
        let current = self.current_run(last).await?;
        let (active_agent, state) = (current.stored().agent_name.clone(), current.stored().state);
        Ok((
            api::Session {
                id: context.session_id,
                active_agent,
                runs,
                last_run_id: context.id,
                state,
                updated_at,
                principal,
            },
            current.id().to_owned(),
        ))
    }

    pub async fn erase_session(&self, session: SessionKey<'_>) -> Result<(), Failure> {
        let give_up = tokio::time::Instant::now() + ERASE_PATIENCE;
        let mut cancelled_turn = 0;
        while tokio::time::Instant::now() < give_up {
            let last = self.last_run(session).await?;
            if leaves_session_free(&last) {
                let last_id = last.context.as_ref().map_or("", |context| &context.id);
                match self.db.erase_session(session, last_id).await {
                    Err(error) if error.is_refusal() => {}
                    Err(error) => return Err(error.into()),
                    Ok(()) => {
                        if !self.db.purge_erased_runs().await? {
                            self.db.scrub().await;
                        }
                        return Ok(());
                    }
                }
            } else if last.turn > cancelled_turn {
                self.cancel_session(session, last.turn).await?;
                cancelled_turn = last.turn;
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        Err(Code::SessionBusy
            .because("the session's runs are cancelled but have not ended yet; delete it again"))
    }

    /// Latest first, so that no queued run gets to start.
    async fn cancel_session(
        &self,
        session: SessionKey<'_>,
        up_to_turn: u32,
    ) -> Result<(), Failure> {
        let unfinished = self.db.unfinished_runs_of(session).await?;
        for (run_id, _) in unfinished
            .into_iter()
            .filter(|(_, turn)| *turn <= up_to_turn.into())
        {
            self.writer.apply(&run_id, Ledger::cancel).await?;
            // Only now, so that the run is claimed to be closed and for nothing else.
            self.adopt(&run_id).await?;
        }
        Ok(())
    }
}

/// A run's own row, without its tasks and approvals.
pub(crate) fn bare(run: StoredRun) -> Ledger {
    Ledger::restore(run, [], [])
}

/// A run that was stored without a digest of its request can be told from another only by its agent
/// and session.
fn check_repeat(first: &RunContext, repeat: &RunContext) -> Result<(), Failure> {
    let has_digests = !first.request_digest.is_empty() && !repeat.request_digest.is_empty();
    let has_same_target = first.agent == repeat.agent && first.session_id == repeat.session_id;
    if has_same_target && (!has_digests || first.request_digest == repeat.request_digest) {
        return Ok(());
    }
    let cause = format!(
        "this `request_id` started run {} with a different request; give each request its own",
        first.id
    );
    Err(Code::RequestIdReused.because(cause))
}

fn session_not_found(session_id: &str) -> Failure {
    Code::SessionNotFound.because(format!("there is no session {session_id}"))
}
