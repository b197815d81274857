//! Who may decide an approval, and what they may see for it.

use crate::support::*;

scenarios![
    a_reviewer_sees_the_content_only_of_what_they_may_decide,
    whoever_started_a_run_answers_it_but_does_not_approve,
    a_reviewer_reads_the_run_behind_an_approval_and_no_more,
    roles_hold_without_a_gate_and_on_a_caller_tool,
    a_tool_can_require_another_reviewer,
    a_remote_tools_roles_hold_here,
];

async fn decide(s: &mut Scenario, key: &str, approval: &Value, mut decision: Value) -> u16 {
    decision["approvalId"] = approval["id"].clone();
    s.call_as(key)
        .try_rpc("ApprovalService/DecideApproval", decision)
        .await
        .status
}

fn people(s: &mut Scenario) {
    s.key("alice", json!({}));
    s.key("bob", json!({}));
    s.key("reviewer", json!({ "scopes": ["approve"] }));
    s.key(
        "treasurer",
        json!({ "scopes": ["run", "approve"], "roles": ["finance"] }),
    );
}

fn yes() -> Value {
    json!({ "approved": true })
}

async fn whoever_started_a_run_answers_it_but_does_not_approve(mut s: Scenario) {
    people(&mut s);
    s.tool("pay", json!({ "needs_approval": "always" }));
    s.config["tools"]["clipboard"] = json!({ "caller": true });
    let wanted = [
        call("ask_question", json!({ "question": "Which?" })),
        call("clipboard", json!({})),
        call("pay", json!({})),
    ];
    s.agent(
        "lead",
        json!({ "tools": ["pay", "clipboard"], "ask_question": true }),
        steps([calls(wanted), say("done")]),
    );
    let pending = s.call_as("alice").chat("go").await.pending();
    assert_eq!(
        pluck(&pending, "requestedBy"),
        json!(["alice", "alice", "alice"])
    );
    let inbox = s.inbox().await;
    assert!(s.call_as("bob").inbox().await.is_empty());

    assert_eq!(
        decide(&mut s, "bob", &inbox[0], json!({ "answer": "B" })).await,
        404
    );
    assert_eq!(decide(&mut s, "alice", &inbox[2], yes()).await, 403);
    assert_eq!(
        decide(&mut s, "alice", &inbox[1], json!({ "result": "copied" })).await,
        200
    );
    assert_eq!(
        s.decide(&pending[0], json!({ "answer": "A" }))
            .await
            .pending()
            .len(),
        1
    );
    s.call_as("reviewer")
        .approve(&pending[2])
        .await
        .assert_answers("done");
    assert_eq!(
        s.last("lead").results,
        [r#"{"answer":"A"}"#, "copied", "pay ok"]
    );
}

async fn a_reviewer_reads_the_run_behind_an_approval_and_no_more(mut s: Scenario) {
    people(&mut s);
    s.tool("pay", json!({ "approval_roles": ["finance"] }));
    s.agent("lead", json!({ "tools": ["pay"] }), |asked| {
        match (asked.input(), asked.step) {
            ("pay", 0) => calls([call("pay", json!({}))]),
            _ => say("done"),
        }
    });
    let earlier = s
        .call_as("alice")
        .run("earlier", json!({ "sessionId": "s1" }))
        .await;
    let run = s.run("pay", json!({ "sessionId": "s1" })).await;
    let id = text(&run["id"]);
    let approval = &run["pendingApprovals"][0];
    s.call_as("reviewer")
        .try_rpc("RunService/GetRun", json!({ "runId": id }))
        .await
        .assert_refused(404, "RUN_NOT_FOUND");

    let read = s
        .call_as("treasurer")
        .rpc(
            "RunService/GetRun",
            json!({ "runId": id, "includeMessages": true }),
        )
        .await;
    assert_eq!(
        pluck(items(&read["run"]["messages"]), "content"),
        json!(["pay", null])
    );
    let so_far = s.events(id).await;
    assert!(
        so_far[0]["runStart"]["principal"] == "alice"
            && so_far.last().unwrap()["runPaused"].is_object()
    );
    for (method, request) in [
        ("RunService/GetRun", json!({ "runId": earlier["id"] })),
        ("RunService/CancelRun", json!({ "runId": id })),
        ("SessionService/ListMessages", json!({ "sessionId": "s1" })),
    ] {
        assert_eq!(s.try_rpc(method, request).await.status, 404, "{method}");
    }

    assert_eq!(decide(&mut s, "treasurer", approval, yes()).await, 200);
    assert_eq!(s.finished(id).await["text"], "done");
}

async fn a_reviewer_sees_the_content_only_of_what_they_may_decide(mut s: Scenario) {
    people(&mut s);
    s.key("auditor", json!({ "scopes": ["inspect"] }));
    s.tool("pay", json!({ "approval_roles": ["finance"] }));
    s.agent(
        "lead",
        json!({ "tools": ["pay"] }),
        steps([calls([call("pay", json!({ "to": "classified" }))])]),
    );
    s.call_as("alice").run("go", json!({})).await;
    for (key, sees) in [
        ("alice", true),
        ("treasurer", true),
        ("auditor", true),
        ("reviewer", false),
    ] {
        let listed = s.call_as(key).inbox().await.remove(0);
        let mut watch = s
            .open("/retinue.v1.ApprovalService/WatchApprovals", json!({}))
            .await;
        let watched = Reply::read_until(&mut watch, "requestedBy").await;
        assert_eq!(
            [
                listed.to_string().contains("classified"),
                watched.contains("classified")
            ],
            [sees; 2],
            "{key}"
        );
        assert_eq!(listed["contentHidden"] == true, !sees, "{key}");
    }
}

async fn roles_hold_without_a_gate_and_on_a_caller_tool(mut s: Scenario) {
    people(&mut s);
    s.tool("pay", json!({ "approval_roles": ["finance"] }));
    s.tool(
        "look",
        json!({ "approval_roles": ["finance"], "needs_approval": "never" }),
    );
    s.config["tools"]["sign"] = json!({ "caller": true, "approval_roles": ["finance"] });
    s.config["tools"]["send"] =
        json!({ "caller": true, "approval_roles": ["finance"], "needs_approval": "always" });
    let tools = ["pay", "look", "sign", "send"];
    s.agent(
        "lead",
        json!({ "tools": tools, "approve": "true" }),
        steps([calls(tools.map(|name| call(name, json!({})))), say("done")]),
    );
    let run = s.call_as("alice").run("go", json!({})).await;
    let pending = items(&run["pendingApprovals"]);
    assert_eq!(pluck(pending, "toolName"), json!(["pay", "sign", "send"]));
    for (approval, decision) in pending
        .iter()
        .zip([yes(), json!({ "result": "signed" }), yes()])
    {
        for (key, status) in [("alice", 403), ("reviewer", 403), ("treasurer", 200)] {
            assert_eq!(
                decide(&mut s, key, approval, decision.clone()).await,
                status,
                "{key} on {approval}"
            );
        }
    }
    let approved = s.call_as("alice").next_approval().await;
    assert_eq!(
        decide(&mut s, "reviewer", &approved, json!({ "result": "forged" })).await,
        403
    );
    assert_eq!(
        decide(&mut s, "alice", &approved, json!({ "result": "sent" })).await,
        200
    );
    s.finished(text(&run["id"])).await;
    assert_eq!(
        s.last("lead").results,
        ["pay ok", "look ok", "signed", "sent"]
    );
}

async fn a_tool_can_require_another_reviewer(mut s: Scenario) {
    people(&mut s);
    s.key(
        "second_key",
        json!({ "principal": "treasurer", "scopes": ["approve"] }),
    );
    s.tool("pay", json!({ "self_approval": false }));
    s.agent(
        "lead",
        json!({ "tools": ["pay"], "approve": "true" }),
        steps([calls([call("pay", json!({}))]), say("done")]),
    );
    let run = s.call_as("treasurer").run("go", json!({})).await;
    let approval = &run["pendingApprovals"][0];
    assert_eq!(approval["excludesRequester"], true);
    for (key, status) in [("treasurer", 403), ("second_key", 403), ("reviewer", 200)] {
        assert!(s.hits("pay").is_empty());
        assert_eq!(decide(&mut s, key, approval, yes()).await, status, "{key}");
    }
    s.until_hit("pay", 1).await;
}

async fn a_remote_tools_roles_hold_here(mut s: Scenario) {
    let mut far = Scenario::embedded().await;
    far.key(
        "near",
        json!({ "scopes": ["run", "approve"], "roles": ["finance"] }),
    );
    far.tool("pay", json!({ "approval_roles": ["finance"] }));
    far.agent(
        "lead",
        json!({ "tools": ["pay"] }),
        steps([calls([call("pay", json!({}))]), say("paid")]),
    );
    let url = format!("{}/agents/lead", far.start().await);
    people(&mut s);
    s.set_env("FAR", "key-of-near");
    for protocol in ["chat", "a2a"] {
        let remote = json!({ "url": url, "token_env": "FAR", "protocol": protocol });
        s.config["agents"][protocol] = json!({ "description": "Pays", "remote": remote });
    }
    let both = calls([task("chat", "pay"), task("a2a", "pay")]);
    s.agent(
        "lead",
        json!({ "subagents": ["chat", "a2a"], "approve": "true" }),
        steps([both, say("done")]),
    );
    let run = s.call_as("alice").run("go", json!({})).await;
    assert_eq!(
        pluck(items(&run["pendingApprovals"]), "roles"),
        json!([["finance"], ["finance"]])
    );
    assert!(far.hits("pay").is_empty());
    for approval in items(&run["pendingApprovals"]) {
        assert_eq!(decide(&mut s, "reviewer", approval, yes()).await, 403);
        assert_eq!(decide(&mut s, "treasurer", approval, yes()).await, 200);
    }
    assert_eq!(s.finished(text(&run["id"])).await["text"], "done");
    assert_eq!(far.hits("pay").len(), 2);
}
