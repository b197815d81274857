//! The feed of all runs.

use futures::{StreamExt, TryStreamExt};
use retinue_proto::api::{
    RunChangeKind, StartRunRequest, WatchRunsRequest, WatchRunsResponse,
    run_service_client::RunServiceClient,
};
use tokio::io::{AsyncBufReadExt, BufReader};
use tonic::Streaming;

use crate::support::*;

scenarios![
    the_feed_tells_of_each_change_and_resumes_after_a_crash,
    a_cursor_that_the_feed_has_passed_is_refused,
    a_listener_hears_only_of_runs_that_it_may_list,
];

async fn listen(url: &str, cursor: &str) -> (Streaming<WatchRunsResponse>, String) {
    let mut client = RunServiceClient::connect(url.to_owned()).await.unwrap();
    let request = WatchRunsRequest {
        cursor: cursor.to_owned(),
        ..WatchRunsRequest::default()
    };
    let mut feed = client.watch_runs(request).await.unwrap().into_inner();
    let first = feed.message().await.unwrap().unwrap();
    assert!(first.change.is_none());
    (feed, first.cursor)
}

async fn take(feed: &mut Streaming<WatchRunsResponse>, count: usize) -> Vec<WatchRunsResponse> {
    let taking = feed.take(count).try_collect();
    tokio::time::timeout(PATIENCE, taking)
        .await
        .unwrap()
        .unwrap()
}

fn changes(responses: &[WatchRunsResponse]) -> Vec<(RunChangeKind, String)> {
    let changes = responses
        .iter()
        .map(|response| response.change.clone().unwrap());
    changes
        .map(|change| (change.kind(), change.run.unwrap().id))
        .collect()
}

async fn the_feed_tells_of_each_change_and_resumes_after_a_crash(mut s: Scenario) {
    use RunChangeKind::{Done, Paused, Resumed, Started};
    s.tool("gate", json!({ "needs_approval": "always" }));
    s.agent("quick", json!({}), |_| say("done"));
    s.agent(
        "lead",
        json!({ "tools": ["gate"] }),
        steps([calls([call("gate", json!({}))]), say("done")]),
    );
    s.run("before", json!({ "agent": "quick" })).await;
    let (mut feed, _) = listen(&s.start().await, "").await;
    let paused = s.chat("go").await;
    let of_run = |kind| (kind, paused.run_id().to_owned());
    let seen = take(&mut feed, 2).await;
    assert_eq!(changes(&seen), [Started, Paused].map(of_run));

    s.crash();
    s.run("deleted", json!({ "agent": "quick", "sessionId": "gone" }))
        .await;
    s.rpc(
        "SessionService/DeleteSession",
        json!({ "sessionId": "gone" }),
    )
    .await;
    s.approve(&paused.pending()[0]).await.assert_answers("done");
    let server = s.start().await;
    let (mut feed, _) = listen(&server, &seen[1].cursor).await;
    for response in take(&mut feed, 2).await {
        let change = response.change.unwrap();
        assert!(change.deleted && change.run.unwrap().agent.is_empty());
    }
    assert_eq!(
        changes(&take(&mut feed, 2).await),
        [Resumed, Done].map(of_run)
    );

    let fork = json!({ "sessionId": s.session, "newSessionId": "copy" });
    s.rpc("SessionService/ForkSession", fork).await;
    let forked = changes(&take(&mut feed, 2).await);
    assert_eq!([forked[0].0, forked[1].0], [Started, Done]);

    let words = [
        "runs", "feed", "--cursor", "0", "--agent", "lead", "--server", &server,
    ];
    let mut command = Finished::spawn(s.command(&words));
    let mut lines = BufReader::new(command.stdout.take().unwrap()).lines();
    let line = lines.next_line().await.unwrap().unwrap();
    assert_contains(
        line,
        &format!("| {} | lead | started | local", paused.run_id()),
    );
}

