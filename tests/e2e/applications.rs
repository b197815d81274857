//! The two examples that are whole applications, in both layouts.

use std::fs;

use crate::{examples::EXAMPLES, support::*};

scenarios![
    a_support_desk_serves_two_customers_behind_one_key,
    #[ignore = "needs bubblewrap and jq"]
    a_coding_team_loses_a_worker_and_none_of_its_work,
];

async fn a_support_desk_serves_two_customers_behind_one_key(mut s: Scenario) {
    s.set_env("RETINUE_CONFIG", format!("{EXAMPLES}/desk/retinue.yaml"));
    s.set_env("SHOP_KEY", "key-of-shop");
    s.set_env("REVIEWER_KEY", "key-of-reviewer");
    let invoice = fs::read(format!("{EXAMPLES}/desk/invoice.pdf")).unwrap();
    let history = fs::read(format!("{EXAMPLES}/desk/history.json")).unwrap();
    let start = json!({
        "agent": "desk", "user": "customer-1", "sessionId": "ticket-1",
        "history": serde_json::from_slice::<Value>(&history).unwrap(),
        "files": [inline("invoice.pdf", &invoice)],
    });
    let paused = s.call_as("shop").run("Here is the invoice.", start).await;

    let approval = s.call_as("reviewer").next_approval().await;
    assert_eq!(
        [&approval["user"], &approval["toolName"]],
        ["customer-1", "refund"]
    );
    let attached = s.files_of(&paused).await.remove(0);
    let route = format!(
        "/runs/{}/files/{}",
        text(&paused["id"]),
        text(&attached["id"])
    );
    assert_eq!(s.download(&route).await, (200, invoice));
    let decision = json!({ "approvalId": approval["id"], "approved": true });
    s.rpc("ApprovalService/DecideApproval", decision).await;
    let done = s.call_as("shop").finished(text(&paused["id"])).await;
    assert_contains(
        text(&done["text"]),
        r#"Refunded {"invoice":"1042","amount":49} to customer-1."#,
    );

    let listed = s
        .rpc(
            "SessionService/ListMessages",
            json!({ "sessionId": "ticket-1" }),
        )
        .await;
    let opening = pluck(&items(&listed["messages"])[..3], "content");
    assert_eq!(
        opening,
        json!([
            "My kettle leaks.",
            "Could you send the invoice?",
            "Here is the invoice."
        ])
    );
    for (user, notes) in [
        ("customer-1", "Wants refunds"),
        ("customer-2", "Nothing matches"),
    ] {
        let run = s
            .run("Your notes?", json!({ "agent": "desk", "user": user }))
            .await;
        assert_contains(&run["text"], notes);
    }
    let intruder =
        json!({ "agent": "desk", "input": "notes", "user": "customer-2", "sessionId": "ticket-1" });
    s.try_rpc("RunService/Run", intruder)
        .await
        .assert_refused(403, "PERMISSION_DENIED");

    assert_contains(s.everything_written().await, "one kettle");
    s.rpc("UserService/DeleteUser", json!({ "user": "customer-1" }))
        .await;
    assert_eq!(
        s.download(&format!("/files/{}", text(&attached["id"])))
            .await
            .0,
        404
    );
    until("no trace of the invoice", async || {
        (!s.everything_written().await.contains("kettle")).then_some(())
    })
    .await;
}

async fn a_coding_team_loses_a_worker_and_none_of_its_work(mut s: Scenario) {
    s.set_env("RETINUE_CONFIG", format!("{EXAMPLES}/coding/retinue.yaml"));
    let temporary = s.folder.path().join("tmp");
    fs::create_dir(&temporary).unwrap();
    s.set_env("TMPDIR", temporary.display());
    if s.mesh {
        // So each coder has a worker of its own.
        s.set_env("RETINUE_SLOTS", 1);
        s.start().await;
        s.add("worker").await;
    }
    let run_id = s.start_run("Finish money.sh.").await;
    until("both coders to run their tests", async || {
        (fs::read_dir(&temporary).unwrap().count() == 2).then_some(())
    })
    .await;
    drop(s.take(if s.mesh { "worker" } else { "" }));

    let done = s.finished(&run_id).await;
    assert_eq!(
        done["text"],
        "Both functions pass their tests, and 100 becomes 108."
    );
    let files = s.workspace(&done).await;
    assert_eq!(files["reports/add_tax.txt"], "add_tax passes\n");
    assert_eq!(files["reports/discount.txt"], "discount passes\n");
    assert!(!text(&files["money.sh"]).contains("TODO"));
    let events = s.events(&run_id).await;
    assert!(
        events
            .iter()
            .all(|event| event["toolError"].is_null() && event["approvalRequested"].is_null())
    );
}
