//! Checks on a request before any service sees it.

use std::{net::IpAddr, sync::Arc};

use aws_lc_rs::{constant_time, digest};
use axum::{Router, extract::Request, middleware::Next, response::Response};
use http::{
    HeaderMap, Uri, Version,
    header::{AUTHORIZATION, HOST, ORIGIN},
    uri::Authority,
};
use retinue_proto::{Code, Failure};
use secrecy::{ExposeSecret, SecretString};
use tonic::Status;

/// A secret that callers must present. Digests are compared, so that timing tells nothing, not even
/// a length.
#[derive(Clone)]
pub struct Credential(digest::Digest);

impl Credential {
    /// Keeps only the secret's digest.
    pub fn new(secret: &SecretString) -> Self {
        Self::of(secret.expose_secret())
    }

    fn of(text: &str) -> Self {
        Self(digest::digest(&digest::SHA256, text.as_bytes()))
    }

    /// The bearer token of a request, if it has one.
    pub fn presented(headers: &HeaderMap) -> Option<Self> {
        bearer(headers).map(Self::of)
    }

    /// Whether a request has this one as its bearer token.
    pub fn is_presented(&self, headers: &HeaderMap) -> bool {
        Self::presented(headers).is_some_and(|given| given.matches(self))
    }

    /// Compares in constant time.
    pub fn matches(&self, other: &Self) -> bool {
        constant_time::verify_slices_are_equal(self.0.as_ref(), other.0.as_ref()).is_ok()
    }
}

/// The token in a request's `Authorization: Bearer` header.
pub fn bearer(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| token.trim())
}

/// Keeps web pages away from a port that asks for no credential: by their origin, or by a name of
/// theirs that was pointed at this machine.
pub fn require_local(version: Version, uri: &Uri, headers: &HeaderMap) -> Result<(), Failure> {
    if is_forwarded(version, headers) {
        let cause = "this request seems to come through a proxy; add `auth` to the configuration \
            to serve other machines";
        return Err(Code::PermissionDenied.because(cause));
    }
    let header = |name| headers.get(name).map(|value| value.to_str().unwrap_or(""));
    let authority = uri
        .authority()
        .cloned()
        .or_else(|| header(HOST)?.parse::<Authority>().ok());
    let is_loopback = |host: &str| {
        host.eq_ignore_ascii_case("localhost")
            || host
                .trim_matches(['[', ']'])
                .parse()
                .is_ok_and(|ip: IpAddr| ip.is_loopback())
    };
    let Some(authority) = authority.filter(|authority| is_loopback(authority.host())) else {
        let cause = "without `auth` in its configuration, this server answers only to localhost \
            and loopback addresses";
        return Err(Code::PermissionDenied.because(cause));
    };
    match header(ORIGIN) {
        Some(origin) if origin.strip_prefix("http://") != Some(authority.as_str()) => {
            Err(Code::PermissionDenied.because("requests from other web pages are refused"))
        }
        _ => Ok(()),
    }
}

/// A proxy on this machine makes every caller look local. By default nginx adds no header, but it
/// speaks HTTP/1.0.
fn is_forwarded(version: Version, headers: &HeaderMap) -> bool {
    const NAMES: [&str; 7] = [
        "forwarded",
        "via",
        "x-real-ip",
        "x-client-ip",
        "x-original-forwarded-for",
        "true-client-ip",
        "cf-connecting-ip",
    ];
    let is_from_proxy = |name: &str| {
        NAMES.contains(&name) || name.starts_with("x-forwarded-") || name.starts_with("x-envoy-")
    };
    version == Version::HTTP_10 || headers.keys().any(|name| is_from_proxy(name.as_str()))
}

/// Guards a port between services: by the mesh's tokens if it has any, or else as a local port.
pub fn internal(routes: Router, tokens: &[SecretString]) -> Router {
    let tokens: Arc<[_]> = tokens.iter().map(Credential::new).collect();
    crate::format::serve_every_format(routes).layer(axum::middleware::from_fn(
        move |request: Request, next: Next| {
            let admitted = if tokens.is_empty() {
                require_local(request.version(), request.uri(), request.headers())
            } else if tokens
                .iter()
                .any(|token| token.is_presented(request.headers()))
            {
                Ok(())
            } else {
                // Not the caller's fault and not for it to fix, so it is told only that a service
                // is out of reach.
                Err(Code::Unavailable
                    .because("a service refused this one's mesh token; give all the same one"))
            };
            async move {
                crate::format::announce(match admitted {
                    Ok(()) => next.run(request).await,
                    Err(failure) => grpc_refusal(&failure),
                })
            }
        },
    ))
}

/// A failure as a gRPC response.
pub fn grpc_refusal(failure: &Failure) -> Response {
    Status::from(failure.clone()).into_http()
}
