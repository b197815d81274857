//! Conversations that callers write: imported messages, forks, and the tools that a start brings.

use crate::{
    support::*,
    workspace::{obedient, step, write},
};

scenarios![
    a_session_starts_from_given_messages,
    a_fork_goes_its_own_way_from_any_message,
    a_fork_has_files_a_workspace_and_notes_of_its_own,
    a_start_brings_tools_where_its_agent_allows_that,
];

fn echo(s: &mut Scenario, options: Value) {
    s.agent("lead", options, |asked| say(asked.users.join("+")));
}

fn said(role: &str, content: &str) -> Value {
    json!({ "role": format!("ROLE_{role}"), "content": content })
}

fn asks(id: &str, arguments: &str) -> Value {
    let call = json!({ "id": id, "name": "look_up", "argumentsJson": arguments });
    json!({ "role": "ROLE_ASSISTANT", "toolCalls": [call] })
}

fn result(id: &str) -> Value {
    json!({ "role": "ROLE_TOOL", "toolCallId": id, "content": "found" })
}

async fn messages(s: &mut Scenario, session: &str) -> Vec<Value> {
    let listed = s
        .rpc(
            "SessionService/ListMessages",
            json!({ "sessionId": session }),
        )
        .await;
    items(&listed["messages"]).to_vec()
}

async fn fork(s: &mut Scenario, from: &str, to: &str, before: &Value) -> Reply {
    let request = json!({ "sessionId": from, "newSessionId": to, "beforeRunId": before });
    s.try_rpc("SessionService/ForkSession", request).await
}

async fn a_session_starts_from_given_messages(mut s: Scenario) {
    echo(&mut s, json!({}));
    let mut first = said("USER", "old");
    first["createdAt"] = "2020-02-03T04:05:06Z".into();
    first["files"] = json!([inline("a.txt", "attached")]);
    let mut found = result("c 1");
    found["createdAt"] = "2020-02-03T04:05:09Z".into();
    let history = json!([first, asks("c 1", "{}"), found, said("ASSISTANT", "older")]);
    let start = json!({ "sessionId": "s", "history": history, "requestId": "r" });
    let run = s.run("new", start.clone()).await;
    assert_eq!(s.run("new", start).await["id"], run["id"]);
    let asked = s.last("lead");
    assert_eq!(
        pluck(&asked.messages, "role"),
        json!(["user", "assistant", "tool", "assistant", "user"])
    );
    assert_contains(&asked.users[0], "\nattached\n");
    let events = s.events(text(&run["id"])).await;
    assert_eq!(pluck(&events, "number"), json!([1, 2, 3, 4, 5]));

    let listed = messages(&mut s, "s").await;
    assert_eq!(listed[2]["createdAt"], "2020-02-03T04:05:09Z");
    assert_eq!(listed[0]["createdAt"], "2020-02-03T04:05:06Z");
    assert_eq!(listed[2]["toolCallId"], "c 1");
    assert_eq!(
        pluck(&listed, "runId"),
        json!([null, null, null, null, run["id"], run["id"]])
    );
    let ids: std::collections::HashSet<_> =
        listed.iter().map(|message| text(&message["id"])).collect();
    assert_eq!(ids.len(), 6);
    s.crash();
    s.run("newer", json!({ "sessionId": "s" })).await;
    assert_eq!(messages(&mut s, "s").await[..6], listed);
    fork(&mut s, "s", "again", &run["id"]).await;
    assert_eq!(messages(&mut s, "again").await, listed[..4]);

    let again = json!({ "agent": "lead", "input": "go", "sessionId": "s", "history": history });
    let refused = s.try_rpc("RunService/Run", again).await;
    assert_contains(
        &refused.assert_refused(400, "INVALID_ARGUMENT").body,
        "has begun already",
    );
}

