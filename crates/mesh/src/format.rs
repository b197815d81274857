//! Keeping a process from relying on an older one during a rolling upgrade.
//!
//! An older service drops the fields that it does not know, from what it stores and from what it is
//! asked, and those may be the ones that forbid something. So a caller puts its format in front of
//! each path, where an older service has no route, and takes such a service for one that is out of
//! reach.

use axum::Router;
use http::{HeaderName, Request, Response, Uri};
use retinue_proto::FORMAT;
use tonic::Status;

const HEADER: HeaderName = HeaderName::from_static("retinue-format");

/// Callers of format 1 use the bare paths.
pub(crate) fn serve_every_format(routes: Router) -> Router {
    let mut all = routes.clone();
    for format in 2..=FORMAT {
        all = all.nest_service(&format!("/{format}"), routes.clone());
    }
    all
}

pub(crate) fn ask_for_current<B>(mut request: Request<B>) -> Request<B> {
    let path = format!("/{FORMAT}{}", request.uri().path());
    *request.uri_mut() = Uri::try_from(path).expect("a number in front of a path is a path");
    request
}

pub(crate) fn announce<B>(mut response: Response<B>) -> Response<B> {
    response.headers_mut().insert(HEADER, FORMAT.into());
    response
}

pub(crate) fn require_current<B>(response: Response<B>) -> Result<Response<B>, Status> {
    let announced = response
        .headers()
        .get(HEADER)
        .and_then(|value| value.to_str().ok()?.parse::<u32>().ok());
    if announced.is_some_and(|format| format >= FORMAT) {
        return Ok(response);
    }
    Err(Status::unavailable(
        "it is an older version of Retinue, or not this service; upgrade it first",
    ))
}
