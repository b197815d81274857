//! Performing one effect, and reporting to its driver.

use std::{pin::Pin, sync::Arc};

use retinue_agent::{Effect, Input};
use retinue_mesh::Lease;
use retinue_models::{Progress, Sink};
use retinue_proto::Failure;
use retinue_tools::{Reservation, Site};
use tokio::sync::mpsc;

use crate::{Shared, chat_span};

pub(crate) enum Report {
    Progress(Progress),
    Reserved {
        call_id: String,
        outcome: Box<Result<Reservation, Failure>>,
    },
    Done(Box<Input>),
}

impl From<Progress> for Report {
    fn from(progress: Progress) -> Self {
        Self::Progress(progress)
    }
}

impl From<Input> for Report {
    fn from(input: Input) -> Self {
        Self::Done(Box::new(input))
    }
}

/// Each kind of call is a future of its own, so that none takes the memory of the largest.
type Call = Pin<Box<dyn Future<Output = ()> + Send>>;

/// `reservation` is what a tool call has waited for.
pub(crate) fn perform(
    runner: Arc<Shared>,
    effect: Effect,
    reservation: Option<Reservation>,
    site: Site,
    reporter: mpsc::Sender<Report>,
) -> Call {
    let lease = site.lease.clone();
    match effect {
        Effect::AskModel(prompt) => {
            let span = chat_span::open(
                runner.setting.tracing.as_ref(),
                &site.run,
                site.span,
                &prompt,
            );
            let progress = reporter.clone();
            let own_lease = site.lease;
            under(lease, reporter, async move {
                let reply = runner
                    .setting
                    .models
                    .reply(&prompt, &own_lease, &Sink(&progress))
                    .await;
                chat_span::close(span, runner.setting.tracing.as_ref(), &prompt, &reply);
                Input::Model(reply).into()
            })
        }
        Effect::Reserve(call) => under(lease, reporter, async move {
            let outcome = Box::new(runner.setting.tools.reserve(&call, &site).await);
            Report::Reserved {
                call_id: call.id,
                outcome,
            }
        }),
        Effect::CallTool(call) => under(lease, reporter, async move {
            Input::Tool(runner.setting.tools.call(&call, reservation, site).await).into()
        }),
        Effect::CallRemote(call) => under(lease, reporter, async move {
            Input::Remote(retinue_tools::remote::call(&call, &site).await).into()
        }),
        Effect::Consult(consult) => under(lease, reporter, async move {
            Input::Ruled(runner.setting.tools.consult(&consult, site).await).into()
        }),
        Effect::Discover { sources, sandboxed } => under(lease, reporter, async move {
            Input::Discovered(
                runner
                    .setting
                    .tools
                    .discover(&sources, sandboxed, &site)
                    .await,
            )
            .into()
        }),
    }
}

/// A call that is refused a permit reports nothing.
fn under(
    lease: Lease,
    reporter: mpsc::Sender<Report>,
    call: impl Future<Output = Report> + Send + 'static,
) -> Call {
    let call = Box::pin(call);
    Box::pin(async move {
        if let Some(report) = lease.run(call).await {
            reporter.send(report).await.ok();
        }
    })
}