#[tokio::test]
async fn a_broken_history_names_its_fault_and_stores_nothing() {
    let mut s = Scenario::embedded().await;
    echo(&mut s, json!({}));
    for (history, cause) in [
        (
            json!([{ "content": "who?" }]),
            "`history[0]` needs a `role`",
        ),
        (json!([said("USER", " ")]), "`history[0]` is empty"),
        (
            json!([said("USER", "a"), result("c")]),
            "`history[1]` is a result",
        ),
        (
            json!([asks("c", "{}"), said("USER", "a"), result("c")]),
            "`history[1]` comes before the result of call c",
        ),
        (
            json!([asks("c", "{}")]),
            "the end of `history` comes before",
        ),
        (json!([asks("c", "[]"), result("c")]), "not a JSON object"),
        (
            json!([asks("c", ""), result("c"), asks("c", "")]),
            "a second call with the id c",
        ),
    ] {
        let start = json!({ "agent": "lead", "input": "go", "sessionId": "s", "history": history });
        let refused = s.try_rpc("RunService/Run", start).await;
        assert_contains(&refused.assert_refused(400, "INVALID_ARGUMENT").body, cause);
    }
    assert_eq!(s.rpc("RunService/ListRuns", json!({})).await, json!({}));
}

#[tokio::test]
async fn guardrails_see_an_imported_history_before_the_model_does() {
    let mut s = Scenario::embedded().await;
    let mask = json!({ "on": "input", "regex": "4111", "replace": "####" });
    echo(&mut s, json!({ "guardrails": [mask] }));
    let history = json!([said("USER", "card 4111"), said("ASSISTANT", "4111?")]);
    let run = s.run("go", json!({ "history": history })).await;
    assert_eq!(run["text"], "card ####+go");
    assert!(!s.last("lead").hit.body.to_string().contains("4111"));
}

#[tokio::test]
async fn guardrails_mask_and_block_text_files_like_messages() {
    let mut s = Scenario::embedded().await;
    let ops = Extension::start(
        |_, request| json!({ "rewrite": text(&request["text"]).replace("pin", "***") }),
    );
    s.config["extensions"]["ops"]["url"] = ops.url.as_str().into();
    let guardrails = json!([
        { "on": "input", "regex": "4111", "replace": "####" },
        { "on": "input", "regex": "forbidden" },
        { "on": "input", "extension": "ops/mask" },
        { "on": "input", "max_length": 5 },
    ]);
    obedient(&mut s, "lead", json!({ "guardrails": guardrails }));
    let mut history = json!([said("USER", "old"), said("USER", "bad")]);
    history[0]["files"] = json!([inline("old.txt", "old 4111")]);
    history[1]["files"] = json!([inline("bad.txt", "forbidden")]);
    let files = [
        inline("new.txt", "new 4111 pin"),
        inline("clean.txt", "clean words"),
    ];
    let start = json!({ "sessionId": "s", "history": history, "files": files });
    let run = s.run("go", start).await;
    let sent = s.last("lead").hit.body.to_string();
    for shown in [
        "old ####",
        "new #### ***",
        "clean words",
        "blocked by a guardrail",
    ] {
        assert_contains(&sent, shown);
    }
    assert!(!sent.contains("4111 ") && !sent.contains(" 4111") && !sent.contains("forbidden"));
    let mut in_workspace = Vec::new();
    for file in s
        .files_of(&run)
        .await
        .iter()
        .filter(|file| file["path"].is_string())
    {
        let route = format!(
            "/runs/{}/workspace/{}",
            text(&run["id"]),
            text(&file["path"])
        );
        in_workspace.push(String::from_utf8(s.download(&route).await.1).unwrap());
    }
    in_workspace.sort();
    assert_eq!(in_workspace, ["clean words", "new #### ***", "old ####"]);

    s.crash();
    let start = json!({ "sessionId": "s", "files": [inline("b.txt", "so forbidden")] });
    let blocked = s.run("go", start).await;
    assert_contains(&blocked["error"]["message"], "blocked the file `b.txt`");
    s.run("again", json!({ "sessionId": "s" })).await;
    let sent = s.last("lead").hit.body.to_string();
    assert_contains(&sent, "new #### ***");
    assert!(!sent.contains("forbidden"));
}

