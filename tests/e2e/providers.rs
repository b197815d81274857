//! What goes to a provider, and what is made of its faults.

use crate::support::*;

scenarios![
    passing_faults_are_retried_and_partial_text_is_void,
    a_silent_stream_times_out_and_a_fallback_takes_over,
    a_providers_ids_and_attachments_go_back_to_it_alone,
    a_provider_can_cap_its_calls_in_flight,
    a_body_that_is_not_streamed_works_too,
    the_key_is_sent_and_never_shown,
    comments_alone_do_not_keep_a_call_alive,
];

async fn passing_faults_are_retried_and_partial_text_is_void(mut s: Scenario) {
    let attempts = [
        Answer::refusal(429, "slow down"),
        Answer::refusal(503, "<html>\nbad gateway</html>"),
        Answer::events([
            chunk(json!({ "content": "half an" }), None),
            json!({ "error": { "message": "overloaded" } }),
        ]),
        Answer::events([chunk(json!({ "content": "cut" }), None)]),
        say("whole answer"),
    ];

    s.agent("lead", json!({}), in_turn(attempts));
    s.config["providers"]["lead"]["max_retries"] = 4.into();
    let reply = s.chat("go").await;
    assert_eq!(
        reply
            .assert_answers("whole answer")
            .of("provider.retry")
            .len(),
        4
    );
    let since_retry = reply
        .events
        .iter()
        .rev()
        .take_while(|event| event["type"] != "provider.retry");
    let mut deltas: Vec<_> = since_retry
        .filter(|event| event["type"] == "text.delta")
        .map(|delta| text(&delta["text"]))
        .collect();
    deltas.reverse();
    assert_eq!(
        (
            deltas.concat().as_str(),
            &reply.done()["usage"]["modelCalls"]
        ),
        ("whole answer", &json!(1))
    );
}

async fn a_silent_stream_times_out_and_a_fallback_takes_over(mut s: Scenario) {
    s.agent("spare", json!({}), |_| say("from the spare"));
    s.agent("lead", json!({ "fallback_models": ["spare/m"] }), |_| {
        Answer {
            held_after: 1,
            ..Gate::default().then(say("never ends"))
        }
    });
    s.config["providers"]["lead"]["idle_timeout"] = "200ms".into();
    s.config["providers"]["lead"]["max_retries"] = 1.into();
    let reply = s.chat("go").await;
    assert_eq!(
        pluck(
            reply.assert_answers("from the spare").of("provider.retry"),
            "model"
        ),
        json!(["lead/m", "spare/m"])
    );
    assert_eq!(reply.done()["usage"]["byModel"]["spare/m"]["modelCalls"], 1);
}

async fn a_providers_ids_and_attachments_go_back_to_it_alone(mut s: Scenario) {
    s.tool("look", json!({}));
    s.agent("other", json!({}), |_| say("done"));
    let signed = |id: &str, name: &str| {
        let call = json!({
            "id": id,
            "function": { "name": name, "arguments": "" },
            "extra_content": { "signature": "sig" },
        });
        Answer::events([chunk(
            json!({ "reasoning_content": "hmm", "tool_calls": [call] }),
            Some("stop"),
        )])
    };
    let lead = steps([
        signed("call_0", "look"),
        signed("call_0", "look"),
        signed("", "transfer_to_other"),
    ]);
    s.agent(
        "lead",
        json!({
            "tools": ["look"],
            "handoffs": ["other"],
            "temperature": 0.5,
            "max_output_tokens": 99,
        }),
        lead,
    );
    assert_eq!(
        s.chat("go")
            .await
            .assert_answers("done")
            .of("reasoning.delta")
            .len(),
        3
    );

    let own = s.last("lead");
    let first = json!({
        "role": "assistant", "content": null, "reasoning_content": "hmm",
        "tool_calls": [
            {
                "type": "function",
                "id": "call_0",
                "function": { "name": "look", "arguments": "{}" },
                "extra_content": { "signature": "sig" },
            },
        ],
    });
    assert_eq!(
        (
            &own.messages[1],
            &own.hit.body["temperature"],
            &own.hit.body["max_tokens"]
        ),
        (&first, &json!(0.5), &json!(99))
    );
    assert_eq!(
        own.messages[..3],
        s.asked("lead")[1].messages,
        "the prefix is stable"
    );
    let foreign = s.last("other").hit.body.to_string();
    assert!(
        ["hmm", "sig", "\"call_0\""]
            .iter()
            .all(|private| !foreign.contains(private)),
        "{foreign}"
    );
}

async fn a_provider_can_cap_its_calls_in_flight(mut s: Scenario) {
    let gate = Gate::default();
    s.agent("a", json!({}), steps([gate.then(say("ok"))]));
    s.config["providers"]["a"]["max_concurrent"] = 2.into();
    s.agent(
        "lead",
        json!({ "subagents": ["a"] }),
        steps([calls(vec![task("a", "x"); 4]), say("done")]),
    );
    let mut response = s.open_chat("go").await;
    let mut seen = String::new();
    while seen.matches("\"agentName\":\"a\"").count() < 4 {
        seen += &Reply::read_until(&mut response, "step.start").await;
    }
    assert_eq!(s.until_asked("a", 2).await.len(), 2);
    gate.open();
    Reply::read(response).await.assert_answers("done");
}

async fn a_body_that_is_not_streamed_works_too(mut s: Scenario) {
    let body = json!({
        "choices": [{ "message": { "content": "all at once" }, "finish_reason": "stop" }],
    });
    s.agent("lead", json!({}), move |_| Answer {
        headers: vec![("content-type", "application/json")],
        ..Answer::plain(&body)
    });
    assert_eq!(
        s.chat("go")
            .await
            .assert_answers("all at once")
            .of("text.delta")[0]["text"],
        "all at once"
    );
}

async fn the_key_is_sent_and_never_shown(mut s: Scenario) {
    s.agent("lead", json!({}), |asked| {
        Answer::refusal(
            401,
            json!({ "error": { "message": asked.hit.header("authorization") } }),
        )
    });
    s.config["providers"]["lead"]["api_key_env"] = "KEY".into();
    s.set_env("KEY", "sk-7d1f09aa\n");
    let reply = s.chat("go").await;
    assert_contains(
        reply.assert_ends("error").done(),
        "HTTP 401: Bearer [redacted] (check the provider's API key)",
    );
    assert_eq!(
        (
            s.last("lead").hit.header("authorization"),
            s.asked("lead").len()
        ),
        ("Bearer sk-7d1f09aa", 1)
    );
    assert!(!s.everything_written().await.contains("sk-7d1f09aa"));
}

async fn comments_alone_do_not_keep_a_call_alive(mut s: Scenario) {
    s.agent("lead", json!({}), |_| Answer {
        endless: true,
        pace: std::time::Duration::from_millis(20),
        ..Answer::plain(": working\n\n")
    });
    s.config["providers"]["lead"]["idle_timeout"] = "200ms".into();
    s.config["providers"]["lead"]["max_retries"] = 0.into();
    assert_contains(s.chat("go").await.assert_ends("error").done(), "silent");
}
