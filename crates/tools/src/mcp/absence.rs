//! Which of the MCP library's errors show a server to be away.

use retinue_mesh::web;
use rmcp::{
    ServiceError,
    service::ClientInitializeError,
    transport::{DynamicTransportError, streamable_http_client::StreamableHttpError},
};

use crate::fault::Absence;

pub(super) fn of_request(error: &ServiceError) -> Option<Absence> {
    match error {
        ServiceError::TransportSend(error) => of_transport(error),
        ServiceError::TransportClosed => Some(Absence::broken()),
        _ => None,
    }
}

pub(super) fn of_handshake(error: &ClientInitializeError) -> Option<Absence> {
    let ended = || Absence::Unreachable("it ended before it was ready".to_owned());
    match error {
        ClientInitializeError::LegacyFallbackFailed { fallback, .. } => of_handshake(fallback),
        ClientInitializeError::ConnectionClosed(_) => Some(ended()),
        ClientInitializeError::TransportError { error, .. } if as_http(error).is_none() => {
            Some(ended())
        }
        ClientInitializeError::TransportError { error, .. } => of_transport(error),
        _ => None,
    }
}

fn of_transport(error: &DynamicTransportError) -> Option<Absence> {
    let Some(error) = as_http(error) else {
        return Some(Absence::broken());
    };
    match error {
        StreamableHttpError::Client(error) if error.is_connect() => {
            Some(Absence::Unreachable("cannot connect".to_owned()))
        }
        StreamableHttpError::SessionExpired => Some(Absence::Unreachable(
            "it has forgotten the session".to_owned(),
        )),
        StreamableHttpError::HttpStatus(refusal) => {
            let wait = refusal
                .retry_after
                .as_deref()
                .and_then(web::parse_retry_after);
            Absence::of_status(refusal.status, wait)
        }
        StreamableHttpError::Client(_)
        | StreamableHttpError::Io(_)
        | StreamableHttpError::Sse(_)
        | StreamableHttpError::UnexpectedEndOfStream
        | StreamableHttpError::TransportChannelClosed
        | StreamableHttpError::SessionRecoveryTimeout => Some(Absence::broken()),
        _ => None,
    }
}

fn as_http(error: &DynamicTransportError) -> Option<&StreamableHttpError<reqwest::Error>> {
    error.error.downcast_ref()
}
