//! The configuration's JSON Schema, generated from the reader.
//!
//! The reader is run on an empty document, and notes what it asks for at each place. Whatever is
//! new in those notes gives a sample that goes one step further: a value for a key, an item for a
//! list, each word of a choice. When no sample brings anything new, every place has been seen.

use std::{collections::VecDeque, path::Path};

use indexmap::IndexMap;
use serde_json::{Map, Value, json};

use crate::{Config, document::Node, reader::Reader};

pub(crate) const NAME_PATTERN: &str = "^[A-Za-z0-9_-]{1,64}$";
/// `first/second`, such as a model or a function.
pub(crate) const QUALIFIED_PATTERN: &str = "^[^/]+/.";

/// A value that is there only to be asked about.
const PROBE: &str = "probe";
/// The step of a path into any entry of a map with free keys.
const ENTRY: &str = "*";
/// The step into any item of a list.
const ITEM: &str = "[0]";
/// No file can lie beside this one, so the paths in a sample find nothing to read.
const NOWHERE: &str = "/dev/null/retinue.yaml";

/// What the reader asks of the value at one place.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Note {
    Text,
    /// Text must match this.
    Pattern(&'static str),
    Choice(Vec<String>),
    Flag,
    Whole {
        least: u64,
        most: u64,
    },
    Amount,
    List,
    /// A JSON Schema keyword that no getter implies, such as `minItems`.
    Keyword(&'static str, Value),
    /// A map, with any keys unless other notes say which.
    Map,
    /// A map whose entries all have one form.
    Entries,
    /// The keys of those entries must match this.
    EntryNames(&'static str),
    Key {
        name: String,
        description: String,
        emptiness: Emptiness,
    },
    Default {
        key: String,
        value: Value,
    },
    /// A map that is written must not be left empty.
    NotEmpty,
    /// One of these keys must be written.
    Required(Vec<String>),
}

/// Whether a key may be written without a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Emptiness {
    Allowed,
    Refused,
}

/// All that has been noted of one place and of those below it.
#[derive(Default)]
struct Place {
    notes: Vec<Note>,
    below: IndexMap<String, Place>,
}

/// The JSON Schema of `retinue.yaml`, for editors.
pub fn json_schema() -> Value {
    let description = "An empty value counts as absent, except for a key that safety depends on. \
        `retinue check` also checks names, files and conditions.";
    let mut schema = Map::new();
    schema.insert(
        "$schema".into(),
        "http://json-schema.org/draft-07/schema#".into(),
    );
    schema.insert("title".into(), "Retinue configuration".into());
    schema.insert("description".into(), description.into());
    schema.extend(survey().rule(Emptiness::Refused));
    schema.into()
}

fn survey() -> Place {
    let mut root = Place::default();
    let mut samples = VecDeque::from([json!({})]);
    while let Some(sample) = samples.pop_front() {
        let document = Node::parse(&sample.to_string(), NOWHERE).expect("JSON is valid YAML");
        let reader = Reader::surveying();
        // A sample is full of mistakes, and the reader goes on after each.
        Config::read(&reader, &document, Path::new(NOWHERE), None).ok();
        for (path, note) in reader.into_notes() {
            let path = path.replace(ITEM, &format!(".{ITEM}"));
            let steps: Vec<_> = path.split('.').filter(|step| !step.is_empty()).collect();
            let place = root.at(&steps);
            if !place.notes.contains(&note) {
                samples.extend(
                    note.probes()
                        .into_iter()
                        .map(|value| with(&sample, &steps, value)),
                );
                place.notes.push(note);
            }
        }
    }
    root
}

/// The sample with another value at one place. The keys that a map has there are kept, since one
/// of them may be why the reader asks for the new one.
fn with(sample: &Value, steps: &[&str], value: Value) -> Value {
    let mut changed = sample.clone();
    let mut place = &mut changed;
    for step in steps {
        place = if *step == ITEM {
            &mut place[0]
        } else {
            &mut place[*step]
        };
    }
    match (place, value) {
        (Value::Object(keys), Value::Object(more)) => keys.extend(more),
        (place, value) => *place = value,
    }
    changed
}

impl Note {
    /// The values that lead the reader further from here.
    fn probes(&self) -> Vec<Value> {
        match self {
            Self::Choice(words) => words.iter().map(|word| json!(word)).collect(),
            Self::List => vec![json!([PROBE])],
            Self::Map => vec![json!({})],
            Self::Entries => vec![json!({ ENTRY: PROBE })],
            Self::Key { name, .. } => vec![json!({ name: PROBE })],
            _ => Vec::new(),
        }
    }

    fn json_type(&self) -> Option<&'static str> {
        match self {
            Self::Text | Self::Pattern(_) => Some("string"),
            Self::Flag => Some("boolean"),
            Self::Whole { .. } => Some("integer"),
            Self::Amount => Some("number"),
            Self::List => Some("array"),
            Self::Map | Self::Entries | Self::Key { .. } => Some("object"),
            Self::Choice(_)
            | Self::NotEmpty
            | Self::Keyword(..)
            | Self::EntryNames(_)
            | Self::Default { .. }
            | Self::Required(_) => None,
        }
    }
}

impl Place {
    fn at(&mut self, steps: &[&str]) -> &mut Self {
        steps.iter().fold(self, |place, step| {
            place.below.entry((*step).to_owned()).or_default()
        })
    }

