//! A database URL, read as libpq reads it. sqlx ignores what it does not know, and gives some
//! parameters a weaker meaning, so each is checked here first.

use std::{collections::BTreeMap, env, net::IpAddr, time::Duration};

use base64::prelude::{BASE64_STANDARD, Engine};
use percent_encoding::percent_decode_str;
use sqlx::{
    ConnectOptions,
    postgres::{PgConnectOptions, PgSslMode},
};
use url::{ParseError, Url};

use crate::db::OpenError;

/// The parameters that sqlx reads as libpq does.
const PASSED_ON: [&str; 10] = [
    "host",
    "hostaddr",
    "port",
    "dbname",
    "user",
    "password",
    "application_name",
    "options",
    "sslcert",
    "sslkey",
];

/// Those that are read here.
const OWN: [&str; 3] = ["sslmode", "sslrootcert", "connect_timeout"];

/// Those with some values that describe what Retinue does anyway.
const MET_ANYWAY: [(&str, &[&str]); 5] = [
    ("channel_binding", &["disable", "prefer"]),
    ("gssencmode", &["disable", "prefer"]),
    ("sslnegotiation", &["postgres"]),
    ("client_encoding", &["utf8", "utf-8"]),
    ("target_session_attrs", &["any", "read-write", "primary"]),
];

/// The variables that stand in for parameters, of those that sqlx does not read or check.
const VARIABLES: [(&str, &str); 5] = [
    ("sslrootcert", "PGSSLROOTCERT"),
    ("sslcrl", "PGSSLCRL"),
    ("connect_timeout", "PGCONNECT_TIMEOUT"),
    ("channel_binding", "PGCHANNELBINDING"),
    ("gssencmode", "PGGSSENCMODE"),
];

/// Where a server is, and how to connect to it.
pub(super) struct Address {
    pub options: PgConnectOptions,
    /// `None` unless the URL says.
    pub connect_timeout: Option<Duration>,
}

type Parameters = BTreeMap<String, String>;

impl Address {
    pub fn parse(url: &str) -> Result<Self, OpenError> {
        Self::parse_with(url, |name| {
            env::var(name).ok().filter(|value| !value.is_empty())
        })
    }

    fn parse_with(url: &str, variable: impl Fn(&str) -> Option<String>) -> Result<Self, OpenError> {
        let mut url = match Url::parse(url) {
            // A user with no host is not a URL, but libpq takes the host from a parameter.
            Err(ParseError::EmptyHost) if url.contains("host") => {
                Url::parse(&url.replacen("@/", "@localhost/", 1))
            }
            parsed => parsed,
        }
        .map_err(|_| malformed())?;
        let mut parameters = parameters_of(&url)?;
        for (parameter, name) in VARIABLES {
            if let Some(value) = variable(name) {
                parameters.entry(parameter.to_owned()).or_insert(value);
            }
        }
        if !url.has_host()
            && let Some(address) = parameters.get("hostaddr").cloned()
        {
            // Or sqlx would take a socket that it finds on this machine.
            parameters.entry("host".to_owned()).or_insert(address);
        }
        url.set_query(None);
        for (name, value) in &parameters {
            check(name, value)?;
            if PASSED_ON.contains(&name.as_str()) {
                url.query_pairs_mut().append_pair(name, value);
            }
        }
        let mut options = PgConnectOptions::from_url(&url).map_err(|_| malformed())?;
        if options.get_host().contains(',') {
            return Err(OpenError(
                "the database URL names several hosts; give one that leads to the primary"
                    .to_owned(),
            ));
        }
        if options.get_application_name().is_none() {
            options = options.application_name("retinue");
        }
        let host = parameters
            .get("hostaddr")
            .cloned()
            .or_else(|| variable("PGHOSTADDR"));
        let is_socket = options.get_socket().is_some() || options.get_host().starts_with('/');
        let place = match host {
            Some(_) if is_socket => {
                return Err(OpenError(
                    "the database URL has both a socket and `hostaddr`; give one".to_owned(),
                ));
            }
            None if is_socket => Place::Socket,
            _ if is_loopback(host.as_deref().unwrap_or(options.get_host())) => Place::Loopback,
            _ => Place::Elsewhere,
        };
        let default_root = variable("HOME")
            .map(|home| format!("{home}/.postgresql/root.crt"))
            .filter(|path| std::path::Path::new(path).exists());
        let tls = Tls {
            in_url: parameters.get("sslmode").cloned(),
            in_variable: variable("PGSSLMODE"),
            root: parameters.get("sslrootcert").cloned().or(default_root),
            place,
        };
        // PgBouncer refuses a client that sets this, and no query here has a float.
        let options = tls
            .apply(options)?
            .extra_float_digits(None)
            .disable_statement_logging();
        Ok(Self {
            options,
            connect_timeout: parameters
                .get("connect_timeout")
                .map(|seconds| connect_timeout(seconds))
                .transpose()?,
        })
    }

