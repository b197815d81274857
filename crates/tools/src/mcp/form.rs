//! A form that a server wants a person to fill in, as one question for each of its fields.

use retinue_agent::PersonsReply;
use retinue_config::Schema;
use retinue_model::{Question, clip};
use rmcp::model::{ElicitRequestParams, ElicitResult, ElicitationAction};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

const MAX_FIELDS: usize = 20;
const MAX_FORM_BYTES: usize = 64 * 1024;
const MAX_TEXT_CHARS: usize = 4000;

const YES: &str = "yes";
const NO: &str = "no";
/// The answer that leaves an optional field empty.
const SKIP: &str = "skip";

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Form {
    pub message: String,
    pub schema: Value,
    values: Map<String, Value>,
    stage: Stage,
}

#[derive(Clone, Serialize, Deserialize)]
enum Stage {
    /// `fault` is what was wrong with the last answer to it.
    AtField {
        index: usize,
        fault: Option<String>,
    },
    Filled,
    Declined,
}

impl Form {
    /// Fails with a sentence if it cannot be put to a person.
    pub fn new(request: ElicitRequestParams) -> Result<Self, String> {
        let ElicitRequestParams::FormElicitationParams {
            message,
            requested_schema,
            ..
        } = request
        else {
            return Err("only a form can be put to the user, and not a link".to_owned());
        };
        let form = Self {
            message: clip(&message, MAX_TEXT_CHARS).into_owned(),
            schema: serde_json::to_value(requested_schema).map_err(|error| error.to_string())?,
            values: Map::new(),
            stage: Stage::AtField {
                index: 0,
                fault: None,
            },
        };
        if form.field(MAX_FIELDS).is_some() || form.schema.to_string().len() > MAX_FORM_BYTES {
            return Err(format!(
                "a form may have {MAX_FIELDS} fields and {MAX_FORM_BYTES} bytes"
            ));
        }
        Ok(form)
    }

    pub fn asks_the_same_as(&self, other: &Self) -> bool {
        self.message == other.message && self.schema == other.schema
    }

    pub fn is_open(&self) -> bool {
        matches!(self.stage, Stage::AtField { .. })
    }

    /// `None` once it is filled in or declined.
    pub fn question(&self, server: &str) -> Option<Question> {
        let Stage::AtField { index, fault } = &self.stage else {
            return None;
        };
        let mut question = Question {
            text: format!("The MCP server `{server}` asks: {}", self.message),
            options: vec![YES.to_owned(), NO.to_owned()],
            allow_free_text: false,
        };
        let Some((name, field)) = self.field(*index) else {
            return Some(question);
        };
        let choices = choices(field);
        question.options = choices.into_iter().map(|(label, _)| label).collect();
        question.allow_free_text = question.options.is_empty() || field["type"] == "array";
        question.text += &format!("\n{}", label(name, field));
        if !self.requires(name) {
            question.options.push(SKIP.to_owned());
        }
        if let Some(fault) = fault {
            question.text += &format!("\nThe last answer did not fit: {fault}.");
        }
        Some(question)
    }

    pub fn take(&mut self, reply: &PersonsReply) {
        let Stage::AtField { index, .. } = self.stage else {
            return;
        };
        self.stage = match reply {
            PersonsReply::Declined => Stage::Declined,
            PersonsReply::Answer(answer) => self.fill(index, answer),
        };
    }

    /// A form without fields asks for a confirmation.
    fn fill(&mut self, index: usize, answer: &str) -> Stage {
        let Some((name, field)) = self.field(index) else {
            return if answer == YES {
                Stage::Filled
            } else {
                Stage::Declined
            };
        };
        if answer != SKIP || self.requires(name) {
            match value_of(field, answer) {
                Ok(value) => self.values.insert(name.clone(), value),
                Err(fault) => {
                    return Stage::AtField {
                        index,
                        fault: Some(fault),
                    };
                }
            };
        }
        match self.field(index + 1) {
            Some(_) => Stage::AtField {
                index: index + 1,
                fault: None,
            },
            None => Stage::Filled,
        }
    }

