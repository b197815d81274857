//! Why an attempt failed, and whether and when to try again.

use std::time::{Duration, SystemTime};

use reqwest::{StatusCode, header::HeaderMap};
use retinue_model::{Code, clip};

use serde_json::Value;

/// A provider that asks for a longer wait is treated as down, which lets a fallback take over.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(120);

#[derive(Debug)]
pub(crate) struct Fault {
    pub code: Code,
    pub cause: String,
    transient: bool,
    retry_after: Option<Duration>,
}

impl Fault {
    pub fn transient(cause: impl Into<String>) -> Self {
        Self {
            transient: true,
            ..Self::permanent(Code::ProviderFailed, cause)
        }
    }

    pub fn permanent(code: Code, cause: impl Into<String>) -> Self {
        Self {
            code,
            cause: cause.into(),
            transient: false,
            retry_after: None,
        }
    }

    /// An error that arrived inside a 200 response.
    pub fn in_stream(error: &Value) -> Self {
        Self::transient(format!(
            "the provider reported an error: {}",
            message_in(error)
        ))
        .unless_overflow(&error.to_string())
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
            _ if body.contains("insufficient_quota") => false,
            _ => status.is_server_error() || matches!(status.as_u16(), 408 | 409 | 429),
        };
        let seconds = |text: &str, unit: f64| {
            Duration::try_from_secs_f64(text.trim().parse::<f64>().ok()? * unit).ok()
        };
        let until = |date: &str| {
            Some(
                httpdate::parse_http_date(date)
                    .ok()?
                    .duration_since(SystemTime::now())
                    .unwrap_or_default(),
            )
        };
        let retry_after = header("retry-after-ms")
            .and_then(|text| seconds(text, 1e-3))
            .or_else(|| {
                header("retry-after").and_then(|text| seconds(text, 1.0).or_else(|| until(text)))
            });
        let said = message_in(&serde_json::from_str(body).unwrap_or_else(|_| Value::from(body)));
        let advice = if status == StatusCode::UNAUTHORIZED {
            " (check the provider's API key)"
        } else {
            ""
        };
        Self {
            code: Code::ProviderFailed,
            cause: format!("HTTP {}: {said}{advice}", status.as_u16()),
            transient,
            retry_after,
        }
        .unless_overflow(body)
    }

    /// `backoff` unless the provider named a time; `None` if trying again is pointless.
    pub fn delay_before_retry(&self, backoff: Duration) -> Option<Duration> {
        let delay = self.retry_after.unwrap_or(backoff);
        (self.transient && delay <= MAX_RETRY_AFTER).then_some(delay)
    }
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
