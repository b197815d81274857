//! Keeping the secrets that a program or a server was given out of what it says.

use std::env;

use retinue_config::Command;
use retinue_mesh::web;
use secrecy::{ExposeSecret, SecretString};
use serde_json::Value;
use url::Url;

/// Variables that describe the machine. Programs print their values for good reasons.
const ORDINARY: [&str; 11] = [
    "PATH", "HOME", "USER", "LOGNAME", "SHELL", "PWD", "TMPDIR", "TERM", "TZ", "LANG", "LANGUAGE",
];
/// A shorter value, such as `1` or `debug`, would be found all over ordinary output.
const MIN_BYTES: usize = 8;
/// A variable with one of these words in its name is a secret even if it is short.
const SECRET_WORDS: [&str; 11] = [
    "KEY",
    "TOKEN",
    "SECRET",
    "PASS",
    "PASSWORD",
    "PASSWD",
    "PWD",
    "PIN",
    "AUTH",
    "CREDENTIAL",
    "CREDENTIALS",
];
const MIN_NAMED_BYTES: usize = 4;
/// As in `USE_AUTH=true`.
const SWITCHES: [&str; 8] = [
    "true", "false", "True", "False", "TRUE", "FALSE", "none", "null",
];

#[derive(Default)]
pub(crate) struct Secrets(Vec<SecretString>);

impl Secrets {
    pub fn new(secrets: Vec<SecretString>) -> Self {
        Self(secrets)
    }

    /// Keeps the newest, since a token may be rotated for as long as a process lives.
    pub fn add(&mut self, secrets: Vec<SecretString>) {
        const MAX_KEPT: usize = 64;
        for secret in secrets {
            self.0
                .retain(|known| known.expose_secret() != secret.expose_secret());
            self.0.push(secret);
        }
        self.0.drain(..self.0.len().saturating_sub(MAX_KEPT));
    }

    pub fn of_command(command: &Command) -> Self {
        Self::of_variables(
            command
                .env
                .iter()
                .filter_map(|name| Some((name.as_str(), env::var(name).ok()?))),
        )
    }

    fn of_variables<'a>(variables: impl IntoIterator<Item = (&'a str, String)>) -> Self {
        let mut secrets = Vec::new();
        for (name, value) in variables {
            if ORDINARY.contains(&name) || name.starts_with("LC_") {
                continue;
            }
            collect(name, &value, &mut secrets);
        }

        Self(secrets.into_iter().map(SecretString::from).collect())
    }

    pub fn redact(&self, text: String) -> String {
        web::redact(text, &self.0)
    }

    /// The same for a text that was cut short, and so may end in the first part of a secret.
    pub fn redact_head(&self, text: String) -> String {
        let mut text = self.redact(text);
        for secret in &self.0 {
            let secret = secret.expose_secret();
            let mut starts = secret.char_indices().rev().map(|(end, _)| &secret[..end]);
            if let Some(start) = starts.find(|start| text.ends_with(start)) {
                text.truncate(text.len() - start.len());
            }
        }
        text
    }

    /// The same for a text whose start was cut off.
    pub fn redact_tail(&self, text: String) -> String {
        let mut text = self.redact(text);
        for secret in &self.0 {
            let secret = secret.expose_secret();
            let mut ends = secret.char_indices().map(|(start, _)| &secret[start..]);
            if let Some(end) = ends.find(|end| text.starts_with(end)) {
                text.drain(..end.len());
            }
        }
        text
    }
}

/// A value, and the parts of it that a program may print by themselves.
fn collect(name: &str, value: &str, secrets: &mut Vec<String>) {
    let value = value.trim();
    let min_bytes = if is_named_secret(name) {
        MIN_NAMED_BYTES
    } else {
        MIN_BYTES
    };
    // By the line, so that a key is found however its line ends are written.
    let lines = value
        .lines()
        .map(str::trim)
        .filter(|line| line.len() >= min_bytes && !SWITCHES.contains(line));
    secrets.extend(lines.map(str::to_owned));
    if let Some(token) = value
        .strip_prefix("Bearer ")
        .or(value.strip_prefix("Basic "))
    {
        collect(name, token, secrets);
    }
    if let Ok(url) = Url::parse(value) {
        if let Some(password) = url.password() {
            collect(
                "PASSWORD",
                &percent_encoding::percent_decode_str(password).decode_utf8_lossy(),
                secrets,
            );
        }
        for (key, part) in url.query_pairs().filter(|(key, _)| is_named_secret(key)) {
            collect(&key, &part, secrets);
        }
    }
    if let Ok(Value::Object(fields)) = serde_json::from_str(value) {
        for (key, field) in &fields {
            match field {
                Value::String(part) if is_named_secret(key) => collect(key, part, secrets),
                Value::Object(_) => collect(key, &field.to_string(), secrets),
                _ => {}
            }
        }
    }
}

fn is_named_secret(name: &str) -> bool {
    name.to_uppercase()
        .split(['_', '-'])
        .any(|part| SECRET_WORDS.iter().any(|word| part.ends_with(word)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn secrets(variables: &[(&'static str, &str)]) -> Secrets {
        Secrets::of_variables(
            variables
                .iter()
                .map(|(name, value)| (*name, (*value).to_owned())),
        )
    }

    #[test]
    fn a_password_and_the_lines_of_a_key_are_found_by_themselves() {
        let secrets = secrets(&[
            ("DB_URL", "postgres://app:hun%40ter@db/app"),
            ("CERT", "first-line\nsecond-line"),
        ]);
        let said = r"postgres://app:hun%40ter@db/app refused hun@ter and first-line\nsecond-line";
        assert_eq!(
            secrets.redact(said.to_owned()),
            r"[redacted] refused [redacted] and [redacted]\n[redacted]"
        );
    }

    #[test]
    fn ordinary_and_short_values_stay_unless_their_name_says_secret() {
        let secrets = secrets(&[
            ("HOME", "/home/someone"),
            ("MODE", "debug"),
            ("PGPASSWORD", "s3cr"),
        ]);
        assert_eq!(
            secrets.redact("/home/someone debug s3cr".to_owned()),
            "/home/someone debug [redacted]"
        );
    }

    #[test]
    fn the_secret_parts_of_a_header_a_query_and_a_json_credential_are_found_by_themselves() {
        let secrets = secrets(&[
            ("MYSQL_PWD", "hunter2"),
            ("AUTH_HEADER", "Bearer tok_1"),
            ("PLAN", "Basic plan"),
            ("FEED", "https://feed.example/v1?format=json&api_key=key_2"),
            (
                "ACCOUNT",
                r#"{"type": "service", "login": {"private_key": "line_3\nline_4"}}"#,
            ),
            ("CACHE_BYPASS", "true"),
        ]);
        let clean =
            secrets.redact("hunter2 tok_1 key_2 line_3 line_4 plan json service true".to_owned());
        assert_eq!(clean, "[redacted] ".repeat(5) + "plan json service true");
    }

    #[test]
    fn secrets_that_overlap_or_look_escaped_are_removed_whole() {
        let secrets = secrets(&[
            ("A_KEY", "one-two"),
            ("B_KEY", "two-three"),
            ("C_KEY", "abc%25def"),
        ]);
        assert_eq!(
            secrets.redact("one-two-three, abc%25def".to_owned()),
            "[redacted], [redacted]"
        );
    }

    #[test]
    fn a_cut_leaves_no_part_of_a_secret() {
        assert_eq!(
            secrets(&[("TOKEN", "abcdefghij")]).redact_head("use abcdefg".to_owned()),
            "use "
        );
    }
}
