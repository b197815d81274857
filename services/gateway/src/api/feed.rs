//! The feed of all runs. A listener reads from the store until it has caught up. From then on it
//! picks its own from what this gateway reads once for all of them.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures::stream::{self, BoxStream};
use retinue_mesh::{call, lock, spawn_core};
use retinue_proto::{
    Failure,
    api::{RunChange, WatchRunsRequest, WatchRunsResponse},
    mesh::{PlacedChange, ReadChangesRequest, ReadChangesResponse},
};
use tokio::{
    sync::broadcast,
    time::{Instant, sleep},
};

use super::checks;
use crate::Gateway;

/// A listener that falls further behind reads from the store again.
const PAGES_KEPT: usize = 64;

/// Under load, changes gather for this long between two reads.
const GATHER: Duration = Duration::from_millis(10);
const RETRY_AFTER: Duration = Duration::from_millis(500);

/// A listener whose runs are quiet gets a newer cursor this often, so that its own does not expire.
const CURSOR_PERIOD: Duration = Duration::from_secs(60);

/// The end of the feed, which is read for as long as anybody listens.
#[derive(Default)]
pub(crate) struct Tail(Mutex<Option<broadcast::Sender<Arc<Stretch>>>>);

/// Every change after a position, up to the end of a page.
struct Stretch {
    after: u64,
    page: ReadChangesResponse,
}

struct Listener {
    gateway: Gateway,
    tenant: String,
    filter: WatchRunsRequest,
    tail: broadcast::Receiver<Arc<Stretch>>,
    /// The position up to which every change has been looked at.
    position: u64,
    /// Whether the store may have changes after that which the tail will not bring.
    behind: bool,
    ready: VecDeque<WatchRunsResponse>,
    last_sent: Instant,
}

impl Gateway {
    /// Fails at once if the cursor cannot be used.
    pub(super) async fn watch_all(
        &self,
        tenant: String,
        filter: WatchRunsRequest,
    ) -> Result<BoxStream<'static, Result<WatchRunsResponse, Failure>>, Failure> {
        let after = position_in(&filter.cursor)?;
        let mut listener = Listener {
            gateway: self.clone(),
            tenant,
            filter,
            tail: self.follow_tail(),
            position: 0,
            behind: false,
            ready: VecDeque::new(),
            last_sent: Instant::now(),
        };
        let first = listener.read(after).await?;
        listener.position = after.unwrap_or(first.until);
        listener.send_cursor();
        listener.take_page(&first);
        let responses = stream::try_unfold(Box::new(listener), |mut listener| async {
            Ok(Some((listener.next().await?, listener)))
        });
        Ok(self.until_closing(responses))
    }

    fn follow_tail(&self) -> broadcast::Receiver<Arc<Stretch>> {
        let mut tail = lock(&self.0.tail.0);
        if let Some(sender) = &*tail {
            return sender.subscribe();
        }
        let (sender, receiver) = broadcast::channel(PAGES_KEPT);
        *tail = Some(sender.clone());
        spawn_core("the feed of all runs", self.clone().read_tail(sender));
        receiver
    }

    async fn read_tail(self, listeners: broadcast::Sender<Arc<Stretch>>) {
        let mut after = None;
        while lock(&self.0.tail.0)
            .take_if(|sender| sender.receiver_count() == 0)
            .is_none()
        {
            let request = ReadChangesRequest {
                after,
                wait: true,
                ..ReadChangesRequest::default()
            };
            match call(self.0.store.client().read_changes(request)).await {
                Ok(page) if Some(page.until) == after => {}
                Ok(page) => {
                    let stretch = Stretch {
                        after: after.unwrap_or(page.until),
                        page,
                    };
                    after = Some(stretch.page.until);
                    listeners.send(Arc::new(stretch)).ok();
                    sleep(GATHER).await;
                }
                // Listeners see the gap that this leaves, and fill it from the store.
                Err(_) => {
                    after = None;
                    sleep(RETRY_AFTER).await;
                }
            }
        }
    }
}

impl Listener {
    async fn next(&mut self) -> Result<WatchRunsResponse, Failure> {
        loop {
            if let Some(response) = self.ready.pop_front() {
                self.last_sent = Instant::now();
                return Ok(response);
            }
            if self.behind {
                match self.read(Some(self.position)).await {
                    Ok(page) => self.take_page(&page),
                    // The feed outlasts an outage of the store.
                    Err(failure) if failure.is_transient() => sleep(RETRY_AFTER).await,
                    Err(failure) => return Err(failure),
                }
                continue;
            }
            match self.tail.recv().await {
                Ok(stretch) if stretch.after <= self.position => self.take(&stretch.page),
                _ => self.behind = true,
            }
        }
    }

    fn read(
        &self,
        after: Option<u64>,
    ) -> impl Future<Output = Result<ReadChangesResponse, Failure>> + use<> {
        let mut store = self.gateway.0.store.client();
        let request = ReadChangesRequest {
            after,
            tenant: self.tenant.clone(),
            principal: self.filter.principal.clone(),
            wait: false,
        };
        async move { call(store.read_changes(request)).await }
    }

    /// For a page that this listener has read for itself.
    fn take_page(&mut self, page: &ReadChangesResponse) {
        self.take(page);
        self.behind = page.more;
    }

    fn take(&mut self, page: &ReadChangesResponse) {
        for placed in &page.changes {
            if placed.position > self.position && self.wants(placed) {
                self.ready.push_back(WatchRunsResponse {
                    cursor: placed.position.to_string(),
                    change: placed.change.clone(),
                });
            }
        }
        self.position = self.position.max(page.until);
        if self.ready.is_empty() && self.last_sent.elapsed() > CURSOR_PERIOD {
            self.send_cursor();
        }
    }

    fn wants(&self, placed: &PlacedChange) -> bool {
        let Some(RunChange {
            run: Some(run),
            deleted,
            ..
        }) = &placed.change
        else {
            return false;
        };
        let filter = &self.filter;
        let matches = |wanted: &str, found: &str| wanted.is_empty() || wanted == found;
        let may_see = placed.tenant == self.tenant && matches(&filter.principal, &run.principal);
        let is_chosen = matches(&filter.agent, &run.agent) && matches(&filter.user, &run.user);
        may_see && (is_chosen || *deleted)
    }

    fn send_cursor(&mut self) {
        self.ready.push_back(WatchRunsResponse {
            cursor: self.position.to_string(),
            change: None,
        });
    }
}

fn position_in(cursor: &str) -> Result<Option<u64>, Failure> {
    if cursor.is_empty() {
        return Ok(None);
    }
    let invalid = |_| checks::invalid("`cursor` must be as an earlier response gave it");
    cursor.parse().map(Some).map_err(invalid)
}
