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

use std::{collections::HashMap, time::Duration};

use fault::Fault;
use retinue_agent::Prompt;
use retinue_config::{Api, Config, Format, Model};
use retinue_mesh::Lease;
use retinue_proto::{Code, Failure, api::ProviderRetry, mesh::Reply};
use tokio::sync::{Semaphore, mpsc};

/// What happens during a model call, before its reply.
#[derive(Debug)]
pub enum Progress {
    Text(String),
    Reasoning(String),
    /// The attempt failed and what it streamed is void.
    Retry(ProviderRetry),
}

/// Where progress goes. A full channel slows the call down.
pub struct Sink<'a, T>(pub &'a mpsc::Sender<T>);

impl<T: From<Progress>> Sink<'_, T> {
    async fn send(&self, progress: Progress) {
        self.0.send(progress.into()).await.ok();
    }
}

pub struct Models {
    /// Places for calls in flight, for the providers that cap them.
    caps: HashMap<String, Semaphore>,
}

impl Models {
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
    pub async fn reply<T: From<Progress>>(
        &self,
        prompt: &Prompt,
        lease: &Lease,
        sink: &Sink<'_, T>,
    ) -> Result<Reply, Failure> {
        let models = prompt.agent.local().map_or(&[][..], |agent| &agent.models);
        let mut failure = Code::ProviderFailed.because("the agent has no model");
        for (index, model) in models.iter().enumerate() {
            if index > 0 {
                sink.send(Progress::Retry(ProviderRetry {
                    reason: failure.message,
                    delay_ms: 0,
                    model: model.id.clone(),
                }))
                .await;
            }
            match self.persist(model, prompt, lease, sink).await {
                Ok(reply) => {
                    return Ok(Reply {
                        model: model.id.clone(),
                        ..reply
                    });
                }
                Err(fault) => {
                    failure = fault.code.because(format!("{}: {}", model.id, fault.cause))
                }
            }
            // The agent loop can mend this, and a fallback would then be paid for at every step.
            if failure.code == Code::ContextOverflow {
                break;
            }
        }
        Err(failure)
    }

    async fn persist<T: From<Progress>>(
        &self,
        model: &Model,
        prompt: &Prompt,
        lease: &Lease,
        sink: &Sink<'_, T>,
    ) -> Result<Reply, Fault> {
        let api = match &model.provider.api {
            Api::Script(script) => return script::play(script, prompt, sink).await,
            Api::Http(api) => api,
        };
        let mut retries = 0;
        loop {
            let place = match self.caps.get(&model.provider.name) {
                Some(cap) => cap.acquire().await.ok(),
                None => None,
            };
            let permit = lease.permit().await;
            let request = wire::Request { api, model, prompt };
            let attempt = match api.format {
                Format::OpenAiChat => wire::ask::<chat::Chat, T>(&request, permit, sink).await,
                Format::OpenAiResponses => {
                    wire::ask::<responses::Responses, T>(&request, permit, sink).await
                }
                Format::Anthropic => {
                    wire::ask::<anthropic::Messages, T>(&request, permit, sink).await
                }
            };
            let fault = match attempt {
                Ok(reply) => return Ok(reply),
                Err(fault) => fault,
            };
            drop(place);
            let Some(delay) = fault
                .delay_before_retry(retries)
                .filter(|_| retries < api.max_retries)
            else {
                return Err(fault);
            };
            retries += 1;
            let retry = ProviderRetry {
                reason: fault.cause,
                delay_ms: delay.as_millis() as u32,
                model: model.id.clone(),
            };
            sink.send(Progress::Retry(retry)).await;
            if delay > Duration::ZERO {
                tokio::time::sleep(delay).await;
            }
        }
    }
}
