//! What model calls cost: reserving that before a call, and charging it after.

use retinue_config::{LocalAgent, Model};
use retinue_model::{Cost, OpenModelCall, Reply, Spending, Usage, estimate_tokens};

use crate::{ModelProgress, Prompt, context::Context};

/// Starts a model call. It counts as sent from the start, since most are sent at once and saying so
/// later would take a commit.
pub(crate) fn ask_model(cx: &mut Context, agent: &LocalAgent, prompt: Prompt) {
    let input_tokens = prompt.estimated_tokens;
    let limits = cx.scope.run.limits;
    // A call that reserves waits for its commit, which is when the store looks at spending caps.
    let is_capped = !cx.scope.run.caps.is_empty();
    let is_limited = is_capped || limits.max_tokens.is_some() || limits.max_cost_usd.is_some();
    let first = agent.models.first().filter(|model| !model.is_scripted());
    let call = OpenModelCall {
        reservation: is_limited.then(|| reservation(agent, &prompt)),
        if_abandoned: first.map(|model| Box::new(estimate(cx, model, input_tokens, 0))),
    };
    cx.outbox.ask_model(prompt, call);
}

pub(crate) fn take_progress(cx: &mut Context, progress: ModelProgress) {
    let Some(input_tokens) = cx.outbox.tokens_in_flight() else {
        return;
    };
    let estimate_for = |id: &str, output_tokens| {
        Some(estimate(
            cx,
            find_model(cx, id)?,
            input_tokens,
            output_tokens,
        ))
    };
    let if_abandoned = match progress {
        ModelProgress::Unsent => None,
        ModelProgress::Sent { model } => estimate_for(&model, 0),
        ModelProgress::Writing { output_bytes } => {
            let model = cx.outbox.if_abandoned().map(|sent| sent.model.as_str());
            model.and_then(|model| estimate_for(model, estimate_tokens(output_bytes)))
        }
        ModelProgress::Broken {
            model,
            output_bytes,
        } => {
            if let Some(spending) = estimate_for(&model, estimate_tokens(output_bytes)) {
                cx.outbox.charge(spending);
                cx.outbox.require_commit();
            }
            None
        }
    };
    cx.outbox.set_if_abandoned(if_abandoned.map(Box::new));
}

/// Prices a reply and charges it. A provider that reports no usage must not escape the budget.
pub(crate) fn charge(cx: &mut Context, reply: &mut Reply) {
    let mut usage = reply.usage.unwrap_or(Usage::UNKNOWN);
    let input = usage.input_tokens.unwrap_or_else(|| cx.view_tokens());
    let output = usage
        .output_tokens
        .unwrap_or_else(|| estimate_tokens(reply.bytes()));
    let cached = usage.cached_tokens.unwrap_or(0);
    // A remote agent has no price here, and reports its own cost.
    let mut usd = usage.cost_usd.unwrap_or(0.0);
    if let Some(model) = find_model(cx, &reply.model) {
        let cost = model
            .price
            .map(|price| price.cost(input, cached, reply.cache_write_tokens, output));
        usd = cost.unwrap_or(0.0);
        // What rests on a guess at a whole reply's tokens is charged, but not reported as its cost.
        usage.cost_usd = cost.filter(|_| usage.total_tokens().is_some());
    }
    reply.usage = Some(usage);
    cx.outbox.charge(Spending {
        agent: cx.agent_name().to_owned(),
        model: reply.model.clone(),
        usage,
        tokens: input.saturating_add(output),
        usd,
    });
}

fn find_model<'a>(cx: &'a Context, id: &str) -> Option<&'a Model> {
    cx.agent()?.models.iter().find(|model| model.id == id)
}

/// Enough for a long reply from the dearest of the agent's models.
fn reservation(agent: &LocalAgent, prompt: &Prompt) -> Cost {
    let input = prompt.estimated_tokens;
    let output = prompt.longest_likely_reply();
    let costs = agent
        .models
        .iter()
        .filter_map(|model| Some(model.price?.cost(input, 0, 0, output)));
    Cost {
        tokens: input.saturating_add(output),
        usd: costs.fold(0.0, f64::max),
    }
}

/// For a call that never reported its usage, because it never ended.
fn estimate(cx: &Context, model: &Model, input: u64, output: u64) -> Spending {
    let cost_usd = model.price.map(|price| price.cost(input, 0, 0, output));
    let usage = Usage {
        input_tokens: Some(input),
        output_tokens: Some(output),
        estimated_calls: 1,
        cost_usd,
        ..Usage::ZERO
    };
    Spending::as_reported(cx.agent_name().to_owned(), model.id.clone(), usage)
}
