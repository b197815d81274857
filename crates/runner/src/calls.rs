//! Performing one effect, and reporting to its driver.

use std::{pin::Pin, sync::Arc};

use retinue_agent::{Effect, Input};
use retinue_models::{Progress, Sink};
use retinue_tools::Site;
use tokio::sync::mpsc;

use crate::{Shared, chat_span};

pub(crate) enum Report {
    Progress(Progress),
    Done(Box<Input>),
}

impl From<Progress> for Report {
    fn from(progress: Progress) -> Self {
        Self::Progress(progress)
    }
}

/// Each kind of call is a future of its own, so that none takes the memory of the largest.
type Call = Pin<Box<dyn Future<Output = ()> + Send>>;

pub(crate) fn perform(runner: Arc<Shared>, effect: Effect, site: Site, reporter: mpsc::Sender<Report>) -> Call {
    async fn done(input: Input, reporter: &mpsc::Sender<Report>) {
        reporter.send(Report::Done(Box::new(input))).await.ok();
    }
    match effect {
        Effect::AskModel(prompt) => {
            let span = chat_span::open(runner.setting.tracing.as_ref(), &site.run, site.span, &prompt);
            Box::pin(async move {
                let reply = runner.setting.models.reply(&prompt, &Sink(&reporter)).await;
                chat_span::close(span, runner.setting.tracing.as_ref(), &reply);
                done(Input::Model(reply), &reporter).await;
            })
        }
        Effect::CallTool(call) => {
            Box::pin(async move { done(Input::Tool(runner.setting.tools.call(&call, site).await), &reporter).await })
        }
        Effect::CallRemote(call) => {
            Box::pin(
                async move { done(Input::Remote(retinue_tools::remote::call(&call, &site).await), &reporter).await },
            )
        }
        Effect::Consult(consult) => {
            Box::pin(
                async move { done(Input::Ruled(runner.setting.tools.consult(&consult, site).await), &reporter).await },
            )
        }
        Effect::Discover(sources) => {
            Box::pin(
                async move { done(Input::Discovered(runner.setting.tools.discover(&sources).await), &reporter).await },
            )
        }
    }
}
