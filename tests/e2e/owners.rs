//! Runs, sessions and request ids belong to a principal.

use crate::support::*;

scenarios![
    principals_who_pick_the_same_ids_share_nothing,
    a_principals_keys_share_its_data,
    an_inspector_reads_and_cancels_but_does_not_delete,
    sessions_of_one_id_are_listed_across_pages,
    a_request_id_stands_for_one_request,
];

fn echo(s: &mut Scenario) {
    s.agent("lead", json!({}), |asked| say(asked.users.join("+")));
    s.key("alice", json!({}));
    s.key("bob", json!({}));
    s.key("auditor", json!({ "scopes": ["inspect"] }));
}

async fn principals_who_pick_the_same_ids_share_nothing(mut s: Scenario) {
    echo(&mut s);
    s.tool("pay", json!({ "needs_approval": "once" }));
    let note = |asked: &Asked| {
        calls([
            call("remember_notes", json!({ "text": asked.input() })),
            call("pay", json!({})),
        ])
    };
    s.agent(
        "lead",
        json!({ "tools": ["pay"], "memory": { "notes": {} } }),
        move |asked| match asked.step {
            0 => note(asked),
            _ => say(asked.users.join("+")),
        },
    );
    s.key("boss", json!({ "scopes": ["approve"] }));
    let ids = json!({ "sessionId": "main", "requestId": "1" });
    let mut runs = Vec::new();
    for name in ["alice", "bob"] {
        let run = s
            .call_as(name)
            .run(&format!("of {name}"), ids.clone())
            .await;
        assert_eq!(
            (&run["state"], &run["principal"]),
            (&json!("RUN_STATE_PAUSED"), &json!(name)),
            "each is asked once"
        );
        let decision = json!({ "approvalId": run["pendingApprovals"][0]["id"], "approved": true });
        s.call_as("boss")
            .rpc("ApprovalService/DecideApproval", decision)
            .await;
        assert_eq!(
            s.call_as(name).finished(text(&run["id"])).await["text"],
            format!("of {name}")
        );
        runs.push(run["id"].clone());
    }
    assert!(!s.last("lead").hit.body.to_string().contains("alice"));

    let filters = [
        json!({}),
        json!({ "agent": "lead" }),
        json!({ "state": "RUN_STATE_DONE" }),
        json!({ "sessionId": "main" }),
        json!({ "requestId": "1" }),
    ];
    for filter in filters {
        for (name, own) in ["alice", "bob"].into_iter().zip(&runs) {
            let listed = s
                .call_as(name)
                .rpc("RunService/ListRuns", filter.clone())
                .await;
            assert_eq!(
                pluck(items(&listed["runs"]), "id"),
                json!([own]),
                "{filter}"
            );
        }
        let all = s
            .call_as("auditor")
            .rpc("RunService/ListRuns", filter.clone())
            .await;
        assert_eq!(
            pluck(items(&all["runs"]), "principal"),
            json!(["bob", "alice"]),
            "{filter}"
        );
    }
    s.call_as("bob")
        .try_rpc("RunService/ListRuns", json!({ "principal": "alice" }))
        .await
        .assert_refused(403, "PERMISSION_DENIED");

    s.rpc(
        "SessionService/DeleteSession",
        json!({ "sessionId": "main" }),
    )
    .await;
    let again = s
        .call_as("alice")
        .run("again", json!({ "sessionId": "main" }))
        .await;
    assert_eq!(again["text"], "of alice+again");
    assert_contains(s.last("lead").system, "- of alice");
}

async fn a_principals_keys_share_its_data(mut s: Scenario) {
    echo(&mut s);
    s.key("next", json!({ "principal": "alice" }));
    s.call_as("alice").chat("one").await.assert_answers("one");
    s.call_as("next")
        .chat("two")
        .await
        .assert_answers("one+two");
    let identity = s.rpc("IdentityService/GetIdentity", json!({})).await;
    assert_eq!(
        identity,
        json!({ "tenant": "default", "principal": "alice", "scopes": ["run"] })
    );
}

