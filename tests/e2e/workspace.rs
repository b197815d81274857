//! The files that a session's agents share, through the built-in tools.

use crate::support::*;

scenarios![
    a_sessions_files_outlast_its_processes_and_go_with_it,
    parallel_writers_never_overwrite_each_other_unseen,
    parallel_edits_of_one_file_are_all_kept,
    a_bad_call_names_its_cause_and_changes_nothing,
    a_result_that_is_too_long_can_be_read_on,
];

pub fn write(path: &str, content: &str) -> Value {
    call("write_file", json!({ "path": path, "content": content }))
}

pub fn read(path: &str) -> Value {
    call("read_file", json!({ "path": path }))
}

fn edit(path: &str, old: &str, new: &str) -> Value {
    call(
        "edit_file",
        json!({ "path": path, "old_text": old, "new_text": new }),
    )
}

/// An agent whose message is JSON: for each step, the calls that it makes.
pub fn obedient(s: &mut Scenario, name: &str, mut options: Value) {
    options["workspace"] = true.into();
    s.agent(name, options, |asked| {
        let planned: Value = serde_json::from_str(asked.input()).unwrap_or(Value::Null);
        match planned[asked.step].as_array() {
            Some(wanted) => calls(wanted.clone()),
            None => say("done"),
        }
    });
}

/// Has the lead make calls in one step of a session.
pub async fn step(s: &mut Scenario, session: &str, wanted: Value) -> Value {
    let run = s
        .run(
            &json!([wanted]).to_string(),
            json!({ "sessionId": session }),
        )
        .await;
    assert_eq!(run["text"], "done", "{run}");
    run
}

pub async fn error_codes(s: &mut Scenario, run: &Value) -> Value {
    let events = s.events(text(&run["id"])).await;
    let errors = events.iter().map(|event| &event["toolError"]["error"]);
    pluck(errors.filter(|error| !error.is_null()), "code")
}

async fn a_sessions_files_outlast_its_processes_and_go_with_it(mut s: Scenario) {
    obedient(&mut s, "lead", json!({}));
    let wanted = json!([
        write("./notes//plan.md", "one\ntwo\n"),
        edit("notes/plan.md", "two", "zwölf"),
        write("empty", ""),
        write("notes.txt", "confidential"),
        call("search_files", json!({ "pattern": "^z", "path": null })),
        call("list_files", json!({ "path": "notes" })),
    ]);
    let first = step(&mut s, "s", wanted).await;
    assert_eq!(
        s.last("lead").results[4..],
        ["notes/plan.md:2: zwölf", "notes/plan.md (11 bytes)"]
    );
    s.crash();

    let wanted = json!([
        read("notes/plan.md"),
        write("empty", "full"),
        call("delete_file", json!({ "path": "notes.txt" }))
    ]);
    let second = step(&mut s, "s", wanted).await;
    assert_eq!(s.last("lead").results[0], "one\nzwölf\n");
    assert_eq!(
        s.workspace(&second).await,
        json!({ "empty": "full", "notes/plan.md": "one\nzwölf\n" })
    );
    let then = s.workspace(&first).await;
    assert_eq!([&then["empty"], &then["notes.txt"]], ["", "confidential"]);
    let other = step(&mut s, "other", json!([read("empty")])).await;
    assert_eq!(error_codes(&mut s, &other).await, json!(["FILE_NOT_FOUND"]));

    s.rpc("SessionService/DeleteSession", json!({ "sessionId": "s" }))
        .await;
    s.crash();
    assert_eq!(s.read_number("SELECT count(*) FROM files").await, 0);
}

