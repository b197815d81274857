//! Typed access to a document that notes each mistake and goes on, so that all are reported
//! together.

use std::{cell::RefCell, time::Duration};

use aws_lc_rs::digest;
use serde_json::Value;
use url::Url;

use crate::{
    Problem, Problems,
    document::{Node, Shape},
    problem::suggest,
};

/// Longer than any timeout or limit in real use, and far from overflowing a clock.
const MAX_DURATION: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

/// Keys whose absence allows more. One that is there without a value is a mistake, such as a
/// template's variable that was not set. The same goes for the keys that name secrets or a token's
/// claims.
const SAFETY_KEYS: [&str; 40] = [
    "after_model",
    "after_tool",
    "api_keys",
    "approval_expires",
    "approval_roles",
    "auth",
    "before_model",
    "before_tool",
    "enabled",
    "entry",
    "guardrails",
    "hooks",
    "input",
    "input_filter",
    "isolation",
    "limits",
    "max_cost_usd",
    "max_depth",
    "max_duration",
    "max_handoffs",
    "max_steps",
    "max_subagent_depth",
    "max_tokens",
    "needs_approval",
    "oidc",
    "on_agent_drift",
    "on_handoff",
    "on_run_end",
    "output",
    "permission_mode",
    "permissions",
    "pool",
    "principal",
    "read_only",
    "idempotent",
    "sandbox",
    "scopes",
    "self_approval",
    "tenant",
    "when",
];

pub(crate) struct Reader {
    file: String,
    /// Whether the document was accepted before, perhaps by a version that allowed more.
    is_stored: bool,
    problems: RefCell<Vec<Problem>>,
}

impl Reader {
    pub fn new(file: String) -> Self {
        Self {
            file,
            is_stored: false,
            problems: RefCell::default(),
        }
    }

    pub fn of_stored(file: String) -> Self {
        Self {
            is_stored: true,
            ..Self::new(file)
        }
    }

    pub fn root<'a>(&'a self, node: &'a Node) -> Item<'a> {
        Item {
            reader: self,
            node,
            path: String::new(),
        }
    }

    pub fn finish(&self) -> Result<(), Problems> {
        let mut problems = self.problems.take();
        problems.sort_by_key(|problem| (problem.file != self.file, problem.line));
        problems.dedup();
        if problems.is_empty() {
            Ok(())
        } else {
            Err(Problems(problems))
        }
    }
}

pub(crate) fn finish_all<'a>(
    readers: impl IntoIterator<Item = &'a Reader>,
) -> Result<(), Problems> {
    let problems: Vec<_> = readers
        .into_iter()
        .filter_map(|reader| reader.finish().err())
        .flat_map(|found| found.0)
        .collect();
    if problems.is_empty() {
        Ok(())
    } else {
        Err(Problems(problems))
    }
}

/// A short digest of some texts or bytes.
pub fn fingerprint(parts: impl IntoIterator<Item = impl AsRef<[u8]>>) -> String {
    let mut hash = digest::Context::new(&digest::SHA256);
    parts
        .into_iter()
        .for_each(|part| hash.update(part.as_ref()));
    hash.finish()
        .as_ref()
        .iter()
        .take(8)
        .map(|byte| format!("{byte:02x}"))
        .collect()
}

/// A value and where it stands. Each getter returns `None` after noting why.
#[derive(Clone)]
pub(crate) struct Item<'a> {
    reader: &'a Reader,
    node: &'a Node,
    path: String,
}

impl<'a> Item<'a> {
    pub fn reject(&self, cause: impl AsRef<str>, fix: impl Into<String>) {
        let place = if self.path.is_empty() {
            String::new()
        } else {
            format!("{}: ", self.path)
        };
        let cause = format!("{place}{}", cause.as_ref());
        self.adopt(Problem::new(self.reader.file.clone(), Some(self.node.line), cause, fix).into());
    }

    /// Its file and keys, for messages.
    pub fn place(&self) -> String {
        format!("{} {}", self.reader.file, self.path)
    }

