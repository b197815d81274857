//! The user's hooks around model calls, tool calls and the run's end.

use std::task::{Poll, ready};

use retinue_config::{Function, Hook};
use retinue_model::{
    Answer, CallId, CallResult, Code, Conclusion, EntryKind, Lifetime, MAX_ERROR_CHARS, Outcome,
    Reply, Ruling, excerpt,
};
use retinue_proto::api::{self, Role};

use crate::{
    ExtensionRequest, Offered,
    arguments::Arguments,
    consult::{self, Key},
    context::Context,
    conversation::{Call, Screening, assistant_message, message},
    progress::{Progress, done, halt},
    refusals,
};

const RUN_END: &str = "end";

/// What a model is called for.
#[derive(Clone, Copy)]
pub(crate) enum Purpose<'a> {
    Reply,
    /// A summary of this transcript.
    Summary(&'a str),
}

/// What the `before_tool` hooks make of a call, unless they deny it.
pub(crate) enum BeforeTool {
    Run(Arguments),
    /// A hook gave the result, so the tool does not run.
    Answered(String),
}

/// A hook that fails ends the whole run, wherever in the tree it ran.
pub(crate) fn run(
    cx: &mut Context,
    key: &Key,
    hook: Hook,
    function: &Function,
    request: impl FnOnce(&Context) -> ExtensionRequest,
) -> Progress<Answer> {
    let key = key.part(hook.word()).part(function);
    let cause = match ready!(consult::ask_extension(cx, key, function, request)) {
        Answer::Failed(failure) => failure.message,
        answer => return done(answer),
    };
    let failure =
        Code::HookFailed.because(format!("{} hook `{function}` failed: {cause}", hook.word()));
    if !cx.scope.is_lead() {
        cx.outbox.fail_run(failure.clone());
    }
    halt(Conclusion::failed(failure))
}

pub(crate) fn before_model(cx: &mut Context, model: &str, purpose: Purpose<'_>) -> Progress<()> {
    let step = cx.log().turn.steps;
    for function in cx.policies().hooks(Hook::BeforeModel) {
        let name = match purpose {
            Purpose::Reply => "reply",
            Purpose::Summary(_) => "summary",
        };
        // A step asks again after each shortening of the view, and hooks hear of every such call.
        let mut key = Key::of_step(step)
            .part(name)
            .part(cx.log().view.generation());
        if let refused @ [_, ..] = refusals::so_far(cx) {
            key = key.part(refused.len());
        }
        ready!(run(cx, &key, Hook::BeforeModel, &function, |cx| {
            let mut request = api::BeforeModelRequest {
                model: model.to_owned(),
                step,
                ..Default::default()
            };
            match purpose {
                Purpose::Reply => request.messages = refusals::view_on_trial(cx).messages(),
                Purpose::Summary(transcript) => {
                    request.messages = vec![message(Role::User, transcript)];
                    request.summary = true;
                }
            }
            ExtensionRequest::BeforeModel(request)
        }))?;
    }
    done(())
}

pub(crate) fn after_model(
    cx: &mut Context,
    key: &Key,
    request: impl Fn(&Context) -> api::AfterModelRequest,
) -> Progress<()> {
    for function in cx.policies().hooks(Hook::AfterModel) {
        ready!(run(cx, key, Hook::AfterModel, &function, |cx| {
            ExtensionRequest::AfterModel(request(cx))
        }))?;
    }
    done(())
}

/// What [`after_model`] tells hooks of a reply.
pub(crate) fn describe_reply(cx: &Context, reply: &Reply) -> api::AfterModelRequest {
    api::AfterModelRequest {
        reply: Some(assistant_message(reply)),
        model: reply.model.clone(),
        step: cx.log().turn.steps,
        usage: reply.usage.map(Into::into),
        ..Default::default()
    }
}

pub(crate) fn before_tool(
    cx: &mut Context,
    call: &Call,
    tool: &Offered,
    mut arguments: Arguments,
) -> Progress<BeforeTool> {
    for function in cx.policies().hooks(Hook::BeforeTool) {
        let mut key = Key::of_arguments(call, "hook");
        if call.screening != Screening::NotWithheld {
            key = key.withheld();
        }
        let answer = ready!(run(cx, &key, Hook::BeforeTool, &function, |_| {
            let call = Some(describe_call(&call.id, &tool.name, &arguments.json));
            ExtensionRequest::BeforeTool(api::BeforeToolRequest {
                call,
                ..Default::default()
            })
        }))?;
        match answer {
            Answer::Refused(reason) => {
                return halt(Code::ToolDenied.because(format!("The call was denied: {reason}")));
            }
            Answer::Text(rewritten) => arguments = Arguments::check(tool, &rewritten)?,
            Answer::Result(result) => return done(BeforeTool::Answered(result)),
            _ => {}
        }
    }
    done(BeforeTool::Run(arguments))
}

