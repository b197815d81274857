//! The commands, and what `serve` says when it cannot start.

use rustix::process::{Pid, Signal, kill_process};

use crate::support::*;

#[tokio::test]
async fn a_wrong_configuration_is_listed_whole_before_anything_starts() {
    let mut s = Scenario::embedded().await;
    s.agent(
        "lead",
        json!({ "max_step": 3, "subagents": ["ghost"] }),
        |_| say("never"),
    );
    for words in [
        &["check"][..],
        &["serve", "--listen", "127.0.0.1:0"],
        &["run", "lead", "go"],
    ] {
        let refused = s.cli(words, "").await;
        assert_eq!(
            (
                refused.code,
                refused
                    .stderr
                    .matches("CONFIG_INVALID retinue.yaml:")
                    .count()
            ),
            (1, 2),
            "{refused:?}"
        );
        assert_contains(&refused.stderr, "fix: did you mean `max_steps`?");
    }
    assert!(!s.folder.path().join(".retinue").exists());
    assert_contains(
        s.cli(&["check", "-c", "absent.yaml"], "").await.stderr,
        "CONFIG_INVALID absent.yaml: cannot read",
    );
}

#[tokio::test]
async fn what_is_missing_or_taken_gets_one_clear_line() {
    let mut s = Scenario::embedded().await;
    s.agent("lead", json!({}), |_| say("done"));
    let (_socket, nowhere) = refusing_address();
    let taken = s.start().await.replace("http://", "");
    let serve = ["serve", "--listen", "127.0.0.1:0"];
    s.cli(&["serve", "--listen", &taken], "")
        .await
        .assert_one_line_error("is in use");
    s.cli(&["run", "lead", "go", "--database", &s.database()], "")
        .await
        .assert_one_line_error("--server URL");
    s.cli(&["run", "nobody", "go"], "")
        .await
        .assert_one_line_error("the agents are: lead");
    s.cli(
        &[
            "run",
            "lead",
            "go",
            "--server",
            &format!("http://{nowhere}"),
        ],
        "",
    )
    .await
    .assert_one_line_error("cannot use the server");
    s.cli(&[&serve[..], &["--role", "worker"]].concat(), "")
        .await
        .assert_one_line_error("needs --store URL");
    s.cli(&[&serve[..], &["--database", "mysql://x"]].concat(), "")
        .await
        .assert_one_line_error("sqlite://PATH or postgres://");
    let unreachable = s
        .cli(
            &[
                &serve[..],
                &["--database", &format!("postgres://u:hunter2@{nowhere}/db")],
            ]
            .concat(),
            "",
        )
        .await;
    unreachable.assert_one_line_error("cannot connect to PostgreSQL at");
    assert!(!unreachable.stderr.contains("hunter2"));
}

#[tokio::test]
async fn a_missing_key_or_provider_fails_the_run_with_its_cause() {
    let mut s = Scenario::embedded().await;
    let (_socket, nowhere) = refusing_address();
    s.agent("lead", json!({}), |_| say("never"));
    s.config["providers"]["keyed"] = json!({
        "api": "openai-chat",
        "base_url": s.config["providers"]["lead"]["base_url"],
        "api_key_env": "ABSENT",
    });
    s.config["providers"]["down"] = json!({
        "api": "openai-chat",
        "base_url": format!("http://{nowhere}/v1"),
        "max_retries": 1,
    });
    for (model, cause) in [
        (
            "keyed/m",
            "PROVIDER_KEY_MISSING: keyed/m: the environment variable ABSENT is not set",
        ),
        ("down/m", "PROVIDER_FAILED: down/m: cannot connect to"),
    ] {
        let failed = s.cli(&["run", "lead", "go", "--model", model], "").await;
        assert_eq!((failed.code, failed.stdout.as_str()), (1, ""));
        assert_contains(failed.stderr.lines().last().unwrap(), cause);
    }
}