    /// Notes mistakes that were found in a file which this value names.
    pub fn adopt(&self, problems: Problems) {
        self.reader.problems.borrow_mut().extend(problems.0);
    }

    fn expect<T>(&self, found: Option<T>, wanted: &str, example: &str) -> Option<T> {
        if found.is_none() {
            self.reject(
                format!("expected {wanted}"),
                format!("write it like {example}"),
            );
        }
        found
    }

    fn scalar(&self) -> Option<&'a Value> {
        match &self.node.shape {
            Shape::Scalar(value) => Some(value),
            _ => None,
        }
    }

    pub fn is_null(&self) -> bool {
        self.scalar().is_some_and(Value::is_null)
    }

    pub fn is_map(&self) -> bool {
        matches!(self.node.shape, Shape::Map(_))
    }

    pub fn json(&self) -> Value {
        self.node.to_json()
    }

    /// A digest of the value and of `parts` that ignores layout and the order of keys.
    pub fn fingerprint<'p>(&self, parts: impl IntoIterator<Item = &'p str>) -> String {
        let mut json = self.json();
        json.sort_all_objects();
        fingerprint([
            json.to_string().as_str(),
            &parts.into_iter().collect::<String>(),
        ])
    }

    pub fn str(&self) -> Option<&'a str> {
        self.expect(
            self.scalar().and_then(Value::as_str),
            "text",
            "\"some text\", in quotes",
        )
    }

    pub fn text(&self) -> Option<String> {
        self.str().map(str::to_owned)
    }

    pub fn texts(&self) -> Vec<String> {
        self.list().iter().filter_map(Self::text).collect()
    }

    pub fn flag(&self) -> Option<bool> {
        self.expect(
            self.scalar().and_then(Value::as_bool),
            "true or false",
            "true",
        )
    }

    pub fn whole<T: TryFrom<u64>>(&self, least: u64, most: u64) -> Option<T> {
        let number = self
            .scalar()
            .and_then(Value::as_u64)
            .filter(|number| (least..=most).contains(number));
        let wanted = format!("a whole number from {least} to {most}");
        self.expect(
            number.and_then(|number| T::try_from(number).ok()),
            &wanted,
            &least.max(1).to_string(),
        )
    }

    pub fn count(&self) -> Option<u32> {
        self.whole(1, 1_000_000_000)
    }

    pub fn amount(&self) -> Option<f64> {
        self.expect(
            self.scalar()
                .and_then(Value::as_f64)
                .filter(|amount| *amount >= 0.0),
            "a number, 0 or more",
            "2.5",
        )
    }

    pub fn duration(&self) -> Option<Duration> {
        let parsed = self
            .scalar()
            .and_then(Value::as_str)
            .and_then(|text| humantime::parse_duration(text).ok());
        let usable =
            parsed.filter(|duration| (Duration::from_millis(1)..=MAX_DURATION).contains(duration));
        self.expect(
            usable,
            "a duration with its unit, from 1ms to 10 years",
            "30s, 10m or 2h",
        )
    }

    pub fn url(&self) -> Option<Url> {
        let parsed = self
            .scalar()
            .and_then(Value::as_str)
            .and_then(|text| Url::parse(text).ok());
        let web = parsed.filter(|url| matches!(url.scheme(), "http" | "https"));
        let url = self.expect(web, "an http or https URL", "\"https://example.com/path\"")?;
        if url.password().is_some() {
            self.reject(
                "the URL holds a password",
                "remove it; secrets are named with a `*_env` or `*_file` key",
            );
        }
        Some(url)
    }

    pub fn choice<T: Clone>(&self, choices: &[(&str, T)]) -> Option<T> {
        let word = self.str()?;
        let chosen = choices
            .iter()
            .find(|(name, _)| *name == word)
            .map(|(_, value)| value.clone());
        if chosen.is_none() {
            let fix = suggest(word, choices.iter().map(|(name, _)| *name));
            self.reject(format!("unknown value `{word}`"), fix.unwrap_or_default());
        }
        chosen
    }

    /// The name of something that is defined under the top-level key `section`.
    pub fn reference(&self, section: &str, defined: &[&str]) -> Option<String> {
        self.text()
            .filter(|name| self.check_defined(name, section, defined))
    }

    pub fn check_defined(&self, name: &str, section: &str, defined: &[&str]) -> bool {
        if !defined.contains(&name) {
            let nearest = suggest(name, defined.iter().copied())
                .map(|hint| format!(", or {hint}"))
                .unwrap_or_default();
            self.reject(
                format!("`{name}` is not defined"),
                format!("define it under `{section}`{nearest}"),
            );
        }
        defined.contains(&name)
    }

    /// The one of several alternative keys that was written. Each is `None` if absent, and
    /// `Some(None)` if faulty.
    pub fn exactly_one<T>(
        &self,
        written: impl IntoIterator<Item = Option<Option<T>>>,
        keys: &str,
    ) -> Option<T> {
        let mut written = written.into_iter().flatten();
        let (Some(only), None) = (written.next(), written.next()) else {
            self.reject(
                "it is not clear what kind this is",
                format!("give it exactly one of {keys}"),
            );
            return None;
        };
        only
    }

    /// Names end up in tool names and URL paths, whose alphabets are narrow.
    pub fn check_name(&self, name: &str) {
        let plain = name
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte));
        if !plain || !(1..=64).contains(&name.len()) {
            self.reject(
                format!("`{name}` cannot be a name"),
                "use 1 to 64 ASCII letters, digits, `_` and `-`",
            );
        }
    }

    pub fn list(&self) -> Vec<Self> {
        let Shape::List(nodes) = &self.node.shape else {
            self.expect(None::<()>, "a list", "[first, second]");
            return Vec::new();
        };
        let item = |(index, node)| Self {
            reader: self.reader,
            node,
            path: format!("{}[{index}]", self.path),
        };
        nodes.iter().enumerate().map(item).collect()
    }

    /// A list, or a single value as a list of one.
    pub fn one_or_more(&self) -> Vec<Self> {
        if matches!(self.node.shape, Shape::List(_)) {
            self.list()
        } else {
            vec![self.clone()]
        }
    }

    pub fn pairs(&self) -> Vec<(&'a str, Self)> {
        let Shape::Map(pairs) = &self.node.shape else {
            self.expect(
                self.is_null().then_some(()),
                "keys and values",
                "{ key: value }",
            );
            return Vec::new();
        };
        let dot = if self.path.is_empty() { "" } else { "." };
        let item = |key: &str, node| Self {
            reader: self.reader,
            node,
            path: format!("{}{dot}{key}", self.path),
        };
        pairs
            .iter()
            .map(|(key, node)| (key.as_str(), item(key, node)))
            .collect()
    }

    /// The value under `key`, or else this one: a place to report a mistake at.
    pub fn at(&self, key: &str) -> Self {
        let pairs = if self.is_map() {
            self.pairs()
        } else {
            Vec::new()
        };
        pairs
            .into_iter()
            .find(|(name, _)| *name == key)
            .map_or_else(|| self.clone(), |(_, item)| item)
    }

    pub fn fields(&self) -> Fields<'a> {
        Fields {
            owner: self.clone(),
            unread: self.pairs(),
            known: Vec::new(),
        }
    }
}

