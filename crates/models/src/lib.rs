//! Calls to model providers, with their retries and fallbacks.

mod anthropic;
mod attachments;
mod attempts;
mod body;
mod chat;
mod concessions;
mod fault;
mod finish;
mod gate;
mod history;
mod layout;
mod metrics;
mod options;
mod responses;
mod script;
mod sharing;
mod wire;

use std::{sync::Arc, sync::OnceLock};

use attachments::Contents;
use attempts::Attempts;
use concessions::{Concession, Concessions, KnownConcessions};
use fault::Fault;
use futures::future::BoxFuture;
use gate::Gate;
use retinue_agent::{
    CallError, Completion, Ground, ModelFailure, ModelProgress, Objection, Outage, Prompt, Reach,
};
use retinue_config::{Api, Config, Model};
use retinue_mesh::{Files, Lease, Store, spawn_core};
use retinue_model::{Code, Dependency, ProviderRetry, RunContext, WaitKind};
use sharing::Gates;
use tokio::sync::Notify;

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

/// Whom a model call is made for.
pub struct Caller<'a> {
    /// The run, which takes turns with others where calls must wait.
    pub run: &'a RunContext,
    /// Gives the permit for each request.
    pub lease: &'a Lease,
    /// Is told of the call's updates.
    pub listener: &'a dyn Listener,
}

/// The providers of one process.
pub struct Models {
    gates: Arc<Gates>,
    concessions: KnownConcessions,
    files: Files,
}

impl Models {
    /// Nothing is connected until it is first needed.
    pub fn new(config: &Config, files: Files) -> Self {
        let gates = config
            .providers
            .values()
            .filter_map(|provider| match &provider.api {
                Api::Http(api) => Some((provider.name.clone(), Gate::new(api))),
                Api::Script(_) => None,
            });
        let gates = Arc::new(Gates {
            by_provider: gates.collect(),
            used: Notify::new(),
            urgent: Notify::new(),
            store: OnceLock::new(),
            process: fastrand::u64(..),
        });
        Self {
            gates,
            concessions: KnownConcessions::default(),
            files,
        }
    }

    /// Shares pauses and rate limits with the other processes. A provider with limits gets no
    /// request without this.
    pub fn share_limits(&self, store: Store) {
        let store = self.gates.store.get_or_init(|| store).clone();
        let sharing = sharing::keep_sharing(self.gates.clone(), store);
        spawn_core("the sharing of providers' limits", sharing);
    }

    /// Lets other processes have this one's shares now, and not only once they run out.
    pub async fn give_up_shares(&self) {
        sharing::leave(&self.gates).await;
    }

    /// Asks the agent's model, then each of its fallbacks, until one gives a whole reply.
    pub async fn complete(
        &self,
        prompt: &Prompt,
        caller: &Caller<'_>,
    ) -> Result<Completion, CallError<ModelFailure>> {
        let models = prompt.agent.local().map_or(&[][..], |agent| &agent.models);
        let mut contents = Contents::default();
        if prompt
            .items
            .iter()
            .any(|item| item.shown_files().next().is_some())
        {
            contents = Box::pin(Contents::load(&self.files, caller.run, prompt)).await?;
        }
        let mut failure = Code::ProviderFailed.because("the agent has no model");
        let mut outage: Option<Box<Outage>> = None;
        let mut objection: Option<Objection> = None;
        for (index, model) in models.iter().enumerate() {
            if index > 0 {
                caller
                    .listener
                    .tell(Update::Retry(ProviderRetry {
                        reason: failure.message,
                        delay_ms: 0,
                        model: model.id.clone(),
                    }))
                    .await;
            }
            match self
                .ask(model, &models[index + 1..], prompt, &contents, caller)
                .await
            {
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
                            last_served: fault.last_served,
                        };
                        outage = Some(Box::new(either(outage, found)));
                    }
                    let made = fault.objection.map(|made| Objection {
                        model: model.id.clone(),
                        ground: made.ground,
                    });
                    // The agent loop can mend this, and a fallback would then be paid for at every
                    // step.
                    if made
                        .as_ref()
                        .is_some_and(|made| made.ground == Ground::Overflow)
                    {
                        objection = made;
                        outage = None;
                        break;
                    }
                    objection = objection.or(made);
                }
            }
        }
        let failure = ModelFailure { failure, objection };
        Err(CallError { failure, outage })
    }

    async fn ask(
        &self,
        model: &Model,
        fallbacks: &[Model],
        prompt: &Prompt,
        contents: &Contents,
        caller: &Caller<'_>,
    ) -> Result<Completion, Fault> {
        let api = match &model.provider.api {
            Api::Script(script) => return script::play(script, prompt, caller.listener).await,
            Api::Http(api) => api,
        };
        let unknown = || Fault::permanent(Code::Internal, "its provider is not configured");
        let gate = self
            .gates
            .by_provider
            .get(&model.provider.name)
            .ok_or_else(unknown)?;
        let mut request = wire::Request {
            api,
            model,
            prompt,
            contents,
            concessions: Concessions::default(),
        };
        let known = self.concessions.get(&request);
        request.concessions = known;
        loop {
            let attempts = Attempts {
                request,
                caller,
                gates: &self.gates,
                gate,
                has_fallback: !fallbacks.is_empty(),
            };
            let fault = match attempts.until_answered().await {
                Ok(completion) => {
                    if request.concessions != known {
                        self.concessions.remember(&request);
                    }
                    return Ok(completion);
                }
                Err(fault) => fault,
            };
            let Some(concession) = Concession::to(&fault, &request) else {
                return Err(fault);
            };
            request.concessions = request.concessions.with(concession);
            let change = concession.words();
            tracing::warn!("{} refused a request; going on {change}", model.id);
            let retry = ProviderRetry {
                reason: format!("{} (going on {change})", fault.cause),
                delay_ms: 0,
                model: model.id.clone(),
            };
            caller.listener.tell(Update::Retry(retry)).await;
        }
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
        last_served: earlier.last_served.or(later.last_served),
        ..*earlier
    }
}
