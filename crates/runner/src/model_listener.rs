//! Hearing how a model call stands, and deciding when its task can leave this process at no cost.

use std::{sync::Arc, time::Duration};

use futures::future::BoxFuture;
use retinue_agent::{Input, ModelProgress};
use retinue_models::{Listener, Update};
use tokio::{sync::watch, time::sleep};

use crate::{Shared, calls::Reporter};

/// About how often a call that waits for its provider offers its slot to others.
const OFFER_PERIOD: Duration = Duration::from_secs(1);

pub(crate) struct ModelListener {
    reporter: Reporter,
    runner: Arc<Shared>,
    stage: watch::Sender<Stage>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Starting,
    /// Its first request waits for its turn.
    Queued,
    Sent,
    /// Leaving now would start its count of retries again.
    BetweenAttempts,
}

impl ModelListener {
    pub fn new(reporter: Reporter, runner: Arc<Shared>) -> Self {
        Self {
            reporter,
            runner,
            stage: watch::Sender::new(Stage::Starting),
        }
    }

    /// Returns when the call is to be dropped. A request that is out has to be paid for, so that is
    /// never while one is.
    pub async fn reason_to_leave(&self) -> Input {
        tokio::select! {
            biased;
            () = self.unsent_while_draining() => Input::ModelDropped,
            () = self.queued_while_others_wait() => Input::Yielded,
        }
    }

    async fn unsent_while_draining(&self) {
        self.runner.draining.cancelled().await;
        self.stage
            .subscribe()
            .wait_for(|stage| *stage != Stage::Sent)
            .await
            .ok();
    }

    async fn queued_while_others_wait(&self) {
        let mut stage = self.stage.subscribe();
        loop {
            stage
                .wait_for(|stage| *stage == Stage::Queued)
                .await
                .map(drop)
                .ok();
            sleep(OFFER_PERIOD.mul_f64(1.0 + fastrand::f64())).await;
            let is_queued = *stage.borrow() == Stage::Queued;
            if is_queued && self.runner.wants_a_slot_back() {
                return;
            }
        }
    }
}

impl Listener for ModelListener {
    fn tell(&self, update: Update) -> BoxFuture<'_, ()> {
        let stage = match &update {
            Update::Progress(ModelProgress::Sent { .. }) => Some(Stage::Sent),
            Update::Progress(_) if *self.stage.borrow() == Stage::Starting => Some(Stage::Queued),
            Update::Progress(_) | Update::Retry(_) => Some(Stage::BetweenAttempts),
            Update::Text(_) | Update::Reasoning(_) => None,
        };
        Box::pin(async move {
            self.reporter.tell(update).await;
            if let Some(stage) = stage {
                self.stage.send_replace(stage);
            }
        })
    }
}
