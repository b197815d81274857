//! Listing runs and sessions by metadata, time and finish reason.

use crate::support::*;

scenarios![runs_and_sessions_are_found_by_labels_time_and_ending];

/// The `n` in the metadata of each, read a page of one at a time.
async fn listed(s: &mut Scenario, what: &str, mut filter: Value) -> String {
    let method = if what == "runs" {
        "RunService/ListRuns"
    } else {
        "SessionService/ListSessions"
    };
    filter["pageSize"] = 1.into();
    let mut found = String::new();
    loop {
        let page = s.rpc(method, filter.clone()).await;
        found.extend(
            items(&page[what])
                .iter()
                .map(|item| text(&item["metadata"]["n"])),
        );
        if page["nextPageToken"].is_null() {
            return found;
        }
        filter["pageToken"] = page["nextPageToken"].clone();
    }
}

async fn runs_and_sessions_are_found_by_labels_time_and_ending(mut s: Scenario) {
    s.tool("pay", json!({ "needs_approval": "always" }));
    s.agent("lead", json!({ "tools": ["pay"] }), |asked| {
        match asked.input() {
            "fail" => Answer::refusal(401, "no"),
            "pay" => calls([call("pay", json!({}))]),
            _ => say("ok"),
        }
    });
    s.key("shop", json!({}));
    s.key("rival", json!({}));
    let mut times = Vec::new();
    for (key, input, session, number, plan) in [
        ("shop", "fail", "a", "1", "gold"),
        ("shop", "hi", "a", "2", "free"),
        ("shop", "fail", "b", "3", "gold"),
        ("rival", "fail", "b", "4", "gold"),
        ("shop", "pay", "c", "5", "gold"),
        ("shop", "hi", "", "6", "gold"),
    ] {
        let start = json!({ "sessionId": session, "metadata": { "n": number, "plan": plan } });
        times.push(s.call_as(key).run(input, start).await["createdAt"].take());
    }
    let gold = json!({ "plan": "gold" });
    let expected = [
        (json!({ "metadata": gold }), "6531", "53"),
        (
            json!({ "metadata": { "plan": "gold", "n": "3" } }),
            "3",
            "3",
        ),
        (json!({ "metadata": { "plan": "Gold" } }), "", ""),
        (json!({ "finishReason": "FINISH_REASON_ERROR" }), "31", "3"),
        (json!({ "finishReason": "FINISH_REASON_STOP" }), "62", "2"),
        (
            json!({ "finishReason": "FINISH_REASON_AWAITING_APPROVAL", "metadata": gold }),
            "5",
            "5",
        ),
        (json!({ "since": times[1], "until": times[4] }), "32", "32"),
        (
            json!({ "since": "0001-01-01T00:00:00Z", "until": "9999-01-01T00:00:00Z" }),
            "65321",
            "532",
        ),
    ];
    for _ in ["as they are written", "as an upgrade fills them in"] {
        for (filter, runs, sessions) in &expected {
            assert_eq!(
                listed(&mut s, "runs", filter.clone()).await,
                *runs,
                "{filter}"
            );
            assert_eq!(
                listed(&mut s, "sessions", filter.clone()).await,
                *sessions,
                "{filter}"
            );
        }
        s.crash();
        s.write_row("DELETE FROM run_labels WHERE length($1) = 0", b"")
            .await;
        s.write_row(
            "UPDATE runs SET created_at = NULL, finish_reason = NULL WHERE data <> $1",
            b"",
        )
        .await;
    }
}
