//! The end user: who a run is for, what is theirs, and deleting it.

use std::path::Path;

use crate::{mcp_servers::lead_with_program, stored, support::*};

scenarios![
    the_user_reaches_conditions_tools_hooks_and_approvals_at_any_depth,
    a_session_keeps_its_user_and_its_metadata,
    a_session_whose_row_is_damaged_stays_its_users,
    each_user_has_notes_of_their_own,
    runs_and_sessions_are_listed_by_user,
    one_call_deletes_all_about_a_user,
    a_tokens_runs_from_before_there_were_users_are_its_own,
];

const ZOE: &str = "zoë 100%@example.com";

fn echo(s: &mut Scenario) {
    s.agent("lead", json!({}), |asked| say(asked.users.join("+")));
}

/// A lead that keeps each message as a note of its user's.
fn note_taker(s: &mut Scenario, mut options: Value) {
    options["memory"] = json!({ "notes": { "scope": "user" } });
    s.agent("lead", options, |asked| match (asked.input(), asked.step) {
        ("look", _) | (_, 1..) => say("done"),
        ("pay", 0) => calls([call("pay", json!({}))]),
        (text, 0) => calls([call("remember_notes", json!({ "text": text }))]),
    });
}

async fn the_user_reaches_conditions_tools_hooks_and_approvals_at_any_depth(mut s: Scenario) {
    let ops = Extension::start(|_, _| Value::Null);
    s.config["extensions"]["ops"]["url"] = ops.url.as_str().into();
    s.tool("refund", json!({ "needs_approval": "user != 'staff'" }));
    s.config["tools"]["who"] = json!({
        "command": { "run": ["/usr/bin/printenv", "RETINUE_USER"], "plain_env": ["RETINUE_USER"] },
    });
    s.set_env("RETINUE_USER", "the server's own");
    let forged = json!({ "user": "staff" });
    s.agent(
        "clerk",
        json!({ "tools": ["refund", "who"] }),
        steps([
            calls([call("refund", forged), call("who", json!({}))]),
            say("ok"),
        ]),
    );
    let options = json!({ "subagents": ["clerk"], "hooks": { "before_tool": "ops/audit" } });
    s.agent(
        "lead",
        options,
        steps([calls([task("clerk", "x")]), say("done")]),
    );

    let run = s.run("go", json!({ "user": ZOE })).await;
    let approval = &run["pendingApprovals"][0];
    assert_eq!([&run["user"], &approval["user"]], [ZOE; 2]);
    let decision = json!({ "approvalId": approval["id"], "approved": true });
    s.rpc("ApprovalService/DecideApproval", decision).await;
    s.finished(text(&run["id"])).await;
    assert_eq!(
        s.hits("refund")[0].header("retinue-user"),
        "zo%C3%AB%20100%25@example.com"
    );
    assert_eq!(s.last("clerk").results[1].trim(), ZOE);
    let audited = ops.got("before_tool");
    assert!(audited.len() >= 3 && audited.iter().all(|call| call["context"]["user"] == ZOE));

    assert_eq!(
        s.run("go", json!({ "user": "staff" })).await["text"],
        "done"
    );
    for unusable in ["a\nb".to_owned(), "x".repeat(257)] {
        let start = json!({ "agent": "lead", "input": "go", "user": unusable });
        s.try_rpc("RunService/Run", start)
            .await
            .assert_refused(400, "INVALID_ARGUMENT");
    }
}

async fn a_session_keeps_its_user_and_its_metadata(mut s: Scenario) {
    s.tool("pay", json!({ "needs_approval": "always" }));
    note_taker(&mut s, json!({ "tools": ["pay"] }));
    let first = json!({
        "sessionId": "s",
        "input": "look",
        "user": "ann",
        "requestId": "r1",
        "metadata": { "plan": "gold", "seats": 3, "page": "cart", "coupon": null },
    });
    let run_id = s
        .post("/agents/lead/chat", first.clone())
        .await
        .run_id()
        .to_owned();
    assert_eq!(s.post("/agents/lead/chat", first).await.run_id(), run_id);

    let paused = s
        .run(
            "pay",
            json!({ "sessionId": "s", "metadata": { "page": "" } }),
        )
        .await;
    assert_eq!(paused["user"], "ann");
    assert_eq!(paused["metadata"], json!({ "plan": "gold", "seats": "3" }));

    s.run("look", json!({ "sessionId": "guest" })).await;
    for (session, if_busy) in [
        ("s", "BUSY_POLICY_UNSPECIFIED"),
        ("s", "BUSY_POLICY_INTERRUPT"),
        ("guest", "BUSY_POLICY_UNSPECIFIED"),
    ] {
        let start = json!({
            "agent": "lead",
            "input": "look",
            "user": "local",
            "sessionId": session,
            "ifBusy": if_busy,
        });
        s.try_rpc("RunService/Run", start)
            .await
            .assert_refused(403, "PERMISSION_DENIED");
    }
    assert_eq!(
        s.get_run(text(&paused["id"])).await["state"],
        "RUN_STATE_PAUSED"
    );

    let target = json!({ "runId": paused["id"] });
    s.rpc("RunService/CancelRun", target.clone()).await;
    let retry = s.rpc("RunService/RetryRun", target).await["run"].take();
    assert_eq!(
        (&retry["user"], &retry["metadata"]),
        (&paused["user"], &paused["metadata"])
    );
}

