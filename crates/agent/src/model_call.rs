//! The model call that begins each step: its prompt, its reply and its cost.

use std::sync::Arc;

use retinue_config::{LocalAgent, Stage, ToolChoice};
use retinue_model::{
    Code, EntryKind, Failure, FinishReason, ProviderRetry, Reply, RequestedCall, StepBegan,
    StepStart, Usage, estimate_tokens, input_for_event,
};

use crate::{
    Completion, Offered, Prompt,
    context::Context,
    handoffs, loops, offers, output, permissions, refusals, results, screening, spending,
    team::Member,
    waits::{self, Waiting},
};

/// Twice the widest fan-out that is benchmarked. A reply with more calls is a model gone wrong.
pub const MAX_CALLS_PER_STEP: usize = 2048;

/// Who began the open step's model call.
#[derive(Debug)]
pub(crate) enum ModelCall {
    /// Another claim may have. Whatever it streamed is void.
    Inherited,
    Own,
}

impl ModelCall {
    /// Opens a step, or takes over the one that is open. Calling it again does nothing.
    pub fn begin(&mut self, cx: &mut Context, agent: &LocalAgent) {
        let model = own_model(agent).to_owned();
        if cx.log().turn.step.is_none() {
            cx.waits.begin_step();
            let step = cx.log().turn.steps + 1;
            let agent = cx.agent_name().to_owned();
            let mut start = StepStart {
                step,
                agent,
                model,
                input: String::new(),
            };
            let shows_input =
                step == 1 && cx.scope.is_lead() && !screening::input::may_be_screened_again(cx);
            let input_is_in_record = shows_input && cx.outbox.has_message();
            if shows_input && !input_is_in_record {
                start.input = input_for_event(&cx.log().turn.input);
            }
            cx.record(EntryKind::StepBegan(StepBegan {
                start,
                input_is_in_record,
            }));
        } else if let Self::Inherited = self {
            let reason = "the process that was calling the model stopped".to_owned();
            cx.record(retry(agent, reason));
        }
        *self = Self::Own;
    }
}

/// The step's model call starts again at once.
pub(crate) fn note_retry(cx: &mut Context, agent: &LocalAgent, reason: String) {
    cx.record_now(retry(agent, reason));
}

fn retry(agent: &LocalAgent, reason: String) -> EntryKind {
    EntryKind::Retried(ProviderRetry {
        reason,
        delay_ms: 0,
        model: own_model(agent).to_owned(),
    })
}

/// Tells watchers to drop what the last attempt has streamed.
pub(crate) fn note_outage(cx: &mut Context, waiting: &Waiting) {
    if !waits::is_waiting_for_model(cx) {
        cx.record(EntryKind::Retried(ProviderRetry {
            reason: waiting.began.reason.clone(),
            delay_ms: (waiting.next_try - cx.now).try_into().unwrap_or(u32::MAX),
            model: waiting.began.dependency.name.clone(),
        }));
    }
}

pub(crate) fn prompt(cx: &Context, member: &Member, agent: &LocalAgent) -> Prompt {
    let tools: Vec<_> = offers::to_model(cx, member).cloned().collect();
    let hosted_tools = agent
        .hosted_tools
        .iter()
        .filter(|tool| permissions::may_use_hosted(cx, tool));

    // What changes most often comes last, so that more of the prompt stays cached.
    let of_handoff = handoffs::instructions(cx);
    let of_output = output::instructions(cx);
    let mut sections = vec![agent.instructions.as_str()];
    sections.extend(of_handoff.as_deref());
    sections.extend(crate::builtins::instructions(&tools));
    sections.extend(of_output.as_deref());
    sections.retain(|section| !section.is_empty());
    let mut system = sections.join("\n\n");
    let templated_from = (!member.instructions_for_turn.is_empty()).then_some(system.len());
    let varying = [&member.instructions_for_turn]
        .into_iter()
        .chain(&member.notes);
    for section in varying.filter(|section| !section.is_empty()) {
        if !system.is_empty() {
            system.push_str("\n\n");
        }
        system.push_str(section);
    }

    let log = cx.log();
    let view = refusals::view_on_trial(cx);
    Prompt {
        agent: member.agent.clone(),
        estimated_tokens: estimated_tokens(cx, &system, &tools),
        tool_choice: tool_choice(cx, agent, &tools),
        system,
        templated_from,
        items: view.items().to_vec(),
        tools,
        hosted_tools: hosted_tools.cloned().collect(),
        conversation: cx.scope.spec.conversation.clone(),
        generation: view.generation(),
        is_for_summary: false,
        streamed: !cx.policies().have_guardrail(Stage::Output),
        may_be_masked: screening::output::may_mask_reply(cx),
        is_trial: waits::is_waiting_for_model(cx),
        max_output_tokens: agent.max_output_tokens,
        output: output::schema(cx).cloned(),
        step: log.turn.steps,
        own_steps: own_steps(cx),
    }
}

