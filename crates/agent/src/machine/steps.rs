//! A step: one model call, then the calls that it asked for.

use retinue_config::LocalAgent;
use retinue_proto::{
    Code, Failure,
    api::{FinishReason, ProviderRetry, StepDone, StepStart},
    ids,
    mesh::{Reply, Spending, StepEnded, entry::Kind},
};

use super::{Machine, ending::because};
use crate::{
    Effect, Prompt,
    conversation::{Phase, Step},
    results,
    team::Member,
    view::{estimate_tokens, reply_bytes},
};

/// Twice the widest fan-out that is benchmarked. A reply with more calls is a model gone wrong.
pub const MAX_CALLS_PER_STEP: usize = 2048;

impl Machine {
    /// Returns whether the turn moved on to another step or to its conclusion.
    pub(super) fn advance_step(&mut self, member: &Member, agent: &LocalAgent) -> bool {
        let model = agent.models.first().map(|model| model.id.clone()).unwrap_or_default();
        match &self.log.turn.step {
            Some(Step { reply: Some(_), .. }) => return self.advance_calls(member, agent),
            _ if self.asking_model || self.draining => return false,
            None if self.steps_are_used_up() => {
                self.conclude(because(FinishReason::MaxSteps));
                return true;
            }
            None => {
                let (step, agent) = (self.log.turn.steps + 1, member.agent.name.clone());
                self.record(Kind::StepBegan(StepStart { step, agent, model }));
            }
            Some(_) => {
                let reason = "the process that was calling the model stopped".to_owned();
                self.record(Kind::Retried(ProviderRetry { reason, delay_ms: 0, model }));
            }
        }
        self.asking_model = true;
        self.effects.push(Effect::AskModel(self.prompt(member, agent)));
        false
    }

    pub(super) fn steps_are_used_up(&self) -> bool {
        let max_steps = self.brief.max_steps.or(self.owner().map(|owner| owner.max_steps));
        self.log.turn.steps >= max_steps.unwrap_or_default()
    }

    fn prompt(&self, member: &Member, agent: &LocalAgent) -> Prompt {
        let subagents = self.may_delegate().then(|| member.subagents_block.clone());
        let parts = [Some(agent.instructions.clone()), self.handoff_note(), subagents, self.output_instructions()];
        let parts: Vec<_> = parts.into_iter().flatten().filter(|part| !part.is_empty()).collect();
        let turn = &self.log.turn;
        Prompt {
            agent: member.agent.clone(),
            system: parts.join("\n\n"),
            items: self.log.view.items.clone(),
            tools: member.tools.values().filter(|tool| self.offers(tool)).cloned().collect(),
            output: self.output_schema().cloned(),
            step: turn.steps,
            own_steps: turn.steps_by_agent.get(&turn.agent).map_or(0, |steps| steps - 1),
        }
    }

    pub(super) fn take_reply(&mut self, outcome: Result<Reply, Failure>) {
        if !std::mem::take(&mut self.asking_model) {
            return;
        }
        let mut reply = match outcome {
            Ok(reply) => reply,
            Err(failure) => return self.fail(failure),
        };
        self.charge(&mut reply);
        let asked_for = reply.calls.len();
        if asked_for > MAX_CALLS_PER_STEP {
            (reply.calls, reply.provider_json) = Default::default();
        }
        for (call, number) in reply.calls.iter_mut().zip(self.log.turn.calls + 1..) {
            call.id = ids::call(&self.run.id, self.task, number);
            call.name = results::label(&call.name);
        }
        self.record_now(Kind::Replied(reply));
        if asked_for > MAX_CALLS_PER_STEP {
            let cause = format!("the model asked for {asked_for} calls in one step; the limit is {MAX_CALLS_PER_STEP}");
            self.fail(Code::LimitExceeded.because(cause));
        }
    }

    /// Prices a reply and charges it to the run. A provider that reports no usage must not escape the budget.
    pub(super) fn charge(&mut self, reply: &mut Reply) {
        let mut usage = reply.usage.take().unwrap_or_default();
        usage.model_calls = usage.model_calls.max(1);
        let models = self.team.local(&self.log.turn.agent).map_or(&[][..], |agent| &agent.models);
        let price = models.iter().find(|model| model.id == reply.model).and_then(|model| model.price);
        let input = usage.input_tokens.unwrap_or_else(|| self.log.view.estimated_tokens());
        let output = usage.output_tokens.unwrap_or_else(|| estimate_tokens(reply_bytes(reply)));
        let cost = price.map(|price| price.cost(input, usage.cached_tokens.unwrap_or_default(), output));
        usage.cost_usd = cost.filter(|_| usage.total_tokens().is_some());
        self.draft.spending.push(Spending {
            model: reply.model.clone(),
            usage: Some(usage.clone()),
            tokens: input.saturating_add(output),
            usd: cost.unwrap_or_default(),
        });
        reply.usage = Some(usage);
    }

    /// Moves the step into the model's view. `reason` stands in for that of a reply that never came.
    pub(super) fn end_step(&mut self, reason: FinishReason) {
        let Some(step) = &self.log.turn.step else { return };
        let results = step.calls.values().filter_map(|call| match &call.phase {
            Phase::Ended(result) => Some(result),
            _ => None,
        });
        let results: Vec<_> = results.collect();
        let cuts = self.team.local(&self.log.turn.agent).map(|agent| {
            results::cuts(&results, agent.max_result_chars as usize, agent.max_step_result_chars as usize)
        });
        let reason = match &step.reply {
            Some(reply) if reply.calls.is_empty() => reply.finish_reason(),
            Some(_) => FinishReason::ToolCalls,
            None => reason,
        };
        let usage = step.reply.as_ref().and_then(|reply| reply.usage.clone());
        let done = StepDone { step: self.log.turn.steps, finish_reason: reason.into(), usage };
        self.record(Kind::StepEnded(StepEnded { done: Some(done), cuts: cuts.unwrap_or_default() }));
    }
}
