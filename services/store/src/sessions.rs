//! What spans several runs: starting one in a session, and deleting a session.
//!
//! A session has no row. Its runs have consecutive turn numbers under a unique index, so of two
//! starts that saw the same last run only one is stored, and the other looks again.

use std::time::Duration;

use backon::BackoffBuilder;
use retinue_ledger::{Command, Ledger, refuse_busy_session};
use retinue_mesh::Backoff;
use retinue_model::{
    BusyPolicy, Code, Failure, NewRun, Principal, Run, RunContext, RunId, Session, SessionId,
    Tenant, wire,
};
use retinue_proto::{api, time};

use crate::{
    Shared,
    admission::Place,
    db::{RunKey, SessionKey, Turns},
};

/// Each failed attempt means that another start succeeded, so there is nothing to wait for.
const START_ATTEMPTS: u32 = 100;

/// Stopping a run takes one claim for each level of its tree.
pub(crate) const ERASE_PATIENCE: Duration = Duration::from_secs(10);

/// A run that a start has created or found.
struct Started {
    run: api::Run,
    turn: u32,
}

impl Shared {
    pub async fn start(&self, new: NewRun) -> Result<api::Run, Failure> {
        // A start that is refused may yet be the repeat of one that was accepted.
        let place = self.admit(&new.context.caller.tenant).await;
        self.engine.adopt(&new.context.id).await?;
        for attempt in 0..START_ATTEMPTS {
            let Some(started) = self.try_start(&new, &place, attempt).await? else {
                continue;
            };
            if let Some(session) = SessionKey::of(&new.context)
                && new.if_busy == BusyPolicy::Interrupt
                && started.run.state() == api::RunState::Queued
            {
                self.cancel_session(session, started.turn - 1).await?;
            }
            return Ok(started.run);
        }
        let cause = "too many runs are being started in this session at once; try again";
        Err(Code::SessionBusy.because(cause))
    }

    /// `None` if another start came first.
    async fn try_start(
        &self,
        new: &NewRun,
        place: &Result<Place, Failure>,
        attempt: u32,
    ) -> Result<Option<Started>, Failure> {
        let context = &new.context;
        let previous = match (SessionKey::of(context), &context.retry_of) {
            (Some(session), _) => self.find_run(RunKey::LastOfSession(session)).await?,
            (None, Some(retried)) => self.find_run(RunKey::Id(retried)).await?,
            (None, None) => None,
        };
        let opened = Ledger::open(new, previous.as_ref(), time::now());

        // Looked up after the session, or a repeat that races its original could be refused as
        // busy.
        let original = match &context.request {
            Some(request) => {
                self.find_run(RunKey::Request(&context.caller, &request.id))
                    .await?
            }
            // The write itself finds a run of the same id, so the usual start needs no read.
            None if attempt == 0 && opened.is_ok() && place.is_ok() && context.caps.is_empty() => {
                None
            }
            None => self.find_run(RunKey::Id(&context.id)).await?,
        };
        if let Some(original) = original {
            check_repeat(&original.context, context)?;
            self.engine.adopt(original.id()).await?;
            let run = self.ledger(original.id()).await?.describe();
            return Ok(Some(Started {
                run,
                turn: original.turn,
            }));
        }

        let ledger = match (opened, previous) {
            // The run to wait for is the one that has the conversation, not one queued behind it.
            (Err(failure), Some(last)) if is_busy(&failure) => {
                return Err(refuse_busy_session(&self.current_run(last).await?));
            }
            (opened, _) => opened?,
        };
        place.as_ref().map_err(Failure::clone)?;
        self.check_caps(ledger.context()).await?;
        let started = Started {
            run: ledger.describe(),
            turn: ledger.run().turn,
        };
        Ok(self.engine.create(ledger).await?.then_some(started))
    }

    /// The session that a request means. Without `owner`, there must be only one that it could be.
    pub async fn resolve_session(
        &self,
        tenant: &Tenant,
        owner: Option<Principal>,
        id: SessionId,
    ) -> Result<Session, Failure> {
        if let Some(owner) = owner {
            return Ok(Session { owner, id });
        }
        let mut owners = self
            .db
            .owners_of_session(tenant.as_str(), id.as_str())
            .await?;
        if owners.len() > 1 {
            let cause = format!("several principals have a session {id}; name one in `principal`");
            return Err(Code::InvalidArgument.because(cause));
        }
        let owner = owners.pop().ok_or_else(|| session_not_found(id.as_str()))?;
        Ok(Session {
            owner: Principal::new(owner),
            id,
        })
    }

    pub async fn last_run(&self, session: SessionKey<'_>) -> Result<Run, Failure> {
        let last = self.find_run(RunKey::LastOfSession(session)).await?;
        last.ok_or_else(|| session_not_found(session.id))
    }

    /// The run that has a session's conversation, or had it last.
    pub async fn current_run(&self, last: Run) -> Result<Run, Failure> {
        let current = match SessionKey::of(&last.context) {
            Some(session) if last.awaits_turn() => {
                self.find_run(RunKey::CurrentOfSession(session)).await?
            }
            _ => None,
        };
        Ok(current.unwrap_or(last))
    }

