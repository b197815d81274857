//! Reading the feed of all runs, and keeping it to a week.

use std::{sync::Arc, time::Duration};

use retinue_model::{Code, Failure, Millis};
use retinue_proto::{
    mesh::{ReadChangesRequest, ReadChangesResponse},
    time,
};
use tokio::time::{Instant, sleep, timeout};

use crate::Shared;

const KEPT_FOR: Duration = Duration::from_hours(7 * 24);
const UPKEEP_PERIOD: Duration = Duration::from_secs(10);

const LONGEST_WAIT: Duration = Duration::from_secs(1);
/// What other stores add is found this often.
const POLL_PERIOD: Duration = Duration::from_millis(200);

impl Shared {
    pub async fn read_changes(
        &self,
        request: ReadChangesRequest,
    ) -> Result<ReadChangesResponse, Failure> {
        let began = Instant::now();
        loop {
            let added = self.engine.milestone_added();
            let page = self.page_of_changes(&request).await?;
            let is_idle = Some(page.until) == request.after;
            if !(request.wait && is_idle) || began.elapsed() >= LONGEST_WAIT {
                return Ok(page);
            }
            timeout(POLL_PERIOD, added).await.ok();
        }
    }

    async fn page_of_changes(
        &self,
        request: &ReadChangesRequest,
    ) -> Result<ReadChangesResponse, Failure> {
        self.db.number_changes().await?;
        let cursors = self.db.feed_cursors().await?;
        let end = *cursors.end();
        let after = request.after.unwrap_or(end);
        if !cursors.contains(&after) {
            return Err(Code::CursorExpired.because(
                "the cursor is over seven days old, or past the end of the feed; watch without one, \
                 and list the runs that were missed",
            ));
        }
        if after == end {
            return Ok(ReadChangesResponse {
                until: end,
                ..ReadChangesResponse::default()
            });
        }
        let read = || {
            self.db
                .changes(after + 1..=end, &request.tenant, &request.principal)
        };
        let page = self.engine.repairing(read).await?;
        Ok(ReadChangesResponse {
            changes: page.changes,
            until: page.until,
            more: page.until < end,
        })
    }
}

/// Readers number new changes too. Doing so here keeps the first of them from finding a backlog.
pub(crate) async fn keep_up(store: Arc<Shared>) {
    loop {
        // After a failure, the next pass finds the same rows.
        store.db.number_changes().await.ok();
        let cutoff = time::now() - KEPT_FOR.as_millis() as Millis;
        while let Ok(true) = store.db.forget_changes(cutoff).await {
            sleep(POLL_PERIOD).await;
        }
        sleep(UPKEEP_PERIOD).await;
    }
}
