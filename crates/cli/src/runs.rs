//! `retinue runs`.

use std::{io, process::ExitCode};

use retinue_mesh::Api;
use retinue_proto::{
    LOCAL_PRINCIPAL,
    api::{ListRunsRequest, Run, RunState, Usage},
};

use crate::{
    args::Target,
    args::{Group, RunsAction},
    ask::Keyboard,
    connect::{Need, ensure_runnable, with_api},
    feed, files,
    follow::{self, Follower, Stance},
    listing::{self, age, word},
    terminal,
};

pub async fn run(
    Group { action, target }: Group<RunsAction>,
    json: bool,
) -> anyhow::Result<ExitCode> {
    let need = if matches!(
        action,
        RunsAction::List { .. } | RunsAction::Show { .. } | RunsAction::Feed(_)
    ) {
        Need::Reading
    } else {
        Need::Resuming
    };
    with_api(&target, need, async |api| {
        match action {
            RunsAction::List {
                agent,
                state,
                session,
                filter,
                of_user,
                whose,
                limit,
            } => {
                let state = state.map_or(RunState::Unspecified, RunState::from).into();
                let filter = ListRunsRequest {
                    agent: agent.unwrap_or_default(),
                    session_id: session.unwrap_or_default(),
                    state,
                    principal: whose.principal(),
                    user: of_user.user(),
                    ..filter.request()
                };
                let runs = api.list_runs(filter, limit.limit.get()).await?;
                listing::table(
                    runs,
                    json,
                    [
                        "RUN",
                        "AGENT",
                        "STATE",
                        "STARTED",
                        "TOKENS",
                        "PRINCIPAL",
                        "USER",
                        "SESSION",
                    ],
                    |run| {
                        let tokens = run
                            .usage
                            .as_ref()
                            .and_then(|usage| usage.total_tokens())
                            .map_or("?".to_owned(), |tokens| tokens.to_string());
                        [
                            run.id.clone(),
                            run.agent.clone(),
                            state_of(run),
                            age(run.created_at),
                            tokens,
                            run.principal.clone(),
                            run.user.clone(),
                            run.session_id.clone(),
                        ]
                    },
                )?;
            }
            RunsAction::Show { id } => show(&api.run(&id).await?, json)?,
            RunsAction::Feed(args) => return feed::follow(&api, &target, args, json).await,
            RunsAction::Cancel { id } => show(&api.cancel(&id).await?, json)?,
            RunsAction::Retry { id } => {
                let principal = api.run(&id).await?.principal;
                anyhow::ensure!(
                    principal == LOCAL_PRINCIPAL || target.server.is_some(),
                    "`{}` started this run, so only a server takes it further; give --server URL",
                    terminal::one_line(&principal, 64)
                );
                let follower = Follower::new(&api, Stance::Owner(Keyboard::Stdin))?;
                let run = follower.join(api.retry(&id).await?.id).await?;
                return follow::report(&run, &target, json);
            }
            RunsAction::Watch { id } => {
                ensure_watchable(&api, &target, &id).await?;
                let run = Follower::new(&api, Stance::Onlooker { json })?
                    .join(id)
                    .await?;
                // With `json`, the last event that was printed has the answer.
                if json {
                    return Ok(follow::explain(&run, &target));
                }
                return follow::report(&run, &target, json);
            }
        }
        Ok(ExitCode::SUCCESS)
    })
    .await
}

/// This process resumes only the operator's own runs, and on SQLite no other process can be working
/// on the rest.
async fn ensure_watchable(api: &Api, target: &Target, run_id: &str) -> anyhow::Result<()> {
    let run = api.run(run_id).await?;
    if run.principal == LOCAL_PRINCIPAL {
        return ensure_runnable(api, target, run_id).await;
    }
    if target.server.is_some() || matches!(run.state(), RunState::Done | RunState::Paused) {
        return Ok(());
    }
    let cause = format!(
        "`{}` started this run, so only a server takes it further",
        terminal::one_line(&run.principal, 64)
    );
    anyhow::ensure!(
        target.engine.database.sqlite_file().is_none(),
        "{cause}; start `retinue serve` and give --server URL"
    );
    terminal::note(&cause);
    Ok(())
}

fn state_of(run: &Run) -> String {
    match run.state() {
        RunState::Done => format!("done ({})", run.finish_reason().word()),
        state => word(state.as_str_name()),
    }
}

fn show(run: &Run, json: bool) -> io::Result<()> {
    if json {
        return terminal::print_json(run);
    }
    let handed_to = if run.agent_name == run.agent {
        String::new()
    } else {
        format!(", then {}", run.agent_name)
    };
    let pending = run
        .pending_approvals
        .iter()
        .map(|approval| format!("{} {}", approval.id, approval.tool_name));
    let outages = run.waits.iter().map(|wait| match &wait.subagent {
        Some(place) => format!("{} ({} {})", wait.describe(), place.name, place.task_id),
        None => wait.describe(),
    });
    let metadata: Vec<_> = run
        .metadata
        .iter()
        .map(|(key, value)| format!("{key}={value}"))
        .collect();
    listing::fields([
        ("Run", run.id.clone()),
        ("Agent", format!("{}{handed_to}", run.agent)),
        ("State", state_of(run)),
        ("Principal", run.principal.clone()),
        ("User", run.user.clone()),
        ("Metadata", metadata.join("\n")),
        ("Session", run.session_id.clone()),
        ("Retry of", run.retry_of.clone()),
        ("Fork of", run.forked_from.clone()),
        ("Started", age(run.created_at)),
        (
            "Usage",
            run.usage.as_ref().map(Usage::describe).unwrap_or_default(),
        ),
        ("Trace", run.trace_id.clone()),
        (
            "Waits for",
            pending.chain(outages).collect::<Vec<_>>().join("\n"),
        ),
        (
            "Error",
            run.error
                .as_ref()
                .map(|_| run.describe_failure())
                .unwrap_or_default(),
        ),
        ("Answer", run.answer().to_owned()),
        ("Files", files::describe(&run.files)),
    ])
}