    pub async fn erase_session(&self, session: SessionKey<'_>) -> Result<(), Failure> {
        self.erase_runs_of_session(session).await?;
        self.remove_remains().await
    }

    /// Cancels those that are unfinished, and waits for them.
    pub async fn erase_runs_of_session(&self, session: SessionKey<'_>) -> Result<(), Failure> {
        let mut cancelled_turn = 0;
        for delay in Backoff::QUICK.within(ERASE_PATIENCE).build() {
            let last = self.last_run(session).await?;
            if last.is_final() {
                match self.db.erase_session(session, last.id()).await {
                    // The session has just been given another run.
                    Err(error) if error.is_refusal() => {}
                    erased => return Ok(erased?),
                }
            } else if last.turn > cancelled_turn {
                self.cancel_session(session, last.turn).await?;
                cancelled_turn = last.turn;
            }
            tokio::time::sleep(delay).await;
        }
        let cause = "the session's runs are cancelled but have not ended yet; delete it again";
        Err(Code::SessionBusy.because(cause))
    }

    pub async fn remove_remains(&self) -> Result<(), Failure> {
        self.db.collect_files().await?;
        let has_scrubbed = self.db.purge_erased_runs().await?;
        if !has_scrubbed {
            self.db.scrub().await;
        }
        Ok(())
    }

    /// Latest first, so that no queued run gets to start.
    async fn cancel_session(
        &self,
        session: SessionKey<'_>,
        up_to_turn: u32,
    ) -> Result<(), Failure> {
        for run_id in self.db.unfinished_runs_of(session, up_to_turn).await? {
            self.cancel(&run_id).await?;
        }
        Ok(())
    }

    /// Returns the run as that leaves it, unless it is gone.
    pub async fn cancel(&self, run_id: &RunId) -> Result<Option<Run>, Failure> {
        let written = self.engine.apply(run_id, Command::Cancel).await?;
        // Only now, so that the run is claimed to be closed and for nothing else.
        self.engine.adopt(run_id).await?;
        Ok(written.map(|written| written.run))
    }

    /// A filter on what a session's latest run is like finds that run, on the runs' own indexes.
    pub async fn list_sessions(
        &self,
        tenant: &str,
        filter: api::ListSessionsRequest,
    ) -> Result<api::ListSessionsResponse, Failure> {
        let mut of_runs = api::ListRunsRequest {
            metadata: filter.metadata.clone(),
            since: filter.since,
            until: filter.until,
            finish_reason: filter.finish_reason,
            ..Default::default()
        };
        let found = if of_runs == api::ListRunsRequest::default() {
            self.engine
                .repairing(|| self.db.sessions(tenant, &filter))
                .await?
        } else {
            of_runs.principal = filter.principal;
            of_runs.user = filter.user;
            of_runs.page_size = filter.page_size;
            of_runs.page_token = filter.page_token;
            self.engine
                .repairing(|| self.db.runs(tenant, &of_runs, Turns::Latest))
                .await?
        };
        let mut sessions = Vec::new();
        for last in found.items {
            let current = self.current_run(last.clone()).await?;
            sessions.push(describe_session(&last, &current));
        }
        Ok(api::ListSessionsResponse {
            sessions,
            next_page_token: wire::or_empty(found.next),
        })
    }
}

/// A session, from its last run and the one that has its conversation.
pub(crate) fn describe_session(last: &Run, current: &Run) -> api::Session {
    let updated_at = last.finished_at().unwrap_or(0).max(last.context.created_at);
    api::Session {
        id: last.context.session_label().to_owned(),
        active_agent: current.active_agent.clone(),
        runs: last.turn,
        last_run_id: last.id().to_string(),
        state: api::RunState::from(&current.state).into(),
        updated_at: Some(time::timestamp(updated_at)),
        principal: last.context.conversation_owner().to_string(),
        user: last.context.user_label().to_owned(),
        metadata: last.context.metadata.clone(),
        finish_reason: last.finish_reason().into(),
    }
}

/// A run that was stored without a digest of its request can be told from another only by its agent
/// and session.
fn check_repeat(first: &RunContext, repeat: &RunContext) -> Result<(), Failure> {
    let digest = |context: &RunContext| context.request.as_ref()?.digest.clone();
    let has_other_digest = digest(first)
        .zip(digest(repeat))
        .is_some_and(|(old, new)| old != new);
    let has_same_target =
        first.agent == repeat.agent && first.session_label() == repeat.session_label();
    if has_same_target && !has_other_digest {
        return Ok(());
    }
    Err(Code::RequestIdReused.because(format!(
        "this `request_id` started run {} with a different request; give each request its own",
        first.id
    )))
}

fn is_busy(failure: &Failure) -> bool {
    matches!(
        failure.code,
        Code::SessionBusy | Code::SessionAwaitingApproval
    )
}

fn session_not_found(session_id: &str) -> Failure {
    Code::SessionNotFound.because(format!("there is no session {session_id}"))
}
