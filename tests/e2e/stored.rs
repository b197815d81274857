//! What each version of the stored format left on disk must open, whole, and finish.
//!
//! A folder under `tests/fixtures/stored` is never changed. When the schema or the log changes,
//! record the next with `RECORD_STORED=5 cargo test --test e2e stored -- --include-ignored`.

use std::{
    fs,
    path::{Path, PathBuf},
};

use sqlx::{AssertSqlSafe, Connection, Executor, SqliteConnection};

use crate::{support::*, workspace};

scenarios![
    this_versions_data_opens_and_finishes,
    every_recorded_versions_data_opens_and_finishes
];

pub const RECORDED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/stored");

/// The definitions name no port, so they are the same in every test. Until `gate` opens, work
/// hangs.
fn team(s: &mut Scenario, gate: &Gate) {
    s.config["tools"] = json!({
        "pay": { "command": ["cat"], "needs_approval": "always" },
        "send": {
            "command": ["sh", "-c", "touch sent; while [ -e retinue.yaml ]; do sleep 0.1; done"],
        },
    });
    let gate = gate.clone();
    s.agent(
        "helper",
        json!({ "tools": ["pay", "send"] }),
        move |asked| match (asked.input(), asked.step) {
            (tool @ ("pay" | "send"), 0) => calls([call(tool, json!({ "amount": 5 }))]),
            ("think", _) => gate.then(say("thought")),
            _ => say(format!(
                "{} {}",
                asked.users.join("+"),
                asked.results.concat()
            )),
        },
    );
    workspace::obedient(s, "filer", json!({}));
    s.agent("desk", json!({}), |asked| {
        say(format!("desk after {}", asked.users.join("+")))
    });
    let options = json!({
        "subagents": ["helper"],
        "handoffs": ["desk"],
        "memory": { "notes": { "scope": "tenant" } },
    });
    s.agent("lead", options, |asked| match (asked.input(), asked.step) {
        ("transfer", _) => calls([call("transfer_to_desk", json!({}))]),
        ("note", 0) => calls([
            call("remember_notes", json!({ "text": "tea at four" })),
            task("helper", "أول"),
        ]),
        ("resume", 0) => calls([task_with("helper", "again", json!({ "taskId": "task_1" }))]),
        ("busy", 0) => calls([
            task("helper", "think"),
            task("helper", "send"),
            task("helper", "quick"),
        ]),
        ("pay", 0) => calls([task("helper", "pay")]),
        _ => say(asked
            .results
            .iter()
            .map(|result| result.lines().next().unwrap().trim())
            .collect::<Vec<_>>()
            .join("|")),
    });
}

