//! The three wire formats, alone and together.

use std::sync::atomic::{AtomicUsize, Ordering};

use base64::prelude::*;

use crate::support::{
    formats::{self, Block, Block::*},
    *,
};

scenarios![
    one_conversation_with_reasoning_passes_through_all_three_formats,
    a_conversation_left_ending_in_an_assistant_message_is_valid_everywhere,
    settings_and_images_go_to_each_provider_in_its_own_form,
    a_paused_hosted_tool_is_asked_to_go_on,
    errors_inside_a_stream_are_retried_in_every_format,
    the_usual_providers_need_only_their_key,
];

/// An agent on `api` that gives these replies one after another, and then repeats the last.
pub fn agent_on(
    s: &mut Scenario,
    api: &'static str,
    name: &str,
    options: Value,
    replies: Vec<Vec<Block>>,
) {
    s.agent(name, options, |_| say("unused"));
    let asked = AtomicUsize::new(0);
    let url = s.serve_checked(
        name,
        if api == "anthropic" {
            formats::check_messages
        } else {
            formats::check_responses
        },
        move |hit| {
            let blocks = &replies[asked.fetch_add(1, Ordering::Relaxed).min(replies.len() - 1)];
            if api == "anthropic" {
                formats::messages(hit, blocks)
            } else {
                formats::responses(blocks)
            }
        },
    );
    s.config["providers"][name] = json!({ "api": api, "base_url": url });
}

fn body(s: &Scenario, name: &str) -> Value {
    s.hits(name).pop().unwrap().body
}

async fn one_conversation_with_reasoning_passes_through_all_three_formats(mut s: Scenario) {
    s.tool("look", json!({ "needs_approval": "once" }));
    let work = |thought, to| {
        vec![
            vec![
                Thinking(thought),
                Text("Looking."),
                Call("look", json!({ "n": 1 })),
            ],
            vec![Thinking(thought), Call(to, json!({}))],
        ]
    };
    let options = |to: &str, reasoning: Value| {
        json!({
            "tools": ["look"],
            "handoffs": [to],
            "reasoning": reasoning,
            "max_steps": 20,
        })
    };
    let lead = [
        work("private-a", "transfer_to_second"),
        vec![vec![Thinking("private-a"), Text("All done.")]],
    ]
    .concat();
    agent_on(
        &mut s,
        "anthropic",
        "lead",
        options(
            "second",
            json!({ "type": "enabled", "budget_tokens": 2000 }),
        ),
        lead,
    );
    agent_on(
        &mut s,
        "openai-responses",
        "second",
        options("third", json!("high")),
        work("private-b", "transfer_to_third"),
    );
    let thought = chunk(json!({ "reasoning_content": "private-c" }), None);
    s.agent("third", options("lead", json!("low")), move |asked| {
        let mut answer = calls([if asked.step == 4 {
            call("look", json!({}))
        } else {
            call("transfer_to_lead", json!({}))
        }]);
        answer.parts.insert(0, format!("data: {thought}\n\n"));
        answer
    });

    s.config["prices"]["lead/m"] = json!({ "input": 1e6, "cached_input": 0, "output": 0 });
    let mut reply = s.chat("go").await;
    for _ in 0..3 {
        s.crash();
        reply = s.approve(&reply.pending()[0]).await;
    }
    let usage = &reply.assert_answers("All done.").done()["usage"];
    assert_eq!(
        (
            &usage["totalTokens"],
            &usage["byModel"]["lead/m"]["cachedTokens"]
        ),
        (&json!(105), &json!(12))
    );
    assert_eq!(
        usage["byModel"]["lead/m"]["costUsd"],
        3.0 * (3.0 + 3.0 * 1.25),
        "three calls, each with cache writes"
    );
    for (name, own) in [
        ("lead", "private-a"),
        ("second", "private-b"),
        ("model-third", "private-c"),
    ] {
        let sent = Value::from_iter(s.hits(name).into_iter().map(|hit| hit.body)).to_string();
        assert!(
            sent.contains(own) && sent.matches("private-").count() == sent.matches(own).count(),
            "{name} got {sent}"
        );
    }
    assert_eq!(
        pluck(
            items(&s.hits("lead")[1].body["messages"][1]["content"]),
            "type"
        ),
        json!(["thinking", "text", "tool_use"])
    );
    assert_eq!(
        body(&s, "second")["input"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|item| item["phase"] == "commentary")
            .count(),
        1
    );

    s.crash();
    s.config["agents"]["lead"]["instructions"] = "Changed, which voids every signature.".into();
    s.chat("again").await.assert_answers("All done.");
    assert!(!body(&s, "lead").to_string().contains("private-"));
}

