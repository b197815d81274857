//! Which agents a caller may start, and changes to the registered ones.

use futures::future::join_all;

use crate::support::*;

scenarios![
    a_lead_whose_row_is_damaged_does_not_open_its_team,
    an_agent_stays_its_leads_when_that_stops_being_valid,
    only_entries_can_be_started_without_admin,
    a_credential_can_be_limited_to_some_entries,
    changes_that_race_leave_no_broken_agent,
];

fn team(s: &mut Scenario) {
    for name in ["clerk", "shop"] {
        s.agent(name, json!({}), |_| say("done"));
    }
    s.agent("both", json!({ "entry": true }), |_| say("done"));
    s.agent(
        "lead",
        json!({ "subagents": ["clerk", "both"], "handoffs": ["desk"] }),
        |_| calls([call("transfer_to_desk", json!({}))]),
    );
    s.agent("desk", json!({ "handoffs": ["lead"] }), |_| say("done"));
}

async fn startable(s: &mut Scenario, names: &[&'static str]) -> Vec<&'static str> {
    let listed = s.rpc("AgentService/ListAgents", json!({})).await;
    let mut started = Vec::new();
    for name in names {
        let reply = s
            .try_rpc("RunService/Run", json!({ "agent": name, "input": "go" }))
            .await;
        let is_offered = items(&listed["agents"])
            .iter()
            .any(|agent| agent["name"] == *name && agent["startable"] == true);
        assert_eq!(
            reply.status,
            if is_offered { 200 } else { 404 },
            "{name}: {}",
            reply.body
        );
        started.extend(is_offered.then_some(*name));
    }
    started
}

const AGENTS: [&str; 7] = ["clerk", "shop", "both", "lead", "desk", "outer", "inner"];

async fn only_entries_can_be_started_without_admin(mut s: Scenario) {
    team(&mut s);
    s.config["agents"]["lead"]["entry"] = true.into();
    s.key("app", json!({}));
    s.key("operator", json!({ "scopes": ["run", "admin"] }));
    assert_contains(
        s.cli(&["check"], "").await.stdout,
        "Entries: shop, both, lead\n",
    );
    s.call_as("operator");
    for (name, subagents) in [("inner", json!([])), ("outer", json!(["inner"]))] {
        let definition = json!({ "model": "shop/m", "description": name, "subagents": subagents });
        s.rpc(
            "AgentService/PutAgent",
            json!({ "name": name, "definitionJson": definition.to_string() }),
        )
        .await;
    }
    assert_eq!(startable(&mut s, &AGENTS).await, AGENTS);
    assert_eq!(
        startable(s.call_as("app"), &AGENTS).await,
        ["shop", "both", "lead", "outer"]
    );

    s.chat("go").await.assert_answers("done");
    assert_eq!(
        s.chat("more").await.done()["agentName"],
        "desk",
        "a session still stays with a handoff's target"
    );
}

async fn a_credential_can_be_limited_to_some_entries(mut s: Scenario) {
    team(&mut s);
    s.key("kiosk", json!({ "agents": ["shop", "clerk"] }));
    assert_eq!(startable(s.call_as("kiosk"), &AGENTS).await, ["shop"]);
    assert_eq!(
        pluck(
            items(&s.rpc("AgentService/ListAgents", json!({})).await["agents"]),
            "name"
        ),
        json!(["shop"])
    );
}

async fn an_agent_stays_its_leads_when_that_stops_being_valid(mut s: Scenario) {
    s.agent("lead", json!({}), |_| say("done"));
    s.tool("spare", json!({}));
    s.key("alice", json!({}));
    s.key("operator", json!({ "scopes": ["admin"] }));
    for (name, definition) in [
        (
            "inner",
            json!({ "model": "lead/m", "description": "A helper", "instructions": "classified" }),
        ),
        (
            "outer",
            json!({ "model": "lead/m", "subagents": ["inner"], "tools": ["spare"] }),
        ),
    ] {
        let request = json!({ "name": name, "definitionJson": definition.to_string() });
        s.call_as("operator")
            .rpc("AgentService/PutAgent", request)
            .await;
    }
    let listed = s
        .call_as("alice")
        .rpc("AgentService/ListAgents", json!({}))
        .await
        .to_string();
    assert!(
        listed.contains("A helper") && !listed.contains("classified"),
        "{listed}"
    );

    s.crash();
    s.config["tools"] = json!({});
    let started = s
        .try_rpc(
            "RunService/StartRun",
            json!({ "agent": "inner", "input": "go" }),
        )
        .await;
    started.assert_refused(404, "AGENT_NOT_FOUND");
}

async fn changes_that_race_leave_no_broken_agent(mut s: Scenario) {
    s.agent("lead", json!({}), |_| say("done"));
    let url = s.start().await;
    let put = |name: String, subagents: Value| {
        let definition = json!({ "model": "lead/m", "description": "x", "subagents": subagents });
        (
            "PutAgent",
            json!({ "name": name, "definitionJson": definition.to_string() }),
        )
    };
    let send = async |(method, body): (&str, Value)| {
        let request = s
            .client
            .post(format!("{url}/retinue.v1.AgentService/{method}"));
        request
            .header("content-type", "application/json")
            .body(body.to_string())
            .send()
            .await
            .unwrap()
            .status()
            .as_u16()
    };
    assert_eq!(
        join_all((0..10).map(|number| send(put(format!("b{number}"), json!([]))))).await,
        [200; 10]
    );
    for number in 0..10 {
        let name = format!("b{number}");
        let race = [
            put(format!("a{number}"), json!([name])),
            ("DeleteAgent", json!({ "name": name })),
        ];
        let mut statuses = join_all(race.map(send)).await;
        statuses.sort_unstable();
        assert_eq!(statuses, [200, 400]);
    }
}

async fn a_lead_whose_row_is_damaged_does_not_open_its_team(mut s: Scenario) {
    s.agent("lead", json!({}), |_| say("done"));
    s.key("operator", json!({ "scopes": ["run", "admin"] }));
    s.key("alice", json!({ "scopes": ["run"] }));
    for (name, subagents) in [("inner", json!([])), ("outer", json!(["inner"]))] {
        let definition = json!({ "model": "lead/m", "description": "x", "subagents": subagents });
        let request = json!({ "name": name, "definitionJson": definition.to_string() });
        s.call_as("operator")
            .rpc("AgentService/PutAgent", request)
            .await;
    }
    s.crash();
    s.write_row(
        "UPDATE agents SET data = $1 WHERE name = 'outer'",
        &[0xff; 4],
    )
    .await;

    let start = json!({ "agent": "inner", "input": "go" });
    s.call_as("alice")
        .try_rpc("RunService/StartRun", start)
        .await
        .assert_refused(404, "AGENT_NOT_FOUND");
}