/// Leaves runs that are finished, paused, in mid-flight and queued, and then kills the product.
async fn leave_work(s: &mut Scenario) {
    s.rpc(
        "AgentService/PutAgent",
        json!({ "name": "own", "definitionJson": r#"{"model": "desk/m"}"# }),
    )
    .await;
    let start =
        |input| json!({ "agent": "lead", "input": input, "sessionId": input, "requestId": input });
    for input in ["note", "transfer", "pay"] {
        s.rpc("RunService/Run", start(input)).await;
    }
    let busy = s.rpc("RunService/StartRun", start("busy")).await["run"]["id"].take();
    let mut events = s
        .open("/retinue.v1.RunService/WatchRun", json!({ "runId": busy }))
        .await;
    Reply::read_until(&mut events, "taskDone").await;
    until("the command", async || {
        s.folder.path().join("sent").exists().then_some(())
    })
    .await;
    let queued = json!({
        "agent": "lead",
        "input": "transfer",
        "sessionId": "busy",
        "requestId": "queued",
        "ifBusy": "BUSY_POLICY_QUEUE",
    });
    s.rpc("RunService/StartRun", queued).await;
    s.crash();
    fs::remove_file(s.folder.path().join("sent")).unwrap();
}

/// Leaves a fork, with an imported history, a file and a workspace.
async fn leave_files(s: &mut Scenario) {
    let start = json!({
        "agent": "filer", "sessionId": "files", "user": "ann", "metadata": { "plan": "gold" },
        "history": [
            { "role": "ROLE_USER", "content": "old", "files": [inline("a.txt", "attached")] },
            { "role": "ROLE_ASSISTANT", "content": "older" }],
    });
    s.run(
        &json!([[workspace::write("b", "written")]]).to_string(),
        start,
    )
    .await;
    let fork = json!({ "sessionId": "files", "newSessionId": "copy" });
    s.rpc("SessionService/ForkSession", fork).await;
}

async fn use_files(s: &mut Scenario) {
    let filter = json!({ "user": "ann", "metadata": { "plan": "gold" } });
    let listed = s.rpc("SessionService/ListSessions", filter).await;
    assert_eq!(
        pluck(items(&listed["sessions"]), "id"),
        json!(["copy", "files"])
    );
    s.rpc(
        "SessionService/DeleteSession",
        json!({ "sessionId": "files" }),
    )
    .await;
    let wanted = json!([[workspace::read("b"), workspace::write("b", "again")]]).to_string();
    let run = s
        .run(&wanted, json!({ "agent": "filer", "sessionId": "copy" }))
        .await;
    let asked = s.last("filer");
    assert_contains(&asked.users[0], "\nattached\n");
    assert_eq!(asked.results[0], "written");
    assert_eq!(s.workspace(&run).await["b"], "again");
}

async fn finish_work(s: &mut Scenario) {
    let asked_before = s.asked("helper").len();
    let inbox = until("both approvals", async || {
        Some(s.inbox().await).filter(|inbox| inbox.len() == 2)
    })
    .await;
    assert_eq!(
        pluck(&inbox, "kind"),
        json!(["APPROVAL_KIND_TOOL", "APPROVAL_KIND_OUTCOME_UNKNOWN"])
    );
    s.rpc(
        "ApprovalService/DecideApproval",
        json!({ "approvalId": inbox[0]["id"], "approved": true }),
    )
    .await;
    s.rpc(
        "ApprovalService/DecideApproval",
        json!({ "approvalId": inbox[1]["id"], "result": "delivered" }),
    )
    .await;
    for (request, answer, model_calls) in [
        ("note", "Remembered.|أول", 3),
        ("transfer", "desk after transfer", 2),
        ("pay", r#"pay {"amount":5}"#, 4),
        ("busy", "thought|send delivered|quick", 6),
        ("queued", "desk after busy+transfer", 2),
    ] {
        let (input, session) = if request == "queued" {
            ("transfer", "busy")
        } else {
            (request, request)
        };
        let repeat =
            json!({ "agent": "lead", "input": input, "sessionId": session, "requestId": request });
        let run = s.rpc("RunService/StartRun", repeat).await;
        let events = s.events(text(&run["run"]["id"])).await;
        let done = &events.last().unwrap()["runDone"];
        assert_eq!(
            (&done["text"], &done["usage"]["modelCalls"]),
            (&json!(answer), &json!(model_calls))
        );
        assert_eq!(
            pluck(&events, "number"),
            json!((1..=events.len()).collect::<Vec<_>>())
        );
    }
    assert_eq!(
        (
            s.asked("helper").len() - asked_before,
            s.folder.path().join("sent").exists()
        ),
        (3, false)
    );
    for (agent, session, input, answer) in [
        ("lead", "note", "resume", "أول+again"),
        ("lead", "transfer", "more", "desk after transfer+more"),
        ("own", "new", "hi", "desk after hi"),
    ] {
        let run = s
            .rpc(
                "RunService/Run",
                json!({ "agent": agent, "input": input, "sessionId": session }),
            )
            .await;
        assert_eq!(run["run"]["text"], answer);
    }
    assert_contains(s.last("lead").system, "tea at four");
    let filter = json!({
        "sessionId": "note",
        "finishReason": "FINISH_REASON_STOP",
        "since": "2020-01-01T00:00:00Z",
    });
    assert_eq!(
        items(&s.rpc("RunService/ListRuns", filter).await["runs"]).len(),
        2
    );

    let runs = s.rpc("RunService/ListRuns", json!({})).await;
    let of_runs = items(&runs["runs"])
        .iter()
        .filter_map(|run| run["usage"]["modelCalls"].as_u64());
    let usage = s.rpc("UsageService/GetUsage", json!({})).await;
    assert_eq!(
        usage["total"]["modelCalls"],
        of_runs.sum::<u64>().to_string()
    );
}

async fn this_versions_data_opens_and_finishes(mut s: Scenario) {
    let gate = Gate::default();
    team(&mut s, &gate);
    leave_files(&mut s).await;
    leave_work(&mut s).await;
    if let Some(version) = setting("RECORD_STORED") {
        record(&s, &Path::new(RECORDED).join(version.to_string())).await;
    }
    gate.open();
    finish_work(&mut s).await;
    use_files(&mut s).await;
}

async fn every_recorded_versions_data_opens_and_finishes(tier: Scenario) {
    let versions: Vec<PathBuf> = fs::read_dir(RECORDED)
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .collect();
    assert!(!versions.is_empty());
    for version in versions {
        let mut s = if tier.postgres.is_some() {
            Scenario::on_postgres().await
        } else {
            Scenario::embedded().await
        };
        restore(&s, &version).await;
        let gate = Gate::default();
        gate.open();
        team(&mut s, &gate);
        finish_work(&mut s).await;
        if !version.ends_with("1") && !version.ends_with("2") {
            use_files(&mut s).await;
        }
    }
}

pub async fn restore(s: &Scenario, folder: &Path) {
    match &s.postgres {
        None => drop(fs::copy(folder.join("sqlite.db"), s.folder.path().join("test.db")).unwrap()),
        Some(postgres) => {
            let dump = fs::read_to_string(folder.join("postgres.sql")).unwrap();
            postgres
                .connect()
                .await
                .execute(AssertSqlSafe(dump))
                .await
                .unwrap();
        }
    }
}

/// Needs `pg_dump` and `buf`. The contracts are kept for `buf breaking`.
pub async fn record(s: &Scenario, folder: &Path) {
    fs::create_dir_all(folder).unwrap();
    let output = |program: &str, words: &[&str]| {
        let output = std::process::Command::new(program)
            .args(words)
            .current_dir(folder.join("../../../.."))
            .output()
            .unwrap();
        assert!(output.status.success(), "{output:?}");
        output.stdout
    };
    if s.postgres.is_some() {
        let dump = String::from_utf8(output(
            "pg_dump",
            &["--inserts", "--no-owner", &s.database()],
        ))
        .unwrap();
        let statements = dump
            .lines()
            .filter(|line| !line.is_empty() && !line.starts_with(['\\', '-']));
        fs::write(
            folder.join("postgres.sql"),
            statements.flat_map(|line| [line, "\n"]).collect::<String>(),
        )
        .unwrap();
    } else {
        let copy =
            sqlx::query("VACUUM INTO $1").bind(folder.join("sqlite.db").display().to_string());
        copy.execute(&mut SqliteConnection::connect(&s.database()).await.unwrap())
            .await
            .unwrap();
        fs::write(
            folder.join("contracts.binpb"),
            output("buf", &["build", "--exclude-source-info", "--output", "-"]),
        )
        .unwrap();
    }
}
