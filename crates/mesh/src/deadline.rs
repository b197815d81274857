//! Answering a gRPC call whose deadline has passed with `DEADLINE_EXCEEDED`. Left to itself, tonic
//! says `CANCELLED`.

use std::{convert::Infallible, time::Duration};

use axum::{Router, response::Response};
use http::{HeaderMap, Request};
use retinue_proto::Code;
use tokio::time::{Instant, timeout_at};
use tonic::body::Body;
use tower::ServiceExt;

use crate::guard::grpc_refusal;

/// One tick of the timers, by which this comes before tonic's own.
const HEAD_START: Duration = Duration::from_millis(1);

pub(crate) fn respond(
    routes: Router,
    request: Request<Body>,
) -> impl Future<Output = Result<Response, Infallible>> {
    // Not in the future, which starts later than tonic's timer.
    let deadline = time_allowed(request.headers())
        .map(|allowed| Instant::now() + allowed.saturating_sub(HEAD_START));
    async move {
        let response = routes.oneshot(request);
        let Some(deadline) = deadline else {
            return response.await;
        };
        timeout_at(deadline, response).await.unwrap_or_else(|_| {
            let cause = "the call's deadline has passed; a run that it started goes on";
            Ok(grpc_refusal(&Code::DeadlineExceeded.because(cause)))
        })
    }
}

fn time_allowed(headers: &HeaderMap) -> Option<Duration> {
    let text = headers.get("grpc-timeout")?.to_str().ok()?;
    let (count, unit) = text.split_at(text.len().checked_sub(1)?);
    let unit = match unit {
        "H" => Duration::from_hours(1),
        "M" => Duration::from_mins(1),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        "n" => Duration::from_nanos(1),
        _ => return None,
    };
    unit.checked_mul(count.parse().ok()?)
}
