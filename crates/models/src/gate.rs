//! What a request passes on its way to a provider: its model's pace, the cap on calls in flight,
//! and the configured rate limits. At each, those who wait take turns.

mod fair_semaphore;
mod outliers;
mod pace;
mod quota;

use std::{
    collections::HashMap,
    sync::atomic::{AtomicBool, Ordering},
    sync::{Arc, Mutex},
    time::Duration,
};

use fair_semaphore::{FairSemaphore, Place};
use pace::{Episode, Pace, Verdict};
pub(crate) use pace::{LONGEST_WAIT_IN_SLOT, Refusal, USUAL_PAUSE, Waiters};
pub(crate) use quota::{Quota, Share};
use retinue_agent::Prompt;
use retinue_config::HttpApi;
use retinue_mesh::lock;
use retinue_model::{ConversationId, RunContext};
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
    /// The average length of its recent replies, in tokens.
    usual_output: Mutex<Option<f64>>,
    /// Its holder is the next to be sent.
    turn: FairSemaphore,
}

/// Leave to send one request.
pub(crate) struct Pass<'a> {
    model: Arc<ModelGate>,
    conversation: &'a ConversationId,
    sent_at: Instant,
    episode: Episode,
    is_accepted: AtomicBool,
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
    pub async fn enter<'a>(
        &'a self,
        model: &str,
        prompt: &'a Prompt,
        run: &RunContext,
    ) -> Result<Pass<'a>, Fault> {
        let model = self.model(model);
        loop {
            let episode = model.keep_pace(run, &prompt.conversation).await?;
            let _place = match &self.cap {
                Some(cap) => Some(cap.acquire(run).await),
                None => None,
            };
            // A refusal may have paused the model while this call waited.
            if !model.is_still(episode) {
                continue;
            }
            let charge = match &self.quota {
                Some(quota) => Some(
                    quota
                        .charge(prompt.estimated_tokens, model.expected_output(prompt), run)
                        .await,
                ),
                None => None,
            };
            if model.is_still(episode) {
                return Ok(Pass {
                    model,
                    conversation: &prompt.conversation,
                    sent_at: Instant::now(),
                    episode,
                    is_accepted: AtomicBool::new(false),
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
            usual_output: Mutex::default(),
            turn: FairSemaphore::new(1),
        };
        models
            .entry(id.to_owned())
            .or_insert(Arc::new(model))
            .clone()
    }
}

impl ModelGate {
    async fn keep_pace(
        &self,
        run: &RunContext,
        conversation: &ConversationId,
    ) -> Result<Episode, Fault> {
        let is_free = lock(&self.pace).is_free(Instant::now());
        let _turn = if is_free {
            None
        } else {
            Some(self.turn.acquire(run).await)
        };
        loop {
            let verdict = lock(&self.pace).admit(Instant::now());
            match verdict {
                Verdict::Go(episode) => return Ok(episode),
                Verdict::WaitUntil(at) => sleep_until(at).await,
                Verdict::Leave(wait) => {
                    let cause = "the provider's rate limit is refusing requests (HTTP 429)";
                    return Err(Fault {
                        retry_after: Some(wait),
                        last_served: self.last_served(conversation),
                        ..Fault::new(FaultKind::Throttled, cause)
                    });
                }
            }
        }
    }

    fn last_served(&self, conversation: &ConversationId) -> Option<Duration> {
        let now = Instant::now();
        let pace = lock(&self.pace);
        if pace.outliers.contains(now, conversation) {
            return None;
        }
        pace.last_served(now)
    }

    fn expected_output(&self, prompt: &Prompt) -> u64 {
        let longest = prompt.longest_likely_reply();
        lock(&self.usual_output).map_or(longest, |usual| longest.min(usual as u64))
    }

    fn is_still(&self, episode: Episode) -> bool {
        lock(&self.pace).episode() == episode
    }
}

impl Pass<'_> {
    /// The provider has begun to answer.
    pub fn note_accepted(&self) {
        if !self.is_accepted.swap(true, Ordering::Relaxed) {
            let mut pace = lock(&self.model.pace);
            pace.note_accepted(Instant::now());
            pace.outliers.note_accepted(self.sent_at, self.conversation);
        }
    }

    pub fn note_refused(&self, refusal: &Refusal<'_>) -> Waiters {
        lock(&self.model.pace).note_refused(Instant::now(), self.episode, refusal)
    }

    /// How long ago the model last took a request, if this call is only waiting for its turn.
    pub fn last_served(&self) -> Option<Duration> {
        self.model.last_served(self.conversation)
    }

    /// Corrects the estimate of the request's tokens.
    pub fn settle(self, input_tokens: u64, output_tokens: u64) {
        let Some(mut charge) = self.charge else {
            return;
        };
        charge.used_tokens = input_tokens.saturating_add(output_tokens);
        if output_tokens > 0 {
            let mut usual = lock(&self.model.usual_output);
            let usual = usual.get_or_insert(output_tokens as f64);
            *usual += (output_tokens as f64 - *usual) / 5.0;
        }
    }
}
