//! The effects that one task has under way, and what they report.

use std::{collections::HashMap, sync::Arc};

use futures::future::BoxFuture;
use opentelemetry::context::FutureExt as _;
use retinue_agent::{Effect, Input};
use retinue_mesh::{span, telemetry};
use retinue_model::{Answer, CallId, Code, Failure};
use retinue_models::Update;
use retinue_tools::{CallContext, Reservation};
use tokio::{
    sync::mpsc,
    task::{AbortHandle, JoinSet},
};
use tracing::Instrument;

use crate::{Shared, chat_span::ChatSpan, model_listener::ModelListener};

/// A model that streams faster than its task can commit waits once this many reports are unread.
const MAX_UNREAD_REPORTS: usize = 32;

pub(crate) struct Calls {
    /// Dropping the set stops every call in it.
    running: JoinSet<()>,
    /// The calls that another process could make again at no cost.
    droppable: Vec<AbortHandle>,
    /// The latest. It is of no use once the claim is lost.
    model_call: Option<AbortHandle>,
    /// What tool calls have waited for since the last poll.
    reservations: HashMap<CallId, Reservation>,
    reporter: Reporter,
    reports: mpsc::Receiver<Report>,
}

/// The calls that are left to finish after their claim is lost.
pub(crate) struct UnfinishedCalls {
    _running: JoinSet<()>,
    reports: mpsc::Receiver<Report>,
}

/// What a call tells its task.
pub(crate) enum News {
    /// Part of a model's reply.
    Update(Update),
    /// The call is over.
    Done(Box<Input>),
}

enum Report {
    News(News),
    Reserved(CallId, Box<Reservation>),
}

#[derive(Clone)]
pub(crate) struct Reporter(mpsc::Sender<Report>);

impl Calls {
    pub fn new() -> Self {
        let (sender, reports) = mpsc::channel(MAX_UNREAD_REPORTS);
        Self {
            running: JoinSet::new(),
            droppable: Vec::new(),
            model_call: None,
            reservations: HashMap::new(),
            reporter: Reporter(sender),
            reports,
        }
    }

    pub fn start(&mut self, runner: &Arc<Shared>, effect: Effect, context: CallContext) {
        let is_droppable = effect.is_droppable();
        let is_model_call = matches!(effect, Effect::AskModel(_));
        let parent = match (&runner.resources.tracing, context.span) {
            (Some(_), Some(span)) => Some(telemetry::under(&context.run, span)),
            _ => None,
        };
        let lease = context.lease.clone();
        let reporter = self.reporter.clone();
        let call = self.perform(runner, effect, context);
        let call = async move {
            // A call that is refused a permit reports nothing.
            if let Some(report) = lease.run(call).await {
                reporter.send(report).await;
            }
        };
        let call = match parent {
            Some(parent) => self.running.spawn(call.with_context(parent)),
            None => self.running.spawn(call),
        };
        if is_droppable {
            self.droppable.push(call);
        } else if is_model_call {
            self.model_call = Some(call);
        }
    }

