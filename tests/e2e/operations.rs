//! What those who run it rely on: pools, probes, metrics, logs and retention.

use tonic::transport::Endpoint;
use tonic_health::pb::{
    HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient,
};

use crate::support::*;

scenarios![
    a_pooled_agent_waits_for_a_worker_of_its_pool,
    a_process_without_its_store_is_alive_but_not_ready,
    metrics_need_their_own_token_and_tell_the_load,
    metrics_go_out_over_otlp_too,
    json_logs_carry_the_trace_id,
    retention_deletes_only_what_has_finished,
];

/// The status and the body of a GET to one process.
async fn probe(s: &Scenario, role: &str, path: &str, token: &str) -> (u16, String) {
    let server = s.servers.iter().find(|server| server.role == role).unwrap();
    let response = s
        .client
        .get(server.url() + path)
        .bearer_auth(token)
        .send()
        .await
        .unwrap();
    (response.status().as_u16(), response.text().await.unwrap())
}

async fn is_serving(s: &Scenario, role: &str, service: &str) -> bool {
    let server = s.servers.iter().find(|server| server.role == role).unwrap();
    let channel = Endpoint::from_shared(server.url())
        .unwrap()
        .connect()
        .await
        .unwrap();
    let request = HealthCheckRequest {
        service: service.to_owned(),
    };
    let response = HealthClient::new(channel).check(request).await.unwrap();
    response.get_ref().status() == ServingStatus::Serving
}

