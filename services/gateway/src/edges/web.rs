//! What the HTTP edges share: responses, statuses and event streams.

use std::convert::Infallible;

use axum::{
    body::Body,
    response::{
        IntoResponse, Response,
        sse::{Event, KeepAlive, Sse},
    },
};

use futures::{Stream, StreamExt};
use http::{
    HeaderMap, HeaderValue, StatusCode,
    header::{CONTENT_TYPE, HOST, WWW_AUTHENTICATE, X_CONTENT_TYPE_OPTIONS},
    request::Parts,
};

use retinue_proto::{Code, Failure};
use tonic::transport::server::{TcpConnectInfo, TlsConnectInfo};

pub(crate) fn content_type(headers: &HeaderMap) -> &str {
    headers
        .get(CONTENT_TYPE)
        .and_then(|value| value.to_str().ok())
        .unwrap_or("")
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
        (_, tonic::Code::Aborted | tonic::Code::AlreadyExists) => StatusCode::CONFLICT,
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

/// The address at which this caller reached the gateway. It is only ever told to that caller.
pub(crate) fn origin(request: &Parts) -> String {
    let header = |name: &str| {
        request
            .headers
            .get(name)
            .and_then(|value| value.to_str().ok())
    };
    let host = request
        .uri
        .authority()
        .map(|authority| authority.as_str())
        .or(header(HOST.as_str()))
        .unwrap_or("");
    let is_secure = request
        .extensions
        .get::<TlsConnectInfo<TcpConnectInfo>>()
        .is_some()
        || header("x-forwarded-proto") == Some("https");
    format!("{}://{host}", if is_secure { "https" } else { "http" })
}
