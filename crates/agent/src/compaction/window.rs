//! A model's context window, and how it is shared out.

use retinue_config::LocalAgent;
use retinue_model::{BYTES_PER_TOKEN, Code, EntryKind, Failure, Overflowed};

use crate::{
    context::Context,
    conversation::View,
    model_call::{self, own_model},
};

/// Each refusal takes a third off the window, so this finds one a tenth of what was assumed.
const MAX_OVERFLOWS: usize = 6;
const MIN_WINDOW: u64 = 500;

/// A part of a window, in percent.
#[derive(Clone, Copy)]
pub(super) struct Share(u64);

impl Share {
    /// Where shortening starts.
    pub const FULL: Self = Self(80);
    /// The newest items, which stay as they are.
    const RECENT: Self = Self(25);
    /// What one summary may read.
    pub const SUMMARY_INPUT: Self = Self(40);
    /// What it may take up.
    pub const SUMMARY_OUTPUT: Self = Self(20);
    /// What stays word for word beside it.
    pub const LASTING: Self = Self(20);
}

/// In tokens.
#[derive(Clone, Copy)]
pub(super) struct Window(u64);

impl Window {
    /// A fallback's window holds only for the step in which that fallback was asked.
    pub fn of(cx: &Context, agent: &LocalAgent) -> Self {
        let log = cx.log();
        let on_trial = log
            .turn
            .step
            .as_ref()
            .and_then(|step| step.overflows.last());
        let learnt = on_trial
            .map(|tried| &tried.window)
            .or(log.windows.get(own_model(agent)));
        let configured = u64::from(agent.context_window);
        Self(learnt.map_or(configured, |learnt| configured.min(*learnt)))
    }

    pub fn tokens(self, Share(percent): Share) -> u64 {
        self.0 * percent / 100
    }

    pub fn bytes(self, share: Share) -> usize {
        (self.tokens(share) * BYTES_PER_TOKEN) as usize
    }

    /// How many of the view's items are not recent.
    pub fn old_items(self, view: &View) -> usize {
        let sizes = view
            .items()
            .iter()
            .rev()
            .map(|item| item.estimated_tokens());
        let recent = count_within(sizes, self.tokens(Share::RECENT)).max(1);
        view.items().len().saturating_sub(recent)
    }
}

/// How many of the sizes, in order, add up to no more than `limit`.
pub(super) fn count_within(sizes: impl Iterator<Item = u64>, limit: u64) -> usize {
    let mut total = 0;
    let fits = |size: &u64| {
        total += size;
        total <= limit
    };
    sizes.take_while(fits).count()
}

/// This model's window is smaller than assumed, or the estimate too low. So aim well under what was
/// refused.
pub(crate) fn shrink(
    cx: &mut Context,
    agent: &LocalAgent,
    model: String,
    failure: Failure,
) -> Result<(), Failure> {
    let log = cx.log();
    let overflows = log
        .turn
        .step
        .as_ref()
        .map_or(0, |step| step.overflows.len());
    if log.view.items().len() <= log.view.first_reducible(&[]) || overflows >= MAX_OVERFLOWS {
        return Err(Code::ContextOverflow.because(format!(
            "{}; shorten the message, the instructions or the tool list, \
             or use a model with a larger window",
            failure.message
        )));
    }
    let Window(assumed) = Window::of(cx, agent);
    let mut window = (assumed.min(cx.view_tokens()) * 2 / 3).max(MIN_WINDOW);
    if let Some(learnt) = log.windows.get(&model) {
        window = window.min(*learnt);
    }
    cx.record(EntryKind::Overflowed(Overflowed { model, window }));
    model_call::note_retry(cx, agent, failure.message);
    Ok(())
}
