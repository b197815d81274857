//! Damaged copies of valid input, for everything that this project parses. `FUZZ_CASES` makes it
//! longer.

mod damage;

use std::{
    fs,
    path::Path,
    sync::{Arc, Mutex},
};

use damage::{Damage, each_case};
use futures::future::BoxFuture;
use retinue_agent::{Completion, Item, Prompt, RemoteCall, RemoteEnd, RemoteRequest, ShownResult};
use retinue_config::Config;
use retinue_mesh::{Files, LeaseKeeper, Store, web};
use retinue_model::{
    CallId, Caller, Claim, ConversationId, Epoch, Principal, Reply, RequestedCall, RunContext,
    RunId, TaskNumber, Tenant,
};
use retinue_models::{Listener, Models, Update};
use retinue_tools::CallContext;

use crate::support::{formats::Block, *};

/// A server that gives whichever answer it was last handed, and a configuration that reaches it.
async fn stand_in(config: impl Fn(&str) -> Value) -> (World, Arc<Mutex<Answer>>, Config) {
    let world = World::start().await;
    let next = Arc::new(Mutex::new(Answer::default()));
    let served = next.clone();
    let url = world.serve("any", move |_| served.lock().unwrap().clone());
    (
        world,
        next,
        Config::parse(&config(&url).to_string(), Path::new("fuzz.yaml"), None).unwrap(),
    )
}

/// These inputs have no files, so no store is ever asked.
fn no_files() -> Files {
    Files::new(Store::remote(Vec::new(), Default::default()))
}

async fn fuzz_format(api: &str, valid: Answer) {
    let provider = |url: &str| {
        json!({
            "providers": { "p": { "api": api, "base_url": url, "max_retries": 0 } },
            "agents": { "a": { "model": "p/m" } },
        })
    };
    let (world, next, config) = stand_in(provider).await;
    let models = Models::new(&config, no_files());
    let owner = Caller {
        tenant: Tenant::new("t"),
        principal: Principal::new("p"),
        roles: Vec::new(),
    };
    let run = RunContext::new(RunId::generate(), owner, "lead".to_owned());
    let mut prompt = Prompt {
        agent: config.agents["a"].clone(),
        system: String::new(),
        templated_from: None,
        items: vec![Item::User("go".into()).into()],
        tools: Vec::new(),
        tool_choice: retinue_config::ToolChoice::Auto,
        is_for_summary: false,
        hosted_tools: Vec::new(),
        conversation: ConversationId::new("c"),
        generation: 0,
        streamed: true,
        may_be_masked: false,
        is_trial: false,
        estimated_tokens: 1,
        max_output_tokens: None,
        output: None,
        step: 1,
        own_steps: 0,
    };
    let keeper = endless_lease();
    each_case(async |damage| {
        *next.lock().unwrap() = damage.stream(&valid);
        let listener = StreamedText::default();
        let caller = retinue_models::Caller {
            run: &run,
            lease: &keeper.lease(),
            listener: &listener,
        };
        let outcome = models.complete(&prompt, &caller).await;
        assert!(
            world.hits("any")[0].body.is_object(),
            "the last reply, sent back, is not JSON"
        );
        world.forget_hits();
        let Ok(reply) = outcome else { return false };
        let streamed = listener.0.into_inner().unwrap();
        assert!(
            reply.text.starts_with(&streamed),
            "{streamed:?} was streamed for {:?}",
            reply.text
        );
        // The next request carries this reply back.
        prompt.items.splice(1.., [step_of(reply).into()]);
        true
    })
    .await;
}

#[derive(Default)]
struct StreamedText(Mutex<String>);

impl Listener for StreamedText {
    fn tell(&self, update: Update) -> BoxFuture<'_, ()> {
        if let Update::Text(text) = update {
            self.0.lock().unwrap().push_str(&text);
        }
        Box::pin(async {})
    }
}

