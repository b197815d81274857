//! Outbound HTTP, to providers, tools, remote agents and webhooks.

use std::{
    error::Error,
    pin::Pin,
    sync::{
        Arc, LazyLock,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
    time::SystemTime,
};

use bytes::Bytes;
use futures::{Stream, StreamExt, stream};
use reqwest::{
    Body, Client, RequestBuilder, Response,
    header::{CONTENT_TYPE, HeaderMap},
    redirect,
};
use secrecy::{ExposeSecret, SecretString};
use sse_stream::{Sse, SseByteStream};
use tokio::time::timeout;
use url::Url;

use crate::Permit;

/// Enough of an error's body to say what went wrong.
const ERROR_BODY_BYTES: usize = 16 * 1024;

/// A long answer is about 250 bytes a token on the wire, so this is several times any model's
/// output limit.
const MAX_STREAM_BYTES: usize = 128 << 20;

/// Room for the longest answer as both text and object, with JSON's escapes. An event is held whole
/// in memory.
const MAX_EVENT_BYTES: usize = 16 << 20;

const REDACTED: &str = "[redacted]";

static PLAIN: LazyLock<Result<Client, String>> =
    LazyLock::new(|| client(Client::builder().tls_certs_only([])));

/// Apart, because loading the system's certificates is slow and a machine may have none.
static SECURE: LazyLock<Result<Client, String>> = LazyLock::new(|| client(Client::builder()));

fn client(builder: reqwest::ClientBuilder) -> Result<Client, String> {
    builder
        .user_agent(concat!("retinue/", env!("CARGO_PKG_VERSION")))
        // A redirect would take the request, and perhaps its secrets, somewhere that no operator
        // named.
        .redirect(redirect::Policy::none())
        .connect_timeout(Duration::from_secs(10))
        // Under the five seconds after which common servers close, so that no call is lost to that
        // race.
        .pool_idle_timeout(Duration::from_secs(4))
        .build()
        .map_err(|error| root_cause(&error))
}

/// The client for a library that makes its own requests.
pub fn client_for(url: &Url, _: Permit) -> Result<&'static Client, String> {
    shared_client(url)
}

fn shared_client(url: &Url) -> Result<&'static Client, String> {
    let client = if url.scheme() == "https" {
        &SECURE
    } else {
        &PLAIN
    };
    client.as_ref().map_err(String::clone)
}

/// An HTTP request, which only a [`Permit`] sends.
#[must_use]
pub struct Request(RequestBuilder);

impl Request {
    /// Adds a header.
    pub fn header(self, name: &str, value: impl AsRef<str>) -> Self {
        Self(self.0.header(name, value.as_ref()))
    }

    /// Sets headers, in place of any with their names.
    pub fn headers(self, headers: HeaderMap) -> Self {
        Self(self.0.headers(headers))
    }

    /// Sets the body.
    pub fn body(self, body: impl Into<Body>) -> Self {
        Self(self.0.body(body))
    }

    /// Limits the time until the end of the response's body.
    pub fn timeout(self, limit: Duration) -> Self {
        Self(self.0.timeout(limit))
    }

    /// Waits for the response's headers.
    pub fn send(self, _: Permit) -> impl Future<Output = reqwest::Result<Response>> {
        self.0.send()
    }
}

/// A GET.
pub fn get(url: Url) -> Result<Request, String> {
    Ok(Request(shared_client(&url)?.get(url)))
}

/// A POST of JSON.
pub fn post(url: Url) -> Result<Request, String> {
    let request = shared_client(&url)?.post(url);
    Ok(Request(request.header(CONTENT_TYPE, "application/json")))
}

/// `base` with more path segments, each escaped.
pub fn join<'a>(base: &Url, segments: impl IntoIterator<Item = &'a str>) -> Url {
    let mut url = base.clone();
    if let Ok(mut path) = url.path_segments_mut() {
        path.pop_if_empty().extend(segments);
    }
    url
}

/// The innermost cause, which says most and never repeats a URL with its query.
pub fn root_cause(error: &(dyn Error + 'static)) -> String {
    std::iter::successors(Some(error), |error| (*error).source())
        .last()
        .map(ToString::to_string)
        .unwrap_or_default()
}

/// The wait that a response's headers ask for.
pub fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let header = |name: &str| headers.get(name)?.to_str().ok();
    let in_ms = header("retry-after-ms").and_then(|text| seconds(text, 1e-3));
    in_ms.or_else(|| parse_retry_after(header("retry-after")?))
}

/// The wait in the value of a `Retry-After` header, which is seconds or a date.
pub fn parse_retry_after(text: &str) -> Option<Duration> {
    seconds(text, 1.0).or_else(|| {
        let date = httpdate::parse_http_date(text).ok()?;
        Some(
            date.duration_since(SystemTime::now())
                .unwrap_or(Duration::ZERO),
        )
    })
}

fn seconds(number: &str, unit: f64) -> Option<Duration> {
    Duration::try_from_secs_f64(number.trim().parse::<f64>().ok()? * unit).ok()
}

/// Why a request to `url` got no response.
pub fn unanswered(url: &Url, error: reqwest::Error) -> String {
    let what = if error.is_connect() {
        "cannot connect to"
    } else {
        "no response from"
    };
    format!(
        "{what} {}: {}",
        url.origin().ascii_serialization(),
        root_cause(&error.without_url())
    )
}

