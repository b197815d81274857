//! What the JSON and chat routes share: bodies, statuses and event streams.

use std::convert::Infallible;

use axum::{
    body::Body,
    response::{
        IntoResponse, Response,
        sse::{Event, KeepAlive, Sse},
    },
};
use bytes::Bytes;
use futures::{Stream, StreamExt};
use http::{
    HeaderMap, HeaderValue, StatusCode,
    header::{CONTENT_LENGTH, CONTENT_TYPE, WWW_AUTHENTICATE, X_CONTENT_TYPE_OPTIONS},
};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use retinue_proto::{Code, Failure};

/// The same as gRPC's usual limit on a message, which the gRPC services keep.
const MAX_BODY_BYTES: usize = 4 << 20;

pub(crate) fn content_type(headers: &HeaderMap) -> &str {
    headers
        .get(CONTENT_TYPE)
        .and_then(|value| value.to_str().ok())
        .unwrap_or_default()
}

/// The type is required because a web page cannot send it to another site without that site's
/// consent.
pub(crate) async fn json_body(headers: &HeaderMap, body: Body) -> Result<Bytes, Failure> {
    let kind = content_type(headers)
        .split(';')
        .next()
        .unwrap_or_default()
        .trim();
    if !["application/json", "application/a2a+json"]
        .iter()
        .any(|json| kind.eq_ignore_ascii_case(json))
    {
        return Err(Code::UnsupportedMediaType
            .because("send JSON with the header `Content-Type: application/json`"));
    }
    let too_large = || {
        Code::RequestTooLarge.because(format!(
            "the body is over the limit of {} MiB",
            MAX_BODY_BYTES >> 20
        ))
    };
    let announced = headers
        .get(CONTENT_LENGTH)
        .and_then(|value| value.to_str().ok()?.parse::<usize>().ok());
    // Many clients read no reply until they have sent everything, so a body that is only somewhat
    // too large is read.
    if announced.is_some_and(|size| size > 8 * MAX_BODY_BYTES) {
        return Err(too_large());
    }
    let mut body = Limited::new(body, 8 * MAX_BODY_BYTES);
    let mut bytes = Vec::with_capacity(announced.unwrap_or_default().min(MAX_BODY_BYTES));
    while let Some(frame) = body.frame().await {
        match frame {
            Ok(frame) if bytes.len() <= MAX_BODY_BYTES => {
                bytes.extend_from_slice(frame.data_ref().map_or(&[][..], |data| data))
            }
            Ok(_) => {}
            Err(error) if error.is::<LengthLimitError>() => return Err(too_large()),
            Err(error) => {
                return Err(Code::InvalidArgument.because(format!("the body broke off: {error}")));
            }
        }
    }
    if bytes.len() > MAX_BODY_BYTES {
        Err(too_large())
    } else {
        Ok(bytes.into())
    }
}

pub(crate) fn json_response(body: impl Into<Body>) -> Response {
    let headers = [
        (CONTENT_TYPE, HeaderValue::from_static("application/json")),
        (X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff")),
    ];
    (headers, body.into()).into_response()
}

pub(crate) fn status_of(failure: &Failure) -> StatusCode {
    match (failure.code, failure.code.grpc()) {
        (Code::UnsupportedMediaType, _) => StatusCode::UNSUPPORTED_MEDIA_TYPE,
        (Code::RequestTooLarge, _) => StatusCode::PAYLOAD_TOO_LARGE,
        (_, tonic::Code::InvalidArgument) => StatusCode::BAD_REQUEST,
        (_, tonic::Code::Unauthenticated) => StatusCode::UNAUTHORIZED,
        (_, tonic::Code::PermissionDenied) => StatusCode::FORBIDDEN,
        (_, tonic::Code::NotFound) => StatusCode::NOT_FOUND,
        (_, tonic::Code::Aborted) => StatusCode::CONFLICT,
        (_, tonic::Code::ResourceExhausted) => StatusCode::TOO_MANY_REQUESTS,
        (_, tonic::Code::Unavailable) => StatusCode::SERVICE_UNAVAILABLE,
        _ => StatusCode::INTERNAL_SERVER_ERROR,
    }
}

pub(crate) fn refusal(failure: &Failure, body: &serde_json::Value) -> Response {
    let mut response = json_response(body.to_string());
    *response.status_mut() = status_of(failure);
    if failure.code == Code::Unauthenticated {
        response
            .headers_mut()
            .insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
    }
    response
}

/// Comments keep idle connections open through proxies, and show soon when a client has gone.
pub(crate) fn event_stream(events: impl Stream<Item = Event> + Send + 'static) -> Response {
    Sse::new(events.map(Ok::<_, Infallible>))
        .keep_alive(KeepAlive::default())
        .into_response()
}
