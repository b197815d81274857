//! Calling another service, in this process or on any of its replicas.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    convert::Infallible,
    error::Error,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use http::{HeaderValue, Request, Response, header::AUTHORIZATION};
use retinue_proto::{
    Code, Failure,
    mesh::{
        orchestrator_service_client::OrchestratorServiceClient,
        review_service_client::ReviewServiceClient, store_service_client::StoreServiceClient,
    },
};
use secrecy::{ExposeSecret, SecretString};
use tokio::{sync::watch, time::Instant};
use tonic::{
    Status,
    body::Body,
    transport::{Certificate, ClientTlsConfig, Endpoint},
};
use tower::{BoxError, Service, ServiceExt, util::BoxCloneSyncService};
use url::Url;

use crate::{format, spawn_core};

/// A connection or an in-memory service; callers cannot tell which.
pub type Channel = BoxCloneSyncService<Request<Body>, Response<Body>, Status>;

pub type Store = Peer<StoreServiceClient<Channel>>;
pub type Orchestrator = Peer<OrchestratorServiceClient<Channel>>;
pub type Approvals = Peer<ReviewServiceClient<Channel>>;

/// How long a call keeps trying replicas. It covers a restart without leaving a caller hanging.
const PATIENCE: Duration = Duration::from_secs(5);
const CALL_TIMEOUT: Duration = Duration::from_secs(30);
const RESOLVE_PERIOD: Duration = Duration::from_secs(5);
const KEEPALIVE: Duration = Duration::from_secs(5);
const NOT_CONNECTED: &str = "no connection could be made";

/// Calls `$method` on a peer, trying again elsewhere after a transient failure.
#[macro_export]
macro_rules! rpc {
    ($peer:expr, $method:ident, $request:expr) => {{
        let request = $request;
        $peer.call(move |mut client| {
            let request = Clone::clone(&request);
            async move { client.$method(request).await }
        })
    }};
}

pub trait Client: Clone + Send + Sync + 'static {
    const SERVICE: &str;

    fn over(channel: Channel) -> Self;
}

macro_rules! clients {
    ($($client:ident $service:literal,)*) => {
        $(impl Client for $client<Channel> {
            const SERVICE: &str = $service;

            /// The gateway and the runners bound what enters the mesh; inside, nothing accepted may
            /// be refused.
            fn over(channel: Channel) -> Self {
                Self::new(channel).max_decoding_message_size(usize::MAX)
            }
        })*
    };
}

clients! { StoreServiceClient "store", OrchestratorServiceClient "orchestrator", ReviewServiceClient "approvals", }

/// The replicas of one service, by address.
#[derive(Clone)]
pub struct Peer<C> {
    replicas: watch::Receiver<BTreeMap<String, C>>,
    turn: Arc<AtomicUsize>,
}

impl<C: Client> Peer<C> {
    /// A service in this process.
    pub fn local(channel: Channel) -> Self {
        Self {
            replicas: watch::channel([(String::new(), C::over(channel))].into()).1,
            turn: Arc::default(),
        }
    }

    /// Every address that the URLs resolve to, now and as that changes.
    pub fn remote(urls: Vec<Url>, trust: Trust) -> Self {
        let (replicas, receiver) = watch::channel(BTreeMap::new());
        spawn_core("the resolver of peers", async move {
            while !replicas.is_closed() {
                let addresses = resolve(&urls).await;
                // When DNS fails, the replicas that were known are a better guess than none.
                replicas.send_if_modified(|known| {
                    !addresses.is_empty() && update(known, addresses, &trust)
                });
                let found = !replicas.borrow().is_empty();
                tokio::time::sleep(if found {
                    RESOLVE_PERIOD
                } else {
                    RESOLVE_PERIOD / 10
                })
                .await;
            }
        });
        // Processes start at different replicas, so that their calls spread out.
        Self {
            replicas: receiver,
            turn: Arc::new(fastrand::usize(..).into()),
        }
    }

    /// The next replica in turn.
    fn pick(&self) -> Result<C, Failure> {
        let replicas = self.replicas.borrow();
        let index = self
            .turn
            .fetch_add(1, Ordering::Relaxed)
            .checked_rem(replicas.len());
        let replica = index
            .and_then(|index| replicas.values().nth(index))
            .cloned();
        replica.ok_or_else(no_address)
    }

    /// The replica for a long-lived stream, after passing over `skip`. Each `key` has an order of
    /// its own, in which a new replica displaces only its fair share of first choices.
    pub fn preferred(&self, key: u64, skip: usize) -> Result<(String, C), Failure> {
        let replicas = self.replicas.borrow();
        let mut ranked: Vec<_> = replicas.iter().collect();
        ranked.sort_by_cached_key(|(address, _)| {
            BuildHasherDefault::<DefaultHasher>::default().hash_one((key, address))
        });
        let chosen = skip.checked_rem(ranked.len()).map(|index| ranked[index]);
        chosen
            .map(|(address, client)| (address.clone(), client.clone()))
            .ok_or_else(no_address)
    }

