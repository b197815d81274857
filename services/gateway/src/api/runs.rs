//! `RunService`.

use std::time::Duration;

use futures::{StreamExt, TryStreamExt};

use retinue_config::Scope;
use retinue_mesh::{Subscription, call};
use retinue_model::{RunId, wire};
use retinue_proto::{
    Failure, WHOLE_EVENTS,
    api::{run_service_server::RunService, *},
    mesh::{self, LaunchRequest, LoadRunResponse, Subject, follow_response::Kind},
};
use tonic::{Request, Status, metadata::MetadataMap};

use super::{Answer, Streamed, checks, present, watch::REREAD_AFTER};
use crate::{
    Gateway,
    identity::{ActsFor, Identity, Reader},
    shutting_down,
};

/// How long a cancellation waits to report the run as done.
const CANCEL_PATIENCE: Duration = Duration::from_secs(5);
const MAX_TRACE_HEADER_BYTES: usize = 512;

/// The scopes that can find a run, each its own share of them.
pub(super) const READING: &[Scope] = &[Scope::Run, Scope::Inspect, Scope::Approve];

/// Checks a start and gives it an id, so that it can be followed before it exists.
fn admit(request: Request<impl wire::StartsRun>) -> Result<LaunchRequest, Failure> {
    let (metadata, extensions, message) = request.into_parts();
    let identity = Identity::of(&extensions, &[Scope::Run])?;
    let mut start = message.into_start();
    checks::start(&start)?;
    start.user = identity.user(start.user)?;
    Ok(LaunchRequest {
        start: Some(start),
        own_user: matches!(identity.acts_for, ActsFor::Itself),
        ..launch_request(&identity, &metadata)
    })
}

fn launch_request(identity: &Identity, metadata: &MetadataMap) -> LaunchRequest {
    let header = |name| {
        let text = metadata.get(name).and_then(|value| value.to_str().ok());
        wire::or_empty(text.filter(|text| text.len() <= MAX_TRACE_HEADER_BYTES))
    };
    LaunchRequest {
        run_id: RunId::generate().into(),
        caller: Some(identity.caller.clone()),
        rights: Some(identity.start_rights()),
        traceparent: header("traceparent"),
        tracestate: header("tracestate"),
        ..LaunchRequest::default()
    }
}

/// What is done to each event before this caller gets it.
fn event_preparation(metadata: &MetadataMap) -> fn(Event) -> Event {
    match metadata.get(WHOLE_EVENTS) {
        Some(value) if value == "true" => std::convert::identity,
        _ => Event::fitted,
    }
}

/// A run that was just started or found again.
pub(super) struct Launched {
    /// The run is the caller's own, so this needs no limit.
    pub reader: Reader,
    pub run: Run,
    pub news: Subscription,
    /// Whether the subscription is older than the run, and so has missed nothing.
    pub is_new: bool,
}

impl Gateway {
    pub(super) async fn launch(
        &self,
        request: LaunchRequest,
        subject: Subject,
    ) -> Result<Launched, Failure> {
        let run_id = request.run_id.clone();
        let tenant = present(request.caller.as_ref())?.tenant.clone();
        let news = self.0.feed.subscribe(subject, &run_id);
        let run = self.start(request).await?;
        let is_new = run.id == run_id;
        let news = if is_new {
            news
        } else {
            self.0.feed.subscribe(subject, &run.id)
        };
        Ok(Launched {
            reader: Reader {
                tenant,
                viewer: None,
            },
            run,
            news,
            is_new,
        })
    }

    pub(super) async fn load_run(
        &self,
        reader: &Reader,
        run_id: &str,
    ) -> Result<LoadRunResponse, Failure> {
        let Reader { tenant, viewer } = reader.clone();
        let request = mesh::LoadRunRequest {
            tenant,
            run_id: run_id.to_owned(),
            viewer,
            include_erased: false,
        };
        call(self.0.store.client().load_run(request)).await
    }

