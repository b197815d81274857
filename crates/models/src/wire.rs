//! One streamed HTTP attempt, whatever the format.

use futures::{FutureExt, StreamExt};
use reqwest::{Response, header::CONTENT_TYPE};
use retinue_agent::{Completion, Prompt};
use retinue_config::{self as config, Credentials, HttpApi, Model};
use retinue_mesh::{Permit, web};
use retinue_model::Code;
use secrecy::SecretString;
use serde_json::Value;
use tokio::time::{Instant, timeout, timeout_at};

use crate::{
    Fault, Listener, Update, anthropic, attachments::Contents, body, chat,
    concessions::Concessions, fault::FaultKind, gate::Pass, metrics, responses,
};

/// Several times the longest reply that any model can give. It keeps an event within what gRPC
/// clients accept.
pub(crate) const MAX_REPLY_BYTES: usize = 3_500_000;

const MAX_RESPONSE_ID_BYTES: usize = 256;

/// Longer than any model takes to write its longest reply.
const MAX_STREAM_TIME: std::time::Duration = std::time::Duration::from_secs(2 * 3600);

/// One call to one model.
#[derive(Clone, Copy)]
pub(crate) struct Request<'a> {
    pub api: &'a HttpApi,
    pub model: &'a Model,
    pub prompt: &'a Prompt,
    pub contents: &'a Contents,
    pub concessions: Concessions,
}

impl Request<'_> {
    pub fn body(&self) -> serde_json::Result<Vec<u8>> {
        match self.api.format {
            config::Format::OpenAiChat => serde_json::to_vec(&chat::body(self)),
            config::Format::OpenAiResponses => serde_json::to_vec(&responses::body(self)),
            config::Format::Anthropic => serde_json::to_vec(&anthropic::body(self)),
        }
    }

    pub fn post(&self, path: &str) -> Result<web::Request, String> {
        let post = web::post(web::join(&self.api.base_url, path.split('/')))?;
        let json = self.body().map_err(|error| error.to_string())?;
        Ok(body::attach(post, json, &self.contents.media))
    }
}

