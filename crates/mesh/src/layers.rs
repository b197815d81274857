//! The tower layers around a call to another service.

use std::{
    task::{Context, Poll},
    time::Duration,
};

use backon::{BackoffBuilder, ExponentialBackoff};
use bytes::Bytes;
use http::{HeaderMap, Request, Response};
use http_body_util::{BodyExt, Full};
use retinue_proto::{Code, Failure};
use tokio::time::{Instant, Sleep, sleep};
use tonic::{Status, body::Body};
use tower::{BoxError, Service, ServiceBuilder, ServiceExt, retry::Policy};
use tracing::{Instrument, instrument::Instrumented};

use crate::{Backoff, Channel, span};

/// How long a call keeps trying replicas. It covers a restart without leaving a caller hanging.
const PATIENCE: Duration = Duration::from_secs(5);
const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(30);

/// A request that has been read whole, so that it can be sent again.
type Repeatable = Request<Full<Bytes>>;

/// How much of a reply must arrive for an attempt to have succeeded.
#[derive(Clone, Copy)]
pub(crate) enum Reply {
    /// All of it.
    Whole,
    /// Its headers, since the rest is a stream.
    Opening,
}

/// Makes calls to `service` through `replicas`, and again after a transient failure. Every call
/// between services is safe to repeat.
pub(crate) fn with_retries(service: &'static str, replicas: Channel, reply: Reply) -> Channel {
    let attempt = ServiceBuilder::new()
        .map_err(failure_of)
        .timeout(ATTEMPT_TIMEOUT)
        .map_request(|request: Repeatable| request.map(Body::new))
        .and_then(move |response| receive(response, reply))
        .service(replicas);
    let attempts = ServiceBuilder::new()
        .map_err(move |failure| Status::from(naming(service, failure)))
        .retry(WhileTransient::default())
        .service(attempt);
    let call = tower::service_fn(move |request: Request<Body>| {
        let attempts = attempts.clone();
        async move {
            let (parts, body) = request.into_parts();
            let message = Full::new(body.collect().await?.to_bytes());
            attempts.oneshot(Request::from_parts(parts, message)).await
        }
    });
    Channel::new(Traced(call))
}

/// gRPC reports a failure inside a response, where a retry policy would not see it.
async fn receive(response: Response<Body>, reply: Reply) -> Result<Response<Body>, Status> {
    check_status(response.headers())?;
    if let Reply::Opening = reply {
        return Ok(response);
    }
    let (parts, body) = response.into_parts();
    let body = body.collect().await?;
    match body.trailers() {
        Some(trailers) => check_status(trailers)?,
        None => {
            return Err(Status::unavailable(format!(
                "the reply is not gRPC: {}",
                parts.status
            )));
        }
    }
    Ok(Response::from_parts(parts, Body::new(body)))
}

fn check_status(headers: &HeaderMap) -> Result<(), Status> {
    match Status::from_header_map(headers) {
        Some(status) if status.code() != tonic::Code::Ok => Err(status),
        _ => Ok(()),
    }
}

fn failure_of(error: BoxError) -> Failure {
    match error.downcast::<Status>() {
        Ok(status) => Failure::from(*status),
        Err(_timeout) => Code::Unavailable.because("no answer in time"),
    }
}

fn naming(service: &str, failure: Failure) -> Failure {
    if !failure.is_transient() {
        return failure;
    }
    failure.code.because(format!(
        "the {service} service is unavailable: {}",
        failure.message
    ))
}

/// Each call gets a copy of its own.
#[derive(Clone, Default)]
struct WhileTransient {
    began: Option<Instant>,
    failures: usize,
}

impl<T> Policy<Repeatable, T, Failure> for WhileTransient {
    type Future = Sleep;

    fn retry(&mut self, _: &mut Repeatable, outcome: &mut Result<T, Failure>) -> Option<Sleep> {
        if !outcome.as_ref().is_err_and(Failure::is_transient) {
            return None;
        }
        let mut delays: ExponentialBackoff = Backoff::QUICK.build();
        let delay = delays.nth(self.failures)?;
        self.failures += 1;
        (self.began?.elapsed() + delay < PATIENCE).then(|| sleep(delay))
    }

    fn clone_request(&mut self, request: &Repeatable) -> Option<Repeatable> {
        self.began.get_or_insert_with(Instant::now);
        Some(request.clone())
    }
}

/// Gives each call that is made for a run a span in that run's trace.
#[derive(Clone)]
pub(crate) struct Traced<S>(pub S);

impl<S: Service<Request<Body>>> Service<Request<Body>> for Traced<S> {
    type Response = S::Response;
    type Error = S::Error;
    type Future = Instrumented<S::Future>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.0.poll_ready(context)
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        let method = request.uri().path().trim_start_matches('/');
        let span = span!(
            "rpc",
            otel.name = method,
            otel.kind = "client",
            rpc.system.name = "grpc",
            rpc.method = method,
        );
        self.0.call(request).instrument(span)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    };

    use super::*;

    /// Calls a service that fails with `code` its first `failures` times. Returns the attempts too.
    async fn call(code: Code, failures: usize) -> (Result<(), Failure>, usize) {
        let attempts = Arc::new(AtomicUsize::new(0));
        let counted = attempts.clone();
        let replica = tower::service_fn(move |request: Request<Body>| {
            let fails = counted.fetch_add(1, Ordering::Relaxed) < failures;
            async move {
                assert_eq!(request.into_body().collect().await?.to_bytes(), "message");
                let status = if fails {
                    code.because("cause").into()
                } else {
                    Status::ok("")
                };
                Ok(status.into_http())
            }
        });
        let channel = with_retries("store", Channel::new(replica), Reply::Opening);
        let outcome = channel
            .oneshot(Request::new(Body::new("message".to_owned())))
            .await;
        (
            outcome.map(drop).map_err(Failure::from),
            attempts.load(Ordering::Relaxed),
        )
    }

    #[tokio::test(start_paused = true)]
    async fn a_call_is_sent_again_only_after_a_transient_failure() {
        assert_eq!(call(Code::Unavailable, 3).await, (Ok(()), 4));
        assert_eq!(
            call(Code::RunNotFound, 3).await,
            (Err(Code::RunNotFound.because("cause")), 1)
        );
    }

    #[tokio::test(start_paused = true)]
    async fn a_service_that_stays_away_is_named() {
        let began = Instant::now();
        let (outcome, _) = call(Code::Unavailable, usize::MAX).await;
        let expected = Code::Unavailable.because("the store service is unavailable: cause");
        assert_eq!(outcome, Err(expected));
        assert!(began.elapsed() > PATIENCE / 2 && began.elapsed() <= PATIENCE);
    }
}
