//! Model providers, the models that agents name, and their prices.

use std::{path::Path, sync::Arc, time::Duration};

use http::HeaderName;
use indexmap::IndexMap;
use retinue_model::FileKind;
use url::Url;

use crate::{
    Config, Credentials, Headers, PATIENCE, Script, Secret,
    fields::Fields,
    problem::suggest,
    reader::Item,
    survey::{Note, QUALIFIED_PATTERN},
};

/// Providers that need no entry: name, format, base URL and key variable.
const KNOWN: [(&str, Format, &str, Option<&str>); 5] = [
    (
        "openai",
        Format::OpenAiResponses,
        "https://api.openai.com/v1",
        Some("OPENAI_API_KEY"),
    ),
    (
        "anthropic",
        Format::Anthropic,
        "https://api.anthropic.com/v1",
        Some("ANTHROPIC_API_KEY"),
    ),
    (
        "openrouter",
        Format::OpenAiChat,
        "https://openrouter.ai/api/v1",
        Some("OPENROUTER_API_KEY"),
    ),
    (
        "gemini",
        Format::OpenAiChat,
        "https://generativelanguage.googleapis.com/v1beta/openai",
        Some("GEMINI_API_KEY"),
    ),
    (
        "ollama",
        Format::OpenAiChat,
        "http://127.0.0.1:11434/v1",
        None,
    ),
];

const FILE_KINDS: [(&str, FileKind); 3] = [
    ("text", FileKind::Text),
    ("picture", FileKind::Picture),
    ("pdf", FileKind::Pdf),
];

/// A provider's wire format.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// OpenAI's Chat Completions, which most servers copy.
    OpenAiChat,
    /// OpenAI's Responses.
    OpenAiResponses,
    /// Anthropic's Messages.
    Anthropic,
}

/// Where models are served.
#[derive(Debug)]
pub struct Provider {
    /// Its name, which comes before the slash in a model's.
    pub name: String,
    /// How it is called.
    pub api: Api,
}

/// How a provider is called.
#[derive(Debug)]
pub enum Api {
    /// Over HTTP.
    Http(Box<HttpApi>),
    /// Not at all: replies are played from a file.
    Script(Script),
}

/// A provider's HTTP API.
#[derive(Debug)]
pub struct HttpApi {
    /// Its wire format.
    pub format: Format,
    /// Whether the server can be given an output schema to enforce. Many compatible ones refuse
    /// that.
    pub structured_output: bool,
    /// The URL before the format's path.
    pub base_url: Url,
    /// Where its API key is kept.
    pub key: Option<Secret>,
    /// Its other headers.
    pub headers: Headers,
    /// How long a stream may be silent. Reasoning models can think for minutes before their first
    /// byte.
    pub idle_timeout: Duration,
    /// Retries of a failed call.
    pub max_retries: u32,
    /// How long a task waits for it once the retries have failed.
    pub patience: Duration,
    /// Calls in flight from one process; `None` is no cap.
    pub max_concurrent: Option<u32>,
    /// Requests that all processes together may send in a minute.
    pub requests_per_minute: Option<u32>,
    /// The same for input plus output tokens.
    pub tokens_per_minute: Option<u32>,
    /// The kinds of file whose contents its models are sent.
    pub accepts: Vec<FileKind>,
}

impl HttpApi {
    /// Its headers and its key as they are now, or a sentence that says why they cannot be had.
    pub fn credentials(&self) -> Result<Credentials, String> {
        let mut credentials = self.headers.reveal()?;
        match (&self.key, self.format) {
            (None, _) => {}
            (Some(key), Format::Anthropic) => {
                credentials.add(HeaderName::from_static("x-api-key"), "", key)?;
            }
            (Some(key), Format::OpenAiChat | Format::OpenAiResponses) => {
                credentials.add_bearer(key)?;
            }
        }
        Ok(credentials)
    }

    fn new(format: Format, base_url: Url) -> Self {
        Self {
            format,
            structured_output: format != Format::OpenAiChat,
            base_url,
            key: None,
            headers: Headers::default(),
            idle_timeout: Duration::from_mins(10),
            max_retries: 4,
            patience: PATIENCE,
            max_concurrent: None,
            accepts: FILE_KINDS.map(|(_, kind)| kind).into(),
            requests_per_minute: None,
            tokens_per_minute: None,
        }
    }

