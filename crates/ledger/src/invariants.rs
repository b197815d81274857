//! What holds between any two commands.

use std::collections::HashMap;

use retinue_model::{RunState, TaskNumber};

use crate::{Ledger, Result};

/// A full check after each command would make a large tree quadratic.
const MAX_TASKS_CHECKED: usize = 128;

/// A run is in a state that no sequence of valid commands leads to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BrokenInvariant {
    /// Something in the run names a task that it does not have.
    #[error("task {0} is missing")]
    MissingTask(TaskNumber),
    /// A task's count of its children is wrong.
    #[error("task {0} has another number of children than it says")]
    MiscountedChildren(TaskNumber),
    /// A task ended while a child of it was still at work.
    #[error("task {0} ended before its children")]
    EndedBeforeChildren(TaskNumber),
    /// A task was granted to a process while it was not runnable.
    #[error("task {0} was claimed while it was not runnable")]
    NotRunnable(TaskNumber),
    /// A run that is queued or done has tasks.
    #[error("a run that is not under way has tasks")]
    StrayTasks,
}

impl Ledger {
    /// Checks that the rows of the run fit together.
    pub fn check(&self) -> Result<()> {
        match self.run.state {
            RunState::Running | RunState::Paused => {
                self.tasks.get(TaskNumber::LEAD)?;
            }
            RunState::Queued(_) | RunState::Done { .. } if self.tasks.len() > 0 => {
                return Err(BrokenInvariant::StrayTasks);
            }
            RunState::Queued(_) | RunState::Done { .. } => {}
        }
        let mut children: HashMap<TaskNumber, u32> = HashMap::new();
        for parent in self.tasks.all().filter_map(|task| task.parent) {
            if self.tasks.get(parent)?.end().is_some() {
                return Err(BrokenInvariant::EndedBeforeChildren(parent));
            }
            *children.entry(parent).or_insert(0) += 1;
        }
        for task in self.tasks.all() {
            if task.children != children.get(&task.number).copied().unwrap_or(0) {
                return Err(BrokenInvariant::MiscountedChildren(task.number));
            }
        }
        for approval in self.pending.values() {
            self.tasks.get(approval.task)?;
        }
        Ok(())
    }

    pub(crate) fn check_in_debug_builds(&self) -> Result<()> {
        if cfg!(debug_assertions) && self.tasks.len() <= MAX_TASKS_CHECKED {
            self.check()?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use retinue_model::{Code, Next};

    use super::*;
    use crate::{Command, testing::*};

    #[test]
    fn a_task_that_ends_before_its_child_fails_the_run_loudly() {
        let mut run = TestRun::start();
        let lead = run.claim(LEAD);
        run.commit(&lead, |commit| commit.spawns.push(child("a")));

        let mut commit = run.next_commit(&lead);
        commit.next = Next::End(answer());
        let applied = run.ledger.apply(&Command::Commit(Box::new(commit)), 0);

        assert_eq!(
            applied.unwrap_err(),
            BrokenInvariant::EndedBeforeChildren(LEAD)
        );
        assert_eq!(run.conclusion().error.unwrap().code, Code::Internal);
        assert_eq!(run.ledger.check(), Ok(()));
    }

    #[test]
    fn rows_that_do_not_fit_together_are_found() {
        let mut run = TestRun::start();
        let lead = run.claim(LEAD);
        run.commit(&lead, |commit| commit.spawns.push(child("a")));

        let only = |number| {
            let task = run.ledger.task(number).cloned();
            Ledger::restore(run.ledger.run().clone(), task, []).check()
        };
        assert_eq!(only(LEAD), Err(BrokenInvariant::MiscountedChildren(LEAD)));
        assert_eq!(only(FIRST), Err(BrokenInvariant::MissingTask(LEAD)));
    }
}
