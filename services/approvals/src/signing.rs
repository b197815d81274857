//! Signing a webhook's request, as the Standard Webhooks specification says.

use aws_lc_rs::hmac;
use base64::prelude::{BASE64_STANDARD, Engine};
use retinue_config::{Config, Secret, Webhook};
use secrecy::ExposeSecret;

/// Fails, with a line that names the cause, unless every webhook's secrets can sign.
pub fn check_secrets(config: &Config) -> Result<(), String> {
    for (name, webhook) in &config.webhooks {
        sign(webhook, "").map_err(|cause| format!("webhook `{name}` cannot be signed: {cause}"))?;
    }
    Ok(())
}

/// The value of `webhook-signature`, with a signature by each secret.
pub(crate) fn sign(webhook: &Webhook, content: &str) -> Result<String, String> {
    let mut signatures = Vec::new();
    for secret in [&webhook.secret].into_iter().chain(&webhook.second_secret) {
        let tag = hmac::sign(&key_in(secret)?, content.as_bytes());
        signatures.push(format!("v1,{}", BASE64_STANDARD.encode(tag)));
    }
    Ok(signatures.join(" "))
}

/// A `whsec_` secret is base64, as that specification's libraries expect. Any other is used as it
/// is.
fn key_in(secret: &Secret) -> Result<hmac::Key, String> {
    let revealed = secret.reveal()?;
    let text = revealed.expose_secret();
    let bytes = match text
        .strip_prefix("whsec_")
        .map(|encoded| BASE64_STANDARD.decode(encoded))
    {
        None => text.as_bytes().to_vec(),
        Some(Ok(bytes)) if !bytes.is_empty() => bytes,
        Some(_) => {
            return Err(format!(
                "{secret} starts with whsec_, but no base64 follows"
            ));
        }
    };
    Ok(hmac::Key::new(hmac::HMAC_SHA256, &bytes))
}
