//! Everything that the outside world makes up.

use std::path::Path;

use fastrand::Rng;
use retinue_agent::{Effect, Input, Prompt, Question, RemoteAsk, RemoteEnd, RemoteReply, Team};
use retinue_config::Config;
use retinue_proto::{
    Code,
    api::{Approval, ApprovalKind, Decision, FinishReason, Usage},
    mesh::{Limits, NewRun, Opening, Reply, RequestedCall, RunContext, ruling::Answer},
};
use serde_json::{Value, json};

pub const TOKENS_PER_CALL: u64 = 15;

pub fn config(rng: &mut Rng) -> Config {
    let http = json!({ "url": "http://127.0.0.1/unused" });
    let extension = json!({ "extension": "code/f" });
    let hooks: Value = [
        "before_model",
        "after_model",
        "before_tool",
        "after_tool",
        "on_handoff",
        "on_run_end",
    ]
    .into_iter()
    .map(|hook| (hook, "code/f"))
    .collect();
    let mut agents = json!({ "far": { "description": "Remote", "remote": http } });
    for (name, other) in [("lead", "desk"), ("desk", "lead"), ("helper", "desk")] {
        let handoff = match rng
            .choice(["", "remove_tool_calls", "last_user_message"])
            .unwrap()
        {
            "" => json!(other),
            filter => json!({ "agent": other, "input_filter": filter }),
        };
        agents[name] = json!({
            "model": "ollama/m",
            "description": name,
            "tools": ["read", "write", "gated", "once", "client", "consult"],
            "subagents": ["helper", "far"],
            "subagent_options": { "max_concurrent": rng.u32(1..3), "await_background_on_finish": rng.bool() },
            "handoffs": [handoff],
            "max_subagent_depth": rng.u32(1..4),
            "max_steps": rng.u32(2..6),
            "max_handoffs": 2,
            "tool_concurrency": rng.choice([None, None, Some(1), Some(2)]),
            "ask_question": true,
            "approve": rng.choice([Value::Null, json!("tool == 'once'"), extension.clone()]),
            "hooks": (rng.u32(..3) == 0).then_some(&hooks),
            "guardrails": (rng.u32(..4) == 0).then(|| json!([{ "on": ["input", "tool"], "extension": "code/f" }])),
            "permissions": (rng.u32(..4) == 0).then(|| json!([{ "tool": ["task", "transfer_*"], "when": extension, "action": "ask" }])),
        });
    }
    for agent in agents.as_object_mut().unwrap().values_mut() {
        agent
            .as_object_mut()
            .unwrap()
            .retain(|_, value| !value.is_null());
    }
    let tools = json!({
        "read": { "http": http, "read_only": true },
        "write": { "command": ["unused"] },
        "gated": { "http": http, "needs_approval": "always", "approval_expires": rng.choice(["1h", "60ms"]) },
        "once": { "http": http, "needs_approval": "once" },
        "client": { "caller": true },
        "consult": { "delegate": { "agent": "helper", "context": "full-history", "max_depth": 2 } },
    });
    Config::parse(
        &json!({ "extensions": { "code": http }, "tools": tools, "agents": agents }).to_string(),
        Path::new("simulated"),
        None,
    )
    .unwrap()
}

pub fn new_run(rng: &mut Rng, team: &Team) -> NewRun {
    let max_tokens = rng.choice([100, 900, 900, 900]);
    let context = RunContext {
        id: format!("run_{:032x}", rng.u128(..)),
        agent: "lead".to_owned(),
        session_id: "s".to_owned(),
        max_subagent_depth: team.config.agents["lead"]
            .local()
            .unwrap()
            .max_subagent_depth,
        limits: Some(Limits {
            max_tokens,
            max_duration_ms: (rng.u32(..10) == 0).then_some(300),
            max_cost_usd: None,
        }),
        ..RunContext::default()
    };
    NewRun {
        context: Some(context),
        opening: Some(Opening {
            input: "go".to_owned(),
            ..Opening::default()
        }),
        ..NewRun::default()
    }
}

pub fn decision(rng: &mut Rng, approval: &Approval) -> Decision {
    let approved = rng.u32(..4) > 0;
    let supplies = match approval.kind() {
        ApprovalKind::Tool => false,
        ApprovalKind::OutcomeUnknown => rng.bool(),
        _ => true,
    };
    Decision {
        approved,
        result: (approved && supplies).then(|| "supplied".to_owned()),
        ..Decision::default()
    }
}

