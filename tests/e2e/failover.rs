//! A database that goes silent, turns read-only, or has no room for more connections.

use futures::future::join_all;
use reqwest::Url;
use sqlx::{AssertSqlSafe, Executor};

use crate::support::{
    Address, Condition, Gate, Line, Scenario, Server, json, say, steps, text, until,
};

/// Starts a process of `role` that reaches the database over the returned line.
async fn add_on_a_line(s: &mut Scenario, role: &str) -> Line {
    let line = Line::new();
    let direct = s.database();
    let mut url: Url = direct.parse().unwrap();
    let address = format!("{}:{}", url.host_str().unwrap(), url.port().unwrap_or(5432));
    let relayed = line.to(&Address::new(address.into())).await;
    url.set_host(Some("127.0.0.1")).unwrap();
    url.set_port(relayed.rsplit(':').next().unwrap().parse().ok())
        .unwrap();
    s.postgres.as_mut().unwrap().url = url.into();
    s.add(role).await;
    s.postgres.as_mut().unwrap().url = direct;
    line
}

async fn until_readiness(s: &Scenario, server: &Server, status: u16) {
    until("a change of readiness", async || {
        let response = s.client.get(server.url() + "/ready").send().await.unwrap();
        (response.status() == status).then_some(())
    })
    .await;
}

async fn execute(s: &Scenario, sql: String) {
    let mut connection = s.postgres.as_ref().unwrap().connect().await;
    connection
        .execute("SET default_transaction_read_only = off")
        .await
        .unwrap();
    connection.execute(AssertSqlSafe(sql)).await.unwrap();
}

fn database_name(s: &Scenario) -> String {
    s.database().parse::<Url>().unwrap().path()[1..].to_owned()
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_failover_that_leaves_connections_silent_costs_no_lease() {
    let mut s = Scenario::on_postgres().await;
    let gate = Gate::default();
    s.agent("lead", json!({}), steps([gate.then(say("done"))]));
    let line = add_on_a_line(&mut s, "").await;
    let id = s.start_run("go").await;
    s.until_asked("lead", 1).await;
    // From here on a renewal, and not only a probe, can be the first to meet the silence.
    let deadline = "SELECT int8send(deadline) FROM tasks";
    let first = s.read_row(deadline).await;
    until("a renewal", async || {
        (s.read_row(deadline).await != first).then_some(())
    })
    .await;

    line.fail_over();
    until("the store to notice", async || {
        s.servers[0].log().contains("gone silent").then_some(())
    })
    .await;
    let later = s
        .rpc(
            "RunService/StartRun",
            json!({ "agent": "lead", "input": "later" }),
        )
        .await;
    gate.open();
    assert_eq!(s.finished(&id).await["text"], "done");
    assert_eq!(s.finished(text(&later["run"]["id"])).await["text"], "done");
    assert_eq!(s.asked("lead").len(), 2);
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn runners_leave_a_store_that_has_lost_its_database() {
    let mut s = Scenario::on_postgres().await;
    // Long enough for a renewal that went to the wrong store to be made up for.
    s.lease = "10s";
    s.agent("lead", json!({}), steps([say("done")]));
    let lines = [
        add_on_a_line(&mut s, "store").await,
        add_on_a_line(&mut s, "store").await,
    ];
    for role in ["approvals", "orchestrator", "gateway"] {
        s.add(role).await;
    }
    // The orchestrator prefers one of the two, so it has to leave at least once.
    for (index, line) in lines.iter().enumerate() {
        line.set(Condition::Cut);
        until_readiness(&s, &s.servers[index], 503).await;
        let request = json!({ "agent": "lead", "input": "go", "requestId": index.to_string() });
        let reply = until("a run", async || {
            Some(s.try_rpc("RunService/Run", request.clone()).await)
                .filter(|reply| reply.status == 200)
        })
        .await;
        assert_eq!(reply.json["run"]["text"], "done");
        line.reset();
        until_readiness(&s, &s.servers[index], 200).await;
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_read_only_database_is_not_ready() {
    let mut s = Scenario::on_postgres().await;
    s.agent("lead", json!({}), steps([say("done")]));
    s.add("").await;
    until_readiness(&s, &s.servers[0], 200).await;

    let setting = format!(
        "ALTER DATABASE {} SET default_transaction_read_only",
        database_name(&s)
    );
    execute(&s, format!("{setting} = on")).await;
    let cut = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity \
        WHERE datname = current_database() AND pid <> pg_backend_pid()";
    execute(&s, cut.to_owned()).await;
    until_readiness(&s, &s.servers[0], 503).await;

    execute(&s, format!("{setting} = off")).await;
    until_readiness(&s, &s.servers[0], 200).await;
    assert_eq!(s.run("go", json!({})).await["text"], "done");
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn four_connections_are_enough() {
    let mut s = Scenario::on_postgres().await;
    s.agent("lead", json!({}), steps([say("done")]));
    let name = database_name(&s);
    let grant = format!(
        "CREATE USER {name} PASSWORD 'p' CONNECTION LIMIT 4; GRANT ALL ON SCHEMA public TO {name}"
    );
    execute(&s, grant).await;
    let mut url: Url = s.database().parse().unwrap();
    url.set_username(&name).unwrap();
    url.set_password(Some("p")).unwrap();
    s.postgres.as_mut().unwrap().url = url.into();
    s.add("").await;

    let url = s.start().await + "/retinue.v1.RunService/Run";
    let runs = (0..64).map(|index| {
        let body = json!({ "agent": "lead", "input": "go", "sessionId": format!("s{index}") });
        s.client
            .post(&url)
            .header("content-type", "application/json")
            .body(body.to_string())
            .send()
    });
    for response in join_all(runs).await {
        assert_eq!(response.unwrap().status(), 200);
    }
    assert_eq!(s.asked("lead").len(), 64);
}