    /// Waits until the set of replicas has changed so that `key` prefers another to `address`.
    pub async fn until_not_preferred(&self, key: u64, address: &str) {
        let mut replicas = self.replicas.clone();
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

    pub(crate) fn replicas(&self) -> watch::Receiver<BTreeMap<String, C>> {
        self.replicas.clone()
    }

    /// Prefer [`rpc!`]. Every call between services is safe to repeat.
    pub async fn call<T, F>(&self, attempt: impl Fn(C) -> F) -> Result<T, Failure>
    where
        F: Future<Output = Result<tonic::Response<T>, Status>>,
    {
        let give_up = Instant::now() + PATIENCE;
        let mut pause = Duration::from_millis(5);
        loop {
            crate::metrics::count_request();
            let failure = match self.pick() {
                // Boxed, or every future that may make a call would be as large as one that does.
                Ok(client) => {
                    match Box::pin(tokio::time::timeout(CALL_TIMEOUT, attempt(client))).await {
                        Ok(Ok(response)) => return Ok(response.into_inner()),
                        Ok(Err(status)) => status.into(),
                        Err(_) => Code::Unavailable.because("no answer in time"),
                    }
                }
                Err(failure) => failure,
            };
            if !failure.is_transient() {
                return Err(failure);
            }
            if Instant::now() + pause > give_up {
                return Err(failure.code.because(format!(
                    "the {} service is unavailable: {}",
                    C::SERVICE,
                    failure.message
                )));
            }
            tokio::time::sleep(pause).await;
            pause = (pause * 2).min(Duration::from_millis(250));
        }
    }
}

fn no_address() -> Failure {
    Code::Unavailable.because("its name resolves to no address")
}

/// Each address as a URL, with the name that its certificate must have.
async fn resolve(urls: &[Url]) -> BTreeMap<String, String> {
    let mut addresses = BTreeMap::new();
    for url in urls {
        let (host, port) = (
            url.host_str().unwrap_or_default(),
            url.port_or_known_default().unwrap_or_default(),
        );
        let found = tokio::net::lookup_host(format!("{host}:{port}"))
            .await
            .into_iter()
            .flatten();
        addresses.extend(found.map(|address| {
            (
                format!("{}://{address}", url.scheme()),
                host.trim_matches(['[', ']']).to_owned(),
            )
        }));
    }
    addresses
}

/// Returns whether anything changed.
fn update<C: Client>(
    known: &mut BTreeMap<String, C>,
    addresses: BTreeMap<String, String>,
    trust: &Trust,
) -> bool {
    let before: Vec<_> = known.keys().cloned().collect();
    known.retain(|address, _| addresses.contains_key(address));
    for (address, name) in addresses {
        if let Entry::Vacant(place) = known.entry(address) {
            match connect_as(place.key(), Some(&name), trust) {
                Ok(channel) => {
                    let channel = channel.map_request(format::ask_for_current).map_result(
                        |response: Result<_, Status>| response.and_then(format::require_current),
                    );
                    place.insert(C::over(Channel::new(channel)));
                }
                Err(error) => tracing::warn!(
                    "cannot use {}: {}",
                    place.key(),
                    crate::web::root_cause(&*error)
                ),
            }
        }
    }
    !known.keys().eq(&before)
}

/// What a client shows to a Retinue server, and whose certificates it believes.
#[derive(Clone, Default)]
pub struct Trust {
    pub token: Option<SecretString>,
    /// In place of the system's authorities.
    pub authority: Option<Certificate>,
}

/// A channel that connects when it is first used, and again after a failure.
pub fn connect(url: &str, trust: &Trust) -> Result<Channel, BoxError> {
    connect_as(url, None, trust)
}

fn connect_as(url: &str, name: Option<&str>, trust: &Trust) -> Result<Channel, BoxError> {
    let endpoint = endpoint(url, name, trust.authority.clone())?;
    open(
        endpoint
            .http2_keep_alive_interval(KEEPALIVE)
            .keep_alive_timeout(KEEPALIVE),
        trust.token.as_ref(),
    )
}

/// The same, to a server that is not Retinue. Those hang up on clients that ping as often as the
/// mesh does.
pub fn connect_outside(url: &str) -> Result<Channel, BoxError> {
    open(endpoint(url, None, None)?, None)
}

/// Whether a call failed before any of it was sent.
pub fn never_connected(status: &Status) -> bool {
    status.code() == tonic::Code::Unavailable && status.message().starts_with(NOT_CONNECTED)
}

fn endpoint(
    url: &str,
    name: Option<&str>,
    authority: Option<Certificate>,
) -> Result<Endpoint, BoxError> {
    let endpoint = Endpoint::from_shared(url.to_owned())?.connect_timeout(Duration::from_secs(2));
    if !url.starts_with("https:") {
        return Ok(endpoint);
    }
    let tls = authority.map_or_else(
        || ClientTlsConfig::new().with_native_roots(),
        |authority| ClientTlsConfig::new().ca_certificate(authority),
    );
    Ok(endpoint.tls_config(name.into_iter().fold(tls, ClientTlsConfig::domain_name))?)
}

fn open(endpoint: Endpoint, token: Option<&SecretString>) -> Result<Channel, BoxError> {
    let mut bearer = token
        .map(|token| HeaderValue::try_from(format!("Bearer {}", token.expose_secret())))
        .transpose()?;
    bearer
        .iter_mut()
        .for_each(|value| value.set_sensitive(true));
    let authorize = move |mut request: Request<Body>| {
        request
            .headers_mut()
            .extend(bearer.clone().map(|value| (AUTHORIZATION, value)));
        request
    };
    let unavailable = |error: tonic::transport::Error| {
        let mut causes = std::iter::successors(error.source(), |cause| (*cause).source());
        let what = if causes.any(|cause| cause.is::<tonic::ConnectError>()) {
            NOT_CONNECTED
        } else {
            "the connection broke"
        };
        Status::unavailable(format!("{what}: {}", crate::web::root_cause(&error)))
    };
    Ok(Channel::new(
        endpoint
            .connect_lazy()
            .map_request(authorize)
            .map_err(unavailable),
    ))
}

/// A channel to a service in this process. Calls are encoded as on the wire, but touch no socket.
pub fn in_memory<S>(service: S) -> Channel
where
    S: Service<Request<Body>, Response = Response<Body>, Error = Infallible>
        + Clone
        + Send
        + Sync
        + 'static,
    S::Future: Send,
{
    Channel::new(service.map_err(|never| match never {}))
}
