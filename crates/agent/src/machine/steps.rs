//! A step: one model call, then the calls that it asked for.

use std::{collections::BTreeMap, sync::Arc};

use retinue_config::{LocalAgent, Stage};
use retinue_proto::{
    Code, Failure,
    api::{FinishReason, ProviderRetry, StepDone, StepStart},
    ids,
    mesh::{Reply, Spending, StepEnded, entry::Kind},
};

use super::{Halt, Machine, ending::because};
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
    pub(super) fn advance_step(
        &mut self,
        member: &Arc<Member>,
        agent: &LocalAgent,
    ) -> Result<(), Halt> {
        if self.asking_model {
            return Err(Halt::Wait);
        }
        self.announce_handoff()?;
        self.screen_message()?;
        self.screen_history()?;
        if let Some(Step { reply: Some(_), .. }) = &self.log.turn.step {
            self.after_model()?;
            self.screen_output()?;
            let member = self.equip(member, agent)?;
            return self.advance_calls(&member, agent);
        }
        if self.draining {
            return Err(Halt::Wait);
        }
        if self.log.turn.step.is_none() && self.steps_are_used_up() {
            return Err(Halt::End(because(FinishReason::MaxSteps)));
        }
        let member = self.equip(member, agent)?;
        let model = own_model(agent).to_owned();
        if self.log.turn.step.is_none() {
            self.record(Kind::StepBegan(StepStart {
                step: self.log.turn.steps + 1,
                agent: member.agent.name.clone(),
                model,
            }));
        } else if !self.step_is_ours {
            let reason = "the process that was calling the model stopped".to_owned();
            self.record(Kind::Retried(ProviderRetry {
                reason,
                delay_ms: 0,
                model,
            }));
        }
        self.step_is_ours = true;
        self.fit_context(&member, agent)?;
        self.before_model(own_model(agent), None)?;
        Err(self.ask_model(self.prompt(&member, agent)))
    }

    pub(super) fn ask_model(&mut self, prompt: Prompt) -> Halt {
        self.asking_model = true;
        self.effects.push(Effect::AskModel(prompt));
        Halt::Wait
    }

    pub(super) fn steps_are_used_up(&self) -> bool {
        let max_steps = self
            .brief
            .max_steps
            .or(self.owner().map(|owner| owner.max_steps));
        self.log.turn.steps >= max_steps.unwrap_or_default()
    }

    pub(super) fn prompt(&self, member: &Member, agent: &LocalAgent) -> Prompt {
        let subagents = self.may_delegate().then(|| member.subagents_block.clone());
        // What changes most often comes last, so that more of the prompt stays cached.
        let (skills, memory) = (
            Some(member.skills_block.clone()),
            Some(member.memory_block.clone()),
        );
        let parts = [
            Some(agent.instructions.clone()),
            self.handoff_note(),
            subagents,
            skills,
            self.output_instructions(),
            memory,
        ];
        let parts: Vec<_> = parts
            .into_iter()
            .flatten()
            .filter(|part| !part.is_empty())
            .collect();
        let turn = &self.log.turn;
        Prompt {
            agent: member.agent.clone(),
            system: parts.join("\n\n"),
            items: self.log.view.items.clone(),
            tools: member
                .tools
                .values()
                .filter(|tool| self.offers(tool))
                .cloned()
                .collect(),
            hosted_tools: agent
                .hosted_tools
                .iter()
                .filter(|tool| self.may_use_hosted(tool))
                .cloned()
                .collect(),
            conversation: self.brief.conversation.clone(),
            generation: self.log.view.generation,
            streamed: !self.guards(Stage::Output),
            may_be_masked: self.may_mask_reply(),
            max_output_tokens: agent.max_output_tokens,
            output: self.output_schema().cloned(),
            step: turn.steps,
            own_steps: turn
                .steps_by_agent
                .get(&turn.agent)
                .map_or(0, |steps| steps - 1),
        }
    }

    pub(super) fn take_reply(&mut self, outcome: Result<Reply, Failure>) {
        if !std::mem::take(&mut self.asking_model) {
            return;
        }
        let mut reply = match (outcome, self.summarising.take()) {
            (Ok(reply), None) => reply,
            (Ok(summary), Some(items)) => return self.take_summary(summary, items),
            (Err(failure), _) if failure.code == Code::ContextOverflow => {
                return self.take_overflow(failure);
            }
            (Err(failure), _) => return self.fail(failure),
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
        self.withhold(&mut reply);
        self.record_now(Kind::Replied(reply));
        if asked_for > MAX_CALLS_PER_STEP {
            let cause = format!(
                "the model asked for {asked_for} calls in one step; the limit is {MAX_CALLS_PER_STEP}"
            );
            self.fail(Code::LimitExceeded.because(cause));
        }
    }

    /// Prices a reply and charges it to the run. A provider that reports no usage must not escape
    /// the budget.
    pub(super) fn charge(&mut self, reply: &mut Reply) {
        let mut usage = reply.usage.take().unwrap_or_default();
        if self.log.turn.remote.is_none() {
            usage.model_calls = 1;
        }
        let models = self
            .team
            .local(&self.log.turn.agent)
            .map_or(&[][..], |agent| &agent.models);
        let price = models
            .iter()
            .find(|model| model.id == reply.model)
            .and_then(|model| model.price);
        let input = usage.input_tokens.unwrap_or_else(|| self.log.view.tokens());
        let output = usage
            .output_tokens
            .unwrap_or_else(|| estimate_tokens(reply_bytes(reply)));
        let cost = price.map(|price| {
            price.cost(
                input,
                usage.cached_tokens.unwrap_or_default(),
                reply.cache_write_tokens,
                output,
            )
        });
        usage.cost_usd = cost.filter(|_| usage.total_tokens().is_some());
        self.draft.spending.push(Spending {
            model: reply.model.clone(),
            usage: Some(usage.clone()),
            tokens: input.saturating_add(output),
            usd: cost.unwrap_or_default(),
        });
        reply.usage = Some(usage);
    }

    /// Moves the step into the model's view. `reason` stands in for that of a reply that never
    /// came.
    pub(super) fn end_step(&mut self, reason: FinishReason) {
        let Some(step) = &self.log.turn.step else {
            return;
        };
        let reason = match &step.reply {
            Some(reply) if reply.calls.is_empty() => reply.finish_reason(),
            Some(_) => FinishReason::ToolCalls,
            None => reason,
        };
        let usage = step.reply.as_ref().and_then(|reply| reply.usage.clone());
        let done = StepDone {
            step: self.log.turn.steps,
            finish_reason: reason.into(),
            usage,
        };
        let provider_json = self.unscreened.end_step();
        self.record(Kind::StepEnded(StepEnded {
            done: Some(done),
            cuts: self.cuts(),
            provider_json,
        }));
    }

    /// How far each of the step's results must be cut for the model.
    pub(super) fn cuts(&self) -> BTreeMap<String, u32> {
        let (Some(step), Some(agent)) =
            (&self.log.turn.step, self.team.local(&self.log.turn.agent))
        else {
            return BTreeMap::new();
        };
        let results = step.calls.values().filter_map(|call| {
            if let Phase::Ended(result) = &call.phase {
                Some(result)
            } else {
                None
            }
        });
        results::cuts(
            &results.collect::<Vec<_>>(),
            agent.max_result_chars as usize,
            agent.max_step_result_chars as usize,
        )
    }
}

pub(super) fn own_model(agent: &LocalAgent) -> &str {
    agent.models.first().map_or("", |model| &model.id)
}