pub fn outcome(rng: &mut Rng, effect: &Effect) -> Input {
    let fails = rng.u32(..20) == 0;
    let usage = Usage {
        input_tokens: Some(10),
        output_tokens: Some(TOKENS_PER_CALL - 10),
        model_calls: 1,
        ..Usage::default()
    };
    match effect {
        Effect::AskModel(_) if fails => Input::Model(Err(Code::ProviderFailed.because("down"))),
        Effect::AskModel(prompt) => {
            let count = if rng.u32(..4) == 0 {
                0
            } else {
                rng.usize(1..4)
            };
            let calls = (0..count).map(|_| requested_call(rng, prompt)).collect();
            let (text, finish_reason) = ("said".to_owned(), FinishReason::Stop.into());
            Input::Model(Ok(Reply {
                model: "ollama/m".to_owned(),
                text,
                calls,
                finish_reason,
                usage: Some(usage),
                ..Reply::default()
            }))
        }
        Effect::CallTool(call) => Input::Tool(call.result(if fails {
            Err(Code::ToolFailed.because("down"))
        } else {
            Ok("ok".to_owned())
        })),
        Effect::Reserve(call) => {
            let outcome = if fails {
                Err(Code::ToolFailed.because("down"))
            } else {
                Ok(())
            };
            Input::Reserved {
                call_id: call.id.clone(),
                outcome,
            }
        }
        Effect::Discover { .. } => Input::Discovered(Ok(Vec::new())),
        Effect::Consult(consult) => {
            let replacement = if let Question::BeforeTool(_) = consult.question {
                Answer::Result
            } else {
                Answer::Text
            };
            Input::Ruled(consult.ruling(match rng.u32(..400) {
                0..=2 => Some(Answer::Failure(
                    Code::ExtensionFailed.because("down").into(),
                )),
                3..=6 => Some(Answer::Refusal("no".to_owned())),
                7..=20 => Some(replacement("true".to_owned())),
                _ => None,
            }))
        }
        Effect::CallRemote(_) if fails => Input::Remote(RemoteReply {
            end: Err(Code::RemoteRequestFailed.because("down")),
            usage: None,
            attached: None,
        }),
        Effect::CallRemote(_) => {
            let ask = RemoteAsk {
                remote_id: "theirs".to_owned(),
                kind: ApprovalKind::Tool,
                tool_name: "remote".to_owned(),
                arguments_json: "{}".to_owned(),
                question: None,
                subagent_path: Vec::new(),
                roles: Vec::new(),
            };
            let answer = RemoteEnd::Answered {
                reason: FinishReason::Stop,
                text: "said".to_owned(),
                object_json: None,
            };
            let (end, usage) = if rng.bool() {
                (RemoteEnd::Paused(ask), None)
            } else {
                (answer, Some(usage))
            };
            Input::Remote(RemoteReply {
                end: Ok(end),
                usage,
                attached: None,
            })
        }
    }
}

fn requested_call(rng: &mut Rng, prompt: &Prompt) -> RequestedCall {
    let offered = prompt.tools.iter().map(|tool| tool.name.as_str());
    let name = rng
        .choice(
            offered
                .chain(["task", "task", "task", "task", "invented"])
                .collect::<Vec<_>>(),
        )
        .unwrap();
    let task_id = format!("task_{}", rng.u32(1..4));
    let arguments = match name {
        _ if rng.u32(..30) == 0 => json!("not an object"),
        "task" => json!({
            "agent": rng.choice(["helper", "helper", "helper", "far"]),
            "prompt": "work",
            "background": rng.bool(),
            "taskId": (rng.u32(..3) == 0).then_some(task_id),
            "mode": (rng.u32(..4) == 0).then_some("fork"),
        }),
        "agent_await" => json!({ "taskId": task_id, "timeoutMs": rng.choice([None, Some(20)]) }),
        "agent_cancel" => json!({ "taskId": task_id }),
        "ask_question" => json!({ "question": "?" }),
        "consult" => json!({ "prompt": "advise" }),
        _ => Value::Object(Default::default()),
    };
    RequestedCall {
        name: name.to_owned(),
        arguments: arguments.to_string(),
        ..RequestedCall::default()
    }
}
