//! Conditions: CEL expressions, compiled once, or functions of an extension.

use std::{
    collections::HashMap,
    sync::{Arc, LazyLock},
    thread,
};

use cel::{Context, Program};
use serde_json::Value;

use crate::{Function, links::Names, problem::suggest, reader::Item};

/// Building the standard library costs far more than evaluating a condition.
static STANDARD: LazyLock<Context<'static, 'static>> = LazyLock::new(Context::default);

/// Parsing and evaluating recurse, so an expression's length bounds the stack that they need.
const MAX_SOURCE_BYTES: usize = 2000;
const PARSER_STACK_BYTES: usize = 512 << 20;

/// The names that CEL itself defines.
const TYPES: [&str; 10] = ["int", "uint", "double", "bool", "string", "bytes", "list", "map", "null_type", "type"];

#[derive(Clone, Debug)]
pub enum Condition {
    Cel(Expression),
    Extension(Function),
}

impl Condition {
    /// `variables` are its own, beside those that every condition has. `words` are other values that the key accepts.
    pub(crate) fn read(item: &Item<'_>, names: &Names<'_>, variables: &[&str], words: &[&str]) -> Option<Self> {
        if item.is_map() {
            return Function::read_wrapped(item, names).map(Self::Extension);
        }
        Expression::read(item, variables, words).map(Self::Cel)
    }
}

#[derive(Clone, Debug)]
pub struct Expression(Arc<Program>);

impl Expression {
    pub(crate) fn read(item: &Item<'_>, variables: &[&str], words: &[&str]) -> Option<Self> {
        let variables = &[variables, &["principal", "metadata"]].concat();
        let source = if item.json().is_boolean() { item.json().to_string() } else { item.text()? };
        let usage = format!("write a CEL expression over `{}`", variables.join("`, `"));
        if source.len() > MAX_SOURCE_BYTES {
            item.reject(
                format!("the expression is longer than {MAX_SOURCE_BYTES} bytes"),
                "shorten it, or move it to an extension",
            );
            return None;
        }
        let compiled = thread::scope(|scope| {
            let parser =
                thread::Builder::new().stack_size(PARSER_STACK_BYTES).spawn_scoped(scope, || Program::compile(&source));
            parser.ok()?.join().ok()
        });
        let compiled = compiled.or_else(|| {
            item.reject("the expression cannot be compiled", &usage);
            None
        })?;
        let program = compiled.map_err(|errors| {
            let first = errors.errors.first().map_or("", |error| error.msg.as_str());
            item.reject(format!("not a valid CEL expression: {first}"), &usage);
        });
        let program = program.ok()?;
        // Macros such as `exists(x, …)` bind names of their own.
        let bound = |name: &str| name.starts_with('@') || source.replace(' ', "").contains(&format!("({name},"));
        let references = program.references();
        let mut used = references.variables();
        used.sort_unstable();
        if let Some(name) = used.iter().find(|name| !variables.contains(name) && !TYPES.contains(name) && !bound(name))
        {
            let hint = suggest(name, variables.iter().chain(words).copied()).unwrap_or_default();
            item.reject(format!("`{name}` is not a variable here"), format!("{usage}: {hint}"));
            return None;
        }
        Some(Self(Arc::new(program)))
    }

    /// Evaluates with the keys of `variables` in scope. `None` unless that gives a boolean or text.
    pub fn evaluate(&self, variables: &Value) -> Option<Value> {
        let mut scope = STANDARD.new_inner_scope();
        for (name, value) in variables.as_object()? {
            scope.add_variable_from_value(name.as_str(), to_cel(value));
        }
        match self.0.execute(&scope).ok()? {
            cel::Value::Bool(flag) => Some(flag.into()),
            cel::Value::String(text) => Some(text.as_str().into()),
            _ => None,
        }
    }

    /// `None` if the condition cannot be evaluated; the caller takes the safe side.
    pub fn holds(&self, variables: &Value) -> Option<bool> {
        self.evaluate(variables)?.as_bool()
    }
}

/// Whole numbers become `int`, the type of CEL's literals; as `uint`, `args.n + 1` would fail.
fn to_cel(value: &Value) -> cel::Value {
    match value {
        Value::Null => cel::Value::Null,
        Value::Bool(flag) => cel::Value::Bool(*flag),
        Value::Number(number) => match number.as_i64() {
            Some(whole) => cel::Value::Int(whole),
            None => number.as_f64().map_or(cel::Value::Null, cel::Value::Float),
        },
        Value::String(text) => text.as_str().into(),
        Value::Array(items) => items.iter().map(to_cel).collect::<Vec<_>>().into(),
        Value::Object(keys) => {
            keys.iter().map(|(key, value)| (key.as_str(), to_cel(value))).collect::<HashMap<_, _>>().into()
        }
    }
}
