//! Keeping a long conversation within its model's context window.
//!
//! Only the view is shortened: first old pictures, then old results that can be fetched again,
//! then old files, and last, by a summary, old messages. The log keeps everything.

pub(crate) mod files;
pub(crate) mod pictures;
mod summary;
pub(crate) mod window;

use std::{
    mem,
    task::{Poll, ready},
};

use retinue_config::LocalAgent;
use retinue_model::{
    BYTES_PER_TOKEN, Compacted, EntryKind, Failure, Pruning, Removal, RemovalKind, Shortening,
    fair_share,
};
use summary::{Prospect, Stretch, Summary};
use window::{Share, Window};

use crate::{
    Completion, Ground, ModelFailure, Objection,
    context::Context,
    progress::{Progress, done},
    team::Member,
};

/// What is left of an old result: enough to tell what it was.
const PRUNED_CHARS: usize = 300;

/// How far a summary has got.
#[derive(Debug, Default)]
pub(crate) enum Compaction {
    #[default]
    Idle,
    /// The model call in flight is for a summary.
    Summarising(Stretch),
    /// It is written. Clients read summaries too, so it must pass the hooks and output guardrails.
    Screening(Box<Summary>),
}

impl Compaction {
    /// Ready once the view fits, or is as short as it can be made.
    pub fn fit(&mut self, cx: &mut Context, member: &Member, agent: &LocalAgent) -> Progress<()> {
        let adopted = self.adopt_summary(cx);
        if adopted.is_pending() {
            cx.outbox.keep_claim();
        }
        ready!(adopted)?;
        if let Some(removal) = pictures::excess(&cx.log().view) {
            remove(cx, removal);
        }
        for removal in files::excess(&cx.log().view) {
            remove(cx, removal);
        }
        let window = Window::of(cx, agent);
        let tokens = cx.view_tokens();
        if tokens <= window.tokens(Share::FULL) || trim(cx, window) <= window.tokens(Share::FULL) {
            return done(());
        }
        let Some(stretch) = Stretch::next(&cx.log().view, window) else {
            cut_recent_results(cx, window);
            return done(());
        };
        match summary::prospect(cx) {
            Prospect::WorthTrying => {
                ready!(summary::ask(cx, member, agent, &stretch))?;
                *self = Self::Summarising(stretch);
                Poll::Pending
            }
            Prospect::NotNow => done(()),
            Prospect::Hopeless => {
                remove(
                    cx,
                    Removal {
                        kind: RemovalKind::Items,
                        items: 0..stretch.items,
                    },
                );
                self.fit(cx, member, agent)
            }
        }
    }

    pub fn is_summarising(&self) -> bool {
        matches!(self, Self::Summarising(_))
    }

    /// The model call for a summary has ended. An error fails the turn.
    pub fn take_outcome(
        &mut self,
        cx: &mut Context,
        agent: &LocalAgent,
        outcome: Result<Completion, ModelFailure>,
    ) -> Result<(), Failure> {
        let Self::Summarising(stretch) = mem::take(self) else {
            return Ok(());
        };
        let ModelFailure { failure, objection } = match outcome {
            Ok(completion) => {
                if let Some(summary) = Summary::accept(cx, agent, completion, stretch) {
                    *self = Self::Screening(Box::new(summary));
                }
                return Ok(());
            }
            Err(failed) => failed,
        };
        let Some(Objection { model, ground }) = objection else {
            return Err(failure);
        };
        match ground {
            Ground::Overflow | Ground::TooLarge => window::shrink(cx, agent, model, failure),
            Ground::Filter | Ground::Invalid => {
                summary::reject(cx, agent, &failure.message, None);
                Ok(())
            }
        }
    }

    pub fn adopt_summary(&mut self, cx: &mut Context) -> Progress<()> {
        if let Self::Screening(summary) = self {
            ready!(summary.adopt(cx))?;
            *self = Self::Idle;
        }
        done(())
    }
}

pub(crate) fn remove(cx: &mut Context, removal: Removal) {
    record(cx, Shortening::Removed(removal));
}

fn record(cx: &mut Context, method: Shortening) {
    let tokens_before = cx.view_tokens();
    cx.record(EntryKind::Compacted(Compacted {
        tokens_before,
        method,
    }));
}

