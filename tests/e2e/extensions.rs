//! Users' own code: tools, hooks, filters, conditions and catalogs.

use crate::support::*;

scenarios![
    a_tool_call_carries_its_context_and_is_cancelled_with_its_run,
    hooks_fire_once_in_order_across_a_pause_and_a_crash,
    hooks_deny_rewrite_supply_and_replace,
    tool_hooks_see_a_reviewers_edit_and_what_really_ran,
    a_run_ends_as_its_end_hook_was_told,
    a_source_hears_of_its_handoff_even_if_the_target_blocks_the_message,
    a_hook_that_fails_in_a_sub_agent_ends_the_whole_run,
    the_end_hook_hears_of_every_end_and_again_after_a_crash,
    a_filter_and_a_condition_shape_a_handoff,
    a_catalog_lists_each_run_and_resolves_what_is_picked,
    policy_that_is_down_fails_closed,
];

fn extend(
    s: &mut Scenario,
    handler: impl Fn(&str, &Value) -> Value + Send + Sync + 'static,
) -> Extension {
    let extension = Extension::start(handler);
    s.config["extensions"]["ops"]["url"] = extension.url.as_str().into();
    extension
}

async fn a_tool_call_carries_its_context_and_is_cancelled_with_its_run(mut s: Scenario) {
    let ops = extend(&mut s, |rpc, request| {
        match (rpc, request["name"].as_str()) {
            ("list_tools", _) => {
                json!({ "tools": [{ "name": "echo", "description": "Echoes", "inputSchemaJson": r#"{"required": ["n"]}"# }, { "name": "broken" }] })
            }
            (_, Some("echo")) => json!({ "result": request["argumentsJson"] }),
            (_, Some("broken")) => json!({ "result": "no such thing", "isError": true }),
            _ => json!("hang"),
        }
    });
    s.config["extensions"]["ops"]["token_env"] = "OPS".into();
    s.set_env("OPS", "tok-ops");
    s.config["tools"]["slow"] = json!({ "extension": "ops/unlisted" });
    let first = calls([
        call("echo", json!({ "n": 1 })),
        call("echo", json!({})),
        call("broken", json!({})),
    ]);
    s.agent(
        "a",
        json!({ "tools": ["ops/*", "slow"] }),
        steps([first, calls([call("slow", json!({}))])]),
    );
    s.agent("lead", json!({ "subagents": ["a"] }), |_| {
        calls([task("a", "x")])
    });
    let run = s.start_run("go").await;
    let slow = until("the slow call", async || {
        ops.all()
            .into_iter()
            .find(|called| called.request["name"] == "unlisted")
    })
    .await;

    let last = s.last("a");
    assert_eq!(
        (last.tools.join(" "), last.result(0)),
        ("slow broken echo".to_owned(), json!({ "n": 1 }))
    );
    assert_eq!(
        (&last.result(1)["code"], &last.result(2)["error"]),
        (&json!("TOOL_ARGUMENTS_INVALID"), &json!("no such thing"))
    );
    let context = &slow.request["context"];
    assert_eq!(
        (
            &context["principal"],
            &context["sessionId"],
            &context["subagent"]["depth"]
        ),
        (&json!("local"), &json!("s1"), &json!(1))
    );
    assert!(
        text(&context["idempotencyKey"]).starts_with(&run)
            && slow.headers["traceparent"] == text(&context["traceparent"])
    );
    assert!(
        slow.headers.contains_key("grpc-timeout")
            && slow.headers["authorization"] == "Bearer tok-ops"
    );
    s.rpc("RunService/CancelRun", json!({ "runId": run })).await;
    slow.over.cancelled().await;
}

fn all_hooks() -> Value {
    [
        "before_model",
        "after_model",
        "before_tool",
        "after_tool",
        "on_handoff",
        "on_run_end",
    ]
    .into_iter()
    .map(|hook| (hook, "ops/audit"))
    .collect()
}

async fn hooks_fire_once_in_order_across_a_pause_and_a_crash(mut s: Scenario) {
    let ops = extend(&mut s, |_, _| Value::Null);
    s.tool("gate", json!({ "needs_approval": "always" }));
    s.agent(
        "a",
        json!({ "tools": ["gate"] }),
        steps([calls([call("gate", json!({}))]), say("ok")]),
    );
    s.agent("desk", json!({}), |_| say("done"));
    let lead = steps([
        calls([task("a", "x")]),
        calls([call("transfer_to_desk", json!({ "reason": "theirs" }))]),
    ]);
    s.agent(
        "lead",
        json!({ "subagents": ["a"], "handoffs": ["desk"], "hooks": all_hooks() }),
        lead,
    );
    let paused = s.chat("go").await;
    s.crash();
    s.approve(&paused.pending()[0]).await.assert_answers("done");

    let heard = ops.all().into_iter().map(|called| {
        format!(
            "{} {}",
            text(&called.request["context"]["agent"]),
            called.rpc
        )
    });
    let expected = "lead before_model, lead after_model, lead before_tool, a before_model, a after_model, a before_tool, a after_tool, \
        a before_model, a after_model, lead after_tool, lead before_model, lead after_model, lead before_tool, desk on_handoff, \
        desk before_model, desk after_model, desk on_run_end";
    assert_eq!(heard.collect::<Vec<_>>().join(", "), expected);
    assert_eq!(
        ops.got("before_tool")[1]["context"]["subagent"]["toolCallId"],
        ops.got("before_tool")[0]["call"]["id"]
    );
    let handoff = &ops.got("on_handoff")[0];
    assert_eq!(
        (&handoff["argumentsJson"], items(&handoff["messages"]).len()),
        (&json!(r#"{"reason":"theirs"}"#), 5)
    );
    assert_eq!(
        (
            &ops.got("on_run_end")[0]["text"],
            &ops.got("on_run_end")[0]["usage"]["modelCalls"]
        ),
        (&json!("done"), &json!(5))
    );
}

async fn hooks_deny_rewrite_supply_and_replace(mut s: Scenario) {
    extend(&mut s, |rpc, request| {
        match (
            rpc,
            request["call"]["argumentsJson"]
                .as_str()
                .unwrap_or_default(),
        ) {
            ("before_tool", r#"{"n":1}"#) => json!({ "deny": "not today" }),
            ("before_tool", r#"{"n":2}"#) => json!({ "argumentsJson": r#"{"n":20}"# }),
            ("before_tool", r#"{"n":3}"#) => json!({ "result": "cached" }),
            ("before_tool", r#"{"n":4}"#) => json!({ "argumentsJson": r#"{"n":"four"}"# }),
            ("after_tool", _) => {
                json!({ "result": text(&request["result"]).replace("secret", "…") })
            }
            _ => Value::Null,
        }
    });
    s.tool_with(
        "look",
        json!({ "input": { "properties": { "n": { "type": "integer" } } } }),
        |_| Answer::plain("a secret"),
    );
    s.agent(
        "lead",
        json!({ "tools": ["look"], "hooks": all_hooks() }),
        steps([
            calls((1..=4).map(|n| call("look", json!({ "n": n })))),
            say("done"),
        ]),
    );
    let reply = s.chat("go").await;
    let last = s.last("lead");
    assert_eq!(
        (
            &last.result(0)["code"],
            &last.results[1..3],
            &last.result(3)["code"]
        ),
        (
            &json!("TOOL_DENIED"),
            &["a …".to_owned(), "cached".to_owned()][..],
            &json!("TOOL_ARGUMENTS_INVALID")
        )
    );
    assert_eq!(
        (s.arguments("look"), reply.body.contains("secret")),
        (json!([{ "n": 20 }]), false)
    );
}

async fn a_hook_that_fails_in_a_sub_agent_ends_the_whole_run(mut s: Scenario) {
    extend(&mut s, |_, request| {
        if request["call"]["name"] == "look" {
            json!("fail")
        } else {
            Value::Null
        }
    });
    s.tool("look", json!({}));
    s.agent("a", json!({ "tools": ["look"] }), |_| {
        calls([call("look", json!({}))])
    });
    s.agent(
        "lead",
        json!({ "subagents": ["a"], "hooks": { "before_tool": ["ops/audit"] } }),
        |_| calls([task("a", "x")]),
    );
    let reply = s.chat("go").await;
    assert_eq!(
        reply.assert_ends("error").done()["error"]["message"],
        "before_tool hook `ops/audit` failed: out of order"
    );
    assert_eq!((s.hits("look").len(), s.asked("lead").len()), (0, 1));
}

async fn the_end_hook_hears_of_every_end_and_again_after_a_crash(mut s: Scenario) {
    let first = std::sync::atomic::AtomicBool::new(true);
    let ops = extend(&mut s, move |_, request| match request["text"].as_str() {
        Some("slow") if first.swap(false, std::sync::atomic::Ordering::Relaxed) => json!("hang"),
        Some("refused") => json!("fail"),
        _ => Value::Null,
    });
    let lead = |asked: &Asked| {
        if asked.input() == "hang" {
            Gate::default().then(say("never"))
        } else {
            say(asked.input())
        }
    };
    s.agent(
        "lead",
        json!({ "hooks": { "on_run_end": "ops/audit" } }),
        lead,
    );
    let run = s.start_run("slow").await;
    ops.until_called("on_run_end").await;
    assert_eq!(s.get_run(&run).await["state"], "RUN_STATE_RUNNING");
    s.crash();
    s.finished(&run).await;
    s.chat("refused").await.assert_ends("error");
    let cancelled = s.start_run("hang").await;
    s.rpc("RunService/CancelRun", json!({ "runId": cancelled }))
        .await;
    s.finished(&cancelled).await;

    let ends = ops.got("on_run_end");
    assert_eq!(
        (ends.len(), &ends[0], &ends[3]["finishReason"]),
        (4, &ends[1], &json!("FINISH_REASON_ABORTED"))
    );
}

async fn a_filter_and_a_condition_shape_a_handoff(mut s: Scenario) {
    let ops = extend(&mut s, |rpc, request| match (rpc, &request["messages"]) {
        ("evaluate_condition", _) => {
            json!({ "valueJson": text(&request["variablesJson"]).contains("pro").to_string() })
        }
        ("filter_input", messages) if messages[0]["content"] == "pro, emptied" => Value::Null,
        // The cut falls between the first call and its result.
        ("filter_input", messages) => json!({ "messages": items(messages)[2..] }),
        _ => Value::Null,
    });
    s.tool("look", json!({}));
    s.agent("desk", json!({}), |_| say("desk here"));
    let handoff = json!({
        "agent": "desk",
        "input_filter": { "extension": "ops/recent" },
        "enabled": { "extension": "ops/is_pro" },
        "on_handoff": "ops/note",
    });
    let lead = steps([
        calls([call("look", json!({}))]),
        calls([call("transfer_to_desk", json!({}))]),
        say("lead here"),
    ]);
    s.agent(
        "lead",
        json!({ "tools": ["look"], "handoffs": [handoff] }),
        lead,
    );
    s.chat("pro").await.assert_answers("desk here");
    assert_eq!(
        items(&ops.got("filter_input")[0]["messages"])
            .last()
            .unwrap()["content"],
        r#"{"transferred_to":"desk"}"#
    );
    assert_eq!(
        pluck(&s.last("desk").messages, "role"),
        json!(["user", "assistant", "tool"])
    );
    assert_eq!(
        (
            ops.got("evaluate_condition").len(),
            items(&ops.got("on_handoff")[0]["messages"]).len()
        ),
        (1, 2)
    );

    s.session = "free".to_owned();
    s.chat("basic").await.assert_answers("lead here");
    s.session = "emptied".to_owned();
    assert!(
        s.chat("pro, emptied")
            .await
            .assert_ends("error")
            .of("handoff")
            .is_empty()
    );
}

async fn a_catalog_lists_each_run_and_resolves_what_is_picked(mut s: Scenario) {
    let ops = extend(&mut s, |rpc, request| {
        match (rpc, request["agent"].as_str()) {
            ("list_catalog", _) => {
                let entry = |name| json!({ "name": name, "description": format!("Knows {name}") });
                json!({ "agents": (["made", "fixed", "gone", "greedy"].map(entry)) })
            }
            (_, Some("made")) => {
                json!({
                    "definitionJson": json!({
                        "model": "fixed/m",
                        "instructions": "Made to order.",
                        "tools": ["gate"],
                    }).to_string(),
                })
            }
            (_, Some("greedy")) => {
                json!({
                    "definitionJson": json!({
                        "remote": { "url": "http://127.0.0.1:1" },
                    }).to_string(),
                })
            }
            _ => Value::Null,
        }
    });
    s.tool("gate", json!({ "needs_approval": "always" }));
    s.agent("fixed", json!({}), |asked| {
        if asked.step == 0 && !asked.tools.is_empty() {
            calls([call("gate", json!({}))])
        } else {
            say(&asked.system)
        }
    });
    let wanted = ["made", "fixed", "gone", "greedy", "unlisted"].map(|name| task(name, "x"));
    s.agent(
        "lead",
        json!({ "subagents": { "catalog": "ops/experts" } }),
        steps([calls(wanted), say("done")]),
    );
    let paused = s.chat("go").await;
    s.crash();
    s.approve(&paused.pending()[0]).await.assert_answers("done");

    let last = s.last("lead");
    assert_contains(&last.system, "\n- made: Knows made\n");
    assert!(
        last.results[0].starts_with("Made to order.\n")
            && last.results[1].starts_with("You are fixed.\n")
    );
    assert_eq!(
        [2, 3, 4].map(|index| last.result(index)["code"].take()),
        [
            "SUBAGENT_NOT_FOUND",
            "EXTENSION_FAILED",
            "TOOL_ARGUMENTS_INVALID"
        ]
    );
    assert_eq!(
        (
            ops.got("list_catalog").len(),
            ops.got("resolve_agent").len()
        ),
        (1, 4)
    );
    s.chat("again").await;
    assert_eq!(ops.got("list_catalog").len(), 2);
}

async fn policy_that_is_down_fails_closed(mut s: Scenario) {
    let (_socket, nowhere) = refusing_address();
    s.config["extensions"]["ops"] =
        json!({ "url": format!("http://{nowhere}"), "timeout": "200ms", "patience": "300ms" });
    let down = json!({ "extension": "ops/f" });
    s.tool("look", json!({}));
    s.tool("maybe", json!({ "needs_approval": down }));
    let cases = [
        (
            "look",
            json!({ "hooks": { "before_tool": "ops/f" } }),
            "ERROR",
        ),
        (
            "look",
            json!({ "guardrails": [{ "on": "tool", "extension": "ops/f" }] }),
            "GUARDRAIL",
        ),
        (
            "look",
            json!({ "permissions": [{ "tool": "look", "when": down, "action": "deny" }] }),
            "STOP",
        ),
        (
            "look",
            json!({
                "permissions": [
                    { "tool": "look", "when": down, "action": "allow" },
                    { "tool": "*", "action": "ask" },
                ],
            }),
            "AWAITING_APPROVAL",
        ),
        ("maybe", json!({ "approve": down }), "AWAITING_APPROVAL"),
        (
            "look",
            json!({ "subagents": { "catalog": "ops/f" } }),
            "ERROR",
        ),
    ];
    for (index, (tool, mut options, _)) in cases.clone().into_iter().enumerate() {
        options["tools"] = json!([tool]);
        s.agent(
            &format!("case{index}"),
            options,
            steps([calls([call(tool, json!({}))]), say("done")]),
        );
    }
    for (index, (_, options, finish)) in cases.into_iter().enumerate() {
        let run = s
            .rpc(
                "RunService/Run",
                json!({ "agent": format!("case{index}"), "input": "go" }),
            )
            .await;
        assert_eq!(
            run["run"]["finishReason"],
            format!("FINISH_REASON_{finish}"),
            "{options}"
        );
    }
    assert!(s.hits("look").is_empty() && s.hits("maybe").is_empty());
}

async fn tool_hooks_see_a_reviewers_edit_and_what_really_ran(mut s: Scenario) {
    let ops = extend(&mut s, |rpc, request| {
        match (
            rpc,
            request["call"]["argumentsJson"]
                .as_str()
                .unwrap_or_default(),
        ) {
            ("before_tool", r#"{"n":999}"#) => json!({ "deny": "too much" }),
            ("before_tool", r#"{"n":5}"#) => json!({ "argumentsJson": r#"{"n":4}"# }),
            _ => Value::Null,
        }
    });
    s.tool("pay", json!({ "needs_approval": "always" }));
    s.agent(
        "lead",
        json!({ "tools": ["pay"], "hooks": all_hooks() }),
        steps([calls(vec![call("pay", json!({ "n": 1 })); 2]), say("done")]),
    );
    let pending = s.chat("go").await.pending();
    s.decide(
        &pending[0],
        json!({ "approved": true, "args": { "n": 999 } }),
    )
    .await;
    s.decide(&pending[1], json!({ "approved": true, "args": { "n": 5 } }))
        .await
        .assert_answers("done");
    assert_eq!(s.arguments("pay"), json!([{ "n": 4 }]));
    assert_contains(&s.last("lead").results[0], "TOOL_DENIED");
    assert_eq!(
        pluck(
            items(&pluck(&ops.got("after_tool"), "call")),
            "argumentsJson"
        ),
        json!([r#"{"n":4}"#])
    );
}

async fn a_run_ends_as_its_end_hook_was_told(mut s: Scenario) {
    let first = std::sync::atomic::AtomicBool::new(true);
    let ops = extend(&mut s, move |_, _| {
        if first.swap(false, std::sync::atomic::Ordering::Relaxed) {
            json!("hang")
        } else {
            Value::Null
        }
    });
    s.agent(
        "lead",
        json!({ "hooks": { "on_run_end": "ops/audit" } }),
        |_| say("done"),
    );
    let run = s.start_run("go").await;
    ops.until_called("on_run_end").await;
    s.rpc("RunService/CancelRun", json!({ "runId": run })).await;
    assert_eq!(s.finished(&run).await["finishReason"], "FINISH_REASON_STOP");
    assert_eq!(
        pluck(&ops.got("on_run_end"), "finishReason"),
        json!(["FINISH_REASON_STOP", "FINISH_REASON_STOP"])
    );
}

async fn a_source_hears_of_its_handoff_even_if_the_target_blocks_the_message(mut s: Scenario) {
    let ops = extend(&mut s, |_, _| Value::Null);
    s.agent(
        "c",
        json!({ "guardrails": [{ "on": "input", "regex": "go" }] }),
        |_| say("never"),
    );
    s.agent(
        "b",
        json!({ "handoffs": ["c"], "hooks": { "on_handoff": "ops/audit" } }),
        |_| calls([call("transfer_to_c", json!({}))]),
    );
    s.agent("lead", json!({ "handoffs": ["b"] }), |_| {
        calls([call("transfer_to_b", json!({}))])
    });
    s.chat("go").await.assert_ends("guardrail");
    assert_eq!(
        pluck(items(&pluck(&ops.got("on_handoff"), "handoff")), "to"),
        json!(["b", "c"])
    );
}
