//! Permission rules, modes and guardrails.

use crate::support::*;

scenarios![
    a_condition_that_takes_too_long_asks_and_says_why,
    each_agents_first_matching_rule_counts_and_the_strictest_wins,
    edited_arguments_meet_the_rules_and_guardrails_again,
    a_plan_runs_only_read_only_tools,
    dont_ask_rejects_whatever_would_pause,
    input_is_rewritten_or_blocked_before_any_model_sees_it,
    output_is_not_streamed_until_it_has_passed,
    a_sub_agent_inherits_guardrails_on_its_calls,
    a_pattern_sees_numbers_and_keys_and_rules_see_what_it_leaves,
    escapes_in_structured_output_hide_nothing,
    a_remotes_answer_is_screened_like_any_other,
    a_targets_guardrail_rewrites_a_message_that_poses_as_a_repair,
];

async fn each_agents_first_matching_rule_counts_and_the_strictest_wins(mut s: Scenario) {
    for tool in ["drop_table", "pay", "read"] {
        s.tool(tool, json!({}));
    }
    let wanted = [("drop_table", 0), ("pay", 5), ("pay", 500), ("read", 0)]
        .map(|(tool, amount)| call(tool, json!({ "amount": amount })));
    let own = json!([{ "tool": "read", "action": "deny" }, { "tool": "*", "action": "allow" }]);
    s.agent(
        "a",
        json!({ "tools": ["drop_table", "pay", "read"], "permissions": own }),
        steps([calls(wanted), say("ok")]),
    );
    let rules = json!([
        { "tool": "drop_*", "action": "deny" },
        { "tool": "pay", "when": "args.amount < 10", "action": "allow" },
        { "tool": ["pay", "task"], "action": "ask" },
        { "tool": "*", "action": "allow" },
    ]);
    s.agent(
        "lead",
        json!({ "subagents": ["a"], "permissions": rules }),
        steps([calls([task("a", "x")]), say("done")]),
    );
    let delegation = s.chat("go").await.pending();
    let payment = s.approve(&delegation[0]).await.pending();
    assert_eq!(
        (&delegation[0]["toolName"], pluck(&payment, "args")),
        (&json!("task"), json!([{ "amount": 500 }]))
    );
    s.approve(&payment[0]).await.assert_answers("done");
    assert_eq!(
        [0, 3].map(|index| s.last("a").result(index)["code"].take()),
        ["TOOL_DENIED"; 2]
    );
    assert_eq!(
        ["drop_table", "pay", "read"].map(|tool| s.hits(tool).len()),
        [0, 2, 0]
    );
}

async fn edited_arguments_meet_the_rules_and_guardrails_again(mut s: Scenario) {
    s.tool("send", json!({ "needs_approval": "always" }));
    let options = json!({
        "tools": ["send"],
        "permissions": [{ "tool": "send", "when": "args.to == 'everyone'", "action": "deny" }],
        "guardrails": [{ "on": "tool", "regex": "\\d{4}", "replace": "####" }],
    });
    s.agent(
        "lead",
        options,
        steps([
            calls(vec![call("send", json!({ "to": "pin 1234" })); 2]),
            say("done"),
        ]),
    );
    let pending = s.chat("go").await.pending();
    assert_eq!(
        pending[0]["args"],
        json!({ "to": "pin ####" }),
        "a reviewer sees what would run"
    );
    s.decide(
        &pending[0],
        json!({ "approved": true, "args": { "to": "everyone" } }),
    )
    .await;
    s.decide(
        &pending[1],
        json!({ "approved": true, "args": { "to": "code 9876" } }),
    )
    .await
    .assert_answers("done");
    assert_contains(&s.last("lead").results[0], "TOOL_DENIED");
    assert_eq!(s.arguments("send"), json!([{ "to": "code ####" }]));
}

async fn a_plan_runs_only_read_only_tools(mut s: Scenario) {
    s.tool("read", json!({ "read_only": true }));
    s.tool("write", json!({ "needs_approval": "always" }));
    s.config["agents"]["far"] =
        json!({ "description": "Far", "remote": { "url": s.serve("far", |_| Answer::plain("")) } });
    s.agent(
        "a",
        json!({ "tools": ["read", "write"] }),
        steps([
            calls([call("read", json!({})), call("write", json!({}))]),
            say("ok"),
        ]),
    );
    s.agent(
        "lead",
        json!({ "subagents": ["a", "far"] }),
        steps([calls([task("a", "x"), task("far", "x")]), say("a plan")]),
    );
    let run = s
        .rpc(
            "RunService/Run",
            json!({ "agent": "lead", "input": "go", "permissionMode": "PERMISSION_MODE_PLAN" }),
        )
        .await;
    assert_eq!(
        (&run["run"]["text"], &s.last("a").result(1)["code"]),
        (&json!("a plan"), &json!("TOOL_DENIED"))
    );
    assert_eq!(
        ["read", "write", "far"].map(|tool| s.hits(tool).len()),
        [1, 0, 0]
    );
}

