//! Secrets, which a configuration names but never holds.

use std::{
    env, fmt, fs,
    path::{Path, PathBuf},
};

use secrecy::SecretString;

use crate::{fields::Fields, reader::Item, survey::Note};

/// Where a secret is kept. It is read at each use, so that a rotated file takes effect.
#[derive(Clone, Debug)]
pub enum Secret {
    /// In this environment variable.
    Env(String),
    /// In this file.
    File(PathBuf),
}

impl Secret {
    /// Reads `<stem>_env` or `<stem>_file`. `what` says what the secret is.
    pub(crate) fn named(
        fields: &mut Fields<'_>,
        stem: &str,
        what: &str,
        folder: &Path,
    ) -> Option<Self> {
        let about = format!("The environment variable that holds {what}");
        let variable = fields
            .safety_key(&format!("{stem}_env"), &about)
            .read(variable_name);
        let about = format!("The file that holds {what}");
        let Some(file) = fields.safety_key(&format!("{stem}_file"), &about).get() else {
            return variable.map(Self::Env);
        };
        if variable.is_some() {
            file.reject(format!("`{stem}_env` is set too"), "keep one of the two");
        }
        file.text().map(|file| Self::File(folder.join(file)))
    }

    pub(crate) fn required(
        owner: &Item<'_>,
        fields: &mut Fields<'_>,
        stem: &str,
        what: &str,
        folder: &Path,
    ) -> Option<Self> {
        owner.note(|| Note::Required(vec![format!("{stem}_env"), format!("{stem}_file")]));
        let secret = Self::named(fields, stem, what, folder);
        if secret.is_none() {
            owner.reject(
                format!("no {stem} is named"),
                format!("add `{stem}_env: SOME_VARIABLE` or `{stem}_file: PATH`"),
            );
        }
        secret
    }

    /// The secret, or a sentence that says why it cannot be had.
    pub fn reveal(&self) -> Result<SecretString, String> {
        let value = match self {
            Self::Env(name) => env::var(name).map_err(|_| format!("{self} is not set"))?,
            Self::File(path) => {
                fs::read_to_string(path).map_err(|error| format!("cannot read {self}: {error}"))?
            }
        };
        match value.trim() {
            "" => Err(format!("{self} is empty")),
            value if value.chars().any(char::is_control) => {
                Err(format!("{self} holds more than one line"))
            }
            value => Ok(value.into()),
        }
    }
}

impl fmt::Display for Secret {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Env(name) => write!(out, "the environment variable {name}"),
            Self::File(path) => write!(out, "the file {}", path.display()),
        }
    }
}

/// The message leaves the value out, because the usual mistake is to paste the secret itself.
pub(crate) fn variable_name(item: &Item<'_>) -> Option<String> {
    item.note(|| Note::Pattern("^[A-Za-z0-9_]+$"));
    let name = item.text()?;
    if name.is_empty()
        || !name
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
    {
        item.reject(
            "not the name of an environment variable",
            "give the variable's name, such as MY_KEY, not its value",
        );
    }
    Some(name)
}
