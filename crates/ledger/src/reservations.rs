//! Shares of a run's budget that are set aside for model calls under way.
//!
//! A call starts only while what is spent and reserved is under the limit. So a fan-out passes the
//! limit by one call, and by whatever its estimates were short. A task that must wait parks, and is
//! woken with its share.

use std::collections::BTreeSet;

use retinue_model::{BudgetShare, Commit, Cost, Next, TaskNumber, TaskState, Wait};

use crate::{Ledger, Result};

/// The shares of all tasks, kept up as they change so that no commit looks at every task.
#[derive(Clone, Debug, Default)]
pub(crate) struct Shares {
    holders: usize,
    held: Cost,
    waiting: BTreeSet<TaskNumber>,
}

impl Shares {
    pub fn add(&mut self, task: TaskNumber, share: Option<BudgetShare>) {
        match share {
            None => {}
            Some(BudgetShare::Wanted(_)) => {
                self.waiting.insert(task);
            }
            Some(BudgetShare::Held(cost)) => {
                self.holders += 1;
                self.held.tokens = self.held.tokens.saturating_add(cost.tokens);
                self.held.usd += cost.usd;
            }
        }
    }

    pub fn remove(&mut self, task: TaskNumber, share: Option<BudgetShare>) {
        self.waiting.remove(&task);
        if let Some(BudgetShare::Held(cost)) = share {
            self.holders -= 1;
            self.held.tokens = self.held.tokens.saturating_sub(cost.tokens);
            // Sums of floats leave a remainder.
            self.held.usd = if self.holders == 0 {
                0.0
            } else {
                self.held.usd - cost.usd
            };
        }
    }
}

impl Ledger {
    /// Forgets the task's last model call, if the commit accounts for it.
    pub(crate) fn close_model_call(&mut self, commit: &Commit) -> Result<()> {
        let number = commit.claim.task;
        let has_completed = commit
            .spending
            .iter()
            .any(|spending| spending.usage.model_calls > 0);
        if has_completed || commit.gives_up_claim() || commit.model_call.reservation.is_none() {
            self.tasks.set_share(number, None)?;
        }
        if !commit.spending.is_empty() || commit.model_call.if_abandoned.is_none() {
            self.tasks.edit(number)?.if_abandoned = None;
        }
        Ok(())
    }

    /// Lets the commit's model call go ahead, or parks its task. This comes last in a commit, since
    /// a task that has been stopped by then makes no call.
    pub(crate) fn open_model_call(&mut self, commit: &Commit) -> Result<()> {
        let number = commit.claim.task;
        if !matches!(commit.next, Next::Continue(_)) || self.lease_of(&commit.claim).is_none() {
            return Ok(());
        }
        if let Some(cost) = commit.model_call.reservation {
            let is_held = matches!(self.tasks.get(number)?.share, Some(BudgetShare::Held(_)));
            let is_next = self
                .tasks
                .shares()
                .waiting
                .first()
                .is_none_or(|first| *first == number);
            if !(is_held || (is_next && self.has_budget_left())) {
                self.tasks
                    .set_share(number, Some(BudgetShare::Wanted(cost)))?;
                self.park(number, &Wait::default())?;
                // With an unread signal it cannot park, and still must not make the call.
                if self.lease_of(&commit.claim).is_some() {
                    self.requeue(number)?;
                }
                return Ok(());
            }
            self.tasks
                .set_share(number, Some(BudgetShare::Held(cost)))?;
        }
        self.tasks
            .edit(number)?
            .if_abandoned
            .clone_from(&commit.model_call.if_abandoned);
        Ok(())
    }

    /// The task's holder is fenced out, so its call will never report what it used.
    pub(crate) fn abandon_model_call(&mut self, number: TaskNumber) -> Result<()> {
        self.tasks.set_share(number, None)?;
        let estimate = self.tasks.edit(number)?.if_abandoned.take();
        self.spend(number, estimate.map(|estimate| *estimate).as_slice());
        Ok(())
    }

