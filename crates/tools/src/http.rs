//! Tools that are a POST to a URL.

use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use retinue_agent::ToolCall;
use retinue_config::{Credentials, HttpTarget};
use retinue_mesh::{Permit, web};

use crate::{
    CallContext, MAX_OUTPUT_BYTES, doubt, failed,
    fault::{Absence, Fault},
    secrets::Secrets,
};

/// A user is any text. A header is ASCII, and loses the spaces at its ends.
const NOT_IN_HEADER: &AsciiSet = &CONTROLS.add(b' ').add(b'%');

pub(crate) async fn call(
    target: &HttpTarget,
    call: &ToolCall,
    context: &CallContext,
    permit: Permit,
) -> Result<String, Fault> {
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
    let response = request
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
    let (text, whole) = web::read_text(response, MAX_OUTPUT_BYTES)
        .await
        .map_err(broken)?;
    let secrets = Secrets::new(secrets);
    if whole {
        return Ok(secrets.redact(text));
    }
    // The rest is not read, since it may never end.
    let head = secrets.redact_head(text);
    Ok(format!("{head}\n[Output cut at {MAX_OUTPUT_BYTES} bytes.]"))
}