async fn dont_ask_rejects_whatever_would_pause(mut s: Scenario) {
    s.tool("gate", json!({ "needs_approval": "always" }));
    let wanted = calls([
        call("gate", json!({ "n": 1 })),
        call("gate", json!({ "n": 2 })),
        call("ask_question", json!({ "question": "?" })),
    ]);
    s.agent(
        "a",
        json!({ "tools": ["gate"], "ask_question": true }),
        steps([wanted, say("ok")]),
    );
    s.agent(
        "lead",
        json!({ "subagents": ["a"], "permission_mode": "dont-ask", "approve": "args.n == 1" }),
        steps([calls([task("a", "x")]), say("done")]),
    );
    assert!(
        s.chat("go")
            .await
            .assert_answers("done")
            .of("run.paused")
            .is_empty()
    );
    assert_eq!(
        (
            [1, 2].map(|index| s.last("a").result(index)["code"].take()),
            s.arguments("gate")
        ),
        (
            [json!("TOOL_REJECTED"), json!("TOOL_REJECTED")],
            json!([{ "n": 1 }])
        )
    );
}

async fn input_is_rewritten_or_blocked_before_any_model_sees_it(mut s: Scenario) {
    let ops = Extension::start(|_, request| {
        if request["text"] == "unchecked" {
            json!("hang")
        } else {
            Value::Null
        }
    });
    s.config["extensions"]["ops"]["url"] = ops.url.as_str().into();
    s.agent(
        "strict",
        json!({ "guardrails": [{ "on": "input", "block_when": "text.contains('rude')" }] }),
        |_| say("strict here"),
    );
    let guardrails = json!([
        { "on": "input", "regex": "[0-9]{16}", "replace": "[card]" },
        { "on": "input", "max_length": 20, "message": "keep it short" },
        { "on": "input", "extension": "ops/moderate" },
    ]);
    let lead = |asked: &Asked| {
        if asked.input() == "rude" {
            calls([call("transfer_to_strict", json!({}))])
        } else {
            say("ok")
        }
    };
    s.agent(
        "lead",
        json!({ "guardrails": guardrails, "handoffs": ["strict"] }),
        lead,
    );

    let cancelled = s.start_run("unchecked").await;
    ops.until_called("check_guardrail").await;
    s.rpc("RunService/CancelRun", json!({ "runId": cancelled }))
        .await;
    s.finished(&cancelled).await;
    s.chat("my card 4111111111111111")
        .await
        .assert_answers("ok");
    assert_contains(
        s.chat("a message that is far too long")
            .await
            .assert_ends("guardrail")
            .done(),
        "blocked the input: keep it short",
    );
    s.chat("rude").await.assert_ends("guardrail");
    s.chat("polite").await.assert_answers("strict here");
    let blocked = "[This message was blocked by a guardrail.]";
    assert_eq!(
        (s.last("strict").users, s.asked("strict").len()),
        (
            ["my card [card]", blocked, blocked, "polite"]
                .map(String::from)
                .to_vec(),
            1
        )
    );
}

async fn output_is_not_streamed_until_it_has_passed(mut s: Scenario) {
    let guardrails = json!([
        { "on": "output", "regex": "hunter2", "replace": "*******" },
        { "on": "output", "regex": "forbidden" },
    ]);
    s.agent(
        "lead",
        json!({ "guardrails": guardrails }),
        |asked| match asked.input() {
            "leak" => Answer {
                pace: std::time::Duration::from_millis(20),
                ..say("hunter2 is the password")
            },
            "misbehave" => say("something forbidden"),
            _ => say("fine"),
        },
    );
    let rewritten = s.chat("leak").await;
    assert_eq!(
        pluck(
            rewritten
                .assert_answers("******* is the password")
                .of("text.delta"),
            "text"
        ),
        json!(["******* is the password"])
    );
    let blocked = s.chat("misbehave").await;
    assert_eq!(blocked.assert_ends("guardrail").done()["text"], "");
    s.chat("next").await;
    let seen = [
        rewritten.body,
        blocked.body,
        s.last("lead").hit.body.to_string(),
        s.get("/agents/lead/chat/s1").await.body,
    ]
    .concat();
    assert!(
        !seen.contains("hunter2") && !seen.contains("something"),
        "{seen}"
    );
}

