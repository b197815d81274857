//! Every example, run as its README says.

use std::{fs, path::Path};

use crate::support::*;

pub const EXAMPLES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples");

async fn run(s: &Scenario, example: &str, words: &[&str], stdin: &str) -> Finished {
    let finished = s
        .cli(
            &[
                &["run", "-c", &format!("{EXAMPLES}/{example}/retinue.yaml")],
                words,
            ]
            .concat(),
            stdin,
        )
        .await;
    assert!(
        finished.code == 0 && !finished.stderr.contains(" failed: "),
        "{finished:?}"
    );
    finished
}

#[test]
fn each_example_is_one_of_those_tested_here() {
    let folders = fs::read_dir(EXAMPLES)
        .unwrap()
        .map(|entry| entry.unwrap())
        .filter(|entry| entry.path().is_dir());
    let mut names: Vec<_> = folders.map(|entry| entry.file_name()).collect();
    names.sort();
    assert_eq!(
        names,
        [
            "coding", "desk", "fan-out", "on-call", "remote", "research", "support"
        ],
        "on-call is tested with the Python client, and coding and desk as applications"
    );
}

#[tokio::test]
async fn fan_out_plays_its_script_and_says_so() {
    let finished = run(
        &Scenario::embedded().await,
        "fan-out",
        &["lead", "Why is checkout slow?"],
        "",
    )
    .await;
    assert!(
        finished.stderr.starts_with("Scripted: ")
            && finished.stdout.ends_with("Recreate the index.\n")
    );
    assert_contains(
        &finished.stderr,
        "[investigator task_3] read_log returned 14:02:30 migration 0042",
    );
}

#[tokio::test]
async fn one_flag_puts_a_scripted_example_on_a_real_provider() {
    let mut s = Scenario::embedded().await;
    s.agent("real", json!({}), |asked| {
        if asked.tools.contains(&"task".to_owned()) && asked.step == 0 {
            calls([task("investigator", "web")])
        } else {
            say("unscripted")
        }
    });
    let provider = format!("providers:\n  real: {}\n", s.config["providers"]["real"]);
    let config = copy_example(&s, "fan-out", "providers:\n", &provider);
    let finished = s
        .cli(
            &["run", "-c", &config, "lead", "Why?", "--model", "real/m"],
            "",
        )
        .await;
    assert_eq!(
        (
            finished.stdout.as_str(),
            finished.stderr.contains("Scripted"),
            s.asked("real").len()
        ),
        ("unscripted\n", false, 3)
    );
}

#[tokio::test]
async fn research_runs_in_the_background_and_resumes_a_task() {
    let finished = run(
        &Scenario::embedded().await,
        "research",
        &["lead", "How should we run our job queue?"],
        "",
    )
    .await;
    assert_contains(&finished.stderr, r#"{"taskId":"task_3","status":"queued""#);
    assert_contains(
        &finished.stderr,
        "vacuumed often. [sub-agent 'researcher': 1 step(s), finish reason 'stop', taskId \
         'task_1']",
    );
}

#[tokio::test]
async fn support_hands_off_and_refunds_once_approved() {
    let finished = run(
        &Scenario::embedded().await,
        "support",
        &["triage", "I was charged twice."],
        "y\n",
    )
    .await;
    assert_contains(&finished.stderr, "hands off to billing");
    assert_contains(
        &finished.stdout,
        r#"Refunded {"charge":"ch_102","amount":49}"#,
    );
}

#[tokio::test]
async fn remote_joins_two_servers() {
    let mut operations = Scenario::embedded().await;
    let mut desk = Scenario::embedded().await;
    for server in [&mut operations, &mut desk] {
        server.set_env("OPERATIONS_KEY", "example");
    }
    operations.set_env(
        "RETINUE_CONFIG",
        format!("{EXAMPLES}/remote/operations.yaml"),
    );
    let config = copy_example(
        &desk,
        "remote",
        "http://127.0.0.1:7701",
        &operations.start().await,
    );
    desk.set_env("RETINUE_CONFIG", config);
    let server = desk.start().await;
    let finished = desk
        .cli(&["run", "--server", &server, "lead", "Ship 2.4.0."], "y\n")
        .await;
    assert_contains(
        &finished.stdout,
        "Version 2.4.0: Deployed.\n\n[remote sub-agent 'operator'",
    );
}

/// A copy of an example with one address changed, since tests own no fixed port. Returns its
/// configuration's path.
fn copy_example(s: &Scenario, example: &str, from: &str, to: &str) -> String {
    let source = Path::new(EXAMPLES).join(example);
    let copy = s.folder.path().join("example.yaml");
    fs::copy(
        source.join("script.yaml"),
        s.folder.path().join("script.yaml"),
    )
    .unwrap();
    fs::write(
        &copy,
        fs::read_to_string(source.join("retinue.yaml"))
            .unwrap()
            .replace(from, to),
    )
    .unwrap();
    copy.display().to_string()
}