    /// Each kind of call is a future of its own, so that none takes the memory of the largest.
    fn perform(
        &mut self,
        runner: &Arc<Shared>,
        effect: Effect,
        context: CallContext,
    ) -> BoxFuture<'static, Report> {
        let world = Arc::clone(&runner.resources.world);
        match effect {
            // A task makes at least one call for each claim, so that yielding cannot keep it from
            // all work.
            Effect::AskModel(_) if self.model_call.is_some() && runner.wants_a_slot_back() => {
                Box::pin(async { Input::Yielded.into() })
            }
            Effect::AskModel(prompt) => {
                let listener = ModelListener::new(self.reporter.clone(), runner.clone());
                let tracing = runner.resources.tracing.as_ref();
                let detail = tracing.map_or(telemetry::Detail::Outline, |tracing| tracing.detail);
                Box::pin(async move {
                    let span = ChatSpan::open(&context.run, &prompt, detail);
                    let call = world.ask_model(&prompt, &context, &listener);
                    let outcome = tokio::select! {
                        biased;
                        outcome = call.instrument(span.span().clone()) => outcome,
                        input = listener.reason_to_leave() => return input.into(),
                    };
                    span.close(
                        &prompt,
                        outcome.as_ref().map_err(|error| &error.failure.failure),
                    );
                    Input::of(outcome, Input::Model).into()
                })
            }
            Effect::Reserve(call) => Box::pin(async move {
                let outcome = world
                    .reserve(&call, &context)
                    .instrument(span!("queue tool"))
                    .await;
                match outcome {
                    Ok(reservation) => Report::Reserved(call.id, Box::new(reservation)),
                    Err(error) => {
                        Input::of(Err(error), |outcome| Input::Reserved(call.id, outcome)).into()
                    }
                }
            }),
            Effect::CallTool(call) => {
                let reservation = self
                    .reservations
                    .remove(&call.id)
                    .unwrap_or(Reservation::NONE);
                Box::pin(async move {
                    let outcome = world.call_tool(&call, reservation, &context).await;
                    Input::of(outcome, |output| call.news(output)).into()
                })
            }
            Effect::CallRemote(call) => {
                Box::pin(
                    async move { Input::Remote(world.call_remote(&call, &context).await).into() },
                )
            }
            Effect::Consult(consult) => {
                Box::pin(async move {
                    let outcome = world.consult(&consult, &context).await;
                    // A failure is stored as the ruling, and the agent loop fails closed on it.
                    Input::of(outcome, |answer| {
                        Input::Ruled(consult.ruling(answer.unwrap_or_else(Answer::Failed)))
                    })
                    .into()
                })
            }
            Effect::Discover(discovery) => Box::pin(async move {
                Input::of(
                    world.discover(&discovery, &context).await,
                    Input::Discovered,
                )
                .into()
            }),
        }
    }

    /// Gives up the reservations that the poll did not use.
    pub fn end_poll(&mut self) {
        self.reservations.clear();
        self.droppable.retain(|call| !call.is_finished());
    }

    /// Waits for a call to report. Fails if one has panicked.
    pub async fn next(&mut self) -> Result<News, Failure> {
        loop {
            tokio::select! {
                biased;
                Some(report) = self.reports.recv() => return Ok(self.unpack(report)),
                Some(ended) = self.running.join_next() => {
                    if ended.is_err_and(|error| error.is_panic()) {
                        return Err(Code::Internal.because("a call panicked"));
                    }
                }
            }
        }
    }

    /// A report that has come already.
    pub fn try_next(&mut self) -> Option<News> {
        let report = self.reports.try_recv().ok()?;
        Some(self.unpack(report))
    }

    fn unpack(&mut self, report: Report) -> News {
        match report {
            Report::News(news) => news,
            Report::Reserved(call_id, reservation) => {
                self.reservations.insert(call_id.clone(), *reservation);
                News::Done(Box::new(Input::Reserved(call_id, Ok(()))))
            }
        }
    }

    pub fn stop_droppable(&mut self) {
        for call in self.droppable.drain(..) {
            call.abort();
        }
    }

    pub fn into_unfinished(mut self) -> UnfinishedCalls {
        self.stop_droppable();
        if let Some(call) = self.model_call {
            call.abort();
        }
        UnfinishedCalls {
            _running: self.running,
            reports: self.reports,
        }
    }
}

impl UnfinishedCalls {
    /// How the next call ended, or `None` once all have.
    pub async fn next(&mut self) -> Option<Box<Input>> {
        loop {
            if let Report::News(News::Done(input)) = self.reports.recv().await? {
                return Some(input);
            }
        }
    }
}

impl Reporter {
    pub async fn tell(&self, update: Update) {
        self.send(Report::News(News::Update(update))).await;
    }

    /// Fails only if the task has gone, and its calls are then being stopped.
    async fn send(&self, report: Report) {
        self.0.send(report).await.ok();
    }
}

impl From<Input> for Report {
    fn from(input: Input) -> Self {
        Self::News(News::Done(Box::new(input)))
    }
}
