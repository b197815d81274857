//! The usage and the one budget of a whole tree.
//!
//! A breach fences out the whole tree. `reservations.rs` keeps the calls in flight from passing the
//! limit by much.

use retinue_model::{
    Code, Conclusion, Failure, FinishReason, Millis, RunState, Spending, TaskNumber, Usage,
};

use crate::{Ledger, Result};

impl Ledger {
    pub(crate) fn spend(&mut self, task: TaskNumber, spending: &[Spending]) {
        for call in spending {
            self.book(task, call);
            let run = &mut self.run;
            let Spending {
                model,
                usage,
                tokens,
                usd,
                ..
            } = call;
            run.spent.tokens = run.spent.tokens.saturating_add(*tokens);
            run.spent.usd += usd;
            run.usage.total.add(usage);
            run.usage
                .by_model
                .entry(model.clone())
                .or_insert(Usage::ZERO)
                .add(usage);
            if task != TaskNumber::LEAD {
                run.usage.delegated.add(usage);
            }
        }
    }

    /// Notes a call for the usage that outlasts the run.
    fn book(&mut self, task: TaskNumber, call: &Spending) {
        let mut booked = call.clone();
        if booked.agent.is_empty()
            && let Some(task) = self.tasks.find(task)
        {
            booked.agent.clone_from(&task.spec.agent);
        }
        self.changes.spending.push(booked);
    }

    pub(crate) fn stop_at_cap(&mut self, failure: Failure, now: Millis) -> Result<()> {
        let reason = Conclusion::with_error(FinishReason::BudgetExceeded, failure);
        if let RunState::Queued(_) = self.run.state {
            self.finish(reason.into(), now);
            return Ok(());
        }
        self.stop_run(reason)
    }

    pub(crate) fn enforce_budget(&mut self, now: Millis) -> Result<()> {
        let Some(limit) = self.reached_limit(now) else {
            return Ok(());
        };
        let failure = Code::BudgetExceeded.because(format!("the run reached its limit of {limit}"));
        self.stop_run(Conclusion::with_error(
            FinishReason::BudgetExceeded,
            failure,
        ))
    }

    fn reached_limit(&self, now: Millis) -> Option<String> {
        let limits = self.run.context.limits;
        if let Some(tokens) = limits.max_tokens
            && self.run.spent.tokens >= tokens
        {
            return Some(format!("{tokens} tokens (max_tokens)"));
        }
        if let Some(usd) = limits.max_cost_usd
            && self.run.spent.usd >= usd
        {
            return Some(format!("${usd} (max_cost_usd)"));
        }
        let is_late = self.duration_deadline()? <= now;
        is_late.then(|| format!("{} ms (max_duration)", limits.max_duration_ms()))
    }

    /// When the run reaches its limit on time, if the clock keeps running.
    pub(crate) fn duration_deadline(&self) -> Option<Millis> {
        let limit = self.run.context.limits.max_duration_ms? as Millis;
        if self.tasks.find(TaskNumber::LEAD)?.stop.is_some() {
            return None;
        }
        Some(self.run.spent.clock_since? + limit - self.run.spent.millis)
    }

    pub(crate) fn start_clock(&mut self, now: Millis) {
        self.run.spent.clock_since.get_or_insert(now);
    }

    pub(crate) fn stop_clock(&mut self, now: Millis) {
        if let Some(since) = self.run.spent.clock_since.take() {
            self.run.spent.millis += (now - since).max(0);
        }
    }
}

#[cfg(test)]
mod tests {
    use retinue_model::{ClaimStatus, Limits};

    use super::*;
    use crate::testing::*;

    #[test]
    fn a_child_that_spends_the_budget_stops_the_whole_tree() {
        let mut run = TestRun::with_limits(Limits {
            max_tokens: Some(100),
            ..Limits::default()
        });
        let lead = run.claim(LEAD);
        run.commit(&lead, |commit| commit.spawns.push(child("a")));
        let spender = run.claim(FIRST);
        let spending = Spending {
            agent: "a".into(),
            model: "p/m".into(),
            usage: Usage::ZERO,
            tokens: 100,
            usd: 0.0,
        };

        let status = run.commit(&spender, |commit| commit.spending.push(spending));
        assert_eq!(status, ClaimStatus::Cancelled);
        assert_eq!(run.ledger.status(&lead), ClaimStatus::Cancelled);
        let stop = run.task(LEAD).stop.as_ref().unwrap();
        assert_eq!(stop.finish_reason, FinishReason::BudgetExceeded);
    }

    #[test]
    fn time_spent_waiting_for_people_is_free() {
        let limits = Limits {
            max_duration_ms: Some(100),
            ..Limits::default()
        };
        let mut run = TestRun::with_limits(limits);
        run.now = 30;
        run.ask_and_park(LEAD, ask("one"));
        assert_eq!(run.ledger.wake_at(), None);

        run.now = 5000;
        run.approve("one");
        assert_eq!(run.ledger.wake_at(), Some(5070));
    }
}
