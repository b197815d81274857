//! Format 1 kept a tenant's data together. Each part must go to whoever started it.
//!
//! `tests/fixtures/upgrade/shared-tenant` is what `leave_data` left on a build of format 1, named
//! in `RETINUE_BIN`, under `RECORD_UPGRADE=1`.

use std::{
    path::Path,
    sync::{Arc, Mutex},
};

use crate::{stored, support::*};

scenarios![data_of_format_1_goes_to_whoever_started_it];

const RECORDED: &str = concat!(
    env!("CARGO_MANIFEST_DIR"),
    "/../../tests/fixtures/upgrade/shared-tenant"
);

fn team(s: &mut Scenario) {
    let memory = json!({ "chat": { "scope": "session" }, "mine": { "scope": "principal" } });
    s.agent(
        "lead",
        json!({ "memory": memory, "ask_question": true }),
        |asked| match (asked.input(), asked.step) {
            ("ask", 0) => calls([call("ask_question", json!({ "question": "Which?" }))]),
            (note @ ("hers" | "his"), 0) => calls(["chat", "mine"].map(|slot| {
                call(
                    &format!("remember_{slot}"),
                    json!({ "text": format!("{note} {slot}") }),
                )
            })),
            _ => say(asked.users.join("+")),
        },
    );
    s.key("alice", json!({}));
    s.key("bob", json!({}));
    s.key("operator", json!({ "scopes": ["admin"] }));
}

async fn leave_data(s: &mut Scenario) {
    s.call_as("alice")
        .run("hers", json!({ "sessionId": "both", "requestId": "1" }))
        .await;
    s.call_as("bob")
        .run("joins", json!({ "sessionId": "both" }))
        .await;
    s.run("his", json!({ "sessionId": "own" })).await;
    s.run("ask", json!({})).await;
    let lenient =
        json!({ "name": "old", "definitionJson": r#"{"model": "lead/m", "limits": null}"# });
    s.call_as("operator")
        .rpc("AgentService/PutAgent", lenient)
        .await;
    s.crash();
}

async fn data_of_format_1_goes_to_whoever_started_it(mut s: Scenario) {
    team(&mut s);
    if setting("RECORD_UPGRADE").is_some() {
        leave_data(&mut s).await;
        return stored::record(&s, Path::new(RECORDED)).await;
    }
    stored::restore(&s, Path::new(RECORDED)).await;

    for (name, runs, sessions, notes) in [
        (
            "alice",
            json!(["both"]),
            json!(["both"]),
            json!(["hers chat", "hers mine"]),
        ),
        (
            "bob",
            json!([null, "own", "both"]),
            json!(["own"]),
            json!(["his chat", "his mine"]),
        ),
    ] {
        assert_eq!(
            pluck(
                items(&s.call_as(name).rpc("RunService/ListRuns", json!({})).await["runs"]),
                "sessionId"
            ),
            runs
        );
        assert_eq!(
            pluck(
                items(&s.rpc("SessionService/ListSessions", json!({})).await["sessions"]),
                "id"
            ),
            sessions
        );
        assert_eq!(
            pluck(
                items(&s.rpc("MemoryService/ListMemories", json!({})).await["memories"]),
                "text"
            ),
            notes
        );
    }
    let joined =
        s.call_as("bob").rpc("RunService/ListRuns", json!({})).await["runs"][2]["id"].take();
    let read = s
        .rpc(
            "RunService/GetRun",
            json!({ "runId": joined, "includeMessages": true }),
        )
        .await;
    assert_eq!(
        pluck(items(&read["run"]["messages"]), "content"),
        json!(["joins", "hers+joins"])
    );
    s.call_as("alice")
        .try_rpc("RunService/GetRun", json!({ "runId": joined }))
        .await
        .assert_refused(404, "RUN_NOT_FOUND");
    assert_contains(
        s.rpc(
            "SessionService/ListMessages",
            json!({ "sessionId": "both" }),
        )
        .await,
        "hers+joins",
    );

    let question = s.call_as("bob").next_approval().await;
    assert_eq!(question["requestedBy"], "bob");
    s.rpc(
        "ApprovalService/DecideApproval",
        json!({ "approvalId": question["id"], "answer": "A" }),
    )
    .await;
    assert_eq!(s.finished(text(&question["runId"])).await["text"], "ask");
    assert_eq!(
        s.run("new", json!({ "sessionId": "both", "requestId": "1" }))
            .await["text"],
        "new"
    );

    assert_eq!(
        s.call_as("alice")
            .run("more", json!({ "sessionId": "both" }))
            .await["text"],
        "hers+joins+more"
    );
    assert_contains(s.last("lead").system, "- hers chat");
    assert_eq!(
        s.run("hers", json!({ "sessionId": "both", "requestId": "1" }))
            .await["text"],
        "hers"
    );
    assert_eq!(
        s.run("still", json!({ "agent": "old" })).await["text"],
        "still"
    );
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_command_does_not_migrate_a_database_that_older_servers_may_share() {
    let mut s = Scenario::on_postgres().await;
    team(&mut s);
    stored::restore(&s, Path::new(RECORDED)).await;
    let listed = s
        .cli(&["runs", "list", "--database", &s.database()], "")
        .await;
    listed.assert_one_line_error("upgrade its servers first");
    assert_eq!(
        s.read_row("SELECT max(turn)::text::bytea FROM runs").await,
        b"2"
    );
}

#[tokio::test]
async fn an_older_service_is_asked_nothing_that_it_could_act_on() {
    let mut s = Scenario::embedded().await;
    s.agent("lead", json!({}), |_| say("done"));
    let paths = Arc::new(Mutex::new(Vec::new()));
    let heard = paths.clone();
    let older = axum::Router::new()
        .fallback(async move |uri: axum::http::Uri| heard.lock().unwrap().push(uri));
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, older).into_future());
    for peer in ["STORE", "ORCHESTRATOR", "APPROVALS"] {
        s.set_env(&format!("RETINUE_{peer}"), &url);
    }
    s.add("gateway").await;
    assert_eq!(
        s.try_rpc(
            "RunService/StartRun",
            json!({ "agent": "lead", "input": "go" })
        )
        .await
        .status,
        503
    );
    let paths = paths.lock().unwrap();
    assert!(paths.iter().any(|uri| uri.path().ends_with("/Launch")));
    assert!(
        paths
            .iter()
            .all(|uri| !uri.path().starts_with("/retinue.mesh.")),
        "{paths:?}"
    );
}
