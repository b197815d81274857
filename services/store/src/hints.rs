//! Nudges between replicas of the store, over `NOTIFY`.
//!
//! They are sent outside the write, because a notifying transaction serialises commits. Nothing
//! depends on them.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use tokio::sync::mpsc;

use crate::{Shared, job::Request};

const CHANNEL: &str = "retinue";

/// No hint is longer than 140 bytes, and PostgreSQL takes a payload of 8,000.
const HINTS_PER_NOTIFICATION: usize = 50;

/// Under a backlog every batch has a hint, and this keeps them from costing a statement each.
const MIN_INTERVAL: Duration = Duration::from_millis(2);

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Hint {
    /// There is news for a process that is not attached here.
    Run(String),
    /// This queue has tasks that no process attached here can take now.
    Queue(String),
}

/// Tells a store's own notifications from those of others.
fn signature(store: &Shared) -> String {
    format!("{:x}", store.replica)
}

pub(crate) async fn send(store: Arc<Shared>, mut hints: mpsc::Receiver<Hint>) {
    let mut received = Vec::new();
    while hints.recv_many(&mut received, usize::MAX).await > 0 {
        let lines =
            received
                .drain(..)
                .collect::<BTreeSet<_>>()
                .into_iter()
                .map(|hint| match hint {
                    Hint::Run(id) => format!("r{id}"),
                    Hint::Queue(name) => format!("q{name}"),
                });
        for chunk in lines.collect::<Vec<_>>().chunks(HINTS_PER_NOTIFICATION) {
            store
                .db
                .notify(
                    CHANNEL,
                    &format!("{}\n{}", signature(&store), chunk.join("\n")),
                )
                .await
                .ok();
        }
        tokio::time::sleep(MIN_INTERVAL).await;
    }
}

pub(crate) async fn receive(store: Arc<Shared>) {
    let own = signature(&store);
    loop {
        if let Ok(Some(mut listener)) = store.db.listen(CHANNEL).await {
            while let Ok(notification) = listener.recv().await {
                let mut lines = notification.payload().lines();
                if lines.next() == Some(&own) {
                    continue;
                }
                for line in lines {
                    let request = match line.split_at_checked(1) {
                        Some(("r", run_id)) => Request::Refresh(run_id.to_owned()),
                        Some(("q", queue)) => Request::Backlog(Some(queue.to_owned())),
                        _ => continue,
                    };
                    store.writer.send(request).await;
                }
            }
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}
