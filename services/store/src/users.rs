//! Deleting all that is stored about a user.
//!
//! A user has no row. Each step finds what is left by their name, so a deletion that is cut short
//! is finished by the next.

use backon::BackoffBuilder;
use retinue_mesh::Backoff;
use retinue_model::{Code, Failure, Run, RunId};
use retinue_proto::api::{DeleteMemoriesRequest, DeleteUserResponse, ListRunsRequest};

use crate::{
    Shared,
    db::{RunKey, SessionKey, Turns, UserKey},
    sessions::ERASE_PATIENCE,
};

impl Shared {
    pub async fn erase_user(&self, user: UserKey<'_>) -> Result<DeleteUserResponse, Failure> {
        let deleted_runs = self.db.count_runs_of(user).await? as u32;
        self.db.silence_deliveries_of(user).await?;
        let mut filter = ListRunsRequest {
            principal: user.owner.to_owned(),
            user: user.name.to_owned(),
            ..ListRunsRequest::default()
        };
        loop {
            let page = self
                .engine
                .repairing(|| self.db.runs(user.tenant, &filter, Turns::All))
                .await?;
            self.erase_page(&page.items).await?;
            let Some(next) = page.next else { break };
            filter.page_token = next;
        }

        // Only now, since a run at work could add to both.
        let notes = DeleteMemoriesRequest {
            principal: user.owner.to_owned(),
            user: user.name.to_owned(),
            ..DeleteMemoriesRequest::default()
        };
        let deleted_memories = self.db.erase_memories(user.tenant, &notes).await? as u32;
        self.db.drop_deliveries_of(user).await?;
        self.db.release_files_of(user).await?;
        self.db.unname_usage_of(user).await?;
        self.remove_remains().await?;
        Ok(DeleteUserResponse {
            deleted_runs,
            deleted_memories,
        })
    }

    /// `runs` are newest first, so that a retry goes before the run that it needs.
    async fn erase_page(&self, runs: &[Run]) -> Result<(), Failure> {
        // All are cancelled at once, so that they wind down side by side.
        for run in runs.iter().filter(|run| !run.is_done()) {
            self.cancel(run.id()).await?;
        }

        for run in runs {
            match SessionKey::of(&run.context) {
                None => self.erase_lone_run(run.id()).await?,
                Some(session) => self.erase_session_of(run, session).await?,
            }
        }
        Ok(())
    }

    /// If the run is gone already, a session of that id is a new one, and may be another user's.
    async fn erase_session_of(&self, run: &Run, session: SessionKey<'_>) -> Result<(), Failure> {
        if self.find_run(RunKey::Id(run.id())).await?.is_none() {
            return Ok(());
        }
        match self.erase_runs_of_session(session).await {
            Err(failure) if failure.code == Code::SessionNotFound => Ok(()),
            erased => erased,
        }
    }

    async fn erase_lone_run(&self, run_id: &RunId) -> Result<(), Failure> {
        for delay in Backoff::QUICK.within(ERASE_PATIENCE).build() {
            let Some(run) = self.find_run(RunKey::Id(run_id)).await? else {
                return Ok(());
            };
            if run.is_final() {
                match self.db.erase_runs(&[run_id.as_str()]).await {
                    // It has just been retried.
                    Err(error) if error.is_refusal() => break,
                    erased => return Ok(erased?),
                }
            }
            tokio::time::sleep(delay).await;
        }
        let cause = "some of the user's runs have not ended yet; delete the user again";
        Err(Code::SessionBusy.because(cause))
    }
}