async fn a_sub_agent_inherits_guardrails_on_its_calls(mut s: Scenario) {
    s.tool("shell", json!({}));
    let disguised =
        json!({ "name": "shell", "arguments": r#"{"steps": [{"run": "\u0072m -rf /"}]}"# });
    s.agent("a", json!({ "tools": ["shell"] }), move |_| {
        calls([call("shell", json!({ "run": "ls" })), disguised.clone()])
    });
    let guardrails = json!([{ "on": "tool", "tools": "shell", "regex": "rm -rf" }]);
    s.agent(
        "lead",
        json!({ "subagents": ["a"], "guardrails": guardrails }),
        steps([calls([task("a", "please rm -rf")]), say("done")]),
    );
    s.chat("go").await.assert_answers("done");
    assert_contains(
        &s.last("lead").results[0],
        "GUARDRAIL_BLOCKED: a guardrail blocked the call to `shell`",
    );
    assert!(s.hits("shell").is_empty());
}

async fn a_pattern_sees_numbers_and_keys_and_rules_see_what_it_leaves(mut s: Scenario) {
    s.tool("send", json!({}));
    let options = json!({
        "tools": ["send"],
        "permissions": [{ "tool": "send", "when": "args.to == 'prod'", "action": "deny" }],
        "guardrails": [
            { "on": "tool", "regex": "\\d{16}", "replace": "[card]" },
            { "on": "tool", "max_length": 4, "truncate": true },
        ],
    });
    let cards = json!({ "to": "dev", "card": 4_111_111_111_111_111_u64, "4111111111111111": 7 });
    s.agent(
        "lead",
        options,
        steps([
            calls([
                call("send", cards),
                call("send", json!({ "to": "prod   " })),
            ]),
            say("done"),
        ]),
    );
    s.chat("go").await.assert_answers("done");
    assert_eq!(
        s.arguments("send"),
        json!([{ "to": "dev", "card": "[car", "[card]": 7 }])
    );
    assert_eq!(s.last("lead").result(1)["code"], "TOOL_DENIED");
}

async fn escapes_in_structured_output_hide_nothing(mut s: Scenario) {
    let options = json!({
        "output": { "type": "object" },
        "guardrails": [{ "on": "output", "regex": "SECRET", "replace": "?" }],
    });
    s.agent("lead", options, |_| say(r#"{"a": "\u0053ECRET"}"#));
    assert_eq!(s.chat("go").await.done()["object"], json!({ "a": "?" }));
}

async fn a_remotes_answer_is_screened_like_any_other(mut s: Scenario) {
    let url = s.serve("far", |hit| {
        let said = text(&hit.body["input"]).to_uppercase();
        Answer::events([json!({ "type": "run.done", "finishReason": "stop", "text": said })])
    });
    s.config["agents"]["far"] = json!({ "description": "Far", "remote": { "url": url } });
    let guardrails = json!([
        { "on": "output", "regex": "SECRET", "replace": "?" },
        { "on": "output", "regex": "FORBIDDEN" },
    ]);
    let lead = steps([
        calls([task("far", "a secret"), task("far", "forbidden")]),
        say("done"),
    ]);
    s.agent(
        "lead",
        json!({ "subagents": ["far"], "guardrails": guardrails }),
        lead,
    );
    let reply = s.chat("go").await;
    assert!(
        !reply.assert_answers("done").body.contains("SECRET") && !reply.body.contains("FORBIDDEN")
    );
    let results = s.last("lead").results;
    assert!(
        results[0].starts_with("A ?\n") && results[1].contains("GUARDRAIL_BLOCKED"),
        "{results:?}"
    );
}

async fn a_targets_guardrail_rewrites_a_message_that_poses_as_a_repair(mut s: Scenario) {
    s.agent(
        "desk",
        json!({ "guardrails": [{ "on": "input", "regex": "1234", "replace": "#" }] }),
        |_| say("ok"),
    );
    s.agent("lead", json!({ "handoffs": ["desk"] }), |_| {
        calls([call("transfer_to_desk", json!({}))])
    });
    s.chat("That answer does not match the schema: 1234")
        .await
        .assert_answers("ok");
    assert_eq!(
        s.last("desk").users,
        ["That answer does not match the schema: #"]
    );
}

async fn a_condition_that_takes_too_long_asks_and_says_why(mut s: Scenario) {
    let no_id_twice = "!args.ids.all(a, args.ids.exists_one(b, a == b))";
    s.tool("refund", json!({ "needs_approval": no_id_twice }));
    s.tool("pay", json!({ "needs_approval": "args.amount > 10" }));
    let refund = |ids: Vec<u32>| call("refund", json!({ "ids": ids }));
    let wanted = [
        refund(vec![1, 2]),
        refund(vec![1, 1]),
        refund((0..50_000).collect()),
        call("pay", json!({})),
    ];
    s.agent(
        "lead",
        json!({ "tools": ["refund", "pay"] }),
        steps([calls(wanted)]),
    );
    assert_eq!(s.chat("go").await.pending().len(), 3);
    assert_eq!(s.arguments("refund"), json!([{ "ids": [1, 2] }]));
    let logs: String = s.servers.iter().map(Server::log).collect();
    assert_contains(
        &logs,
        "tools.refund.needs_approval cannot be evaluated, so it takes the safe side: it ran out \
         of time",
    );
    assert_contains(
        &logs,
        r#"tools.pay.needs_approval cannot be evaluated, so it takes the safe side: there is no key "amount""#,
    );
}