    /// Oldest task first.
    pub(crate) fn grant_shares(&mut self) -> Result<()> {
        while let Some(&number) = self.tasks.shares().waiting.first()
            && self.has_budget_left()
        {
            let task = self.tasks.get(number)?;
            let is_parked = task.wait().is_some();
            self.tasks.set_share(
                number,
                task.share.map(|share| BudgetShare::Held(share.cost())),
            )?;
            if is_parked {
                self.tasks.set_state(number, TaskState::Runnable)?;
            }
        }
        Ok(())
    }

    fn has_budget_left(&self) -> bool {
        let limits = self.run.context.limits;
        let spent = self.run.spent;
        let held = self.tasks.shares().held;
        limits
            .max_tokens
            .is_none_or(|limit| spent.tokens.saturating_add(held.tokens) < limit)
            && limits
                .max_cost_usd
                .is_none_or(|limit| spent.usd + held.usd < limit)
    }
}

#[cfg(test)]
mod tests {
    use retinue_model::{Claim, ClaimStatus, Limits, OpenModelCall, Spending, Usage};

    use super::*;
    use crate::{Blame, Command, testing::*};

    fn spending(tokens: u64, usage: Usage) -> Spending {
        Spending {
            agent: "a".into(),
            model: "p/m".into(),
            usage,
            tokens,
            usd: 0.0,
        }
    }

    fn ask_model(run: &mut TestRun, claim: &Claim) -> ClaimStatus {
        run.commit(claim, |commit| {
            commit.model_call = OpenModelCall {
                reservation: Some(Cost {
                    tokens: 100,
                    usd: 0.0,
                }),
                if_abandoned: Some(Box::new(spending(
                    30,
                    Usage {
                        estimated_calls: 1,
                        ..Usage::ZERO
                    },
                ))),
            };
        })
    }

    /// Under a limit that one reservation fills, the first child has it and the second waits.
    fn two_children() -> (TestRun, Claim) {
        let mut run = TestRun::with_limits(Limits {
            max_tokens: Some(100),
            ..Limits::default()
        });
        let lead = run.claim(LEAD);
        run.commit(&lead, |commit| commit.spawns = vec![child("a"), child("b")]);
        run.park(&lead, &["a", "b"]);
        let first = run.claim(FIRST);
        let second = run.claim(SECOND);
        assert_eq!(ask_model(&mut run, &first), ClaimStatus::Held);
        assert_eq!(ask_model(&mut run, &second), ClaimStatus::Released);
        assert_eq!(run.runnable(), []);
        (run, first)
    }

    #[test]
    fn a_call_waits_for_the_budget_that_another_has_reserved() {
        let (mut run, first) = two_children();
        let used = spending(
            40,
            Usage {
                model_calls: 1,
                ..Usage::ZERO
            },
        );
        run.commit(&first, |commit| commit.spending.push(used));
        assert_eq!(run.runnable(), [SECOND]);
        assert_eq!(
            ask_model(&mut run, &first),
            ClaimStatus::Released,
            "the share is the second's"
        );
        let second = run.claim(SECOND);
        assert_eq!(ask_model(&mut run, &second), ClaimStatus::Held);
    }

    #[test]
    fn only_a_call_that_was_sent_is_charged_when_its_run_is_cancelled() {
        let (mut run, _) = two_children();
        run.apply(Command::Cancel);
        assert_eq!(run.ledger.run().spent.tokens, 30);
        assert_eq!(run.ledger.run().usage.delegated.estimated_calls, 1);
    }

    #[test]
    fn a_lost_lease_is_charged_and_frees_its_share() {
        let (mut run, claim) = two_children();
        run.apply(Command::ExpireLease {
            claim,
            last_commit: u32::MAX,
            blame: Blame::Store,
        });
        assert_eq!(run.ledger.run().spent.tokens, 30);
        assert_eq!(run.runnable(), [FIRST, SECOND]);
    }
}
