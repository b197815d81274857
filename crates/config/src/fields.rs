//! Maps with fixed keys.
//!
//! Reading a key also declares it: its name, description and default go into the JSON Schema.

use std::time::Duration;

use serde_json::Value;

use crate::{
    problem::suggest,
    reader::Item,
    survey::{Emptiness, NAME_PATTERN, Note},
};

/// A map with fixed keys. Keys that nobody asked for are reported when it is dropped.
pub(crate) struct Fields<'a> {
    owner: Item<'a>,
    unread: Vec<(&'a str, Item<'a>)>,
    known: Vec<String>,
}

/// One key of a map, whether or not it was written.
pub(crate) struct Key<'a> {
    owner: Item<'a>,
    name: String,
    value: Option<Item<'a>>,
    alternative: Option<&'static str>,
}

/// A default, as it would be written in the file.
pub(crate) trait Literal {
    fn literal(&self) -> Value;
}

impl<'a> Fields<'a> {
    pub fn new(owner: Item<'a>, pairs: Vec<(&'a str, Item<'a>)>) -> Self {
        Self {
            owner,
            unread: pairs,
            known: Vec::new(),
        }
    }

    /// A key that counts as absent if it is empty.
    pub fn key(&mut self, name: &str, description: &str) -> Key<'a> {
        self.take(name, description, Emptiness::Allowed)
    }

    /// A key whose absence allows more, or that names a secret. It is a mistake to leave it empty,
    /// as a template does when one of its variables is not set.
    pub fn safety_key(&mut self, name: &str, description: &str) -> Key<'a> {
        self.take(name, description, Emptiness::Refused)
    }

    fn take(&mut self, name: &str, description: &str, emptiness: Emptiness) -> Key<'a> {
        self.owner.note(|| Note::Key {
            name: name.to_owned(),
            description: description.to_owned(),
            emptiness,
        });
        self.known.push(name.to_owned());
        let index = self.unread.iter().position(|(written, _)| *written == name);
        let mut value = index.map(|index| self.unread.remove(index).1);
        if let Some(empty) = value.take_if(|value| value.is_null())
            && emptiness == Emptiness::Refused
        {
            empty.reject_as_empty(name);
        }
        Key {
            owner: self.owner.clone(),
            name: name.to_owned(),
            value,
            alternative: None,
        }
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

impl<'a> Key<'a> {
    pub fn get(self) -> Option<Item<'a>> {
        self.value
    }

    /// `None` if it is absent or faulty.
    pub fn read<T>(self, read: impl FnOnce(&Item<'a>) -> Option<T>) -> Option<T> {
        read(&self.value?)
    }

    pub fn read_or<T: Literal>(self, default: T, read: impl FnOnce(&Item<'a>) -> Option<T>) -> T {
        self.note_default(|| default.literal());
        self.read(read).unwrap_or(default)
    }

    /// The first choice is the default.
    pub fn choice<T: Clone>(self, choices: &[(&str, T)]) -> T {
        let (word, default) = &choices[0];
        self.note_default(|| (*word).into());
        self.read(|item| item.choice(choices))
            .unwrap_or_else(|| default.clone())
    }

    /// False by default.
    pub fn flag(self) -> bool {
        self.read_or(false, Item::flag)
    }

    /// Empty by default.
    pub fn text(self) -> String {
        self.read(Item::str).unwrap_or("").to_owned()
    }

    pub fn list(self) -> Vec<Item<'a>> {
        self.value.iter().flat_map(Item::list).collect()
    }

    pub fn pairs(self) -> Vec<(&'a str, Item<'a>)> {
        self.value.iter().flat_map(Item::pairs).collect()
    }

    /// A map from names to definitions.
    pub fn named(self) -> Vec<(&'a str, Item<'a>)> {
        let pairs = self.pairs_named_like(NAME_PATTERN);
        for (name, item) in &pairs {
            item.check_name(name);
        }
        pairs
    }

    /// The pattern is for the schema. The caller checks the names, so as to say what is wrong.
    pub fn pairs_named_like(self, pattern: &'static str) -> Vec<(&'a str, Item<'a>)> {
        if let Some(map) = &self.value {
            map.note(|| Note::EntryNames(pattern));
        }
        self.pairs()
    }

    /// Names the key that can be written in place of this required one.
    pub fn unless(self, alternative: &'static str) -> Self {
        Self {
            alternative: Some(alternative),
            ..self
        }
    }

    pub fn require<T>(self, example: &str, read: impl FnOnce(&Item<'a>) -> Option<T>) -> Option<T> {
        self.owner.note(|| {
            let alternative = self.alternative.map(str::to_owned);
            Note::Required([self.name.clone()].into_iter().chain(alternative).collect())
        });
        self.check_given(example);
        self.read(read)
    }

    /// For a key that is required only in some cases.
    pub fn check_given(&self, example: &str) {
        let Self {
            owner, name, value, ..
        } = self;
        if value.is_none() && (owner.is_map() || owner.is_null()) {
            owner.reject(
                format!("`{name}` is missing"),
                format!("add `{name}: {example}`"),
            );
        }
    }

    fn note_default(&self, value: impl FnOnce() -> Value) {
        self.owner.note(|| Note::Default {
            key: self.name.clone(),
            value: value(),
        });
    }
}

impl Literal for bool {
    fn literal(&self) -> Value {
        (*self).into()
    }
}

impl Literal for u32 {
    fn literal(&self) -> Value {
        (*self).into()
    }
}

impl Literal for usize {
    fn literal(&self) -> Value {
        (*self).into()
    }
}

impl Literal for String {
    fn literal(&self) -> Value {
        self.as_str().into()
    }
}

impl Literal for Duration {
    fn literal(&self) -> Value {
        humantime::format_duration(*self).to_string().into()
    }
}
