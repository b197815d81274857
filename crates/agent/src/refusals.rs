//! Going on after a provider has refused the conversation.
//!
//! A refusal seldom says which part is at fault, and may be about none. So the step is tried
//! without one suspect after another, and only what then makes the difference leaves the view. The
//! user's last message is never a suspect in its own turn: an answer without it is no answer.

use std::{ops::Range, sync::Arc};

use retinue_config::LocalAgent;
use retinue_model::{
    EntryKind, Failure, FinishReason, Refused, Removal, RemovalKind, Reply, Usage, estimate_tokens,
};

use crate::{
    Ground, Item, ModelFailure, Objection,
    compaction::{self, pictures, window},
    context::Context,
    conversation::View,
    model_call,
};

/// Ok if the step is tried again.
pub(crate) fn take_failure(
    cx: &mut Context,
    agent: &LocalAgent,
    ModelFailure { failure, objection }: ModelFailure,
) -> Result<(), Failure> {
    let Some(Objection { model, ground }) = objection else {
        return Err(failure);
    };
    let view = &cx.log().view;
    let suspects = match ground {
        Ground::Overflow => Vec::new(),
        Ground::TooLarge => [2, 4, 8, u64::MAX]
            .map(|parts| pictures::oldest(view, parts))
            .into(),
        Ground::Filter | Ground::Invalid => Places::of(view).suspects(ground),
    };
    if let Some(trial) = untried(cx, suspects) {
        begin_trial(cx, agent, trial, &failure.message, None);
        return Ok(());
    }
    match ground {
        Ground::Overflow => window::shrink(cx, agent, model, failure),
        Ground::TooLarge if is_mostly_history(view) => window::shrink(cx, agent, model, failure),
        Ground::TooLarge | Ground::Filter | Ground::Invalid => Err(failure),
    }
}

/// Whether the reply stands. If it does not, the step is tried again.
pub(crate) fn take_reply(cx: &mut Context, agent: &LocalAgent, reply: &Reply) -> bool {
    if reply.finish_reason != FinishReason::ContentFilter {
        if let Some(worked) = on_trial(cx).cloned() {
            compaction::remove(cx, worked);
        }
        return true;
    }
    let suspects = Places::of(&cx.log().view).suspects_of_withheld_reply();
    let Some(trial) = untried(cx, suspects) else {
        return true;
    };
    begin_trial(
        cx,
        agent,
        trial,
        "the provider withheld its reply",
        reply.usage,
    );
    false
}

/// What the open step is being tried without.
pub(crate) fn on_trial(cx: &Context) -> Option<&Removal> {
    cx.log().turn.step.as_ref()?.trials.last()
}

fn untried(cx: &Context, suspects: Vec<Removal>) -> Option<Removal> {
    let tried = &cx.log().turn.step.as_ref()?.trials;
    let is_due = |suspect: &Removal| !tried.contains(suspect) && cx.log().view.has(suspect);
    suspects.into_iter().find(is_due)
}

fn begin_trial(
    cx: &mut Context,
    agent: &LocalAgent,
    trial: Removal,
    cause: &str,
    usage: Option<Usage>,
) {
    let reason = format!("{cause} (trying without {})", trial.subject());
    cx.record(EntryKind::Refused(Refused { trial, usage }));
    model_call::note_retry(cx, agent, reason);
}

/// If the user's message is what is too large, shortening the rest would only lose it.
fn is_mostly_history(view: &View) -> bool {
    let Some(request) = view.last_user_message() else {
        return true;
    };
    let Item::User(message) = &*view.items()[request] else {
        return true;
    };
    let history = view.tokens().saturating_sub(message.estimated_tokens());
    history > estimate_tokens(message.bytes())
}

/// Where in a view the parts are that no provider has taken yet.
struct Places {
    /// The last step whose reply was not withheld. All before it has been taken once.
    last_step: Option<usize>,
    request: usize,
    end: usize,
}

impl Places {
    fn of(view: &View) -> Self {
        let items = view.items();
        let was_answered = |item: &Arc<Item>| match &**item {
            Item::Step { reply, .. } => reply.finish_reason != FinishReason::ContentFilter,
            Item::User(_) | Item::Note(_) => false,
        };
        Self {
            last_step: items.iter().rposition(was_answered),
            request: view.last_user_message().unwrap_or(0),
            end: items.len(),
        }
    }

    /// What earlier turns added and never had an answer to.
    fn unanswered(&self) -> Range<usize> {
        self.last_step.map_or(0, |step| step + 1)..self.request
    }

    /// The same, with the results before it.
    fn unanswered_and_results(&self) -> Range<usize> {
        self.last_step.unwrap_or(0)..self.request
    }

    /// The smallest loss comes first.
    fn suspects(&self, ground: Ground) -> Vec<Removal> {
        let mut suspects = Vec::new();
        let mut add = |kind, items| suspects.push(Removal { kind, items });
        if ground == Ground::Invalid {
            add(RemovalKind::ProviderState, 0..self.end);
        }
        add(RemovalKind::Pictures, self.unanswered());
        add(RemovalKind::Pictures, 0..self.request);
        add(RemovalKind::Texts, self.unanswered());
        add(RemovalKind::Texts, self.unanswered_and_results());
        if let Some(step) = self.last_step.filter(|step| *step > self.request)
            && ground == Ground::Filter
        {
            add(RemovalKind::Texts, step..self.end);
        }
        // One failed turn is no reason to risk what has been taken before.
        if !self.unanswered().is_empty() {
            add(RemovalKind::Items, 0..self.request / 2);
            add(RemovalKind::Items, 0..self.request);
        }
        suspects
    }

    /// Each such try is paid for, and may work by chance.
    fn suspects_of_withheld_reply(&self) -> Vec<Removal> {
        if self.unanswered().is_empty() {
            return Vec::new();
        }
        let texts = |items| Removal {
            kind: RemovalKind::Texts,
            items,
        };
        vec![
            texts(self.unanswered()),
            texts(self.unanswered_and_results()),
        ]
    }
}