async fn a_conversation_left_ending_in_an_assistant_message_is_valid_everywhere(mut s: Scenario) {
    let filtered =
        |to: &str| json!({ "handoffs": [{ "agent": to, "input_filter": "remove_tool_calls" }] });
    agent_on(
        &mut s,
        "openai-responses",
        "lead",
        filtered("second"),
        vec![vec![
            Text("Passing you on."),
            Call("transfer_to_second", json!({})),
        ]],
    );
    let second = vec![
        vec![Text("\n"), Call("no such.tool", json!({}))],
        vec![Text("Again."), Call("transfer_to_third", json!({}))],
    ];
    agent_on(&mut s, "anthropic", "second", filtered("third"), second);
    s.agent("third", json!({ "handoffs": ["last"] }), |_| {
        calls([call("transfer_to_last", json!({}))])
    });
    agent_on(
        &mut s,
        "anthropic",
        "last",
        json!({}),
        vec![vec![Text("Here.")]],
    );
    s.chat("go").await.assert_answers("Here.");
    assert_eq!(
        pluck(&s.last("third").messages, "role"),
        json!(["user", "assistant", "user", "assistant", "user"])
    );
    assert_eq!(body(&s, "last")["tool_choice"], json!({ "type": "none" }));
}

async fn settings_and_images_go_to_each_provider_in_its_own_form(mut s: Scenario) {
    let schema = json!({
        "type": "object",
        "properties": { "ok": { "type": "boolean" } },
        "additionalProperties": false,
    });
    let options = json!({
        "reasoning": "high",
        "hosted_tools": ["web_search"],
        "output": schema,
        "max_output_tokens": 4,
        "temperature": 0.5,
    });
    agent_on(
        &mut s,
        "anthropic",
        "claude",
        options.clone(),
        vec![vec![Text("{}")]],
    );
    agent_on(
        &mut s,
        "openai-responses",
        "gpt",
        options.clone(),
        vec![vec![Text("{}")]],
    );
    s.agent("chat", options, |_| say("{}"));
    s.config["providers"]["chat"]["structured_output"] = true.into();
    let loose = json!({ "output": { "type": "object", "properties": { "n": { "minimum": 1 } } } });
    agent_on(&mut s, "anthropic", "loose", loose, vec![vec![Text("{}")]]);
    let png = BASE64_STANDARD.encode(b"\x89PNG picture");
    let images =
        json!([{ "data": png, "mediaType": "image/png" }, { "url": "https://example.com/a.png" }]);
    for agent in ["claude", "gpt", "chat", "loose"] {
        assert_eq!(
            s.rpc(
                "RunService/Run",
                json!({ "agent": agent, "input": "look", "images": images })
            )
            .await["run"]["objectJson"],
            "{}"
        );
    }

    let data_url = format!("data:image/png;base64,{png}");
    for (name, pointer, expected) in [
        (
            "claude",
            "/thinking",
            json!({ "type": "adaptive", "display": "summarized" }),
        ),
        (
            "claude",
            "/output_config",
            json!({ "effort": "high", "format": { "type": "json_schema", "schema": schema } }),
        ),
        ("claude", "/tools/0/name", json!("web_search")),
        ("claude", "/system/0/cache_control/type", json!("ephemeral")),
        (
            "claude",
            "/messages/0/content/0/source",
            json!({ "type": "base64", "media_type": "image/png", "data": png }),
        ),
        ("gpt", "/reasoning/effort", json!("high")),
        ("gpt", "/include", json!(["reasoning.encrypted_content"])),
        ("gpt", "/tools", json!([{ "type": "web_search" }])),
        ("gpt", "/text/format/schema", schema.clone()),
        ("gpt", "/input/1/content/1/image_url", json!(data_url)),
        ("model-chat", "/reasoning_effort", json!("high")),
        ("model-chat", "/web_search_options", json!({})),
        (
            "model-chat",
            "/response_format/json_schema/schema",
            schema.clone(),
        ),
        (
            "model-chat",
            "/messages/1/content/2/image_url/url",
            json!("https://example.com/a.png"),
        ),
    ] {
        assert_eq!(
            body(&s, name).pointer(pointer),
            Some(&expected),
            "{name} {pointer}"
        );
    }
    assert_eq!(
        body(&s, "loose").get("output_config"),
        None,
        "a schema that the API would refuse is only checked here"
    );
    let mislabelled = json!({
        "agent": "chat",
        "input": "look",
        "images": [{ "data": png, "mediaType": "image/jpeg" }],
    });
    s.try_rpc("RunService/Run", mislabelled)
        .await
        .assert_refused(400, "INVALID_ARGUMENT");
}