#[tokio::test]
async fn run_prints_the_answer_keeps_sessions_and_keeps_control_characters_off_stderr() {
    let mut s = Scenario::embedded().await;
    s.tool_with("look", json!({}), |_| Answer::plain("\u{1b}[2Jgotcha"));
    let lead = |asked: &Asked| {
        if asked.step == 0 {
            calls([call("look", json!({}))])
        } else {
            say(asked.users.join("+"))
        }
    };
    s.agent("lead", json!({ "tools": ["look"] }), lead);
    let first = s
        .cli(&["run", "lead", "one", "--session", "chat"], "")
        .await;
    assert_eq!((first.code, first.stdout.as_str()), (0, "one\n"));
    assert!(first.stderr.contains("gotcha") && !first.stderr.contains('\u{1b}'));
    let second: Value = serde_json::from_str(
        &s.cli(&["run", "lead", "two", "--session", "chat", "--json"], "")
            .await
            .stdout,
    )
    .unwrap();
    assert_eq!(
        (&second["text"], &second["finishReason"]),
        (&json!("one+two"), &json!("FINISH_REASON_STOP"))
    );
}

#[tokio::test]
async fn run_asks_for_decisions_or_leaves_the_run_paused() {
    let mut s = Scenario::embedded().await;
    s.tool("pay", json!({ "needs_approval": "always" }));
    let asks = calls([
        call("pay", json!({ "n": 1 })),
        call("pay", json!({ "n": 2 })),
        call("ask_question", json!({ "question": "Why?" })),
    ]);
    s.agent(
        "lead",
        json!({ "tools": ["pay"], "ask_question": true }),
        steps([asks, say("done")]),
    );
    let server = s.start().await;
    let decided = s
        .cli(
            &["run", "lead", "go", "--server", &server],
            "\ny\ntoo much\nbecause\n",
        )
        .await;
    assert_eq!(
        (decided.code, decided.stdout.as_str(), s.arguments("pay")),
        (0, "done\n", json!([{ "n": 1 }]))
    );
    assert_contains(s.last("lead").results.concat(), "Note: too much");
    let unattended = s.cli(&["run", "lead", "go", "--server", &server], "").await;
    assert_eq!((unattended.code, s.inbox().await.len()), (3, 3));
    assert_contains(
        unattended.stderr,
        &format!("--answer TEXT --server {server}  # ask_question"),
    );
}

#[tokio::test]
async fn ctrl_c_cancels_the_run() {
    let mut s = Scenario::embedded().await;
    s.agent("lead", json!({}), |asked| {
        if asked.input() == "hang" {
            Gate::default().then(say("never"))
        } else {
            say("free")
        }
    });
    let child = Finished::spawn(s.command(&["run", "lead", "hang", "--session", "chat"]));
    s.until_asked("lead", 1).await;
    kill_process(
        Pid::from_raw(child.id().unwrap() as i32).unwrap(),
        Signal::INT,
    )
    .unwrap();
    assert_eq!(Finished::wait(child, "").await.code, 130);
    assert_eq!(
        s.cli(&["run", "lead", "next", "--session", "chat"], "")
            .await
            .stdout,
        "free\n"
    );
}

fn lines(finished: &Finished) -> Vec<Value> {
    finished
        .stdout
        .lines()
        .map(|line| serde_json::from_str(line).unwrap_or_else(|_| panic!("{finished:?}")))
        .collect()
}

#[tokio::test]
async fn the_prompt_can_come_from_stdin_and_a_chat_is_one_session() {
    let mut s = Scenario::embedded().await;
    s.agent("lead", json!({}), |asked| say(asked.users.join("+")));
    assert_eq!(
        s.cli(&["run", "lead"], "\u{feff}two\nlines\r\n")
            .await
            .stdout,
        "two\nlines\n"
    );
    assert_eq!(
        s.cli(&["run", "lead", "-"], "piped").await.stdout,
        "piped\n"
    );
    s.cli(&["run", "lead"], &"x".repeat(5 << 20))
        .await
        .assert_one_line_error("limit of 4 MiB");
    let chat = s
        .cli(&["chat", "lead", "--session", "talk"], "one\n\ntwo\n")
        .await;
    assert_eq!((chat.code, chat.stdout.as_str()), (0, "one\none+two\n"));
    assert_eq!(
        lines(
            &s.cli(&["chat", "lead", "--session", "talk", "--json"], "three\n")
                .await
        )[0]["text"],
        "one+two+three"
    );
}

