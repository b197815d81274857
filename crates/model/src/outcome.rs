//! How turns end.

use retinue_proto::api;

use crate::{Failure, File, FinishReason, Millis, TaskId, Usage};

/// Why an agent takes no more steps. Its background tasks may still have to stop.
#[derive(Clone, Debug, PartialEq)]
pub struct Conclusion {
    /// The reason.
    pub finish_reason: FinishReason,
    /// The validated answer, if there is an output schema.
    pub object_json: Option<String>,
    /// What went wrong. [`FinishReason::Error`] always has it.
    pub error: Option<Failure>,
}

/// How a turn ended.
#[derive(Clone, Debug, PartialEq)]
pub struct Outcome {
    /// Why.
    pub conclusion: Conclusion,
    /// The last text of the turn.
    pub text: String,
    /// Steps taken.
    pub steps: u32,
    /// Usage with that of its sub-agents; `None` if the agent loop did not end the turn.
    pub usage: Option<Usage>,
    /// Its background tasks, as clients see them.
    pub background_tasks: Vec<api::Task>,
    /// The session on the deployment that ran it, if it is remote.
    pub remote_session: Option<String>,
    /// The files that its answer names.
    pub files: Vec<File>,
}

/// A sub-agent has ended.
#[derive(Clone, Debug, PartialEq)]
pub struct TaskEnded {
    /// What its parent calls it.
    pub task_id: TaskId,
    /// How it ended.
    pub outcome: Outcome,
    /// How many records its conversation has.
    pub length: u32,
    /// When it ended.
    pub ended_at: Millis,
}

impl Conclusion {
    /// For a reason that needs no error.
    pub fn because(finish_reason: FinishReason) -> Self {
        Self {
            finish_reason,
            object_json: None,
            error: None,
        }
    }

    /// For a reason that an error explains.
    pub fn with_error(finish_reason: FinishReason, error: Failure) -> Self {
        Self {
            finish_reason,
            object_json: None,
            error: Some(error),
        }
    }

    /// The turn was cancelled.
    pub fn aborted() -> Self {
        Self::because(FinishReason::Aborted)
    }

    /// The turn failed.
    pub fn failed(error: Failure) -> Self {
        Self::with_error(FinishReason::Error, error)
    }
}

impl Outcome {
    /// Why the turn ended.
    pub fn finish_reason(&self) -> FinishReason {
        self.conclusion.finish_reason
    }

    /// The validated JSON if there is an output schema, or else the text.
    pub fn answer(&self) -> &str {
        self.conclusion.object_json.as_ref().unwrap_or(&self.text)
    }
}

impl From<Conclusion> for Outcome {
    /// For a turn of which nothing else is known.
    fn from(conclusion: Conclusion) -> Self {
        Self {
            conclusion,
            text: String::new(),
            steps: 0,
            usage: None,
            background_tasks: Vec::new(),
            remote_session: None,
            files: Vec::new(),
        }
    }
}