    fn rule(&self, emptiness: Emptiness) -> Map<String, Value> {
        let mut types = Vec::new();
        for json_type in self.notes.iter().filter_map(Note::json_type) {
            if !types.contains(&json_type) {
                types.push(json_type);
            }
        }
        if emptiness == Emptiness::Allowed {
            types.push("null");
        }
        // Each keyword applies only to values of its own type, so all the forms can share one rule.
        let mut rule =
            json!({ "type": if let [only] = types[..] { json!(only) } else { json!(types) } });
        let mut choice = None;
        for note in &self.notes {
            match note {
                Note::Choice(words) => choice = Some(json!({ "enum": words })),
                note => self.add_keywords(note, &mut rule),
            }
        }
        let rule = match choice {
            Some(choice) if types.is_empty() => choice,
            Some(choice) => json!({ "anyOf": [choice, rule] }),
            None => rule,
        };
        let Value::Object(rule) = rule else {
            unreachable!("it was made as an object")
        };
        rule
    }

    fn add_keywords(&self, note: &Note, rule: &mut Value) {
        match note {
            Note::Text | Note::Flag | Note::Map | Note::Choice(_) | Note::NotEmpty => {}
            Note::Pattern(pattern) => rule["pattern"] = json!(pattern),
            Note::Whole { least, most } => {
                rule["minimum"] = json!(least);
                rule["maximum"] = json!(most);
            }
            Note::Keyword(name, value) => rule[name] = value.clone(),
            Note::Amount => rule["minimum"] = json!(0),
            Note::List => rule["items"] = self.below[ITEM].rule(Emptiness::Refused).into(),
            Note::Entries => {
                let entry = &self.below[ENTRY];
                rule["additionalProperties"] = entry.rule(entry.emptiness_as_entry()).into();
            }
            Note::EntryNames(pattern) => rule["propertyNames"] = json!({ "pattern": pattern }),
            Note::Key {
                name,
                description,
                emptiness,
            } => {
                let emptiness = if self.requires(name) {
                    Emptiness::Refused
                } else {
                    *emptiness
                };
                let mut property = Map::from_iter([("description".to_owned(), json!(description))]);
                property.extend(self.below[name].rule(emptiness));
                rule["additionalProperties"] = json!(false);
                rule["properties"][name] = property.into();
            }
            Note::Default { key, value } => rule["properties"][key]["default"] = value.clone(),
            Note::Required(keys) => match &keys[..] {
                [key] => push(&mut rule["required"], json!(key)),
                keys => {
                    let given = json!({ "not": { "type": "null" } });
                    let way =
                        |key: &String| json!({ "required": [key], "properties": { key: given } });
                    let ways: Vec<_> = keys.iter().map(way).collect();
                    push(&mut rule["allOf"], json!({ "anyOf": ways }));
                }
            },
        }
    }

    fn requires(&self, key: &str) -> bool {
        self.notes.contains(&Note::Required(vec![key.to_owned()]))
    }

    /// A definition that needs no key can be left empty.
    fn emptiness_as_entry(&self) -> Emptiness {
        let has_keys = self
            .notes
            .iter()
            .any(|note| matches!(note, Note::Key { .. }));
        let needs_keys = self
            .notes
            .iter()
            .any(|note| matches!(note, Note::Required(_) | Note::NotEmpty));
        if has_keys && !needs_keys {
            Emptiness::Allowed
        } else {
            Emptiness::Refused
        }
    }
}

fn push(list: &mut Value, item: Value) {
    match list {
        Value::Array(items) => items.push(item),
        _ => *list = json!([item]),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn entry<'a>(schema: &'a Value, section: &str) -> &'a Value {
        &schema["properties"][section]["additionalProperties"]
    }

    #[test]
    fn a_key_has_the_bounds_and_the_default_that_the_reader_gives_it() {
        let schema = json_schema();
        let expected = json!({
            "description": "Levels of tasks; lead only",
            "type": "integer",
            "minimum": 0,
            "maximum": 32,
            "default": 1,
        });
        assert_eq!(
            entry(&schema, "agents")["properties"]["max_subagent_depth"],
            expected
        );
    }

    #[test]
    fn keys_that_only_one_word_or_one_form_leads_to_are_found() {
        let schema = json_schema();
        assert!(entry(&schema, "providers")["properties"]["file"].is_object());
        let handoff = &entry(&schema, "agents")["properties"]["handoffs"]["items"];
        assert_eq!(handoff["type"], json!(["object", "string"]));
        assert_eq!(
            handoff["properties"]["enabled"]["required"],
            json!(["extension"])
        );
    }

    #[test]
    fn an_agent_needs_a_model_unless_it_is_remote() {
        let validator = jsonschema::validator_for(&json_schema()).unwrap();
        let accepts = |agent: Value| validator.is_valid(&json!({ "agents": { "a": agent } }));
        assert!(accepts(json!({ "model": "openai/m" })));
        assert!(accepts(
            json!({ "remote": { "url": "https://example.com" } })
        ));
        assert!(!accepts(json!({ "description": "Neither" })));
        assert!(!accepts(json!({ "remote": null })));
        assert!(!accepts(
            json!({ "remote": { "url": "https://example.com" }, "tools": [] })
        ));
    }
}