#[tokio::test]
async fn a_paused_run_is_found_decided_and_finished_without_a_server() {
    let mut s = Scenario::embedded().await;
    s.tool("pay", json!({ "needs_approval": "always" }));
    s.agent(
        "lead",
        json!({ "tools": ["pay"] }),
        steps([calls([call("pay", json!({ "n": 1 }))]), say("paid")]),
    );
    s.cli(&["runs", "list"], "")
        .await
        .assert_one_line_error("give --server URL");
    let paused = s.cli(&["run", "lead", "--session", "s"], "go").await;
    let approval = lines(&s.cli(&["approvals", "list", "--json"], "").await).remove(0);
    let id = text(&approval["id"]);
    let run = text(&approval["runId"]);
    assert_eq!(
        (paused.code, s.cli(&["runs", "watch", run], "").await.code),
        (3, 3)
    );
    assert_contains(
        paused.stderr,
        &format!("retinue approvals decide {id} --approve"),
    );
    assert_contains(
        s.cli(&["runs", "list", "--state", "paused"], "")
            .await
            .stdout,
        &format!("{run}  lead   paused"),
    );
    assert_contains(
        s.cli(&["approvals", "show", id], "").await.stdout,
        r#"Arguments {"n":1}"#,
    );
    assert_eq!(s.cli(&["approvals", "decide", id], "").await.code, 2);
    std::fs::write(s.folder.path().join("other.yaml"), "agents: {}").unwrap();
    s.cli(
        &["approvals", "decide", id, "--approve", "-c", "other.yaml"],
        "",
    )
    .await
    .assert_one_line_error("has no agent `lead`");
    s.cli(&["chat", "nobody"], "")
        .await
        .assert_one_line_error("no agent `nobody`");

    let decided = s
        .cli(
            &[
                "approvals",
                "decide",
                id,
                "--approve",
                "--args",
                r#"{"n": 2}"#,
            ],
            "",
        )
        .await;
    assert_eq!(
        (decided.code, decided.stdout.as_str(), s.arguments("pay")),
        (0, "paid\n", json!([{ "n": 2 }]))
    );
    assert_contains(
        s.cli(&["runs", "show", run], "").await.stdout,
        "Answer    paid",
    );
    let watched = lines(&s.cli(&["runs", "watch", run, "--json"], "").await);
    assert_eq!(watched.last().unwrap()["runDone"]["text"], "paid");
    assert_eq!(
        pluck(
            &lines(&s.cli(&["sessions", "show", "s", "--json"], "").await),
            "role"
        )
        .as_array()
        .unwrap()
        .len(),
        4
    );
    assert_eq!(
        lines(&s.cli(&["sessions", "delete", "s", "--json"], "").await),
        [json!({ "deleted": "s" })]
    );
    assert_eq!(s.cli(&["sessions", "list"], "").await.stdout, "");
    assert_eq!(
        lines(&s.cli(&["runs", "show", run, "--json"], "").await)[0]["error"]["code"],
        "RUN_NOT_FOUND"
    );
}

#[tokio::test]
async fn reading_runs_nothing_and_cancelling_reaches_a_server() {
    let mut s = Scenario::embedded().await;
    s.agent("lead", json!({}), |_| Gate::default().then(say("never")));
    let run = s.start_run("go").await;
    s.until_asked("lead", 1).await;
    s.crash();
    // More often than a task may lose its lease.
    for _ in 0..6 {
        let listed = lines(
            &s.cli(&["runs", "list", "--json", "--database", &s.database()], "")
                .await,
        );
        assert_eq!(
            (&listed[0]["state"], s.asked("lead").len()),
            (&json!("RUN_STATE_RUNNING"), 1)
        );
    }
    let server = s.start().await;
    assert_contains(
        s.cli(&["runs", "cancel", &run, "--server", &server], "")
            .await
            .stdout,
        "done (aborted)",
    );
}

