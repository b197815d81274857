//! The tasks that a conversation has started.

use std::{collections::HashSet, collections::VecDeque};

use indexmap::IndexMap;
use retinue_model::{
    CallId, Code, Conclusion, Failure, FinishReason, LogRange, Millis, Outcome, Prefix, RunId,
    TaskEnded, TaskId, TaskSpawned, TaskStatus,
};
use retinue_proto::api;

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Delegations {
    by_id: IndexMap<TaskId, Delegation>,
    /// The highest N of any `task_N` that the view may mention.
    last_number: u32,
    /// Those that this turn ran in the background.
    background: Vec<TaskId>,
    /// Those that a retry has yet to resume.
    to_resume: VecDeque<TaskId>,
    /// Those that a fault has ended since the model last replied.
    faulted: HashSet<TaskId>,
}

/// A task, as the conversation that started it knows it.
#[derive(Clone, Debug, PartialEq)]
pub struct Delegation {
    pub(crate) spawned: TaskSpawned,
    pub(crate) origin: Origin,
    run_id: RunId,
    started_at: Millis,
    end: Option<End>,
    /// Whether the model has cancelled it.
    is_dismissed: bool,
}

/// What a retry needs to know of the call that started a task.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Origin {
    /// The agent that made it, whose policy binds the task.
    pub agent: String,
    /// Its place in its turn.
    pub call_number: u32,
    /// What guardrails left of its arguments, if there are any.
    pub screened_arguments: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
struct End {
    outcome: Outcome,
    at: Millis,
    /// `None` if its parent was abandoned before it could read the end.
    length: Option<u32>,
}

impl Delegations {
    pub fn get(&self, task_id: &str) -> Option<&Delegation> {
        self.by_id.get(task_id)
    }

    pub fn all(&self) -> impl Iterator<Item = &Delegation> {
        self.by_id.values()
    }

    pub fn unfinished(&self) -> impl Iterator<Item = &Delegation> {
        self.all().filter(|task| !task.has_ended())
    }

    pub fn in_background(&self) -> impl Iterator<Item = &Delegation> {
        self.background.iter().filter_map(|id| self.by_id.get(id))
    }

    pub fn next_id(&self) -> TaskId {
        TaskId::numbered(self.last_number + 1)
    }

    /// No tasks, and no reuse of an id that the inherited messages may mention.
    pub(super) fn for_branch(&self) -> Self {
        Self {
            last_number: self.last_number,
            ..Self::default()
        }
    }

    pub(super) fn begin_turn(&mut self) {
        self.background.clear();
        self.to_resume.clear();
        self.faulted.clear();
    }

    pub(super) fn add(&mut self, spawned: TaskSpawned, origin: Origin, run_id: RunId, at: Millis) {
        let id = spawned.task_id.clone();
        if let Some(number) = id.number() {
            self.last_number = self.last_number.max(number);
        }
        if spawned.background && !self.background.contains(&id) {
            self.background.push(id.clone());
        }
        self.by_id.insert(
            id,
            Delegation {
                spawned,
                origin,
                run_id,
                started_at: at,
                end: None,
                is_dismissed: false,
            },
        );
    }

    pub(super) fn note_reply(&mut self) {
        self.faulted.clear();
    }

    pub(super) fn end(&mut self, ended: TaskEnded) {
        // A retry ends a task that it cannot resume.
        let is_refused = self
            .to_resume
            .pop_front_if(|next| *next == ended.task_id)
            .is_some();
        if !is_refused
            && ended
                .outcome
                .conclusion
                .error
                .as_ref()
                .is_some_and(is_a_fault_outside)
        {
            self.faulted.insert(ended.task_id.clone());
        }
        if let Some(task) = self.by_id.get_mut(&ended.task_id) {
            let length = Some(ended.length);
            task.end = Some(End {
                outcome: ended.outcome,
                at: ended.ended_at,
                length,
            });
        }
    }

    pub(super) fn dismiss(&mut self, task_id: &str) {
        if let Some(task) = self.by_id.get_mut(task_id) {
            task.is_dismissed = true;
        }
    }

    /// Whether it can go on from where it was. So it can if it ended only because its run did, or
    /// by a fault that the model has not acted on.
    pub(super) fn was_interrupted(&self, task_id: &TaskId) -> bool {
        let Some(Delegation {
            end: Some(end),
            is_dismissed: false,
            ..
        }) = self.by_id.get(task_id)
        else {
            return false;
        };
        let conclusion = &end.outcome.conclusion;
        let has_failed_the_run = conclusion
            .error
            .as_ref()
            .is_some_and(|error| error.code == Code::HookFailed);
        let was_stopped = conclusion.finish_reason == FinishReason::Aborted || has_failed_the_run;
        (was_stopped || self.faulted.contains(task_id)) && end.length > Some(0)
    }

