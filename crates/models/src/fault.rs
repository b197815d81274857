//! Why an attempt failed, and whether and when to try again.

mod signs;

use std::time::Duration;

use reqwest::{StatusCode, header::HeaderMap};
use retinue_agent::{Ground, Reach};
use retinue_mesh::web;
use retinue_model::{Code, clip};
use serde_json::Value;
pub(crate) use signs::{Signs, Wording};

use crate::wire::items;

/// A provider that asks for a longer wait is treated as down, which lets a fallback take over.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(120);

#[derive(Clone, Debug)]
pub(crate) struct Fault {
    pub code: Code,
    pub cause: String,
    pub kind: FaultKind,
    /// Set if the provider objects to the request itself, so that another might do.
    pub objection: Option<Box<Objection>>,
    pub retry_after: Option<Duration>,
    /// How much of the reply had come, if the provider set to work and so may charge for it.
    pub output_bytes: Option<usize>,
    /// See [`retinue_agent::Outage::last_served`].
    pub last_served: Option<Duration>,
}

#[derive(Clone, Debug)]
pub(crate) struct Objection {
    pub ground: Ground,
    pub wording: Wording,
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
            objection: None,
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

    pub fn overflow(cause: &str) -> Self {
        let objection = Objection {
            ground: Ground::Overflow,
            wording: Wording::default(),
        };
        Self {
            objection: Some(Box::new(objection)),
            ..Self::permanent(Code::ContextOverflow, cause)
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
        let wording = Wording::of(error);
        let status = error["code"].as_u64().or(error["error"]["code"].as_u64());
        let kind = match status {
            _ if wording.has(signs::LASTING_LIMIT) => FaultKind::Permanent,
            Some(429) => FaultKind::Throttled,
            Some(408 | 500..=599) => FaultKind::Failing,
            Some(400..=499) => FaultKind::Garbled,
            _ if wording.has(signs::RATE_LIMIT) => FaultKind::Throttled,
            _ if wording.has(signs::OUTAGE) => FaultKind::Failing,
            _ => FaultKind::Garbled,
        };
        let cause = format!("the provider reported an error: {}", message_in(error));
        let fault = Self {
            retry_after: delay_in(error),
            ..Self::new(kind, cause)
        };
        fault.with_objection(status, wording)
    }

    /// How far the attempt got, if this is a fault that is worth waiting out.
    pub fn reach(&self) -> Option<Reach> {
        match self.kind {
            FaultKind::Permanent | FaultKind::Garbled => None,
            FaultKind::Unreachable => Some(Reach::Unreachable),
            FaultKind::Failing | FaultKind::Throttled => Some(Reach::Failing),
        }
    }

    fn with_objection(mut self, status: Option<u64>, wording: Wording) -> Self {
        if wording.has(signs::BAD_GENERATION) {
            self.kind = FaultKind::Garbled;
            return self;
        }
        let is_server_error = status.is_some_and(|status| status >= 500);
        let named = match status {
            _ if wording.has(signs::OVERFLOW) => Some(Ground::Overflow),
            Some(413) => Some(Ground::TooLarge),
            _ if wording.has(signs::TOO_LARGE) => Some(Ground::TooLarge),
            _ if wording.has(signs::FILTER) && !is_server_error => Some(Ground::Filter),
            Some(404 | 500) if wording.has(signs::UNREADABLE_MEDIA) => Some(Ground::Invalid),
            _ => None,
        };
        if named.is_some() {
            self.kind = FaultKind::Permanent;
        }
        if named == Some(Ground::Overflow) {
            self.code = Code::ContextOverflow;
        }
        let is_invalid = matches!(status, Some(400 | 415 | 422));
        let ground = named.or(is_invalid.then_some(Ground::Invalid));
        self.objection = ground.map(|ground| Box::new(Objection { ground, wording }));
        self
    }

    pub fn refusal(status: StatusCode, headers: &HeaderMap, body: &str) -> Self {
        let header = |name: &str| headers.get(name).and_then(|value| value.to_str().ok());
        let error = serde_json::from_str(body).unwrap_or_else(|_| Value::from(body));
        let wording = Wording::of(&error);
        let transient = match header("x-should-retry") {
            Some(advice @ ("true" | "false")) => advice == "true",
            _ if wording.has(signs::LASTING_LIMIT) => false,
            _ => status.is_server_error() || matches!(status.as_u16(), 408 | 409 | 429),
        };
        let kind = match transient {
            false => FaultKind::Permanent,
            true if status == StatusCode::TOO_MANY_REQUESTS => FaultKind::Throttled,
            true => FaultKind::Failing,
        };
        let said = message_in(&error);
        let advice = if status == StatusCode::UNAUTHORIZED {
            " (check the provider's API key)"
        } else {
            ""
        };
        let fault = Self {
            retry_after: web::retry_after(headers).or(delay_in(&error)),
            ..Self::new(kind, format!("HTTP {}: {said}{advice}", status.as_u16()))
        };
        fault.with_objection(Some(status.as_u16().into()), wording)
    }

    /// `backoff` unless the provider named a time; `None` if trying again is pointless.
    pub fn delay_before_retry(&self, backoff: Duration) -> Option<Duration> {
        let delay = self.retry_after.unwrap_or(backoff);
        (self.kind != FaultKind::Permanent && delay <= MAX_RETRY_AFTER).then_some(delay)
    }
}

/// The error itself, out of the list and the object that some servers put around it.
fn unwrapped(body: &Value) -> &Value {
    let body = body.get(0).unwrap_or(body);
    let error = body.get("error").filter(|error| error.is_object());
    error.unwrap_or(body)
}

/// Gemini gives its wait in the body, such as `"retryDelay": "10.5s"`.
fn delay_in(body: &Value) -> Option<Duration> {
    let details = items(&unwrapped(body)["details"]);
    let delay = details
        .iter()
        .find_map(|detail| detail["retryDelay"].as_str())?;
    Duration::try_from_secs_f64(delay.strip_suffix('s')?.parse().ok()?).ok()
}

/// The human part of an error, on one line.
fn message_in(body: &Value) -> String {
    let error = unwrapped(body);
    let places = [&error["message"], &error["error"], error];
    let mut message = places
        .into_iter()
        .find_map(Value::as_str)
        .map_or_else(|| error.to_string(), str::to_owned);
    // OpenRouter puts the error of the provider behind it there.
    if let Some(raw) = error["metadata"]["raw"].as_str() {
        let behind = serde_json::from_str(raw).unwrap_or_else(|_| Value::from(raw));
        message = format!("{message}: {}", message_in(&behind));
    }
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
            in_stream(json!({ "code": "invalid_prompt", "message": "Try again with another." })),
            FaultKind::Permanent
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
    fn an_objection_to_the_request_is_told_from_other_faults() {
        for (status, body, expected) in [
            (
                400,
                "The Maximum Prompt Length is 9000",
                Some(Ground::Overflow),
            ),
            (
                400,
                r#"{"type": "invalid_request_prompt_too_long"}"#,
                Some(Ground::Overflow),
            ),
            (413, "<html>", Some(Ground::TooLarge)),
            (
                429,
                "Request too large for this model",
                Some(Ground::TooLarge),
            ),
            (403, "Your input was flagged", Some(Ground::Filter)),
            (422, "no", Some(Ground::Invalid)),
            (500, "image input is not supported", Some(Ground::Invalid)),
            (503, "the content_filter is down", None),
            (401, "no", None),
            (400, r#"{"code": "tool_use_failed"}"#, None),
            (
                400,
                r#"{"failed_generation": "input is too long"}"#,
                Some(Ground::Invalid),
            ),
        ] {
            let status = StatusCode::from_u16(status).unwrap();
            let objection = Fault::refusal(status, &HeaderMap::new(), body).objection;
            assert_eq!(
                objection.map(|objection| objection.ground),
                expected,
                "{body}"
            );
        }
    }

    #[test]
    fn a_routers_error_has_the_cause_behind_it() {
        let raw = json!({ "error": { "message": "bad schema" } }).to_string();
        let body = json!({ "error": { "message": "Provider error", "metadata": { "raw": raw } } });
        assert_eq!(message_in(&body), "Provider error: bad schema");
    }

    #[test]
    fn the_providers_own_delay_is_honoured() {
        let in_body = json!([{ "error": { "details": [{}, { "retryDelay": "1.5s" }] } }]);
        assert_eq!(
            delay(429, &[], &in_body.to_string()),
            Some(Duration::from_millis(1500))
        );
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
