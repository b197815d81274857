//! What the seed makes up: teams, runs, replies and decisions.

use std::path::Path;

use fastrand::Rng;
use retinue_agent::{
    Completion, Consult, ConsultRequest, ExtensionRequest, Prompt, ProposedCall, RemoteAsk,
    RemoteEnd, RemoteReply, Team,
};
use retinue_config::Config;
use retinue_model::{
    Answer, ApprovalKind, BusyPolicy, Caller, Code, Decider, Decision, FinishReason, NewRun,
    Opening, Principal, RunContext, RunId, Session, SessionId, Tenant, Usage,
};
use retinue_proto::FORMAT;
use serde_json::{Value, json};

pub const TOKENS_PER_CALL: u64 = 1500;
/// The text of every reply.
pub const SAID: &str = "said";

const USAGE: Usage = Usage {
    input_tokens: Some(10),
    output_tokens: Some(TOKENS_PER_CALL - 10),
    model_calls: 1,
    ..Usage::UNKNOWN
};

pub fn config(rng: &mut Rng) -> Config {
    let http = json!({ "url": "http://127.0.0.1/unused" });
    let agents = json!({
        "far": { "description": "Remote", "remote": http },
        "lead": agent(rng, "desk"),
        "desk": agent(rng, "lead"),
        "helper": agent(rng, "desk"),
    });
    let expires = rng.choice(["1h", "60ms"]);
    let tools = json!({
        "read": { "http": http, "read_only": true },
        "write": { "command": ["unused"] },
        "gated": { "http": http, "needs_approval": "always", "approval_expires": expires },
        "once": { "http": http, "needs_approval": "once" },
        "client": { "caller": true },
        "consult": { "delegate": { "agent": "helper", "context": "full-history", "max_depth": 2 } },
    });
    let config = json!({ "extensions": { "code": http }, "tools": tools, "agents": agents });
    Config::parse(&config.to_string(), Path::new("simulated"), None).unwrap()
}

fn agent(rng: &mut Rng, hands_off_to: &str) -> Value {
    let extension = json!({ "extension": "code/f" });
    let handoff = match rng.choice([None, Some("remove_tool_calls"), Some("last_user_message")]) {
        Some(Some(filter)) => json!({ "agent": hands_off_to, "input_filter": filter }),
        _ => json!(hands_off_to),
    };
    let mut agent = json!({
        "model": "ollama/m",
        "description": "Local",
        "tools": ["read", "write", "gated", "once", "client", "consult"],
        "subagents": ["helper", "far"],
        "subagent_options": {
            "max_concurrent": rng.u32(1..3),
            "await_background_on_finish": rng.bool(),
        },
        "handoffs": [handoff],
        "max_subagent_depth": rng.u32(1..4),
        "max_steps": rng.u32(2..6),
        "max_handoffs": 2,
        "ask_question": true,
    });
    if rng.bool() {
        agent["tool_concurrency"] = json!(rng.u32(1..3));
    }
    match rng.u32(..3) {
        0 => agent["approve"] = json!("tool == 'once'"),
        1 => agent["approve"] = extension.clone(),
        _ => {}
    }
    if rng.u32(..3) == 0 {
        let hooks = [
            "before_model",
            "after_model",
            "before_tool",
            "after_tool",
            "on_handoff",
            "on_run_end",
        ];
        agent["hooks"] = hooks.into_iter().map(|hook| (hook, "code/f")).collect();
    }
    if rng.u32(..4) == 0 {
        agent["guardrails"] = json!([{ "on": ["input", "tool"], "extension": "code/f" }]);
    }
    if rng.u32(..4) == 0 {
        let rule = json!({ "tool": ["task", "transfer_*"], "when": extension, "action": "ask" });
        agent["permissions"] = json!([rule]);
    }
    agent
}

pub fn new_run(rng: &mut Rng, team: &Team, turn: u32) -> NewRun {
    let user = Principal::new("user");
    let caller = Caller {
        tenant: Tenant::new("t"),
        principal: user.clone(),
        roles: Vec::new(),
    };
    // Ids sort by age.
    let id = RunId::new(format!("run_{turn:08x}{:024x}", rng.u64(..)));
    let mut context = RunContext::new(id, caller, "lead".to_owned());
    context.session = Some(Session {
        owner: user,
        id: SessionId::new("s"),
    });
    context.max_subagent_depth = team.config.agents["lead"]
        .local()
        .unwrap()
        .max_subagent_depth;
    context.limits.max_tokens = rng.choice([10_000, 90_000, 90_000, 90_000]);
    context.limits.max_duration_ms = (rng.u32(..10) == 0).then_some(300);
    NewRun {
        history: Vec::new(),
        context,
        opening: Opening::with("go"),
        if_busy: BusyPolicy::Queue,
        format: FORMAT,
    }
}

pub fn decision(rng: &mut Rng, kind: ApprovalKind) -> Decision {
    let reviewer = Decider::Person(Principal::new("reviewer"));
    if rng.u32(..4) == 0 {
        return Decision::rejection(reviewer, "");
    }
    let supplies_result = match kind {
        ApprovalKind::Tool => false,
        ApprovalKind::OutcomeUnknown => rng.bool(),
        _ => true,
    };
    Decision {
        result: supplies_result.then(|| "supplied".to_owned()),
        ..Decision::approval(reviewer)
    }
}

pub fn completion(rng: &mut Rng, prompt: &Prompt) -> Completion {
    let calls = rng.usize(..4);
    Completion {
        model: "ollama/m".to_owned(),
        text: SAID.to_owned(),
        calls: (0..calls).map(|_| call(rng, prompt)).collect(),
        finish_reason: FinishReason::Stop,
        usage: Some(USAGE),
        ..Completion::default()
    }
}

fn call(rng: &mut Rng, prompt: &Prompt) -> ProposedCall {
    let mut names: Vec<_> = prompt.tools.iter().map(|tool| tool.name.as_str()).collect();
    names.extend(["task", "task", "task", "task", "invented"]);
    let name = rng.choice(names).unwrap();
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
        _ => json!({}),
    };
    ProposedCall {
        name: name.to_owned(),
        arguments: arguments.to_string(),
        ..Default::default()
    }
}

pub fn answer(rng: &mut Rng, consult: &Consult) -> Answer {
    let is_before_tool = matches!(
        &consult.request,
        ConsultRequest::Extension(_, request) if matches!(**request, ExtensionRequest::BeforeTool(_))
    );
    match rng.u32(..400) {
        0..=2 => Answer::Failed(Code::ExtensionFailed.because("down")),
        3..=6 => Answer::Refused("no".to_owned()),
        7..=20 if is_before_tool => Answer::Result("true".to_owned()),
        7..=20 => Answer::Text("true".to_owned()),
        _ => Answer::Proceed,
    }
}

pub fn remote_reply(rng: &mut Rng) -> RemoteReply {
    if rng.bool() {
        let reason = FinishReason::Stop;
        let answer = RemoteEnd::Answered {
            files: Vec::new(),
            reason,
            text: SAID.to_owned(),
            object_json: None,
        };
        return RemoteReply {
            end: Ok(answer),
            usage: Some(USAGE),
            handle: None,
        };
    }
    let ask = RemoteAsk {
        remote_id: "theirs".to_owned(),
        kind: ApprovalKind::Tool,
        tool_name: "remote".to_owned(),
        arguments_json: "{}".to_owned(),
        question: None,
        subagent_path: Vec::new(),
        roles: Vec::new(),
    };
    RemoteReply {
        end: Ok(RemoteEnd::Paused(ask)),
        usage: None,
        handle: None,
    }
}