    /// For messages, and so without the password.
    pub fn place(&self) -> String {
        format!(
            "PostgreSQL at {}:{}",
            self.options.get_host(),
            self.options.get_port()
        )
    }
}

/// What has a say in how the connection is secured.
struct Tls {
    in_url: Option<String>,
    in_variable: Option<String>,
    root: Option<String>,
    place: Place,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Place {
    Socket,
    Loopback,
    Elsewhere,
}

impl Tls {
    fn apply(self, options: PgConnectOptions) -> Result<PgConnectOptions, OpenError> {
        let wants_system = self.root.as_deref() == Some("system");
        let file = self.root.filter(|_| !wants_system);
        let asked = self.in_url.as_ref().or(self.in_variable.as_ref());
        let needs_tls = self.place == Place::Elsewhere && self.in_url.is_none();
        let mode = match asked.map(|word| ssl_mode(word)).transpose()? {
            _ if self.place == Place::Socket => return Ok(options.ssl_mode(PgSslMode::Disable)),
            None if wants_system => PgSslMode::VerifyFull,
            None | Some(PgSslMode::Disable | PgSslMode::Prefer) if needs_tls => PgSslMode::Require,
            mode => mode.unwrap_or(PgSslMode::Prefer),
        };
        let options = options.ssl_mode(mode);
        match (mode, file) {
            (PgSslMode::VerifyFull, None) => Ok(options.ssl_root_cert_from_pem(system_roots())),
            (PgSslMode::Require, Some(file)) => {
                Ok(options.ssl_mode(PgSslMode::VerifyCa).ssl_root_cert(file))
            }
            (_, Some(file)) => Ok(options.ssl_root_cert(file)),
            (_, None) if wants_system || matches!(mode, PgSslMode::VerifyCa) => Err(OpenError(
                "public authorities vouch only for a name; write sslmode=verify-full in the \
                 database URL, or name the database's own authority in sslrootcert"
                    .to_owned(),
            )),
            (_, None) => Ok(options),
        }
    }
}

/// Unlike in a form, a `+` stands for itself.
fn parameters_of(url: &Url) -> Result<Parameters, OpenError> {
    let decode = |text| {
        percent_decode_str(text)
            .decode_utf8()
            .map_err(|_| malformed())
    };
    let mut parameters = Parameters::new();
    for pair in url
        .query()
        .into_iter()
        .flat_map(|query| query.split_terminator('&'))
    {
        let (name, value) = pair.split_once('=').ok_or_else(malformed)?;
        match (decode(name)?.as_ref(), decode(value)?.as_ref()) {
            (_, "") => None,
            ("ssl", "true") => parameters.insert("sslmode".to_owned(), "require".to_owned()),
            (name, value) => parameters.insert(name.to_owned(), value.to_owned()),
        };
    }
    Ok(parameters)
}

fn check(name: &str, value: &str) -> Result<(), OpenError> {
    if PASSED_ON.contains(&name) || OWN.contains(&name) {
        return Ok(());
    }
    // Anything else may be the rest of a password that lacks its escapes.
    if !name
        .bytes()
        .all(|byte| byte.is_ascii_alphabetic() || b"_-".contains(&byte))
    {
        return Err(malformed());
    }
    let remedy = match MET_ANYWAY.iter().find(|(known, _)| *known == name) {
        Some((_, values)) if values.contains(&value.to_lowercase().as_str()) => return Ok(()),
        Some((_, values)) => format!("it can only be {}", values.join(" or ")),
        None => format!(
            "those that it knows are {}",
            [&OWN[..], &PASSED_ON].concat().join(", ")
        ),
    };
    Err(OpenError(format!(
        "Retinue cannot honour `{name}` in the database URL; {remedy}"
    )))
}

fn ssl_mode(word: &str) -> Result<PgSslMode, OpenError> {
    match word.parse() {
        // sqlx takes `allow` for `disable`.
        Ok(PgSslMode::Allow) | Err(_) => Err(OpenError(
            "sslmode must be disable, prefer, require, verify-ca or verify-full".to_owned(),
        )),
        Ok(mode) => Ok(mode),
    }
}

fn connect_timeout(seconds: &str) -> Result<Duration, OpenError> {
    match seconds.parse::<u32>() {
        Ok(0) => Ok(Duration::MAX),
        Ok(seconds) => Ok(Duration::from_secs(seconds.into())),
        Err(_) => Err(OpenError(
            "connect_timeout must be a number of seconds".to_owned(),
        )),
    }
}

fn is_loopback(host: &str) -> bool {
    let address = host.trim_matches(['[', ']']).parse::<IpAddr>();
    host.eq_ignore_ascii_case("localhost") || address.is_ok_and(|address| address.is_loopback())
}

/// As PEM, which is all that sqlx takes.
fn system_roots() -> Vec<u8> {
    let mut pem = String::new();
    for certificate in rustls_native_certs::load_native_certs().certs {
        let encoded = BASE64_STANDARD.encode(certificate);
        pem += &format!("-----BEGIN CERTIFICATE-----\n{encoded}\n-----END CERTIFICATE-----\n");
    }
    pem.into_bytes()
}

fn malformed() -> OpenError {
    OpenError(
        "the database URL is not valid; write postgres://USER:PASSWORD@HOST:PORT/NAME".to_owned(),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(rest: &str, ssl_mode: Option<&str>) -> Result<Address, OpenError> {
        let variable = |name: &str| ssl_mode.filter(|_| name == "PGSSLMODE").map(str::to_owned);
        Address::parse_with(&format!("postgres://u:secret@{rest}"), variable)
    }

    #[test]
    fn only_the_url_allows_plain_text_to_another_machine() {
        for (rest, variable, expected) in [
            ("localhost/d", None, "Prefer"),
            ("[::1]/d", Some("disable"), "Disable"),
            ("/d?host=/run/postgresql&sslmode=require", None, "Disable"),
            ("db/d", None, "Require"),
            ("db/d", Some("disable"), "Require"),
            ("localhost/d?host=db", None, "Require"),
            ("localhost/d?hostaddr=192.0.2.1", None, "Require"),
            ("db/d", Some("verify-full"), "VerifyFull"),
            ("db/d?sslmode=disable", Some("verify-full"), "Disable"),
            ("db/d?sslrootcert=ca.crt", None, "VerifyCa"),
            ("db/d?sslmode=require&sslrootcert=ca.crt", None, "VerifyCa"),
            ("db/d?sslrootcert=system", None, "VerifyFull"),
        ] {
            let mode = parse(rest, variable).unwrap().options.get_ssl_mode();
            assert_eq!(format!("{mode:?}"), expected, "{rest}");
        }
    }

    #[test]
    fn what_cannot_be_honoured_is_refused_without_the_password() {
        for (rest, expected) in [
            (
                "db/d?channel_binding=require",
                "can only be disable or prefer",
            ),
            ("db/d?ssl_mode=verify-full", "`ssl_mode`"),
            ("db/d?sslmode=allow", "sslmode must be"),
            ("db/d?sslmode=verify-ca", "verify-full"),
            ("db/d?sslmode=require&sslrootcert=system", "verify-full"),
            ("one,two/d", "several hosts"),
            ("db/d?secret@db/d=x", "not valid"),
        ] {
            let message = parse(rest, None).err().unwrap().to_string();
            assert!(
                message.contains(expected) && !message.contains("secret"),
                "{message}"
            );
        }
    }

    /// Cargo only warns of a patch that no longer fits.
    #[test]
    fn sqlx_has_no_authorities_of_its_own() {
        let lock = include_str!("../../../../../Cargo.lock");
        let of_roots = lock
            .split("[[package]]")
            .filter(|package| package.contains("name = \"webpki-roots\""));
        let is_patched: Vec<_> = of_roots
            .map(|package| !package.contains("source ="))
            .collect();
        assert_eq!(is_patched, [true]);
    }

    #[test]
    fn values_are_read_as_libpq_reads_them() {
        let query = "application_name=a+b%20c&connect_timeout=7&target_session_attrs=read-write";
        let address = parse(&format!("db/d?{query}"), None).unwrap();
        assert_eq!(address.options.get_application_name(), Some("a+b c"));
        assert_eq!(address.connect_timeout, Some(Duration::from_secs(7)));
    }
}
