//! The shipped alert rules and dashboard, in a real Prometheus that scrapes a running mesh.

use std::{fs, process::Command};

use regex::Regex;
use url::Url;

use crate::support::*;

const ALERTS: &str = include_str!("../../deploy/monitoring/alerts.yaml");
const DASHBOARD: &str = include_str!("../../deploy/monitoring/dashboard.json");

async fn prometheus(s: &Scenario) -> Program {
    let folder = s.folder.path();
    let without_waits = Regex::new(r"for: \w+")
        .unwrap()
        .replace_all(ALERTS, "for: 0s");
    let hurried = without_waits.replace("[2m]", "[10s]");
    fs::write(folder.join("alerts.yaml"), hurried).unwrap();
    let targets: Vec<_> = s.servers.iter().map(|server| &server.address).collect();
    let settings = json!({
        "global": { "scrape_interval": "1s", "evaluation_interval": "1s" },
        "rule_files": ["alerts.yaml"],
        "scrape_configs": [{ "job_name": "retinue", "static_configs": [{ "targets": targets }] }],
    });
    fs::write(folder.join("prometheus.yaml"), settings.to_string()).unwrap();
    Program::start(|port| {
        let mut command = Command::new("prometheus");
        command.current_dir(folder).args([
            "--config.file=prometheus.yaml",
            "--storage.tsdb.path=series",
            &format!("--web.listen-address=127.0.0.1:{port}"),
        ]);
        command
    })
    .await
}

/// The labels of each series, once there are any.
async fn until_found(s: &Scenario, prometheus: &Program, query: &str) -> Vec<Value> {
    let url = format!("http://127.0.0.1:{}/api/v1/query", prometheus.port);
    let url = Url::parse_with_params(&url, [("query", query)]).unwrap();
    until(query, async || {
        let reply = Reply::read(s.client.get(url.clone()).send().await.unwrap()).await;
        assert_ne!(reply.status, 400, "{query}: {}", reply.body);
        let series = items(&reply.json["data"]["result"]);
        (!series.is_empty()).then(|| series.iter().map(|one| one["metric"].clone()).collect())
    })
    .await
}

#[tokio::test]
#[ignore = "needs Prometheus"]
async fn a_provider_that_goes_away_fires_its_alert_and_every_panel_has_data() {
    let mut s = Scenario::embedded().await;
    s.mesh = true;
    s.tool_with("look", json!({ "needs_approval": "always" }), |_| {
        Answer::refusal(400, "no")
    });
    s.agent(
        "lead",
        json!({ "tools": ["look"] }),
        steps([calls([call("look", json!({}))]), say("done")]),
    );
    let line = Line::new();
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let provider = listener.local_addr().unwrap();
    let relay = line.serve(listener, &s.address());
    s.config["providers"]["lead"]["base_url"] = format!("http://{provider}/model-lead").into();
    s.config["prices"]["lead/m"] = json!({ "input": 1, "output": 2 });
    s.config["webhooks"]["desk"] =
        json!({ "url": s.serve("hook", |_| Answer::refusal(503, "later")), "secret_env": "HOOK" });
    s.set_env("HOOK", "secret");
    s.set_env(
        "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT",
        s.serve("otlp", |_| Answer::plain("")),
    );
    let pending = s.chat("go").await.pending();
    s.approve(&pending[0]).await.assert_answers("done");
    let paused = s.run("again", json!({})).await;
    let prometheus = prometheus(&s).await;
    until_found(&s, &prometheus, "count(retinue_ready == 1) == 5").await;
    until_found(
        &s,
        &prometheus,
        "absent(ALERTS) and on () retinue_webhook_backlog == 3",
    )
    .await;

    relay.abort();
    line.reset();
    let decision = json!({ "approvalId": paused["pendingApprovals"][0]["id"], "approved": true });
    s.rpc("ApprovalService/DecideApproval", decision).await;
    let firing = r#"ALERTS{alertname="RetinueProviderOutage", alertstate="firing"}"#;
    assert_eq!(
        until_found(&s, &prometheus, firing).await[0]["name"],
        "lead/m"
    );

    until_found(&s, &prometheus, r#"ALERTS{alertname="RetinueModelDown"}"#).await;

    let dashboard: Value = serde_json::from_str(DASHBOARD).unwrap();
    for target in items(&dashboard["panels"])
        .iter()
        .flat_map(|panel| items(&panel["targets"]))
    {
        let query = text(&target["expr"]).replace("$__rate_interval", "1m");
        until_found(&s, &prometheus, &query).await;
    }
    for name in Regex::new(r"\b(retinue|gen_ai_client)_\w+")
        .unwrap()
        .find_iter(ALERTS)
    {
        until_found(&s, &prometheus, name.as_str()).await;
    }

    drop(s.take("store"));
    until_found(
        &s,
        &prometheus,
        r#"ALERTS{alertname="RetinueRoleMissing", role="store"}"#,
    )
    .await;
}
