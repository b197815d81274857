//! MCP servers that ask a person something in the middle of a call.

use crate::{
    mcp,
    mcp_servers::{lead_with, lead_with_program},
    support::*,
};

scenarios![
    a_form_is_asked_field_by_field_and_outlives_crashes,
    an_older_server_gets_its_answer_in_the_open_call,
];

/// Its tools want a form filled in, and then give back what they were sent.
fn asking_server(hit: &Hit) -> Answer {
    if hit.body["method"] != "tools/call" {
        return mcp::server(hit, true);
    }
    let params = &hit.body["params"];
    let properties = json!({ "copies": { "type": "integer" }, "note": { "type": "string" } });
    let schema = json!({ "type": "object", "properties": properties, "required": ["copies"] });
    let form = json!({ "mode": "form", "message": "How many?", "requestedSchema": schema });
    let result = match &params["inputResponses"]["order"] {
        Value::Null => json!({
            "resultType": "input_required",
            "inputRequests": { "order": { "method": "elicitation/create", "params": form } },
            "requestState": "opaque",
        }),
        response => {
            let said = json!([params["requestState"], response]).to_string();
            json!({ "resultType": "complete", "content": [{ "type": "text", "text": said }] })
        }
    };
    Answer {
        headers: vec![("content-type", "application/json")],
        ..Answer::plain(json!({ "jsonrpc": "2.0", "id": hit.body["id"], "result": result }))
    }
}

async fn answer(s: &mut Scenario, paused: &Reply, answer: &str) -> Reply {
    s.decide(&paused.pending()[0], json!({ "answer": answer }))
        .await
}

async fn a_form_is_asked_field_by_field_and_outlives_crashes(mut s: Scenario) {
    let http = json!({ "url": s.serve("disk", asking_server) });
    lead_with(&mut s, json!({ "http": http, "needs_approval": "always" }));
    s.config["agents"]["lead"]["guardrails"] =
        json!([{ "on": "input", "regex": "[0-9]{16}", "replace": "[card]" }]);
    let gated = s.chat("files_read").await;
    let mut paused = s.approve(&gated.pending()[0]).await;
    assert_contains(&paused.pending()[0]["question"], "`local` asks: How many?");
    paused = answer(&mut s, &paused, "many").await;
    assert_contains(&paused.pending()[0]["question"], "did not fit");
    s.crash();
    paused = answer(&mut s, &paused, "2").await;
    let done = answer(&mut s, &paused, "pay 4111111111111111").await;
    done.assert_answers(
        r#"["opaque",{"action":"accept","content":{"copies":2,"note":"pay [card]"}}]"#,
    );
    let hits = s.hits("disk");
    assert_eq!(
        hits.iter()
            .filter(|hit| hit.body["method"] == "tools/call")
            .count(),
        2
    );

    let gated = s.chat("files_read").await;
    let question = s.approve(&gated.pending()[0]).await.pending().remove(0);
    let declined = s.decide(&question, json!({ "approved": false })).await;
    declined.assert_answers(r#"["opaque",{"action":"decline"}]"#);
}

async fn an_older_server_gets_its_answer_in_the_open_call(mut s: Scenario) {
    lead_with_program(&mut s, json!({}));
    for (said, expected) in [("yes", "accepted"), ("no", "declined")] {
        let paused = s.chat("ask").await;
        answer(&mut s, &paused, said).await.assert_answers(expected);
    }

    let paused = s.chat("ask").await;
    s.crash();
    let unknown = answer(&mut s, &paused, "yes").await.pending().remove(0);
    assert_eq!(unknown["kind"], "outcome-unknown");
    s.approve(&unknown).await.assert_answers("accepted");

    // Its question differs each time, and each loss needs its own approval.
    let mut paused = s.chat("ask_anew").await;
    for _ in 0..2 {
        s.crash();
        let unknown = answer(&mut s, &paused, "yes").await.pending().remove(0);
        assert_eq!(unknown["kind"], "outcome-unknown");
        paused = s.approve(&unknown).await;
    }
}

#[tokio::test]
async fn a_repeatable_call_starts_over_with_the_answer_that_was_given() {
    let mut s = Scenario::embedded().await;
    lead_with_program(&mut s, json!({ "idempotent": true }));
    let paused = s.chat("ask").await;
    s.crash();
    answer(&mut s, &paused, "yes")
        .await
        .assert_answers("accepted");
}

#[tokio::test]
async fn nobody_is_asked_where_nobody_may_be_or_the_caller_is_not_known() {
    let mut s = Scenario::embedded().await;
    lead_with_program(&mut s, json!({}));
    s.config["agents"]["lead"]["permission_mode"] = "dont-ask".into();
    s.chat("ask").await.assert_answers("declined");

    s.crash();
    lead_with_program(&mut s, json!({ "isolation": "shared" }));
    s.chat("ask").await.assert_answers("unasked");
}

#[tokio::test]
async fn a_cancelled_run_does_not_leave_its_server_waiting() {
    let mut s = Scenario::embedded().await;
    lead_with_program(&mut s, json!({}));
    let paused = s.chat("ask").await;
    s.rpc("RunService/CancelRun", json!({ "runId": paused.run_id() }))
        .await;
    s.finished(paused.run_id()).await;
    let released = s.folder.path().join("unasked");
    until("the server to be released", async || {
        released.exists().then_some(())
    })
    .await;
    let paused = s.chat("ask").await;
    answer(&mut s, &paused, "yes")
        .await
        .assert_answers("accepted");
}

#[tokio::test]
async fn the_question_of_a_call_that_was_given_up_reaches_nobody() {
    let mut s = Scenario::embedded().await;
    lead_with_program(&mut s, json!({ "timeout": "3s" }));
    let run = s.start_run("ask_late").await;
    let folder = s.folder.path().to_owned();
    until("the call", async || {
        folder.join("waiting").exists().then_some(())
    })
    .await;
    s.rpc("RunService/CancelRun", json!({ "runId": run })).await;
    s.finished(&run).await;

    s.session = "another".to_owned();
    let mut other = s.open_chat("pid").await;
    Reply::read_until(&mut other, "tool.start").await;
    tokio::time::sleep(std::time::Duration::from_millis(300)).await;
    std::fs::write(folder.join("go-on"), "").unwrap();
    Reply::read(other).await.assert_ends("stop");
    assert!(folder.join("unasked").exists());
}
