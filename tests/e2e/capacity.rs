//! A process takes only the tasks that it has memory and open files for.

use crate::support::*;

/// Starts a run of `width` sub-agents, and returns how many are at work once the server says
/// `warning`. All must finish in the end.
async fn at_work_when_it_says(
    s: &mut Scenario,
    launcher: &[String],
    width: usize,
    warning: &str,
) -> usize {
    let gate = Gate::default();
    s.agent("a", json!({}), steps([gate.then(say("ok"))]));
    let lead = steps([calls(vec![task("a", "x"); width]), say("done")]);
    s.agent("lead", json!({ "subagents": ["a"] }), lead);
    s.command(&[]);
    let mut command = command_under(launcher, s.folder.path(), &s.env);
    command.args(["serve", "--listen", "127.0.0.1:0"]);
    let log = s.folder.path().join("server.log");
    s.servers.push(Server::start(command, "", log).await);

    let id = s.start_run("go").await;
    until("the warning", async || {
        s.servers[0].log().contains(warning).then_some(())
    })
    .await;
    let at_work = s.asked("a").len();
    gate.open();
    assert_eq!(
        s.finished(&id).await["usage"]["delegated"]["modelCalls"],
        width
    );
    at_work
}

#[tokio::test]
async fn claims_stop_at_the_limit_on_open_files() {
    let mut s = Scenario::embedded().await;
    let launcher = ["sh", "-c", r#"ulimit -n 128 && exec "$0" "$@""#].map(str::to_owned);
    let at_work = at_work_when_it_says(&mut s, &launcher, 300, "only 128 files may be open").await;
    assert!(at_work <= 48, "{at_work}");
}

#[tokio::test]
async fn claims_stop_at_the_limit_on_memory() {
    let mut s = Scenario::embedded().await;
    s.set_env("RETINUE_MAX_MEMORY_MIB", 1);
    let at_work = at_work_when_it_says(&mut s, &[], 20, "of 1 MiB of memory are in use").await;
    assert!(at_work <= 4, "{at_work}");
}
