//! The type and the size of a request's body.

use axum::{body::Body, extract::Request};
use bytes::Bytes;
use http::{
    HeaderMap, Method,
    header::{CONTENT_LENGTH, CONTENT_TYPE},
};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use retinue_proto::{Code, Failure};

use super::Refusal;
use crate::edges::web::content_type;

/// The same as gRPC's usual limit on a message, which the gRPC services keep.
const MAX_BYTES: usize = 4 << 20;
/// Many clients read no reply until they have sent everything, so a body that is only somewhat too
/// large is read to its end before it is refused.
const MAX_BYTES_READ: usize = 8 * MAX_BYTES;

/// A POST must have a JSON body within the limit. Any other request loses its body.
///
/// The type is required because a web page cannot send it to another site without that site's
/// consent.
pub(crate) async fn json(request: Request) -> Result<Request, Refusal> {
    if request.method() != Method::POST {
        return Ok(without_body(request));
    }
    let (parts, body) = request.into_parts();
    let media_type = content_type(&parts.headers)
        .split(';')
        .next()
        .unwrap_or("")
        .trim();
    let json_types = ["application/json", "application/a2a+json"];
    if !json_types
        .iter()
        .any(|json| media_type.eq_ignore_ascii_case(json))
    {
        let fix = "send JSON with the header `Content-Type: application/json`";
        return Err(Code::UnsupportedMediaType.because(fix).into());
    }
    let bytes = read(&parts.headers, body).await?;
    Ok(Request::from_parts(parts, bytes.into()))
}

/// The same, but a POST without a type is taken to have no body.
pub(crate) async fn optional_json(request: Request) -> Result<Request, Refusal> {
    if request.headers().contains_key(CONTENT_TYPE) {
        json(request).await
    } else {
        Ok(without_body(request))
    }
}

fn without_body(request: Request) -> Request {
    request.map(|_| Body::empty())
}

async fn read(headers: &HeaderMap, body: Body) -> Result<Bytes, Failure> {
    let too_large = || {
        let cause = format!("the body is over the limit of {} MiB", MAX_BYTES >> 20);
        Code::RequestTooLarge.because(cause)
    };
    let announced = headers
        .get(CONTENT_LENGTH)
        .and_then(|value| value.to_str().ok()?.parse().ok());
    let announced: usize = announced.unwrap_or(0);
    if announced > MAX_BYTES_READ {
        return Err(too_large());
    }
    let mut body = Limited::new(body, MAX_BYTES_READ);
    let mut bytes = Vec::with_capacity(announced.min(MAX_BYTES));
    while let Some(frame) = body.frame().await {
        let frame = frame.map_err(|error| match error.is::<LengthLimitError>() {
            true => too_large(),
            false => Code::InvalidArgument.because(format!("the body broke off: {error}")),
        })?;
        if let Some(data) = frame.data_ref()
            && bytes.len() <= MAX_BYTES
        {
            bytes.extend_from_slice(data);
        }
    }
    if bytes.len() > MAX_BYTES {
        return Err(too_large());
    }
    Ok(bytes.into())
}
