//! A tool's schema in a form that every provider takes.
//!
//! It may allow more than the original, which is what arguments are checked against.

use serde_json::{Map, Value, json};

type Keywords = Map<String, Value>;

/// Refused at the root of a tool's schema.
const NOT_AT_ROOT: [&str; 7] = ["$ref", "allOf", "anyOf", "oneOf", "not", "enum", "const"];

/// References can go round in circles, and branches can multiply.
const MAX_BRANCHES: usize = 1000;
const MAX_DEPTH: usize = 16;

pub(super) fn portable(original: &Value) -> Value {
    let mut schema = original.clone();
    if let Some(root) = schema.as_object_mut()
        && NOT_AT_ROOT
            .iter()
            .any(|keyword| root.contains_key(*keyword))
    {
        flatten(root, original);
    }
    visit(&mut schema, &mut |keywords| {
        let is_array = keywords
            .get("type")
            .is_some_and(|kind| kind == "array" || items(kind).iter().any(|kind| kind == "array"));
        if is_array {
            keywords.entry("items").or_insert(json!({}));
        }
    });
    schema
}

/// Puts the properties of all branches in the root.
fn flatten(root: &mut Keywords, original: &Value) {
    let mut reader = ShapeReader {
        root: original,
        branches_left: MAX_BRANCHES,
    };
    let shape = reader.read(original, 0);
    root.insert("properties".to_owned(), shape.properties.into());
    root.insert("required".to_owned(), shape.required.into());

    let alternatives = items(&original["anyOf"])
        .iter()
        .chain(items(&original["oneOf"]));
    let alternatives: Vec<_> = alternatives
        .map(|branch| reader.read(branch, 0).required.join(" and "))
        .collect();
    if alternatives.len() > 1 && alternatives.iter().all(|names| !names.is_empty()) {
        let written = original["description"].as_str().unwrap_or("");
        let description = format!("{written}\nGive {}.", alternatives.join(", or "));
        root.insert("description".to_owned(), description.trim().into());
    }

    for keyword in NOT_AT_ROOT {
        if let Some(branches) = root.remove(keyword) {
            keep_if_referred_to(root, keyword, branches);
        }
    }
}

/// Generators point at the first use of a type, which may be in a branch.
fn keep_if_referred_to(root: &mut Keywords, keyword: &str, branches: Value) {
    let old_place = format!("#/{keyword}/");
    let name = format!("root_{keyword}");
    if !Value::from(root.clone())
        .to_string()
        .contains(&format!("\"{old_place}"))
    {
        return;
    }
    if let Some(definitions) = root.entry("$defs").or_insert(json!({})).as_object_mut() {
        definitions.insert(name.clone(), json!({ keyword: branches }));
    }
    visit_keywords(root, &mut |keywords| {
        if let Some(Value::String(target)) = keywords.get_mut("$ref")
            && target.starts_with(&old_place)
        {
            target.insert_str(1, &format!("/$defs/{name}"));
        }
    });
}

/// What an object schema says of its properties.
#[derive(Default)]
struct Shape {
    properties: Keywords,
    required: Vec<String>,
}

struct ShapeReader<'a> {
    root: &'a Value,
    branches_left: usize,
}

impl ShapeReader<'_> {
    fn read(&mut self, schema: &Value, depth: usize) -> Shape {
        let mut shape = Shape::default();
        if depth > MAX_DEPTH || self.branches_left == 0 {
            return shape;
        }
        self.branches_left -= 1;
        if let Some(properties) = schema["properties"].as_object() {
            shape.properties.clone_from(properties);
        }
        let required = items(&schema["required"]).iter().filter_map(Value::as_str);
        shape.required.extend(required.map(str::to_owned));

        let target = schema["$ref"]
            .as_str()
            .and_then(|target| target.strip_prefix('#'));
        let referred = target.and_then(|pointer| self.root.pointer(pointer));
        for part in referred.into_iter().chain(items(&schema["allOf"])) {
            shape.add(self.read(part, depth + 1));
        }
        for keyword in ["anyOf", "oneOf"] {
            let branches = items(&schema[keyword]).iter();
            let branches = branches.map(|branch| self.read(branch, depth + 1));
            if let Some(either) = branches.reduce(Shape::or) {
                shape.add(either);
            }
        }
        shape
    }
}

