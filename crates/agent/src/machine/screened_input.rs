//! Input guardrails, on all that a model reads from people and from other agents.

use std::sync::Arc;

use retinue_config::{Action, Agent, Stage};
use retinue_proto::{
    api::FinishReason,
    mesh::{HistoryScreened, InputScreened, Replacement, entry::Kind},
};

use super::{
    Halt, Machine,
    guardrails::{REMOVED, Subject, parsed},
    policy::Topic,
};
use crate::{Delegation, Item, team::Role, view::Part};

/// How many items one entry covers. It bounds the questions that an extension gets at once.
const ITEMS_AT_ONCE: usize = 16;

/// The two sorts of text in a conversation. Each has a guard of its own.
#[derive(Clone, Copy, PartialEq)]
enum Sort {
    /// What people and sub-agents said. It is screened once, whoever reads it.
    Addressed,
    /// An agent's own replies, calls and tool results. They are input only to another agent.
    Overheard,
}

/// An agent whose input guardrails are not in force yet for one sort of text.
struct Newcomer {
    agent: Arc<Agent>,
    sort: Sort,
    guard: String,
    /// How many items they cover; `None` if they have never seen the conversation.
    covered: Option<usize>,
}

impl Machine {
    /// A handoff's target brings guardrails of its own, so this looks again whenever the agents
    /// change.
    pub(super) fn screen_message(&mut self) -> Result<(), Halt> {
        let turn = &self.log.turn;
        let mut agents = self.input_guardians();
        agents.retain(|agent| !turn.screened_by.contains(&agent.name));
        if agents.is_empty() && turn.withheld.is_none() {
            return Ok(());
        }
        let message = self.unscreened.input().unwrap_or(&turn.input);
        let mut subject = Subject::new(Stage::Input, Topic::of_turn("input".to_owned()), message);
        let block = self.screen_by(&agents, &mut subject)?;
        let text = if block.is_some() {
            REMOVED.to_owned()
        } else {
            subject.text()
        };
        self.record(Kind::InputScreened(InputScreened {
            text: Some(text).filter(|text| *text != self.log.turn.input),
            blocked: block.is_some(),
            agents: agents.iter().map(|agent| agent.name.clone()).collect(),
        }));
        self.unscreened.hold_input(None);
        self.unscreened.forget_rulings("input.");
        block.map_or(Ok(()), |block| Err(block.into()))
    }

    /// Screens what came into the conversation while other agents had it. The user's latest message
    /// has been screened.
    pub(super) fn screen_history(&mut self) -> Result<(), Halt> {
        loop {
            let newcomers = self.newcomers();
            let Some(first) = newcomers
                .iter()
                .map(|newcomer| newcomer.covered.unwrap_or(0))
                .min()
            else {
                return Ok(());
            };
            let end = self.log.view.items.len().min(first + ITEMS_AT_ONCE);
            let transfer_arguments_json = self.screen_earlier_transfer(&newcomers)?;
            let mut replacements = Vec::new();
            let mut is_waiting = false;
            for index in first..end {
                match self.screen_item(index, &newcomers) {
                    Ok(found) => replacements.extend(found),
                    Err(Halt::Wait) => is_waiting = true,
                    Err(halt) => return Err(halt),
                }
            }
            if is_waiting {
                return Err(Halt::Wait);
            }
            let guards = newcomers
                .into_iter()
                .map(|newcomer| newcomer.guard)
                .collect();
            let screened = HistoryScreened {
                guards,
                items: end as u32,
                replacements,
                transfer_arguments_json,
            };
            self.record(Kind::HistoryScreened(screened));
            self.unscreened.forget_rulings("history.");
        }
    }

    fn input_guardians(&self) -> Vec<Arc<Agent>> {
        let mut agents = self.overseers();
        agents.retain(|agent| {
            agent
                .local()
                .is_some_and(|local| local.policy.guards(Stage::Input))
        });
        agents
    }

