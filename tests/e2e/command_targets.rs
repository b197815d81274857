//! A command touches only the run and the database that it was given.

use crate::support::*;

scenarios![
    watching_does_not_resume_another_principals_run,
    a_command_moves_no_run_but_its_own,
    a_command_that_interrupts_a_run_only_closes_it
];

/// Leaves a run of `payer` whose process was killed while its model was asked. The model then calls
/// `wire`.
async fn leave_an_unfinished_run(s: &mut Scenario) -> String {
    let gate = Gate::default();
    s.tool("wire", json!({}));
    s.agent(
        "payer",
        json!({ "tools": ["wire"] }),
        steps([gate.then(calls([call("wire", json!({}))])), say("paid")]),
    );
    s.agent("lead", json!({}), |_| Answer {
        pace: std::time::Duration::from_millis(250),
        ..say("hi")
    });
    s.lease = "200ms";
    let started = s
        .rpc(
            "RunService/StartRun",
            json!({ "agent": "payer", "input": "pay", "sessionId": "s1" }),
        )
        .await;
    s.until_asked("payer", 1).await;
    s.crash();
    gate.open();
    s.set_env("RETINUE_DATABASE", s.database());
    s.set_env("RETINUE_LEASE", s.lease);
    text(&started["run"]["id"]).to_owned()
}

async fn a_command_moves_no_run_but_its_own(mut s: Scenario) {
    let other = leave_an_unfinished_run(&mut s).await;
    assert_eq!(
        s.cli(&["run", "lead", "go", "--session", "mine"], "")
            .await
            .stdout,
        "hi\n"
    );
    assert_eq!(s.cli(&["chat", "lead"], "go\n").await.stdout, "hi\n");
    assert_eq!(s.cli(&["sessions", "delete", "mine"], "").await.code, 0);
    assert_eq!((s.asked("payer").len(), s.hits("wire").len()), (1, 0));

    assert_eq!(s.cli(&["runs", "watch", &other], "").await.stdout, "paid\n");
    assert_eq!(s.hits("wire").len(), 1);
}

async fn watching_does_not_resume_another_principals_run(mut s: Scenario) {
    s.key("alice", json!({}));
    let other = leave_an_unfinished_run(s.call_as("alice")).await;
    if s.postgres.is_none() {
        s.cli(&["runs", "watch", &other], "")
            .await
            .assert_one_line_error("`alice` started this run");
    } else {
        let _watch = Finished::spawn(s.command(&["runs", "watch", &other]));
        // Its lease runs out several times over meanwhile.
        for _ in 0..3 {
            assert_eq!(s.cli(&["run", "lead", "go"], "").await.stdout, "hi\n");
        }
    }
    assert_eq!((s.asked("payer").len(), s.hits("wire").len()), (1, 0));
}

async fn a_command_that_interrupts_a_run_only_closes_it(mut s: Scenario) {
    leave_an_unfinished_run(&mut s).await;
    if s.postgres.is_none() {
        s.cli(
            &["run", "lead", "go", "--session", "s1", "--if-busy", "queue"],
            "",
        )
        .await
        .assert_one_line_error("runs watch");
    }
    assert_eq!(
        s.cli(
            &[
                "run",
                "lead",
                "go",
                "--session",
                "s1",
                "--if-busy",
                "interrupt"
            ],
            ""
        )
        .await
        .stdout,
        "hi\n"
    );
    assert_eq!((s.asked("payer").len(), s.hits("wire").len()), (1, 0));
}

#[tokio::test]
async fn the_servers_variable_does_not_overrule_a_database_or_a_file() {
    let mut s = Scenario::embedded().await;
    s.agent("lead", json!({}), |_| say("done"));
    s.chat("go").await;
    let url = s.start().await;
    s.set_env("RETINUE_SERVER", &url);
    for flags in [
        ["--database", "sqlite://scratch.db"],
        ["-c", "retinue.yaml"],
    ] {
        s.cli(&[&["sessions", "delete", "s1"], &flags[..]].concat(), "")
            .await
            .assert_one_line_error("there is no");
        s.cli(&[&["sessions"], &flags[..], &["delete", "s1"]].concat(), "")
            .await
            .assert_one_line_error("there is no");
    }
    let both = s
        .cli(
            &[
                "sessions",
                "delete",
                "s1",
                "--server",
                &url,
                "--database",
                "sqlite://scratch.db",
            ],
            "",
        )
        .await;
    assert_eq!(both.code, 2);
    assert_contains(s.cli(&["sessions", "list"], "").await.stdout, "s1");

    s.set_env("RETINUE_DATABASE", "sqlite://scratch.db");
    assert_eq!(s.cli(&["sessions", "delete", "s1"], "").await.code, 2);
    assert_contains(
        s.cli(&["sessions", "list", "--server", &url], "")
            .await
            .stdout,
        "s1",
    );
}

#[tokio::test]
async fn a_store_role_needs_its_database_named() {
    let s = Scenario::embedded().await;
    s.cli(&["serve", "--role", "store", "--listen", "127.0.0.1:0"], "")
        .await
        .assert_one_line_error("needs --database");
}
