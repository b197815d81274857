//! A call's arguments, parsed and checked.

use indexmap::IndexMap;
use retinue_model::{CallResult, Code};
use serde_json::{Map, Value, value::RawValue};

use crate::{Offered, conversation::Call, results::Refusal, team::ToolKind};

/// Arguments that match their tool's schema.
pub(crate) struct Arguments {
    pub value: Value,
    /// What reviewers see and the tool gets. It is written afresh, since with a repeated key the
    /// tool could otherwise read a value that nobody checked.
    pub json: String,
}

/// A call with valid arguments for a tool that is on offer.
pub(crate) struct CheckedCall<'a> {
    pub call: &'a Call,
    pub tool: &'a Offered,
    pub arguments: Arguments,
}

impl CheckedCall<'_> {
    pub fn result(&self, content: impl ToString) -> CallResult {
        CallResult::success(&self.call.id, &self.call.name, content.to_string())
    }
}

impl Arguments {
    /// Text that the schema requires.
    pub fn required_text(&self, key: &str) -> Result<&str, Refusal> {
        self.value[key].as_str().ok_or_else(|| {
            let failure = Code::ToolArgumentsInvalid.because(format!("Give `{key}`."));
            Refusal::from(failure).with("property", key)
        })
    }

    /// Models fill optional text with `""` when they mean to leave it out.
    pub fn text(&self, key: &str) -> Option<&str> {
        self.value[key].as_str().filter(|text| !text.is_empty())
    }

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
        // Models fill the optional arguments of built-in tools with null.
        let is_provided = tool
            .definition()
            .is_some_and(|tool| tool.action.is_provided());
        if is_provided || matches!(tool.kind, ToolKind::Builtin(_)) {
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

/// Whether a delegate tool passes on only its `prompt`. Otherwise it passes on all its arguments.
pub(crate) fn is_plain_prompt(arguments: &Value) -> bool {
    arguments.as_object().is_some_and(|keys| keys.len() == 1) && arguments["prompt"].is_string()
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
    let mut parts = Vec::new();
    match json.as_bytes().first() {
        Some(b'{') => {
            for (key, value) in serde_json::from_str::<IndexMap<String, &RawValue>>(json)? {
                parts.push(format!("{}:{}", Value::from(key), compact(value.get())?));
            }
            Ok(format!("{{{}}}", parts.join(",")))
        }
        Some(b'[') => {
            for item in serde_json::from_str::<Vec<&RawValue>>(json)? {
                parts.push(compact(item.get())?);
            }
            Ok(format!("[{}]", parts.join(",")))
        }
        Some(b'"') => Ok(serde_json::from_str::<Value>(json)?.to_string()),
        _ => Ok(json.to_owned()),
    }
}