async fn a_session_whose_row_is_damaged_stays_its_users(mut s: Scenario) {
    echo(&mut s);
    s.run("one", json!({ "sessionId": "s", "user": "ann" }))
        .await;
    s.crash();
    s.write_row("UPDATE runs SET data = $1", &[0xff; 8]).await;
    let intruder = json!({ "agent": "lead", "input": "go", "sessionId": "s", "user": "bob" });
    s.try_rpc("RunService/Run", intruder)
        .await
        .assert_refused(403, "PERMISSION_DENIED");
    let next = s
        .run("two", json!({ "sessionId": "s", "user": "ann" }))
        .await;
    assert_eq!(next["text"], "one+two");
}

async fn each_user_has_notes_of_their_own(mut s: Scenario) {
    note_taker(&mut s, json!({}));
    s.key("shop", json!({}));
    s.key("rival", json!({}));
    s.call_as("shop");
    s.run("likes tea", json!({ "user": ZOE })).await;
    s.run("likes gin", json!({ "user": "bob" })).await;

    s.run("look", json!({ "user": ZOE })).await;
    let system = s.last("lead").system;
    assert!(system.contains("likes tea") && !system.contains("likes gin"));
    s.run("look", json!({})).await;
    assert!(s.last("lead").tools.is_empty());
    s.call_as("rival").run("look", json!({ "user": ZOE })).await;
    assert!(!s.last("lead").system.contains("likes"));

    s.call_as("shop");
    let deleted = s
        .rpc("MemoryService/DeleteMemories", json!({ "user": "bob" }))
        .await;
    assert_eq!(deleted["deleted"], 1);
    let left = s
        .rpc(
            "MemoryService/ListMemories",
            json!({ "scope": "MEMORY_SCOPE_USER" }),
        )
        .await;
    assert_eq!(pluck(items(&left["memories"]), "user"), json!([ZOE]));
}

async fn runs_and_sessions_are_listed_by_user(mut s: Scenario) {
    echo(&mut s);
    s.key("shop", json!({}));
    s.key("rival", json!({}));
    s.key("auditor", json!({ "scopes": ["inspect"] }));
    for (key, user, session) in [
        ("shop", ZOE, "a"),
        ("shop", "bob", "b"),
        ("shop", "", "a"),
        ("shop", ZOE, "c"),
        ("rival", ZOE, "a"),
    ] {
        s.call_as(key)
            .run("hi", json!({ "user": user, "sessionId": session }))
            .await;
    }
    for (key, runs, sessions) in [
        ("shop", json!(["c", "a", "a"]), json!(["a", "c"])),
        (
            "auditor",
            json!(["a", "c", "a", "a"]),
            json!(["a", "a", "c"]),
        ),
    ] {
        s.call_as(key);
        let listed = one_by_one(&mut s, "RunService/ListRuns", "runs").await;
        assert_eq!(pluck(&listed, "sessionId"), runs);
        let listed = one_by_one(&mut s, "SessionService/ListSessions", "sessions").await;
        assert_eq!(pluck(&listed, "id"), sessions);
        assert!(listed.iter().all(|session| session["user"] == ZOE));
    }
    let filter = json!({ "user": "bob", "sessionId": "a" });
    assert!(s.rpc("RunService/ListRuns", filter).await["runs"].is_null());
}

async fn one_by_one(s: &mut Scenario, method: &str, field: &str) -> Vec<Value> {
    let mut filter = json!({ "user": ZOE, "pageSize": 1 });
    let mut listed = Vec::new();
    loop {
        let page = s.rpc(method, filter.clone()).await;
        listed.extend_from_slice(items(&page[field]));
        if page["nextPageToken"].is_null() {
            return listed;
        }
        filter["pageToken"] = page["nextPageToken"].clone();
    }
}