#[tokio::test]
async fn no_command_lets_a_models_control_characters_out_and_json_keeps_them() {
    const HOSTILE: &str = "a\u{1b}]0;x\u{7}\u{9b}2J\u{202e}\rb";
    let mut s = Scenario::embedded().await;
    let question = calls([call(
        "ask_question",
        json!({ "question": HOSTILE, "options": [HOSTILE] }),
    )]);
    s.agent(
        "lead",
        json!({ "ask_question": true }),
        steps([question, say(HOSTILE)]),
    );
    let paused = lines(
        &s.cli(&["run", "lead", "go", "--session", "s", "--json"], "")
            .await,
    )
    .remove(0);
    let run = text(&paused["id"]);
    let id = text(&paused["pendingApprovals"][0]["id"]);
    for words in [
        &["approvals", "list"][..],
        &["approvals", "show", id],
        &["approvals", "decide", id, "--answer", "so"],
        &["runs", "show", run],
        &["runs", "show", run, "--json"],
        &["runs", "watch", run],
        &["sessions", "show", "s"],
    ] {
        let finished = s.cli(words, "").await;
        assert!(finished.stdout.contains("2J"), "{finished:?}");
        assert!(
            !(finished.stdout + &finished.stderr)
                .contains(['\u{1b}', '\u{7}', '\u{9b}', '\u{202e}', '\r']),
            "{words:?}"
        );
    }
    assert_eq!(
        lines(&s.cli(&["runs", "show", run, "--json"], "").await)[0]["text"],
        HOSTILE
    );
}

#[tokio::test]
async fn the_commands_on_files_speak_json_and_completions_know_every_command() {
    let s = Scenario::embedded().await;
    assert_eq!(
        lines(&s.cli(&["init", "new", "--json"], "").await)[0]["files"][2],
        "new/retinue.schema.json"
    );
    let written = std::fs::read_to_string(s.folder.path().join("new/retinue.schema.json")).unwrap();
    assert_eq!(s.cli(&["schema"], "").await.stdout, written);
    assert_eq!(
        lines(
            &s.cli(&["check", "-c", "new/retinue.yaml", "--json"], "")
                .await
        )[0]["agents"],
        json!(["lead", "reviewer"])
    );
    let refused = s
        .cli(&["check", "-c", "new/script.yaml", "--json"], "")
        .await;
    assert_eq!(
        (refused.code, &lines(&refused)[0]["problems"][0]["file"]),
        (1, &json!("new/script.yaml"))
    );
    for shell in ["bash", "zsh", "fish"] {
        let script = s.cli(&["completions", shell], "").await.stdout;
        assert!(
            ["decide", "sessions", "max-active-runs"]
                .iter()
                .all(|word| script.contains(word)),
            "{shell}"
        );
    }
}

#[tokio::test]
async fn a_list_deletes_nothing_and_a_watch_ends_with_its_reader() {
    let mut s = Scenario::embedded().await;
    s.agent("lead", json!({}), |_| say("done"));
    s.agent("asker", json!({ "ask_question": true }), |_| {
        calls([call("ask_question", json!({ "question": "Why?" }))])
    });
    s.cli(&["run", "lead", "go"], "").await;
    s.cli(&["run", "asker", "go"], "").await;
    tokio::time::sleep(std::time::Duration::from_millis(1100)).await;
    for _ in 0..5 {
        assert_eq!(
            lines(
                &s.cli(&["runs", "list", "--json", "--retain", "1s"], "")
                    .await
            )
            .len(),
            2
        );
    }
    let mut watch = Finished::spawn(s.command(&["approvals", "watch"]));
    drop(watch.stdout.take());
    assert_eq!(Finished::wait(watch, "").await.code, 141);
}
