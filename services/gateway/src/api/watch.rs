//! A run's events in order and without gaps, from pushes where they fit and from the log where they
//! do not.

use std::{collections::VecDeque, time::Duration};

use futures::stream::{self, BoxStream};
use retinue_mesh::{Subscription, call};
use retinue_proto::{
    Failure,
    api::{Event, event},
    mesh::{LiveDelta, ReadEventsRequest, Subject, follow_response::Kind},
};

use super::{runs::Launched, texts::Texts};
use crate::{Gateway, identity::Reader};

/// Pushes are only lost with a replica that this gateway cannot reach, so the log is read again
/// seldom.
pub(super) const REREAD_AFTER: Duration = Duration::from_secs(5);

pub(super) type Events = BoxStream<'static, Result<Event, Failure>>;

struct Watcher {
    gateway: Gateway,
    reader: Reader,
    run_id: String,
    news: Subscription,
    /// The number of the last stored event that was taken.
    cursor: u32,
    /// Whether the log may hold events past the cursor that no push will bring.
    behind: bool,
    /// A delta that came before the events that it follows.
    early_delta: Option<Box<LiveDelta>>,
    texts: Texts,
    ready: VecDeque<Event>,
    done: bool,
}

impl Gateway {
    /// Fails at once if the reader finds no such run.
    pub(super) async fn watch(
        &self,
        reader: Reader,
        run_id: String,
        after_event: u32,
    ) -> Result<Events, Failure> {
        let news = self.0.feed.subscribe(Subject::Events, &run_id);
        let mut watcher = Watcher {
            cursor: after_event,
            ..Watcher::new(self, reader, run_id, news)
        };
        watcher.read().await?;
        Ok(watcher.into_stream())
    }

    pub(super) fn watch_launched(
        &self,
        Launched {
            reader,
            run,
            news,
            is_new,
        }: Launched,
    ) -> Events {
        Watcher {
            behind: !is_new,
            ..Watcher::new(self, reader, run.id, news)
        }
        .into_stream()
    }
}

impl Watcher {
    fn new(gateway: &Gateway, reader: Reader, run_id: String, news: Subscription) -> Self {
        Self {
            gateway: gateway.clone(),
            reader,
            run_id,
            news,
            cursor: 0,
            behind: false,
            early_delta: None,
            texts: Texts::default(),
            ready: VecDeque::new(),
            done: false,
        }
    }

    fn into_stream(self) -> Events {
        let gateway = self.gateway.clone();
        gateway.until_closing(stream::try_unfold(Box::new(self), |mut watcher| async {
            Ok(watcher.next().await?.map(|event| (event, watcher)))
        }))
    }

    async fn next(&mut self) -> Result<Option<Event>, Failure> {
        while self.ready.is_empty() && !self.done {
            if self.behind {
                // Runs outlast an outage of the store, and so do their streams.
                Box::pin(self.read()).await.or_else(|failure| {
                    if failure.is_transient() {
                        Ok(())
                    } else {
                        Err(failure)
                    }
                })?;
            } else if let Some(delta) = self.early_delta.take() {
                self.ready.extend(self.texts.admit(*delta));
            } else {
                match self.news.next(REREAD_AFTER).await {
                    Kind::Events(batch) => self.take(batch.events),
                    Kind::Delta(delta) => {
                        self.behind = delta.after_event > self.cursor;
                        self.early_delta = Some(delta);
                    }
                    _ => self.behind = true,
                }
            }
        }
        Ok(self.ready.pop_front())
    }

    async fn read(&mut self) -> Result<(), Failure> {
        let request = ReadEventsRequest {
            tenant: self.reader.tenant.clone(),
            viewer: self.reader.viewer.clone(),
            run_id: self.run_id.clone(),
            after_event: self.cursor,
            include_erased: false,
        };
        let page = call(self.gateway.0.store.client().read_events(request)).await?;
        self.take(page.events);
        self.behind = self.cursor < page.last_event;
        self.done |= page.done && !self.behind;
        Ok(())
    }

    fn take(&mut self, events: Vec<Event>) {
        for event in events {
            if event.number > self.cursor.saturating_add(1) {
                self.behind = true;
                return;
            }
            self.done |= matches!(event.kind, Some(event::Kind::RunDone(_)));
            if event.number > self.cursor {
                self.cursor = event.number;
                self.ready.extend(self.texts.follow(&event));
                self.ready.push_back(event);
            }
        }
    }
}
