//! Calls to model providers, with their retries and fallbacks.

mod anthropic;
mod chat;
mod fault;
mod history;
mod layout;
mod options;
mod responses;
mod script;
mod wire;

use std::collections::HashMap;

use backon::BackoffBuilder;
use fault::Fault;
use futures::future::BoxFuture;
use retinue_agent::{CallError, Completion, ModelProgress, Outage, Prompt, Reach};
use retinue_config::{Api, Config, Format, HttpApi, Model};
use retinue_mesh::{Backoff, Lease, span};
use retinue_model::{Code, Dependency, ProviderRetry, WaitKind};
use tokio::sync::Semaphore;
use tracing::Instrument;

/// What happens during a model call, before its reply.
#[derive(Debug)]
pub enum Update {
    /// More of the reply's text.
    Text(String),
    /// More of the model's reasoning.
    Reasoning(String),
    /// A request is going out, or is not out any more.
    Progress(ModelProgress),
    /// The attempt failed and what it streamed is void.
    Retry(ProviderRetry),
}

/// Who is told of a call's updates.
pub trait Listener: Sync {
    /// Takes one. The call waits for this, so a slow listener slows it down.
    fn tell(&self, update: Update) -> BoxFuture<'_, ()>;
}

/// The providers of one process.
pub struct Models {
    /// Places for calls in flight, for the providers that cap them.
    caps: HashMap<String, Semaphore>,
}

impl Models {
    /// Nothing is connected until it is first needed.
    pub fn new(config: &Config) -> Self {
        let caps = config
            .providers
            .values()
            .filter_map(|provider| match &provider.api {
                Api::Http(api) => Some((
                    provider.name.clone(),
                    Semaphore::new(api.max_concurrent? as usize),
                )),
                Api::Script(_) => None,
            });
        Self {
            caps: caps.collect(),
        }
    }

    /// Asks the agent's model, then each of its fallbacks, until one gives a whole reply.
    pub async fn complete(
        &self,
        prompt: &Prompt,
        lease: &Lease,
        listener: &dyn Listener,
    ) -> Result<Completion, CallError> {
        let models = prompt.agent.local().map_or(&[][..], |agent| &agent.models);
        let mut failure = Code::ProviderFailed.because("the agent has no model");
        let mut outage: Option<Box<Outage>> = None;
        for (index, model) in models.iter().enumerate() {
            if index > 0 {
                listener
                    .tell(Update::Retry(ProviderRetry {
                        reason: failure.message,
                        delay_ms: 0,
                        model: model.id.clone(),
                    }))
                    .await;
            }
            match self.with_retries(model, prompt, lease, listener).await {
                Ok(reply) => {
                    return Ok(Completion {
                        model: model.id.clone(),
                        ..reply
                    });
                }
                Err(fault) => {
                    failure = fault.code.because(format!("{}: {}", model.id, fault.cause));
                    if let (Some(reach), Api::Http(api)) = (fault.reach(), &model.provider.api) {
                        let found = Outage {
                            dependency: Dependency::new(WaitKind::Provider, models[0].id.as_str()),
                            reason: failure.message.clone(),
                            reach,
                            patience: api.patience,
                            retry_after: fault.retry_after,
                        };
                        outage = Some(Box::new(either(outage, found)));
                    }
                }
            }
            // The agent loop can mend this, and a fallback would then be paid for at every step.
            if failure.code == Code::ContextOverflow {
                return Err(failure.into());
            }
        }
        Err(CallError { failure, outage })
    }

    async fn with_retries(
        &self,
        model: &Model,
        prompt: &Prompt,
        lease: &Lease,
        listener: &dyn Listener,
    ) -> Result<Completion, Fault> {
        let api = match &model.provider.api {
            Api::Script(script) => return script::play(script, prompt, listener).await,
            Api::Http(api) => api,
        };
        let retries = if prompt.is_trial { 0 } else { api.max_retries };
        let mut delays = Backoff::SLOW.at_most(retries as usize).build();
        loop {
            let fault = match self.attempt(api, model, prompt, lease, listener).await {
                Ok(completion) => return Ok(completion),
                Err(fault) => fault,
            };
            let Some(delay) = delays
                .next()
                .and_then(|backoff| fault.delay_before_retry(backoff))
            else {
                return Err(fault);
            };
            let retry = ProviderRetry {
                reason: fault.cause,
                delay_ms: delay.as_millis() as u32,
                model: model.id.clone(),
            };
            listener.tell(Update::Retry(retry)).await;
            tokio::time::sleep(delay).await;
        }
    }

    async fn attempt(
        &self,
        api: &HttpApi,
        model: &Model,
        prompt: &Prompt,
        lease: &Lease,
        listener: &dyn Listener,
    ) -> Result<Completion, Fault> {
        let _place = match self.caps.get(&model.provider.name) {
            Some(cap) => match cap.try_acquire() {
                Ok(place) => Some(place),
                Err(_) => {
                    listener.tell(Update::Progress(ModelProgress::Unsent)).await;
                    cap.acquire().instrument(span!("queue model")).await.ok()
                }
            },
            None => None,
        };
        listener
            .tell(Update::Progress(ModelProgress::Sent {
                model: model.id.clone(),
            }))
            .await;
        let permit = lease.permit().await;
        let request = wire::Request { api, model, prompt };
        let outcome = match api.format {
            Format::OpenAiChat => wire::ask::<chat::Chat>(&request, permit, listener).await,
            Format::OpenAiResponses => {
                wire::ask::<responses::Responses>(&request, permit, listener).await
            }
            Format::Anthropic => wire::ask::<anthropic::Messages>(&request, permit, listener).await,
        };
        if let Err(fault) = &outcome {
            let progress = match fault.output_bytes {
                Some(output_bytes) => ModelProgress::Broken {
                    model: model.id.clone(),
                    output_bytes,
                },
                None => ModelProgress::Unsent,
            };
            listener.tell(Update::Progress(progress)).await;
        }
        outcome
    }
}

/// A task waits for as long as any of its models is worth it, and tries when any may be back.
fn either(earlier: Option<Box<Outage>>, later: Outage) -> Outage {
    let Some(earlier) = earlier else { return later };
    Outage {
        reach: if later.reach == Reach::Failing {
            later.reach
        } else {
            earlier.reach
        },
        patience: earlier.patience.max(later.patience),
        retry_after: earlier.retry_after.min(later.retry_after),
        ..*earlier
    }
}
