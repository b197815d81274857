//! A lead's turn to try features on.

use std::{fmt::Debug, path::Path, sync::Arc, task::Poll};

use retinue_config::Config;
use retinue_model::*;
use serde_json::{Value, json};

use crate::{
    Completion, Conversation, Effect, Flush, ProposedCall, Team, ToolCall,
    arguments::{Arguments, CheckedCall},
    consult,
    context::{Context, Scope},
    model_call::{self, ModelCall},
    progress::Progress,
    tasks::Tasks,
    team::{Member, ToolKind},
    turn::opening,
};

pub const MESSAGE: &str = "go";

fn config(mut lead: Value) -> Config {
    let http = json!({ "url": "http://127.0.0.1/unused" });
    lead["model"] = "ollama/m".into();
    let file = json!({
        "extensions": { "code": http },
        "tools": {
            "read": { "http": http, "read_only": true },
            "write": { "command": ["unused"] },
            "gated": { "http": http, "needs_approval": "always" },
        },
        "agents": { "lead": lead, "helper": { "model": "ollama/m", "description": "Helps" } },
    });
    Config::parse(&file.to_string(), Path::new("test"), None).unwrap()
}

pub fn claim() -> Claim {
    Claim {
        run_id: RunId::new("run_1"),
        task: TaskNumber::LEAD,
        epoch: Epoch(1),
    }
}

/// The turn of a lead with this definition, just begun.
pub fn context(lead: Value) -> Context {
    let caller = Caller {
        tenant: Tenant::new("t"),
        principal: Principal::new("p"),
        roles: vec![],
    };
    let mut run = RunContext::new(claim().run_id, caller, "lead".to_owned());
    run.max_subagent_depth = 1;
    let scope = Scope {
        team: Arc::new(Team::new(config(lead))),
        task: TaskNumber::LEAD,
        spec: TaskSpec::lead(
            "lead".to_owned(),
            Queue::leads("lead"),
            run.id.lead_conversation(),
        ),
        run: Arc::new(run),
    };
    let mut cx = Context::new(scope, claim(), Conversation::default(), 0, None, 0);
    opening::begin(&mut cx, Opening::with(MESSAGE));
    cx
}

pub fn member(cx: &Context) -> Arc<Member> {
    cx.scope.team.member(cx.agent_name()).unwrap().clone()
}

/// Begins a step whose reply has these calls, and returns their ids.
pub fn reply_with(cx: &mut Context, calls: &[(&str, Value)]) -> Vec<CallId> {
    ModelCall::Own.begin(cx, member(cx).agent.local().unwrap());
    let calls = calls.iter().map(|(name, arguments)| ProposedCall {
        name: (*name).to_owned(),
        arguments: arguments.to_string(),
        ..ProposedCall::default()
    });
    let member = member(cx);
    model_call::take_reply(
        cx,
        member.agent.local().unwrap(),
        Completion {
            calls: calls.collect(),
            ..Completion::default()
        },
    )
    .unwrap();
    cx.log()
        .reply()
        .unwrap()
        .calls
        .iter()
        .map(|call| call.id.clone())
        .collect()
}

pub fn with_checked<T>(
    cx: &mut Context,
    id: &CallId,
    act: impl FnOnce(&mut Context, &CheckedCall<'_>) -> T,
) -> T {
    let call = cx.log().call(id).unwrap().clone();
    let tool = member(cx).tools[&call.name].clone();
    let arguments = Arguments::check(&tool, &call.arguments).unwrap();
    act(
        cx,
        &CheckedCall {
            call: &call,
            tool: &tool,
            arguments,
        },
    )
}

pub fn call_builtin(cx: &mut Context, tasks: &mut Tasks, id: &CallId) -> Progress<CallResult> {
    with_checked(cx, id, |cx, checked| match checked.tool.kind {
        ToolKind::Builtin(builtin) => (builtin.call)(cx, tasks, checked),
        ref other => panic!("{other:?}"),
    })
}

pub fn tool_call(name: &str) -> ToolCall {
    let member = member(&context(json!({ "tools": [name] })));
    ToolCall {
        number: 1,
        agent: member.agent.clone(),
        workspace: crate::WorkspaceAccess::None,
        seen: None,
        resumption: None,
        may_be_repeated: false,
        id: CallId::new("call_1"),
        idempotency_key: "key".to_owned(),
        name: name.to_owned(),
        tool: member.own_tool(name).unwrap().clone(),
        sandboxed: false,
        arguments: "{}".to_owned(),
    }
}

pub fn end_task(cx: &mut Context, task_id: &str, text: &str) {
    let outcome = Outcome {
        text: text.to_owned(),
        ..Conclusion::because(FinishReason::Stop).into()
    };
    cx.record(EntryKind::TaskEnded(TaskEnded {
        task_id: TaskId::new(task_id),
        outcome,
        length: 1,
        ended_at: 0,
    }));
}

pub fn commit(cx: &mut Context) -> Commit {
    cx.outbox.take_plan(Flush::Now).commit.unwrap()
}

pub fn effects(cx: &mut Context) -> Vec<Effect> {
    cx.outbox.take_plan(Flush::Now).effects
}

pub fn answer_the_one_consult(cx: &mut Context, answer: Answer) {
    match &effects(cx)[..] {
        [Effect::Consult(asked)] => consult::take_ruling(cx, asked.ruling(answer)),
        other => panic!("{other:?}"),
    }
}

pub fn ready<T: Debug>(poll: Poll<T>) -> T {
    match poll {
        Poll::Ready(value) => value,
        Poll::Pending => panic!("it is pending"),
    }
}
