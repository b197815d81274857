//! Telling webhooks of new approvals and finished runs, signed as the Standard Webhooks
//! specification says.

use std::{collections::HashMap, sync::Arc};

use aws_lc_rs::hmac;
use base64::prelude::{BASE64_STANDARD, Engine};
use retinue_config::Webhook;
use retinue_mesh::{Store, deliveries, rpc, web};
use retinue_proto::{
    Code, json,
    mesh::{Delivery, Destination, LoadRunRequest},
    time::{self, Millis},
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
            let (webhooks, store) = (webhooks.clone(), store.clone());
            attempts.spawn(async move {
                let outcome = match webhooks.get(&delivery.webhook) {
                    Some(webhook) => send(webhook, &store, &delivery).await,
                    None if time::now() - delivery.created_at > UNKNOWN_FOR => Ok(()),
                    None => Err("it is not in this process's configuration".to_owned()),
                };
                if let Err(cause) = &outcome {
                    tracing::warn!(
                        "webhook `{}` will be tried again: {cause}",
                        delivery.webhook
                    );
                }
                deliveries::settle(&store, &[delivery], outcome.is_ok()).await;
            });
        }
        while attempts.try_join_next().is_some()
            || (attempts.len() > IN_FLIGHT && attempts.join_next().await.is_some())
        {}
    }
    attempts.join_all().await;
}

async fn send(webhook: &Webhook, store: &Store, delivery: &Delivery) -> Result<(), String> {
    let (kind, data) = match &delivery.approval {
        Some(approval) => (Webhook::APPROVAL_REQUESTED, json::to_value(approval)),
        None => match rpc!(
            store,
            load_run,
            LoadRunRequest {
                tenant: delivery.tenant.clone(),
                run_id: delivery.run_id.clone(),
                viewer: None,
                include_erased: true
            }
        )
        .await
        {
            Ok(loaded) => (
                Webhook::RUN_DONE,
                json::to_value(&loaded.run.unwrap_or_default()),
            ),
            Err(failure) if failure.code == Code::RunNotFound => return Ok(()),
            Err(failure) => return Err(failure.message),
        },
    };
    let happened = time::timestamp(delivery.created_at).to_string();
    let body =
        json!({ "type": kind, "timestamp": happened, "tenant": delivery.tenant, "data": data })
            .to_string();
    let sent_at = (time::now() / 1000).to_string();
    let signature = sign(
        webhook.secret.reveal()?.expose_secret(),
        &format!("{}.{sent_at}.{body}", delivery.id),
    )?;
    let request = web::post(webhook.url.clone(), &[], None)?
        .header("webhook-id", &delivery.id)
        .header("webhook-timestamp", sent_at)
        .header("webhook-signature", signature)
        .timeout(deliveries::ATTEMPT_TIMEOUT);
    let status = request
        .body(body)
        .send()
        .await
        .map_err(|error| web::unanswered(&webhook.url, error))?
        .status();
    if status.is_success() {
        Ok(())
    } else {
        Err(format!("HTTP {}", status.as_u16()))
    }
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
