//! `ListTasks`. A2A wants a total, and an order by last update, which runs are not indexed by. So
//! it looks at the newest.

use std::cmp::Reverse;

use a2a::{ListTasksRequest, ListTasksResponse, Task, TaskState};
use retinue_mesh::Api;
use retinue_proto::{
    Failure,
    api::{ListRunsRequest, Run, RunState},
};

use super::tasks;
use crate::api::checks::invalid;

const NEWEST: usize = 1000;

pub(super) async fn list(
    api: &Api,
    agent: String,
    request: ListTasksRequest,
) -> Result<ListTasksResponse, Failure> {
    let page_size = Some(request.page_size.unwrap_or(50)).filter(|size| (1..=100).contains(size));
    let page_size = page_size.ok_or_else(|| invalid("`pageSize` must be from 1 to 100"))?;
    let key = |run: &Run| Reverse(format!("{:015}_{}", tasks::updated_at(run), run.id));
    let after = request.page_token.filter(|token| !token.is_empty());
    if after.as_ref().is_some_and(|token| !token.contains("_run_")) {
        return Err(invalid(
            "`pageToken` must be the previous page's `nextPageToken`",
        ));
    }
    let wanted = request
        .status
        .filter(|state| *state != TaskState::Unspecified);
    let state = match &wanted {
        None => RunState::Unspecified,
        Some(TaskState::Submitted) => RunState::Queued,
        Some(TaskState::Working) => RunState::Running,
        Some(TaskState::InputRequired | TaskState::AuthRequired) => RunState::Paused,
        Some(_) => RunState::Done,
    };
    let filter = ListRunsRequest {
        agent,
        session_id: request.context_id.unwrap_or_default(),
        state: state.into(),

        ..Default::default()
    };
    let mut runs = api.list_runs(filter, NEWEST).await?.items;
    for run in runs.iter_mut().filter(|_| state == RunState::Paused) {
        *run = api.run(&run.id).await?;
    }
    let since = request
        .status_timestamp_after
        .map_or(0, |at| at.timestamp_millis());
    runs.retain(|run| {
        wanted
            .as_ref()
            .is_none_or(|wanted| *wanted == tasks::state(run))
            && tasks::updated_at(run) >= since
    });
    runs.sort_by_cached_key(key);

    let rest = &runs[after.map_or(0, |token| runs.partition_point(|run| key(run).0 >= token))..];
    let page = &rest[..rest.len().min(page_size as usize)];
    let with_artifacts = request.include_artifacts.unwrap_or(false);
    let mut tasks = Vec::new();
    for run in page {
        let is_enough =
            !with_artifacts && (run.state() != RunState::Paused || state == RunState::Paused);
        let task = if is_enough {
            tasks::task(run, 0)
        } else {
            tasks::task(&api.run(&run.id).await?, 0)
        };
        tasks.push(Task {
            artifacts: task.artifacts.filter(|_| with_artifacts),
            ..task
        });
    }
    let next_page_token = page
        .last()
        .filter(|_| page.len() < rest.len())
        .map(|last| key(last).0)
        .unwrap_or_default();
    Ok(ListTasksResponse {
        tasks,
        next_page_token,
        page_size,
        total_size: runs.len() as i32,
    })
}