    pub fn response(&self) -> ElicitResult {
        let Stage::Filled = self.stage else {
            return ElicitResult::new(ElicitationAction::Decline);
        };
        ElicitResult::new(ElicitationAction::Accept).with_content(self.values.clone().into())
    }

    fn field(&self, index: usize) -> Option<(&String, &Value)> {
        self.schema["properties"].as_object()?.iter().nth(index)
    }

    fn requires(&self, name: &str) -> bool {
        items(&self.schema["required"])
            .iter()
            .any(|required| required == name)
    }
}

fn label(name: &str, field: &Value) -> String {
    let mut label = field["title"].as_str().unwrap_or(name).to_owned();
    if let Some(description) = field["description"].as_str() {
        label += &format!(": {description}");
    }
    if field["type"] == "array" {
        label += " (one or more, with commas between them)";
    }
    clip(&label, MAX_TEXT_CHARS).into_owned()
}

/// What a person can choose from, each with the value that it stands for.
fn choices(field: &Value) -> Vec<(String, Value)> {
    if field["type"] == "boolean" {
        return vec![(YES.to_owned(), true.into()), (NO.to_owned(), false.into())];
    }
    let field = field.get("items").unwrap_or(field);
    let plain = items(&field["enum"]).iter().map(|value| (value, value));
    let titled = items(&field["oneOf"]).iter().chain(items(&field["anyOf"]));
    let titled = titled.map(|choice| (&choice["title"], &choice["const"]));
    let labelled =
        |(label, value): (&Value, &Value)| Some((label.as_str()?.to_owned(), value.clone()));
    plain.chain(titled).filter_map(labelled).collect()
}

fn value_of(field: &Value, answer: &str) -> Result<Value, String> {
    let choices = choices(field);
    let chosen = |answer: &str| match choices.iter().find(|(label, _)| label == answer) {
        Some((_, value)) => value.clone(),
        None => answer.into(),
    };
    let value = match field["type"].as_str() {
        Some("number" | "integer") => serde_json::from_str(answer).unwrap_or(answer.into()),
        Some("array") => answer.split(',').map(str::trim).map(chosen).collect(),
        _ => chosen(answer),
    };
    if let Ok(schema) = Schema::compile(field) {
        schema.check(&value).map_err(|mismatch| mismatch.message)?;
    }
    Ok(value)
}

fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn filled(properties: Value, answers: &[&str]) -> Value {
        let schema = json!({ "type": "object", "properties": properties, "required": ["a"] });
        let request = json!({ "message": "Which?", "requestedSchema": schema });
        let mut form = Form::new(serde_json::from_value(request).unwrap()).unwrap();
        for answer in answers {
            assert!(form.question("shop").is_some());
            form.take(&PersonsReply::Answer((*answer).to_owned()));
        }
        assert!(form.question("shop").is_none());
        serde_json::to_value(form.response()).unwrap()
    }

    #[test]
    fn each_field_is_asked_for_until_its_answer_fits() {
        let properties = json!({
            "a": { "type": "integer", "minimum": 1 },
            "b": { "type": "boolean" },
            "c": { "type": "string" },
            "d": { "type": "string", "oneOf": [{ "const": "r", "title": "Red" }] },
            "e": { "type": "array", "items": { "type": "string", "enum": ["x", "y"] } },
        });
        let answers = ["skip", "0", "2", "no", "skip", "Red", "x, z", "x, y"];
        assert_eq!(
            filled(properties, &answers)["content"],
            json!({ "a": 2, "b": false, "d": "r", "e": ["x", "y"] })
        );
    }

    #[test]
    fn a_form_without_fields_is_a_confirmation() {
        assert_eq!(filled(json!({}), &["yes"])["action"], "accept");
        assert_eq!(filled(json!({}), &["no"])["action"], "decline");
    }
}
