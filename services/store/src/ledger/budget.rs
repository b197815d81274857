//! The usage and the one budget of a whole tree.
//!
//! Every model call follows a claim or a commit, and a breach fences out the whole tree. So only
//! calls that are already in flight can overshoot.

use retinue_proto::{
    Code,
    api::{FinishReason, Usage},
    mesh::{Conclusion, Spending},
    time::Millis,
};

use super::{LEAD, Ledger};

impl Ledger {
    pub(super) fn spend(&mut self, task: u32, spending: &[Spending]) {
        for Spending {
            model,
            usage,
            tokens,
            usd,
        } in spending
        {
            self.run.spent_tokens = self.run.spent_tokens.saturating_add(*tokens);
            self.run.spent_usd += usd;
            let (Some(total), Some(usage)) = (&mut self.run.usage, usage) else {
                continue;
            };
            total.add(usage);
            total
                .by_model
                .entry(model.clone())
                .or_insert_with(Usage::zero)
                .add(usage);
            if let Some(delegated) = total.delegated.as_mut().filter(|_| task != LEAD) {
                delegated.add(usage);
            }
        }
    }

    pub(super) fn enforce_budget(&mut self, now: Millis) {
        let Some(limits) = self.context().limits else {
            return;
        };
        let breach = if let Some(limit) = limits
            .max_tokens
            .filter(|limit| self.run.spent_tokens >= *limit)
        {
            format!("the run reached its limit of {limit} tokens (max_tokens)")
        } else if let Some(limit) = limits
            .max_cost_usd
            .filter(|limit| self.run.spent_usd >= *limit)
        {
            format!("the run reached its limit of ${limit} (max_cost_usd)")
        } else if self
            .duration_deadline()
            .is_some_and(|deadline| deadline <= now)
        {
            format!(
                "the run reached its limit of {} ms (max_duration)",
                limits.max_duration_ms()
            )
        } else {
            return;
        };
        let error = Some(Code::BudgetExceeded.because(breach).into());
        self.stop(
            LEAD,
            Conclusion {
                finish_reason: FinishReason::BudgetExceeded.into(),
                error,
                object_json: None,
            },
        );
    }

    pub(super) fn duration_deadline(&self) -> Option<Millis> {
        let limit = self.context().limits?.max_duration_ms?;
        self.tasks.get(&LEAD).filter(|lead| lead.stop.is_none())?;
        Some(self.run.clock_since? + limit as Millis - self.run.spent_ms)
    }

    /// Time is charged unless everything waits for people.
    pub(super) fn run_clock(&mut self, running: bool, now: Millis) {
        if running {
            self.run.clock_since.get_or_insert(now);
        } else if let Some(since) = self.run.clock_since.take() {
            self.run.spent_ms += (now - since).max(0);
        }
    }
}
