//! Passing the conversation to another agent.

use crate::support::*;

scenarios![
    the_target_takes_over_with_its_own_means_and_stays_until_it_hands_back,
    options_shape_the_tool_and_its_arguments_outlive_a_filter,
    a_disabled_handoff_is_neither_offered_nor_accepted,
    the_leads_steps_budget_and_output_schema_bind_the_target,
    the_lead_runs_again_once_the_target_is_out_of_reach,
    a_transfer_waits_for_its_siblings_and_forgets_once,
    a_cancelled_step_hands_nothing_off,
    only_the_first_transfer_counts_and_the_limit_survives_crashes,
    a_repair_prompt_is_not_taken_for_the_users_last_message,
];

fn transfer(to: &str) -> Value {
    call(&format!("transfer_to_{to}"), json!({}))
}

async fn the_target_takes_over_with_its_own_means_and_stays_until_it_hands_back(mut s: Scenario) {
    s.tool("triage_only", json!({}));
    s.agent("clerk", json!({}), |_| say("looked up"));
    s.agent(
        "billing",
        json!({ "subagents": ["clerk"], "handoffs": ["lead"] }),
        |asked| match (asked.input(), asked.step) {
            ("charged twice", 1) => calls([task("clerk", "x")]),
            ("weather", _) => calls([transfer("lead")]),
            _ => say("billing here"),
        },
    );
    let lead = |asked: &Asked| {
        if asked.input() == "weather" {
            say("lead here")
        } else {
            calls([transfer("billing")])
        }
    };
    s.agent(
        "lead",
        json!({ "tools": ["triage_only"], "handoffs": ["billing"] }),
        lead,
    );

    let reply = s.chat("charged twice").await;
    assert_eq!(
        reply.assert_answers("billing here").done()["agentName"],
        "billing"
    );
    let handoff = reply
        .events
        .iter()
        .position(|event| event["type"] == "handoff")
        .unwrap();
    assert_eq!(
        pluck(&reply.events[handoff - 2..handoff + 2], "type"),
        json!(["tool.done", "step.done", "handoff", "step.start"])
    );
    let target = &s.asked("billing")[0];
    assert_eq!(target.result(0), json!({ "transferred_to": "billing" }));
    assert!(
        target.system.starts_with("You are billing.")
            && !target.tools.contains(&"triage_only".to_owned())
    );
    assert_eq!(
        s.last("lead").hit.body["tools"][1]["function"]["description"],
        "About billing"
    );

    s.crash();
    assert_eq!(s.chat("and a refund?").await.done()["agentName"], "billing");
    s.chat("weather").await.assert_answers("lead here");
    let messages = s.get("/agents/lead/chat/s1").await.json["messages"].take();
    let marks: Vec<_> = items(&messages)
        .iter()
        .filter_map(|message| message["metadata"].get("handoff"))
        .collect();
    assert_eq!(
        json!(marks),
        json!([{ "from": "lead", "to": "billing" }, { "from": "billing", "to": "lead" }])
    );
    s.rpc(
        "RunService/Run",
        json!({ "agent": "lead", "input": "no session" }),
    )
    .await;
    assert_eq!(s.last("lead").users, ["no session"]);
}

