//! Steps, calls, results, usage and limits of a single run.

use crate::support::*;

scenarios![
    a_result_has_its_text_steps_usage_and_messages,
    the_loop_ends_at_max_steps,
    a_cut_or_filtered_reply_keeps_its_finish_reason,
    calls_run_together_and_results_keep_call_order,
    one_call_at_a_time_waits_through_an_approval,
    each_bad_call_gets_an_error_result_and_spares_the_rest,
    a_step_with_ten_thousand_calls_ends_the_run_and_not_the_session,
    a_huge_answer_ends_the_run_and_not_the_session,
    usage_and_cost_cover_the_tree,
    usage_that_is_not_reported_is_unknown_but_still_limited,
    a_token_limit_spans_pauses_and_crashes,
    a_cost_limit_ends_the_run,
    a_duration_limit_stops_calls_in_flight,
    time_spent_waiting_for_people_is_free,
    cancelling_stops_the_whole_tree_and_answers_every_call,
    only_a_chat_client_cancels_by_leaving,
    a_repeated_request_id_is_the_same_run,
    results_are_capped_for_the_model_and_whole_in_events,
    an_invalid_answer_gets_one_repair_step,
];

async fn a_result_has_its_text_steps_usage_and_messages(mut s: Scenario) {
    s.tool("look", json!({}));
    s.agent(
        "lead",
        json!({ "tools": ["look"] }),
        steps([calls([call("look", json!({ "n": 1 }))]), say("مرحبا\0")]),
    );
    let run = s
        .rpc(
            "RunService/Run",
            json!({ "agent": "lead", "input": "go", "includeMessages": true }),
        )
        .await["run"]
        .take();
    assert_eq!(
        (&run["text"], &run["agentName"], &run["steps"]),
        (&json!("مرحبا\0"), &json!("lead"), &json!(2))
    );
    assert_eq!(
        (&run["finishReason"], &run["usage"]["inputTokens"]),
        (&json!("FINISH_REASON_STOP"), &json!("20"))
    );
    assert_eq!(
        pluck(items(&run["messages"]), "role"),
        json!(["ROLE_USER", "ROLE_ASSISTANT", "ROLE_TOOL", "ROLE_ASSISTANT"])
    );
    assert_eq!(s.arguments("look"), json!([{ "n": 1 }]));
}

async fn the_loop_ends_at_max_steps(mut s: Scenario) {
    s.tool("spin", json!({}));
    s.agent("lead", json!({ "tools": ["spin"] }), |_| {
        calls([call("spin", json!({}))])
    });
    s.chat("go").await.assert_ends("max-steps");
    assert_eq!((s.asked("lead").len(), s.hits("spin").len()), (10, 10));
}

async fn a_cut_or_filtered_reply_keeps_its_finish_reason(mut s: Scenario) {
    s.agent("lead", json!({}), |asked| {
        Answer::events([chunk(json!({ "content": "so" }), Some(asked.input()))])
    });
    assert_eq!(
        s.chat("length").await.assert_ends("length").done()["text"],
        "so"
    );
    s.chat("content_filter").await.assert_ends("content-filter");
}

async fn calls_run_together_and_results_keep_call_order(mut s: Scenario) {
    let gate = Gate::default();
    let slow = gate.then(Answer::plain("slow"));
    s.tool_with("slow", json!({}), move |_| slow.clone());
    s.tool("fast", json!({}));
    s.agent(
        "lead",
        json!({ "tools": ["slow", "fast"] }),
        steps([
            calls([call("slow", json!({})), call("fast", json!({}))]),
            say("done"),
        ]),
    );
    let mut response = s.open_chat("go").await;
    Reply::read_until(&mut response, "fast ok").await;
    gate.open();
    Reply::read_until(&mut response, "run.done").await;
    assert_eq!(s.last("lead").results, ["slow", "fast ok"]);
}