async fn a_fork_goes_its_own_way_from_any_message(mut s: Scenario) {
    s.tool("pay", json!({ "needs_approval": "always" }));
    s.agent("lead", json!({ "tools": ["pay"] }), |asked| {
        match asked.input() {
            "pay" => calls([call("pay", json!({}))]),
            _ => say(asked.users.join("+")),
        }
    });
    let labels = json!({ "sessionId": "s", "user": "ann", "metadata": { "plan": "gold" } });
    let mut runs = Vec::new();
    for input in ["one", "two", "three"] {
        runs.push(s.run(input, labels.clone()).await["id"].take());
    }
    let whole = fork(&mut s, "s", "whole", &Value::Null).await.json;
    assert_eq!(fork(&mut s, "s", "whole", &Value::Null).await.json, whole);
    assert_eq!(
        [
            &whole["session"]["user"],
            &whole["session"]["metadata"]["plan"]
        ],
        ["ann", "gold"]
    );
    assert_eq!(messages(&mut s, "whole").await, messages(&mut s, "s").await);
    assert_eq!(
        s.finished(text(&whole["session"]["lastRunId"])).await["forkedFrom"],
        "s"
    );
    fork(&mut s, "s", "whole", &runs[1])
        .await
        .assert_refused(409, "SESSION_EXISTS");
    fork(&mut s, "s", "s", &Value::Null)
        .await
        .assert_refused(409, "SESSION_EXISTS");
    fork(&mut s, "none", "x", &Value::Null)
        .await
        .assert_refused(404, "SESSION_NOT_FOUND");

    let paused = s.run("pay", labels).await;
    fork(&mut s, "s", "x", &Value::Null)
        .await
        .assert_refused(409, "SESSION_BUSY");
    fork(&mut s, "whole", "x", &paused["id"])
        .await
        .assert_refused(404, "RUN_NOT_FOUND");
    fork(&mut s, "s", "unpaid", &paused["id"]).await;
    fork(&mut s, "s", "blank", &runs[0]).await;
    s.rpc("SessionService/DeleteSession", json!({ "sessionId": "s" }))
        .await;
    fork(&mut s, "whole", "edited", &runs[1]).await;
    for (session, answer) in [
        ("whole", "one+two+three+next"),
        ("unpaid", "one+two+three+next"),
        ("edited", "one+next"),
        ("blank", "next"),
    ] {
        assert_eq!(
            s.run("next", json!({ "sessionId": session })).await["text"],
            answer
        );
    }
    s.rpc("UserService/DeleteUser", json!({ "user": "ann" }))
        .await;
    s.crash();
    assert_eq!(s.read_number("SELECT count(*) FROM log").await, 0);
}

async fn a_fork_has_files_a_workspace_and_notes_of_its_own(mut s: Scenario) {
    s.agent("helper", json!({}), |_| say("helped"));
    let options = json!({ "memory": { "notes": { "scope": "session" } }, "subagents": ["helper"] });
    obedient(&mut s, "lead", options);
    let remember = |text: &str| call("remember_notes", json!({ "text": text }));
    step(
        &mut s,
        "s",
        json!([write("a", "1"), remember("early"), task("helper", "go")]),
    )
    .await;
    let second = step(
        &mut s,
        "s",
        json!([
            write("a", "2"),
            write("b", "2"),
            remember("late"),
            remember("early")
        ]),
    )
    .await;
    let with_file = json!({ "sessionId": "s", "files": [inline("c.pdf", pdf("c"))] });

    let third = s.run("last", with_file).await;
    let file = format!("/files/{}", text(&s.files_of(&third).await[0]["id"]));
    fork(&mut s, "s", "early", &second["id"]).await;
    fork(&mut s, "s", "whole", &Value::Null).await;

    let resume = task_with("helper", "go", json!({ "taskId": "task_1" }));
    let run = step(&mut s, "early", json!([write("a", "forked"), resume])).await;
    let asked = s.last("lead");
    assert!(asked.system.contains("early") && !asked.system.contains("late"));
    assert_eq!(asked.result(1)["code"], "SUBAGENT_TASK_NOT_FOUND");
    assert_eq!(s.workspace(&run).await, json!({ "a": "forked" }));
    assert_eq!(s.workspace(&third).await["a"], "2");
    for (session, status) in [("s", 200), ("whole", 404)] {
        s.rpc(
            "SessionService/DeleteSession",
            json!({ "sessionId": session }),
        )
        .await;
        assert_eq!(s.download(&file).await.0, status);
    }
    assert_eq!(s.workspace(&run).await, json!({ "a": "forked" }));
}

