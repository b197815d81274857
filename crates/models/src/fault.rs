//! Why an attempt failed, and whether and when to try again.

use std::time::Duration;

use reqwest::{StatusCode, header::HeaderMap};
use retinue_agent::Reach;
use retinue_mesh::web;
use retinue_model::{Code, clip};

use serde_json::Value;

/// A provider that asks for a longer wait is treated as down, which lets a fallback take over.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(120);

/// Signs of a 429 that no short wait will mend: of OpenAI's quota, and of a request above its limit
/// for a whole minute; of Anthropic's and xAI's limits on spending; and of daily quotas at Gemini
/// and OpenRouter.
const LASTING_LIMITS: [&str; 7] = [
    "insufficient_quota",
    "Request too large",
    "spend limit",
    "spending limit",
    "Extra usage is required",
    "PerDay",
    "per-day",
];

/// An error inside a stream has no status. These, in lower case, tell a rate limit and an outage.
const RATE_LIMITS: [&str; 3] = ["rate_limit", "rate limit", "too_many_requests"];
const OUTAGES: [&str; 8] = [
    "overloaded",
    "server_error",
    "api_error",
    "internal",
    "unavailable",
    "timeout",
    "timed out",
    "try again",
];

#[derive(Clone, Debug)]
pub(crate) struct Fault {
    pub code: Code,
    pub cause: String,
    pub kind: FaultKind,
    pub retry_after: Option<Duration>,
    /// How much of the reply had come, if the provider set to work and so may charge for it.
    pub output_bytes: Option<usize>,
    /// See [`retinue_agent::Outage::last_served`].
    pub last_served: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FaultKind {
    /// The same request would fail again.
    Permanent,
    /// The reply makes no sense, or is an unknown error. Another may do, but this is no outage.
    Garbled,
    Unreachable,
    Failing,
    /// A rate limit refused it.
    Throttled,
}

impl Fault {
    pub fn new(kind: FaultKind, cause: impl Into<String>) -> Self {
        Self {
            code: Code::ProviderFailed,
            cause: cause.into(),
            kind,
            retry_after: None,
            output_bytes: None,
            last_served: None,
        }
    }

    pub fn failing(cause: impl Into<String>) -> Self {
        Self::new(FaultKind::Failing, cause)
    }

    pub fn garbled(cause: impl Into<String>) -> Self {
        Self::new(FaultKind::Garbled, cause)
    }

    pub fn permanent(code: Code, cause: impl Into<String>) -> Self {
        Self {
            code,
            ..Self::new(FaultKind::Permanent, cause)
        }
    }

    pub fn after_output(self, bytes: usize) -> Self {
        Self {
            output_bytes: Some(bytes),
            ..self
        }
    }

    /// An error that arrived inside a 200 response.
    pub fn in_stream(error: &Value) -> Self {
        let said = error.to_string();
        let status = error["code"].as_u64().or(error["error"]["code"].as_u64());
        let lower_case = said.to_lowercase();
        let says = |signs: &[&str]| signs.iter().any(|sign| lower_case.contains(sign));
        let kind = match status {
            _ if is_lasting_limit(&said) => FaultKind::Permanent,
            Some(429) => FaultKind::Throttled,
            Some(408 | 500..=599) => FaultKind::Failing,
            Some(400..=499) => FaultKind::Garbled,
            _ if says(&RATE_LIMITS) => FaultKind::Throttled,
            _ if says(&OUTAGES) => FaultKind::Failing,
            _ => FaultKind::Garbled,
        };
        let cause = format!("the provider reported an error: {}", message_in(error));
        Self::new(kind, cause).unless_overflow(&said)
    }

    /// How far the attempt got, if this is a fault that is worth waiting out.
    pub fn reach(&self) -> Option<Reach> {
        match self.kind {
            FaultKind::Permanent | FaultKind::Garbled => None,
            FaultKind::Unreachable => Some(Reach::Unreachable),
            FaultKind::Failing | FaultKind::Throttled => Some(Reach::Failing),
        }
    }

    /// No status or field says this, so it is told by the words that servers are known to use.
    fn unless_overflow(self, said: &str) -> Self {
        const SIGNS: [&str; 7] = [
            "context_length_exceeded",
            "exceed_context_size",
            "maximum context length",
            "exceeds the context window",
            "prompt is too long",
            "exceed context limit",
            "exceeds the maximum number of tokens",
        ];
        if SIGNS.iter().any(|sign| said.contains(sign)) {
            Self::permanent(Code::ContextOverflow, self.cause)
        } else {
            self
        }
    }

