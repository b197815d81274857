//! Performing one effect, and reporting to its driver.

use std::sync::Arc;

use retinue_agent::{Effect, Input};
use retinue_models::{Progress, Sink};
use retinue_tools::Site;
use tokio::sync::mpsc;
use tracing::Instrument;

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

/// Each kind of call is boxed, so that none takes the memory of the largest.
pub(crate) async fn perform(runner: Arc<Shared>, effect: Effect, site: Site, reporter: mpsc::Sender<Report>) {
    let setting = &runner.setting;
    let input = match effect {
        Effect::AskModel(prompt) => {
            let span = chat_span::open(setting.tracing.as_ref(), &site.run, site.span, &prompt);
            let reply = Box::pin(setting.models.reply(&prompt, &Sink(&reporter)).instrument(span.clone())).await;
            chat_span::close(span, setting.tracing.as_ref(), &reply);
            Input::Model(reply)
        }
        Effect::CallTool(call) => Input::Tool(Box::pin(setting.tools.call(&call, site)).await),
        Effect::CallRemote(call) => Input::Remote(Box::pin(retinue_tools::remote::call(&call, &site)).await),
        Effect::Consult(consult) => Input::Ruled(Box::pin(setting.tools.consult(&consult, site)).await),
        Effect::Discover(sources) => Input::Discovered(Box::pin(setting.tools.discover(&sources)).await),
    };
    reporter.send(Report::Done(Box::new(input))).await.ok();
}