    pub(super) fn has_faulted_in_background(&self) -> bool {
        !self.faulted.is_empty() && self.background.iter().any(|id| self.faulted.contains(id))
    }

    /// `is_reopened` says whether a call will wait for its task again.
    pub(super) fn note_retry(&mut self, of_run: &RunId, is_reopened: impl Fn(&CallId) -> bool) {
        let is_awaited = |task: &Delegation| task.spawned.background || is_reopened(task.call_id());
        let of_that_run = self
            .all()
            .filter(|task| task.run_id == *of_run && is_awaited(task));
        let ids = of_that_run.map(|task| &task.spawned.task_id);
        let interrupted: Vec<_> = ids.filter(|id| self.was_interrupted(id)).cloned().collect();
        self.to_resume.extend(interrupted);
    }

    pub fn next_to_resume(&self) -> Option<&Delegation> {
        self.by_id.get(self.to_resume.front()?)
    }

    /// Returns false if the task is not the next that a retry must resume.
    pub(super) fn resume(&mut self, task_id: &TaskId, run_id: &RunId, at: Millis) -> bool {
        let due = self.to_resume.pop_front_if(|next| next == task_id);
        let Some(task) = due.and_then(|id| self.by_id.get_mut(&id)) else {
            return false;
        };
        task.run_id = run_id.clone();
        task.started_at = at;
        task.end = None;
        self.faulted.remove(task_id);
        true
    }

    pub(super) fn abandon_unfinished(&mut self, at: Millis) {
        for task in self.by_id.values_mut().filter(|task| !task.has_ended()) {
            task.end = Some(End {
                outcome: Conclusion::aborted().into(),
                at,
                length: None,
            });
        }
    }
}

impl Delegation {
    /// The call that started its latest turn.
    pub fn call_id(&self) -> &CallId {
        &self.spawned.call_id
    }

    /// Its conversation.
    pub fn conversation(&self) -> LogRange {
        let conversation = self.spawned.conversation.clone();
        match self.end.as_ref().and_then(|end| end.length) {
            Some(length) => LogRange::Prefix(Prefix {
                conversation,
                length,
            }),
            None => LogRange::Whole(conversation),
        }
    }

    /// The task as clients see it.
    pub fn describe(&self, now: Millis) -> api::Task {
        let status = match self.outcome() {
            Some(outcome) => outcome.finish_reason().task_status(),
            None => TaskStatus::Running,
        };
        let until = self.end.as_ref().map_or(now, |end| end.at);
        api::Task {
            task_id: self.spawned.task_id.to_string(),
            agent: self.spawned.agent.clone(),
            status: status.into(),
            description: self.spawned.description.clone(),
            elapsed_ms: (until - self.started_at).max(0) as u64,
            error: self
                .failure()
                .filter(|_| status == TaskStatus::Failed)
                .map(Into::into),
            run_id: self.run_id.to_string(),
        }
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.end.is_some()
    }

    pub(crate) fn outcome(&self) -> Option<&Outcome> {
        self.end.as_ref().map(|end| &end.outcome)
    }

    /// For a copy that is screened before a model hears of it.
    pub(crate) fn outcome_mut(&mut self) -> Option<&mut Outcome> {
        self.end.as_mut().map(|end| &mut end.outcome)
    }

    /// Why the task ended without an answer.
    pub(crate) fn failure(&self) -> Option<Failure> {
        let outcome = self
            .outcome()
            .filter(|outcome| !outcome.finish_reason().answered())?;
        let mut code = Code::SubagentFailed;
        let what = match (outcome.finish_reason(), &outcome.conclusion.error) {
            (FinishReason::Aborted, _) => {
                code = Code::Cancelled;
                "was cancelled".to_owned()
            }
            (FinishReason::MaxSteps, _) => {
                format!(
                    "used all {} of its steps (max_steps) without an answer",
                    outcome.steps
                )
            }
            (_, Some(error)) if is_of_a_remote(error) => {
                code = error.code;
                format!("failed: {}", error.message)
            }
            (_, Some(error)) => format!("failed: {error}"),
            (reason, None) => format!("ended with finish reason '{}'", reason.word()),
        };
        let TaskSpawned { agent, task_id, .. } = &self.spawned;
        Some(code.because(format!("Sub-agent '{agent}' (taskId '{task_id}') {what}")))
    }
}

/// Whether a task failed for a cause that somebody may since have mended.
fn is_a_fault_outside(error: &Failure) -> bool {
    matches!(
        error.code,
        Code::ProviderFailed
            | Code::ProviderKeyMissing
            | Code::ToolSourceFailed
            | Code::ExtensionFailed
            | Code::TaskUnclaimed
            | Code::TaskAbandoned
    )
}

fn is_of_a_remote(error: &Failure) -> bool {
    matches!(
        error.code,
        Code::RemoteUnauthorized | Code::RemoteRequestFailed
    )
}