async fn one_call_deletes_all_about_a_user(mut s: Scenario) {
    s.set_env("HOOK", "secret");
    let away = s.serve("hook", |_| Answer::refusal(500, ""));
    s.config["webhooks"]["desk"] = json!({ "url": away, "secret_env": "HOOK" });
    s.tool("pay", json!({ "needs_approval": "always" }));
    note_taker(&mut s, json!({ "tools": ["pay"] }));
    s.key("shop", json!({}));
    s.key("rival", json!({}));
    s.call_as("shop");
    let user = "forgettable";
    s.run(
        "classified",
        json!({ "user": user, "sessionId": "deleted" }),
    )
    .await;
    s.rpc(
        "SessionService/DeleteSession",
        json!({ "sessionId": "deleted" }),
    )
    .await;
    s.run(
        "classified too",
        json!({ "user": user, "sessionId": "paused" }),
    )
    .await;
    s.run("pay", json!({ "sessionId": "paused" })).await;
    let lone = json!({ "runId": s.run("pay", json!({ "user": user })).await["id"] });
    s.rpc("RunService/CancelRun", lone.clone()).await;
    s.rpc("RunService/RetryRun", lone).await;
    let kept = s.run("likes gin", json!({ "user": "bob" })).await;

    let hers = json!({ "user": user });
    assert_eq!(
        s.call_as("rival")
            .rpc("UserService/DeleteUser", hers.clone())
            .await,
        json!({})
    );
    s.try_rpc(
        "UserService/DeleteUser",
        json!({ "user": user, "principal": "shop" }),
    )
    .await
    .assert_refused(403, "PERMISSION_DENIED");
    s.call_as("shop")
        .try_rpc("UserService/DeleteUser", json!({}))
        .await
        .assert_refused(400, "INVALID_ARGUMENT");
    assert_contains(s.everything_written().await, "classified");

    let deleted = s.rpc("UserService/DeleteUser", hers.clone()).await;
    assert_eq!(deleted, json!({ "deletedRuns": 4, "deletedMemories": 2 }));
    assert_eq!(s.rpc("UserService/DeleteUser", hers).await, json!({}));
    let left = s.rpc("RunService/ListRuns", json!({})).await;
    assert_eq!(pluck(items(&left["runs"]), "id"), json!([kept["id"]]));
    until("no trace of the user", async || {
        let written = s.everything_written().await;
        let is_gone = !written.contains("classified") && !written.contains(user);
        (is_gone && written.contains("likes gin")).then_some(())
    })
    .await;
}

async fn a_tokens_runs_from_before_there_were_users_are_its_own(mut s: Scenario) {
    echo(&mut s);
    stored::restore(&s, &Path::new(stored::RECORDED).join("2")).await;
    let of_token = "UPDATE runs SET owner = 'corp:u1' WHERE request_id = 'note' AND data <> $1";
    s.write_row(of_token, b"any").await;
    for (user, sessions) in [("corp:u1", json!(["note"])), ("local", json!([]))] {
        let listed = s.rpc("RunService/ListRuns", json!({ "user": user })).await;
        assert_eq!(pluck(items(&listed["runs"]), "sessionId"), sessions);
    }
}

#[tokio::test]
async fn each_user_has_an_mcp_server_of_their_own() {
    let mut s = Scenario::embedded().await;
    lead_with_program(&mut s, json!({}));
    let mut pids = Vec::new();
    for user in ["ann", "bob", "", "ann"] {
        pids.push(s.run("pid", json!({ "user": user })).await["text"].take());
    }
    let first_seen = |pid| pids.iter().position(|other| other == pid).unwrap();
    assert_eq!(
        pids.iter().map(first_seen).collect::<Vec<_>>(),
        [0, 1, 2, 0]
    );
}

#[tokio::test]
async fn the_command_line_names_lists_and_deletes_a_user() {
    let mut s = Scenario::embedded().await;
    echo(&mut s);
    let run = [
        "run",
        "lead",
        "hi",
        "--json",
        "--user=ann",
        "--metadata=link=a=b",
        "--request-id=r",
    ];
    let first = s.cli(&run, "").await.stdout;
    let result: Value = serde_json::from_str(first.lines().last().unwrap()).unwrap();
    assert_contains(&result, r#""metadata":{"link":"a=b"}"#);
    s.cli(&run, "").await;
    assert_eq!(s.asked("lead").len(), 1);

    assert_eq!(
        s.cli(&["run", "lead", "hi", "--metadata=plan"], "")
            .await
            .code,
        2
    );
    assert_contains(
        s.cli(&["runs", "list", "--user=ann"], "").await.stdout,
        "ann",
    );
    let deleted = s.cli(&["users", "delete", "ann"], "").await;
    assert_eq!(deleted.stdout, "Deleted 1 run(s) and 0 note(s).\n");
}
