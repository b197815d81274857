//! Conditions: CEL expressions, compiled once, or functions of an extension.

mod cost;

use std::{
    collections::HashMap,
    sync::{Arc, LazyLock, Mutex, PoisonError},
    thread,
    time::{Duration, Instant},
};

use cel::{Context, ExecutionError, Program};
use cost::{Cost, MAX_GROWTH};
use serde_json::Value;

use crate::{Function, links::Names, problem::suggest, reader::Item, survey::Note};

/// Building the standard library costs far more than evaluating a condition.
static STANDARD: LazyLock<Context<'static, 'static>> = LazyLock::new(Context::default);

/// Parsing and evaluating recurse, so an expression's length bounds the stack that they need.
const MAX_SOURCE_BYTES: usize = 2000;
const PARSER_STACK_BYTES: usize = 512 << 20;

/// With larger variables, even an expression without a loop can hold up a thread.
const MAX_QUICK_BYTES: usize = 64 * 1024;
/// A condition that fails for one call usually fails for many.
const LOG_PERIOD: Duration = Duration::from_secs(10);
/// The names that CEL itself defines.
const TYPES: [&str; 10] = [
    "int",
    "uint",
    "double",
    "bool",
    "string",
    "bytes",
    "list",
    "map",
    "null_type",
    "type",
];

/// Something that is decided while a run is at work.
#[derive(Clone, Debug)]
pub enum Condition {
    /// By an expression.
    Cel(Expression),
    /// By a function of an extension.
    Extension(Function),
}

impl Condition {
    /// `variables` are its own, beside those that every condition has. `words` are other values
    /// that the key accepts.
    pub(crate) fn read(
        item: &Item<'_>,
        names: &Names<'_>,
        variables: &[&str],
        words: &[&str],
    ) -> Option<Self> {
        if item.takes_map() {
            return Function::read_wrapped(item, names).map(Self::Extension);
        }
        Expression::read(item, variables, words).map(Self::Cel)
    }
}

/// A compiled CEL expression.
#[derive(Clone, Debug)]
pub struct Expression(Arc<Compiled>);

#[derive(Debug)]
struct Compiled {
    program: Program,
    cost: Cost,
    fingerprint: String,
    /// Its keys in the configuration.
    place: String,
    last_logged: Mutex<Option<Instant>>,
}

