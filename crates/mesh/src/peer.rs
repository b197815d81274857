//! Calling another service, in this process or on any of its replicas.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    marker::PhantomData,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use retinue_proto::{
    Code, Failure,
    mesh::{
        orchestrator_service_client::OrchestratorServiceClient,
        review_service_client::ReviewServiceClient, store_service_client::StoreServiceClient,
    },
};
use tokio::sync::watch;
use tonic::Status;
use tower::ServiceExt;
use url::Url;

use crate::{
    Channel, Trust,
    channel::connect_as,
    format,
    layers::{Reply, with_retries},
    metrics, spawn_core,
    web::root_cause,
};

/// The store service.
pub type Store = Peer<StoreServiceClient<Channel>>;
/// The orchestrator service.
pub type Orchestrator = Peer<OrchestratorServiceClient<Channel>>;
/// The approvals service.
pub type Approvals = Peer<ReviewServiceClient<Channel>>;

/// By address.
pub(crate) type Replicas = BTreeMap<String, Channel>;

const RESOLVE_PERIOD: Duration = Duration::from_secs(5);

/// A generated client of one of the mesh's services.
pub trait Client {
    /// The service's name, for messages.
    const SERVICE: &str;

    /// The gateway and the runners bound what enters the mesh, so it accepts a reply of any size.
    fn over(channel: Channel) -> Self;
}

macro_rules! impl_client {
    ($client:ident, $service:literal) => {
        impl Client for $client<Channel> {
            const SERVICE: &str = $service;

            fn over(channel: Channel) -> Self {
                Self::new(channel).max_decoding_message_size(usize::MAX)
            }
        }
    };
}

impl_client!(StoreServiceClient, "store");
impl_client!(OrchestratorServiceClient, "orchestrator");
impl_client!(ReviewServiceClient, "approvals");

/// The replicas of one service.
#[derive(Clone)]
pub struct Peer<C> {
    shared: Arc<Shared>,
    client: PhantomData<fn() -> C>,
}

struct Shared {
    replicas: watch::Receiver<Replicas>,
    unary: Channel,
    streaming: Channel,
}

impl<C: Client> Peer<C> {
    /// A service in this process.
    pub fn local(channel: Channel) -> Self {
        let (_, replicas) = watch::channel(Replicas::from([(String::new(), channel)]));
        Self::new(replicas)
    }

    /// Every address that the URLs resolve to, now and as that changes.
    pub fn remote(urls: Vec<Url>, trust: Trust) -> Self {
        let (found, replicas) = watch::channel(Replicas::new());
        spawn_core("the resolver of peers", keep_resolving(urls, trust, found));
        Self::new(replicas)
    }

    fn new(replicas: watch::Receiver<Replicas>) -> Self {
        let any_replica = round_robin(replicas.clone());
        let shared = Shared {
            replicas,
            unary: with_retries(C::SERVICE, any_replica.clone(), Reply::Whole),
            streaming: with_retries(C::SERVICE, any_replica, Reply::Opening),
        };
        Self {
            shared: Arc::new(shared),
            client: PhantomData,
        }
    }

    /// For unary calls. After a transient failure, each is tried again on the next replica.
    pub fn client(&self) -> C {
        C::over(self.shared.unary.clone())
    }

    /// The same for calls whose reply is a stream. Only its opening is tried again.
    pub fn streaming_client(&self) -> C {
        C::over(self.shared.streaming.clone())
    }

    /// The replica for a long-lived stream, after passing over `skip`. Each `key` has an order of
    /// its own, in which a new replica displaces only its fair share of first choices.
    pub fn preferred(&self, key: u64, skip: usize) -> Result<(String, C), Failure> {
        let replicas = self.shared.replicas.borrow();
        let mut ranked: Vec<_> = replicas.iter().collect();
        ranked.sort_by_cached_key(|(address, _)| {
            BuildHasherDefault::<DefaultHasher>::default().hash_one((key, address))
        });
        let (address, channel) = ranked
            .into_iter()
            .cycle()
            .nth(skip)
            .ok_or_else(no_address)?;
        Ok((address.clone(), C::over(channel.clone())))
    }

    /// Waits until the set of replicas has changed so that `key` prefers another to `address`.
    pub async fn until_not_preferred(&self, key: u64, address: &str) {
        let mut replicas = self.replicas();
        replicas.mark_unchanged();
        while replicas.changed().await.is_ok() {
            if self
                .preferred(key, 0)
                .is_ok_and(|(first, _)| first != address)
            {
                return;
            }
        }
        std::future::pending().await
    }

    pub(crate) fn replicas(&self) -> watch::Receiver<Replicas> {
        self.shared.replicas.clone()
    }
}

fn round_robin(replicas: watch::Receiver<Replicas>) -> Channel {
    // Processes start at different replicas, so that their calls spread out.
    let shared = Arc::new((replicas, AtomicUsize::new(fastrand::usize(..))));
    Channel::new(tower::service_fn(move |request| {
        metrics::count_request();
        let (replicas, turn) = &*shared;
        let replicas = replicas.borrow();
        let index = turn
            .fetch_add(1, Ordering::Relaxed)
            .checked_rem(replicas.len());
        let replica = index
            .and_then(|index| replicas.values().nth(index))
            .cloned();
        async move { replica.ok_or_else(no_address)?.oneshot(request).await }
    }))
}

fn no_address() -> Failure {
    Code::Unavailable.because("its name resolves to no address")
}

async fn keep_resolving(urls: Vec<Url>, trust: Trust, replicas: watch::Sender<Replicas>) {
    while !replicas.is_closed() {
        let addresses = resolve(&urls).await;
        // When DNS fails, the replicas that were known are a better guess than none.
        if !addresses.is_empty() {
            replicas.send_if_modified(|known| update(known, addresses, &trust));
        }
        let has_none = replicas.borrow().is_empty();
        tokio::time::sleep(if has_none {
            RESOLVE_PERIOD / 10
        } else {
            RESOLVE_PERIOD
        })
        .await;
    }
}

/// Each address as a URL, with the name that its certificate must have.
async fn resolve(urls: &[Url]) -> BTreeMap<String, String> {
    let mut addresses = BTreeMap::new();
    for url in urls {
        let (Some(host), Some(port)) = (url.host_str(), url.port_or_known_default()) else {
            continue;
        };
        let name = host.trim_matches(['[', ']']);
        for address in tokio::net::lookup_host((name, port))
            .await
            .into_iter()
            .flatten()
        {
            addresses.insert(format!("{}://{address}", url.scheme()), name.to_owned());
        }
    }
    addresses
}

/// Returns whether anything changed.
fn update(known: &mut Replicas, addresses: BTreeMap<String, String>, trust: &Trust) -> bool {
    let before: Vec<_> = known.keys().cloned().collect();
    known.retain(|address, _| addresses.contains_key(address));
    for (address, name) in addresses {
        let Entry::Vacant(place) = known.entry(address) else {
            continue;
        };
        match connect_as(place.key(), Some(&name), trust) {
            Ok(channel) => {
                let channel = channel.map_request(format::ask_for_current).map_result(
                    |response: Result<_, Status>| response.and_then(format::require_current),
                );
                place.insert(Channel::new(channel));
            }
            Err(error) => tracing::warn!("cannot use {}: {}", place.key(), root_cause(&*error)),
        }
    }
    let has_changed = !known.keys().eq(&before);
    if has_changed {
        let replicas = Vec::from_iter(known.keys());
        tracing::debug!(?replicas, "a service's replicas have changed");
    }
    has_changed
}