/// Shortens what is not recent as far as that needs no model, and returns the view's size then.
/// Estimates are rough, so what is saved is taken off the provider's own count.
fn trim(cx: &mut Context, window: Window) -> u64 {
    let view = &cx.log().view;
    let mut tokens = cx.view_tokens();
    let old = pictures::before(view, window.old_items(view));
    if view.has(&old) {
        let pictures = view.items()[old.items.clone()]
            .iter()
            .flat_map(|item| item.pictures());
        tokens = tokens.saturating_sub(pictures.map(|picture| picture.estimated_tokens()).sum());
        remove(cx, old);
    }
    if tokens <= window.tokens(Share::FULL) {
        return tokens;
    }
    let old = window.old_items(&cx.log().view);
    tokens = tokens.saturating_sub(prune(cx, old, Pruning::Replaceable, PRUNED_CHARS));
    let view = &cx.log().view;
    let old_files = files::within(pictures::before(view, old).items);
    if tokens > window.tokens(Share::FULL) && view.has(&old_files) {
        tokens = tokens.saturating_sub(files::tokens(view, old_files.items.clone()));
        remove(cx, old_files);
    }
    tokens
}

/// Nothing old is left, so the newest results are too large by themselves.
fn cut_recent_results(cx: &mut Context, window: Window) {
    let items = cx.log().view.items();
    let results = items.iter().flat_map(|item| item.results());
    let sizes = results.map(|result| result.content.text().len()).collect();
    let keep = fair_share(sizes, window.bytes(Share::SUMMARY_INPUT));
    let keep = keep.clamp(PRUNED_CHARS, u32::MAX as usize);
    prune(cx, items.len(), Pruning::Unspecified, keep);
}

/// Cuts results in the first `items`, and returns roughly how many tokens that saves.
fn prune(cx: &mut Context, items: usize, pruning: Pruning, keep_chars: usize) -> u64 {
    let results = cx.log().view.items()[..items]
        .iter()
        .flat_map(|item| item.results());
    let long = results.filter(|result| result.is_cut_by(pruning, keep_chars));
    let saved_bytes: Vec<_> = long
        .map(|result| result.content.text().len() - keep_chars)
        .collect();
    if !saved_bytes.is_empty() {
        let method = Shortening::Pruned {
            items: items as u32,
            pruning,
            keep_chars: keep_chars as u32,
            results: saved_bytes.len() as u32,
        };
        record(cx, method);
    }
    saved_bytes.iter().sum::<usize>() as u64 / BYTES_PER_TOKEN
}

#[cfg(test)]
mod tests {
    use retinue_model::{CallResult, FinishReason};
    use serde_json::json;

    use super::*;
    use crate::{Item, steps, testing::*};

    /// A window of 1,000 tokens, and three steps with these arguments and results.
    fn after_three_steps(argument_bytes: usize, result_bytes: usize) -> Context {
        let mut cx = context(json!({ "context_window": 1000 }));
        for _ in 0..3 {
            let id = reply_with(&mut cx, &[("read", json!("a".repeat(argument_bytes)))]).remove(0);
            cx.record(EntryKind::CallEnded(CallResult::success(
                &id,
                "read",
                "r".repeat(result_bytes),
            )));
            steps::end(&mut cx, FinishReason::ToolCalls);
        }
        cx
    }

    #[test]
    fn old_results_are_cut_before_any_model_is_asked() {
        let mut cx = after_three_steps(1, 1200);
        let member = member(&cx);
        ready(Compaction::Idle.fit(&mut cx, &member, member.agent.local().unwrap())).unwrap();

        let results = cx.log().view.items().iter().flat_map(|item| item.results());
        let are_cut: Vec<_> = results
            .map(|result| result.content.bytes() < 1200)
            .collect();
        assert_eq!(are_cut, [true, true, false]);
    }

    #[test]
    fn a_summary_takes_the_place_of_old_steps_but_not_of_the_request() {
        let mut cx = after_three_steps(1200, 1);
        let member = member(&cx);
        let agent = member.agent.local().unwrap();
        let mut compaction = Compaction::Idle;
        assert!(compaction.fit(&mut cx, &member, agent).is_pending());

        let summary = Completion {
            text: "So far".to_owned(),
            ..Completion::default()
        };
        compaction
            .take_outcome(&mut cx, agent, Ok(summary))
            .unwrap();
        ready(compaction.fit(&mut cx, &member, agent)).unwrap();
        let items = cx.log().view.items();
        assert_eq!(
            *items[0],
            Item::Note(format!("{}\nSo far", summary::HEADING))
        );
        assert_eq!(*items[1], Item::User(MESSAGE.into()));
    }
}
