//! Getting a machine ready for a task: its team, and its conversation.

use std::sync::Arc;

use backon::Retryable;
use retinue_agent::{Conversation, Machine, Team};
use retinue_config::Problems;
use retinue_mesh::{Backoff, history};
use retinue_model::{Assignment, Code, Conclusion, Failure, LogRange, Prefix};

use crate::Shared;

pub(crate) async fn machine(
    runner: &Shared,
    mut assignment: Assignment,
) -> Result<Machine, Failure> {
    let team = match team(runner, &assignment) {
        Ok(team) => team,
        Err(problems) => {
            let failure = Code::ConfigInvalid.because(problems.to_string());
            assignment.stop.get_or_insert(Conclusion::failed(failure));
            runner.resources.team.clone()
        }
    };
    let conversation = conversation(runner, &assignment).await?;
    Ok(Machine::new(
        team,
        assignment,
        conversation,
        runner.resources.clock.now(),
    ))
}

/// A definition that a catalog supplied takes the place of a registered one with its name.
fn team(runner: &Shared, assignment: &Assignment) -> Result<Arc<Team>, Problems> {
    let supplied = &assignment.spec.supplied;
    let mut registered = assignment.run.registered.clone();
    registered.retain(|agent| supplied.iter().all(|other| other.name != agent.name));
    registered.extend_from_slice(supplied);
    runner.cache.team(&runner.resources.team, registered)
}

async fn conversation(runner: &Shared, assignment: &Assignment) -> Result<Conversation, Failure> {
    if assignment.length == 0 {
        return match assignment
            .opening
            .as_ref()
            .and_then(|opening| opening.base.as_ref())
        {
            Some(base) => read(runner, base).await,
            None => Ok(Conversation::default()),
        };
    }
    let conversation = assignment.spec.conversation.clone();
    let prefix = Prefix {
        conversation,
        length: assignment.length,
    };
    match runner.cache.take(&prefix) {
        Some(conversation) => Ok(conversation),
        None => read(runner, &prefix).await,
    }
}

async fn read(runner: &Shared, prefix: &Prefix) -> Result<Conversation, Failure> {
    let attempt = || async {
        let mut conversation = Conversation::default();
        let range = LogRange::Prefix(prefix.clone());
        history::read(&*runner.resources.store, range, |record| {
            conversation.replay(record)
        })
        .await?;
        Ok(conversation)
    };
    attempt
        .retry(Backoff::QUICK)
        .when(Failure::is_transient)
        .await
}