#[tokio::test]
async fn a_copy_of_an_earlier_session_with_the_same_id_is_no_repeat() {
    let mut s = Scenario::embedded().await;
    echo(&mut s, json!({}));
    s.run("first", json!({ "sessionId": "s" })).await;
    assert_eq!(fork(&mut s, "s", "copy", &Value::Null).await.status, 200);
    s.rpc("SessionService/DeleteSession", json!({ "sessionId": "s" }))
        .await;
    s.run("other", json!({ "sessionId": "s" })).await;
    fork(&mut s, "s", "copy", &Value::Null)
        .await
        .assert_refused(409, "SESSION_EXISTS");
}

async fn a_start_brings_tools_where_its_agent_allows_that(mut s: Scenario) {
    s.tool("own", json!({}));
    s.agent("closed", json!({}), |_| say("no"));
    s.agent(
        "lead",
        json!({ "caller_tools": true, "tools": ["own"] }),
        |asked| match asked.step {
            0 => calls([
                call("pick", json!({ "colour": 1 })),
                call("pick", json!({ "colour": "red" })),
            ]),
            _ => say(asked.results[1].clone()),
        },
    );
    let schema = json!({ "properties": { "colour": { "type": "string" } } }).to_string();
    let tools = json!([{ "name": "pick", "description": "Picks", "inputSchemaJson": schema }]);
    let paused = s
        .run("go", json!({ "sessionId": "s", "callerTools": tools }))
        .await;
    assert_eq!(
        pluck(items(&paused["pendingApprovals"]), "kind"),
        json!(["APPROVAL_KIND_CALLER"])
    );
    let target = json!({ "runId": paused["id"] });
    s.rpc("RunService/CancelRun", target.clone()).await;
    let retry = s.rpc("RunService/RetryRun", target).await["run"]["id"].take();
    s.crash();
    let decision = json!({ "approvalId": s.next_approval().await["id"], "result": "picked" });
    s.rpc("ApprovalService/DecideApproval", decision).await;
    assert_eq!(s.finished(text(&retry)).await["text"], "picked");
    s.run("go", json!({ "sessionId": "s" })).await;
    assert_eq!(s.last("lead").tools, ["own"]);

    for (agent, tools, cause) in [
        ("closed", tools, "caller_tools: true"),
        ("lead", json!([{ "name": "own" }]), "another name"),
        ("lead", json!([{ "name": "a b" }]), "needs a `name`"),
        (
            "lead",
            json!([{ "name": "a", "inputSchemaJson": "{" }]),
            "not JSON",
        ),
    ] {
        let start = json!({ "agent": agent, "input": "go", "callerTools": tools });
        let refused = s.try_rpc("RunService/Run", start).await;
        assert_contains(&refused.assert_refused(400, "INVALID_ARGUMENT").body, cause);
    }
}

#[tokio::test]
async fn the_command_line_takes_what_it_prints_as_a_history_and_forks() {
    let mut s = Scenario::embedded().await;
    echo(&mut s, json!({}));
    let file = s.folder.path().join("history.json");
    let typed = concat!(
        "\u{feff}[{\"role\": \"user\", \"content\": \"a\"},\r\n",
        "{\"role\": \"assistant\", \"content\": \"-\"}]"
    );
    std::fs::write(&file, typed).unwrap();
    s.cli(
        &["run", "lead", "b", "--session=s", "--history=history.json"],
        "",
    )
    .await;
    assert_eq!(
        s.cli(&["sessions", "fork", "s", "copy"], "").await.stdout,
        "copy\n"
    );
    std::fs::write(
        &file,
        s.cli(&["sessions", "show", "copy", "--json"], "")
            .await
            .stdout,
    )
    .unwrap();
    assert_eq!(
        s.cli(&["run", "lead", "c", "--history=history.json"], "")
            .await
            .stdout,
        "a+b+c\n"
    );
}
