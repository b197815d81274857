//! Keeping a process from relying on an older one during a rolling upgrade.
//!
//! An older service drops the fields that it does not know, from what it stores and from what it is asked. So each
//! says which format it has, and a newer caller takes it for one that is out of reach.

use http::{HeaderName, Response};
use retinue_proto::FORMAT;
use tonic::Status;

const HEADER: HeaderName = HeaderName::from_static("retinue-format");

pub(crate) fn announce<B>(mut response: Response<B>) -> Response<B> {
    response.headers_mut().insert(HEADER, FORMAT.into());
    response
}

pub(crate) fn require_current<B>(response: Response<B>) -> Result<Response<B>, Status> {
    let announced = response.headers().get(HEADER).and_then(|value| value.to_str().ok()?.parse::<u32>().ok());
    if announced.is_some_and(|format| format >= FORMAT) {
        return Ok(response);
    }
    Err(Status::unavailable("it is an older version of Retinue, or not this service; upgrade it first"))
}
