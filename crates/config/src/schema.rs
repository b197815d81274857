//! JSON Schemas, compiled once.

mod portable;

use std::sync::Arc;

use jsonschema::{ValidationError, Validator, error::ValidationErrorKind};
use serde_json::{Value, json, value::RawValue};

use crate::{reader::Item, survey::Note};

/// Enough for a model to correct itself without a flood of repeats.
const REPORTED_MISMATCHES: usize = 5;

/// A compiled JSON Schema.
#[derive(Clone, Debug)]
pub struct Schema {
    text: Arc<RawValue>,
    shown: Arc<RawValue>,
    validator: Arc<Validator>,
}

/// How a value fails a schema.
#[derive(Debug)]
pub struct Mismatch {
    /// What does not fit, in words.
    pub message: String,
    /// The first property at fault, as a path with dots.
    pub property: String,
    /// The values that it may have, if it is an enum.
    pub allowed: Option<Value>,
}

impl Schema {
    /// Fails with the cause if it is not a usable schema.
    pub fn compile(schema: &Value) -> Result<Self, String> {
        let validator = jsonschema::validator_for(schema).map_err(|error| error.to_string())?;
        let text = as_text(schema)?;
        Ok(Self {
            shown: text.clone(),
            text,
            validator: Arc::new(validator),
        })
    }

    /// Compiles a schema that is written in this program.
    pub fn builtin(schema: &Value) -> Self {
        Self::compile(schema).expect("built-in schemas are valid")
    }

    pub(crate) fn any_object() -> Self {
        Self::builtin(&json!({ "type": "object", "properties": {} }))
    }

    pub(crate) fn read(item: &Item<'_>) -> Option<Self> {
        item.note(|| Note::Map);
        item.note(|| Note::Flag);
        Self::noting(item, Self::compile(&item.json()))
    }

    /// Providers accept only object schemas for a tool's arguments, and some only with
    /// `properties`.
    pub(crate) fn compile_input(mut schema: Value) -> Result<Self, String> {
        let keys = schema
            .as_object_mut()
            .filter(|keys| keys.get("type").is_none_or(|kind| kind == "object"));
        let keys = keys.ok_or("arguments must be of type `object`")?;
        keys.entry("type").or_insert(json!("object"));
        keys.entry("properties").or_insert(json!({}));
        let compiled = Self::compile(&schema)?;
        Ok(Self {
            shown: as_text(&portable::portable(&schema))?,
            ..compiled
        })
    }

    pub(crate) fn read_input(item: &Item<'_>) -> Option<Self> {
        item.note(|| Note::Map);
        Self::noting(item, Self::compile_input(item.json()))
    }

    fn noting(item: &Item<'_>, compiled: Result<Self, String>) -> Option<Self> {
        let fix = "write it like `{ type: object, properties: { … } }`; a `$ref` may only point \
            inside it";
        compiled
            .map_err(|error| item.reject(format!("not a usable JSON Schema: {error}"), fix))
            .ok()
    }

    /// As it was written.
    pub fn json(&self) -> &RawValue {
        &self.text
    }

    /// As a model is shown it, if it is a tool's.
    pub fn portable_json(&self) -> &RawValue {
        &self.shown
    }

    /// Fails if the value does not fit.
    pub fn check(&self, value: &Value) -> Result<(), Mismatch> {
        if self.validator.is_valid(value) {
            return Ok(());
        }
        let errors: Vec<_> = self
            .validator
            .iter_errors(value)
            .take(REPORTED_MISMATCHES)
            .collect();
        let allowed = match errors.first().map(ValidationError::kind) {
            Some(ValidationErrorKind::Enum { options }) => Some(Value::clone(options)),
            _ => None,
        };
        Err(Mismatch {
            message: errors.iter().map(describe).collect::<Vec<_>>().join("; "),
            property: errors.first().map(property).unwrap_or_default(),
            allowed,
        })
    }
}

fn as_text(schema: &Value) -> Result<Arc<RawValue>, String> {
    let text = serde_json::value::to_raw_value(schema).map_err(|error| error.to_string())?;
    Ok(text.into())
}

fn place(error: &ValidationError<'_>) -> String {
    error
        .instance_path()
        .as_str()
        .trim_start_matches('/')
        .replace('/', ".")
}

fn property(error: &ValidationError<'_>) -> String {
    match error.kind() {
        ValidationErrorKind::Required {
            property: Value::String(name),
        } => format!("{}.{name}", place(error))
            .trim_start_matches('.')
            .to_owned(),
        _ => place(error),
    }
}

/// Names the place and not the value, which can be huge.
fn describe(error: &ValidationError<'_>) -> String {
    let place = place(error);
    let subject = if place.is_empty() {
        "the value".to_owned()
    } else {
        format!("`{place}`")
    };
    match error.kind() {
        ValidationErrorKind::Enum { options } => format!("{subject} must be one of {options}"),
        ValidationErrorKind::Required { .. } => format!("`{}` is required", property(error)),
        ValidationErrorKind::AnyOf { context } | ValidationErrorKind::OneOfNotValid { context } => {
            let firsts = context.iter().filter_map(|errors| errors.first());
            let faults: Vec<_> = firsts.take(REPORTED_MISMATCHES).map(describe).collect();
            format!("{subject} fits none of its forms: {}", faults.join(", or "))
        }
        _ => error.masked_with(subject).to_string(),
    }
}