async fn one_call_at_a_time_waits_through_an_approval(mut s: Scenario) {
    s.tool("gate", json!({ "needs_approval": "always" }));
    s.tool("after", json!({}));
    let both = calls([call("gate", json!({})), call("after", json!({ "n": 2 }))]);
    s.agent(
        "a",
        json!({ "tools": ["gate", "after"] }),
        steps([both, say("ok")]),
    );
    s.agent(
        "lead",
        json!({ "subagents": ["a"], "tool_concurrency": 1 }),
        steps([calls([task("a", "x")]), say("done")]),
    );
    let paused = s.chat("go").await;
    assert!(s.hits("after").is_empty(), "the sub-agent inherits the cap");
    let rest = s.approve(&paused.pending()[0]).await;
    assert_eq!(
        rest.assert_answers("done").of("tool.start")[0]["args"],
        json!({ "n": 2 })
    );
    assert_eq!(s.last("a").results, ["gate ok", "after ok"]);
}

async fn each_bad_call_gets_an_error_result_and_spares_the_rest(mut s: Scenario) {
    let input = json!({ "properties": { "size": { "enum": ["S", "L"] } }, "required": ["size"] });
    s.tool("order", json!({ "input": input }));
    let raw = |name: &str, arguments: &str| json!({ "name": name, "arguments": arguments });
    let wanted = [
        call("order", json!({ "size": "XL" })),
        call("order", json!({})),
        raw("order", r#"{"size": "S""#),
        raw("order", "[1]"),
        raw("order", &"[".repeat(100_000)),
        raw(&"no such tool ".repeat(1000), "{}"),
        raw("order", r#"{"size": "XL", "size": "S"}"#),
    ];
    s.agent(
        "lead",
        json!({ "tools": ["order"] }),
        steps([calls(wanted), say("done")]),
    );
    s.chat("go").await.assert_answers("done");
    let last = s.last("lead");
    let expected = json!({
        "error": "Invalid arguments: `size` must be one of [\"S\",\"L\"]",
        "code": "TOOL_ARGUMENTS_INVALID", "toolName": "order", "property": "size", "allowed": ["S", "L"],
        "next": "Correct the arguments, and call it again.",
    });
    assert_eq!(last.result(0), expected);
    assert!(
        (1..5).all(|index| last.result(index)["code"] == "TOOL_ARGUMENTS_INVALID"),
        "{:?}",
        last.results
    );
    assert_eq!(
        (&last.result(5)["code"], &last.result(5)["available"]),
        (&json!("TOOL_NOT_FOUND"), &json!(["order"]))
    );
    assert!(last.results.iter().all(|result| result.len() < 1000));
    assert_eq!(
        s.hits("order")
            .iter()
            .map(|hit| &hit.bytes)
            .collect::<Vec<_>>(),
        [r#"{"size":"S"}"#]
    );
    let messages = s.get("/agents/lead/chat/s1").await.json["messages"].take();
    assert_eq!(
        pluck(&items(&messages)[7..9], "isError"),
        json!([true, null])
    );
}

async fn a_step_with_ten_thousand_calls_ends_the_run_and_not_the_session(mut s: Scenario) {
    s.tool("look", json!({}));
    let flood = calls(vec![call("look", json!({})); 10_000]);
    s.agent("lead", json!({ "tools": ["look"] }), move |asked| {
        if asked.input() == "flood" {
            flood.clone()
        } else {
            say("fine")
        }
    });
    assert_eq!(
        s.chat("flood").await.assert_ends("error").of("error")[0]["error"]["code"],
        "LIMIT_EXCEEDED"
    );
    s.chat("again").await.assert_answers("fine");
    assert!(s.hits("look").is_empty());
}

async fn a_huge_answer_ends_the_run_and_not_the_session(mut s: Scenario) {
    let endless = Answer {
        endless: true,
        ..Answer::events([chunk(json!({ "content": "x".repeat(100_000) }), None)])
    };
    s.agent("lead", json!({}), move |asked| {
        if asked.input() == "ramble" {
            endless.clone()
        } else {
            say("fine")
        }
    });
    let run = s.start_run("ramble").await;
    assert_eq!(s.finished(&run).await["error"]["code"], "LIMIT_EXCEEDED");
    s.chat("again").await.assert_answers("fine");
}

async fn usage_and_cost_cover_the_tree(mut s: Scenario) {
    let details = json!({
        "prompt_tokens": 1000, "completion_tokens": 100,
        "prompt_tokens_details": { "cached_tokens": 600 }, "completion_tokens_details": { "reasoning_tokens": 40 },
    });
    s.agent("a", json!({}), move |_| {
        Answer::events([
            chunk(json!({ "content": "ok" }), Some("stop")),
            json!({ "usage": details }),
        ])
    });
    s.agent(
        "lead",
        json!({ "subagents": ["a"] }),
        steps([calls([task("a", "1"), task("a", "2")]), say("done")]),
    );
    s.config["prices"] = json!({
        "a/m": { "input": 1000, "cached_input": 500, "output": 3000 },
        "lead/m": { "input": 0, "output": 50000 },
    });
    let usage = s.chat("go").await.done()["usage"].clone();
    assert_eq!(
        (
            &usage["inputTokens"],
            &usage["outputTokens"],
            &usage["modelCalls"]
        ),
        (&json!(2020), &json!(210), &json!(4))
    );
    assert_eq!(
        (&usage["costUsd"], &usage["cachedTokens"]),
        (&json!(2.5), &Value::Null)
    );
    let delegated = json!({
        "inputTokens": 2000, "outputTokens": 200, "totalTokens": 2200,
        "cachedTokens": 1200, "reasoningTokens": 80, "modelCalls": 2, "costUsd": 2.0,
    });
    assert_eq!(
        (&usage["delegated"], &usage["byModel"]["a/m"]),
        (&delegated, &delegated)
    );
}

async fn usage_that_is_not_reported_is_unknown_but_still_limited(mut s: Scenario) {
    s.tool("spin", json!({}));
    let silent =
        json!({ "tool_calls": [{ "function": call("spin", json!({ "pad": "x".repeat(400) })) }] });
    let options = json!({ "tools": ["spin"], "limits": { "max_tokens": 500 } });
    s.agent("lead", options, move |_| {
        Answer::events([chunk(silent.clone(), Some("stop"))])
    });
    let usage = s.chat("go").await.assert_ends("budget-exceeded").done()["usage"].clone();
    assert_eq!(
        (
            &usage["totalTokens"],
            &usage["costUsd"],
            &usage["modelCalls"]
        ),
        (&Value::Null, &Value::Null, &json!(3))
    );
}

async fn a_token_limit_spans_pauses_and_crashes(mut s: Scenario) {
    s.tool("gate", json!({ "needs_approval": "once" }));
    s.agent("a", json!({ "tools": ["gate"] }), |_| {
        calls([call("gate", json!({}))])
    });
    s.agent(
        "lead",
        json!({ "subagents": ["a"], "limits": { "max_tokens": 60 } }),
        steps([calls([task("a", "x")]), say("done")]),
    );
    let paused = s.chat("go").await;
    s.crash();
    let rest = s.approve(&paused.pending()[0]).await;
    assert_eq!(
        rest.assert_ends("budget-exceeded").done()["usage"]["totalTokens"],
        60,
        "reaching the limit is a breach"
    );
    assert_eq!(
        (
            rest.of("run.done").len(),
            s.asked("a").len(),
            s.asked("lead").len()
        ),
        (1, 3, 1)
    );
}

async fn a_cost_limit_ends_the_run(mut s: Scenario) {
    s.tool("spin", json!({}));
    s.agent(
        "lead",
        json!({ "tools": ["spin"], "limits": { "max_cost_usd": 2.5 } }),
        |_| calls([call("spin", json!({}))]),
    );
    s.config["prices"] = json!({ "lead/m": { "input": 100_000, "output": 0 } });
    assert_eq!(
        s.chat("go").await.assert_ends("budget-exceeded").done()["usage"]["costUsd"],
        3.0
    );
}

async fn a_duration_limit_stops_calls_in_flight(mut s: Scenario) {
    s.agent("a", json!({}), |_| Gate::default().then(say("never")));
    s.agent(
        "lead",
        json!({ "subagents": ["a"], "limits": { "max_duration": "700ms" } }),
        |_| calls([task("a", "x")]),
    );
    assert_contains(
        s.chat("go").await.assert_ends("budget-exceeded").done(),
        "max_duration",
    );
    for asked in s.asked("a") {
        asked.hit.over.cancelled().await;
    }
}

async fn time_spent_waiting_for_people_is_free(mut s: Scenario) {
    s.tool("gate", json!({ "needs_approval": "always" }));
    let options = json!({ "tools": ["gate"], "limits": { "max_duration": "3s" } });
    s.agent(
        "lead",
        options,
        steps([calls([call("gate", json!({}))]), say("done")]),
    );
    let paused = s.chat("go").await;
    tokio::time::sleep(std::time::Duration::from_millis(3200)).await;
    s.approve(&paused.pending()[0]).await.assert_answers("done");
}

async fn cancelling_stops_the_whole_tree_and_answers_every_call(mut s: Scenario) {
    s.tool_with("stuck", json!({}), |_| {
        Gate::default().then(Answer::plain("never"))
    });
    s.tool("gate", json!({ "needs_approval": "always" }));
    s.agent("leaf", json!({}), |_| Gate::default().then(say("never")));
    let work = calls([
        task("leaf", "x"),
        call("stuck", json!({})),
        call("gate", json!({})),
    ]);
    s.agent(
        "a",
        json!({ "subagents": ["leaf"], "tools": ["stuck", "gate"] }),
        move |_| work.clone(),
    );
    let lead = |asked: &Asked| {
        if asked.input() == "go" {
            calls([task("a", "x")])
        } else {
            say("back")
        }
    };
    s.agent(
        "lead",
        json!({ "subagents": ["a"], "max_subagent_depth": 2 }),
        lead,
    );
    let run = s.start_run("go").await;
    let in_flight = [
        s.until_hit("stuck", 1).await,
        s.until_asked("leaf", 1).await,
    ]
    .concat();

    s.rpc("RunService/CancelRun", json!({ "runId": run })).await;
    let events = s.events(&run).await;
    let count = |kind: &str| events.iter().filter(|event| !event[kind].is_null()).count();
    assert_eq!(
        (count("toolStart"), count("toolError"), count("runDone")),
        (4, 4, 1)
    );
    assert_eq!(
        events.last().unwrap()["runDone"]["finishReason"],
        "FINISH_REASON_ABORTED"
    );
    for hit in in_flight {
        hit.over.cancelled().await;
    }
    assert!(s.inbox().await.is_empty() && s.hits("gate").is_empty());
    s.chat("again").await.assert_answers("back");
    let again = s.rpc("RunService/CancelRun", json!({ "runId": run })).await;
    assert_eq!(again["run"]["lastEvent"], events.len());
}

async fn only_a_chat_client_cancels_by_leaving(mut s: Scenario) {
    let gate = Gate::default();
    s.agent("lead", json!({}), steps([gate.then(say("done"))]));
    let mut streamed = s
        .open(
            "/retinue.v1.RunService/StreamRun",
            json!({ "agent": "lead", "input": "stays" }),
        )
        .await;
    Reply::read_until(&mut streamed, "stepStart").await;
    drop(streamed);
    let mut chat = s.open_chat("leaves").await;
    Reply::read_until(&mut chat, "step.start").await;
    drop(chat);

    let runs = s.rpc("RunService/ListRuns", json!({})).await["runs"].take();
    assert_eq!(
        s.finished(text(&runs[0]["id"])).await["finishReason"],
        "FINISH_REASON_ABORTED"
    );
    gate.open();
    assert_eq!(s.finished(text(&runs[1]["id"])).await["text"], "done");
}

async fn a_repeated_request_id_is_the_same_run(mut s: Scenario) {
    let gate = Gate::default();
    s.agent("lead", json!({}), steps([gate.then(say("done"))]));
    let start =
        json!({ "agent": "lead", "input": "go", "sessionId": "s1", "requestId": "order #1" });
    let mut sends = Vec::new();
    for _ in 0..8 {
        let request = s
            .request(reqwest::Method::POST, "/retinue.v1.RunService/StartRun")
            .await;
        sends.push(
            request
                .header("content-type", "application/json")
                .body(start.to_string())
                .send(),
        );
    }
    let mut ids = std::collections::HashSet::new();
    for response in futures::future::join_all(sends).await {
        ids.insert(text(&Reply::read(response.unwrap()).await.json["run"]["id"]).to_owned());
    }
    gate.open();
    let run = s.rpc("RunService/Run", start).await["run"].take();
    assert_eq!(
        (ids, &run["text"]),
        ([text(&run["id"]).to_owned()].into(), &json!("done"))
    );
    assert_eq!(s.asked("lead").len(), 1);
}

async fn results_are_capped_for_the_model_and_whole_in_events(mut s: Scenario) {
    s.tool_with("dump", json!({}), |_| Answer::plain("é".repeat(150_000)));
    s.agent("a", json!({}), |_| say("x".repeat(150_000)));
    let dump = || call("dump", json!({}));
    let lead = steps([
        calls([dump(), task("a", "x")]),
        calls(vec![dump(); 8]),
        say("done"),
    ]);
    s.agent(
        "lead",
        json!({ "tools": ["dump"], "subagents": ["a"] }),
        lead,
    );
    let reply = s.chat("go").await;
    let asked = s.asked("lead");
    let sizes = |asked: &Asked| {
        asked
            .results
            .iter()
            .map(|result| result.chars().count())
            .collect::<Vec<_>>()
    };
    assert!(
        sizes(&asked[1])
            .iter()
            .all(|size| (99_000..=100_000).contains(size)),
        "{:?}",
        sizes(&asked[1])
    );
    assert!(
        asked[1].results[1]
            .ends_with("\n\n[sub-agent 'a': 1 step(s), finish reason 'stop', taskId 'task_1']")
    );
    assert_contains(&asked[1].results[1], "of its 150000 characters");
    assert!((399_000..=400_000).contains(&sizes(&asked[2]).iter().sum::<usize>()));
    assert!(
        reply
            .of("tool.done")
            .iter()
            .all(|done| text(&done["result"]).chars().count() >= 150_000)
    );
}

async fn an_invalid_answer_gets_one_repair_step(mut s: Scenario) {
    let output = json!({
        "type": "object",
        "properties": { "n": { "type": "integer" } },
        "required": ["n"],
    });
    s.agent("lead", json!({ "output": output }), |asked| {
        match asked.users.as_slice() {
            [first, _] if first == "fixable" => {
                say("Here:\n```json\n{ \"n\": 9007199254740993 }\n```")
            }
            _ => say(r#"{"n": "many"}"#),
        }
    });
    let fixed = s.chat("fixable").await;
    assert_eq!(
        (&fixed.done()["object"], &fixed.done()["steps"]),
        (&json!({ "n": 9_007_199_254_740_993_u64 }), &json!(2))
    );
    assert_contains(s.last("lead").input(), "`n` is not of type \"integer\"");
    s.session = "s2".to_owned();
    assert_eq!(
        s.chat("hopeless")
            .await
            .assert_ends("output-invalid")
            .done()["steps"],
        2
    );
}
