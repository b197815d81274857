//! Tools that are a POST to a URL.

use retinue_agent::ToolCall;
use retinue_config::{HttpTarget, Secret};
use retinue_mesh::{Permit, web};
use retinue_proto::Failure;

use crate::{MAX_OUTPUT_BYTES, Site, doubt, failed, noting_cut};

pub(crate) async fn call(
    target: &HttpTarget,
    call: &ToolCall,
    site: &Site,
    _: Permit,
) -> Result<String, Failure> {
    let token = target
        .token
        .as_ref()
        .map(Secret::reveal)
        .transpose()
        .map_err(failed)?;
    let caller = site.run.caller.clone().unwrap_or_default();
    let identity = [
        ("idempotency-key", site.idempotency_key(&call.id)),
        ("retinue-tenant", caller.tenant),
        ("retinue-principal", caller.principal),
        ("retinue-run-id", site.run.id.clone()),
        ("retinue-session-id", site.run.session_id.clone()),
    ];
    let request = site.with_trace(
        web::post(target.url.clone(), &target.headers, token.as_ref()).map_err(failed)?,
    );
    let identity = identity.into_iter().filter(|(_, value)| !value.is_empty());
    let request = identity.fold(request, |request, (name, value)| {
        request.header(name, value)
    });

    let response = request
        .body(call.arguments.clone())
        .send()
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
