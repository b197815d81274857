//! Tools that are a POST to a URL.

use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use reqwest::header::{CONTENT_DISPOSITION, HeaderMap, HeaderValue};
use retinue_agent::ToolCall;
use retinue_config::{Credentials, HttpTarget};
use retinue_mesh::{Permit, web};
use retinue_proto::limits::MAX_FILE_BYTES;

use crate::{
    CallContext, MAX_OUTPUT_BYTES, doubt, failed,
    fault::{Absence, Fault},
    given::Given,
    output::is_file,
    secrets::Secrets,
};

/// A user is any text. A header is ASCII, and loses the spaces at its ends.
const NOT_IN_HEADER: &AsciiSet = &CONTROLS.add(b' ').add(b'%');

pub(crate) async fn call(
    target: &HttpTarget,
    call: &ToolCall,
    context: &CallContext,
    permit: Permit,
) -> Result<Given, Fault> {
    let Credentials { headers, secrets } = target.credentials().map_err(failed)?;
    let mut request = web::post(target.url.clone())
        .map_err(failed)?
        .headers(headers);
    request = request.header("idempotency-key", &call.idempotency_key);
    for (name, value) in context.trace_headers() {
        request = request.header(name, value);
    }
    for (name, value) in context.identity() {
        let value = match name {
            "user" => utf8_percent_encode(value, NOT_IN_HEADER).to_string(),
            _ => value.to_owned(),
        };
        request = request.header(&format!("retinue-{name}"), value);
    }
    let mut response = request
        .body(call.arguments.clone())
        .send(permit)
        .await
        .map_err(|error| {
            let was_never_sent = error.is_connect();
            let cause = web::unanswered(&target.url, error);
            if was_never_sent {
                Fault::away(failed(format!("{cause}.")), Absence::Unreachable(cause))
            } else {
                Fault::away(
                    failed(format!("{cause}.{}", doubt(call))),
                    Absence::broken(),
                )
            }
        })?;
    if !response.status().is_success() {
        let status = response.status().as_u16();
        let absence = Absence::of_status(status, web::retry_after(response.headers()));
        let said = web::error_text(response, &secrets).await;
        return Err(Fault {
            error: failed(format!("HTTP {status}: {said}")),
            absence,
        });
    }
    let broken = |cause| {
        let failure = failed(format!("The response broke off: {cause}.{}", doubt(call)));
        Fault::away(failure, Absence::broken())
    };
    let name = name_in(response.headers());
    let limit = |body: &[u8]| {
        if is_file(body) {
            MAX_FILE_BYTES
        } else {
            MAX_OUTPUT_BYTES
        }
    };
    let mut body = Vec::new();
    // The rest is not read, since it may never end.
    while body.len() <= limit(&body)
        && let Some(chunk) = response
            .chunk()
            .await
            .map_err(|error| broken(web::root_cause(&error)))?
    {
        body.extend_from_slice(&chunk);
    }
    let secrets = Secrets::new(secrets);
    if is_file(&body) {
        let mut given = Given::file(name, body);
        given.withhold_files_with_secrets(|text| secrets.redact(text));
        return Ok(given);
    }
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    if body.len() <= MAX_OUTPUT_BYTES {
        return Ok(secrets.redact(text(&body)).into());
    }
    let head = secrets.redact_head(text(&body[..MAX_OUTPUT_BYTES]));
    Ok(format!("{head}\n[Output cut at {MAX_OUTPUT_BYTES} bytes.]").into())
}

/// The `filename` of a `Content-Disposition`, or nothing.
fn name_in(headers: &HeaderMap) -> String {
    let value = headers
        .get(CONTENT_DISPOSITION)
        .map_or(&[][..], HeaderValue::as_bytes);
    let value = String::from_utf8_lossy(value);
    let mut parameters = value.split(';').map(str::trim);
    let name = parameters.find_map(|parameter| parameter.strip_prefix("filename="));
    name.unwrap_or("").trim_matches('"').to_owned()
}
