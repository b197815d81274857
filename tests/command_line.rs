//! `retinue run`, `check`, and what `serve` says when it cannot start.

use rustix::process::{Pid, Signal, kill_process};

use crate::support::*;

#[tokio::test]
async fn a_wrong_configuration_is_listed_whole_before_anything_starts() {
    let mut s = Scenario::embedded().await;
    s.agent("lead", json!({ "max_step": 3, "subagents": ["ghost"] }), |_| say("never"));
    for words in [&["check"][..], &["serve", "--listen", "127.0.0.1:0"], &["run", "lead", "go"]] {
        let refused = s.cli(words, "").await;
        assert_eq!(
            (refused.code, refused.stderr.matches("CONFIG_INVALID retinue.yaml:").count()),
            (1, 2),
            "{refused:?}"
        );
        assert_contains(&refused.stderr, "fix: did you mean `max_steps`?");
    }
    assert!(!s.folder.path().join(".retinue").exists());
    assert_contains(s.cli(&["check", "-c", "absent.yaml"], "").await.stderr, "CONFIG_INVALID absent.yaml: cannot read");
}

#[tokio::test]
async fn what_is_missing_or_taken_gets_one_clear_line() {
    let mut s = Scenario::embedded().await;
    s.agent("lead", json!({}), |_| say("done"));
    let (_socket, nowhere) = refusing_address();
    let taken = s.start().await.replace("http://", "");
    let serve = ["serve", "--listen", "127.0.0.1:0"];
    s.cli(&["serve", "--listen", &taken], "").await.assert_one_line_error("is in use");
    s.cli(&["run", "lead", "go", "--database", &s.database()], "").await.assert_one_line_error("--server URL");
    s.cli(&["run", "nobody", "go"], "").await.assert_one_line_error("the agents are: lead");
    s.cli(&["run", "lead", "go", "--server", &format!("http://{nowhere}")], "")
        .await
        .assert_one_line_error("cannot use the server");
    s.cli(&[&serve[..], &["--role", "worker"]].concat(), "").await.assert_one_line_error("needs --store URL");
    s.cli(&[&serve[..], &["--database", "mysql://x"]].concat(), "")
        .await
        .assert_one_line_error("sqlite://PATH or postgres://");
    let unreachable =
        s.cli(&[&serve[..], &["--database", &format!("postgres://u:hunter2@{nowhere}/db")]].concat(), "").await;
    unreachable.assert_one_line_error("cannot connect to PostgreSQL at");
    assert!(!unreachable.stderr.contains("hunter2"));
}

#[tokio::test]
async fn a_missing_key_or_provider_fails_the_run_with_its_cause() {
    let mut s = Scenario::embedded().await;
    let (_socket, nowhere) = refusing_address();
    s.agent("lead", json!({}), |_| say("never"));
    s.config["providers"]["keyed"] =
        json!({ "api": "openai-chat", "base_url": s.config["providers"]["lead"]["base_url"], "api_key_env": "ABSENT" });
    s.config["providers"]["down"] =
        json!({ "api": "openai-chat", "base_url": format!("http://{nowhere}/v1"), "max_retries": 1 });
    for (model, cause) in [
        ("keyed/m", "PROVIDER_KEY_MISSING: keyed/m: the environment variable ABSENT is not set"),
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
    let lead =
        |asked: &Asked| if asked.step == 0 { calls([call("look", json!({}))]) } else { say(asked.users.join("+")) };
    s.agent("lead", json!({ "tools": ["look"] }), lead);
    let first = s.cli(&["run", "lead", "one", "--session", "chat"], "").await;
    assert_eq!((first.code, first.stdout.as_str()), (0, "one\n"));
    assert!(first.stderr.contains("gotcha") && !first.stderr.contains('\u{1b}'));
    let second: Value =
        serde_json::from_str(&s.cli(&["run", "lead", "two", "--session", "chat", "--json"], "").await.stdout).unwrap();
    assert_eq!((&second["text"], &second["finishReason"]), (&json!("one+two"), &json!("FINISH_REASON_STOP")));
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
    s.agent("lead", json!({ "tools": ["pay"], "ask_question": true }), steps([asks, say("done")]));
    let server = s.start().await;
    let decided = s.cli(&["run", "lead", "go", "--server", &server], "y\ntoo much\nbecause\n").await;
    assert_eq!((decided.code, decided.stdout.as_str(), s.arguments("pay")), (0, "done\n", json!([{ "n": 1 }])));
    assert_contains(s.last("lead").results.concat(), "Note: too much");
    let unattended = s.cli(&["run", "lead", "go", "--server", &server], "").await;
    assert_eq!((unattended.code, s.inbox().await.len()), (3, 3));
}

#[tokio::test]
async fn ctrl_c_cancels_the_run() {
    let mut s = Scenario::embedded().await;
    s.agent(
        "lead",
        json!({}),
        |asked| if asked.input() == "hang" { Gate::default().then(say("never")) } else { say("free") },
    );
    let child = Finished::spawn(s.command(&["run", "lead", "hang", "--session", "chat"]));
    s.until_asked("lead", 1).await;
    kill_process(Pid::from_raw(child.id().unwrap() as i32).unwrap(), Signal::INT).unwrap();
    assert_eq!(Finished::wait(child, "").await.code, 130);
    assert_eq!(s.cli(&["run", "lead", "next", "--session", "chat"], "").await.stdout, "free\n");
}
