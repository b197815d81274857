//! What a deletion takes, and what outlasts it.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use rustix::process::Signal;

use crate::support::*;

scenarios![
    who_decided_what_outlasts_the_session_without_its_content,
    records_of_decisions_have_a_retention_of_their_own,
    a_deleted_sessions_webhooks_and_trace_still_go_out,
    a_trace_that_waits_keeps_none_of_a_deleted_sessions_text,
    notes_are_listed_and_deleted_by_those_who_may,
];

async fn approve_a_payment(s: &mut Scenario) {
    s.tool("pay", json!({ "needs_approval": "always" }));
    s.agent(
        "lead",
        json!({ "tools": ["pay"] }),
        steps([
            calls([call("pay", json!({ "to": "classified" }))]),
            say("classified"),
        ]),
    );
    let pending = s.chat("classified").await.pending();
    s.decide(
        &pending[0],
        json!({ "approved": true, "note": "classified", "args": { "to": "classified too" } }),
    )
    .await;
}

async fn decisions(s: &mut Scenario) -> Vec<Value> {
    items(
        &s.rpc(
            "ApprovalService/ListApprovals",
            json!({ "includeSettled": true }),
        )
        .await["approvals"],
    )
    .to_vec()
}

async fn who_decided_what_outlasts_the_session_without_its_content(mut s: Scenario) {
    approve_a_payment(&mut s).await;
    s.rpc("SessionService/DeleteSession", json!({ "sessionId": "s1" }))
        .await;
    let kept = &decisions(&mut s).await[0];
    let facts = [
        &kept["toolName"],
        &kept["requestedBy"],
        &kept["state"],
        &kept["decision"]["decidedBy"],
        &kept["contentErased"],
    ];
    assert_eq!(
        json!(facts),
        json!(["pay", "local", "APPROVAL_STATE_APPROVED", "local", true])
    );
    assert!(kept["decision"]["decidedAt"].is_string());
    assert!(!s.everything_written().await.contains("classified"));
}

async fn records_of_decisions_have_a_retention_of_their_own(mut s: Scenario) {
    s.flags = vec!["--retain=1s"];
    approve_a_payment(&mut s).await;
    until("the run to go", async || {
        (decisions(&mut s).await[0]["contentErased"] == true).then_some(())
    })
    .await;
    s.crash();
    s.flags = vec!["--retain-decisions=1s"];
    until("its record to go", async || {
        decisions(&mut s).await.is_empty().then_some(())
    })
    .await;
}