/// A map with fixed keys. Keys that nobody asked for are reported when it is dropped.
pub(crate) struct Fields<'a> {
    owner: Item<'a>,
    unread: Vec<(&'a str, Item<'a>)>,
    known: Vec<String>,
}

impl Item<'_> {
    /// Whether it is part of a stored definition, which was once accepted and must stay valid.
    pub fn is_stored(&self) -> bool {
        self.reader.is_stored
    }

    pub fn reject_as_empty(&self, key: &str) {
        if !self.is_stored() {
            self.reject(
                format!("`{key}` has no value"),
                "give it one, or remove the key",
            );
        }
    }
}

impl<'a> Fields<'a> {
    /// A key that is present but empty counts as absent, unless safety depends on it.
    pub fn get(&mut self, key: &str) -> Option<Item<'a>> {
        if SAFETY_KEYS.contains(&key)
            || ["_env", "_file", "_claim"]
                .iter()
                .any(|end| key.ends_with(end))
        {
            return self.get_with_value(key);
        }
        self.take(key).filter(|item| !item.is_null())
    }

    /// The same for a key that must have a value if it is there.
    pub fn get_with_value(&mut self, key: &str) -> Option<Item<'a>> {
        let item = self.take(key)?;
        if item.is_null() {
            item.reject_as_empty(key);
        }
        Some(item).filter(|item| !item.is_null())
    }

    fn take(&mut self, key: &str) -> Option<Item<'a>> {
        self.known.push(key.to_owned());
        let index = self.unread.iter().position(|(name, _)| *name == key)?;
        Some(self.unread.remove(index).1)
    }

    pub fn read<T>(&mut self, key: &str, read: impl FnOnce(&Item<'a>) -> Option<T>) -> Option<T> {
        read(&self.get(key)?)
    }

    pub fn require<T>(
        &mut self,
        key: &str,
        example: &str,
        read: impl FnOnce(&Item<'a>) -> Option<T>,
    ) -> Option<T> {
        let item = self.get(key);
        if item.is_none() && (self.owner.is_map() || self.owner.is_null()) {
            self.owner.reject(
                format!("`{key}` is missing"),
                format!("add `{key}: {example}`"),
            );
        }
        read(&item?)
    }

    pub fn flag(&mut self, key: &str) -> bool {
        self.read(key, Item::flag).unwrap_or(false)
    }

    pub fn list(&mut self, key: &str) -> Vec<Item<'a>> {
        self.get(key).map(|item| item.list()).unwrap_or_default()
    }

    pub fn texts(&mut self, key: &str) -> Vec<String> {
        self.get(key).map(|item| item.texts()).unwrap_or_default()
    }

    /// A map of text to text.
    pub fn text_pairs(&mut self, key: &str) -> Vec<(String, String)> {
        let pairs = self.get(key).map(|item| item.pairs()).unwrap_or_default();
        pairs
            .iter()
            .filter_map(|(name, item)| Some(((*name).to_owned(), item.text()?)))
            .collect()
    }

    /// A map from names to definitions.
    pub fn named(&mut self, key: &str) -> Vec<(&'a str, Item<'a>)> {
        let pairs = self.get(key).map(|item| item.pairs()).unwrap_or_default();
        pairs.iter().for_each(|(name, item)| item.check_name(name));
        pairs
    }

    /// HTTP headers with fixed values.
    pub fn headers(&mut self) -> Vec<(String, String)> {
        let headers = self.text_pairs("headers");
        for (name, value) in &headers {
            let item = self.owner.at("headers").at(name);
            let token = !name.is_empty()
                && name
                    .bytes()
                    .all(|byte| byte.is_ascii_alphanumeric() || b"_-.".contains(&byte));
            if !token || value.chars().any(char::is_control) {
                item.reject(
                    "not a valid HTTP header",
                    "use a name of letters, digits and `-`, and a value on one line",
                );
            } else if name.eq_ignore_ascii_case("authorization") {
                item.reject(
                    "a secret is written in the file",
                    "name it with the `*_env` or `*_file` key beside `headers`",
                );
            }
        }
        headers
    }
}

impl Drop for Fields<'_> {
    fn drop(&mut self) {
        for (key, item) in &self.unread {
            let fix = suggest(key, self.known.iter().map(String::as_str));
            item.reject(
                format!("unknown key `{key}`"),
                fix.unwrap_or_else(|| "remove it".to_owned()),
            );
        }
    }
}
