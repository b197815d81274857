//! Asking one model, with its retries.

use std::{
    pin::pin,
    time::{Duration, Instant},
};

use backon::BackoffBuilder;
use futures::FutureExt;
use retinue_agent::{Completion, ModelProgress};
use retinue_config::Format;
use retinue_mesh::{Backoff, span};
use retinue_model::{ProviderRetry, Usage, estimate_tokens};
use tracing::Instrument;

use crate::{
    Caller, Update, anthropic, chat,
    fault::{Fault, FaultKind},
    gate::{Gate, LONGEST_WAIT_IN_SLOT, Pass, Refusal, USUAL_PAUSE, Waiters},
    metrics, responses,
    sharing::Gates,
    wire::{self, Request},
};

/// A call that is refused this often while others get through may be too large for the limit.
const SUSPECT_AFTER: u32 = 2;
/// After this many, its task gives up its slot.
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
        let Request {
            api, model, prompt, ..
        } = self.request;
        let retries = if prompt.is_trial { 0 } else { api.max_retries };
        let mut delays = Backoff::SLOW.at_most(retries as usize).build();
        let max_refusals = if self.has_fallback {
            retries
        } else {
            MAX_REFUSALS
        };
        let mut refusals = 0;
        let mut last_refusal = None;
        let mut waited_alone = Duration::ZERO;
        loop {
            // The provider's own words say more than ours.
            let pass = self.enter().await.map_err(|fault| Fault {
                cause: last_refusal.take().unwrap_or(fault.cause),
                ..fault
            })?;
            let mut fault = match self.send(&pass).await {
                Ok(completion) => {
                    let usage = completion.usage.unwrap_or(Usage::UNKNOWN);
                    let input = usage.input_tokens.unwrap_or(prompt.estimated_tokens);
                    pass.settle(
                        input,
                        usage
                            .output_tokens
                            .unwrap_or_else(|| estimate_tokens(completion.text.len())),
                    );
                    return Ok(completion);
                }
                Err(fault) => fault,
            };
            let is_refusal = self.may_wait() && fault.kind == FaultKind::Throttled;
            let waiters = match is_refusal {
                true => self.share_refusal(&pass, &mut fault, refusals),
                false => Waiters::OnlyItsCall,
            };
            self.account_for(pass, &fault).await;
            let delay = if self.may_wait() && fault.retry_after > Some(LONGEST_WAIT_IN_SLOT) {
                None
            } else if is_refusal {
                refusals += 1;
                last_refusal = Some(fault.cause.clone());
                let pause = fault.retry_after.unwrap_or(USUAL_PAUSE);
                let keeps_slot = match waiters {
                    Waiters::EveryTask => true,
                    Waiters::OnlyItsCall => {
                        waited_alone += pause;
                        !prompt.is_trial && waited_alone <= LONGEST_WAIT_IN_SLOT
                    }
                };
                (keeps_slot && refusals <= max_refusals).then_some(pause)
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
            if waiters == Waiters::OnlyItsCall {
                tokio::time::sleep(delay).await;
            }
        }
    }

    fn share_refusal(&self, pass: &Pass<'_>, fault: &mut Fault, earlier_refusals: u32) -> Waiters {
        let prompt = self.request.prompt;
        let waiters = pass.note_refused(&Refusal {
            retry_after: fault.retry_after,
            conversation: &prompt.conversation,
            is_suspect: prompt.is_trial || earlier_refusals >= SUSPECT_AFTER,
        });
        fault.last_served = pass.last_served();
        if waiters == Waiters::EveryTask {
            self.gates.urgent.notify_one();
        }
        waiters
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

    async fn send(&self, pass: &Pass<'_>) -> Result<Completion, Fault> {
        let request = &self.request;
        let listener = self.caller.listener;
        self.report(ModelProgress::Sent {
            model: request.model.id.clone(),
        })
        .await;
        let permit = self.caller.lease.permit().await;
        let began = Instant::now();
        let outcome = match request.api.format {
            Format::OpenAiChat => wire::ask::<chat::Chat>(request, pass, permit, listener).await,
            Format::OpenAiResponses => {
                wire::ask::<responses::Responses>(request, pass, permit, listener).await
            }
            Format::Anthropic => {
                wire::ask::<anthropic::Messages>(request, pass, permit, listener).await
            }
        };
        metrics::record_request(request.model, began.elapsed(), outcome.as_ref().err());
        outcome
    }

    async fn account_for(&self, pass: Pass<'_>, fault: &Fault) {
        let Some(output_bytes) = fault.output_bytes else {
            pass.settle(0, 0);
            return self.report(ModelProgress::Unsent).await;
        };
        pass.settle(
            self.request.prompt.estimated_tokens,
            estimate_tokens(output_bytes),
        );
        let model = self.request.model.id.clone();
        self.report(ModelProgress::Broken {
            model,
            output_bytes,
        })
        .await;
    }

    async fn report(&self, progress: ModelProgress) {
        self.caller.listener.tell(Update::Progress(progress)).await;
    }
}