fn step_of(completion: Completion) -> Item {
    let mut reply = Reply {
        model: completion.model,
        text: completion.text,
        provider_json: completion.provider_json,
        unfinished: completion.unfinished,
        ..Reply::default()
    };
    let mut results = Vec::new();
    for (number, call) in completion.calls.into_iter().enumerate() {
        reply.calls.push(RequestedCall {
            id: CallId::new(format!("call_{number}")),
            provider_id: call.provider_id,
            name: call.name,
            arguments: call.arguments,
            provider_json: call.provider_json,
            withheld: false,
        });
        results.push(ShownResult::new("ok".into(), false));
    }
    Item::Step {
        author: None,
        reply,
        results,
    }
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
    let piece = |index, id: &str, name: &str, arguments: &str| {
        json!({
            "tool_calls": [
                {
                    "index": index,
                    "id": id,
                    "extra": 1,
                    "function": { "name": name, "arguments": arguments },
                },
            ],
        })
    };
    let deltas = [
        json!({
            "reasoning_content": "hm",
            "reasoning_details": [{ "type": "reasoning.text", "index": 0, "text": "h" }],
        }),
        json!({
            "content": [{ "text": "نعم " }],
            "reasoning_details": [{ "type": "reasoning.text", "index": 0, "signature": "s" }],
        }),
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
        json!({
            "type": "approval.requested",
            "approvalId": "p",
            "toolName": "t",
            "args": {},
            "kind": "question",
            "question": { "text": "?", "options": ["a"] },
            "subagentPath": ["s"],
        }),
        json!({
            "type": "run.done",
            "finishReason": "awaiting-approval",
            "usage": { "inputTokens": 1, "modelCalls": 1 },
        }),
        json!({ "type": "run.done", "finishReason": "stop", "text": "ok", "object": {} }),
    ]);
    let call = RemoteCall {
        agent: config.agents["a"].clone(),
        conversation: ConversationId::new("s"),
        handle: Default::default(),
        id: String::new(),
        files: Vec::new(),
        request: RemoteRequest::Message("go".to_owned()),
    };
    let keeper = endless_lease();
    let caller = Caller {
        tenant: Tenant::new("t"),
        principal: Principal::new("p"),
        roles: Vec::new(),
    };
    let files = no_files();
    let context = CallContext {
        run: Arc::new(RunContext::new(RunId::generate(), caller, "a".to_owned())),
        agent: "a".to_owned(),
        subagent: None,
        claim: Claim {
            run_id: RunId::generate(),
            task: TaskNumber(1),
            epoch: Epoch(1),
        },
        span: None,
        lease: keeper.lease(),
    };
    each_case(async |damage| {
        *next.lock().unwrap() = damage.stream(&valid);
        world.forget_hits();
        let end = retinue_tools::remote::call(&call, &context, &files)
            .await
            .end;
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
    let schema = json!({
        "type": "object",
        "properties": { "n": { "$ref": "#/$defs/n" } },
        "$defs": { "n": { "enum": [1] } },
    });
    let config = json!({
        "providers": { "s": { "api": "script", "file": "script.yaml" } },
        "prices": { "s/m": { "input": 1, "output": 2 } },
        "agent_folders": ["team"],
        "extensions": { "ops": { "url": "http://127.0.0.1:1" } },
        "auth": { "api_keys": { "k": { "key_env": "K", "scopes": ["run"] } } },
        "tools": {
            "t": {
                "command": ["true"],
                "input": schema,
                "needs_approval": "args.n > 1 && 'x' in principal.roles",
                "timeout": "1m",
            },
            "d": { "delegate": { "agent": "b" } },
        },
        "agents": { "a": {
            "model": "s/m", "tools": ["t", "d", "ops/*"], "subagents": ["b"], "output": schema, "limits": { "max_cost_usd": 1 },
            "handoffs": [
                { "agent": "b", "input_filter": "last_user_message" },
            ], "permissions": [{ "tool": "t", "action": "ask" }],
            "guardrails": [{ "on": "input", "regex": "a+" }],
        } },
    });
    let script = json!({
        "a": [
            {
                "when": "x",
                "delay": "1s",
                "text": "{input}",
                "calls": [{ "tool": "t", "args": { "n": 1 } }],
            },
        ],
    });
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
        let clean = web::redact(echoed, std::slice::from_ref(&secret));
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
