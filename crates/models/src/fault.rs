//! Why an attempt failed, and whether and when to try again.

use std::time::{Duration, SystemTime};

use reqwest::{StatusCode, header::HeaderMap};
use retinue_agent::clip;
use retinue_proto::Code;
use serde_json::Value;

const FIRST_BACKOFF: Duration = Duration::from_millis(500);
const MAX_BACKOFF: Duration = Duration::from_secs(8);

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

    /// `None` if trying again is pointless. Jitter keeps a fan-out from coming back all at once.
    pub fn delay_before_retry(&self, retries: u32) -> Option<Duration> {
        let backoff = || {
            FIRST_BACKOFF
                .saturating_mul(1 << retries.min(16))
                .min(MAX_BACKOFF)
                .mul_f64(1.0 - fastrand::f64() / 4.0)
        };
        Some(self.retry_after.unwrap_or_else(backoff))
            .filter(|delay| self.transient && *delay <= MAX_RETRY_AFTER)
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

    fn delay(status: u16, headers: &[(&'static str, &str)], body: &str) -> Option<Duration> {
        let headers = headers
            .iter()
            .map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()))
            .collect();
        Fault::refusal(StatusCode::from_u16(status).unwrap(), &headers, body).delay_before_retry(0)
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
        assert!(
            delay(429, &[("retry-after", "-1")], "").is_some_and(|delay| delay <= FIRST_BACKOFF)
        );
    }
}
