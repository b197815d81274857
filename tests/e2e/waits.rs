//! Calls that wait, for a place or for a server, before they are sent.

use std::fs;

use rustix::process::Signal;

use crate::support::*;

scenarios![
    a_command_that_waits_is_made_once_by_whoever_has_the_task,
    a_command_that_waits_never_starts_after_a_cancel,
    a_shutdown_hands_back_a_command_that_waits,
    a_task_is_not_blamed_for_crashes_while_it_waits,
];

/// `busy` takes the only place of its process until the file `go` exists, and `clerk` calls `pay`
/// once the gate opens.
fn team(s: &mut Scenario) -> Gate {
    s.flags.push("--max-commands=1");
    let hold = "if mkdir held; then while [ ! -e go ] && [ -e retinue.yaml ]; do sleep 0.05; \
        done; touch freed; fi";
    s.config["tools"] = json!({
        "hold": { "command": ["sh", "-c", hold], "read_only": true },
        "pay": { "command": ["sh", "-c", "echo paid >> payments"] },
    });
    let gate = Gate::default();
    s.agent(
        "busy",
        json!({ "tools": ["hold"] }),
        steps([calls([call("hold", json!({}))]), say("ok")]),
    );
    let pay = gate.then(calls([call("pay", json!({}))]));
    s.agent(
        "clerk",
        json!({ "tools": ["pay"] }),
        steps([pay, say("ok")]),
    );
    let both = calls([task("busy", "x"), task("clerk", "x")]);
    s.agent(
        "lead",
        json!({ "subagents": ["busy", "clerk"] }),
        steps([both, say("done")]),
    );
    gate
}

async fn start_until_pay_waits(s: &mut Scenario, pay: Gate) -> String {
    let run = s.start_run("go").await;
    until("the place to be taken", async || {
        s.folder.path().join("held").exists().then_some(())
    })
    .await;
    pay.open();
    let mut events = s
        .open("/retinue.v1.RunService/WatchRun", json!({ "runId": run }))
        .await;
    Reply::read_until(&mut events, r#""toolName":"pay""#).await;
    run
}

/// Frees the place, and leaves time for whatever still waits for it to start.
async fn free_the_place(s: &Scenario) {
    fs::write(s.folder.path().join("go"), "").unwrap();
    tokio::time::sleep(std::time::Duration::from_millis(500)).await;
}

fn payments(s: &Scenario) -> usize {
    fs::read_to_string(s.folder.path().join("payments"))
        .unwrap_or_default()
        .lines()
        .count()
}

async fn a_command_that_waits_is_made_once_by_whoever_has_the_task(mut s: Scenario) {
    let pay = team(&mut s);
    let line = s.start_with_worker_on_a_line().await;
    let run = start_until_pay_waits(&mut s, pay).await;
    line.set(Condition::Cut);
    let _cut_off = s.take("worker");
    s.add("worker").await;
    let events = s.events(&run).await;
    assert!(
        events
            .iter()
            .all(|event| event["approvalRequested"].is_null()),
        "nothing was sent, so nothing is in doubt"
    );

    free_the_place(&s).await;
    assert!(s.folder.path().join("freed").exists());
    assert_eq!(payments(&s), 1);
}

async fn a_command_that_waits_never_starts_after_a_cancel(mut s: Scenario) {
    let pay = team(&mut s);
    let run = start_until_pay_waits(&mut s, pay).await;
    s.rpc("RunService/CancelRun", json!({ "runId": run })).await;
    free_the_place(&s).await;
    assert_eq!(payments(&s), 0);
    let events = s.events(&run).await;
    let failed = events
        .iter()
        .find(|event| event["toolError"]["toolName"] == "pay")
        .unwrap();
    assert!(
        !failed.to_string().contains("may have taken effect"),
        "{failed}"
    );
}

async fn a_shutdown_hands_back_a_command_that_waits(mut s: Scenario) {
    s.mesh = true;
    let pay = team(&mut s);
    let run = start_until_pay_waits(&mut s, pay).await;
    let mut leaving = s.take("worker");
    leaving.signal(Signal::TERM);
    s.add("worker").await;
    until("the payment", async || (payments(&s) == 1).then_some(())).await;

    free_the_place(&s).await;
    assert!(leaving.exits_cleanly().await);
    assert_eq!(s.finished(&run).await["text"], "done");
    assert_eq!(payments(&s), 1);
}

async fn a_task_is_not_blamed_for_crashes_while_it_waits(mut s: Scenario) {
    s.mesh = false;
    s.lease = "300ms";
    s.flags.push("--max-commands=1");
    let hold = "echo >> starts; while [ ! -e go ] && [ -e retinue.yaml ]; do sleep 0.05; done";
    s.config["tools"]["hold"] = json!({ "command": ["sh", "-c", hold], "read_only": true });
    s.agent(
        "lead",
        json!({ "tools": ["hold"] }),
        steps([calls([call("hold", json!({}))]), say("done")]),
    );
    // At each crash one task has the place and the other waits, so they cannot both be blamed five
    // times.
    let start = json!({ "agent": "lead", "input": "go" });
    let runs = [
        s.rpc("RunService/StartRun", start.clone()).await,
        s.rpc("RunService/StartRun", start).await,
    ];
    let runs = runs.each_ref().map(|started| text(&started["run"]["id"]));
    for crashes in 0..5 {
        s.start().await;
        let starts =
            || fs::read_to_string(s.folder.path().join("starts")).map_or(0, |starts| starts.len());
        until("the place to be taken", async || {
            (starts() > crashes).then_some(())
        })
        .await;
        // Time for the other to be claimed too.
        tokio::time::sleep(std::time::Duration::from_millis(500)).await;
        s.crash();
    }
    fs::write(s.folder.path().join("go"), "").unwrap();
    let texts = [
        s.finished(runs[0]).await["text"].take(),
        s.finished(runs[1]).await["text"].take(),
    ];
    assert!(texts.contains(&json!("done")), "{texts:?}");
}