/// Removes secrets that a server has echoed, as they are or with any of the escapes of JSON and
/// URLs. Those that overlap are removed as one.
pub fn redact(text: String, secrets: &[SecretString]) -> String {
    let secrets = secrets.iter().map(ExposeSecret::expose_secret);
    let may_be_escaped = secrets.len() > 0 && text.contains(['\\', '%']);
    if !may_be_escaped && secrets.clone().all(|secret| !text.contains(secret)) {
        return text;
    }
    // By first byte, so that most places in the text are compared with no secret at all.
    let mut starting_with = vec![Vec::new(); 256];
    for secret in secrets.filter(|secret| !secret.is_empty()) {
        starting_with[usize::from(secret.as_bytes()[0])].push(secret);
    }
    let mut clean = String::with_capacity(text.len());
    let mut hidden_until = 0;
    for (start, first) in text.char_indices() {
        let is_hidden = start < hidden_until;
        let rest = &text[start..];
        for (letter, _) in readings(rest) {
            let first_byte = letter.encode_utf8(&mut [0; 4]).as_bytes()[0];
            for secret in &starting_with[usize::from(first_byte)] {
                // As written first, for a secret that itself has what looks like an escape.
                if let Some(after) = rest
                    .strip_prefix(*secret)
                    .or_else(|| secret.chars().try_fold(rest, strip_spelling))
                {
                    hidden_until = hidden_until.max(text.len() - after.len());
                }
            }
        }
        if start >= hidden_until {
            clean.push(first);
        } else if !is_hidden {
            clean.push_str(REDACTED);
        }
    }
    clean
}

/// What follows, if `text` starts with some way to write `letter`.
fn strip_spelling(text: &str, letter: char) -> Option<&str> {
    readings(text)
        .find(|(read, _)| *read == letter)
        .map(|(_, rest)| rest)
}

/// Each letter that the start of `text` may stand for, with what follows it.
fn readings(text: &str) -> impl Iterator<Item = (char, &str)> {
    let coded = |marker: &str, digits: usize| {
        let (code, rest) = text.strip_prefix(marker)?.split_at_checked(digits)?;
        Some((char::from_u32(u32::from_str_radix(code, 16).ok()?)?, rest))
    };
    let readings = match text.as_bytes().first() {
        Some(b'\\') => [
            coded("\\u", 4),
            first_letter(text),
            first_letter(&text[1..]),
        ],
        Some(b'%') => [coded("%", 2), first_letter(text), None],
        _ => [first_letter(text), None, None],
    };
    readings.into_iter().flatten()
}

fn first_letter(text: &str) -> Option<(char, &str)> {
    let mut letters = text.chars();
    Some((letters.next()?, letters.as_str()))
}

/// Up to `limit` bytes of a body as text, and whether that was all of it.
pub async fn read_text(mut response: Response, limit: usize) -> Result<(String, bool), String> {
    let mut body = Vec::new();
    while body.len() <= limit {
        let Some(chunk) = response.chunk().await.map_err(|error| root_cause(&error))? else {
            break;
        };
        body.extend_from_slice(&chunk);
    }
    let whole = body.len() <= limit;
    body.truncate(limit);
    Ok((String::from_utf8_lossy(&body).into_owned(), whole))
}

/// The start of a refusal's body, or nothing if it does not come soon.
pub async fn error_text(response: Response, secrets: &[SecretString]) -> String {
    let read = timeout(
        Duration::from_secs(5),
        read_text(response, ERROR_BODY_BYTES),
    )
    .await;
    redact(
        read.ok()
            .and_then(Result::ok)
            .map(|(text, _)| text)
            .unwrap_or_default(),
        secrets,
    )
}

/// Server-sent events, or why they broke off.
pub type Events = Pin<Box<dyn Stream<Item = Result<Sse, String>> + Send>>;

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Broken(String);

/// A response's server-sent events. The stream fails if it is silent for `idle`, or never ends.
pub fn events(response: Response, idle: Duration) -> Events {
    let unfinished = Arc::new(AtomicUsize::new(0));
    let chunks = stream::try_unfold(
        (response, 0, unfinished.clone()),
        move |(mut response, read, unfinished)| async move {
            let silent = |_| Broken(format!("the stream was silent for {idle:?}"));
            let broken = |error| Broken(format!("the stream broke: {}", root_cause(&error)));
            let chunk: Option<Bytes> = timeout(idle, response.chunk())
                .await
                .map_err(silent)?
                .map_err(broken)?;
            let size = chunk.as_ref().map_or(0, Bytes::len);
            if read > MAX_STREAM_BYTES {
                Err(Broken(format!(
                    "the stream is over the limit of {} MiB",
                    MAX_STREAM_BYTES >> 20
                )))
            } else if unfinished.fetch_add(size, Ordering::Relaxed) > MAX_EVENT_BYTES {
                Err(Broken(format!(
                    "an event is over the limit of {} MiB",
                    MAX_EVENT_BYTES >> 20
                )))
            } else {
                Ok(chunk.map(|chunk| (chunk, (response, read + size, unfinished))))
            }
        },
    );
    Box::pin(SseByteStream::new(chunks).map(move |event| {
        unfinished.store(0, Ordering::Relaxed);
        event.map_err(|error| root_cause(&error))
    }))
}

/// Reads what is left of a stream in the background, so that its connection can be used again.
pub fn finish_reading(mut events: Events) {
    if futures::FutureExt::now_or_never(events.next()).is_none_or(|next| next.is_some()) {
        tokio::spawn(timeout(Duration::from_secs(1), events.count()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_is_removed_however_it_is_spelt() {
        let secret = SecretString::from("a/b+c");
        let echoed = r"a/b+c, a\/b\u002Bc, a%2Fb%2bc and 100% of a/b".to_owned();
        assert_eq!(
            redact(echoed, &[secret]),
            "[redacted], [redacted], [redacted] and 100% of a/b"
        );
    }
}