async fn options_shape_the_tool_and_its_arguments_outlive_a_filter(mut s: Scenario) {
    s.agent(
        "refunds",
        json!({ "handoffs": [{ "agent": "lead", "input_filter": "last_user_message" }] }),
        |asked| match asked.input() {
            "back" => calls([transfer("lead")]),
            _ => say("refunds here"),
        },
    );
    let handoff = json!({
        "agent": "refunds", "tool_name": "escalate", "description": "For money",
        "input": { "required": ["orderId"] }, "input_filter": "remove_tool_calls",
    });
    s.agent("lead", json!({ "handoffs": [handoff] }), |asked| {
        match (asked.input(), asked.step) {
            ("money", 0) => calls([call("escalate", json!({}))]),
            ("money", _) => calls([call("escalate", json!({ "orderId": "A-17" }))]),
            _ => say("hello"),
        }
    });
    s.chat("hi").await;
    let reply = s.chat("money").await;
    assert_eq!(
        (
            reply.of("handoff").len(),
            &s.last("lead").result(0)["property"]
        ),
        (1, &json!("orderId"))
    );
    assert_eq!(
        s.last("lead").hit.body["tools"][0]["function"]["description"],
        "For money"
    );
    assert_eq!(
        pluck(&s.last("refunds").messages, "content"),
        json!(["hi", "hello", "money"])
    );
    assert_contains(&s.last("refunds").system, r#"{"orderId":"A-17"}"#);

    s.chat("back").await.assert_answers("hello");
    assert_eq!(
        (s.last("lead").messages.len(), s.last("lead").system),
        (1, "You are lead.".to_owned())
    );
    assert_eq!(
        pluck(
            items(&s.get("/agents/lead/chat/s1").await.json["messages"]),
            "content"
        ),
        json!(["back", "hello"])
    );
    assert_contains(
        json!(s.events(reply.run_id()).await),
        "TOOL_ARGUMENTS_INVALID",
    );
}

async fn a_disabled_handoff_is_neither_offered_nor_accepted(mut s: Scenario) {
    s.agent("vip", json!({}), |_| say("vip here"));
    let enabled = "metadata.plan == 'pro' && input.contains('help') && principal.name == 'local' \
        && session_id == ''";
    s.agent(
        "lead",
        json!({ "handoffs": [{ "agent": "vip", "enabled": enabled }] }),
        steps([calls([transfer("vip")]), say("lead here")]),
    );
    for (metadata, answer) in [
        (json!({ "plan": "pro" }), "vip here"),
        (json!({ "plan": "free" }), "lead here"),
        (json!({}), "lead here"),
    ] {
        let run = s
            .rpc(
                "RunService/Run",
                json!({ "agent": "lead", "input": "help me", "metadata": metadata }),
            )
            .await;
        assert_eq!(
            (&run["run"]["text"], s.last("lead").tools.is_empty()),
            (&json!(answer), answer == "lead here")
        );
    }
}

async fn the_leads_steps_budget_and_output_schema_bind_the_target(mut s: Scenario) {
    s.tool("spin", json!({}));
    let target = |asked: &Asked| {
        if asked.input() == "answer" {
            say(r#"{"verdict": 1}"#)
        } else {
            calls([call("spin", json!({}))])
        }
    };
    s.agent(
        "a",
        json!({ "tools": ["spin"], "max_steps": 50, "output": { "type": "string" } }),
        target,
    );
    s.agent(
        "lead",
        json!({ "handoffs": ["a"], "max_steps": 3, "output": { "required": ["verdict"] } }),
        |_| calls([transfer("a")]),
    );
    assert_eq!(
        s.chat("spin").await.assert_ends("max-steps").done()["usage"]["modelCalls"],
        3
    );
    assert_eq!(
        s.chat("answer").await.done()["object"],
        json!({ "verdict": 1 })
    );
    assert_contains(&s.last("a").system, "verdict");
    s.crash();
    s.config["agents"]["lead"]["limits"] = json!({ "max_tokens": 30 });
    s.session = "s2".to_owned();
    assert_eq!(
        s.chat("spin").await.assert_ends("budget-exceeded").done()["agentName"],
        "a"
    );
}

async fn the_lead_runs_again_once_the_target_is_out_of_reach(mut s: Scenario) {
    s.agent("a", json!({}), |_| say("a here"));
    s.agent("lead", json!({ "handoffs": ["a"] }), |asked| {
        if asked.tools.is_empty() {
            say("lead here")
        } else {
            calls([transfer("a")])
        }
    });
    s.chat("go").await.assert_answers("a here");
    s.crash();
    s.config["agents"]["lead"]["handoffs"] = json!([]);
    s.chat("again").await.assert_answers("lead here");
}

async fn a_transfer_waits_for_its_siblings_and_forgets_once(mut s: Scenario) {
    s.tool("gate", json!({ "needs_approval": "once" }));
    s.agent("a", json!({ "tools": ["gate"] }), |asked| {
        if asked.step == 1 {
            calls([call("gate", json!({}))])
        } else {
            say("a here")
        }
    });
    s.agent(
        "lead",
        json!({ "tools": ["gate"], "handoffs": ["a"], "tool_concurrency": 1 }),
        |_| calls([transfer("a"), call("gate", json!({}))]),
    );
    let as_source = s.chat("go").await;
    assert_eq!(
        (&as_source.done()["agentName"], s.asked("a").len()),
        (&json!("lead"), 0)
    );
    let as_target = s.approve(&as_source.pending()[0]).await;
    assert_eq!(
        (
            &as_target.done()["agentName"],
            s.last("a").results[1].as_str()
        ),
        (&json!("a"), "gate ok")
    );
    s.crash();
    s.approve(&as_target.pending()[0])
        .await
        .assert_answers("a here");
    assert_eq!(s.asked("lead").len(), 1);
}

async fn a_cancelled_step_hands_nothing_off(mut s: Scenario) {
    s.tool("gate", json!({ "needs_approval": "always" }));
    s.agent("a", json!({}), |_| say("a here"));
    let lead = |asked: &Asked| {
        if asked.input() == "go" {
            calls([transfer("a"), call("gate", json!({}))])
        } else {
            say("lead here")
        }
    };
    s.agent(
        "lead",
        json!({ "tools": ["gate"], "handoffs": ["a"] }),
        lead,
    );
    let paused = s.chat("go").await;
    s.rpc("RunService/CancelRun", json!({ "runId": paused.run_id() }))
        .await;
    s.finished(paused.run_id()).await;
    s.chat("again").await.assert_answers("lead here");
    assert_eq!(s.last("lead").result(0)["code"], "CANCELLED");
}

async fn only_the_first_transfer_counts_and_the_limit_survives_crashes(mut s: Scenario) {
    s.tool("gate", json!({ "needs_approval": "always" }));
    s.agent("b", json!({}), |_| say("never"));
    s.agent(
        "a",
        json!({ "tools": ["gate"], "handoffs": ["lead"] }),
        |asked| match asked.step {
            1 => calls([call("gate", json!({}))]),
            2 => calls([transfer("lead")]),
            _ => say("mine"),
        },
    );
    s.agent(
        "lead",
        json!({ "handoffs": ["a", "b"], "max_handoffs": 1 }),
        |_| calls([transfer("a"), transfer("b")]),
    );
    let paused = s.chat("go").await;
    assert_eq!(s.last("a").result(1)["code"], "HANDOFF_REFUSED");
    s.crash();
    s.approve(&paused.pending()[0]).await.assert_answers("mine");
    assert_contains(&s.last("a").results[0], "max_handoffs");
}

async fn a_repair_prompt_is_not_taken_for_the_users_last_message(mut s: Scenario) {
    s.agent("a", json!({}), |_| say("{}"));
    let options = json!({
        "handoffs": [{ "agent": "a", "input_filter": "last_user_message" }],
        "output": { "type": "object" },
    });
    s.agent("lead", options, |asked| {
        if asked.users.len() == 1 {
            say("not JSON")
        } else {
            calls([transfer("a")])
        }
    });
    s.chat("the question").await.assert_ends("stop");
    assert_eq!(s.last("a").users, ["the question"]);
    assert_eq!(
        s.get("/agents/lead/chat/s1").await.json["messages"][0]["metadata"]["handoff"]["to"],
        "a"
    );
}