async fn parallel_writers_never_overwrite_each_other_unseen(mut s: Scenario) {
    let all_have_read = Gate::default();
    let gate = all_have_read.clone();
    s.agent(
        "writer",
        json!({ "workspace": true }),
        move |asked| match asked.step {
            0 => calls([read("old")]),
            1 => gate.then(calls([
                write("old", asked.input()),
                write("new", asked.input()),
            ])),
            _ => say(asked.results.concat()),
        },
    );
    obedient(&mut s, "lead", json!({ "subagents": ["writer"] }));
    let mut wanted = vec![write("old", "first")];
    wanted.extend((0..6).map(|number| task("writer", &format!("w{number}"))));
    let run_id = s.start_run(&json!([wanted]).to_string()).await;
    s.until_asked("writer", 12).await;
    all_have_read.open();

    let run = s.finished(&run_id).await;
    assert_eq!(
        error_codes(&mut s, &run).await,
        json!(vec!["WORKSPACE_CONFLICT"; 10])
    );
    let files = s.workspace(&run).await;
    for path in ["old", "new"] {
        let has_won = |asked: &&Asked| asked.results.concat().contains(&format!("Wrote {path}"));
        let asked = s.asked("writer");
        assert_eq!(files[path], asked.iter().find(has_won).unwrap().input());
    }
    let session = s.session.clone();
    let blind = step(
        &mut s,
        &session,
        json!([write("old", "x"), write("new", "x")]),
    )
    .await;
    assert_contains(&s.last("lead").results[0], "has changed since you read it");
    assert_contains(&s.last("lead").results[1], "you have not read it");
    assert_eq!(s.workspace(&blind).await, files);

    // What a step reads, the model sees only afterwards.
    step(&mut s, &session, json!([read("old"), write("old", "x")])).await;
    assert_contains(&s.last("lead").results[1], "has changed since you read it");
    let informed = step(&mut s, &session, json!([write("old", "x")])).await;
    assert_eq!(s.workspace(&informed).await["old"], "x");
}

async fn parallel_edits_of_one_file_are_all_kept(mut s: Scenario) {
    obedient(&mut s, "editor", json!({}));
    obedient(&mut s, "lead", json!({ "subagents": ["editor"] }));
    if s.mesh {
        s.add("store").await;
        for role in [
            "store",
            "approvals",
            "orchestrator",
            "worker",
            "worker",
            "gateway",
        ] {
            s.add(role).await;
        }
    }
    let mut wanted = vec![write("list", "end")];
    let append = json!([[edit("list", "end", "x end")]]).to_string();
    wanted.extend(vec![task("editor", &append); 12]);
    let run = step(&mut s, "s", json!(wanted)).await;
    assert_eq!(s.workspace(&run).await["list"], "x ".repeat(12) + "end");
}

async fn a_bad_call_names_its_cause_and_changes_nothing(mut s: Scenario) {
    obedient(&mut s, "lead", json!({}));
    step(&mut s, "s", json!([write("a/b", "x x")])).await;
    let (wanted, causes): (Vec<_>, Vec<_>) = [
        (write("../out", "x"), "leaves the workspace"),
        (read("/etc/passwd"), "leaves the workspace"),
        (write("a", "x"), "is a folder"),
        (write("a/b/c", "x"), "both a file and the folder"),
        (edit("a/b", "x", "y"), "2 times"),
        (
            call("search_files", json!({ "pattern": "(" })),
            "pattern is not valid",
        ),
    ]
    .into_iter()
    .unzip();
    let run = step(&mut s, "s", json!(wanted)).await;
    for (result, cause) in s.last("lead").results.iter().zip(causes) {
        assert_contains(result, cause);
        assert_contains(result, "TOOL_ARGUMENTS_INVALID");
    }
    assert_eq!(s.workspace(&run).await, json!({ "a/b": "x x" }));

    let plan = json!({ "sessionId": "s", "permissionMode": "PERMISSION_MODE_PLAN" });
    let run = s
        .run(&json!([[read("a/b"), write("a/b", "y")]]).to_string(), plan)
        .await;
    assert_eq!(error_codes(&mut s, &run).await, json!(["TOOL_DENIED"]));
}

async fn a_result_that_is_too_long_can_be_read_on(mut s: Scenario) {
    let long: String = (1..=400).map(|number| format!("row {number}\n")).collect();
    let result = Answer::plain(&long);
    s.tool_with("dump", json!({}), move |_| result.clone());
    let answer = long.clone();
    s.agent("helper", json!({}), move |_| say(&answer));
    let options = json!({
        "workspace": true, "tools": ["dump"], "subagents": ["helper"], "max_result_chars": 500,
    });
    s.agent("lead", options, |asked| match asked.step {
        0 => calls([task_with("helper", "go", json!({ "background": true }))]),
        1 => calls([
            call("dump", json!({})),
            call("agent_await", json!({ "taskId": "task_1" })),
        ]),
        2 => calls(asked.results.iter().map(|result| {
            assert!(!result.contains("row 200"));
            let path = result
                .split_once(", at ")
                .unwrap()
                .1
                .split_once(". ")
                .unwrap()
                .0;
            call(
                "read_file",
                json!({ "path": path, "line": 200, "lines": 1 }),
            )
        })),
        _ => say(asked
            .results
            .iter()
            .map(|result| &result[..8])
            .collect::<String>()),
    });
    assert_eq!(s.run("go", json!({})).await["text"], "row 200\nrow 200\n");
}
