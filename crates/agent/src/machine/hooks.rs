//! The user's hooks around model calls, tool calls and the run's end.

use indexmap::IndexSet;
use retinue_config::{Function, Hook, Policy};
use retinue_proto::{
    Code, Failure,
    api::{
        AfterModelRequest, AfterToolRequest, BeforeModelRequest, BeforeToolRequest,
        OnRunEndRequest, Role, ToolCall,
    },
    mesh::{CallResult, Outcome, Reply, Ruling, entry::Kind, ruling::Answer},
};

use super::{
    Halt, Machine,
    calls::{Checked, Progress},
    ending::failed,
    policy::Topic,
};
use crate::{
    Offered, Question,
    arguments::Arguments,
    conversation::{Call, Screening},
    results,
    view::{assistant_message, message},
};

impl Machine {
    pub(super) fn hooks(&self, wanted: Hook) -> IndexSet<Function> {
        hooks_in(self.policies(), wanted)
    }

    /// A hook that fails ends the whole run, wherever in the tree it ran.
    pub(super) fn run_hook(
        &mut self,
        topic: Topic,
        hook: Hook,
        function: &Function,
        question: impl FnOnce(&Self) -> Question,
    ) -> Result<Option<Answer>, Halt> {
        match self.consult(
            topic.part(hook.word()).part(function),
            Some(function),
            question,
        )? {
            Some(Answer::Failure(error)) => {
                let failure = Code::HookFailed.because(format!(
                    "{} hook `{function}` failed: {}",
                    hook.word(),
                    error.message
                ));
                if self.depth() > 0 {
                    self.draft.fail_run = Some(failure.clone().into());
                }
                Err(Halt::End(failed(failure)))
            }
            answer => Ok(answer),
        }
    }

    /// With `transcript`, the call is for a summary of that.
    pub(super) fn before_model(
        &mut self,
        model: &str,
        transcript: Option<&str>,
    ) -> Result<(), Halt> {
        let step = self.log.turn.steps;
        // A step asks again after each shortening of the view, and hooks hear of every such call.
        let purpose = if transcript.is_some() {
            "summary"
        } else {
            "reply"
        };
        let topic = Topic::of_step(step)
            .part(purpose)
            .part(self.log.view.generation);
        for function in self.hooks(Hook::BeforeModel) {
            self.run_hook(topic.clone(), Hook::BeforeModel, &function, |machine| {
                Question::BeforeModel(BeforeModelRequest {
                    model: model.to_owned(),
                    step,
                    messages: transcript.map_or_else(
                        || machine.log.messages(),
                        |text| vec![message(Role::User, text)],
                    ),
                    summary: transcript.is_some(),
                    ..BeforeModelRequest::default()
                })
            })?;
        }
        Ok(())
    }

    pub(super) fn after_model(&mut self) -> Result<(), Halt> {
        self.tell_of_reply(Topic::of_step(self.log.turn.steps), false, |machine| {
            let mut reply = machine
                .log
                .turn
                .step
                .as_ref()
                .and_then(|step| step.reply.clone())
                .unwrap_or_default();
            reply.text = machine.unscreened_text(&reply).to_owned();
            reply.withheld = false;
            for call in &mut reply.calls {
                if let Some(written) = machine.unscreened.arguments(&call.id) {
                    written.clone_into(&mut call.arguments);
                }
            }
            reply
        })
    }

    /// `reply` gives it as the model wrote it.
    pub(super) fn tell_of_reply(
        &mut self,
        topic: Topic,
        summary: bool,
        reply: impl Fn(&Self) -> Reply,
    ) -> Result<(), Halt> {
        for function in self.hooks(Hook::AfterModel) {
            self.run_hook(topic.clone(), Hook::AfterModel, &function, |machine| {
                let reply = reply(machine);
                Question::AfterModel(AfterModelRequest {
                    reply: Some(assistant_message(&reply)),
                    model: reply.model,
                    step: machine.log.turn.steps,
                    usage: reply.usage,
                    summary,
                    ..AfterModelRequest::default()
                })
            })?;
        }
        Ok(())
    }