    fn known(name: &str) -> Option<Self> {
        let (_, format, url, key) = KNOWN.iter().find(|(known, ..)| *known == name)?;
        let key = key.map(|name| Secret::Env(name.to_owned()));
        Some(Self {
            key,
            structured_output: true,
            ..Self::new(*format, Url::parse(url).ok()?)
        })
    }

    fn read(
        fields: &mut Fields<'_>,
        format: Option<Format>,
        known: Option<Self>,
        folder: &Path,
    ) -> Option<Self> {
        let about = "The URL before the format's path; required unless the provider is built in";
        let url = fields.key("base_url", about);
        if known.is_none() {
            url.check_given("\"http://127.0.0.1:8080/v1\"");
        }
        let url = url.read(Item::url);
        let key = Secret::named(fields, "api_key", "the key", folder);
        let headers = Headers::read(fields, folder);
        let about = "Whether it is sent `output` schemas to enforce; \
            true by default, but false for an added openai-chat provider";
        let structured_output = fields.key("structured_output", about).read(Item::flag);
        let idle_timeout = fields
            .key(
                "idle_timeout",
                "How long a stream may go without data; 10m by default",
            )
            .read(Item::duration);
        let max_retries = fields
            .key("max_retries", "Retries of a failed call; 4 by default")
            .read(|item| item.whole(0, 100));
        let about =
            "How long a task waits out an outage; 30m by default, but none with `max_retries`";
        let patience = fields.key("patience", about).read(Item::duration_or_zero);
        // Whoever counts the retries wants the failure after the last.
        let patience = patience.or(max_retries.map(|_| Duration::ZERO));
        let max_concurrent = fields
            .key(
                "max_concurrent",
                "Calls in flight from one process; no cap by default",
            )
            .read(Item::count);
        let about = "Requests that all processes together send in a minute; no limit by default";
        let requests_per_minute = fields
            .key("requests_per_minute", about)
            .read(|item| item.whole(1, u32::MAX.into()));
        let about = "The same for input plus output tokens; no limit by default";
        let tokens_per_minute = fields
            .key("tokens_per_minute", about)
            .read(|item| item.whole(1, u32::MAX.into()));
        let about =
            "The kinds of file that its models are sent: text, picture and pdf; all by default";
        let accepts = fields.safety_key("accepts", about).get().map(|item| {
            let kinds = item.list().into_iter();
            kinds.filter_map(|kind| kind.choice(&FILE_KINDS)).collect()
        });
        let usual = known.or_else(|| Some(Self::new(format?, url.clone()?)))?;
        Some(Self {
            format: format.unwrap_or(usual.format),
            structured_output: structured_output.unwrap_or(usual.structured_output),
            base_url: url.unwrap_or(usual.base_url),
            key: key.or(usual.key),
            headers,
            idle_timeout: idle_timeout.unwrap_or(usual.idle_timeout),
            max_retries: max_retries.unwrap_or(usual.max_retries),
            patience: patience.unwrap_or(usual.patience),
            max_concurrent,
            requests_per_minute,
            tokens_per_minute,
            accepts: accepts.unwrap_or(usual.accepts),
        })
    }
}

