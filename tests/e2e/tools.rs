//! `http` and `command` tools.

use crate::support::*;

scenarios![
    a_commands_secrets_are_redacted_from_all_that_it_says,
    an_http_tool_gets_the_callers_identity_and_its_failures_are_results,
    a_command_gets_json_on_stdin_and_only_the_named_environment,
    a_commands_whole_process_group_ends_with_it,
    a_daemon_that_keeps_the_pipes_does_not_cost_the_output,
    long_numbers_reach_a_tool_as_they_were_written,
    without_bubblewrap_a_sandboxed_command_does_not_run,
];

/// Has the lead call each tool once, and returns what it then saw.
async fn call_each(s: &mut Scenario, arguments: Value) -> Asked {
    let names: Vec<_> = s.config["tools"]
        .as_object()
        .unwrap()
        .keys()
        .cloned()
        .collect();
    s.agent(
        "lead",
        json!({ "tools": names }),
        steps([
            calls(names.iter().map(|name| call(name, arguments.clone()))),
            say("done"),
        ]),
    );
    s.chat("go").await.assert_answers("done");
    s.last("lead")
}

async fn an_http_tool_gets_the_callers_identity_and_its_failures_are_results(mut s: Scenario) {
    s.set_env("TOOL_TOKEN", "tok-11aa");
    s.tool_with(
        "fine",
        json!({ "http": { "token_env": "TOOL_TOKEN" } }),
        |hit| Answer::plain(format!("a\0b {}", hit.header("authorization"))),
    );
    s.tool_with("refuses", json!({}), |_| {
        Answer::refusal(422, "no such order")
    });
    s.tool_with("hangs", json!({ "timeout": "100ms" }), |_| {
        Gate::default().then(Answer::plain("never"))
    });
    s.tool_with("floods", json!({}), |_| Answer {
        endless: true,
        ..Answer::plain("x".repeat(100_000))
    });
    let last = call_each(&mut s, json!({ "id": 9_007_199_254_740_993_u64 })).await;

    assert_eq!(last.results[0], "a\0b Bearer [redacted]");
    assert_eq!(
        ["error", "code", "toolName"].map(|key| last.result(1)[key].take()),
        ["HTTP 422: no such order", "TOOL_FAILED", "refuses"]
    );
    assert_eq!(
        (
            &last.result(2)["code"],
            last.results[2].contains("may have taken effect")
        ),
        (&json!("TOOL_TIMEOUT"), true)
    );
    assert_contains(&last.results[3], "[Result cut");
    let hit = &s.hits("fine")[0];
    assert_eq!(hit.bytes, r#"{"id":9007199254740993}"#);
    assert_eq!(
        ["retinue-tenant", "retinue-principal", "retinue-session-id"].map(|name| hit.header(name)),
        ["default", "local", "s1"]
    );
}

async fn a_command_gets_json_on_stdin_and_only_the_named_environment(mut s: Scenario) {
    s.set_env("NAMED", "yes");
    s.set_env("UNNAMED", "secret");
    s.config["tools"] = json!({
        "echo": { "command": ["cat"] },
        "environment": {
            "command": { "run": ["env"], "env": ["NAMED", "RETINUE_IDEMPOTENCY_KEY"] },
        },
        "fails": { "command": ["sh", "-c", "echo broken >&2; exit 3"] },
        "missing": { "command": ["./no-such-program"] },
    });
    let last = call_each(&mut s, json!({ "text": "$(exit 1); `x`" })).await;
    assert_eq!(last.result(0), json!({ "text": "$(exit 1); `x`" }));
    assert_eq!(
        last.results[1]
            .lines()
            .map(|line| line.split('=').next().unwrap())
            .collect::<Vec<_>>(),
        ["NAMED", "RETINUE_IDEMPOTENCY_KEY"]
    );
    assert_eq!(
        last.result(2)["error"],
        "The command failed (exit status: 3): broken"
    );
    assert_contains(&last.result(3)["error"], "Cannot run `./no-such-program`");
}

async fn a_commands_whole_process_group_ends_with_it(mut s: Scenario) {
    s.config["tools"] = json!({
        "leaves": { "command": ["sh", "-c", "sleep 600 & echo $! > left"] },
        "hangs": { "command": ["sh", "-c", "sleep 600 & echo $! > hung; wait"], "timeout": "2s" },
    });
    assert_eq!(
        call_each(&mut s, json!({})).await.result(1)["code"],
        "TOOL_TIMEOUT"
    );
    for file in ["left", "hung"] {
        let pid = std::fs::read_to_string(s.folder.path().join(file)).unwrap();
        let state = || {
            std::process::Command::new("ps")
                .args(["-o", "stat=", "-p", pid.trim()])
                .output()
                .unwrap()
                .stdout
        };
        until("the grandchild to die", async || {
            state()
                .trim_ascii()
                .first()
                .is_none_or(|state| *state == b'Z')
                .then_some(())
        })
        .await;
    }
}

async fn long_numbers_reach_a_tool_as_they_were_written(mut s: Scenario) {
    s.tool("pay", json!({ "needs_approval": "always" }));
    let written = json!({ "name": "pay", "arguments": r#"{ "wei": 1, "wei": 20000000000000000001, "rates": [0.10000000000000000001] }"# });
    s.agent(
        "lead",
        json!({ "tools": ["pay"] }),
        steps([calls([written]), say("done")]),
    );
    let pending = s.chat("go").await.pending();
    s.approve(&pending[0]).await;
    assert_eq!(
        s.hits("pay")[0].bytes,
        r#"{"wei":20000000000000000001,"rates":[0.10000000000000000001]}"#
    );
}

async fn without_bubblewrap_a_sandboxed_command_does_not_run(mut s: Scenario) {
    s.set_env("PATH", s.folder.path().display().to_string());
    s.config["tools"]["touch"] =
        json!({ "command": { "run": ["/bin/sh", "-c", ": > ran"], "sandbox": true } });
    assert_contains(
        &call_each(&mut s, json!({})).await.results[0],
        "bubblewrap (`bwrap`) is not installed",
    );
    assert!(!s.folder.path().join("ran").exists());
}

#[tokio::test]
#[ignore = "needs bubblewrap"]
async fn a_sandbox_has_no_network_and_sees_only_what_is_named() {
    let mut s = Scenario::embedded().await;
    std::fs::write(s.folder.path().join("named"), "visible").unwrap();
    let port = s.url.rsplit(':').next().unwrap().to_owned();
    let scripts = [
        "cat named; ls -A; echo made > own && cat own".to_owned(),
        "echo changed > named || echo big > /big || echo big > /dev/big".to_owned(),
        format!("cat {}/retinue.yaml", s.folder.path().display()),
        format!(": < /dev/tcp/127.0.0.1/{port}"),
    ];
    for (index, script) in scripts.iter().enumerate() {
        s.config["tools"][format!("t{index}")] =
            json!({ "command": { "run": ["bash", "-c", script], "read": ["named"] } });
    }
    let tools = ["t0", "t1", "t2", "t3"];
    s.agent(
        "a",
        json!({ "tools": tools }),
        steps([calls(tools.map(|name| call(name, json!({})))), say("ok")]),
    );
    s.agent(
        "lead",
        json!({ "subagents": ["a"], "sandbox": true }),
        steps([calls([task("a", "x")]), say("done")]),
    );
    s.chat("go").await.assert_answers("done");
    let results = s.last("a").results;
    assert_eq!(results[0], "visiblenamed\nmade\n");
    for (result, cause) in results[1..].iter().zip([
        "Read-only file system",
        "No such file",
        "Connection refused",
    ]) {
        assert_contains(result, cause);
    }
    assert!(!s.folder.path().join("own").exists());
}

async fn a_daemon_that_keeps_the_pipes_does_not_cost_the_output(mut s: Scenario) {
    let script = "setsid sh -c ': > up; while [ -e up ]; do sleep 0.1; done' & until [ -e up ]; \
        do sleep 0.1; done; echo started";
    s.config["tools"]["start"] = json!({ "command": ["sh", "-c", script] });
    assert_eq!(call_each(&mut s, json!({})).await.results, ["started\n"]);
}

async fn a_commands_secrets_are_redacted_from_all_that_it_says(mut s: Scenario) {
    s.set_env("DB_URL", "postgres://app:hunter2@db/app");
    s.set_env("REGION", "europe-west");
    let command = |script: &str| {
        json!({
            "command": { "run": ["sh", "-c", script], "env": ["DB_URL"], "plain_env": ["REGION"] },
        })
    };
    s.config["tools"] = json!({
        "works": command("printf '%s %s' $DB_URL $REGION"),
        "fails": command("echo password hunter2 refused >&2; exit 1"),
    });
    let both = calls(["works", "fails"].map(|name| call(name, json!({}))));
    s.agent(
        "lead",
        json!({ "tools": ["works", "fails"] }),
        steps([both, say("done")]),
    );
    s.chat("go").await.assert_answers("done");
    assert_eq!(s.last("lead").results[0], "[redacted] europe-west");
    assert_contains(&s.last("lead").results[1], "password [redacted] refused");
    assert!(!s.everything_written().await.contains("hunter2@"));
}