async fn a_deleted_sessions_webhooks_and_trace_still_go_out(mut s: Scenario) {
    let is_up = Arc::new(AtomicBool::new(false));
    for name in ["hook", "collector"] {
        let is_up = is_up.clone();
        s.serve(name, move |_| {
            if is_up.load(Ordering::SeqCst) {
                Answer::plain("")
            } else {
                Answer::refusal(500, "")
            }
        });
    }
    s.set_env(
        "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT",
        format!("{}/collector", s.url),
    );
    s.set_env("HOOK", "secret");
    s.config["webhooks"]["desk"] =
        json!({ "url": format!("{}/hook", s.url), "secret_env": "HOOK" });
    approve_a_payment(&mut s).await;
    let run_id = decisions(&mut s).await[0]["runId"].clone();
    s.rpc("SessionService/DeleteSession", json!({ "sessionId": "s1" }))
        .await;
    for method in ["GetRun", "WatchRun"] {
        s.try_rpc(&format!("RunService/{method}"), json!({ "runId": run_id }))
            .await
            .assert_refused(404, "RUN_NOT_FOUND");
    }

    is_up.store(true, Ordering::SeqCst);
    s.forget_hits();
    until("all to go out, and then to be deleted", async || {
        let told = s
            .hits("hook")
            .iter()
            .map(|hit| hit.body.to_string())
            .collect::<String>();
        let traced = s
            .hits("collector")
            .iter()
            .any(|hit| String::from_utf8_lossy(&hit.bytes).contains("execute_tool pay"));
        let is_out = traced
            && told.contains("approval.requested")
            && told.contains(r#""text":"classified""#);
        (is_out && !s.everything_written().await.contains("classified")).then_some(())
    })
    .await;
}

async fn a_trace_that_waits_keeps_none_of_a_deleted_sessions_text(mut s: Scenario) {
    let is_up = Arc::new(AtomicBool::new(false));
    let answers = is_up.clone();
    let collector = s.serve("collector", move |_| match answers.load(Ordering::SeqCst) {
        true => Answer::plain(""),
        false => Answer::refusal(500, ""),
    });
    s.set_env("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", collector);
    approve_a_payment(&mut s).await;
    s.rpc("SessionService/DeleteSession", json!({ "sessionId": "s1" }))
        .await;
    assert!(!s.everything_written().await.contains("classified"));

    s.forget_hits();
    is_up.store(true, Ordering::SeqCst);
    until("the trace", async || {
        let spans: String = s
            .hits("collector")
            .iter()
            .map(|hit| String::from_utf8_lossy(&hit.bytes))
            .collect();
        (spans.contains("execute_tool pay") && spans.contains("invoke_agent lead")).then_some(())
    })
    .await;
}

async fn notes_are_listed_and_deleted_by_those_who_may(mut s: Scenario) {
    let slots = ["session", "principal", "tenant"];
    let memory: Value = slots
        .into_iter()
        .map(|scope| (scope, json!({ "scope": scope })))
        .collect();
    s.agent("lead", json!({ "memory": memory }), move |asked| {
        match (asked.input(), asked.step) {
            ("look", _) | (_, 1..) => say("done"),
            (who, 0) => calls(slots.map(|slot| {
                call(
                    &format!("remember_{slot}"),
                    json!({ "text": format!("{who} {slot}") }),
                )
            })),
        }
    });
    s.key("operator", json!({ "scopes": ["inspect", "admin"] }));
    s.key("alice", json!({}));
    s.key("bob", json!({}));
    for name in ["alice", "bob"] {
        s.call_as(name).chat(name).await.assert_answers("done");
    }
    let list = async |s: &mut Scenario, key: &str| {
        let mut notes = Vec::new();
        let mut token = json!("");
        while !token.is_null() {
            let mut page = s
                .call_as(key)
                .rpc(
                    "MemoryService/ListMemories",
                    json!({ "pageSize": 2, "pageToken": token }),
                )
                .await;
            notes.extend_from_slice(items(&page["memories"]));
            token = page["nextPageToken"].take();
        }
        notes
    };
    let hers = list(&mut s, "alice").await;
    assert_eq!(
        pluck(&hers, "text"),
        json!(["alice session", "alice principal"])
    );
    assert_eq!(
        json!([&hers[0]["scope"], &hers[0]["sessionId"]]),
        json!(["MEMORY_SCOPE_SESSION", "s1"])
    );
    assert_eq!(list(&mut s, "operator").await.len(), 6);

    for (key, request, status, deleted) in [
        ("bob", json!({}), 400, Value::Null),
        ("bob", json!({ "id": hers[1]["id"] }), 200, Value::Null),
        (
            "bob",
            json!({ "principal": "alice", "all": true }),
            403,
            Value::Null,
        ),
        (
            "bob",
            json!({ "scope": "MEMORY_SCOPE_TENANT" }),
            403,
            Value::Null,
        ),
        ("bob", json!({ "sessionId": "s1" }), 200, json!(1)),
        ("operator", json!({ "all": true }), 200, Value::Null),
        (
            "operator",
            json!({ "principal": "alice", "all": true }),
            200,
            json!(2),
        ),
        (
            "operator",
            json!({ "scope": "MEMORY_SCOPE_TENANT" }),
            200,
            json!(2),
        ),
    ] {
        let reply = s
            .call_as(key)
            .try_rpc("MemoryService/DeleteMemories", request.clone())
            .await;
        assert_eq!(
            (reply.status, &reply.json["deleted"]),
            (status, &deleted),
            "{key}: {request}"
        );
    }
    s.call_as("alice").run("look", json!({})).await;
    assert!(!s.last("lead").system.contains("alice"));

    let url = s.start().await;
    s.set_env("RETINUE_API_KEY", "key-of-bob");
    assert_contains(
        s.cli(&["memory", "list", "--server", &url], "")
            .await
            .stdout,
        "bob principal",
    );
    assert_eq!(
        s.cli(&["memory", "delete", "--server", &url], "")
            .await
            .code,
        2
    );
    assert_eq!(
        s.cli(
            &["memory", "delete", "--slot", "principal", "--server", &url],
            ""
        )
        .await
        .stdout,
        "Deleted 1 note(s).\n"
    );
}

/// The place in a SQLite file's header where the store notes whether it has been rebuilt.
const USER_VERSION: std::ops::Range<usize> = 60..64;

/// Rows of many sizes and in mixed order make SQLite move them between pages, which is where copies
/// could stay.
#[tokio::test]
async fn deleted_text_leaves_the_file() {
    let mut s = Scenario::embedded().await;
    s.agent("lead", json!({}), |asked| say(asked.input()));
    let mut chance = fastrand::Rng::with_seed(1);
    let mut turns: Vec<_> = (0..150).chain(0..150).collect();
    chance.shuffle(&mut turns);
    for number in &turns {
        let most = if chance.u8(..10) == 0 { 2000 } else { 40 };
        let mark = ["first", "second", "kept"][number % 3];
        s.run(
            &format!("<{mark}>").repeat(chance.usize(1..most)),
            json!({ "sessionId": format!("s{number}") }),
        )
        .await;
    }
    let delete = async |s: &mut Scenario, first| {
        for number in (first..150).step_by(3) {
            s.rpc(
                "SessionService/DeleteSession",
                json!({ "sessionId": format!("s{number}") }),
            )
            .await;
        }
    };
    let is_rebuilt = |s: &Scenario| {
        fs::read(s.folder.path().join("test.db")).unwrap()[USER_VERSION] == [0, 0, 0, 1]
    };
    delete(&mut s, 0).await;
    until("the file to be rebuilt", async || {
        is_rebuilt(&s).then_some(())
    })
    .await;
    assert!(!s.everything_written().await.contains("<first>"));

    delete(&mut s, 1).await;
    let mut server = s.take("");
    server.signal(Signal::TERM);
    assert!(server.exits_cleanly().await && is_rebuilt(&s));
    let written = s.everything_written().await;
    assert!(!written.contains("<second>") && written.contains("<kept>"));
}

#[tokio::test]
async fn the_default_database_is_private_and_out_of_git() {
    let mut s = Scenario::embedded().await;
    s.agent("lead", json!({}), |_| say("done"));
    let folder = s.folder.path().join(".retinue");
    let mode = |name: &str| {
        fs::metadata(folder.join(name))
            .unwrap()
            .permissions()
            .mode()
            & 0o777
    };
    for as_an_older_version_left_it in [false, true] {
        if as_an_older_version_left_it {
            fs::remove_file(folder.join(".gitignore")).unwrap();
            fs::set_permissions(&folder, fs::Permissions::from_mode(0o755)).unwrap();
            fs::set_permissions(folder.join("retinue.db"), fs::Permissions::from_mode(0o644))
                .unwrap();
        }
        assert_eq!(s.cli(&["run", "lead", "go"], "").await.code, 0);
        assert_eq!([mode(""), mode("retinue.db")], [0o700, 0o600]);
        assert_eq!(
            fs::read_to_string(folder.join(".gitignore")).unwrap(),
            "*\n"
        );
    }
    s.cli(
        &["run", "lead", "go", "--database", "sqlite://./beside.db"],
        "",
    )
    .await;
    assert!(
        !s.folder.path().join(".gitignore").exists(),
        "the user's own folder is left alone"
    );
}