async fn a_paused_hosted_tool_is_asked_to_go_on(mut s: Scenario) {
    let hosted =
        json!({ "hosted_tools": [{ "type": "web_search_20260209", "name": "web_search" }] });
    agent_on(
        &mut s,
        "anthropic",
        "lead",
        hosted,
        vec![vec![Search], vec![Text("The news.")]],
    );
    s.chat("go").await.assert_answers("The news.");
    let sent = body(&s, "lead");
    assert_eq!(
        (
            &sent["messages"][1]["content"][0]["input"],
            items(&sent["messages"]).len()
        ),
        (&json!({ "query": "news" }), 2)
    );
}

async fn errors_inside_a_stream_are_retried_in_every_format(mut s: Scenario) {
    let overloaded =
        json!({ "type": "error", "error": { "type": "overloaded_error", "message": "busy" } });
    let failed = json!({
        "type": "response.failed",
        "response": { "status": "failed", "error": { "message": "busy" } },
    });
    for (name, api, error) in [
        ("claude", "anthropic", overloaded),
        ("gpt", "openai-responses", failed),
    ] {
        agent_on(&mut s, api, name, json!({}), Vec::new());
        let attempt = AtomicUsize::new(0);
        s.serve(name, move |hit| {
            let mut whole = if api == "anthropic" {
                formats::messages(hit, &[Text("whole")])
            } else {
                formats::responses(&[Text("whole")])
            };
            match attempt.fetch_add(1, Ordering::Relaxed) {
                0 => return Answer::events([error.clone()]),
                1 => whole.parts.truncate(whole.parts.len() - 2),
                _ => {}
            }
            whole
        });
    }
    for name in ["claude", "gpt"] {
        let run = s
            .rpc("RunService/Run", json!({ "agent": name, "input": "go" }))
            .await;
        assert_eq!(
            (&run["run"]["text"], s.hits(name).len()),
            (&json!("whole"), 3)
        );
    }
}

async fn the_usual_providers_need_only_their_key(mut s: Scenario) {
    s.tool("look", json!({}));
    let providers = [
        ("openai", "OPENAI_API_KEY", "/responses", "authorization"),
        (
            "anthropic",
            "ANTHROPIC_API_KEY",
            "/v1/messages",
            "x-api-key",
        ),
        (
            "openrouter",
            "OPENROUTER_API_KEY",
            "/chat/completions",
            "authorization",
        ),
        (
            "gemini",
            "GEMINI_API_KEY",
            "/chat/completions",
            "authorization",
        ),
        ("ollama", "", "/chat/completions", "authorization"),
    ];
    for (name, variable, ..) in providers {
        // Only the address is changed, since no test may leave this machine.
        s.config["providers"][name]["base_url"] = s
            .serve(name, |hit| match items(&hit.body["messages"]).len() {
                1 if hit.body["stream_options"].is_object() => calls([call("look", json!({}))]),
                _ => Answer::refusal(400, "enough"),
            })
            .into();
        s.config["agents"][name] =
            json!({ "model": format!("{name}/anthropic/m"), "tools": ["look"] });
        s.env
            .extend((!variable.is_empty()).then(|| (variable.to_owned(), format!("key-{name}"))));
    }
    for (name, variable, path, header) in providers {
        s.rpc("RunService/Run", json!({ "agent": name, "input": "go" }))
            .await;
        let hit = &s.hits(name)[0];
        assert_eq!(
            (
                hit.path.as_str(),
                hit.header(header).ends_with(&format!("key-{name}"))
            ),
            (path, !variable.is_empty()),
            "{name}"
        );
    }
    assert_eq!(body(&s, "openrouter")["cache_control"]["type"], "ephemeral");
    assert_contains(
        &body(&s, "gemini")["messages"][1]["tool_calls"][0]["extra_content"],
        "thought_signature",
    );
}
