//! A call's arguments, parsed and checked.

use indexmap::IndexMap;
use retinue_proto::Code;
use serde_json::{Map, Value, value::RawValue};

use crate::{Offered, results::Refusal, team::Role};

/// Arguments that match their tool's schema.
pub(crate) struct Arguments {
    pub value: Value,
    /// What reviewers see and the tool gets. It is written afresh, since with a repeated key the
    /// tool could otherwise read a value that nobody checked.
    pub json: String,
}

impl Arguments {
    pub fn check(tool: &Offered, text: &str) -> Result<Self, Refusal> {
        let mut keys: Map<String, Value> = serde_json::from_str(text).map_err(|error| {
            let cause = if error.is_data() {
                "not a JSON object".to_owned()
            } else {
                format!("not whole JSON ({error})")
            };
            Code::ToolArgumentsInvalid.because(format!(
                "The arguments are {cause}, so the tool was not called."
            ))
        })?;
        if !matches!(tool.role, Role::Own(_) | Role::Transfer(_)) {
            keys.retain(|_, value| !value.is_null());
        }
        let value = Value::Object(keys);
        tool.input.check(&value)?;
        let exact = has_float(&value)
            .then(|| compact(text.trim()).ok())
            .flatten();
        Ok(Self {
            json: exact.unwrap_or_else(|| value.to_string()),
            value,
        })
    }
}

fn has_float(value: &Value) -> bool {
    match value {
        Value::Array(items) => items.iter().any(has_float),
        Value::Object(keys) => keys.values().any(has_float),
        scalar => scalar.is_f64(),
    }
}

/// Compact JSON with every number as it was written, where parsing would round long ones.
fn compact(json: &str) -> serde_json::Result<String> {
    let joined = |parts: serde_json::Result<Vec<String>>| parts.map(|parts| parts.join(","));
    Ok(match json.as_bytes().first() {
        Some(b'{') => {
            let pair = |(key, value): (String, &RawValue)| {
                Ok(format!("{}:{}", Value::from(key), compact(value.get())?))
            };
            format!(
                "{{{}}}",
                joined(
                    serde_json::from_str::<IndexMap<_, _>>(json)?
                        .into_iter()
                        .map(pair)
                        .collect()
                )?
            )
        }
        Some(b'[') => format!(
            "[{}]",
            joined(
                serde_json::from_str::<Vec<&RawValue>>(json)?
                    .iter()
                    .map(|item| compact(item.get()))
                    .collect()
            )?
        ),
        Some(b'"') => serde_json::from_str::<Value>(json)?.to_string(),
        _ => json.to_owned(),
    })
}