/// How many steps the agent took in this turn before the open one.
fn own_steps(cx: &Context) -> u32 {
    let steps = cx.log().turn.steps_by_agent.get(cx.agent_name());
    steps.map_or(0, |steps| steps - 1)
}

/// A call is forced only at the agent's first step, since it could otherwise never answer.
fn tool_choice(cx: &Context, agent: &LocalAgent, tools: &[Arc<Offered>]) -> ToolChoice {
    match &agent.tool_choice {
        _ if loops::must_answer(cx) => ToolChoice::None,
        choice if choice.forces_a_call() && own_steps(cx) > 0 => ToolChoice::Auto,
        ToolChoice::Tool(name) if tools.iter().all(|tool| tool.name != *name) => ToolChoice::Auto,
        choice => choice.clone(),
    }
}

fn estimated_tokens(cx: &Context, system: &str, tools: &[Arc<Offered>]) -> u64 {
    if cx.log().view.has_been_counted() {
        return cx.view_tokens();
    }
    let of_tools = tools
        .iter()
        .map(|tool| tool.description.len() + tool.input.json().get().len());
    cx.view_tokens() + estimate_tokens(system.len() + of_tools.sum::<usize>())
}

/// Logs the step's reply. One with too many calls is charged for, and fails the turn.
pub(crate) fn take_reply(
    cx: &mut Context,
    agent: &LocalAgent,
    completion: Completion,
) -> Result<(), Failure> {
    let mut reply = charged_reply(cx, completion);
    if !refusals::take_reply(cx, agent, &reply) {
        return Ok(());
    }
    // What a provider has refused to finish is not to be acted on.
    if reply.finish_reason == FinishReason::ContentFilter {
        reply.calls.clear();
        reply.provider_json.clear();
    }
    let calls = reply.calls.len();
    if calls > MAX_CALLS_PER_STEP {
        reply.calls.clear();
        reply.provider_json.clear();
    }
    screening::output::withhold(cx, &mut reply);
    cx.record_now(EntryKind::Replied(reply));
    if calls > MAX_CALLS_PER_STEP {
        return Err(Code::LimitExceeded.because(format!(
            "the model asked for {calls} calls in one step; the limit is {MAX_CALLS_PER_STEP}"
        )));
    }
    Ok(())
}

/// Gives a completion's calls our ids, and charges it to the run.
pub(crate) fn charged_reply(cx: &mut Context, completion: Completion) -> Reply {
    let numbered = completion.calls.into_iter().zip(cx.log().turn.calls + 1..);
    let calls = numbered.map(|(call, number)| RequestedCall {
        id: cx.scope.run.id.call(cx.scope.task, number),
        provider_id: call.provider_id,
        name: results::label(&call.name),
        arguments: call.arguments,
        provider_json: call.provider_json,
        withheld: false,
    });
    let mut reply = Reply {
        model: completion.model,
        text: completion.text,
        calls: calls.collect(),
        finish_reason: completion.finish_reason,
        usage: Some(Usage {
            model_calls: 1,
            ..completion.usage.unwrap_or(Usage::UNKNOWN)
        }),
        provider_json: completion.provider_json,
        withheld: false,
        unfinished: completion.unfinished,
        cache_write_tokens: completion.cache_write_tokens,
        used_hosted_tools: completion.used_hosted_tools,
        files: Vec::new(),
    };
    spending::charge(cx, &mut reply);
    reply
}

/// The `provider/model` that an agent tries first.
pub(crate) fn own_model(agent: &LocalAgent) -> &str {
    agent.models.first().map_or("", |model| &model.id)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::*;

    #[test]
    fn a_step_that_another_claim_began_is_announced_as_a_retry_once() {
        let mut cx = context(json!({}));
        let member = member(&cx);
        let agent = member.agent.local().unwrap();
        ModelCall::Inherited.begin(&mut cx, agent);
        commit(&mut cx);

        let mut after_crash = ModelCall::Inherited;
        after_crash.begin(&mut cx, agent);
        after_crash.begin(&mut cx, agent);
        let entries = commit(&mut cx).entries;
        assert!(matches!(&entries[..], [entry] if matches!(entry.kind, EntryKind::Retried(_))));
    }

    #[test]
    fn a_reply_without_usage_is_charged_by_its_size_and_reported_as_unknown() {
        let mut cx = context(json!({}));
        let reply = charged_reply(
            &mut cx,
            Completion {
                text: "x".repeat(400),
                ..Completion::default()
            },
        );
        assert_eq!(
            reply.usage,
            Some(Usage {
                model_calls: 1,
                ..Usage::UNKNOWN
            })
        );
        assert_eq!(
            commit(&mut cx).spending[0].tokens,
            100 + cx.log().view.tokens()
        );
    }
}
