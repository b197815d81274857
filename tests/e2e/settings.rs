//! Settings, schemas and headers, as models and servers really take them.

use crate::support::{
    formats::{self, Block},
    *,
};

/// Puts `lead` on `api`, where it answers "done" unless `refuse` has something against the body.
fn lead_on(
    s: &mut Scenario,
    api: &'static str,
    options: Value,
    refuse: fn(&Value) -> Option<&str>,
) {
    s.agent("lead", options, |_| say("unused"));
    let url = s.serve("far", move |hit| match (refuse(&hit.body), api) {
        (Some(cause), _) => Answer::refusal(400, json!({ "error": { "message": cause } })),
        (None, "anthropic") => {
            formats::messages(hit, &[Block::Thinking("Hm."), Block::Text("done")])
        }
        (None, "openai-responses") => formats::responses(&[Block::Text("done")]),
        (None, _) => say("done"),
    });
    s.config["providers"]["lead"] = json!({ "api": api, "base_url": url });
}

fn last_body(s: &Scenario) -> Value {
    s.hits("far").pop().unwrap().body
}

#[tokio::test]
async fn a_refused_setting_is_left_out_and_that_is_remembered() {
    let mut s = Scenario::embedded().await;
    let options = json!({ "temperature": 0.2, "reasoning": "low" });
    lead_on(&mut s, "openai-responses", options, |body| match body {
        _ if body["temperature"].is_number() => Some("Unsupported parameter: 'temperature'"),
        _ if body["reasoning"]["summary"].is_string() => Some("No reasoning summaries for you"),
        _ => None,
    });
    let first = s.chat("go").await;
    let retries = first.assert_answers("done").of("provider.retry");
    assert_contains(retries[0], "going on without `temperature`");
    assert_contains(retries[1], "going on without summaries");

    assert!(
        s.chat("again")
            .await
            .assert_answers("done")
            .of("provider.retry")
            .is_empty()
    );
    assert_eq!(s.hits("far").len(), 4);
    assert_eq!(last_body(&s)["reasoning"], json!({ "effort": "low" }));
}

#[tokio::test]
async fn a_refused_signature_costs_that_reasoning_and_not_the_setting() {
    let mut s = Scenario::embedded().await;
    lead_on(
        &mut s,
        "anthropic",
        json!({ "reasoning": "high" }),
        |body| {
            let is_signed = body["messages"].to_string().contains("signature");
            is_signed.then_some("messages.1.content.0: Invalid `signature` in `thinking` block")
        },
    );
    s.chat("go").await.assert_answers("done");
    s.chat("again").await.assert_answers("done");
    assert_eq!(last_body(&s)["thinking"]["type"], "adaptive");
    assert_eq!(items(&last_body(&s)["messages"]).len(), 3);
}

#[tokio::test]
async fn a_choice_at_a_schemas_root_is_flattened_for_the_model_and_still_holds() {
    let mut s = Scenario::embedded().await;
    let input = json!({
        "properties": { "id": {}, "tags": { "type": "array" } },
        "anyOf": [{ "required": ["id"] }, { "required": ["tags"] }],
    });
    s.tool("find", json!({ "input": input }));
    let wanted = calls([call("find", json!({})), call("find", json!({ "id": 1 }))]);
    s.agent(
        "lead",
        json!({ "tools": ["find"] }),
        steps([wanted, say("done")]),
    );
    s.chat("go").await.assert_answers("done");
    let last = s.last("lead");
    let shown = &last.hit.body["tools"][0]["function"]["parameters"];
    assert!(shown["anyOf"].is_null() && shown["properties"]["tags"]["items"].is_object());
    assert_contains(
        &last.result(0)["error"],
        "`id` is required, or `tags` is required",
    );
    assert_eq!(s.arguments("find"), json!([{ "id": 1 }]));
}

#[tokio::test]
async fn tool_choice_and_model_options_reach_each_format() {
    for (api, expected) in [
        (
            "openai-chat",
            json!({ "type": "function", "function": { "name": "look" } }),
        ),
        (
            "openai-responses",
            json!({ "type": "function", "name": "look" }),
        ),
        ("anthropic", json!({ "type": "tool", "name": "look" })),
    ] {
        let mut s = Scenario::embedded().await;
        s.tool("look", json!({}));
        let options = json!({
            "tools": ["look"],
            "tool_choice": "look",
            "temperature": 0.5,
            "model_options": { "top_p": 0.9, "temperature": null },
        });
        lead_on(&mut s, api, options, |_| None);
        s.chat("go").await.assert_answers("done");
        let body = last_body(&s);
        assert_eq!(body["tool_choice"], expected);
        assert_eq!(
            (&body["top_p"], body.get("temperature")),
            (&json!(0.9), None)
        );
    }
}

