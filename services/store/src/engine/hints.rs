//! Hints between replicas of the store, through their database.
//!
//! They are sent outside the write, because a notifying transaction serialises commits. One that is
//! lost only costs time: renewals and sweeps find the same news.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use backon::Retryable;
use futures::StreamExt;
use retinue_mesh::Backoff;
use retinue_model::{Queue, RunId};
use tokio::sync::mpsc;

use super::{Engine, requests::Request};

/// No hint is longer than 190 bytes, and PostgreSQL takes a payload of 8,000.
const HINTS_PER_NOTIFICATION: usize = 40;

/// Under a backlog every batch has a hint, and this keeps them from costing a statement each.
const MIN_INTERVAL: Duration = Duration::from_millis(2);

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Hint {
    /// There is news for a process that is not attached here.
    Run(RunId),
    /// The run has tasks in this queue that no process attached here can take now.
    Runnable(RunId, Queue),
}

impl Hint {
    fn line(&self) -> String {
        match self {
            Self::Run(id) => format!("r{id}"),
            Self::Runnable(id, queue) => format!("t{id} {}", queue.as_str()),
        }
    }

    fn parse(line: &str) -> Option<Self> {
        match line.split_at_checked(1)? {
            ("r", id) => Some(Self::Run(RunId::new(id))),
            ("t", rest) => {
                let (id, queue) = rest.split_once(' ')?;
                Some(Self::Runnable(RunId::new(id), Queue::new(queue)))
            }
            _ => None,
        }
    }
}

pub(super) async fn exchange(engine: Arc<Engine>, outgoing: mpsc::Receiver<Hint>) {
    // The first line of a notification, by which a store tells its own from those of others.
    let signature = format!("{:x}", fastrand::u64(..));
    futures::join!(
        send(&engine, &signature, outgoing),
        receive(&engine, &signature)
    );
}

async fn send(engine: &Engine, signature: &str, mut hints: mpsc::Receiver<Hint>) {
    let mut received = Vec::new();
    while hints.recv_many(&mut received, usize::MAX).await > 0 {
        let distinct: BTreeSet<_> = received.drain(..).collect();
        let lines: Vec<_> = distinct.iter().map(Hint::line).collect();
        for chunk in lines.chunks(HINTS_PER_NOTIFICATION) {
            engine
                .storage
                .notify(&format!("{signature}\n{}", chunk.join("\n")))
                .await
                .ok();
        }
        tokio::time::sleep(MIN_INTERVAL).await;
    }
}

async fn receive(engine: &Engine, signature: &str) {
    let listen = || engine.storage.listen();
    while let Ok(mut notifications) = listen.retry(Backoff::SLOW).await {
        while let Some(payload) = notifications.next().await {
            let mut lines = payload.lines();
            if lines.next() == Some(signature) {
                continue;
            }
            for hint in lines.filter_map(Hint::parse) {
                let request = match hint {
                    Hint::Run(run_id) => Request::Refresh(run_id),
                    Hint::Runnable(run_id, queue) => Request::Runnable(run_id, queue),
                };
                engine.send(request).await;
            }
        }
    }
}