    pub(super) async fn read_run(&self, reader: &Reader, run_id: &str) -> Result<Run, Failure> {
        // Boxed, because callers wait a long time and seldom read.
        let loaded = Box::pin(self.load_run(reader, run_id)).await?;
        Ok(wire::required(loaded.run, "the run")?)
    }

    async fn read_run_with_messages(&self, reader: &Reader, run_id: &str) -> Result<Run, Failure> {
        let loaded = Box::pin(self.load_run(reader, run_id)).await?;
        let conversation = Box::pin(self.conversation_of(&loaded)).await?;
        let messages = if loaded.only_this_turn {
            conversation.messages_of_turn()
        } else {
            conversation.messages()
        };
        Ok(Run {
            messages,
            ..wire::required(loaded.run, "the run")?
        })
    }

    /// The run must belong to `owner`, unless that is empty.
    pub(super) async fn abort(
        &self,
        tenant: String,
        owner: String,
        run_id: &str,
    ) -> Result<Run, Failure> {
        let request = mesh::AbortRequest {
            tenant,
            owner,
            run_id: run_id.to_owned(),
        };
        present(call(self.0.orchestrator.client().abort(request)).await?.run)
    }

    /// Waits until the run is as wanted. An outage of the store only makes the wait
    /// longer.
    async fn wait_for(
        &self,
        is_wanted: fn(&Run) -> bool,
        reader: &Reader,
        mut run: Run,
        mut news: Subscription,
    ) -> Result<Run, Failure> {
        while !is_wanted(&run) {
            match self
                .0
                .closing
                .run_until_cancelled(news.next(REREAD_AFTER))
                .await
                .ok_or_else(shutting_down)?
            {
                Kind::Settled(settled) => run = *settled,
                _ => match self.read_run(reader, &run.id).await {
                    Ok(current) => run = current,
                    Err(failure) if failure.is_transient() => {}
                    Err(failure) => return Err(failure),
                },
            }
        }
        Ok(run)
    }
}

#[tonic::async_trait]
impl RunService for Gateway {
    type StreamRunStream = Streamed<StreamRunResponse>;
    type WatchRunStream = Streamed<WatchRunResponse>;
    type WatchRunsStream = Streamed<WatchRunsResponse>;

    async fn run(&self, request: Request<RunRequest>) -> Answer<RunResponse> {
        let with_messages = request.get_ref().include_messages;
        let Launched {
            reader,
            run,
            news,
            is_new,
        } = Box::pin(self.launch(admit(request)?, Subject::Result)).await?;
        let run = if is_new {
            run
        } else {
            self.read_run(&reader, &run.id).await?
        };
        let mut run = self.wait_for(Run::is_settled, &reader, run, news).await?;
        if with_messages {
            run.messages = self
                .read_run_with_messages(&reader, &run.id)
                .await?
                .messages;
        }
        Ok(RunResponse { run: Some(run) }.into())
    }

    async fn stream_run(
        &self,
        request: Request<StreamRunRequest>,
    ) -> Answer<Self::StreamRunStream> {
        let prepare = event_preparation(request.metadata());
        let events = self.watch_launched(self.launch(admit(request)?, Subject::Events).await?);
        Ok(events
            .map_ok(move |event| StreamRunResponse {
                event: Some(prepare(event)),
            })
            .map_err(Status::from)
            .boxed()
            .into())
    }

    async fn start_run(&self, request: Request<StartRunRequest>) -> Answer<StartRunResponse> {
        let run = self.start(admit(request)?).await?;
        Ok(StartRunResponse { run: Some(run) }.into())
    }

