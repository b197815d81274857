//! The claims that this process holds, and the renewal of their leases.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use retinue_mesh::lock;
use retinue_model::{
    Assignment, Claim, ClaimNews, ClaimStatus, ClaimUpdate, Epoch, RunId, TaskNumber,
};
use tokio::{
    sync::{oneshot, watch},
    time::{Instant, MissedTickBehavior, timeout},
};

use crate::Shared;

/// Renewals per lease. Several can fail, each on another replica, before one is missed.
pub(crate) const RENEWALS: u32 = 4;

#[derive(Default)]
pub(crate) struct Claims(Mutex<BTreeMap<(RunId, TaskNumber), Holder>>);

struct Holder {
    epoch: Epoch,
    news: watch::Sender<ClaimUpdate>,
    finished: oneshot::Receiver<()>,
}

/// A driver's end of its claim. Dropping it stops the renewals.
pub(crate) struct Holding {
    runner: Arc<Shared>,
    pub claim: Claim,
    /// Only the latest update matters: it lists every unread signal, and an end is never
    /// overwritten.
    pub news: watch::Receiver<ClaimUpdate>,
    /// Ends when this process's driver of the task's previous claim has let go.
    pub predecessor: Option<oneshot::Receiver<()>>,
    /// The lease began after this.
    pub leases_began_after: Option<Instant>,
    _finished: oneshot::Sender<()>,
}

impl Holding {
    pub fn new(runner: Arc<Shared>, assignment: &Assignment) -> Self {
        let claim = assignment.claim.clone();
        let (sender, news) = watch::channel(ClaimStatus::Held.into());
        let (_finished, finished) = oneshot::channel();
        let holder = Holder {
            epoch: claim.epoch,
            news: sender,
            finished,
        };
        let previous = lock(&runner.claims.0).insert(key(&claim), holder);
        let predecessor = previous.map(|previous| {
            // A task that is claimed only to be closed must not leave its earlier calls running.
            let status = match assignment.stop {
                Some(_) => ClaimStatus::Cancelled,
                None => ClaimStatus::Lost,
            };
            previous.tell(status.into());
            previous.finished
        });
        Self {
            leases_began_after: runner.link.leases_began_after(),
            runner,
            claim,
            news,
            predecessor,
            _finished,
        }
    }
}

impl Drop for Holding {
    fn drop(&mut self) {
        let mut claims = lock(&self.runner.claims.0);
        let key = key(&self.claim);
        if claims
            .get(&key)
            .is_some_and(|holder| holder.epoch == self.claim.epoch)
        {
            claims.remove(&key);
        }
    }
}

impl Holder {
    fn tell(&self, update: ClaimUpdate) {
        if self.news.borrow().status == ClaimStatus::Held {
            self.news.send_replace(update);
        }
    }
}

impl Claims {
    pub fn count(&self) -> u32 {
        lock(&self.0).len() as u32
    }

    pub fn held(&self) -> Vec<Claim> {
        let claims = lock(&self.0);
        let held = claims.iter().map(|((run_id, task), holder)| Claim {
            run_id: run_id.clone(),
            task: *task,
            epoch: holder.epoch,
        });
        held.collect()
    }

    /// Hands the store's news to the driver that it concerns.
    pub fn pass_on(&self, ClaimNews { claim, update }: ClaimNews) {
        if let Some(holder) = lock(&self.0).get(&(claim.run_id, claim.task))
            && holder.epoch == claim.epoch
        {
            holder.tell(update);
        }
    }
}

fn key(claim: &Claim) -> (RunId, TaskNumber) {
    (claim.run_id.clone(), claim.task)
}

/// Renews by listing what is held, so a claim whose assignment never arrived runs out by itself.
pub(crate) async fn renew(runner: Arc<Shared>) {
    let mut ticks = tokio::time::interval(runner.resources.lease / RENEWALS);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        ticks.tick().await;
        runner.cache.purge();
        let claims = runner.claims.held();
        if !claims.is_empty() {
            // Not awaited here: a replica that has stalled must not hold up the next renewal,
            // which goes to another.
            tokio::spawn(renew_once(runner.clone(), claims));
        }
    }
}

async fn renew_once(runner: Arc<Shared>, claims: Vec<Claim>) {
    let tasks = claims.len();
    let renewal = runner.resources.store.renew(claims, runner.lease_ms());
    match timeout(runner.resources.lease, renewal).await {
        Ok(Ok(ended)) => {
            for news in ended {
                runner.claims.pass_on(news);
            }
        }
        Ok(Err(failure)) => tracing::warn!(tasks, "cannot renew leases: {}", failure.message),
        Err(_) => tracing::warn!(tasks, "cannot renew leases: the store did not answer"),
    }
}
