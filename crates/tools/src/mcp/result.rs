//! What a model reads of a tool's result.

use base64::prelude::{BASE64_STANDARD, Engine};
use retinue_model::as_plain_text;
use rmcp::model::CallToolResult;
use serde_json::Value;

use crate::given::{Given, GivenFile};

/// Servers should repeat their structured content as text. If this many of its values are there,
/// they have.
const VALUES_COMPARED: usize = 200;

/// Its content, and then its structured content unless that says nothing more.
pub(super) fn read(result: &CallToolResult) -> Given {
    let mut parts = Vec::new();
    let mut files = Vec::new();
    for block in result
        .content
        .iter()
        .filter_map(|block| serde_json::to_value(block).ok())
    {
        let Some(file) = file_in(&block) else {
            parts.push(describe(&block));
            continue;
        };
        // As text, it passes hooks and loses the server's secrets.
        match as_plain_text(&file.data) {
            Some(text) => parts.push(text.into_owned()),
            None => files.push(file),
        }
    }
    if let Some(data) = &result.structured_content
        && !is_told_by(data, &parts)
    {
        parts.push(data.to_string());
    }
    Given {
        text: parts.join("\n"),
        files,
    }
}

/// A picture, a sound or a resource of bytes.
fn file_in(block: &Value) -> Option<GivenFile> {
    let encoded = block["data"]
        .as_str()
        .or(block["resource"]["blob"].as_str())?;
    Some(GivenFile {
        name: block["resource"]["uri"].as_str().unwrap_or("").to_owned(),
        data: BASE64_STANDARD.decode(encoded).ok()?.into(),
    })
}

/// Text and text resources as they are; of anything else, a note that it was there.
fn describe(block: &Value) -> String {
    if let Some(text) = block["text"]
        .as_str()
        .or(block["resource"]["text"].as_str())
    {
        return text.to_owned();
    }
    if let Some(uri) = block["uri"].as_str() {
        return format!("[link: {uri}]");
    }
    let kind = block["type"].as_str().unwrap_or("other");
    format!("[{kind} content, which cannot be shown here]")
}

fn is_told_by(data: &Value, parts: &[String]) -> bool {
    let is_copy =
        |part: &String| serde_json::from_str::<Value>(part).is_ok_and(|json| json == *data);
    if parts.iter().any(is_copy) {
        return true;
    }
    let mut values = Vec::new();
    collect_values(data, &mut values);
    let is_told = |value: &String| parts.iter().any(|part| part.contains(value));
    !parts.is_empty() && values.iter().all(is_told)
}

fn collect_values(data: &Value, values: &mut Vec<String>) {
    match data {
        _ if values.len() >= VALUES_COMPARED => {}
        Value::Object(fields) => fields
            .values()
            .for_each(|field| collect_values(field, values)),
        Value::Array(items) => items.iter().for_each(|item| collect_values(item, values)),
        Value::String(text) => values.push(text.clone()),
        Value::Null => {}
        Value::Bool(_) | Value::Number(_) => values.push(data.to_string()),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn structured_content_is_added_only_if_the_text_lacks_some_of_it() {
        for (text, data, expected) in [
            (
                "2 found.",
                json!({ "names": ["ash"] }),
                "2 found.\n{\"names\":[\"ash\"]}",
            ),
            ("ash", json!({ "result": "ash" }), "ash"),
            (
                r#"{"a": "\u00e9"}"#,
                json!({ "a": "é" }),
                r#"{"a": "\u00e9"}"#,
            ),
        ] {
            let content = json!([{ "type": "text", "text": text }]);
            let result = json!({ "content": content, "structuredContent": data });
            assert_eq!(
                read(&serde_json::from_value(result).unwrap()).text,
                expected
            );
        }
    }
}
