//! The HTTP headers that a configuration gives its requests.

use std::path::Path;

use http::{HeaderMap, HeaderName, HeaderValue, header::AUTHORIZATION};
use secrecy::{ExposeSecret, SecretString};

use crate::{Secret, fields::Fields, reader::Item, secret::variable_name};

const NAME_PATTERN: &str = "^[A-Za-z0-9_.-]+$";

/// Headers with fixed values, and headers whose values are secrets.
#[derive(Clone, Debug, Default)]
pub struct Headers {
    fixed: HeaderMap,
    secret: Vec<(HeaderName, Secret)>,
}

/// Headers as they are sent at one moment.
#[derive(Debug)]
pub struct Credentials {
    /// All of them.
    pub headers: HeaderMap,
    /// What must be kept out of anything that the other side says.
    pub secrets: Vec<SecretString>,
}

impl Headers {
    pub(crate) fn read(fields: &mut Fields<'_>, folder: &Path) -> Self {
        let mut headers = Self::default();
        let fixed = fields.key("headers", "Fixed HTTP headers, other than Authorization");
        for (name, item) in fixed.pairs_named_like(NAME_PATTERN) {
            headers.add_fixed(name, &item);
        }
        let about = "Secret HTTP headers, each with the environment variable that holds its value";
        let in_variables = fields.safety_key("headers_env", about);
        for (name, item) in in_variables.pairs_named_like(NAME_PATTERN) {
            let secret = variable_name(&item).map(Secret::Env);
            headers.add_secret(name, &item, secret);
        }
        let about = "Secret HTTP headers, each with the file that holds its value";
        let in_files = fields.safety_key("headers_file", about);
        for (name, item) in in_files.pairs_named_like(NAME_PATTERN) {
            let secret = item.text().map(|file| Secret::File(folder.join(file)));
            headers.add_secret(name, &item, secret);
        }
        headers
    }

    fn add_fixed(&mut self, name: &str, item: &Item<'_>) -> Option<()> {
        let text = item.text()?;
        let name = read_name(name, item)?;
        let Ok(value) = HeaderValue::try_from(text) else {
            item.reject("not a valid HTTP header", "write its value on one line");
            return None;
        };
        if name == AUTHORIZATION {
            let fix = "name it with a `*_env` or `*_file` key beside `headers`";
            item.reject("a secret is written in the file", fix);
        }
        self.fixed.append(name, value);
        Some(())
    }

    fn add_secret(&mut self, name: &str, item: &Item<'_>, secret: Option<Secret>) -> Option<()> {
        let name = read_name(name, item)?;
        let is_secret_already = self.secret.iter().any(|(taken, _)| *taken == name);
        if is_secret_already || self.fixed.contains_key(&name) {
            item.reject(format!("the header `{name}` is set twice"), "keep one");
        }
        self.secret.push((name, secret?));
        Some(())
    }

    /// Reads the secrets, or says in a sentence why one cannot be had.
    pub fn reveal(&self) -> Result<Credentials, String> {
        let mut credentials = Credentials {
            headers: self.fixed.clone(),
            secrets: Vec::new(),
        };
        for (name, secret) in &self.secret {
            credentials.add(name.clone(), "", secret)?;
        }
        Ok(credentials)
    }
}

impl Credentials {
    /// Adds a bearer token, unless there is an `Authorization` header already.
    pub fn add_bearer(&mut self, token: &Secret) -> Result<(), String> {
        if self.headers.contains_key(AUTHORIZATION) {
            return Ok(());
        }
        self.add(AUTHORIZATION, "Bearer ", token)
    }

    /// Sets a header to a secret, with `prefix` before it.
    pub fn add(&mut self, name: HeaderName, prefix: &str, secret: &Secret) -> Result<(), String> {
        let revealed = secret.reveal()?;
        let text = revealed.expose_secret();
        let mut value = HeaderValue::try_from(format!("{prefix}{text}"))
            .map_err(|_| format!("what is in {secret} cannot be sent in a header"))?;
        value.set_sensitive(true);
        self.headers.insert(name, value);
        // Of a value such as `Basic abc`, a server may echo only the second word.
        if let Some((_, token)) = text.split_once(' ') {
            self.secrets.push(token.trim().into());
        }
        self.secrets.push(revealed);
        Ok(())
    }
}

fn read_name(name: &str, item: &Item<'_>) -> Option<HeaderName> {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"_-.".contains(&byte);
    let name = name.parse().ok().filter(|_| name.bytes().all(is_plain));
    if name.is_none() {
        item.reject(
            "not a valid HTTP header",
            "use a name of letters, digits and `-`",
        );
    }
    name
}
