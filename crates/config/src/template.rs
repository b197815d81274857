//! Instructions that are written anew for each turn.

use std::{collections::BTreeMap, io::Cursor, sync::LazyLock};

use minijinja::{Environment, ErrorKind, Value};
use regex::Regex;

use crate::{Function, agent::Origin, links::Names, reader::Item};

/// The most that a template or an extension may add to a system prompt.
pub const MAX_INSTRUCTIONS_BYTES: usize = 64 * 1024;

/// Steps of the template engine, which take a few milliseconds in all.
const FUEL: u64 = 100_000;

const VARIABLES: [&str; 3] = ["user", "metadata", "date"];

/// With no extension, it is rendered as plain text.
const NAME: &str = "instructions_template";

static PLACEHOLDER: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"\{\{ *\w+(\.\w+)? *\}\}").expect("the pattern is valid"));

/// Where an agent's instructions for one turn come from.
#[derive(Debug)]
pub enum InstructionsTemplate {
    /// A MiniJinja template.
    Text(Box<Template>),
    /// A function of an extension.
    Extension(Function),
}

/// A compiled template.
#[derive(Debug)]
pub struct Template(Environment<'static>);

/// What a template reads.
pub struct TemplateValues<'a> {
    /// The run's user, or empty.
    pub user: &'a str,
    /// The run's metadata.
    pub metadata: &'a BTreeMap<String, String>,
    /// The day on which the run started.
    pub date: &'a str,
}

impl InstructionsTemplate {
    pub(crate) fn read(item: &Item<'_>, names: &Names<'_>, origin: Origin) -> Option<Self> {
        if item.takes_map() {
            return Function::read_wrapped(item, names).map(Self::Extension);
        }
        let source = item.text()?;
        // Fuel bounds a template's time but not its memory, and workers are shared by tenants.
        if origin == Origin::Registration && has_logic(&source) {
            item.reject(
                "a registered agent's template can only have placeholders such as {{ user }}",
                "use an extension, or define the agent in the configuration file",
            );
            return None;
        }
        Some(Self::Text(Box::new(Template::compile(source, item)?)))
    }
}

impl Template {
    fn compile(source: String, item: &Item<'_>) -> Option<Self> {
        let usage = format!(
            "write a MiniJinja template over `{}`",
            VARIABLES.join("`, `")
        );
        let mut environment = Environment::new();
        environment.set_fuel(Some(FUEL));
        if let Err(error) = environment.add_template_owned(NAME, source) {
            item.reject(describe(&error), usage);
            return None;
        }
        let used = environment
            .get_template(NAME)
            .ok()?
            .undeclared_variables(false);
        let is_known = |name: &str| {
            VARIABLES.contains(&name) || environment.globals().any(|(global, _)| global == name)
        };
        if let Some(unknown) = used.iter().filter(|name| !is_known(name)).min() {
            item.reject(format!("there is no variable `{unknown}`"), usage);
            return None;
        }
        Some(Self(environment))
    }

    /// The error says in a few words why there is no text.
    pub fn render(&self, values: &TemplateValues<'_>) -> Result<String, String> {
        let metadata = values.metadata.iter();
        let metadata = metadata.map(|(key, value)| (one_line(key), one_line(value)));
        let variables = Value::from_pairs([
            ("user", Value::from(one_line(values.user))),
            ("metadata", Value::from_pairs(metadata)),
            ("date", Value::from(values.date)),
        ]);
        let mut room = vec![0; MAX_INSTRUCTIONS_BYTES];
        let mut output = Cursor::new(room.as_mut_slice());
        let template = self
            .0
            .get_template(NAME)
            .map_err(|error| describe(&error))?;
        template
            .render_captured_to(variables, &mut output)
            .map_err(|error| describe(&error))?;
        let length = output.position() as usize;
        Ok(String::from_utf8_lossy(&room[..length]).into_owned())
    }
}

fn has_logic(source: &str) -> bool {
    let rest = PLACEHOLDER.replace_all(source, " ");
    rest.contains("{{") || rest.contains("{%") || source.contains("{{{")
}

/// So that no value can pass for another section of a prompt.
fn one_line(text: &str) -> String {
    let ends_a_line =
        |letter: char| letter.is_control() || matches!(letter, '\u{2028}' | '\u{2029}');
    text.replace(ends_a_line, " ")
}

fn describe(error: &minijinja::Error) -> String {
    if error.kind() == ErrorKind::WriteFailure {
        return format!("its text is over {MAX_INSTRUCTIONS_BYTES} bytes");
    }
    let mut cause = error.kind().to_string();
    if let Some(detail) = error.detail() {
        cause += &format!(": {detail}");
    }
    if let Some(line) = error.line() {
        cause += &format!(" (line {line} of the template)");
    }
    cause
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_plain_placeholders_count_as_free_of_logic() {
        for plain in ["", "Hi {{ user }}, {{metadata.plan}}", r#"Say {"a": 1}"#] {
            assert!(!has_logic(plain), "{plain}");
        }
        for logic in [
            "{% set a = 1 %}",
            "{{ user * 9 }}",
            "{{ user | upper }}",
            "{{{ user }} * 9 }}",
        ] {
            assert!(has_logic(logic), "{logic}");
        }
    }
}
