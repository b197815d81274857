//! Following a run through the public API, for the protocols that think in results and
//! interruptions.

use async_stream::try_stream;
use futures::Stream;
use retinue_mesh::{Api, call};
use retinue_proto::{
    Failure,
    api::{Event, Run, RunState, WatchRunRequest, event::Kind},
};

pub(crate) enum Progress {
    Event(Box<Event>),
    /// The run is paused, or is done and this is the last.
    Settled(Box<Run>),
}

/// What happens after `run` was read, until it is done.
pub(crate) fn after(api: Api, run: &Run) -> impl Stream<Item = Result<Progress, Failure>> + use<> {
    let (run_id, mut settled_at) = (run.id.clone(), run.last_event);
    try_stream! {
        let mut events = call(api.runs().watch_run(WatchRunRequest { run_id: run_id.clone(), after_event: settled_at })).await?;
        while let Some(event) = events.message().await?.and_then(|next| next.event) {
            // A run that is paused already has no new `run_paused` when one of its approvals comes
            // or goes.
            let may_have_settled = matches!(event.kind, Some(Kind::RunPaused(_) | Kind::ApprovalDecided(_) | Kind::ApprovalRequested(_)));
            match event.kind {
                Some(Kind::RunDone(run)) => yield Progress::Settled(run),
                _ if (1..=settled_at).contains(&event.number) => {}
                _ => yield Progress::Event(Box::new(event)),
            }
            if may_have_settled {
                let run = api.run(&run_id).await?;
                if run.state() == RunState::Paused && run.last_event > settled_at {
                    settled_at = run.last_event;
                    yield Progress::Settled(Box::new(run));
                }
            }
        }
    }
}

pub(crate) fn is_settled(run: &Run) -> bool {
    matches!(run.state(), RunState::Paused | RunState::Done)
}

/// An event as a line of progress, with the name of its agent.
pub(crate) fn line(event: &Event, lead: &str) -> Option<String> {
    let who = event.subagent.as_ref().map_or(lead, |place| &place.name);
    Some(format!("[{who}] {}", event.kind.as_ref()?.describe()?))
}