#[tokio::test]
async fn only_the_first_step_is_forced_and_options_stay_with_their_provider() {
    let mut s = Scenario::embedded().await;
    s.tool("look", json!({}));
    s.agent("spare", json!({}), |_| say("done"));
    let options = json!({
        "tools": ["look"],
        "tool_choice": "required",
        "fallback_models": ["spare/m"],
        "model_options": { "stream_options": { "more": true } },
    });
    s.agent(
        "lead",
        options,
        steps([calls([call("look", json!({}))]), Answer::refusal(404, "")]),
    );
    s.chat("go").await.assert_answers("done");
    let first = &s.asked("lead")[0].hit.body;
    assert_eq!(first["tool_choice"], "required");
    assert_eq!(
        first["stream_options"],
        json!({ "include_usage": true, "more": true })
    );
    let second = s.last("spare").hit.body;
    assert_eq!(second.get("tool_choice"), None);
    assert_eq!(second["stream_options"], json!({ "include_usage": true }));

    s.config["agents"]["lead"]["tool_choice"] = "lok".into();
    s.config["agents"]["lead"]["model_options"] = json!({ "messages": [] });
    let problems = s.cli(&["check"], "").await.stderr;
    assert_contains(&problems, "did you mean `look`?");
    assert_contains(&problems, "Retinue sets `messages` itself");
}

#[tokio::test]
async fn secret_headers_are_sent_and_never_kept() {
    let mut s = Scenario::embedded().await;
    s.set_env("AZURE_KEY", "azure-secret");
    let login = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&login, "Basic dG9vbC1zZWNyZXQ=\n").unwrap();
    let options = json!({ "http": { "headers_file": { "Authorization": login.path() } } });
    s.tool_with("echo", options, |hit| {
        Answer::plain(&hit.header("authorization")[6..])
    });
    s.agent("lead", json!({ "tools": ["echo"] }), |asked| {
        match asked.step {
            0 => calls([call("echo", json!({}))]),
            _ => Answer::refusal(401, format!("Bad key {}", asked.hit.header("api-key"))),
        }
    });
    s.config["providers"]["lead"]["headers_env"] = json!({ "api-key": "AZURE_KEY" });
    assert_contains(s.chat("go").await.done(), "Bad key [redacted]");
    assert_eq!(s.last("lead").hit.header("api-key"), "azure-secret");
    assert_eq!(
        s.hits("echo")[0].header("authorization"),
        "Basic dG9vbC1zZWNyZXQ="
    );
    assert_eq!(s.last("lead").results, ["[redacted]"]);
    let written = s.everything_written().await;
    assert!(!written.contains("azure-secret") && !written.contains("dG9vbC1zZWNyZXQ"));
}

#[tokio::test]
async fn commentary_is_no_part_of_a_structured_answer() {
    let mut s = Scenario::embedded().await;
    let message = |said: &str, phase: &str| {
        let item = json!({ "type": "message", "phase": phase, "content": [{ "text": said }] });
        [
            json!({ "type": "response.output_item.added", "item": item }),
            json!({ "type": "response.output_text.delta", "delta": said }),
            json!({ "type": "response.output_item.done", "item": item }),
        ]
    };
    let usage = json!({
        "input_tokens": 1000,
        "output_tokens": 0,
        "input_tokens_details": { "cache_write_tokens": 1000 },
    });
    let end = json!({ "type": "response.completed", "response": { "usage": usage } });
    let events = [
        message("Let me see.", "commentary"),
        message("{}", "final_answer"),
    ]
    .concat();
    let answer = Answer::events(events.into_iter().chain([end]));
    lead_on(
        &mut s,
        "openai-responses",
        json!({ "output": { "type": "object" } }),
        |_| None,
    );
    s.serve("far", move |_| answer.clone());
    s.config["prices"]["lead/m"] = json!({ "input": 1000, "output": 0 });
    let reply = s.chat("go").await;
    assert_eq!(
        reply.assert_answers("{}").of("reasoning.delta")[0]["text"],
        "Let me see."
    );
    assert_eq!(reply.done()["usage"]["costUsd"], 1.25);
}
