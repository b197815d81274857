//! Typed access to a document that notes each mistake and goes on, so that all are reported
//! together.

use std::{cell::RefCell, time::Duration};

use aws_lc_rs::digest;
use retinue_model::Tenant;
use serde_json::Value;
use url::Url;

use crate::{
    Problem, Problems,
    document::{Node, Shape},
    fields::Fields,
    problem::suggest,
    survey::{NAME_PATTERN, Note},
};

/// Longer than any timeout or limit in real use, and far from overflowing a clock.
const MAX_DURATION: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

pub(crate) struct Reader {
    file: String,
    /// Whether the document was accepted before, perhaps by a version that allowed more.
    is_stored: bool,
    problems: RefCell<Vec<Problem>>,
    /// In a survey, what is asked for, by the path of its place.
    notes: Option<RefCell<Vec<(String, Note)>>>,
}

impl Reader {
    pub fn new(file: String) -> Self {
        Self {
            file,
            is_stored: false,
            problems: RefCell::default(),
            notes: None,
        }
    }

    pub fn of_stored(file: String) -> Self {
        Self {
            is_stored: true,
            ..Self::new(file)
        }
    }

    pub fn surveying() -> Self {
        Self {
            notes: Some(RefCell::default()),
            ..Self::new(String::new())
        }
    }

    pub fn into_notes(self) -> Vec<(String, Note)> {
        self.notes
            .into_iter()
            .flat_map(RefCell::into_inner)
            .collect()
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
    for part in parts {
        hash.update(part.as_ref());
    }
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

    /// Tells a survey what the reader takes here. The getters do so themselves.
    pub fn note(&self, note: impl FnOnce() -> Note) {
        if let Some(notes) = &self.reader.notes {
            notes.borrow_mut().push((self.path.clone(), note()));
        }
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

    /// For a value that may be a map or have a shorter form.
    pub fn takes_map(&self) -> bool {
        self.note(|| Note::Map);
        self.is_map()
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
        self.note(|| Note::Text);
        self.word()
    }

    fn word(&self) -> Option<&'a str> {
        self.expect(
            self.scalar().and_then(Value::as_str),
            "text",
            "\"some text\", in quotes",
        )
    }

    /// Text that [`Item::check_name`] allows.
    pub fn name(&self) -> Option<String> {
        self.note(|| Note::Pattern(NAME_PATTERN));
        self.text().inspect(|name| self.check_name(name))
    }

    /// A name that may also be a domain.
    pub fn tenant(&self) -> Option<String> {
        self.note(|| Note::Pattern("^[A-Za-z0-9_.-]{1,128}$"));
        let name = self.text()?;
        if !Tenant::is_valid(&name) {
            self.reject(
                format!("`{name}` cannot be a tenant"),
                "use 1 to 128 ASCII letters, digits, `_`, `-` and `.`",
            );
        }
        Some(name)
    }

    pub fn text(&self) -> Option<String> {
        self.str().map(str::to_owned)
    }

    pub fn texts(&self) -> Vec<String> {
        self.list().iter().filter_map(Self::text).collect()
    }

    pub fn flag(&self) -> Option<bool> {
        self.note(|| Note::Flag);
        self.expect(
            self.scalar().and_then(Value::as_bool),
            "true or false",
            "true",
        )
    }

    pub fn whole<T: TryFrom<u64>>(&self, least: u64, most: u64) -> Option<T> {
        self.note(|| Note::Whole { least, most });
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
        self.note(|| Note::Amount);
        self.expect(
            self.scalar()
                .and_then(Value::as_f64)
                .filter(|amount| *amount >= 0.0),
            "a number, 0 or more",
            "2.5",
        )
    }

    pub fn duration(&self) -> Option<Duration> {
        self.duration_from(Duration::from_millis(1))
    }

    /// A duration that may be none at all.
    pub fn duration_or_zero(&self) -> Option<Duration> {
        self.duration_from(Duration::ZERO)
    }

    fn duration_from(&self, shortest: Duration) -> Option<Duration> {
        self.note(|| Note::Pattern(r"[0-9]\s*[A-Za-z]"));
        self.note(|| Note::Keyword("examples", ["30s", "10m", "2h"].into()));
        let parsed = self
            .scalar()
            .and_then(Value::as_str)
            .and_then(|text| humantime::parse_duration(text).ok());
        let usable = parsed.filter(|duration| (shortest..=MAX_DURATION).contains(duration));
        self.expect(
            usable,
            &format!(
                "a duration with its unit, from {} to 10 years",
                humantime::format_duration(shortest)
            ),
            "30s, 10m or 2h",
        )
    }

    pub fn url(&self) -> Option<Url> {
        self.note(|| Note::Pattern(r"^\s*[Hh][Tt][Tt][Pp][Ss]?:"));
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
        self.note(|| Note::Choice(choices.iter().map(|(word, _)| (*word).to_owned()).collect()));
        let word = self.word()?;
        let chosen = choices
            .iter()
            .find(|(name, _)| *name == word)
            .map(|(_, value)| value.clone());
        if chosen.is_none() {
            let fix = suggest(word, choices.iter().map(|(name, _)| *name));
            self.reject(
                format!("unknown value `{word}`"),
                fix.unwrap_or_else(|| "remove it".to_owned()),
            );
        }
        chosen
    }

    /// The name of something that is defined under the top-level key `section`.
    pub fn reference(&self, section: &str, defined: &[&str]) -> Option<String> {
        self.text()
            .filter(|name| self.check_defined(name, section, defined))
    }

    pub fn check_defined(&self, name: &str, section: &str, defined: &[&str]) -> bool {
        if defined.contains(&name) {
            return true;
        }
        let mut fix = format!("define it under `{section}`");
        if let Some(hint) = suggest(name, defined.iter().copied()) {
            fix += &format!(", or {hint}");
        }
        self.reject(format!("`{name}` is not defined"), fix);
        false
    }

    /// The one of several alternative keys that was written. Each is `None` if absent, and
    /// `Some(None)` if faulty. `keys` are as the fix should spell them.
    pub fn exactly_one<T, const N: usize>(
        &self,
        keys: [&str; N],
        written: [Option<Option<T>>; N],
    ) -> Option<T> {
        self.note(|| {
            Note::Required(
                keys.map(|key| key.trim_end_matches(": true").to_owned())
                    .into(),
            )
        });
        let mut written: Vec<_> = written.into_iter().flatten().collect();
        if written.len() != 1 {
            let fix = format!(
                "give it exactly one of `{}` and `{}`",
                keys[..N - 1].join("`, `"),
                keys[N - 1]
            );
            self.reject("it is not clear what kind this is", fix);
            return None;
        }
        written.pop()?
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
        self.note(|| Note::List);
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
        self.note(|| Note::List);
        if matches!(self.node.shape, Shape::List(_)) {
            self.list()
        } else {
            vec![self.clone()]
        }
    }

    /// A map with any keys, whose values are all read alike.
    pub fn pairs(&self) -> Vec<(&'a str, Self)> {
        self.note(|| Note::Entries);
        self.members()
    }

    fn members(&self) -> Vec<(&'a str, Self)> {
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
            self.members()
        } else {
            Vec::new()
        };
        pairs
            .into_iter()
            .find(|(name, _)| *name == key)
            .map_or_else(|| self.clone(), |(_, item)| item)
    }

    pub fn fields(&self) -> Fields<'a> {
        Fields::new(self.clone(), self.members())
    }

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
