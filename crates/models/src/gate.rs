//! What a request passes on its way to a provider: its model's pace, the cap on calls in flight,
//! and the configured rate limits. At each, those who wait take turns.

mod fair_semaphore;
mod pace;
mod quota;

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use fair_semaphore::{FairSemaphore, Place};
use pace::{Episode, Pace, Verdict};
pub(crate) use pace::{LONGEST_WAIT_IN_SLOT, USUAL_PAUSE};
pub(crate) use quota::{Quota, Share};
use retinue_agent::Prompt;
use retinue_config::HttpApi;
use retinue_mesh::lock;
use retinue_model::RunContext;
use tokio::time::{Instant, sleep_until};

use crate::fault::{Fault, FaultKind};

/// Registered agents can name any model, so those that are at ease are forgotten beyond this many.
const MAX_MODELS: usize = 256;

/// One provider's, in one process.
pub(crate) struct Gate {
    models: Mutex<HashMap<String, Arc<ModelGate>>>,
    cap: Option<FairSemaphore>,
    pub quota: Option<Quota>,
}

struct ModelGate {
    pace: Mutex<Pace>,
    /// Its holder is the next to be sent.
    turn: FairSemaphore,
}

/// Leave to send one request.
pub(crate) struct Pass<'a> {
    model: Arc<ModelGate>,
    episode: Episode,
    charge: Option<quota::Charge<'a>>,
    _place: Option<Place>,
}

impl Gate {
    pub fn new(api: &HttpApi) -> Self {
        Self {
            models: Mutex::default(),
            cap: api
                .max_concurrent
                .map(|cap| FairSemaphore::new(cap as usize)),
            quota: Quota::new(api.requests_per_minute, api.tokens_per_minute),
        }
    }

    /// Fails if the model is paused for so long that its task should give up its slot.
    pub async fn enter(
        &self,
        model: &str,
        prompt: &Prompt,
        run: &RunContext,
    ) -> Result<Pass<'_>, Fault> {
        let model = self.model(model);
        loop {
            let episode = model.keep_pace(run).await?;
            let _place = match &self.cap {
                Some(cap) => Some(cap.acquire(run).await),
                None => None,
            };
            // A refusal may have paused the model while this call waited.
            if !model.is_still(episode) {
                continue;
            }
            let charge = match &self.quota {
                Some(quota) => Some(quota.charge(prompt, run).await),
                None => None,
            };
            if model.is_still(episode) {
                return Ok(Pass {
                    model,
                    episode,
                    charge,
                    _place,
                });
            }
            if let Some(charge) = charge {
                charge.refund();
            }
        }
    }

    /// Another process was told to leave the model alone.
    pub fn pause(&self, model: &str, remaining: Duration) {
        lock(&self.model(model).pace).adopt_pause(Instant::now(), remaining);
    }

    /// The pauses that this process has been told of since it was last asked.
    pub fn take_new_pauses(&self) -> Vec<(String, Duration)> {
        let now = Instant::now();
        let models = lock(&self.models);
        let pauses = models
            .iter()
            .filter_map(|(id, model)| Some((id.clone(), lock(&model.pace).take_new_pause(now)?)));
        pauses.collect()
    }

    fn model(&self, id: &str) -> Arc<ModelGate> {
        let mut models = lock(&self.models);
        if let Some(model) = models.get(id) {
            return model.clone();
        }
        let now = Instant::now();
        if models.len() >= MAX_MODELS {
            models
                .retain(|_, model| Arc::strong_count(model) > 1 || !lock(&model.pace).is_free(now));
        }
        let model = ModelGate {
            pace: Mutex::new(Pace::new(now)),
            turn: FairSemaphore::new(1),
        };
        models
            .entry(id.to_owned())
            .or_insert(Arc::new(model))
            .clone()
    }
}

impl ModelGate {
    async fn keep_pace(&self, run: &RunContext) -> Result<Episode, Fault> {
        if let Some(episode) = lock(&self.pace).admit_if_free(Instant::now()) {
            return Ok(episode);
        }
        let _turn = self.turn.acquire(run).await;
        loop {
            let verdict = lock(&self.pace).admit(Instant::now());
            match verdict {
                Verdict::Go(episode) => return Ok(episode),
                Verdict::WaitUntil(at) => sleep_until(at).await,
                Verdict::Leave(wait) => {
                    let cause = "the provider's rate limit is refusing requests (HTTP 429)";
                    return Err(Fault {
                        retry_after: Some(wait),
                        ..Fault::new(FaultKind::Throttled, cause)
                    });
                }
            }
        }
    }

    fn is_still(&self, episode: Episode) -> bool {
        lock(&self.pace).episode() == episode
    }
}

impl Pass<'_> {
    /// The provider has begun to answer.
    pub fn note_accepted(&self) {
        lock(&self.model.pace).note_accepted(Instant::now());
    }

    pub fn note_throttled(&self, retry_after: Option<Duration>) {
        lock(&self.model.pace).note_refused(Instant::now(), self.episode, retry_after);
    }

    /// Corrects the estimate of the request's tokens.
    pub fn settle(self, input_tokens: u64, output_tokens: u64) {
        if let Some(charge) = self.charge {
            charge.settle(input_tokens, output_tokens);
        }
    }
}