async fn a_pooled_agent_waits_for_a_worker_of_its_pool(mut s: Scenario) {
    s.mesh = true;
    s.agent("heavy", json!({ "pool": "gpu" }), |_| say("ok"));
    s.agent("light", json!({}), |_| say("ok"));
    let lead = steps([calls([task("heavy", "x"), task("light", "x")]), say("done")]);
    s.agent("lead", json!({ "subagents": ["heavy", "light"] }), lead);
    let run = s.start_run("go").await;
    s.until_asked("light", 1).await;
    let demand =
        async |s: &Scenario, pool: &str| probe(s, "store", &format!("/demand/{pool}"), "").await.1;
    until("the default pool to be idle", async || {
        (demand(&s, "default").await == r#"{"tasks":0}"#).then_some(())
    })
    .await;
    assert_eq!(
        (demand(&s, "gpu").await.as_str(), s.asked("heavy").len()),
        (r#"{"tasks":1}"#, 0)
    );

    s.flags = vec!["--pool", "gpu"];
    s.add("worker").await;
    assert_eq!(s.finished(&run).await["text"], "done");
    let misspelt = [
        "serve",
        "--role",
        "worker",
        "--listen",
        "127.0.0.1:0",
        "--pool",
        "gup",
    ];
    s.cli(&misspelt, "")
        .await
        .assert_one_line_error("no agent has `pool: gup`");
}

async fn a_process_without_its_store_is_alive_but_not_ready(mut s: Scenario) {
    s.mesh = true;
    s.agent("lead", json!({}), |_| say("done"));
    s.start().await;
    let all_answer = async |s: &Scenario, status: u16| {
        for role in ["gateway", "orchestrator", "worker", "approvals"] {
            until(role, async || {
                (probe(s, role, "/ready", "").await.0 == status).then_some(())
            })
            .await;
            assert_eq!(probe(s, role, "/health", "").await.0, 200);
            assert_eq!(is_serving(s, role, "").await, status == 200);
            assert!(is_serving(s, role, "liveness").await);
        }
        let address = &s
            .servers
            .iter()
            .find(|server| server.role == "worker")
            .unwrap()
            .address;
        for (more, is_ok) in [(&[][..], status == 200), (&["--live"], true)] {
            let words = [&["health", "--listen", address], more].concat();
            assert_eq!(s.cli(&words, "").await.code == 0, is_ok);
        }
    };
    all_answer(&s, 200).await;
    let address = s.take("store").address.clone();
    all_answer(&s, 503).await;
    s.add_at("store", &address).await;
    all_answer(&s, 200).await;
}

/// The sum of a metric's samples that have these labels.
fn sum(page: &str, name: &str, labels: &[&str]) -> f64 {
    let samples = page.lines().filter(|line| {
        line.split(['{', ' ']).next() == Some(name)
            && labels.iter().all(|label| line.contains(label))
    });
    samples
        .map(|line| line.rsplit_once(' ').unwrap().1.parse::<f64>().unwrap())
        .sum()
}

async fn metrics_need_their_own_token_and_tell_the_load(mut s: Scenario) {
    s.mesh = false;
    s.config["auth"] = json!({
        "metrics_token_env": "SCRAPE",
        "api_keys": { "app": { "key_env": "APP", "scopes": ["run", "admin"] } },
    });
    s.set_env("SCRAPE", "scrape-1");
    s.set_env("APP", "key-1");
    s.headers = vec![("authorization", "Bearer key-1".to_owned())];
    s.tool("gate", json!({ "needs_approval": "always" }));
    s.agent("a", json!({}), |_| Gate::default().then(say("never")));
    s.agent(
        "lead",
        json!({ "tools": ["gate"], "subagents": ["a"] }),
        |_| calls([call("gate", json!({})), task("a", "x")]),
    );
    s.config["prices"]["lead/m"] = json!({ "input": 1_000_000, "output": 0 });
    s.start_run("go").await;
    for path in ["/metrics", "/demand/default"] {
        assert_eq!(probe(&s, "", path, "key-1").await.0, 401);
    }
    let page = until("the census", async || {
        let page = probe(&s, "", "/metrics", "scrape-1").await.1;
        let running = sum(
            &page,
            "retinue_queue_tasks",
            &[r#"role="worker""#, r#"state="running""#],
        );
        (running == 1.0 && sum(&page, "retinue_approvals_pending", &[]) == 1.0).then_some(page)
    })
    .await;
    let figures = [
        sum(&page, "retinue_slots_busy", &[r#"role="worker""#]),
        sum(
            &page,
            "gen_ai_client_token_usage_sum",
            &[
                r#"gen_ai_provider_name="lead""#,
                r#"gen_ai_token_type="input""#,
            ],
        ),
        sum(
            &page,
            "retinue_model_cost_usd_total",
            &[r#"gen_ai_request_model="m""#],
        ),
    ];
    assert_eq!(figures, [1.0, 10.0, 10.0], "{page}");
    assert!(
        sum(&page, "retinue_commit_duration_seconds_count", &[]) >= 2.0
            && page.contains("retinue_queue_age_seconds{"),
        "{page}"
    );
}

async fn metrics_go_out_over_otlp_too(mut s: Scenario) {
    let collector = s.serve("otlp", |_| Answer::plain(""));
    s.set_env("OTEL_EXPORTER_OTLP_METRICS_ENDPOINT", collector);
    s.set_env("OTEL_METRIC_EXPORT_INTERVAL", 100);
    s.agent("lead", json!({}), |_| say("done"));
    s.chat("go").await.assert_answers("done");
    for name in [
        "retinue.queue.tasks",
        "retinue.commit.duration",
        "gen_ai.client.token.usage",
    ] {
        until(name, async || {
            s.hits("otlp")
                .into_iter()
                .find(|hit| String::from_utf8_lossy(&hit.bytes).contains(name))
        })
        .await;
    }
}

async fn json_logs_carry_the_trace_id(mut s: Scenario) {
    const TRACE: &str = "5b8efff798038103d269b633813fc60c";
    s.flags = vec!["--log-format", "json"];
    s.headers = vec![("traceparent", format!("00-{TRACE}-eee19b7ec3c1b174-01"))];
    s.agent("lead", json!({}), |_| Answer::refusal(400, "no"));
    let reply = s.chat("go").await;
    let line = until("a line about the run", async || {
        let logs: String = s.servers.iter().map(|server| server.log()).collect();
        let mut lines = logs
            .split_inclusive('\n')
            .filter(|line| line.ends_with('\n'))
            .map(|line| serde_json::from_str::<Value>(line).unwrap());
        lines.find(|line| line.to_string().contains(reply.run_id()))
    })
    .await;
    assert_eq!(line["trace_id"], TRACE, "{line}");
}

async fn retention_deletes_only_what_has_finished(mut s: Scenario) {
    s.flags = vec!["--retain", "1s"];
    s.tool("gate", json!({ "needs_approval": "always" }));
    s.agent("lead", json!({ "tools": ["gate"] }), |asked| {
        match (asked.input(), asked.step) {
            ("pause", 0) => calls([call("gate", json!({}))]),
            _ => say("done"),
        }
    });
    let first = s.start_run("first").await;
    s.finished(&first).await;
    let pending = s.chat("pause").await.pending();
    s.session = "s2".to_owned();
    let in_session = s.chat("other").await.run_id().to_owned();
    let alone = s
        .rpc(
            "RunService/Run",
            json!({ "agent": "lead", "input": "alone" }),
        )
        .await["run"]["id"]
        .take();
    for id in [json!(in_session), alone] {
        until("a run to go", async || {
            (s.try_rpc("RunService/GetRun", json!({ "runId": id }))
                .await
                .status
                == 404)
                .then_some(())
        })
        .await;
    }
    s.session = "s1".to_owned();
    s.approve(&pending[0]).await.assert_answers("done");
    assert_eq!(s.last("lead").users.last().unwrap(), "pause");
}

#[tokio::test]
async fn init_writes_a_project_that_runs_and_overwrites_nothing() {
    let s = Scenario::embedded().await;
    assert_eq!(s.cli(&["init", "new"], "").await.code, 0);
    let run = s
        .cli(
            &["run", "-c", "new/retinue.yaml", "lead", "Should we try it?"],
            "",
        )
        .await;
    assert!(run.code == 0 && !run.stdout.trim().is_empty(), "{run:?}");
    s.cli(&["init", "new"], "")
        .await
        .assert_one_line_error("is there already");
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_store_is_not_ready_while_its_database_hangs_and_refuses_a_read_only_one() {
    let mut s = Scenario::on_postgres().await;
    s.add("store").await;
    let mut admin = s.postgres.as_ref().unwrap().connect().await;
    for (statement, status) in [("BEGIN; LOCK TABLE tasks", 503), ("COMMIT", 200)] {
        sqlx::raw_sql(statement).execute(&mut admin).await.unwrap();
        until(statement, async || {
            (probe(&s, "store", "/ready", "").await.0 == status).then_some(())
        })
        .await;
    }
    let standby = format!(
        "{}?options=-c%20default_transaction_read_only%3Don",
        s.database()
    );
    s.cli(
        &[
            "serve",
            "--role",
            "store",
            "--listen",
            "127.0.0.1:0",
            "--database",
            &standby,
        ],
        "",
    )
    .await
    .assert_one_line_error("it is read-only");
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn retention_spares_a_new_session_with_the_name_of_an_expired_one() {
    let mut s = Scenario::on_postgres().await;
    s.tool("gate", json!({ "needs_approval": "always" }));
    s.agent("lead", json!({ "tools": ["gate"] }), |asked| {
        if asked.input() == "new" {
            calls([call("gate", json!({}))])
        } else {
            say("done")
        }
    });
    let mut last = String::new();
    for session in ["locked", "reused", "last"] {
        s.session = session.to_owned();
        last = s.chat("old").await.run_id().to_owned();
    }
    s.crash();
    let mut holder = s.postgres.as_ref().unwrap().connect().await;
    let mut observer = s.postgres.as_ref().unwrap().connect().await;
    sqlx::raw_sql("BEGIN; SELECT 1 FROM runs WHERE session_id = 'locked' FOR UPDATE")
        .execute(&mut holder)
        .await
        .unwrap();
    tokio::time::sleep(std::time::Duration::from_millis(1100)).await;

    s.flags = vec!["--retain", "1s"];
    s.start().await;
    let blocked = "SELECT pid FROM pg_stat_activity WHERE datname = current_database() AND \
        wait_event_type = 'Lock'";
    until("the pass to reach the lock", async || {
        sqlx::query(blocked)
            .fetch_optional(&mut observer)
            .await
            .unwrap()
    })
    .await;
    s.rpc(
        "SessionService/DeleteSession",
        json!({ "sessionId": "reused" }),
    )
    .await;
    s.session = "reused".to_owned();
    let new = s.chat("new").await.run_id().to_owned();
    sqlx::raw_sql("COMMIT").execute(&mut holder).await.unwrap();
    until("the pass to end", async || {
        (s.try_rpc("RunService/GetRun", json!({ "runId": last }))
            .await
            .status
            == 404)
            .then_some(())
    })
    .await;
    assert_eq!(s.get_run(&new).await["state"], "RUN_STATE_PAUSED");
}

#[tokio::test]
async fn processes_that_send_different_mesh_tokens_work_together_if_they_know_both() {
    let mut s = Scenario::embedded().await;
    s.agent("lead", json!({}), |_| say("done"));
    s.config["auth"] = json!({ "mesh_token_env": "FIRST", "second_mesh_token_env": "SECOND" });
    for (role, [first, second]) in [
        ("store", ["old", "new"]),
        ("approvals", ["old", "new"]),
        ("orchestrator", ["new", "old"]),
        ("gateway", ["old", "new"]),
    ] {
        s.set_env("FIRST", first);
        s.set_env("SECOND", second);
        s.add(role).await;
    }
    s.chat("go").await.assert_answers("done");
}

#[tokio::test]
#[ignore = "needs bubblewrap"]
async fn as_a_containers_first_process_it_reaps_orphans_and_passes_signals_on() {
    let mut s = Scenario::embedded().await;
    // The inner shell leaves an orphan, whose entry in /proc stays until somebody reaps it.
    let script = "orphan=$(sh -c 'sleep 0.1 >/dev/null & echo $!'); \
        while [ -e /proc/$orphan ]; do sleep 0.05; done; kill 1; echo reaped";
    s.config["tools"]["script"] = json!({ "command": ["sh", "-c", script] });
    s.agent(
        "lead",
        json!({ "tools": ["script"] }),
        steps([calls([call("script", json!({}))]), say("done")]),
    );
    s.command(&[]);
    let launcher = "bwrap --dev-bind / / --proc /proc --unshare-pid --as-pid-1 --die-with-parent";
    let launcher: Vec<_> = launcher.split(' ').map(str::to_owned).collect();
    let mut command = command_under(&launcher, s.folder.path(), &s.env);
    command.args([
        "serve",
        "--listen",
        "127.0.0.1:0",
        "--database",
        &s.database(),
    ]);
    s.servers
        .push(Server::start(command, "", s.folder.path().join("first.log")).await);
    s.start_run("go").await;
    let mut server = s.take("");
    assert!(server.exits_cleanly().await);
    assert_contains(server.log(), "shutting down");
}