impl Expression {
    pub(crate) fn read(item: &Item<'_>, variables: &[&str], words: &[&str]) -> Option<Self> {
        let variables = &[variables, &["principal", "user", "metadata"]].concat();
        item.note(|| Note::Flag);
        item.note(|| Note::Keyword("maxLength", MAX_SOURCE_BYTES.into()));
        let source = if item.json().is_boolean() {
            item.json().to_string()
        } else {
            item.text()?
        };
        let usage = format!("write a CEL expression over `{}`", variables.join("`, `"));
        if source.len() > MAX_SOURCE_BYTES {
            item.reject(
                format!("the expression is longer than {MAX_SOURCE_BYTES} bytes"),
                "shorten it, or move it to an extension",
            );
            return None;
        }
        let compiled = thread::scope(|scope| {
            let parser = thread::Builder::new()
                .stack_size(PARSER_STACK_BYTES)
                .spawn_scoped(scope, || {
                    Program::compile(&source)
                        .map(|program| (Cost::of(program.expression()), program))
                });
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
        let (cost, program) = program.ok()?;
        if cost.builds_too_much() {
            let cause = format!(
                "the expression can build a value of over {MAX_GROWTH} times the size of its \
                 variables"
            );
            item.reject(
                cause,
                "join fewer texts and lists, or move it to an extension",
            );
            return None;
        }
        if cost.has_computed_pattern && !item.is_stored() {
            item.reject(
                "the pattern of `matches` is not a literal text",
                "write the pattern out, or move it to an extension",
            );
            return None;
        }
        // Macros such as `exists(x, …)` bind names of their own.
        let bound = |name: &str| {
            name.starts_with('@') || source.replace(' ', "").contains(&format!("({name},"))
        };
        let references = program.references();
        let mut used = references.variables();
        used.sort_unstable();
        if let Some(name) = used
            .iter()
            .find(|name| !variables.contains(name) && !TYPES.contains(name) && !bound(name))
        {
            let hint = suggest(name, variables.iter().chain(words).copied()).unwrap_or_default();
            item.reject(
                format!("`{name}` is not a variable here"),
                format!("{usage}: {hint}"),
            );
            return None;
        }
        Some(Self(Arc::new(Compiled {
            program,
            cost,
            fingerprint: crate::fingerprint([source]),
            place: item.place(),
            last_logged: Mutex::default(),
        })))
    }

    /// Changes when its text does.
    pub fn fingerprint(&self) -> &str {
        &self.0.fingerprint
    }

    /// Whether it is sure to be so quick with these variables that it needs neither a time limit
    /// nor a thread of its own.
    pub fn is_quick(&self, variables: &Value) -> bool {
        !self.0.cost.can_be_slow && size_of(variables) <= MAX_QUICK_BYTES
    }

    /// Evaluates with the keys of `variables` in scope, for as long as `is_out_of_time` allows.
    ///
    /// `None` unless that gives a boolean or text. The cause is then logged, and the caller takes
    /// the safe side.
    pub fn evaluate(
        &self,
        variables: &Value,
        is_out_of_time: impl Fn() -> bool + Send + Sync,
    ) -> Option<Value> {
        let mut scope = STANDARD.new_inner_scope();
        for (name, value) in variables.as_object()? {
            scope.add_variable_from_value(name.as_str(), to_cel(value));
        }
        scope.set_interrupt(&is_out_of_time);
        let cause = match self.0.program.execute(&scope) {
            Ok(cel::Value::Bool(flag)) => return Some(flag.into()),
            Ok(cel::Value::String(text)) => return Some(text.as_str().into()),
            Ok(_) => "its value is neither true, false nor a text".to_owned(),
            Err(error) => describe(&error),
        };
        self.log_failure(&cause);
        None
    }

    fn log_failure(&self, cause: &str) {
        let mut last_logged = self
            .0
            .last_logged
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        if last_logged.is_none_or(|at| at.elapsed() > LOG_PERIOD) {
            *last_logged = Some(Instant::now());
            tracing::warn!(
                "the condition at {} cannot be evaluated, so it takes the safe side: {cause}",
                self.0.place
            );
        }
    }
}

/// Leaves values out, since they are what users and models have said.
fn describe(error: &ExecutionError) -> String {
    use ExecutionError::*;
    match error {
        Interrupted => "it ran out of time".to_owned(),
        NoSuchKey(key) => format!(
            "there is no key {:?}; test for it with has()",
            &key[..key.floor_char_boundary(64)]
        ),
        NoSuchOverload(_)
        | UndeclaredReference(_)
        | UnexpectedType { .. }
        | InvalidArgumentCount { .. } => error.to_string(),
        ValuesNotComparable(left, right) => {
            format!(
                "a {} cannot be compared with a {}",
                left.type_of(),
                right.type_of()
            )
        }
        FunctionError { function, .. } => format!("`{function}` failed"),
        DivisionByZero(_) | RemainderByZero(_) => "it divides by zero".to_owned(),
        Overflow(..) => "a number overflowed".to_owned(),
        IndexOutOfBounds(_) => "an index is out of bounds".to_owned(),
        _ => "an operator does not fit the types of its values".to_owned(),
    }
}

/// Roughly the bytes of a value as JSON.
fn size_of(value: &Value) -> usize {
    match value {
        Value::String(text) => text.len(),
        Value::Array(items) => items.iter().map(|item| 1 + size_of(item)).sum(),
        Value::Object(keys) => keys
            .iter()
            .map(|(key, value)| 1 + key.len() + size_of(value))
            .sum(),
        _ => 8,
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
        Value::Object(keys) => keys
            .iter()
            .map(|(key, value)| (key.as_str(), to_cel(value)))
            .collect::<HashMap<_, _>>()
            .into(),
    }
}
