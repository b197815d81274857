//! What callers send is checked here, once, before any other service sees it.

use retinue_model::{MAX_METADATA_BYTES, metadata_bytes};
use retinue_proto::{
    Code, Failure,
    api::{BusyPolicy, PermissionMode, StartRunRequest},
    ids,
};

const MAX_REQUEST_ID_BYTES: usize = 256;
const MAX_USER_BYTES: usize = 256;
const MAX_KEY_BYTES: usize = 512;

pub(crate) fn invalid(cause: impl Into<String>) -> Failure {
    Code::InvalidArgument.because(cause)
}

/// An id that the caller must give.
pub(crate) fn id(field: &str, value: String) -> Result<String, Failure> {
    match value.as_str() {
        "" => Err(invalid(format!("`{field}` is required"))),
        text if !ids::is_valid(text) => Err(invalid(format!(
            "`{field}` must be 1 to 128 ASCII letters, digits, `_` and `-`"
        ))),
        _ => Ok(value),
    }
}

/// Ids and page tokens that may be left empty.
pub(crate) fn optional_ids<const N: usize>(fields: [(&str, &String); N]) -> Result<(), Failure> {
    fields
        .into_iter()
        .filter(|(_, value)| !value.is_empty())
        .try_for_each(|(field, value)| id(field, value.clone()).map(drop))
}

/// A principal that a request names. It may be left empty.
pub(crate) fn principal(name: &str) -> Result<(), Failure> {
    if name.len() > MAX_KEY_BYTES || !name.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Err(invalid("that is not the name of a principal"));
    }
    Ok(())
}

/// The id of a note, or a page token that holds several parts. It may be left empty.
pub(crate) fn key(field: &str, value: &str) -> Result<(), Failure> {
    if value.len() > MAX_KEY_BYTES
        || !value
            .bytes()
            .all(|byte| byte == b' ' || byte.is_ascii_graphic())
    {
        return Err(invalid(format!(
            "`{field}` must be as an earlier reply gave it"
        )));
    }
    Ok(())
}

pub(crate) fn request_id(id: &str) -> Result<(), Failure> {
    line("request_id", id, MAX_REQUEST_ID_BYTES)
}

/// A user that a request names. It may be left empty.
pub(crate) fn user(name: &str) -> Result<(), Failure> {
    line("user", name, MAX_USER_BYTES)
}

fn line(field: &str, text: &str, max_bytes: usize) -> Result<(), Failure> {
    if text.len() > max_bytes || text.chars().any(char::is_control) {
        return Err(invalid(format!(
            "`{field}` must be at most {max_bytes} bytes, with no control characters"
        )));
    }
    Ok(())
}

pub(crate) fn start(start: &StartRunRequest) -> Result<(), Failure> {
    id("agent", start.agent.clone())?;
    optional_ids([("session_id", &start.session_id)])?;
    if start.input.trim().is_empty() {
        return Err(invalid("`input` is empty; give the user's message"));
    }
    request_id(&start.request_id)?;
    user(&start.user)?;
    if metadata_bytes(&start.metadata) > MAX_METADATA_BYTES {
        return Err(invalid(format!(
            "`metadata` must be at most {MAX_METADATA_BYTES} bytes"
        )));
    }
    retinue_model::wire::check_attachments(start)?;
    PermissionMode::try_from(start.permission_mode)
        .map_err(|_| invalid("`permission_mode` has an unknown value"))?;
    BusyPolicy::try_from(start.if_busy)
        .map(drop)
        .map_err(|_| invalid("`if_busy` has an unknown value"))
}
