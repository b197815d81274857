//! Copying a session, whole or up to a run.

use retinue_ledger::{Fork, Ledger};
use retinue_model::{
    Caller, Code, EntryKind, Failure, Millis, Prefix, Run, RunContext, RunId, Session, SessionId,
    WorkspaceSize,
};
use retinue_proto::{api, time};

use crate::{
    Shared,
    db::{Paths, RunKey, SessionKey, Source},
    sessions::describe_session,
};

/// Where a copy ends.
struct Cut {
    source: Source,
    /// The context of `source.run_id`.
    context: RunContext,
    active_agent: String,
}

impl Shared {
    /// `run_id` is for the run that begins the copy.
    pub async fn fork(
        &self,
        caller: Caller,
        request: api::ForkSessionRequest,
        run_id: RunId,
    ) -> Result<api::Session, Failure> {
        let session_named = |id| Session {
            owner: caller.principal.clone(),
            id: SessionId::new(id),
        };
        let original = session_named(request.session_id);
        let copy = session_named(request.new_session_id);
        let last = self
            .last_run(SessionKey::new(&caller.tenant, &original))
            .await?;
        let cut = match request.before_run_id.as_str() {
            "" => whole(&last)?,
            before => self.cut_before(last, &RunId::new(before)).await?,
        };
        let mut workspace = WorkspaceSize::default();
        for file in self
            .db
            .workspace_files(&cut.source.lead, &[Paths::all()])
            .await?
        {
            workspace.add(file.size.into());
        }
        let now = time::now();
        let source_began = cut.context.created_at;
        let context = RunContext {
            session: Some(copy.clone()),
            forked_from: Some(original.id.clone()),
            user: cut.context.user.clone(),
            is_own_user: cut.context.is_own_user,
            metadata: cut.context.metadata,
            created_at: now,
            ..RunContext::new(run_id.clone(), caller.clone(), cut.context.agent)
        };
        let length = cut.source.lead.length;
        let fork = Fork {
            context,
            length,
            active_agent: cut.active_agent,
            workspace,
        };
        match self.db.fork(&cut.source, Ledger::fork(fork, now)).await {
            // The id is taken, perhaps by an earlier try at this.
            Err(error) if error.is_refusal() => {}
            stored => stored?,
        }
        let found = self
            .last_run(SessionKey::new(&caller.tenant, &copy))
            .await?;
        // An older copy is of another session that had the same id.
        let is_repeat = found.context.forked_from.as_ref() == Some(&original.id)
            && found.context.user == cut.context.user
            && found.context.created_at >= source_began
            && found.conversation.as_ref().map(|lead| lead.length) == Some(length + 1);
        if *found.id() != run_id && !is_repeat {
            return Err(Code::SessionExists.because(format!(
                "there is a session {} already; give another `new_session_id`",
                copy.id
            )));
        }
        Ok(describe_session(&found, &found))
    }

    /// The run may belong to a session that this one was copied from, so only the log knows it.
    async fn cut_before(&self, last: Run, before: &RunId) -> Result<Cut, Failure> {
        let not_here = || {
            Code::RunNotFound.because(format!(
                "session {} has no message of run {before}; give the `run_id` of one of its \
                 messages",
                last.context.session_label()
            ))
        };
        let current = self.current_run(last.clone()).await?;
        let lead = current.conversation.ok_or_else(not_here)?;
        let mut active_agent = last.context.agent.clone();
        let mut length = 0;
        let until = 'log: loop {
            let records = self.db.records_of(&lead, length).await?;
            if records.is_empty() {
                return Err(not_here());
            }
            for record in records {
                for entry in record.entries {
                    match entry.kind {
                        EntryKind::TurnBegan(began) if began.run_id == *before => {
                            break 'log entry.at;
                        }
                        EntryKind::TurnRetried(retry) if retry.run_id == *before => {
                            break 'log entry.at;
                        }
                        EntryKind::TurnBegan(began) => active_agent = began.agent,
                        EntryKind::HandedOff(handed) => active_agent = handed.handoff.to,
                        _ => {}
                    }
                }
                length += 1;
            }
        };
        let named = self.find_run(RunKey::Id(before)).await?;
        let is_of_session = |run: &Run| run.context.session == last.context.session;
        let donor = named.filter(is_of_session).unwrap_or(last);
        Ok(Cut::new(
            &donor,
            Prefix { length, ..lead },
            until,
            active_agent,
        ))
    }
}

fn whole(last: &Run) -> Result<Cut, Failure> {
    let Some(lead) = last.conversation.clone().filter(|_| last.is_done()) else {
        return Err(Code::SessionBusy.because(format!(
            "the session's run {} has not ended; wait for it, or give the `run_id` of one of the \
             session's messages as `before_run_id`",
            last.id()
        )));
    };
    Ok(Cut::new(last, lead, Millis::MAX, last.active_agent.clone()))
}

impl Cut {
    fn new(donor: &Run, lead: Prefix, until: Millis, active_agent: String) -> Self {
        Self {
            source: Source {
                run_id: donor.id().clone(),
                lead,
                until,
            },
            context: RunContext::clone(&donor.context),
            active_agent,
        }
    }
}
