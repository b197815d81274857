//! Following runs and inboxes at every replica of the store, over one stream to each.

use std::{
    collections::HashMap,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
    time::Duration,
};

use backon::BackoffBuilder;
use retinue_proto::{
    Failure,
    mesh::{
        FollowRequest, FollowResponse, Subject, Topic, follow_response::Kind,
        store_service_client::StoreServiceClient,
    },
};
use tokio::sync::{mpsc, watch};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tokio_util::task::AbortOnDropHandle;

use crate::{
    Backoff, Channel, Store, call, lock,
    peer::{Client, Replicas},
    spawn_core,
};

/// A subscriber that falls further behind loses news and is told to read again.
const BACKLOG: usize = 1024;
const BACKLOG_BYTES: usize = 1 << 20;

/// This process's subscriptions, and its streams to the replicas of the store.
#[derive(Clone)]
pub struct Feed(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    topics: HashMap<Topic, Vec<Subscriber>>,
    /// Requests are as many as subscriptions, which bounds these.
    upstreams: Vec<mpsc::UnboundedSender<FollowRequest>>,
}

#[derive(Clone)]
struct Subscriber {
    news: mpsc::Sender<Box<(Kind, usize)>>,
    lag: Arc<Lag>,
}

#[derive(Default)]
struct Lag {
    bytes: AtomicUsize,
    missed: AtomicBool,
}

/// News of one topic. It is a hint to be checked against the store, never the only copy.
pub struct Subscription {
    feed: Feed,
    topic: Topic,
    news: mpsc::Receiver<Box<(Kind, usize)>>,
    lag: Arc<Lag>,
}

impl Feed {
    /// Starts following every replica.
    pub fn new(store: &Store) -> Self {
        let feed = Self(Arc::default());
        spawn_core("the feed", feed.clone().follow_all(store.replicas()));
        feed
    }

    async fn follow_all(self, mut replicas: watch::Receiver<Replicas>) {
        let mut streams = HashMap::new();
        loop {
            let current = replicas.borrow_and_update().clone();
            streams.retain(|address, _| current.contains_key(address));
            for (address, channel) in current {
                streams.entry(address).or_insert_with(|| {
                    let follow = self.clone().follow(Client::over(channel));
                    AbortOnDropHandle::new(spawn_core("a follower of the store", follow))
                });
            }
            if replicas.changed().await.is_err() {
                return std::future::pending().await;
            }
        }
    }

    /// Whether any replica of the store is within reach.
    pub fn is_connected(&self) -> bool {
        lock(&self.0)
            .upstreams
            .iter()
            .any(|upstream| !upstream.is_closed())
    }

    /// `key` is a run's id, or for an inbox the tenant.
    pub fn subscribe(&self, subject: Subject, key: &str) -> Subscription {
        let topic = Topic {
            subject: subject.into(),
            key: key.to_owned(),
        };
        let (sender, news) = mpsc::channel(BACKLOG);
        let lag = Arc::<Lag>::default();
        let mut state = lock(&self.0);
        if !state.topics.contains_key(&topic) {
            state.request(&FollowRequest {
                topic: Some(topic.clone()),
                stop: false,
            });
        }
        state
            .topics
            .entry(topic.clone())
            .or_default()
            .push(Subscriber {
                news: sender,
                lag: lag.clone(),
            });
        Subscription {
            feed: self.clone(),
            topic,
            news,
            lag,
        }
    }

    async fn follow(self, mut client: StoreServiceClient<Channel>) {
        let mut last_complaint = None;
        for delay in Backoff::QUICK.build() {
            let complaint = self.follow_once(&mut client).await.err();
            if let Some(failure) = &complaint
                && complaint != last_complaint
            {
                tracing::warn!("cannot follow a store: {}", failure.message);
            }
            last_complaint = complaint;
            tokio::time::sleep(delay).await;
        }
    }

    /// Returns when the stream ends.
    async fn follow_once(&self, client: &mut StoreServiceClient<Channel>) -> Result<(), Failure> {
        let (upstream, requests) = mpsc::unbounded_channel();
        let mut responses = call(client.follow(UnboundedReceiverStream::new(requests))).await?;
        lock(&self.0).connect(upstream.clone());
        while let Ok(Some(response)) = responses.message().await {
            if let FollowResponse {
                topic: Some(topic),
                kind: Some(kind),
            } = response
            {
                lock(&self.0).deliver(&topic, kind);
            }
        }
        // The replica may have died between a commit and telling of it.
        let mut state = lock(&self.0);
        state
            .upstreams
            .retain(|other| !other.same_channel(&upstream));
        state.ask_all_to_reread();
        Ok(())
    }
}

impl State {
    fn request(&mut self, request: &FollowRequest) {
        crate::metrics::count_request();
        self.upstreams
            .retain(|upstream| upstream.send(request.clone()).is_ok());
    }

    fn connect(&mut self, upstream: mpsc::UnboundedSender<FollowRequest>) {
        for topic in self.topics.keys() {
            upstream
                .send(FollowRequest {
                    topic: Some(topic.clone()),
                    stop: false,
                })
                .ok();
        }
        self.upstreams.retain(|upstream| !upstream.is_closed());
        self.upstreams.push(upstream);
        self.ask_all_to_reread();
    }

    fn ask_all_to_reread(&self) {
        for subscriber in self.topics.values().flatten() {
            subscriber.send(Kind::Reread(true));
        }
    }

    fn deliver(&self, topic: &Topic, kind: Kind) {
        let subscribers = self.topics.get(topic).map_or(&[][..], Vec::as_slice);
        // The last copy is the original, and there is mostly only one.
        let copies = std::iter::repeat_n(kind, subscribers.len());
        for (subscriber, kind) in subscribers.iter().zip(copies) {
            subscriber.send(kind);
        }
    }
}

impl Subscriber {
    fn send(&self, kind: Kind) {
        let size = kind.encoded_len();
        let has_room = self.lag.bytes.fetch_add(size, Ordering::Relaxed) < BACKLOG_BYTES;
        if !has_room || self.news.try_send(Box::new((kind, size))).is_err() {
            self.lag.bytes.fetch_sub(size, Ordering::Relaxed);
            self.lag.missed.store(true, Ordering::Relaxed);
        }
    }
}

impl Subscription {
    /// The next news. After `patience` without any it says to read again, in case a replica is out
    /// of reach.
    pub async fn next(&mut self, patience: Duration) -> Kind {
        if self.news.is_empty() && self.lag.missed.swap(false, Ordering::Relaxed) {
            return Kind::Reread(true);
        }
        let Ok(Some(news)) = tokio::time::timeout(patience, self.news.recv()).await else {
            return Kind::Reread(true);
        };
        self.lag.bytes.fetch_sub(news.1, Ordering::Relaxed);
        news.0
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        let mut state = lock(&self.feed.0);
        let Some(subscribers) = state.topics.get_mut(&self.topic) else {
            return;
        };
        subscribers.retain(|subscriber| !Arc::ptr_eq(&subscriber.lag, &self.lag));
        if subscribers.is_empty() {
            state.topics.remove(&self.topic);
            state.request(&FollowRequest {
                topic: Some(self.topic.clone()),
                stop: true,
            });
        }
    }
}
