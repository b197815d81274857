//! The file of `retinue run --history`.

use std::{fs, path::Path};

use anyhow::anyhow;
use retinue_proto::{api::Message, json};
use serde_json::{Deserializer, Value};

/// Its messages are a JSON list, or objects one after another.
pub fn read(path: &Path) -> anyhow::Result<Vec<Message>> {
    let place = path.display();
    let bytes = fs::read(path).map_err(|error| anyhow!("cannot read {place}: {error}"))?;
    let text = retinue_model::as_text(&bytes);
    let text = text.ok_or_else(|| anyhow!("{place} is not text; save it as UTF-8"))?;
    let mut values = Vec::new();
    for value in Deserializer::from_str(&text).into_iter() {
        match value.map_err(|error| anyhow!("{place} is not JSON: {error}"))? {
            Value::Array(list) => values.extend(list),
            single => values.push(single),
        }
    }
    let mut messages = Vec::new();
    for (mut value, number) in values.into_iter().zip(1..) {
        if let Some(role @ ("user" | "assistant" | "tool" | "note")) = value["role"].as_str() {
            value["role"] = format!("ROLE_{}", role.to_uppercase()).into();
        }
        let message = json::from_value(value);
        messages.push(
            message
                .map_err(|cause| anyhow!("message {number} of {place} is not valid: {cause}"))?,
        );
    }
    Ok(messages)
}
