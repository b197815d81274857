//! Telling webhooks of new approvals and finished runs, signed as the Standard Webhooks
//! specification says.

use std::{collections::HashMap, sync::Arc};

use aws_lc_rs::hmac;
use base64::prelude::{BASE64_STANDARD, Engine};
use retinue_config::Webhook;
use retinue_mesh::{Permit, Store, call, deliveries, web};
use retinue_model::{Code, Delivery, DeliveryKind, Failure, Millis, wire};
use retinue_proto::{
    api, json,
    mesh::{Destination, LoadRunRequest},
    time,
};
use secrecy::ExposeSecret;
use serde_json::json;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

const PER_CLAIM: u32 = 32;

/// Attempts overlap, so that an endpoint that hangs does not hold up the others.
const IN_FLIGHT: usize = 256;

/// A webhook that this process does not know may be new in a rollout. After this long it is taken
/// as removed.
const UNKNOWN_FOR: Millis = 24 * 3600 * 1000;

pub(crate) async fn run(
    webhooks: HashMap<String, Webhook>,
    store: Store,
    closing: CancellationToken,
) {
    let webhooks = Arc::new(webhooks);
    let mut attempts = JoinSet::new();
    while let Some(batch) =
        deliveries::next(&store, Destination::Webhook, PER_CLAIM, &closing).await
    {
        for delivery in batch {
            attempts.spawn(attempt(webhooks.clone(), store.clone(), delivery));
        }
        while attempts.try_join_next().is_some() {}
        while attempts.len() > IN_FLIGHT {
            attempts.join_next().await;
        }
    }
    attempts.join_all().await;
}

async fn attempt(webhooks: Arc<HashMap<String, Webhook>>, store: Store, delivery: Delivery) {
    let Some(name) = delivery.webhook() else {
        return;
    };
    let outcome = match webhooks.get(name) {
        Some(webhook) => send(webhook, &store, &delivery).await,
        None if time::now() - delivery.created_at > UNKNOWN_FOR => Ok(()),
        None => Err("it is not in this process's configuration".to_owned()),
    };
    match outcome {
        Ok(()) => deliveries::finish(&store, &[delivery]).await,
        Err(cause) => {
            tracing::warn!("webhook `{name}` will be tried again: {cause}");
            deliveries::postpone(&store, &[delivery]).await;
        }
    }
}

async fn send(webhook: &Webhook, store: &Store, delivery: &Delivery) -> Result<(), String> {
    let (kind, data) = match &delivery.kind {
        DeliveryKind::Approval { approval, .. } => {
            (Webhook::APPROVAL_REQUESTED, json::to_value(&**approval))
        }
        DeliveryKind::RunEnd { .. } | DeliveryKind::Trace => {
            match load_run(store, delivery).await {
                Ok(run) => (Webhook::RUN_DONE, json::to_value(&run)),
                Err(failure) if failure.code == Code::RunNotFound => return Ok(()),
                Err(failure) => return Err(failure.message),
            }
        }
    };
    let happened = time::timestamp(delivery.created_at).to_string();
    let body = json!({
        "type": kind,
        "timestamp": happened,
        "tenant": delivery.tenant.as_str(),
        "data": data,
    })
    .to_string();
    let sent_at = (time::now() / 1000).to_string();
    let signature = sign(
        webhook.secret.reveal()?.expose_secret(),
        &format!("{}.{sent_at}.{body}", delivery.id),
    )?;
    let request = web::post(webhook.url.clone())?
        .header("webhook-id", &delivery.id)
        .header("webhook-timestamp", sent_at)
        .header("webhook-signature", signature)
        .timeout(deliveries::ATTEMPT_TIMEOUT);
    #[expect(
        clippy::disallowed_methods,
        reason = "a webhook is no effect of a task"
    )]
    let permit = Permit::without_lease();
    let status = request
        .body(body)
        .send(permit)
        .await
        .map_err(|error| web::unanswered(&webhook.url, error))?
        .status();
    if status.is_success() {
        Ok(())
    } else {
        Err(format!("HTTP {}", status.as_u16()))
    }
}

async fn load_run(store: &Store, delivery: &Delivery) -> Result<api::Run, Failure> {
    let request = LoadRunRequest {
        tenant: delivery.tenant.to_string(),
        run_id: delivery.run_id.to_string(),
        viewer: None,
        include_erased: true,
    };
    let loaded = call(store.client().load_run(request)).await?;
    Ok(wire::required(loaded.run, "the run")?)
}

/// A `whsec_` secret is base64, as that specification's libraries expect. Any other is used as it
/// is.
fn sign(secret: &str, content: &str) -> Result<String, String> {
    let key = match secret.strip_prefix("whsec_") {
        Some(encoded) => BASE64_STANDARD
            .decode(encoded)
            .map_err(|_| "its secret starts with whsec_ but is not base64")?,
        None => secret.as_bytes().to_vec(),
    };
    let tag = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &key), content.as_bytes());
    Ok(format!("v1,{}", BASE64_STANDARD.encode(tag)))
}
