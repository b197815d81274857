//! The start and the end of a run, and its turn in a session.

use retinue_model::{
    BusyPolicy, Code, DeliveryKind, Entry, EntryKind, Failure, Imported, Millis, NewRun, Outcome,
    Prefix, Queue, Record, Run, RunContext, RunState, Task, TaskNumber, TaskSpec,
};
use retinue_proto::api::{self, event};

use crate::{Ledger, LogRow, caps, inheritance::inherit};

impl Ledger {
    /// A new run. `previous` is the latest run of its session, or else the one that it retries.
    pub fn open(new: &NewRun, previous: Option<&Run>, now: Millis) -> Result<Self, Failure> {
        if let Some(retried) = &new.context.retry_of
            && previous.map(Run::id) != Some(retried)
        {
            let cause = format!(
                "run {retried} is no longer the last of its conversation; send a new message"
            );
            return Err(Code::RunNotRetryable.because(cause));
        }
        let mut context = new.context.clone();
        context.created_at = now;
        inherit(&mut context, previous.map(|previous| &*previous.context))?;
        caps::keep_own(&mut context);
        if previous.is_some() && !new.history.is_empty() {
            return Err(Code::InvalidArgument.because(format!(
                "session {} has begun already; give `history` only with a new session",
                context.session_label()
            )));
        }
        let busy = previous.filter(|previous| !previous.is_final());
        if let Some(busy) = busy
            && new.if_busy == BusyPolicy::Unspecified
        {
            return Err(refuse_busy_session(busy));
        }
        let mut run = Run::queued(context, new.opening.clone(), new.format);
        if let Some(previous) = previous {
            run.turn = previous.turn + 1;
            run.previous = Some(previous.id().clone());
        }
        let mut ledger = Self::restore(run, [], []);
        ledger.announce(now);
        ledger.hold_files_of(&new.opening.message);
        if busy.is_none() {
            ledger.take_turn(previous, now);
        }
        if !new.history.is_empty() {
            let imported = Imported {
                run_id: new.context.id.clone(),
                messages: new.history.clone(),
            };
            ledger.add_to_conversation(EntryKind::Imported(imported), now);
        }
        Ok(ledger)
    }

    pub(crate) fn announce(&mut self, now: Millis) {
        let context = self.context();
        let start = api::RunStart {
            agent: context.agent.clone(),
            session_id: context.session_label().to_owned(),
            principal: context.caller.principal.to_string(),
        };
        self.notice(event::Kind::RunStart(start), None, now);
    }

    /// Writes an entry that gives no event, before the lead has been claimed.
    pub(crate) fn add_to_conversation(&mut self, kind: EntryKind, now: Millis) {
        let Some(prefix) = &mut self.run.conversation else {
            return;
        };
        let entries = vec![Entry { at: now, kind }];
        let conversation = prefix.conversation.clone();
        let position = prefix.length;
        prefix.length += 1;
        if let Ok(lead) = self.tasks.edit(TaskNumber::LEAD) {
            lead.length += 1;
        }
        self.hold_files_in(&entries);
        self.changes.log.push(LogRow {
            conversation,
            position,
            last_event: None,
            record: Record {
                first_event: self.run.last_event + 1,
                subagent: None,
                entries,
                notices: Vec::new(),
            },
        });
    }

    /// A run that was cancelled while queued takes its turn too, only to pass the conversation on.
    pub(crate) fn take_turn(&mut self, previous: Option<&Run>, now: Millis) {
        if !self.run.awaits_turn() {
            return;
        }
        let inherited = previous.and_then(|previous| previous.conversation.clone());
        let prefix = inherited.unwrap_or_else(|| Prefix {
            conversation: self.run.id().lead_conversation(),
            length: 0,
        });
        self.run.conversation = Some(prefix.clone());
        if let Some(previous) = previous {
            self.run.format = self.run.format.max(previous.format);
            self.run.workspace.size = previous.workspace.size;
        }
        let RunState::Queued(opening) = &mut self.run.state else {
            return;
        };
        let opening = std::mem::take(opening);
        let context = &self.run.context;
        let spec = TaskSpec::lead(
            context.agent.clone(),
            lead_queue(context),
            prefix.conversation,
        );
        self.tasks.insert(Task::new(
            TaskNumber::LEAD,
            None,
            spec,
            opening,
            prefix.length,
        ));
        self.run.state = RunState::Running;
        self.run.spent.clock_since = Some(now);
    }

    pub(crate) fn finish(&mut self, outcome: Outcome, now: Millis) {
        // The run's own total is the one that clients see.
        let outcome = Box::new(Outcome {
            usage: None,
            ..outcome
        });
        self.run.state = RunState::Done { outcome, at: now };
        self.notice(event::Kind::RunDone(Box::default()), None, now);
        self.changes.came_to_rest = true;
        let context = self.run.context.clone();
        for webhook in &context.run_webhooks {
            self.deliver(
                DeliveryKind::RunEnd {
                    webhook: webhook.clone(),
                },
                now,
            );
        }
    }
}

fn lead_queue(context: &RunContext) -> Queue {
    if context
        .registered
        .iter()
        .any(|agent| agent.name == context.agent)
    {
        Queue::registered_leads()
    } else {
        Queue::leads(&context.agent)
    }
}

/// The error for a start in the session that `busy` has.
pub fn refuse_busy_session(busy: &Run) -> Failure {
    let run_id = busy.id();
    let otherwise = "cancel it, or set if_busy to queue or interrupt";
    if busy.state == RunState::Paused {
        Code::SessionAwaitingApproval.because(format!(
            "the session's run {run_id} is paused; decide its approvals, {otherwise}"
        ))
    } else {
        Code::SessionBusy.because(format!(
            "the session is busy with run {run_id}; wait for it, {otherwise}"
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Command, testing::*};

    #[test]
    fn a_busy_session_refuses_a_start_unless_it_may_queue() {
        let first = TestRun::start();
        let refused = Ledger::open(&new_run(), Some(first.ledger.run()), 0);
        assert_eq!(refused.unwrap_err().code, Code::SessionBusy);

        let patient = NewRun {
            if_busy: BusyPolicy::Queue,
            ..new_run()
        };
        let queued = Ledger::open(&patient, Some(first.ledger.run()), 0).unwrap();
        assert!(queued.run().awaits_turn() && queued.runnable().next().is_none());
    }

    #[test]
    fn a_run_that_is_cancelled_while_queued_passes_the_conversation_on() {
        let mut first = TestRun::start();
        let patient = NewRun {
            if_busy: BusyPolicy::Queue,
            ..new_run()
        };
        let mut second = Ledger::open(&patient, Some(first.ledger.run()), 0).unwrap();
        second.apply(&Command::Cancel, 1).unwrap();
        assert!(second.run().is_done() && !second.run().is_final());

        let lead = first.claim(LEAD);
        first.commit(&lead, |commit| commit.entries.push(reply()));
        first.end(&lead);
        let previous = Box::new(first.ledger.run().clone());
        second.apply(&Command::TakeTurn { previous }, 2).unwrap();

        assert!(second.run().is_final() && second.runnable().next().is_none());
        assert_eq!(second.run().conversation.as_ref().unwrap().length, 1);
    }
}
