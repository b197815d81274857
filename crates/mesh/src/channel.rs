//! The way to one gRPC server: a connection, or a service in this process.

use std::{convert::Infallible, error::Error, time::Duration};

use http::{HeaderValue, Request, Response, header::AUTHORIZATION};
use secrecy::{ExposeSecret, SecretString};
use tonic::{
    Status,
    body::Body,
    transport::{Certificate, ClientTlsConfig, Endpoint},
};
use tower::{BoxError, Service, ServiceExt, util::BoxCloneSyncService};

use crate::{Gated, layers::Traced, web::root_cause};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const KEEPALIVE: Duration = Duration::from_secs(5);
const NOT_CONNECTED: &str = "no connection could be made";

/// A connection or an in-memory service; callers cannot tell which.
pub type Channel = BoxCloneSyncService<Request<Body>, Response<Body>, Status>;

/// What a client shows to a Retinue server, and whose certificates it believes.
#[derive(Clone, Default)]
pub struct Trust {
    /// The bearer token.
    pub token: Option<SecretString>,
    /// In place of the system's authorities.
    pub authority: Option<Certificate>,
}

/// A channel that connects when it is first used, and again after a failure.
pub fn connect(url: &str, trust: &Trust) -> Result<Channel, BoxError> {
    connect_as(url, None, trust)
}

/// `name` is what the certificate must have, if that is not the URL's host.
pub(crate) fn connect_as(
    url: &str,
    name: Option<&str>,
    trust: &Trust,
) -> Result<Channel, BoxError> {
    let endpoint = endpoint(url, name, trust.authority.clone())?;
    let channel = open(
        &endpoint
            .http2_keep_alive_interval(KEEPALIVE)
            .keep_alive_timeout(KEEPALIVE),
    );
    let Some(token) = &trust.token else {
        return Ok(channel);
    };
    let mut bearer = HeaderValue::try_from(format!("Bearer {}", token.expose_secret()))?;
    bearer.set_sensitive(true);
    Ok(Channel::new(channel.map_request(
        move |mut request: Request<Body>| {
            request.headers_mut().insert(AUTHORIZATION, bearer.clone());
            request
        },
    )))
}

/// A channel to a server that is not Retinue. Those hang up on clients that ping as often as the
/// mesh does.
pub fn connect_outside(url: &str) -> Result<Gated<Channel>, BoxError> {
    let channel = open(&endpoint(url, None, None)?);
    Ok(Gated::new(Channel::new(Traced(channel))))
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
    let endpoint = Endpoint::from_shared(url.to_owned())?.connect_timeout(CONNECT_TIMEOUT);
    if !url.starts_with("https:") {
        return Ok(endpoint);
    }
    let mut tls = match authority {
        Some(authority) => ClientTlsConfig::new().ca_certificate(authority),
        None => ClientTlsConfig::new().with_native_roots(),
    };
    if let Some(name) = name {
        tls = tls.domain_name(name);
    }
    Ok(endpoint.tls_config(tls)?)
}

fn open(endpoint: &Endpoint) -> Channel {
    Channel::new(
        endpoint
            .connect_lazy()
            .map_err(|error: tonic::transport::Error| {
                let mut causes = std::iter::successors(error.source(), |cause| (*cause).source());
                let was_refused = causes.any(|cause| cause.is::<tonic::ConnectError>());
                let what = if was_refused {
                    NOT_CONNECTED
                } else {
                    "the connection broke"
                };
                Status::unavailable(format!("{what}: {}", root_cause(&error)))
            }),
    )
}

/// A channel to a service in this process. Calls are encoded as on the wire, but touch no socket.
pub fn in_memory<S>(service: S) -> Channel
where
    S: Service<Request<Body>, Response = Response<Body>, Error = Infallible>,
    S: Clone + Send + Sync + 'static,
    S::Future: Send,
{
    Channel::new(service.map_err(|never| match never {}))
}
