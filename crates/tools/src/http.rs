//! Tools that are a POST to a URL.

use retinue_agent::ToolCall;
use retinue_config::{HttpTarget, Secret};
use retinue_mesh::{Permit, web};
use retinue_model::Failure;

use crate::{CallContext, MAX_OUTPUT_BYTES, doubt, failed, noting_cut};

pub(crate) async fn call(
    target: &HttpTarget,
    call: &ToolCall,
    context: &CallContext,
    permit: Permit,
) -> Result<String, Failure> {
    let token = target
        .token
        .as_ref()
        .map(Secret::reveal)
        .transpose()
        .map_err(failed)?;
    let mut request =
        web::post(target.url.clone(), &target.headers, token.as_ref()).map_err(failed)?;
    request = request.header("idempotency-key", context.idempotency_key(&call.id));
    for (name, value) in context.trace_headers() {
        request = request.header(name, value);
    }
    for (name, value) in context.identity() {
        request = request.header(&format!("retinue-{name}"), value);
    }
    let response = request
        .body(call.arguments.clone())
        .send(permit)
        .await
        .map_err(|error| {
            let doubt = if error.is_connect() { "" } else { doubt(call) };
            failed(format!("{}.{doubt}", web::unanswered(&target.url, error)))
        })?;
    let status = response.status();
    if !status.is_success() {
        return Err(failed(format!(
            "HTTP {}: {}",
            status.as_u16(),
            web::error_text(response, token.as_ref()).await
        )));
    }
    let broken = |cause| failed(format!("The response broke off: {cause}.{}", doubt(call)));
    let (text, whole) = web::read_text(response, MAX_OUTPUT_BYTES)
        .await
        .map_err(broken)?;
    Ok(noting_cut(web::redact(text, token.as_ref()), whole))
}