impl Shape {
    /// Both must hold.
    fn add(&mut self, other: Self) {
        for (name, property) in other.properties {
            self.properties.entry(name).or_insert(property);
        }
        for name in other.required {
            if !self.required.contains(&name) {
                self.required.push(name);
            }
        }
    }

    /// Either may hold.
    fn or(mut self, other: Self) -> Self {
        self.required.retain(|name| other.required.contains(name));
        for (name, theirs) in other.properties {
            let Some(ours) = self.properties.get_mut(&name) else {
                self.properties.insert(name, theirs);
                continue;
            };
            if *ours == theirs {
                continue;
            }
            match ours.get_mut("anyOf").and_then(Value::as_array_mut) {
                Some(choices) if choices.contains(&theirs) => {}
                Some(choices) => choices.push(theirs),
                None => *ours = json!({ "anyOf": [ours.take(), theirs] }),
            }
        }
        self
    }
}

/// Calls `act` on a schema and on each schema in it, but not on data such as a default.
fn visit(schema: &mut Value, act: &mut impl FnMut(&mut Keywords)) {
    match schema {
        Value::Object(keywords) => visit_keywords(keywords, act),
        Value::Array(schemas) => schemas.iter_mut().for_each(|schema| visit(schema, act)),
        _ => {}
    }
}

fn visit_keywords(keywords: &mut Keywords, act: &mut impl FnMut(&mut Keywords)) {
    act(keywords);
    for (keyword, value) in keywords {
        match (keyword.as_str(), value) {
            (
                "properties" | "patternProperties" | "$defs" | "definitions",
                Value::Object(named),
            ) => {
                named.values_mut().for_each(|schema| visit(schema, act));
            }
            (
                "items" | "prefixItems" | "additionalProperties" | "allOf" | "anyOf" | "oneOf",
                inner,
            ) => visit(inner, act),
            _ => {}
        }
    }
}

fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_branches_of_a_choice_become_one_object() {
        let kind = |name: &str| json!({ "const": name });
        let schema = portable(&json!({
            "type": "object",
            "oneOf": [
                { "$ref": "#/$defs/page" },
                { "properties": { "kind": kind("link"), "url": {} }, "required": ["kind", "url"] },
            ],
            "$defs": {
                "page": {
                    "properties": { "kind": kind("page"), "id": {} },
                    "required": ["kind", "id"],
                },
            },
        }));
        assert!(schema["oneOf"].is_null());
        assert_eq!(
            schema["properties"],
            json!({ "kind": { "anyOf": [kind("page"), kind("link")] }, "id": {}, "url": {} })
        );
        assert_eq!(schema["required"], json!(["kind"]));
        assert_eq!(schema["description"], "Give kind and id, or kind and url.");
    }

    #[test]
    fn a_reference_into_a_branch_still_resolves() {
        let schema = portable(&json!({
            "anyOf": [
                { "properties": { "from": { "type": "integer" } } },
                { "properties": { "to": { "$ref": "#/anyOf/0/properties/from" } } },
                { "$ref": "#" },
            ],
        }));
        let validator = jsonschema::validator_for(&schema).unwrap();
        assert!(validator.is_valid(&json!({ "to": 1 })));
        assert!(!validator.is_valid(&json!({ "to": "one" })));
    }

    #[test]
    fn an_array_gets_items_and_data_stays_as_it_is() {
        let bare = json!({ "type": ["array", "null"] });
        let schema =
            portable(&json!({ "properties": { "tags": bare, "type": { "default": bare } } }));
        assert_eq!(schema["properties"]["tags"]["items"], json!({}));
        assert_eq!(schema["properties"]["type"]["default"], bare);
    }
}
