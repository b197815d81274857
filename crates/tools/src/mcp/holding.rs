//! How long a call stays open for a person's answer.

use std::{sync::Arc, time::Duration};

use retinue_mesh::{Store, call};
use retinue_model::{Code, RunContext};
use retinue_proto::{api::RunState, mesh::LoadRunRequest};
use tokio::time::{sleep, timeout};

const FIRST_LOOK: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(15);

#[derive(Clone)]
pub(super) struct Holding {
    pub at_most: Duration,
    pub store: Store,
}

impl Holding {
    /// The call may block its server, and its run may be cancelled in any process.
    pub async fn until_over(self, run: Arc<RunContext>) {
        let watching = async {
            let mut pause = FIRST_LOOK;
            loop {
                sleep(pause).await;
                if self.has_ended(&run).await {
                    return;
                }
                pause = (2 * pause).min(LONGEST_PAUSE);
            }
        };
        timeout(self.at_most, watching).await.ok();
    }

    async fn has_ended(&self, run: &RunContext) -> bool {
        let request = LoadRunRequest {
            tenant: run.caller.tenant.to_string(),
            run_id: run.id.to_string(),
            ..LoadRunRequest::default()
        };
        match call(self.store.client().load_run(request)).await {
            Ok(loaded) => loaded.run.is_some_and(|run| run.state() == RunState::Done),
            Err(failure) => failure.code == Code::RunNotFound,
        }
    }
}
