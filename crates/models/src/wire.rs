//! One streamed HTTP attempt, whatever the format.

use futures::{FutureExt, StreamExt};
use reqwest::{RequestBuilder, Response, header::CONTENT_TYPE};
use retinue_agent::Prompt;
use retinue_config::{HttpApi, Model, Secret};
use retinue_mesh::web;
use retinue_proto::{Code, mesh::Reply};
use secrecy::SecretString;
use tokio::time::timeout;

use crate::{Fault, Progress, Sink};

/// Several times the longest reply that any model can give. It keeps an event within what gRPC clients accept.
pub(crate) const MAX_REPLY_BYTES: usize = 3_500_000;

/// A wire format. A value of it assembles one reply.
pub(crate) trait Format: Default {
    fn request(
        api: &HttpApi,
        key: Option<&SecretString>,
        model: &Model,
        prompt: &Prompt,
    ) -> Result<RequestBuilder, String>;

    /// Takes one event's data, or a whole body that was not streamed. Returns whether the stream is over.
    fn take(&mut self, data: &str, fresh: &mut Fresh) -> Result<bool, Fault>;

    /// Whether the reply is whole even if nothing more comes.
    fn is_complete(&self) -> bool;

    fn into_reply(self) -> Reply;
}

/// What has arrived since progress was last reported, and how much in all.
#[derive(Default)]
pub(crate) struct Fresh {
    text: String,
    reasoning: String,
    total_bytes: usize,
}

impl Fresh {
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

    pub fn count(&mut self, bytes: usize) {
        self.total_bytes += bytes;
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

    async fn report<T: From<Progress>>(&mut self, sink: &Sink<'_, T>) {
        if !self.reasoning.is_empty() {
            sink.send(Progress::Reasoning(std::mem::take(&mut self.reasoning))).await;
        }
        if !self.text.is_empty() {
            sink.send(Progress::Text(std::mem::take(&mut self.text))).await;
        }
    }
}

pub(crate) async fn ask<F: Format, T: From<Progress>>(
    api: &HttpApi,
    model: &Model,
    prompt: &Prompt,
    sink: &Sink<'_, T>,
) -> Result<Reply, Fault> {
    let missing =
        |cause| Fault::permanent(Code::ProviderKeyMissing, format!("{cause}; put the provider's API key there"));
    let key = api.key.as_ref().map(Secret::reveal).transpose().map_err(missing)?;
    let request =
        F::request(api, key.as_ref(), model, prompt).map_err(|cause| Fault::permanent(Code::ProviderFailed, cause))?;
    let response = timeout(api.idle_timeout, request.send())
        .await
        .map_err(|_| Fault::transient(format!("no response within {:?}", api.idle_timeout)))?
        .map_err(|error| Fault::transient(web::unanswered(&api.base_url, error)))?;
    if !response.status().is_success() {
        let (status, headers) = (response.status(), response.headers().clone());
        return Err(Fault::refusal(status, &headers, &web::error_text(response, key.as_ref()).await));
    }
    read::<F, T>(response, api, sink).await.map_err(|mut fault| {
        fault.cause = web::redact(fault.cause, key.as_ref());
        fault
    })
}

async fn read<F: Format, T: From<Progress>>(
    response: Response,
    api: &HttpApi,
    sink: &Sink<'_, T>,
) -> Result<Reply, Fault> {
    let (mut format, mut fresh) = (F::default(), Fresh::default());
    let mut ended = Ok(());
    if response.headers().get(CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"application/json")) {
        let body = timeout(api.idle_timeout, web::read_text(response, 2 * MAX_REPLY_BYTES)).await;
        let (body, _) = body.map_err(|_| Fault::transient("the response did not end"))?.map_err(Fault::transient)?;
        format.take(&body, &mut fresh)?;
    } else {
        let mut events = web::events(response, api.idle_timeout);
        loop {
            // Progress is reported whenever the provider pauses, so a burst of events becomes one delta.
            let next = match events.next().now_or_never() {
                Some(next) => next,
                None => {
                    fresh.report(sink).await;
                    events.next().await
                }
            };
            let event = match next {
                Some(Ok(event)) => event,
                Some(Err(cause)) => break ended = Err(cause),
                None => break,
            };
            let Some(data) = event.data.filter(|data| !data.trim().is_empty()) else { continue };
            if format.take(&data, &mut fresh)? {
                break web::finish_reading(events);
            }
            fresh.check_size()?;
        }
    }
    fresh.check_size()?;
    if !format.is_complete() {
        return Err(Fault::transient(
            ended.err().unwrap_or_else(|| "the stream ended before the reply did".to_owned()),
        ));
    }
    // The rest of the text follows at once as the stored reply, but reasoning is only ever streamed.
    fresh.text.clear();
    fresh.report(sink).await;
    Ok(format.into_reply())
}
