//! The claims that this process holds, and the renewal of their leases.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
};

use retinue_mesh::{lock, rpc};
use retinue_proto::mesh::{Claim, RenewLeasesRequest, Standing, Verdict};
use tokio::{
    sync::{oneshot, watch},
    time::{Instant, MissedTickBehavior, timeout},
};

use crate::Shared;

/// Renewals per lease. Several can fail, each on another replica, before one is missed.
pub(crate) const RENEWALS: u32 = 4;

#[derive(Default)]
pub(crate) struct Claims(Mutex<HashMap<(String, u32), Holder>>);

struct Holder {
    epoch: u32,
    news: watch::Sender<Verdict>,
    finished: oneshot::Receiver<()>,
}

/// A driver's end of its claim. Dropping it gives the claim up.
pub(crate) struct Holding {
    runner: Arc<Shared>,
    pub claim: Claim,
    /// Only the latest verdict matters: it lists every unread signal, and an end is never
    /// overwritten.
    pub news: watch::Receiver<Verdict>,
    /// Ends when this process's driver of the task's previous claim has let go.
    pub predecessor: Option<oneshot::Receiver<()>>,
    /// The lease began after this.
    pub vouched_at: Option<Instant>,
    _finished: oneshot::Sender<()>,
}

impl Holding {
    /// `closing` says that the task is only claimed to be closed, so an earlier claim's calls must
    /// stop.
    pub fn new(runner: Arc<Shared>, claim: Claim, closing: bool) -> Self {
        let (sender, news) = watch::channel(Verdict {
            standing: Standing::Held.into(),
            ..Verdict::default()
        });
        let (_finished, finished) = oneshot::channel();
        let holder = Holder {
            epoch: claim.epoch,
            news: sender,
            finished,
        };
        let previous = lock(&runner.claims.0).insert((claim.run_id.clone(), claim.task), holder);
        let predecessor = previous.map(|previous| {
            let standing = if closing {
                Standing::Cancelled
            } else {
                Standing::Lost
            };
            previous.tell(Verdict {
                standing: standing.into(),
                ..Verdict::default()
            });
            previous.finished
        });
        Self {
            vouched_at: runner.link.vouched_at(),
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
        let key = (self.claim.run_id.clone(), self.claim.task);
        if claims
            .get(&key)
            .is_some_and(|holder| holder.epoch == self.claim.epoch)
        {
            claims.remove(&key);
        }
    }
}

impl Holder {
    fn tell(&self, verdict: Verdict) {
        if self.news.borrow().standing() == Standing::Held {
            self.news.send_replace(verdict);
        }
    }
}

impl Claims {
    pub fn held(&self) -> Vec<Claim> {
        let claim = |((run_id, task), holder): (&(String, u32), &Holder)| Claim {
            run_id: run_id.clone(),
            task: *task,
            epoch: holder.epoch,
        };
        lock(&self.0).iter().map(claim).collect()
    }

    /// Hands the store's news to the driver that it concerns.
    pub fn pass_on(&self, mut verdict: Verdict) {
        let Some(Claim {
            run_id,
            task,
            epoch,
        }) = verdict.claim.take()
        else {
            return;
        };
        if let Some(holder) = lock(&self.0)
            .get(&(run_id, task))
            .filter(|holder| holder.epoch == epoch)
        {
            holder.tell(verdict);
        }
    }
}

/// Renews by listing what is held, so a claim whose assignment never arrived runs out by itself.
pub(crate) async fn renew(runner: Arc<Shared>) {
    let period = runner.setting.lease / RENEWALS;
    let mut ticks = tokio::time::interval(period);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        ticks.tick().await;
        runner.memory.purge();
        let claims = runner.claims.held();
        if claims.is_empty() {
            continue;
        }
        let runner = runner.clone();
        // Not awaited here: a replica that has stalled must not hold up the next renewal, which
        // goes to another.
        tokio::spawn(async move {
            let renewal = rpc!(
                runner.setting.store,
                renew_leases,
                RenewLeasesRequest {
                    claims,
                    lease_ms: runner.lease_ms()
                }
            );
            if let Ok(Ok(reply)) = timeout(runner.setting.lease, renewal).await {
                reply
                    .ended
                    .into_iter()
                    .for_each(|verdict| runner.claims.pass_on(verdict));
            }
        });
    }
}