async fn a_listener_hears_only_of_runs_that_it_may_list(mut s: Scenario) {
    const WATCH: &str = "/retinue.v1.RunService/WatchRuns";
    s.agent("lead", json!({}), |_| say("done"));
    s.key(
        "stranger",
        json!({ "tenant": "south", "principal": "shop" }),
    );
    s.key("colleague", json!({}));
    s.key("shop", json!({}));
    s.key("audit", json!({ "scopes": ["inspect"] }));
    let mut feeds = Vec::new();
    for key in ["shop", "audit"] {
        feeds.push((key, s.call_as(key).open(WATCH, json!({})).await));
    }
    let mut runs = Vec::new();
    for key in ["stranger", "colleague", "shop"] {
        runs.push(s.call_as(key).run("go", json!({})).await["id"].take());
    }
    for key in ["shop", "audit"] {
        feeds.push((
            key,
            s.call_as(key).open(WATCH, json!({ "cursor": "0" })).await,
        ));
    }
    for (key, mut feed) in feeds {
        let seen = Reply::read_until(&mut feed, text(&runs[2])).await;
        assert!(!seen.contains(text(&runs[0])), "{seen}");
        assert_eq!(seen.contains(text(&runs[1])), key == "audit", "{seen}");
    }
}

async fn a_cursor_that_the_feed_has_passed_is_refused(mut s: Scenario) {
    s.agent("lead", json!({}), |_| say("done"));
    s.run("go", json!({})).await;
    listen(&s.start().await, "0").await;
    s.crash();
    s.write_row("UPDATE run_changes SET at = length($1)", b"long ago")
        .await;
    until("the old changes to go", async || {
        let response = s
            .open("/retinue.v1.RunService/WatchRuns", json!({ "cursor": "0" }))
            .await;
        (response.status() == 400).then_some(())
    })
    .await;
    for (cursor, code) in [
        ("0", "CURSOR_EXPIRED"),
        ("99", "CURSOR_EXPIRED"),
        ("x", "INVALID_ARGUMENT"),
    ] {
        let refused = s
            .try_rpc("RunService/WatchRuns", json!({ "cursor": cursor }))
            .await;
        assert_contains(refused.body, code);
    }
    assert_eq!(listen(&s.start().await, "").await.1, "2");
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn listeners_miss_nothing_of_what_several_stores_commit_at_once() {
    const RUNS: usize = 200;
    let mut s = Scenario::on_postgres().await;
    s.agent("lead", json!({}), |_| say("done"));
    s.add("").await;
    s.add("").await;
    let urls: Vec<_> = s.servers.iter().map(Server::url).collect();
    let (mut first, _) = listen(&urls[0], "").await;
    let (mut second, _) = listen(&urls[1], "").await;
    let start = async |index: usize| {
        let mut client = RunServiceClient::connect(urls[index % 2].clone())
            .await
            .unwrap();
        let request = StartRunRequest {
            agent: "lead".to_owned(),
            input: "go".to_owned(),
            ..StartRunRequest::default()
        };
        client
            .start_run(request)
            .await
            .unwrap()
            .into_inner()
            .run
            .unwrap()
            .id
    };
    let started: Vec<_> = futures::stream::iter(0..RUNS)
        .map(start)
        .buffer_unordered(16)
        .collect()
        .await;

    let seen = changes(&take(&mut first, 2 * RUNS).await);
    assert_eq!(seen, changes(&take(&mut second, 2 * RUNS).await));
    for run_id in started {
        let of_run = seen.iter().filter(|(_, id)| *id == run_id);
        let kinds: Vec<_> = of_run.map(|(kind, _)| *kind).collect();
        assert_eq!(kinds, [RunChangeKind::Started, RunChangeKind::Done]);
    }
    let usage = s.rpc("UsageService/GetUsage", json!({})).await;
    assert_eq!(usage["total"]["modelCalls"], RUNS.to_string());
}
