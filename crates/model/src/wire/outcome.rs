//! Usage, and the ends of turns.

use retinue_proto::{api, mesh};

use super::{Malformed, all, non_empty, or_empty, required};
use crate::{
    Conclusion, Failure, FinishReason, Outcome, RunUsage, Spending, TaskEnded, TaskId, Usage,
};

impl From<Usage> for api::Usage {
    fn from(usage: Usage) -> Self {
        Self {
            input_tokens: usage.input_tokens,
            output_tokens: usage.output_tokens,
            cached_tokens: usage.cached_tokens,
            reasoning_tokens: usage.reasoning_tokens,
            model_calls: usage.model_calls,
            estimated_calls: usage.estimated_calls,
            cost_usd: usage.cost_usd,
            ..Self::default()
        }
    }
}

impl From<api::Usage> for Usage {
    fn from(usage: api::Usage) -> Self {
        Self {
            input_tokens: usage.input_tokens,
            output_tokens: usage.output_tokens,
            cached_tokens: usage.cached_tokens,
            reasoning_tokens: usage.reasoning_tokens,
            model_calls: usage.model_calls,
            estimated_calls: usage.estimated_calls,
            cost_usd: usage.cost_usd,
        }
    }
}

impl From<&RunUsage> for api::Usage {
    fn from(usage: &RunUsage) -> Self {
        let by_model = usage
            .by_model
            .iter()
            .map(|(model, used)| (model.clone(), (*used).into()));
        Self {
            by_model: by_model.collect(),
            delegated: Some(Box::new(usage.delegated.into())),
            ..usage.total.into()
        }
    }
}

impl From<api::Usage> for RunUsage {
    fn from(mut usage: api::Usage) -> Self {
        let by_model = std::mem::take(&mut usage.by_model);
        Self {
            by_model: by_model
                .into_iter()
                .map(|(model, used)| (model, used.into()))
                .collect(),
            delegated: usage
                .delegated
                .take()
                .map_or(Usage::ZERO, |used| (*used).into()),
            total: usage.into(),
        }
    }
}

impl From<Spending> for mesh::Spending {
    fn from(spending: Spending) -> Self {
        Self {
            agent: spending.agent,
            model: spending.model,
            usage: Some(spending.usage.into()),
            tokens: spending.tokens,
            usd: spending.usd,
        }
    }
}

impl TryFrom<mesh::Spending> for Spending {
    type Error = Malformed;

    fn try_from(spending: mesh::Spending) -> Result<Self, Malformed> {
        Ok(Self {
            agent: spending.agent,
            model: spending.model,
            usage: required(spending.usage, "a call's usage")?,
            tokens: spending.tokens,
            usd: spending.usd,
        })
    }
}

impl From<Conclusion> for mesh::Conclusion {
    fn from(conclusion: Conclusion) -> Self {
        Self {
            finish_reason: conclusion.finish_reason.into(),
            object_json: conclusion.object_json,
            error: conclusion.error.map(Into::into),
        }
    }
}

impl TryFrom<mesh::Conclusion> for Conclusion {
    type Error = Malformed;

    fn try_from(conclusion: mesh::Conclusion) -> Result<Self, Malformed> {
        let finish_reason = conclusion.finish_reason();
        if finish_reason == FinishReason::Error && conclusion.error.is_none() {
            return Err(Malformed("the error of a turn that failed"));
        }
        Ok(Self {
            finish_reason,
            object_json: conclusion.object_json,
            error: conclusion.error.map(Failure::from),
        })
    }
}

impl From<Outcome> for mesh::Outcome {
    fn from(outcome: Outcome) -> Self {
        Self {
            finish_reason: outcome.conclusion.finish_reason.into(),
            object_json: outcome.conclusion.object_json,
            error: outcome.conclusion.error.map(Into::into),
            text: outcome.text,
            steps: outcome.steps,
            usage: outcome.usage.map(Into::into),
            background_tasks: outcome.background_tasks,
            remote_session: or_empty(outcome.remote_session),
            files: all(outcome.files),
        }
    }
}

impl From<mesh::Outcome> for Outcome {
    fn from(outcome: mesh::Outcome) -> Self {
        Self {
            conclusion: Conclusion {
                finish_reason: outcome.finish_reason(),
                object_json: outcome.object_json,
                error: outcome.error.map(Failure::from),
            },
            text: outcome.text,
            steps: outcome.steps,
            usage: outcome.usage.map(Usage::from),
            background_tasks: outcome.background_tasks,
            remote_session: non_empty(outcome.remote_session),
            files: all(outcome.files),
        }
    }
}

impl From<TaskEnded> for mesh::TaskEnded {
    fn from(ended: TaskEnded) -> Self {
        Self {
            task_id: ended.task_id.into(),
            outcome: Some(ended.outcome.into()),
            length: ended.length,
            ended_at: ended.ended_at,
        }
    }
}

impl TryFrom<mesh::TaskEnded> for TaskEnded {
    type Error = Malformed;

    fn try_from(ended: mesh::TaskEnded) -> Result<Self, Malformed> {
        Ok(Self {
            task_id: TaskId::new(ended.task_id),
            outcome: required(ended.outcome, "a task's outcome")?,
            length: ended.length,
            ended_at: ended.ended_at,
        })
    }
}

impl From<Spending> for mesh::Estimate {
    fn from(estimate: Spending) -> Self {
        Self {
            agent: estimate.agent,
            model: estimate.model,
            usage: Some(estimate.usage.into()),
        }
    }
}

impl From<mesh::Estimate> for Spending {
    fn from(estimate: mesh::Estimate) -> Self {
        Self::as_reported(
            estimate.agent,
            estimate.model,
            estimate.usage.map_or(Usage::UNKNOWN, Usage::from),
        )
    }
}