    /// Returns the result, if a hook supplied one.
    pub(super) fn before_tool(
        &mut self,
        checked: &mut Checked<'_>,
        tool: &Offered,
    ) -> Result<Option<String>, Halt> {
        for function in self.hooks(Hook::BeforeTool) {
            let topic = checked.topic("hook");
            let topic = if checked.call.screening == Screening::NotWithheld {
                topic
            } else {
                topic.unlogged()
            };
            let answer = self.run_hook(topic, Hook::BeforeTool, &function, |_| {
                let call = ToolCall {
                    id: checked.id.to_owned(),
                    name: tool.name.clone(),
                    arguments_json: checked.arguments.json.clone(),
                };
                Question::BeforeTool(BeforeToolRequest {
                    call: Some(call),
                    ..BeforeToolRequest::default()
                })
            })?;
            match answer {
                Some(Answer::Refusal(reason)) => {
                    return Err(Code::ToolDenied
                        .because(format!("The call was denied: {reason}"))
                        .into());
                }
                Some(Answer::Text(arguments)) => {
                    checked.arguments = Arguments::check(tool, &arguments)?
                }
                Some(Answer::Result(result)) => return Ok(Some(result)),
                _ => {}
            }
        }
        Ok(None)
    }

    /// `after_tool` must hear of the arguments that ran, even from another process.
    pub(super) fn note_final_arguments(&mut self, checked: &Checked<'_>) {
        if !self.hooks(Hook::AfterTool).is_empty()
            && self.final_arguments(checked.id) != checked.arguments.json
        {
            let answer = Some(Answer::Text(checked.arguments.json.clone()));
            self.record(Kind::Ruled(Ruling {
                key: final_arguments_key(checked.id),
                lasting: false,
                answer,
            }));
        }
    }

    fn final_arguments(&self, id: &str) -> &str {
        if let Some(passed) = self.unscreened.passed(id) {
            return &passed.arguments_json;
        }
        match self
            .log
            .turn
            .rulings
            .get(&final_arguments_key(id))
            .and_then(|ruling| ruling.answer.as_ref())
        {
            Some(Answer::Text(arguments)) => arguments,
            _ => self.log.call(id).map_or("", Call::latest_arguments),
        }
    }

    pub(super) fn after_tool(&mut self, mut result: CallResult) -> Progress {
        for function in self.hooks(Hook::AfterTool) {
            let answer = self.run_hook(
                Topic::of_call(&result.call_id, "hook"),
                Hook::AfterTool,
                &function,
                |machine| {
                    let arguments_json = machine.final_arguments(&result.call_id).to_owned();
                    Question::AfterTool(AfterToolRequest {
                        call: Some(ToolCall {
                            id: result.call_id.clone(),
                            name: result.tool_name.clone(),
                            arguments_json,
                        }),
                        result: result.content.clone(),
                        is_error: result.error.is_some(),
                        ..AfterToolRequest::default()
                    })
                },
            )?;
            let Some(Answer::Text(content)) = answer else {
                continue;
            };
            // An error's message is in events too, and the hook may have taken something out of it.
            let error = result.error.map(|error| {
                Failure::from(error)
                    .code
                    .because(results::clip(&content, 4000))
                    .into()
            });
            result = CallResult {
                error,
                ..results::success(&result.call_id, &result.tool_name, content)
            };
        }
        Ok(result)
    }

    /// Hooks may have been told how the run ended, and then it must end that way.
    pub(super) fn end_is_announced(&self) -> bool {
        self.brief.subagent.is_none()
            && self.log.turn.conclusion.is_some()
            && self.log.tasks.values().all(|task| task.ended.is_some())
            && !self.hooks(Hook::OnRunEnd).is_empty()
    }

    /// Every hook hears of the end, even after one has failed.
    pub(super) fn announce_end(&mut self, outcome: &Outcome) -> Result<(), Halt> {
        let mut verdict = Ok(());
        for function in self.hooks(Hook::OnRunEnd) {
            let answer = self.run_hook(
                Topic::of_turn("end".to_owned()),
                Hook::OnRunEnd,
                &function,
                |_| {
                    let Outcome {
                        finish_reason,
                        text,
                        object_json,
                        error,
                        usage,
                        background_tasks,
                        ..
                    } = outcome.clone();
                    let request = OnRunEndRequest::default();
                    Question::OnRunEnd(OnRunEndRequest {
                        finish_reason,
                        text,
                        object_json,
                        error,
                        usage,
                        background_tasks,
                        ..request
                    })
                },
            );
            match answer {
                Err(Halt::Wait) => return Err(Halt::Wait),
                answer => verdict = verdict.and(answer.map(drop)),
            }
        }
        verdict
    }
}

pub(super) fn hooks_in<'a>(
    policies: impl Iterator<Item = &'a Policy>,
    wanted: Hook,
) -> IndexSet<Function> {
    let hooks = policies.flat_map(|policy| &policy.hooks);
    hooks
        .filter(|(hook, _)| *hook == wanted)
        .map(|(_, function)| function.clone())
        .collect()
}

fn final_arguments_key(call_id: &str) -> String {
    format!("{call_id}.ran")
}