pub(crate) fn read_all(
    section: &[(&str, Item<'_>)],
    folder: &Path,
) -> IndexMap<String, Arc<Provider>> {
    let known = KNOWN
        .iter()
        .filter_map(|(name, ..)| Some((*name, Api::Http(Box::new(HttpApi::known(name)?)))));
    let written = section.iter().map(|(name, item)| {
        // A faulty provider keeps its name, so that its agents are not reported as well.
        (
            *name,
            read(name, item, folder).unwrap_or(Api::Script(Script::default())),
        )
    });
    known
        .chain(written)
        .map(|(name, api)| {
            (
                name.to_owned(),
                Arc::new(Provider {
                    name: name.to_owned(),
                    api,
                }),
            )
        })
        .collect()
}

fn read(name: &str, item: &Item<'_>, folder: &Path) -> Option<Api> {
    let known = HttpApi::known(name);
    let mut fields = item.fields();
    let formats = [
        ("openai-chat", Some(Format::OpenAiChat)),
        ("openai-responses", Some(Format::OpenAiResponses)),
        ("anthropic", Some(Format::Anthropic)),
        ("script", None),
    ];
    let about =
        "The wire format, or script to play a file; required unless the provider is built in";
    let api = fields.key("api", about);
    if known.is_none() {
        api.check_given("openai-chat");
    }
    let format = api.read(|item| item.choice(&formats));
    if format == Some(None) {
        let file = fields.key("file", "With api: script, the file of replies");
        file.check_given("script.yaml");
        file.read(|item| Script::read(item, folder))
            .map(Api::Script)
    } else {
        HttpApi::read(&mut fields, format.flatten(), known, folder)
            .map(|api| Api::Http(Box::new(api)))
    }
}

/// US dollars for a million tokens.
#[derive(Clone, Copy, Debug)]
pub struct Price {
    input: f64,
    cached_input: f64,
    cache_write: f64,
    output: f64,
}

impl Price {
    pub(crate) fn read(item: &Item<'_>) -> Self {
        let mut fields = item.fields();
        let input = fields.key("input", "US dollars for a million input tokens");
        let input = input.require("1.25", Item::amount).unwrap_or(0.0);
        let output = fields.key("output", "US dollars for a million output tokens");
        let output = output.require("10", Item::amount).unwrap_or(0.0);
        let cached_input = fields
            .key(
                "cached_input",
                "For input tokens read from a cache; `input` by default",
            )
            .read(Item::amount)
            .unwrap_or(input);
        let cache_write = fields
            .key(
                "cache_write",
                "For input tokens written to a cache; 1.25 times `input` by default",
            )
            .read(Item::amount)
            .unwrap_or(input * CACHE_WRITE_FACTOR);
        Self {
            input,
            cached_input,
            cache_write,
            output,
        }
    }

    /// `input` includes the tokens that were read from a cache, and those that were written to it.
    pub fn cost(&self, input: u64, read: u64, written: u64, output: u64) -> f64 {
        let read = read.min(input);
        let written = written.min(input - read);
        let parts = [
            (input - read - written, self.input),
            (read, self.cached_input),
            (written, self.cache_write),
            (output, self.output),
        ];
        parts
            .into_iter()
            .map(|(tokens, price)| tokens as f64 * price)
            .sum::<f64>()
            / 1e6
    }
}

/// What Anthropic charges over plain input for its five-minute cache, which is the one that is
/// asked for.
const CACHE_WRITE_FACTOR: f64 = 1.25;

/// A model of a provider.
#[derive(Clone, Debug)]
pub struct Model {
    /// `provider/model`.
    pub id: String,
    /// The part that the provider is asked for.
    pub name: String,
    /// Where it is served.
    pub provider: Arc<Provider>,
    /// `None` if `prices` does not list it.
    pub price: Option<Price>,
}

impl Model {
    pub(crate) fn resolve(id: &str, place: &Item<'_>, config: &Config) -> Option<Self> {
        place.note(|| Note::Pattern(QUALIFIED_PATTERN));
        let Some((provider, name)) = id.split_once('/').filter(|(_, name)| !name.is_empty()) else {
            place.reject(
                format!("`{id}` names no provider"),
                "write `provider/model`, such as `openai/gpt-6.1-terra`",
            );
            return None;
        };
        let Some(found) = config.providers.get(provider) else {
            let mut fix = "define it under `providers`".to_owned();
            if let Some(hint) = suggest(provider, config.providers.keys().map(String::as_str)) {
                fix += &format!(", or {hint}");
            }
            place.reject(format!("provider `{provider}` is not defined"), fix);
            return None;
        };
        Some(Self {
            id: id.to_owned(),
            name: name.to_owned(),
            provider: found.clone(),
            price: config.prices.get(id).copied(),
        })
    }

    /// `None` for a script.
    pub fn format(&self) -> Option<Format> {
        match &self.provider.api {
            Api::Http(api) => Some(api.format),
            Api::Script(_) => None,
        }
    }

    /// Whether its replies are played from a file.
    pub fn is_scripted(&self) -> bool {
        self.format().is_none()
    }
}
