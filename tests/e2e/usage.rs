//! Usage that outlasts runs, and spending caps.

use crate::support::*;

scenarios![
    usage_adds_up_by_every_dimension_and_outlasts_deletion,
    a_caller_sums_only_what_it_may_see,
    a_cap_refuses_new_runs_of_whoever_has_reached_it,
    a_cap_stops_a_run_at_work,
    a_cap_holds_for_queued_runs_and_for_agents_from_before_it,
];

/// Each group's values, then its calls.
async fn calls_by(s: &mut Scenario, names: &[&str]) -> Vec<String> {
    let group_by: Vec<_> = names
        .iter()
        .map(|name| format!("USAGE_DIMENSION_{}", name.to_uppercase()))
        .collect();
    let mut request = json!({ "groupBy": group_by, "pageSize": 2 });
    let mut lines = Vec::new();
    loop {
        let mut page = s.rpc("UsageService/GetUsage", request.clone()).await;
        for row in items(&page["rows"]) {
            let values: Vec<_> = names
                .iter()
                .map(|name| row[name].as_str().unwrap_or("-"))
                .collect();
            lines.push(format!(
                "{} {}",
                values.join(" "),
                text(&row["totals"]["modelCalls"])
            ));
        }
        request["pageToken"] = page["nextPageToken"].take();
        if request["pageToken"].is_null() {
            return lines;
        }
    }
}

async fn total(s: &mut Scenario, filter: Value) -> Value {
    s.rpc("UsageService/GetUsage", filter).await["total"].take()
}

async fn usage_adds_up_by_every_dimension_and_outlasts_deletion(mut s: Scenario) {
    s.agent("helper", json!({}), |_| say("ok"));
    s.agent("desk", json!({}), |_| say("done"));
    let lead = steps([
        calls([task("helper", "x")]),
        calls([call("transfer_to_desk", json!({}))]),
    ]);
    s.agent(
        "lead",
        json!({ "subagents": ["helper"], "handoffs": ["desk"] }),
        lead,
    );
    s.config["prices"]["lead/m"] = json!({ "input": 1000, "output": 2000 });
    for user in ["ann", "bob"] {
        s.run("go", json!({ "user": user, "sessionId": user }))
            .await;
    }
    let expected = json!({
        "inputTokens": "80", "outputTokens": "40", "costUsd": 0.08,
        "modelCalls": "8", "callsWithoutCost": "4",
    });
    assert_eq!(total(&mut s, json!({})).await, expected);
    assert_eq!(
        calls_by(&mut s, &["user", "agent"]).await,
        [
            "ann desk 1",
            "ann helper 1",
            "ann lead 2",
            "bob desk 1",
            "bob helper 1",
            "bob lead 2"
        ]
    );
    assert_eq!(
        calls_by(&mut s, &["tenant", "principal", "model"]).await,
        [
            "default local desk/m 2",
            "default local helper/m 2",
            "default local lead/m 4"
        ]
    );
    let mut dearest =
        json!({ "groupBy": ["USAGE_DIMENSION_AGENT"], "order": "USAGE_ORDER_COST", "pageSize": 2 });
    for agents in [json!(["lead", "desk"]), json!(["helper"])] {
        let mut page = s.rpc("UsageService/GetUsage", dearest.clone()).await;
        assert_eq!(pluck(items(&page["rows"]), "agent"), agents);
        dearest["pageToken"] = page["nextPageToken"].take();
    }
    assert!(!calls_by(&mut s, &["month", "day"]).await.is_empty());
    assert_eq!(
        total(&mut s, json!({ "lastDay": "2020-01-01" })).await,
        json!({})
    );
    let narrow =
        json!({ "firstDay": "2020-01-01", "user": "bob", "agent": "lead", "model": "lead/m" });
    assert_eq!(total(&mut s, narrow).await["costUsd"], 0.04);

    s.rpc(
        "SessionService/DeleteSession",
        json!({ "sessionId": "bob" }),
    )
    .await;
    s.rpc("UserService/DeleteUser", json!({ "user": "ann" }))
        .await;
    assert_eq!(total(&mut s, json!({})).await, expected);
    assert_eq!(calls_by(&mut s, &["user"]).await, ["- 4", "bob 4"]);

    let server = s.start().await;
    let printed = s
        .cli(&["usage", "--by", "agent", "--server", &server], "")
        .await;
    let table = "\
AGENT   CALLS  INPUT  CACHED  OUTPUT  COST
desk    2      20     0       10      ?
helper  2      20     0       10      ?
lead    4      40     0       20      $0.0800
Total   8      80     0       40      $0.0800+
";
    assert_eq!(printed.stdout, table);

    for bad in [
        json!({ "firstDay": "2027-02-30" }),
        json!({ "firstDay": "2027-02-02", "lastDay": "2027-02-01" }),
        json!({ "groupBy": ["USAGE_DIMENSION_DAY", "USAGE_DIMENSION_DAY"] }),
        json!({ "groupBy": ["USAGE_DIMENSION_DAY"], "pageToken": "W10" }),
    ] {
        assert_eq!(s.try_rpc("UsageService/GetUsage", bad).await.status, 400);
    }
}

