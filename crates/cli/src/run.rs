//! `retinue run`: one run, in this process or on a server, through the public API either way.

use std::{path::Path, process::ExitCode, time::Duration};

use anyhow::{anyhow, bail, ensure};
use futures::{StreamExt, TryStreamExt, stream::BoxStream};
use retinue_mesh::{Channel, telemetry};
use retinue_proto::{
    Code, Failure,
    api::{
        CancelRunRequest, Event, FinishReason, GetRunRequest, Image, Run, RunState, StreamRunRequest, WatchRunRequest,
        approval_service_client::ApprovalServiceClient, event::Kind, image::Source,
        run_service_client::RunServiceClient,
    },
    json,
};
use tokio::time::Instant;

use crate::{
    args, ask,
    serve::Signals,
    services::{Running, script_notice},
    terminal::{self, note, printable},
    tree::Tree,
};

const PAUSED: u8 = 3;
const CANCELLED: u8 = 130;
const REDRAW: Duration = Duration::from_millis(80);

/// How long a server may be away before the run is left to go on unwatched.
const RECONNECT_PATIENCE: Duration = Duration::from_secs(30);

type Events = BoxStream<'static, Result<Event, Failure>>;

pub async fn run(args: args::Run) -> anyhow::Result<ExitCode> {
    let signals = Signals::listen()?;
    if let Some(server) = &args.server {
        ensure!(
            args.source.model.is_none(),
            "--model cannot change the agents of a server; give it to `retinue serve`"
        );
        let key = std::env::var("RETINUE_API_KEY").ok().map(|key| key.trim().into());
        let origin = server.origin().ascii_serialization();
        let channel = retinue_mesh::connect(&origin, &args.authority.with_token(key)?)
            .map_err(|error| anyhow!("cannot use {origin}: {error}"))?;
        return Client::new(channel, signals).run(&args).await.map_err(|error| match error.downcast_ref::<Failure>() {
            Some(failure) if failure.is_transient() => {
                anyhow!("cannot use the server at {origin}: {}", failure.message)
            }
            Some(failure) if failure.code == Code::Unauthenticated => {
                anyhow!("{origin} wants a valid API key; put one in RETINUE_API_KEY")
            }
            _ => error,
        });
    }
    let config = args.source.load()?;
    let tracing = telemetry::init("retinue", telemetry::Logs { level: tracing::Level::WARN, json: false })
        .map_err(|cause| anyhow!(cause))?;
    script_notice(config.reachable(&args.agent)).inspect(|notice| note(notice));
    let mut running = Running::default();
    let gateway = running.embed(config, &args.engine, tracing.clone()).await?;
    let outcome = Client::new(gateway.into_channel(), signals).run(&args).await;
    let mut signals = Signals::listen()?;
    tokio::select! {
        () = running.shut_down() => {}
        () = signals.next() => {}
    }
    futures::future::OptionFuture::from(tracing.map(telemetry::Tracing::shut_down)).await;
    outcome
}

struct Client {
    runs: RunServiceClient<Channel>,
    approvals: ApprovalServiceClient<Channel>,
    signals: Signals,
    tree: Tree,
    run_id: String,
    last_event: u32,
    cancelled: bool,
}

impl Client {
    fn new(channel: Channel, signals: Signals) -> Self {
        Self {
            runs: RunServiceClient::new(channel.clone()).max_decoding_message_size(usize::MAX),
            approvals: ApprovalServiceClient::new(channel),
            signals,
            tree: Tree::new(),
            run_id: String::new(),
            last_event: 0,
            cancelled: false,
        }
    }

    async fn run(mut self, args: &args::Run) -> anyhow::Result<ExitCode> {
        let (agent, input, session_id) =
            (args.agent.clone(), args.prompt.clone(), args.session.clone().unwrap_or_default());
        let images = args.image.iter().map(|path| read_image(path)).collect::<Result<_, _>>()?;
        let started = self
            .runs
            .stream_run(StreamRunRequest { agent, input, session_id, images, ..StreamRunRequest::default() })
            .await;
        let events = started.map_err(Failure::from)?.into_inner().map_ok(|next| next.event.unwrap_or_default());
        let run = self.follow(events.err_into().boxed()).await?;
        report(&run, args.json)
    }

