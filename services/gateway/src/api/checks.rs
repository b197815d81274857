//! What callers send is checked here, once, before any other service sees it.

use std::collections::{BTreeMap, HashSet};

use prost::Message;
use retinue_model::{MAX_METADATA_BYTES, metadata_bytes};
use retinue_proto::{
    Code, Failure,
    api::{BusyPolicy, CallerTool, FinishReason, PermissionMode, StartRunRequest},
    ids,
};

const MAX_REQUEST_ID_BYTES: usize = 256;
const MAX_USER_BYTES: usize = 256;
const MAX_KEY_BYTES: usize = 512;
const MAX_CALLER_TOOLS: usize = 128;
/// They are written again with each of the run's commits.
const MAX_CALLER_TOOL_BYTES: usize = 128 << 10;
const MAX_LABELS_IN_FILTER: usize = 16;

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

pub(crate) fn line(field: &str, text: &str, max_bytes: usize) -> Result<(), Failure> {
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
    if start.input.trim().is_empty() && start.files.is_empty() {
        return Err(invalid("`input` is empty; give the user's message"));
    }
    request_id(&start.request_id)?;
    user(&start.user)?;
    if metadata_bytes(&start.metadata) > MAX_METADATA_BYTES {
        return Err(invalid(format!(
            "`metadata` must be at most {MAX_METADATA_BYTES} bytes"
        )));
    }
    retinue_model::wire::check_images(&start.images)?;
    super::history::check(&start.history)?;
    caller_tools(&start.caller_tools)?;
    PermissionMode::try_from(start.permission_mode)
        .map_err(|_| invalid("`permission_mode` has an unknown value"))?;
    BusyPolicy::try_from(start.if_busy)
        .map(drop)
        .map_err(|_| invalid("`if_busy` has an unknown value"))
}

fn caller_tools(tools: &[CallerTool]) -> Result<(), Failure> {
    let bytes: usize = tools.iter().map(Message::encoded_len).sum();
    if tools.len() > MAX_CALLER_TOOLS || bytes > MAX_CALLER_TOOL_BYTES {
        return Err(invalid(format!(
            "`caller_tools` may have {MAX_CALLER_TOOLS} tools, of {} KiB together",
            MAX_CALLER_TOOL_BYTES >> 10
        )));
    }
    let mut names = HashSet::new();
    for tool in tools {
        if ids::tool_name(&tool.name) != tool.name || !names.insert(&tool.name) {
            return Err(invalid(
                "each caller tool needs a `name` of its own: 1 to 64 ASCII letters, digits, `_` \
                 and `-`",
            ));
        }
    }
    Ok(())
}

/// The filters that runs and sessions share.
pub(crate) fn filter(
    metadata: &BTreeMap<String, String>,
    finish_reason: i32,
) -> Result<(), Failure> {
    if metadata.len() > MAX_LABELS_IN_FILTER {
        return Err(invalid(format!(
            "a filter may have {MAX_LABELS_IN_FILTER} keys of `metadata`"
        )));
    }
    FinishReason::try_from(finish_reason)
        .map(drop)
        .map_err(|_| invalid("`finish_reason` has an unknown value"))
}
