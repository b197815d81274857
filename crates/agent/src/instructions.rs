//! An agent's instructions for one turn. They are stored, so every step of it reads the same.

use std::task::ready;

use retinue_config::{InstructionsTemplate, Template, TemplateValues};
use retinue_model::{Answer, Code, RunContext};
use retinue_proto::{api::WriteInstructionsRequest, time};

use crate::{
    ExtensionRequest,
    consult::{Key, ask_extension, settle_here},
    context::Context,
    progress::{Progress, done, halt},
};

pub(crate) fn for_turn(cx: &mut Context, template: &InstructionsTemplate) -> Progress<String> {
    let agent = cx.agent_name().to_owned();
    let key = Key::of_turn("instructions").part(&agent);
    let (answer, code) = match template {
        InstructionsTemplate::Text(template) => {
            let answer = settle_here(cx, key, |cx| render(template, &cx.scope.run));
            (answer, Code::ConfigInvalid)
        }
        InstructionsTemplate::Extension(function) => {
            let answer = ready!(ask_extension(cx, key, function, |cx| request(
                &cx.scope.run
            )));
            (answer, Code::ExtensionFailed)
        }
    };
    let cause = match answer {
        Answer::Text(text) => return done(text.trim().to_owned()),
        Answer::Failed(failure) => failure.message,
        _ => "it gave no text".to_owned(),
    };
    halt(code.because(format!(
        "the `instructions_template` of `{agent}` failed: {cause}"
    )))
}

fn render(template: &Template, run: &RunContext) -> Answer {
    let values = TemplateValues {
        user: run.user_label(),
        metadata: &run.metadata,
        date: &time::date(run.created_at),
    };
    match template.render(&values) {
        Ok(text) => Answer::Text(text),
        Err(cause) => Answer::Failed(Code::ConfigInvalid.because(cause)),
    }
}

fn request(run: &RunContext) -> ExtensionRequest {
    ExtensionRequest::WriteInstructions(WriteInstructionsRequest {
        date: time::date(run.created_at),
        ..WriteInstructionsRequest::default()
    })
}