    /// Returns the run once it is done, or paused with nobody here to decide.
    async fn follow(&mut self, mut events: Events) -> anyhow::Result<Run> {
        let mut redraw = tokio::time::interval(REDRAW);
        let mut may_be_paused = false;
        loop {
            tokio::select! {
                biased;
                () = self.signals.next(), if !self.run_id.is_empty() => self.cancel().await?,
                _ = redraw.tick() => self.tree.draw(),
                next = events.next() => {
                    let event = match next {
                        Some(Ok(event)) => event,
                        Some(Err(failure)) if !failure.is_transient() || self.run_id.is_empty() => return Err(failure.into()),
                        _ => {
                            events = self.reconnect().await?;
                            continue;
                        }
                    };
                    self.tree.take(&event);
                    (self.run_id, self.last_event) = (event.run_id, self.last_event.max(event.number));
                    match event.kind {
                        Some(Kind::RunDone(run)) => {
                            self.tree.leave();
                            return Ok(*run);
                        }
                        // Deciding for a task that the lead is not waiting for leaves the run paused.
                        Some(Kind::RunPaused(_) | Kind::ApprovalDecided(_)) => may_be_paused = true,
                        _ => {}
                    }
                }
                () = tokio::time::sleep(REDRAW / 4), if may_be_paused && !self.cancelled => {
                    may_be_paused = false;
                    if let Some(run) = self.ask_for_decisions().await? {
                        return Ok(run);
                    }
                }
            }
        }
    }

    /// Returns the run if it must stay paused.
    async fn ask_for_decisions(&mut self) -> anyhow::Result<Option<Run>> {
        let request = GetRunRequest { run_id: self.run_id.clone(), include_messages: false };
        let run = self.runs.get_run(request).await.map_err(Failure::from)?.into_inner().run.unwrap_or_default();
        if run.state() != RunState::Paused {
            return Ok(None);
        }
        self.tree.leave();
        for approval in &run.pending_approvals {
            loop {
                let decision = tokio::select! {
                    decision = ask::decision(approval) => decision,
                    () = self.signals.next() => return self.cancel().await.map(|()| None),
                };
                let Some(decision) = decision else { return Ok(Some(run.clone())) };
                let Err(failure) = self.approvals.decide_approval(decision).await.map_err(Failure::from) else { break };
                note(&printable(&failure.message));
                match failure.code {
                    Code::InvalidArgument => {}
                    Code::ApprovalAlreadyDecided => break,
                    _ => return Ok(Some(run.clone())),
                }
            }
        }
        Ok(None)
    }

    async fn cancel(&mut self) -> anyhow::Result<()> {
        if std::mem::replace(&mut self.cancelled, true) {
            bail!("interrupted again; run {} is cancelled and ends by itself", self.run_id);
        }
        self.runs.cancel_run(CancelRunRequest { run_id: self.run_id.clone() }).await.map_err(Failure::from)?;
        Ok(())
    }

    async fn reconnect(&mut self) -> anyhow::Result<Events> {
        let give_up = Instant::now() + RECONNECT_PATIENCE;
        loop {
            let request = WatchRunRequest { run_id: self.run_id.clone(), after_event: self.last_event };
            let failure = match self.runs.watch_run(request).await.map_err(Failure::from) {
                Ok(events) => {
                    return Ok(events.into_inner().map_ok(|next| next.event.unwrap_or_default()).err_into().boxed());
                }
                Err(failure) => failure,
            };
            let interrupted = tokio::time::timeout(Duration::from_millis(250), self.signals.next()).await.is_ok();
            if interrupted || !failure.is_transient() || Instant::now() > give_up {
                bail!("lost the server ({}); run {} goes on there", failure.message, self.run_id);
            }
        }
    }
}

fn read_image(path: &Path) -> anyhow::Result<Image> {
    let data = std::fs::read(path).map_err(|error| anyhow!("cannot read {}: {error}", path.display()))?;
    let media_type = Image::media_type_of(&data)
        .ok_or_else(|| anyhow!("{} is not a PNG, JPEG, GIF or WebP file", path.display()))?;
    Ok(Image { media_type: media_type.to_owned(), source: Some(Source::Data(data)) })
}

fn report(run: &Run, as_json: bool) -> anyhow::Result<ExitCode> {
    let reason = run.finish_reason();
    if as_json {
        terminal::print(&json::to_value(run).to_string())?;
    } else if reason.answered() {
        terminal::print(run.object_json.as_ref().unwrap_or(&run.text))?;
    }
    let (code, cause) = match (reason, &run.error) {
        (FinishReason::Stop, _) => return Ok(ExitCode::SUCCESS),
        (FinishReason::Length, _) => (0, "warning: the answer was cut at the model's output limit".to_owned()),
        (FinishReason::AwaitingApproval, _) => {
            let ids: Vec<_> = run.pending_approvals.iter().map(|approval| approval.id.as_str()).collect();
            (
                PAUSED,
                format!(
                    "run {} is paused; with `retinue serve` running, call ApprovalService/DecideApproval for: {}",
                    run.id,
                    ids.join(", ")
                ),
            )
        }
        (FinishReason::Aborted, _) => (CANCELLED, format!("run {} was cancelled", run.id)),
        (_, Some(error)) => (1, format!("error: {}: {}", error.code, error.message)),
        (reason, None) => (1, format!("error: the run ended without an answer ({})", reason.word())),
    };
    note(&printable(&cause));
    Ok(code.into())
}
