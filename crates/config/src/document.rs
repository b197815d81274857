//! A YAML or JSON document as a tree that remembers its lines.

use std::fmt;

use serde::de::{self, Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::Value;
use serde_saphyr::Spanned;

use crate::Problem;

/// Room for thousands of agents, and little enough that a document which is made to explode is
/// refused at once.
const MAX_VALUES: usize = 100_000;
const MAX_TEXT_BYTES: usize = 16 << 20;
const MAX_DEPTH: usize = 64;

#[derive(Debug)]
pub(crate) struct Node {
    pub line: u64,
    pub shape: Shape,
}

#[derive(Debug)]
pub(crate) enum Shape {
    Scalar(Value),
    List(Vec<Node>),
    Map(Vec<(String, Node)>),
}

impl Node {
    pub fn parse(text: &str, file: &str) -> Result<Self, Problem> {
        let budget = serde_saphyr::budget! {
            max_events: MAX_VALUES,
            max_total_scalar_bytes: MAX_TEXT_BYTES,
            max_depth: MAX_DEPTH,
        };
        // Without strict booleans, `no` and `on` would be booleans even as names or enum values.
        let options = serde_saphyr::options! { strict_booleans: true, budget: budget };
        serde_saphyr::from_str_with_options(text, options)
            .map_err(|error| explain(&error, text, file))
    }

    pub fn to_json(&self) -> Value {
        match &self.shape {
            Shape::Scalar(value) => value.clone(),
            Shape::List(items) => items.iter().map(Self::to_json).collect(),
            Shape::Map(pairs) => pairs
                .iter()
                .map(|(key, node)| (key.clone(), node.to_json()))
                .collect(),
        }
    }
}

fn explain(error: &serde_saphyr::Error, text: &str, file: &str) -> Problem {
    let line = error.location().map(|location| location.line());
    let problem = |cause: String, fix: &str| Problem::new(file.to_owned(), line, cause, fix);
    let said = error.without_snippet().to_string();
    // The parser's own limit on nesting has no variant, and a breach inside an alias is wrapped.
    if said.starts_with("budget breached") || said.starts_with("recursion limit") {
        let cause = format!(
            "with its aliases expanded, it is over the limit of {MAX_VALUES} keys and values, \
             {} MiB of text or {MAX_DEPTH} levels",
            MAX_TEXT_BYTES >> 20
        );
        return problem(
            cause,
            "make it smaller or flatter; agents can move to `agent_folders`",
        );
    }
    let cause = format!("not valid YAML or JSON: {said}");
    match text.lines().position(has_false_space) {
        Some(index) => {
            let cause = format!("{cause}; line {} has a non-breaking space", index + 1);
            problem(cause, "replace it with an ordinary space")
        }
        None => problem(
            cause,
            "indent with spaces, and quote text that contains `: ` or ` #`",
        ),
    }
}

/// Text that was pasted from a page can have one where YAML needs a real space, and nobody can see
/// it.
fn has_false_space(line: &str) -> bool {
    line.contains(":\u{a0}") || line.trim_start_matches([' ', '-']).starts_with('\u{a0}')
}

impl<'de> Deserialize<'de> for Node {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let spanned = Spanned::<Shape>::deserialize(deserializer)?;
        Ok(Self {
            line: spanned.referenced.line(),
            shape: spanned.value,
        })
    }
}

impl<'de> Deserialize<'de> for Shape {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(ShapeVisitor)
    }
}

struct ShapeVisitor;

macro_rules! scalars {
    ($($visit:ident $type:ty,)*) => {
        $(fn $visit<E: de::Error>(self, value: $type) -> Result<Shape, E> {
            Ok(Shape::Scalar(value.into()))
        })*
    };
}

impl<'de> Visitor<'de> for ShapeVisitor {
    type Value = Shape;

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("a value")
    }

    scalars! { visit_bool bool, visit_i64 i64, visit_u64 u64, visit_f64 f64, visit_str &str, }

    fn visit_unit<E: de::Error>(self) -> Result<Shape, E> {
        Ok(Shape::Scalar(Value::Null))
    }

    fn visit_none<E: de::Error>(self) -> Result<Shape, E> {
        self.visit_unit()
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut access: A) -> Result<Shape, A::Error> {
        std::iter::from_fn(|| access.next_element().transpose())
            .collect::<Result<_, _>>()
            .map(Shape::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut access: A) -> Result<Shape, A::Error> {
        let mut pairs = Vec::new();
        while let Some((key, node)) = access.next_entry::<Spanned<String>, Node>()? {
            // A block's value starts on the next line, but people look for the key.
            pairs.push((
                key.value,
                Node {
                    line: key.referenced.line(),
                    ..node
                },
            ));
        }
        Ok(Shape::Map(pairs))
    }
}