async fn an_inspector_reads_and_cancels_but_does_not_delete(mut s: Scenario) {
    echo(&mut s);
    let never = Gate::default();
    s.agent("slow", json!({}), move |_| never.then(say("never")));
    s.key("support", json!({ "scopes": ["run", "inspect"] }));
    s.key("operator", json!({ "scopes": ["admin"] }));
    s.call_as("alice").chat("hers").await;
    let slow = s
        .rpc(
            "RunService/StartRun",
            json!({ "agent": "slow", "input": "go" }),
        )
        .await["run"]["id"]
        .take();

    let running = s
        .call_as("auditor")
        .rpc(
            "RunService/ListRuns",
            json!({ "state": "RUN_STATE_RUNNING", "principal": "alice" }),
        )
        .await;
    assert_eq!(pluck(items(&running["runs"]), "id"), json!([slow]));
    let cancelled = s
        .rpc("RunService/CancelRun", json!({ "runId": slow }))
        .await;
    assert_eq!(cancelled["run"]["finishReason"], "FINISH_REASON_ABORTED");
    let session = json!({ "sessionId": "s1" });
    assert_eq!(
        s.rpc("SessionService/ListMessages", session.clone()).await["messages"][0]["content"],
        "hers"
    );

    let hers = json!({ "sessionId": "s1", "principal": "alice" });
    s.call_as("support")
        .try_rpc("SessionService/DeleteSession", session.clone())
        .await
        .assert_refused(404, "SESSION_NOT_FOUND");
    s.try_rpc("SessionService/DeleteSession", hers.clone())
        .await
        .assert_refused(403, "PERMISSION_DENIED");
    s.chat("own").await.assert_answers("own");
    assert_eq!(
        s.rpc("SessionService/GetSession", session.clone()).await["session"]["principal"],
        "support"
    );
    s.call_as("auditor")
        .try_rpc("SessionService/GetSession", session.clone())
        .await
        .assert_refused(400, "INVALID_ARGUMENT");
    assert_eq!(
        s.rpc("SessionService/GetSession", hers.clone()).await["session"]["principal"],
        "alice"
    );

    s.call_as("operator")
        .rpc("SessionService/DeleteSession", hers)
        .await;
    assert_eq!(
        s.call_as("auditor")
            .rpc("SessionService/GetSession", session)
            .await["session"]["principal"],
        "support"
    );
}

async fn sessions_of_one_id_are_listed_across_pages(mut s: Scenario) {
    echo(&mut s);
    for (name, session) in [("bob", "a"), ("alice", "a"), ("alice", "a"), ("alice", "b")] {
        s.call_as(name)
            .run("go", json!({ "sessionId": session }))
            .await;
    }
    for (name, expected) in [
        ("auditor", &["a alice 2", "a bob 1", "b alice 1"][..]),
        ("alice", &["a alice 2", "b alice 1"]),
    ] {
        let mut listed = Vec::new();
        let mut token = json!("");
        while !token.is_null() {
            let mut page = s
                .call_as(name)
                .rpc(
                    "SessionService/ListSessions",
                    json!({ "pageSize": 1, "pageToken": token }),
                )
                .await;
            let session = &page["sessions"][0];
            listed.push(format!(
                "{} {} {}",
                text(&session["id"]),
                text(&session["principal"]),
                session["runs"]
            ));
            token = page["nextPageToken"].take();
        }
        assert_eq!(listed, expected);
    }
}

async fn a_request_id_stands_for_one_request(mut s: Scenario) {
    s.agent("lead", json!({}), |_| say("refunded"));
    s.agent("other", json!({}), |_| say("cancelled"));
    let first = json!({ "agent": "lead", "input": "refund 17", "requestId": "order-17" });
    let run = s.rpc("RunService/Run", first.clone()).await["run"]["id"].take();
    for (field, value) in [
        ("agent", json!("other")),
        ("input", json!("refund 18")),
        ("sessionId", json!("s")),
        ("metadata", json!({ "order": "18" })),
        ("permissionMode", json!("PERMISSION_MODE_PLAN")),
        ("images", json!([{ "url": "https://example.com/a.png" }])),
    ] {
        let mut other = first.clone();
        other[field] = value;
        s.try_rpc("RunService/StartRun", other)
            .await
            .assert_refused(400, "REQUEST_ID_REUSED");
    }
    let mut repeat = first;
    repeat["ifBusy"] = "BUSY_POLICY_QUEUE".into();
    assert_eq!(s.rpc("RunService/StartRun", repeat).await["run"]["id"], run);
}