async fn a_caller_sums_only_what_it_may_see(mut s: Scenario) {
    s.agent("lead", json!({}), |_| say("done"));
    s.key("shop", json!({ "tenant": "north.example" }));
    s.key(
        "audit",
        json!({ "tenant": "north.example", "scopes": ["run", "inspect"] }),
    );
    s.key("other", json!({ "tenant": "south" }));
    for key in ["shop", "audit", "other"] {
        s.call_as(key).run("go", json!({})).await;
    }
    let by = ["tenant", "principal"];
    assert_eq!(
        calls_by(s.call_as("shop"), &by).await,
        ["north.example shop 1"]
    );
    assert_eq!(
        calls_by(s.call_as("audit"), &by).await,
        ["north.example audit 1", "north.example shop 1"]
    );
    let refused = s
        .try_rpc("UsageService/GetUsage", json!({ "tenant": "south" }))
        .await;
    assert_eq!(refused.status, 403);

    s.crash();
    let words = [
        "usage",
        "--by",
        "tenant",
        "--json",
        "--database",
        &s.database(),
    ];
    let all: Value = serde_json::from_str(&s.cli(&words, "").await.stdout).unwrap();
    assert_eq!(
        pluck(items(&all["rows"]), "tenant"),
        json!(["north.example", "south"])
    );
}

async fn a_cap_refuses_new_runs_of_whoever_has_reached_it(mut s: Scenario) {
    s.agent("lead", json!({}), |_| say("done"));
    s.config["prices"]["lead/m"] = json!({ "input": 100_000, "output": 0 });
    s.config["spending_caps"] = json!({
        "users": { "for": "user", "per": "month", "max_tokens": 15 },
        "bob": {
            "for": "user", "per": "month", "tenant": "default", "user": "bob", "max_tokens": 1000,
        },
        "all": { "for": "tenant", "per": "month", "max_cost_usd": 4 },
    });
    let start = async |s: &mut Scenario, mut fields: Value| {
        fields["agent"] = "lead".into();
        fields["input"] = "go".into();
        s.try_rpc("RunService/Run", fields).await
    };
    let first = json!({ "user": "ann", "sessionId": "a", "requestId": "first" });
    assert_eq!(start(&mut s, first.clone()).await.status, 200);
    // The session has the user, though the request names none.
    let refused = start(&mut s, json!({ "sessionId": "a" })).await;
    assert_eq!(refused.status, 429);
    assert_contains(&refused.body, "SPENDING_CAP_REACHED");
    assert_contains(&refused.body, "`users` of 15 tokens a month");
    assert_eq!(
        start(&mut s, first).await.status,
        200,
        "a repeat spends nothing"
    );

    for _ in 0..3 {
        assert_eq!(start(&mut s, json!({ "user": "bob" })).await.status, 200);
    }
    assert_contains(start(&mut s, json!({})).await.body, "`all` of $4 a month");

    s.config["prices"] = json!({});
    assert_contains(
        s.cli(&["check"], "").await.stderr,
        "the spending cap `all` cannot count",
    );
}

async fn a_cap_stops_a_run_at_work(mut s: Scenario) {
    s.tool("look", json!({}));
    // Like a real model, it takes longer to reply than the store does to look at the cap.
    let look = Answer {
        pace: std::time::Duration::from_millis(300),
        ..calls([call("look", json!({}))])
    };
    let never = Gate::default().then(say("never"));
    s.agent("lead", json!({ "tools": ["look"] }), steps([look, never]));
    s.config["spending_caps"]["all"] = json!({ "for": "tenant", "per": "month", "max_tokens": 15 });
    let run = s.run("go", json!({})).await;
    assert_eq!(run["finishReason"], "FINISH_REASON_BUDGET_EXCEEDED");
    assert_eq!(run["error"]["code"], "SPENDING_CAP_REACHED");
    assert_eq!(
        s.hits("look").len(),
        1,
        "the step that was paid for is finished"
    );
}

async fn a_cap_holds_for_queued_runs_and_for_agents_from_before_it(mut s: Scenario) {
    let gate = Gate::default();
    s.agent("lead", json!({}), steps([gate.then(say("done"))]));
    let older = json!({ "name": "older", "definitionJson": r#"{"model": "lead/free"}"# });
    s.rpc("AgentService/PutAgent", older).await;
    s.crash();
    s.config["prices"]["lead/m"] = json!({ "input": 100_000, "output": 0 });
    s.config["spending_caps"]["all"] =
        json!({ "for": "tenant", "per": "month", "max_cost_usd": 1 });
    let refused = s
        .try_rpc("RunService/Run", json!({ "agent": "older", "input": "go" }))
        .await;
    assert_contains(refused.body, "`lead/free` has no price");

    let start =
        json!({ "agent": "lead", "input": "go", "sessionId": "s", "ifBusy": "BUSY_POLICY_QUEUE" });
    let mut last = Value::Null;
    for _ in 0..3 {
        last = s.rpc("RunService/StartRun", start.clone()).await["run"]["id"].take();
    }
    gate.open();
    assert_eq!(
        s.finished(text(&last)).await["error"]["code"],
        "SPENDING_CAP_REACHED"
    );
    assert_eq!(s.asked("lead").len(), 1);
}