/// A wire format. A value of it assembles one reply.
pub(crate) trait Format: Default {
    /// Without its credentials.
    fn request(request: &Request<'_>) -> Result<web::Request, String>;

    fn for_reply_to(_: &Request<'_>) -> Self {
        Self::default()
    }

    /// Takes one event's data, or a whole body that was not streamed. Returns whether the stream is
    /// over.
    fn take(&mut self, data: &str, received: &mut Received) -> Result<bool, Fault>;

    /// Whether the reply is whole even if nothing more comes.
    fn is_complete(&self) -> bool;

    fn into_completion(self, request: &Request<'_>) -> Completion;
}

/// What has arrived since progress was last reported, and how much in all.
#[derive(Default)]
pub(crate) struct Received {
    text: String,
    reasoning: String,
    total_bytes: usize,
    response_id: String,
    first_at: Option<Instant>,
}

impl Received {
    pub fn text(&mut self, whole: &mut String, piece: &str) {
        self.text.push_str(piece);
        self.append(whole, piece);
    }

    pub fn reasoning(&mut self, whole: &mut String, piece: &str) {
        self.reasoning.push_str(piece);
        self.append(whole, piece);
    }

    /// For what is kept but not shown.
    pub fn append(&mut self, whole: &mut String, piece: &str) {
        self.count(piece.len());
        whole.push_str(piece);
    }

    /// The first id stands. Some servers repeat it with every event.
    pub fn identify(&mut self, response_id: &str) {
        if self.response_id.is_empty() && response_id.len() <= MAX_RESPONSE_ID_BYTES {
            self.response_id.push_str(response_id);
        }
    }

    pub fn count(&mut self, bytes: usize) {
        if self.is_empty() && bytes > 0 {
            self.first_at = Some(Instant::now());
        }
        self.total_bytes += bytes;
    }

    pub fn is_empty(&self) -> bool {
        self.total_bytes == 0
    }

    fn check_size(&self) -> Result<(), Fault> {
        match self.total_bytes > MAX_REPLY_BYTES {
            true => Err(Fault::permanent(
                Code::LimitExceeded,
                format!("the reply is over the limit of {MAX_REPLY_BYTES} bytes"),
            )),
            false => Ok(()),
        }
    }

    async fn report(&mut self, listener: &dyn Listener) {
        if !self.reasoning.is_empty() {
            listener
                .tell(Update::Reasoning(std::mem::take(&mut self.reasoning)))
                .await;
        }
        if !self.text.is_empty() {
            listener
                .tell(Update::Text(std::mem::take(&mut self.text)))
                .await;
        }
    }
}

pub(crate) async fn ask<F: Format>(
    call: &Request<'_>,
    pass: &Pass<'_>,
    permit: Permit,
    listener: &dyn Listener,
) -> Result<Completion, Fault> {
    let api = call.api;
    let missing = |cause| {
        Fault::permanent(
            Code::ProviderKeyMissing,
            format!("{cause}; put the provider's API key there"),
        )
    };
    let Credentials { headers, secrets } = api.credentials().map_err(missing)?;
    let request = F::request(call)
        .map_err(|cause| Fault::permanent(Code::ProviderFailed, cause))?
        .headers(headers);
    let sent_at = Instant::now();
    let response = timeout(api.idle_timeout, request.send(permit))
        .await
        .map_err(|_| {
            Fault::failing(format!("no response within {:?}", api.idle_timeout)).after_output(0)
        })?
        .map_err(|error| {
            let kind = if error.is_connect() {
                FaultKind::Unreachable
            } else {
                FaultKind::Failing
            };
            Fault::new(kind, web::unanswered(&api.base_url, error))
        })?;
    if !response.status().is_success() {
        let status = response.status();
        let headers = response.headers().clone();
        return Err(Fault::refusal(
            status,
            &headers,
            &Box::pin(web::error_text(response, &secrets)).await,
        ));
    }
    let retry_after = web::retry_after(response.headers());
    // Boxed, because a call spends most of its time waiting for the response.
    let mut received = Received::default();
    match Box::pin(read::<F>(
        response,
        call,
        &secrets,
        pass,
        &mut received,
        listener,
    ))
    .await
    {
        Ok(format) => {
            pass.note_accepted();
            if let Some(first_at) = received.first_at {
                metrics::record_first_chunk(call.model, first_at - sent_at);
            }
            Ok(Completion {
                response_id: received.response_id,
                ..format.into_completion(call)
            })
        }
        // Some providers say only inside a stream that they have refused the request.
        Err(fault) if received.is_empty() => Err(Fault {
            retry_after: retry_after.or(fault.retry_after),
            ..fault
        }),
        Err(fault) => Err(fault.after_output(received.total_bytes)),
    }
}

async fn read<F: Format>(
    response: Response,
    call: &Request<'_>,
    secrets: &[SecretString],
    pass: &Pass<'_>,
    received: &mut Received,
    listener: &dyn Listener,
) -> Result<F, Fault> {
    // An error is read again without the key, before its message is shortened and could keep a part
    // of it.
    let take = |format: &mut F, data: String, received: &mut Received| {
        format.take(&data, received).map_err(|fault| {
            F::default()
                .take(&web::redact(data, secrets), received)
                .err()
                .unwrap_or(fault)
        })
    };
    let api = call.api;
    let mut format = F::for_reply_to(call);
    let mut ended = Ok(());
    let is_of_type = |name: &str| {
        response
            .headers()
            .get(CONTENT_TYPE)
            .is_some_and(|kind| kind.as_bytes().starts_with(name.as_bytes()))
    };
    let is_event_stream = is_of_type("text/event-stream");
    if is_of_type("application/json") {
        let body = timeout(
            api.idle_timeout,
            web::read_text(response, 2 * MAX_REPLY_BYTES),
        )
        .await;
        let (body, _) = body
            .map_err(|_| Fault::failing("the response did not end").after_output(0))?
            .map_err(Fault::failing)?;
        take(&mut format, body, received)?;
    } else {
        let mut events = web::events(response, api.idle_timeout);
        // Comments keep a connection open, but say nothing of whether the model is at work.
        let mut heard = Instant::now();
        let give_up = Instant::now() + MAX_STREAM_TIME;
        loop {
            // Text is reported whenever the provider pauses, so a burst of events becomes one
            // delta.
            let next = match events.next().now_or_never() {
                Some(next) => next,
                None => {
                    if !received.is_empty() {
                        pass.note_accepted();
                    }
                    received.report(listener).await;
                    let next =
                        timeout_at((heard + api.idle_timeout).min(give_up), events.next()).await;
                    next.unwrap_or_else(|_| {
                        Some(Err(format!(
                            "the stream was silent for {:?}, or never ended",
                            api.idle_timeout
                        )))
                    })
                }
            };
            let event = match next {
                Some(Ok(event)) => event,
                Some(Err(cause)) => break ended = Err(cause),
                None => break,
            };
            let Some(data) = event.data.filter(|data| !data.trim().is_empty()) else {
                continue;
            };
            heard = Instant::now();
            if take(&mut format, data, received)? {
                break web::finish_reading(events);
            }
            received.check_size()?;
        }
    }
    received.check_size()?;
    if !format.is_complete() && !is_event_stream && received.is_empty() {
        let cause = ended.err().unwrap_or_else(|| {
            "the response is no model's reply (check the provider's base_url)".to_owned()
        });
        return Err(Fault::garbled(cause));
    }
    if !format.is_complete() {
        let cause = ended
            .err()
            .unwrap_or_else(|| "the stream ended before the reply did".to_owned());
        return Err(Fault::failing(cause).after_output(0));
    }
    // The rest of the text follows at once as the stored reply, but reasoning is only ever
    // streamed.
    received.text.clear();
    received.report(listener).await;
    Ok(format)
}

pub(crate) fn parse(data: &str) -> Result<Value, Fault> {
    serde_json::from_str(data)
        .ok()
        .filter(Value::is_object)
        .ok_or_else(|| Fault::garbled("the stream holds an event that is not a JSON object"))
}

pub(crate) fn text(value: &Value) -> &str {
    value.as_str().unwrap_or("")
}

pub(crate) fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// A count of tokens, which some servers write as `10.0`.
pub(crate) fn count(value: &Value) -> Option<u64> {
    value
        .as_f64()
        .filter(|count| *count >= 0.0)
        .map(|count| count as u64)
}
