//! Rows that are damaged, or that a newer version wrote.

use prost::Message;
use retinue_proto::mesh::{Entry, Record};

use crate::support::*;

scenarios![
    a_damaged_row_fails_only_its_own_run,
    a_log_entry_of_an_unknown_kind_is_an_error,
    a_store_does_not_write_over_fields_that_it_does_not_know,
];

/// Field 1000, as a newer version might add it.
const UNKNOWN_FIELD: [u8; 3] = [0xc0, 0x3e, 0x01];

fn team(s: &mut Scenario) {
    s.tool("pay", json!({ "needs_approval": "always" }));
    s.agent("lead", json!({ "tools": ["pay"] }), |asked| {
        match (asked.input(), asked.step) {
            ("pay", 0) => calls([call("pay", json!({}))]),
            _ => say(asked.users.join("+")),
        }
    });
}

async fn approve(s: &mut Scenario, run: &Value) -> Reply {
    s.try_rpc(
        "ApprovalService/DecideApproval",
        json!({ "approvalId": run["pendingApprovals"][0]["id"], "approved": true }),
    )
    .await
}

async fn a_damaged_row_fails_only_its_own_run(mut s: Scenario) {
    team(&mut s);
    let places = [
        ("runs", "id"),
        ("tasks", "run_id"),
        ("approvals", "run_id"),
        ("log", "run_id"),
    ];
    let mut damaged = Vec::new();
    for (table, _) in places {
        damaged.push(s.run("pay", json!({ "sessionId": table })).await);
    }
    let sound = s.run("pay", json!({})).await;
    s.crash();
    for ((table, column), run) in places.into_iter().zip(&damaged) {
        s.write_row(
            &format!(
                "UPDATE {table} SET data = $1 WHERE {column} = '{}'",
                text(&run["id"])
            ),
            &[0xff; 4],
        )
        .await;
    }

    assert_eq!(
        items(&s.rpc("RunService/ListRuns", json!({})).await["runs"]).len(),
        5
    );
    assert_eq!(
        items(&s.rpc("SessionService/ListSessions", json!({})).await["sessions"]).len(),
        4
    );
    assert!(
        s.inbox()
            .await
            .iter()
            .any(|approval| approval["runId"] == sound["id"])
    );
    for run in &damaged {
        approve(&mut s, run).await;
        let id = text(&run["id"]);
        let ended = until("the run to fail", async || {
            Some(s.get_run(id).await).filter(|run| run["state"] == "RUN_STATE_DONE")
        })
        .await;
        assert_eq!(ended["error"]["code"], "DATA_DAMAGED", "{run}");
    }
    approve(&mut s, &sound).await;
    assert_eq!(s.finished(text(&sound["id"])).await["text"], "pay");
    assert_eq!(s.hits("pay").len(), 1);
    assert!(s.inbox().await.is_empty());

    for (table, _) in &places[..3] {
        assert_eq!(
            s.run("more", json!({ "sessionId": table })).await["text"],
            "pay+more",
            "its log is whole"
        );
    }
    s.rpc(
        "SessionService/DeleteSession",
        json!({ "sessionId": "log" }),
    )
    .await;
}

async fn a_log_entry_of_an_unknown_kind_is_an_error(mut s: Scenario) {
    team(&mut s);
    let run = s.run("pay", json!({})).await;
    s.crash();
    let place = format!("conversation = '{}_0_0' AND position = 0", text(&run["id"]));
    let mut record = Record::decode(
        &*s.read_row(&format!("SELECT data FROM log WHERE {place}"))
            .await,
    )
    .unwrap();
    record.entries.push(Entry {
        at: 1,
        ..Entry::default()
    });
    s.write_row(
        &format!("UPDATE log SET data = $1 WHERE {place}"),
        &record.encode_to_vec(),
    )
    .await;

    approve(&mut s, &run).await;
    let id = text(&run["id"]);
    let error = until("the run to fail", async || {
        s.get_run(id).await.get("error").cloned()
    })
    .await;
    assert_eq!(error["code"], "DATA_DAMAGED");
    assert!(s.hits("pay").is_empty());
}

async fn a_store_does_not_write_over_fields_that_it_does_not_know(mut s: Scenario) {
    team(&mut s);
    let run = s.run("pay", json!({})).await;
    s.crash();
    let place = format!("id = '{}'", text(&run["id"]));
    let select = format!("SELECT data FROM runs WHERE {place}");
    let newer = [s.read_row(&select).await, UNKNOWN_FIELD.to_vec()].concat();
    s.write_row(&format!("UPDATE runs SET data = $1 WHERE {place}"), &newer)
        .await;

    approve(&mut s, &run)
        .await
        .assert_refused(503, "NEWER_FORMAT");
    assert_eq!(
        s.get_run(text(&run["id"])).await["state"],
        "RUN_STATE_PAUSED"
    );
    assert_eq!(s.run("other", json!({})).await["text"], "other");
    s.crash();
    assert_eq!(s.read_row(&select).await, newer);
}
