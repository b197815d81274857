//! Damaged copies of valid input, for everything that this project parses. `FUZZ_CASES` makes it
//! longer.

mod damage;

use std::{
    fs,
    path::Path,
    sync::{Arc, Mutex},
};

use damage::{Damage, each_case};
use retinue_agent::{Item, Prompt, RemoteCall, RemoteEnd, RemoteRequest, Shown};
use retinue_config::Config;
use retinue_mesh::LeaseKeeper;
use retinue_mesh::web;
use retinue_models::{Models, Progress, Sink};
use retinue_tools::Site;

use crate::support::{formats::Block, *};

/// A server that gives whichever answer it was last handed, and a configuration that reaches it.
async fn stand_in(config: impl Fn(&str) -> Value) -> (World, Arc<Mutex<Answer>>, Config) {
    let (world, next) = (
        World::start().await,
        Arc::new(Mutex::new(Answer::default())),
    );
    let served = next.clone();
    let url = world.serve("any", move |_| served.lock().unwrap().clone());
    (
        world,
        next,
        Config::parse(&config(&url).to_string(), Path::new("fuzz.yaml"), None).unwrap(),
    )
}

async fn fuzz_format(api: &str, valid: Answer) {
    let provider = |url: &str| json!({ "providers": { "p": { "api": api, "base_url": url, "max_retries": 0 } }, "agents": { "a": { "model": "p/m" } } });
    let (world, next, config) = stand_in(provider).await;
    let models = Models::new(&config);
    let mut prompt = Prompt {
        agent: config.agents["a"].clone(),
        system: String::new(),
        items: vec![Item::User("go".to_owned(), Vec::new()).into()],
        tools: Vec::new(),
        hosted_tools: Vec::new(),
        conversation: String::new(),
        generation: 0,
        streamed: true,
        may_be_masked: false,
        max_output_tokens: None,
        output: None,
        step: 1,
        own_steps: 0,
    };
    let keeper = endless_lease();
    each_case(async |damage| {
        *next.lock().unwrap() = damage.stream(&valid);
        let (sender, mut progress) = tokio::sync::mpsc::channel::<Progress>(10_000);
        let outcome = models.reply(&prompt, &keeper.lease(), &Sink(&sender)).await;
        assert!(
            world.hits("any")[0].body.is_object(),
            "the last reply, sent back, is not JSON"
        );
        world.forget_hits();
        let Ok(mut reply) = outcome else { return false };
        let pieces = std::iter::from_fn(|| progress.try_recv().ok());
        let streamed: String = pieces
            .filter_map(|piece| {
                if let Progress::Text(text) = piece {
                    Some(text)
                } else {
                    None
                }
            })
            .collect();
        assert!(
            reply.text.starts_with(&streamed),
            "{streamed:?} was streamed for {:?}",
            reply.text
        );
        // The next request carries this reply back.
        reply
            .calls
            .iter_mut()
            .zip(0..)
            .for_each(|(call, number)| call.id = format!("call_{number}"));
        let results = reply
            .calls
            .iter()
            .map(|_| Shown {
                content: "ok".to_owned(),
                ..Shown::default()
            })
            .collect();
        prompt.items.splice(
            1..,
            [Item::Step {
                author: String::new(),
                reply,
                results,
            }
            .into()],
        );
        true
    })
    .await;
}

fn blocks() -> [Block; 4] {
    [
        Block::Thinking("hm"),
        Block::Text("نعم "),
        Block::Call("f", json!({ "n": 1 })),
        Block::Text("so"),
    ]
}

#[tokio::test]
async fn chat_completions() {
    let piece = |index, id: &str, name: &str, arguments: &str| json!({ "tool_calls": [{ "index": index, "id": id, "extra": 1, "function": { "name": name, "arguments": arguments } }] });
    let deltas = [
        json!({ "reasoning_content": "hm", "reasoning_details": [{ "type": "reasoning.text", "index": 0, "text": "h" }] }),
        json!({ "content": [{ "text": "نعم " }], "reasoning_details": [{ "type": "reasoning.text", "index": 0, "signature": "s" }] }),
        piece(0, "a", "f", "{\"n\""),
        piece(1, "b", "g", "{}"),
        piece(0, "", "", ":1}"),
    ];
    let mut valid = Answer::events(deltas.map(|delta| chunk(delta, None)));
    valid.parts.extend(say("so").parts);
    fuzz_format("openai-chat", valid).await;
}

#[tokio::test]
async fn responses() {
    fuzz_format("openai-responses", formats::responses(&blocks())).await;
}

#[tokio::test]
async fn messages() {
    fuzz_format(
        "anthropic",
        formats::messages(&Hit::default(), &[&[Block::Search], &blocks()[..]].concat()),
    )
    .await;
}