    pub fn refusal(status: StatusCode, headers: &HeaderMap, body: &str) -> Self {
        let header = |name: &str| headers.get(name).and_then(|value| value.to_str().ok());
        let transient = match header("x-should-retry") {
            Some(advice @ ("true" | "false")) => advice == "true",
            _ if is_lasting_limit(body) => false,
            _ => status.is_server_error() || matches!(status.as_u16(), 408 | 409 | 429),
        };
        let kind = match transient {
            false => FaultKind::Permanent,
            true if status == StatusCode::TOO_MANY_REQUESTS => FaultKind::Throttled,
            true => FaultKind::Failing,
        };
        let retry_after = web::retry_after(headers);
        let said = message_in(&serde_json::from_str(body).unwrap_or_else(|_| Value::from(body)));
        let advice = if status == StatusCode::UNAUTHORIZED {
            " (check the provider's API key)"
        } else {
            ""
        };
        Self {
            code: Code::ProviderFailed,
            cause: format!("HTTP {}: {said}{advice}", status.as_u16()),
            kind,
            retry_after,
            output_bytes: None,
            last_served: None,
        }
        .unless_overflow(body)
    }

    /// `backoff` unless the provider named a time; `None` if trying again is pointless.
    pub fn delay_before_retry(&self, backoff: Duration) -> Option<Duration> {
        let delay = self.retry_after.unwrap_or(backoff);
        (self.kind != FaultKind::Permanent && delay <= MAX_RETRY_AFTER).then_some(delay)
    }
}

fn is_lasting_limit(said: &str) -> bool {
    LASTING_LIMITS.iter().any(|sign| said.contains(sign))
}

/// The human part of an error, on one line.
fn message_in(error: &Value) -> String {
    let error = if error.is_array() { &error[0] } else { error };
    let places = [
        &error["error"]["message"],
        &error["message"],
        &error["error"],
        error,
    ];
    let message = places
        .into_iter()
        .find_map(Value::as_str)
        .map_or_else(|| error.to_string(), str::to_owned);
    clip(&message, 500)
        .split_whitespace()
        .collect::<Vec<_>>()
        .join(" ")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const BACKOFF: Duration = Duration::from_millis(123);

    fn delay(status: u16, headers: &[(&'static str, &str)], body: &str) -> Option<Duration> {
        let headers = headers
            .iter()
            .map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()))
            .collect();
        Fault::refusal(StatusCode::from_u16(status).unwrap(), &headers, body)
            .delay_before_retry(BACKOFF)
    }

    #[test]
    fn only_passing_faults_are_retried() {
        for status in [408, 429, 500, 503, 529] {
            assert!(delay(status, &[], "").is_some(), "{status}");
        }
        for status in [400, 401, 403, 404] {
            assert_eq!(delay(status, &[], ""), None, "{status}");
        }
        assert_eq!(
            delay(429, &[], r#"{"error": {"code": "insufficient_quota"}}"#),
            None
        );
        assert_eq!(delay(500, &[("x-should-retry", "false")], ""), None);
    }

    #[test]
    fn only_errors_that_are_known_to_pass_are_waited_out() {
        let in_stream = |error: Value| Fault::in_stream(&error).kind;
        assert_eq!(
            in_stream(json!({ "type": "overloaded_error" })),
            FaultKind::Failing
        );
        assert_eq!(
            in_stream(json!({ "code": 502, "message": "gone" })),
            FaultKind::Failing
        );
        assert_eq!(
            in_stream(json!({ "code": "rate_limit_exceeded" })),
            FaultKind::Throttled
        );
        assert_eq!(
            in_stream(json!({ "code": "content_policy" })),
            FaultKind::Garbled
        );
        assert_eq!(
            in_stream(json!("Unexpected endpoint or method")),
            FaultKind::Garbled
        );
        assert_eq!(
            delay(429, &[], "would exceed your account's monthly spend limit"),
            None
        );
    }

    #[test]
    fn the_providers_own_delay_is_honoured() {
        assert_eq!(
            delay(429, &[("retry-after", "7")], ""),
            Some(Duration::from_secs(7))
        );
        assert_eq!(
            delay(429, &[("retry-after", "7"), ("retry-after-ms", "250")], ""),
            Some(Duration::from_millis(250))
        );
        assert_eq!(
            delay(429, &[("retry-after", "Sun, 06 Nov 1994 08:49:37 GMT")], ""),
            Some(Duration::ZERO)
        );
        assert_eq!(delay(429, &[("retry-after", "3600")], ""), None);
        assert_eq!(delay(429, &[("retry-after", "-1")], ""), Some(BACKOFF));
    }
}
