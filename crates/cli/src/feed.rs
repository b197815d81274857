//! `retinue runs feed`.

use std::{io, process::ExitCode};

use retinue_mesh::{Api, call};
use retinue_model::wire::or_empty;
use retinue_proto::{
    Failure,
    api::{RunChangeKind, WatchRunsRequest, WatchRunsResponse},
};

use crate::{
    args::{Feed, Target},
    follow,
    listing::word,
    serve::Signals,
    terminal::{self, one_line},
};

pub async fn follow(
    api: &Api,
    target: &Target,
    args: Feed,
    json: bool,
) -> anyhow::Result<ExitCode> {
    anyhow::ensure!(
        target.server.is_some() || target.engine.database.sqlite_file().is_none(),
        "no run can change while this command has the SQLite file; start `retinue serve` and give \
         --server URL"
    );
    let request = WatchRunsRequest {
        cursor: or_empty(args.cursor),
        principal: args.whose.principal(),
        agent: or_empty(args.agent),
        user: args.of_user.user(),
    };
    let mut signals = Signals::listen()?;
    tokio::select! {
        failed = keep_printing(api, request, json) => failed,
        () = signals.next() => Ok(follow::INTERRUPTED.into()),
    }
}

async fn keep_printing(
    api: &Api,
    mut request: WatchRunsRequest,
    json: bool,
) -> anyhow::Result<ExitCode> {
    let mut responses = call(api.runs().watch_runs(request.clone())).await?;
    loop {
        match responses.message().await.map_err(Failure::from) {
            Ok(Some(response)) => {
                print(&response, json)?;
                request.cursor = response.cursor;
            }
            Err(failure) if !failure.is_transient() => return Err(failure.into()),
            _ => {
                let resume = async || call(api.runs().watch_runs(request.clone())).await;
                responses = follow::reconnect(resume).await?;
            }
        }
    }
}

fn print(response: &WatchRunsResponse, json: bool) -> io::Result<()> {
    if json {
        return terminal::print_json(response);
    }
    let Some(change) = &response.change else {
        return Ok(());
    };
    let Some(run) = &change.run else {
        return Ok(());
    };
    let what = match change.kind() {
        RunChangeKind::Done if !change.deleted => format!("done ({})", run.finish_reason().word()),
        kind => word(kind.as_str_name()),
    };
    let cells = [&response.cursor, &run.id, &run.agent, &what, &run.principal];
    terminal::print(&one_line(&cells.map(String::as_str).join(" | "), 240))
}
