//! Asking one model, with its retries.

use std::pin::pin;

use backon::BackoffBuilder;
use futures::FutureExt;
use retinue_agent::{Completion, ModelProgress};
use retinue_config::Format;
use retinue_mesh::{Backoff, span};
use retinue_model::{ProviderRetry, estimate_tokens};
use tracing::Instrument;

use crate::{
    Caller, Update, anthropic, chat,
    fault::{Fault, FaultKind},
    gate::{Gate, LONGEST_WAIT_IN_SLOT, Pass, USUAL_PAUSE},
    responses,
    sharing::Gates,
    wire::{self, Request},
};

/// A call that is refused this often while others get through may be too large for the limit.
const MAX_REFUSALS: u32 = 20;

pub(crate) struct Attempts<'a> {
    pub request: Request<'a>,
    pub caller: &'a Caller<'a>,
    pub gates: &'a Gates,
    pub gate: &'a Gate,
    pub has_fallback: bool,
}

impl Attempts<'_> {
    pub async fn until_answered(&self) -> Result<Completion, Fault> {
        let Request { api, model, prompt } = self.request;
        let retries = if prompt.is_trial { 0 } else { api.max_retries };
        let mut delays = Backoff::SLOW.at_most(retries as usize).build();
        let mut refusals_left = if self.has_fallback {
            retries
        } else {
            MAX_REFUSALS
        };
        loop {
            let fault = match self.send(self.enter().await?).await {
                Ok(completion) => return Ok(completion),
                Err(fault) => fault,
            };
            if self.may_wait() && fault.retry_after > Some(LONGEST_WAIT_IN_SLOT) {
                return Err(fault);
            }
            let is_paused = self.may_wait() && fault.kind == FaultKind::Throttled;
            let delay = if is_paused {
                refusals_left = refusals_left.checked_sub(1).ok_or_else(|| fault.clone())?;
                Some(fault.retry_after.unwrap_or(USUAL_PAUSE))
            } else {
                delays
                    .next()
                    .and_then(|backoff| fault.delay_before_retry(backoff))
            };
            let Some(delay) = delay else {
                return Err(fault);
            };
            let retry = ProviderRetry {
                reason: fault.cause,
                delay_ms: delay.as_millis() as u32,
                model: model.id.clone(),
            };
            self.caller.listener.tell(Update::Retry(retry)).await;
            if !is_paused {
                tokio::time::sleep(delay).await;
            }
        }
    }

    /// Without patience, a 429 is a failure like any other and concerns only its own call.
    fn may_wait(&self) -> bool {
        !self.request.api.patience.is_zero()
    }

    async fn enter(&self) -> Result<Pass<'_>, Fault> {
        if let Some(quota) = &self.gate.quota {
            quota.note_use();
            if !quota.has_share() {
                self.gates.urgent.notify_one();
            }
        }
        self.gates.used.notify_one();
        let mut entering = pin!(self.gate.enter(
            &self.request.model.id,
            self.request.prompt,
            self.caller.run
        ));
        if let Some(entered) = entering.as_mut().now_or_never() {
            return entered;
        }
        self.report(ModelProgress::Unsent).await;
        entering.instrument(span!("queue model")).await
    }

    async fn send(&self, pass: Pass<'_>) -> Result<Completion, Fault> {
        let request = &self.request;
        let model = || request.model.id.clone();
        let listener = self.caller.listener;
        self.report(ModelProgress::Sent { model: model() }).await;
        let permit = self.caller.lease.permit().await;
        let outcome = match request.api.format {
            Format::OpenAiChat => wire::ask::<chat::Chat>(request, &pass, permit, listener).await,
            Format::OpenAiResponses => {
                wire::ask::<responses::Responses>(request, &pass, permit, listener).await
            }
            Format::Anthropic => {
                wire::ask::<anthropic::Messages>(request, &pass, permit, listener).await
            }
        };
        let fault = match &outcome {
            Err(fault) => fault,
            Ok(completion) => {
                if let Some((input, output)) = completion
                    .usage
                    .and_then(|usage| usage.input_tokens.zip(usage.output_tokens))
                {
                    pass.settle(input, output);
                }
                return outcome;
            }
        };
        if fault.kind == FaultKind::Throttled && self.may_wait() {
            pass.note_throttled(fault.retry_after);
            self.gates.urgent.notify_one();
        }
        match fault.output_bytes {
            Some(output_bytes) => {
                pass.settle(
                    request.prompt.estimated_tokens,
                    estimate_tokens(output_bytes),
                );
                self.report(ModelProgress::Broken {
                    model: model(),
                    output_bytes,
                })
                .await;
            }
            None => {
                pass.settle(0, 0);
                self.report(ModelProgress::Unsent).await;
            }
        }
        outcome
    }

    async fn report(&self, progress: ModelProgress) {
        self.caller.listener.tell(Update::Progress(progress)).await;
    }
}
