//! The model and the tools, which play the plan and record all that they are asked.

use std::time::{Duration, Instant};

use super::{
    outside::{Outside, Provider, ToolServer},
    plan::{self, Move},
    records::{Effect, Records, Request, input_tokens, stamp},
};
use crate::support::*;

/// Each process gets its own name as the provider's key, so that the model knows who asks.
pub const NAME_VARIABLE: &str = "PROCESS_NAME";

pub fn define(s: &mut Scenario, records: &Records) -> Outside {
    let tools = [
        ("read", json!({ "idempotent": true })),
        ("write", json!({})),
        ("pay", json!({ "needs_approval": "always" })),
    ];
    for (name, options) in tools {
        let records = records.clone();
        s.tool_with(name, options, move |hit| perform(name, hit, &records));
    }
    let tool_server = ToolServer::start(s.address());
    s.config["tools"]["read"]["http"]["url"] =
        format!("http://{}/read", tool_server.address).into();
    let provider = Provider::default();
    // These two run as commands, for which each process has one place. So calls queue, and faults
    // find them waiting.
    for name in ["write", "pay"] {
        let url = s.config["tools"][name]
            .as_object_mut()
            .unwrap()
            .remove("http")
            .unwrap()["url"]
            .take();
        let post = r#"exec curl --silent --fail --json @- --header "Idempotency-Key: $RETINUE_IDEMPOTENCY_KEY" "$0""#;
        let run = json!(["sh", "-c", post, url]);
        s.config["tools"][name]["command"] =
            json!({ "run": run, "env": ["PATH", "RETINUE_IDEMPOTENCY_KEY"] });
    }
    for name in ["lead", "desk", "helper"] {
        let records = records.clone();
        let options = json!({
            "tools": ["read", "write", "pay"],
            "subagents": ["helper"],
            "max_subagent_depth": 2,
        });
        let provider = provider.clone();
        s.agent(name, options, move |asked| {
            provider.refusal().unwrap_or_else(|| reply(asked, &records))
        });
        s.config["providers"][name]["api_key_env"] = NAME_VARIABLE.into();
    }
    s.config["agents"]["lead"]["handoffs"] = json!(["desk"]);
    Outside {
        provider,
        tool_server,
    }
}

/// Slow enough that faults find calls in flight.
fn taking_time(answer: Answer, longest_ms: u64) -> Answer {
    Answer {
        pace: Duration::from_millis(fastrand::u64(..longest_ms)),
        ..answer
    }
}

fn perform(tool: &str, hit: &Hit, records: &Records) -> Answer {
    if hit.body.is_null() {
        return Answer::refusal(
            400,
            "the command outlived the process that was to give it its arguments",
        );
    }
    let path = text(&hit.body["path"]);
    let mut notes = records.read();
    notes.quote(text(&hit.body["stamp"]));
    let key = hit.header("idempotency-key").to_owned();
    let amount = hit.body["amount"].as_u64().unwrap();
    notes
        .effects
        .entry((tool.to_owned(), path.to_owned()))
        .or_default()
        .push(Effect {
            key,
            amount,
            at: Instant::now(),
        });
    taking_time(Answer::plain(format!("{tool}@{path}")), 120)
}

fn reply(asked: &Asked, records: &Records) -> Answer {
    let [path, job, ..] = asked.input().split(' ').collect::<Vec<_>>()[..] else {
        panic!("{}", asked.input())
    };
    let mut notes = records.read();
    let number = notes.requests.len();
    let follows = notes.quote(&String::from_utf8_lossy(&asked.hit.bytes));
    notes.requests.push(Request {
        path: path.to_owned(),
        step: asked.step,
        process: asked.hit.header("authorization").replace("Bearer ", ""),
        at: Instant::now(),
        follows,
        stored_by: None,
    });
    let stamp = stamp(number);
    let child =
        |(number, job), more| task_with("helper", &format!("{path}.{number} {job} {stamp}"), more);
    let arguments =
        json!({ "path": path, "stamp": stamp, "amount": plan::amount(plan::Verdict::Approve) });
    let mut answer = match plan::moves(job).into_iter().nth(asked.step) {
        None => say(format!("{} {stamp}", plan::answer(path, &results(asked)))),
        Some(Move::Tools(tools)) => {
            calls(tools.into_iter().map(|tool| call(tool, arguments.clone())))
        }
        Some(Move::Tasks(children)) => {
            calls(children.into_iter().map(|next| child(next, json!({}))))
        }
        Some(Move::Background(children)) => calls(
            children
                .into_iter()
                .map(|next| child(next, json!({ "background": true }))),
        ),
        Some(Move::AwaitBackground(children)) => {
            let ids: Vec<_> = (1..=children.len())
                .map(|number| format!("task_{number}"))
                .collect();
            with_stamp(
                calls([call("agent_await", json!({ "taskIds": ids }))]),
                &stamp,
            )
        }
        Some(Move::Resume(number, job)) => {
            calls([child((number, job), json!({ "taskId": "task_1" }))])
        }
        Some(Move::HandOff) => calls([call("transfer_to_desk", json!({ "reason": stamp }))]),
    };
    let usage = format!(r#""prompt_tokens":{}"#, input_tokens(number));
    answer
        .parts
        .iter_mut()
        .for_each(|part| *part = part.replace(r#""prompt_tokens":10"#, &usage));
    taking_time(answer, 20)
}

fn with_stamp(mut answer: Answer, stamp: &str) -> Answer {
    answer.parts.splice(
        ..0,
        Answer::events([chunk(json!({ "content": stamp }), None)]).parts,
    );
    answer
}

/// What this turn's calls gave, without stamps, footers and receipts.
fn results(asked: &Asked) -> Vec<String> {
    let first_word = |text: &str| {
        text.split_whitespace()
            .next()
            .unwrap_or_default()
            .to_owned()
    };
    let turn = asked
        .messages
        .rsplit(|message| message["role"] == "user")
        .next()
        .unwrap();
    let contents = turn
        .iter()
        .filter(|message| message["role"] == "tool")
        .map(|message| text(&message["content"]));
    let read = |content: &str| match serde_json::from_str::<Value>(content) {
        Err(_) => vec![first_word(content)],
        Ok(failed) if failed["code"].is_string() => vec![text(&failed["code"]).to_owned()],
        Ok(awaited) => items(&awaited["tasks"])
            .iter()
            .map(|task| first_word(task["result"].as_str().unwrap_or("unfinished")))
            .collect(),
    };
    contents.flat_map(read).collect()
}