    async fn watch_run(&self, request: Request<WatchRunRequest>) -> Answer<Self::WatchRunStream> {
        let identity = Identity::of(request.extensions(), READING)?;
        let prepare = event_preparation(request.metadata());
        let WatchRunRequest {
            run_id,
            after_event,
        } = request.into_inner();
        let events = self
            .watch(
                identity.reader(),
                checks::id("run_id", run_id)?,
                after_event,
            )
            .await?;
        let events = identity.until_expiry(events);
        Ok(events
            .map_ok(move |event| WatchRunResponse {
                event: Some(prepare(event)),
            })
            .map_err(Status::from)
            .boxed()
            .into())
    }

    async fn watch_runs(
        &self,
        request: Request<WatchRunsRequest>,
    ) -> Answer<Self::WatchRunsStream> {
        let identity = Identity::of(request.extensions(), &[Scope::Run, Scope::Inspect])?;
        let mut filter = request.into_inner();
        filter.principal = identity.whose(filter.principal, &[Scope::Inspect])?;
        checks::optional_ids([("agent", &filter.agent)])?;
        checks::user(&filter.user)?;
        let changes = self.watch_all(identity.tenant(), filter).await?;
        Ok(identity
            .until_expiry(changes)
            .map_err(Status::from)
            .boxed()
            .into())
    }

    async fn get_run(&self, request: Request<GetRunRequest>) -> Answer<GetRunResponse> {
        let reader = Identity::of(request.extensions(), READING)?.reader();
        let GetRunRequest {
            run_id,
            include_messages,
        } = request.into_inner();
        let run_id = checks::id("run_id", run_id)?;
        let run = if include_messages {
            self.read_run_with_messages(&reader, &run_id).await?
        } else {
            self.read_run(&reader, &run_id).await?
        };
        Ok(GetRunResponse { run: Some(run) }.into())
    }

    async fn list_runs(&self, request: Request<ListRunsRequest>) -> Answer<ListRunsResponse> {
        let identity = Identity::of(request.extensions(), &[Scope::Run, Scope::Inspect])?;
        let tenant = identity.tenant();
        let mut filter = request.into_inner();
        filter.principal = identity.whose(filter.principal, &[Scope::Inspect])?;
        checks::optional_ids([
            ("agent", &filter.agent),
            ("session_id", &filter.session_id),
            ("page_token", &filter.page_token),
        ])?;
        checks::request_id(&filter.request_id)?;
        checks::user(&filter.user)?;
        checks::filter(&filter.metadata, filter.finish_reason)?;
        let found = call(self.0.store.client().find_runs(mesh::FindRunsRequest {
            tenant,
            filter: Some(filter),
        }))
        .await?;
        Ok(present(found.page)?.into())
    }

    async fn retry_run(&self, request: Request<RetryRunRequest>) -> Answer<RetryRunResponse> {
        let identity = Identity::of(request.extensions(), &[Scope::Run, Scope::Admin])?;
        let launch = launch_request(&identity, request.metadata());
        let run_id = checks::id("run_id", request.into_inner().run_id)?;
        let run = self.retry(&identity, run_id, launch).await?;
        Ok(RetryRunResponse { run: Some(run) }.into())
    }

    async fn cancel_run(&self, request: Request<CancelRunRequest>) -> Answer<CancelRunResponse> {
        let identity = Identity::of(request.extensions(), &[Scope::Run, Scope::Inspect])?;
        let reader = identity.reader();
        let owner = identity.whose(String::new(), &[Scope::Inspect])?;
        let run_id = checks::id("run_id", request.into_inner().run_id)?;
        let news = self.0.feed.subscribe(Subject::Result, &run_id);
        let stopping = self.abort(identity.tenant(), owner, &run_id).await?;
        let stopped = tokio::time::timeout(
            CANCEL_PATIENCE,
            self.wait_for(
                |run| run.state() == RunState::Done,
                &reader,
                stopping.clone(),
                news,
            ),
        )
        .await;
        Ok(CancelRunResponse {
            run: Some(stopped.ok().and_then(Result::ok).unwrap_or(stopping)),
        }
        .into())
    }
}