    fn newcomers(&self) -> Vec<Newcomer> {
        let coverage = &self.log.view.coverage;
        let mut newcomers = Vec::new();
        for agent in self.input_guardians() {
            let Some(local) = agent.local() else { continue };
            let addressed = format!("{}@{}", agent.name, local.policy.input_fingerprint);
            let overheard = format!("{addressed}>{}", self.log.turn.agent);
            for (sort, guard) in [(Sort::Addressed, addressed), (Sort::Overheard, overheard)] {
                if !coverage.is_in_force(&guard) {
                    newcomers.push(Newcomer {
                        agent: agent.clone(),
                        sort,
                        covered: coverage.items(&guard),
                        guard,
                    });
                }
            }
        }
        newcomers
    }

    fn sort_of(&self, part: Part<'_>, author: &str) -> Sort {
        match part {
            Part::Message(_) | Part::Note(_) => Sort::Addressed,
            Part::Result { tool, .. } if self.relays_words(author, tool) => Sort::Addressed,
            Part::Result { .. } | Part::Reply(_) | Part::Arguments(_) => Sort::Overheard,
        }
    }

    /// Whether a tool's result is what a person or another agent said.
    fn relays_words(&self, agent: &str, tool: &str) -> bool {
        match self
            .team
            .member(agent)
            .and_then(|member| member.tools.get(tool))
            .map(|tool| &tool.role)
        {
            Some(Role::Task | Role::Status | Role::Await | Role::Question) => true,
            Some(Role::Own(tool)) => matches!(
                tool.action,
                Action::Delegate(_) | Action::Caller | Action::Recall(..)
            ),
            Some(Role::Cancel | Role::Skill | Role::Transfer(_)) | None => false,
        }
    }

    fn screen_item(
        &mut self,
        index: usize,
        newcomers: &[Newcomer],
    ) -> Result<Vec<Replacement>, Halt> {
        let item = self.log.view.items[index].clone();
        let is_this_turns = matches!(&*item, Item::User(text, _) if *text == self.log.turn.input);
        if is_this_turns && self.log.view.last_user_message() == Some(index) {
            return Ok(Vec::new());
        }
        let author = if let Item::Step { author, .. } = &*item {
            author.as_str()
        } else {
            ""
        };
        let mut replacements = Vec::new();
        for (number, part) in item.parts().into_iter().enumerate() {
            let sort = self.sort_of(part, author);
            let is_due = |newcomer: &&Newcomer| {
                let is_own = sort == Sort::Overheard
                    && (author == newcomer.agent.name || author == self.log.turn.agent);
                newcomer.sort == sort
                    && !is_own
                    && newcomer.covered.is_none_or(|covered| covered <= index)
            };
            let agents: Vec<_> = newcomers
                .iter()
                .filter(is_due)
                .map(|newcomer| newcomer.agent.clone())
                .collect();
            let topic = self.history_topic().part(index).part(number);
            if let Some(replacement) = self.screen_part(&agents, topic, part)? {
                replacements.push(Replacement {
                    item: index as u32,
                    part: number as u32,
                    ..replacement
                });
            }
        }
        Ok(replacements)
    }

    /// A transfer is screened when it is made. Its arguments stay in the system prompt of later
    /// turns, whose guardrails may be others.
    fn screen_earlier_transfer(&mut self, newcomers: &[Newcomer]) -> Result<Option<String>, Halt> {
        let Some(target) = self
            .log
            .target
            .clone()
            .filter(|_| self.log.turn.last_transfer.is_none())
        else {
            return Ok(None);
        };
        let unaware = newcomers
            .iter()
            .filter(|newcomer| newcomer.sort == Sort::Addressed && newcomer.covered.is_none());
        let agents: Vec<_> = unaware.map(|newcomer| newcomer.agent.clone()).collect();
        let topic = self.history_topic().part("transfer");
        Ok(self
            .screen_part(&agents, topic, Part::Arguments(&target.arguments_json))?
            .map(|replacement| replacement.text))
    }