#[tokio::test]
async fn a_remote_agents_stream() {
    let (world, next, config) =
        stand_in(|url| json!({ "agents": { "a": { "remote": { "url": url } } } })).await;
    let valid = Answer::events([
        json!({ "type": "error", "error": { "message": "no" }, "subagent": null }),
        json!({ "type": "approval.requested", "approvalId": "p", "toolName": "t", "args": {}, "kind": "question", "question": { "text": "?", "options": ["a"] }, "subagentPath": ["s"] }),
        json!({ "type": "run.done", "finishReason": "awaiting-approval", "usage": { "inputTokens": 1, "modelCalls": 1 } }),
        json!({ "type": "run.done", "finishReason": "stop", "text": "ok", "object": {} }),
    ]);
    let call = RemoteCall {
        agent: config.agents["a"].clone(),
        session: "s".to_owned(),
        attached: Default::default(),
        id: String::new(),
        request: RemoteRequest::Message("go".to_owned()),
    };
    let keeper = endless_lease();
    let site = Site {
        run: Arc::default(),
        agent: String::new(),
        subagent: None,
        task: 1,
        span: 0,
        lease: keeper.lease(),
    };
    each_case(async |damage| {
        *next.lock().unwrap() = damage.stream(&valid);
        world.forget_hits();
        let end = retinue_tools::remote::call(&call, &site).await.end;
        if let Ok(RemoteEnd::Paused(ask)) = &end {
            assert!(
                !ask.remote_id.is_empty()
                    && serde_json::from_str::<Value>(&ask.arguments_json).is_ok(),
                "{ask:?}"
            );
        }
        end.is_ok()
    })
    .await;
}

#[tokio::test]
async fn configuration_scripts_and_front_matter() {
    let folder = tempfile::tempdir().unwrap();
    fs::create_dir(folder.path().join("team")).unwrap();
    let schema = json!({ "type": "object", "properties": { "n": { "$ref": "#/$defs/n" } }, "$defs": { "n": { "enum": [1] } } });
    let config = json!({
        "providers": { "s": { "api": "script", "file": "script.yaml" } },
        "prices": { "s/m": { "input": 1, "output": 2 } },
        "agent_folders": ["team"],
        "extensions": { "ops": { "url": "http://127.0.0.1:1" } },
        "auth": { "api_keys": { "k": { "key_env": "K", "scopes": ["run"] } } },
        "tools": {
            "t": { "command": ["true"], "input": schema, "needs_approval": "args.n > 1 && 'x' in principal.roles", "timeout": "1m" },
            "d": { "delegate": { "agent": "b" } },
        },
        "agents": { "a": {
            "model": "s/m", "tools": ["t", "d", "ops/*"], "subagents": ["b"], "output": schema, "limits": { "max_cost_usd": 1 },
            "handoffs": [{ "agent": "b", "input_filter": "last_user_message" }], "permissions": [{ "tool": "t", "action": "ask" }],
            "guardrails": [{ "on": "input", "regex": "a+" }],
        } },
    });
    let script = json!({ "a": [{ "when": "x", "delay": "1s", "text": "{input}", "calls": [{ "tool": "t", "args": { "n": 1 } }] }] });
    let markdown = "---\nmodel: s/m\ndescription: 'مساعد'\ntools: [t]\n---\nHelp.\n";
    each_case(async |damage| {
        let mut texts = [
            format!("{config:#}"),
            format!("{script:#}"),
            markdown.to_owned(),
        ];
        let chosen = &mut texts[[0, 0, 0, 1, 2][damage.below(5)]];
        *chosen = damage.text(chosen);
        fs::write(folder.path().join("script.yaml"), &texts[1]).unwrap();
        fs::write(folder.path().join("team/b.md"), &texts[2]).unwrap();
        let problems = Config::parse(&texts[0], &folder.path().join("retinue.yaml"), None).err();
        problems
            .inspect(|found| {
                assert!(
                    found.0.iter().all(|problem| !problem.cause.is_empty()),
                    "{found:?}"
                )
            })
            .is_none()
    })
    .await;
}

#[tokio::test]
async fn redaction() {
    let secret = "sk/a+b".into();
    each_case(async |damage: &mut Damage| {
        let echoed = damage.text(r"نعم sk/a+b, sk\/a\u002Bb and sk%2Fa%2bb 100%");
        let clean = web::redact(echoed, Some(&secret));
        assert!(
            ["sk/a+b", r"sk\/a\u002Bb", "sk%2Fa%2bb"]
                .iter()
                .all(|spelling| !clean.contains(spelling)),
            "{clean}"
        );
        clean.matches("[redacted]").count() == 3
    })
    .await;
}

fn endless_lease() -> LeaseKeeper {
    LeaseKeeper::new(Some(
        tokio::time::Instant::now() + std::time::Duration::from_secs(365 * 24 * 3600),
    ))
}
