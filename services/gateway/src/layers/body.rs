//! The type and the size of a request's body.

use axum::{body::Body, extract::Request};
use bytes::Bytes;
use http::{
    HeaderMap, Method,
    header::{CONTENT_LENGTH, CONTENT_TYPE},
};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use retinue_proto::{
    Code, Failure,
    limits::{MAX_BYTES_WITH_FILES, MAX_FILE_BYTES, MAX_PLAIN_BYTES, too_large_without_files},
};

use super::Refusal;
use crate::edges::web::content_type;

/// Many clients read no reply until they have sent everything, so a body that is only this much too
/// large is read to its end before it is refused.
const EXCESS_BYTES_READ: usize = 28 << 20;

/// A POST must have a JSON body within the limit. Any other request loses its body.
///
/// The type is required because a web page cannot send it to another site without that site's
/// consent.
pub(crate) async fn json(request: Request) -> Result<Request, Refusal> {
    json_within(MAX_PLAIN_BYTES, request).await
}

/// The same, with room for files in base64.
pub(crate) async fn json_with_files(request: Request) -> Result<Request, Refusal> {
    json_within(MAX_BYTES_WITH_FILES, request).await
}

/// The bytes of one file.
pub(crate) async fn file(request: Request) -> Result<Request, Refusal> {
    let (parts, body) = request.into_parts();
    let bytes = read(MAX_FILE_BYTES, &parts.headers, body).await?;
    Ok(Request::from_parts(parts, bytes.into()))
}

async fn json_within(limit: usize, request: Request) -> Result<Request, Refusal> {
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
    let bytes = read(limit, &parts.headers, body).await?;
    // Parsing takes many times the memory of JSON's punctuation, and base64 has none of that.
    let is_punctuation = |byte: &&u8| matches!(byte, b'{' | b'[' | b',' | b':' | b'"');
    if bytes.len() > MAX_PLAIN_BYTES
        && bytes.iter().filter(is_punctuation).count() > MAX_PLAIN_BYTES / 2
    {
        return Err(too_large_without_files().into());
    }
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

async fn read(limit: usize, headers: &HeaderMap, body: Body) -> Result<Bytes, Failure> {
    let too_large = || {
        let cause = format!("the body is over the limit of {} MiB", limit >> 20);
        Code::RequestTooLarge.because(cause)
    };
    let most_read = limit + EXCESS_BYTES_READ;
    let announced = headers
        .get(CONTENT_LENGTH)
        .and_then(|value| value.to_str().ok()?.parse().ok());
    let announced: usize = announced.unwrap_or(0);
    if announced > most_read {
        return Err(too_large());
    }
    let mut body = Limited::new(body, most_read);
    let mut bytes = Vec::with_capacity(announced.min(MAX_PLAIN_BYTES));
    while let Some(frame) = body.frame().await {
        let frame = frame.map_err(|error| match error.is::<LengthLimitError>() {
            true => too_large(),
            false => Code::InvalidArgument.because(format!("the body broke off: {error}")),
        })?;
        if let Some(data) = frame.data_ref()
            && bytes.len() <= limit
        {
            bytes.extend_from_slice(data);
        }
    }
    if bytes.len() > limit {
        return Err(too_large());
    }
    Ok(bytes.into())
}