    fn history_topic(&self) -> Topic {
        Topic::of_turn("history".to_owned())
            .part(self.log.turn.handoffs)
            .part(self.log.view.generation)
    }

    /// What is blocked leaves the view and ends nothing, since it would otherwise end every later
    /// turn too. But an extension that is away must not cost the conversation its past, so that
    /// does end the turn.
    fn screen_part(
        &mut self,
        agents: &[Arc<Agent>],
        topic: Topic,
        part: Part<'_>,
    ) -> Result<Option<Replacement>, Halt> {
        let (mut subject, stand_in) = match part {
            _ if agents.is_empty() => return Ok(None),
            Part::Message(text) => (Subject::new(Stage::Input, topic, text), REMOVED),
            Part::Note(text) | Part::Reply(text) | Part::Result { content: text, .. } => (
                Subject::new(Stage::Input, topic, text).of_any_length(),
                REMOVED,
            ),
            Part::Arguments(json) => (
                Subject::new(Stage::Input, topic, parsed(json)).of_any_length(),
                "{}",
            ),
        };
        if subject.value == "" || subject.text() == stand_in {
            return Ok(None);
        }
        let before = subject.value.clone();
        match self.screen_by(agents, &mut subject)? {
            Some(block) if block.is_outage => Err(block.into()),
            Some(_) => Ok(Some(Replacement {
                text: stand_in.to_owned(),
                blocked: true,
                ..Replacement::default()
            })),
            None if subject.value == before => Ok(None),
            None => Ok(Some(Replacement {
                text: subject.text(),
                ..Replacement::default()
            })),
        }
    }

    /// What a person says to the agent during its turn. A block ends the turn, as it does for their
    /// message.
    pub(super) fn screen_words(&mut self, mut subject: Subject) -> Result<String, Halt> {
        match self.screen(&mut subject)? {
            Some(block) => Err(block.into()),
            None => Ok(subject.text()),
        }
    }

    /// Notes from a memory slot, which any agent with that slot may have written.
    pub(super) fn screen_notes(&mut self, topic: Topic, notes: String) -> Result<String, Halt> {
        let mut subject = Subject::new(Stage::Input, topic, notes).of_any_length();
        Ok(if self.screen(&mut subject)?.is_some() {
            REMOVED.to_owned()
        } else {
            subject.text()
        })
    }

    /// A task as the model may hear of it. One whose answer is blocked counts as failed.
    pub(super) fn screened_task(&mut self, task_id: &str) -> Result<Delegation, Halt> {
        let mut task = self.task(task_id)?.clone();
        let topic = Topic::of_step(self.log.turn.steps)
            .part("answer")
            .part(task.call_id());
        let Some(outcome) = task.ended.as_mut().and_then(|ended| ended.outcome.as_mut()) else {
            return Ok(task);
        };
        let answered = outcome.finish_reason().answered();
        let (said, is_json) = match (&mut outcome.object_json, &mut outcome.error) {
            _ if !self.guards(Stage::Input) => return Ok(task),
            (Some(json), _) if answered => (json, true),
            _ if answered => (&mut outcome.text, false),
            // A failure can quote what the sub-agent said, and a remote's is in its own words.
            (_, Some(error)) => (&mut error.message, false),
            _ => return Ok(task),
        };
        let value = if is_json {
            parsed(said)
        } else {
            said.as_str().into()
        };
        let mut subject = Subject::new(Stage::Input, topic, value.clone()).of_any_length();
        match self.screen(&mut subject)? {
            Some(_) if !answered => REMOVED.clone_into(said),
            Some(block) => {
                outcome.set_finish_reason(FinishReason::Guardrail);
                outcome.error = Some(block.failure.into());
            }
            None if subject.value != value => *said = subject.text(),
            None => {}
        }
        Ok(task)
    }
}
