//! JSON on its way through `google.protobuf.Value`, as A2A carries data, where every number is a
//! double.

use std::collections::HashMap;

use serde_json::Value;

type Metadata = Option<HashMap<String, Value>>;

const KEY: &str = "dev.retinue/json";

/// Metadata that holds the data again as text, so that long numbers keep their digits.
pub fn keep(data: &Value) -> Metadata {
    Some([(KEY.to_owned(), data.to_string().into())].into())
}

/// The data as it was kept, or else with `1.0` as `1` again.
pub fn restore(data: &Value, metadata: &Metadata) -> Value {
    let kept = metadata
        .as_ref()
        .and_then(|metadata| serde_json::from_str(metadata.get(KEY)?.as_str()?).ok());
    kept.unwrap_or_else(|| whole(data))
}

fn whole(value: &Value) -> Value {
    match (value, value.as_f64()) {
        (_, Some(number)) if number.fract() == 0.0 && number.abs() < 2_f64.powi(53) => {
            (number as i64).into()
        }
        (Value::Array(items), _) => items.iter().map(whole).collect(),
        (Value::Object(keys), _) => keys
            .iter()
            .map(|(key, value)| (key.clone(), whole(value)))
            .collect(),
        _ => value.clone(),
    }
}