/// [`after_tool`] must hear of the arguments that ran, even in another process.
pub(crate) fn note_final_arguments(cx: &mut Context, id: &CallId, json: &str) {
    if cx.policies().have_hook(Hook::AfterTool) && final_arguments(cx, id) != json {
        cx.record(EntryKind::Ruled(Ruling {
            key: final_arguments_key(id),
            lifetime: Lifetime::Step,
            answer: Answer::Text(json.to_owned()),
        }));
    }
}

pub(crate) fn after_tool(cx: &mut Context, mut result: CallResult) -> Progress<CallResult> {
    for function in cx.policies().hooks(Hook::AfterTool) {
        let id = &result.call_id;
        let answer = ready!(run(
            cx,
            &Key::of_call(id, "hook"),
            Hook::AfterTool,
            &function,
            |cx| {
                ExtensionRequest::AfterTool(api::AfterToolRequest {
                    call: Some(describe_call(
                        id,
                        &result.tool_name,
                        final_arguments(cx, id),
                    )),
                    result: result.content.text().to_owned(),
                    is_error: result.error.is_some(),
                    files: result.content.files().cloned().map(Into::into).collect(),
                    ..Default::default()
                })
            }
        ))?;
        let Answer::Text(text) = answer else { continue };
        // An error's message is in events too, and the hook may have taken something out of it.
        let error = result
            .error
            .map(|error| error.code.because(excerpt(&text, MAX_ERROR_CHARS)));
        result = CallResult {
            error,
            sighting: result.sighting,
            ..CallResult::success(id, &result.tool_name, text)
        };
    }
    done(result)
}

/// Every hook hears of the end, even after one has failed.
pub(crate) fn on_run_end(cx: &mut Context, outcome: &Outcome) -> Progress<()> {
    let mut first_failure = None;
    for function in cx.policies().hooks(Hook::OnRunEnd) {
        let answered = ready!(run(
            cx,
            &Key::of_turn(RUN_END),
            Hook::OnRunEnd,
            &function,
            |_| {
                let outcome = outcome.clone();
                ExtensionRequest::OnRunEnd(api::OnRunEndRequest {
                    finish_reason: outcome.conclusion.finish_reason.into(),
                    text: outcome.text,
                    object_json: outcome.conclusion.object_json,
                    error: outcome.conclusion.error.map(Into::into),
                    usage: outcome.usage.map(Into::into),
                    background_tasks: outcome.background_tasks,
                    ..Default::default()
                })
            }
        ));
        first_failure = first_failure.or(answered.err());
    }
    Poll::Ready(first_failure.map_or(Ok(()), Err))
}

pub(crate) fn is_about_run_end(key: &str) -> bool {
    key.split('.').next() == Some(RUN_END)
}

pub(crate) fn is_about_result(key: &str, call: &CallId) -> bool {
    key.starts_with(
        Key::of_call(call, "hook")
            .part(Hook::AfterTool.word())
            .as_str(),
    )
}

fn describe_call(id: &CallId, name: &str, arguments_json: &str) -> api::ToolCall {
    api::ToolCall {
        id: id.to_string(),
        name: name.to_owned(),
        arguments_json: arguments_json.to_owned(),
    }
}

fn final_arguments<'a>(cx: &'a Context, id: &CallId) -> &'a str {
    if let Some(passed) = cx.withheld.passed(id) {
        return &passed.arguments_json;
    }
    match cx.log().turn.rulings.get(&final_arguments_key(id)) {
        Some(Ruling {
            answer: Answer::Text(arguments),
            ..
        }) => arguments,
        _ => cx.log().call(id).map_or("", Call::latest_arguments),
    }
}

fn final_arguments_key(id: &CallId) -> String {
    Key::of_call(id, "ran").as_str().to_owned()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::*;

    #[test]
    fn an_after_tool_hook_is_asked_once_and_can_replace_the_result() {
        let mut cx = context(json!({ "tools": ["read"], "hooks": { "after_tool": "code/f" } }));
        let ids = reply_with(&mut cx, &[("read", json!({}))]);
        let result = CallResult::success(&ids[0], "read", "secret");
        assert!(after_tool(&mut cx, result.clone()).is_pending());
        assert!(after_tool(&mut cx, result.clone()).is_pending());
        answer_the_one_consult(&mut cx, Answer::Text("clean".to_owned()));
        assert_eq!(
            ready(after_tool(&mut cx, result)).unwrap().content.text(),
            "clean"
        );
    }
}
