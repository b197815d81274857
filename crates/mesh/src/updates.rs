//! Following a run through the public API. This is the one place that works out when it has paused.
//!
//! An event cannot say so alone: `run_paused` may be of a pause that is long over, and a run that
//! stays paused has no new one when an approval comes or goes. So the run is read after those
//! events, and its pause is reported once the events have caught up with what was read.

use std::time::Duration;

use futures::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use retinue_proto::{
    Failure,
    api::{Event, Run, RunState, StreamRunRequest, WatchRunRequest, event::Kind},
};
use tokio::time::timeout;

use crate::{Api, call};

/// How soon the run is read again after a transient failure.
const REREAD_AFTER: Duration = Duration::from_millis(250);

/// What happens in a run.
pub enum Update {
    /// The next event.
    Event(Box<Event>),
    /// The run is paused or done, and all its events so far have been given.
    Settled(Box<Run>),
}

/// It goes on through pauses. It ends after the run has, or where the caller may read no further.
pub type Updates = BoxStream<'static, Result<Update, Failure>>;

type Events = BoxStream<'static, Result<Event, Failure>>;

struct Follower {
    api: Api,
    events: Events,
    run_id: String,
    /// The number of the last stored event that was given.
    cursor: u32,
    /// The run's last event when it was last read. Events up to there say nothing new of its state.
    read_at: u32,
    state: State,
}

enum State {
    /// The run must be read.
    Unknown,
    /// Until the next `run_paused`.
    AtWork,
    /// To be reported when the events have caught up.
    Settled(Box<Run>),
    /// Its pause has been reported.
    Paused,
    /// Its end has been reported.
    Done,
}

impl Api {
    /// Starts a run and follows it.
    pub async fn start_and_follow(&self, request: StreamRunRequest) -> Result<Updates, Failure> {
        let events = call(self.runs().stream_run(request)).await?;
        let events = events
            .try_filter_map(async |next| Ok(next.event))
            .err_into()
            .boxed();
        Ok(self.follower(events, String::new(), 0, State::AtWork))
    }

    /// Follows a run from after an event. A pause that it is in now is reported too.
    pub async fn follow(&self, run_id: &str, after_event: u32) -> Result<Updates, Failure> {
        let events = self.watch(run_id, after_event).await?;
        Ok(self.follower(events, run_id.to_owned(), after_event, State::Unknown))
    }

    /// What happens after `run` was read.
    pub async fn follow_from(&self, run: &Run) -> Result<Updates, Failure> {
        let events = self.watch(&run.id, run.last_event).await?;
        let state = if run.state() == RunState::Paused {
            State::Paused
        } else {
            State::AtWork
        };
        Ok(self.follower(events, run.id.clone(), run.last_event, state))
    }

    async fn watch(&self, run_id: &str, after_event: u32) -> Result<Events, Failure> {
        let request = WatchRunRequest {
            run_id: run_id.to_owned(),
            after_event,
        };
        let events = call(self.runs().watch_run(request)).await?;
        Ok(events
            .try_filter_map(async |next| Ok(next.event))
            .err_into()
            .boxed())
    }

    fn follower(&self, events: Events, run_id: String, cursor: u32, state: State) -> Updates {
        let follower = Follower {
            api: self.clone(),
            events,
            run_id,
            cursor,
            read_at: 0,
            state,
        };
        let step = async |mut follower: Box<Follower>| {
            Ok(follower.next().await?.map(|update| (update, follower)))
        };
        stream::try_unfold(Box::new(follower), step).boxed()
    }
}

impl Follower {
    async fn next(&mut self) -> Result<Option<Update>, Failure> {
        let event = loop {
            if let State::Unknown = self.state {
                self.read().await?;
            }
            if let Some(run) = self.take_settled() {
                return Ok(Some(Update::Settled(run)));
            }
            match self.state {
                State::Done => return Ok(None),
                // An outage is waited out for as long as the stream of events lasts.
                State::Unknown => match timeout(REREAD_AFTER, self.events.try_next()).await {
                    Ok(event) => break event?,
                    Err(_) => continue,
                },
                _ => break self.events.try_next().await?,
            }
        };
        Ok(event.map(|event| {
            self.note(&event);
            Update::Event(Box::new(event))
        }))
    }

    async fn read(&mut self) -> Result<(), Failure> {
        let run = match self.api.run(&self.run_id).await {
            Err(failure) if failure.is_transient() => return Ok(()),
            outcome => outcome?,
        };
        self.read_at = run.last_event;
        self.state = if run.is_settled() {
            State::Settled(Box::new(run))
        } else {
            State::AtWork
        };
        Ok(())
    }

    fn take_settled(&mut self) -> Option<Box<Run>> {
        let reported = match &self.state {
            State::Settled(run) if self.cursor < run.last_event => return None,
            State::Settled(run) if run.state() == RunState::Done => State::Done,
            State::Settled(_) => State::Paused,
            _ => return None,
        };
        match std::mem::replace(&mut self.state, reported) {
            State::Settled(run) => Some(run),
            _ => None,
        }
    }

    fn note(&mut self, event: &Event) {
        self.cursor = self.cursor.max(event.number);
        if self.run_id.is_empty() {
            self.run_id.clone_from(&event.run_id);
        }
        if event.number <= self.read_at {
            return;
        }
        self.state = match (&event.kind, &self.state) {
            (Some(Kind::RunDone(run)), _) => State::Settled(run.clone()),
            (Some(Kind::RunResumed(_)), _) => State::AtWork,
            (Some(Kind::RunPaused(_)), _) => State::Unknown,
            (Some(Kind::ApprovalRequested(_) | Kind::ApprovalDecided(_)), State::Paused) => {
                State::Unknown
            }
            _ => return,
        };
    }
}

#[cfg(test)]
mod tests {
    use retinue_proto::api::{RunPaused, RunResumed};

    use super::*;
    use crate::{Trust, connect};

    fn follower(state: State, read_at: u32) -> Follower {
        let api = Api::new(connect("http://127.0.0.1:9", &Trust::default()).unwrap());
        let events = stream::empty().boxed();
        Follower {
            api,
            events,
            run_id: "run".to_owned(),
            cursor: 0,
            read_at,
            state,
        }
    }

    fn event(number: u32, kind: Kind) -> Event {
        Event {
            number,
            kind: Some(kind),
            ..Event::default()
        }
    }

    #[tokio::test]
    async fn a_pause_is_reported_once_and_only_when_its_events_have_come() {
        let run = Run {
            state: RunState::Paused.into(),
            last_event: 3,
            ..Run::default()
        };
        let mut follower = follower(State::Settled(Box::new(run)), 3);
        follower.note(&event(1, Kind::RunPaused(RunPaused::default())));
        follower.note(&event(2, Kind::RunResumed(RunResumed {})));
        assert!(follower.take_settled().is_none());
        follower.note(&event(3, Kind::RunPaused(RunPaused::default())));
        assert!(follower.take_settled().is_some());
        assert!(follower.take_settled().is_none());
    }

    #[tokio::test]
    async fn a_decision_has_the_run_read_again_only_while_it_is_paused() {
        let decided = event(1, Kind::ApprovalDecided(Box::default()));
        let mut paused = follower(State::Paused, 0);
        paused.note(&decided);
        assert!(matches!(paused.state, State::Unknown));
        let mut at_work = follower(State::AtWork, 0);
        at_work.note(&decided);
        assert!(matches!(at_work.state, State::AtWork));
    }
}
