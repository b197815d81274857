//! Sandboxed commands that work in the workspace.

use crate::{
    support::*,
    workspace::{error_codes, obedient, read, step, write},
};

scenarios![
    #[ignore = "needs bubblewrap"]
    a_commands_changes_are_kept_with_its_result,
    #[ignore = "needs bubblewrap"]
    a_command_that_another_writer_overtakes_keeps_nothing,
    #[ignore = "needs bubblewrap"]
    a_full_workspace_refuses_more_and_loses_nothing,
];

fn shell(s: &mut Scenario, name: &str, script: &str) {
    s.config["tools"][name] =
        json!({ "command": { "run": ["sh", "-c", script], "sandbox": true } });
}

fn run(name: &str) -> Value {
    call(name, json!({}))
}

async fn a_commands_changes_are_kept_with_its_result(mut s: Scenario) {
    let outside = s.folder.path().join("retinue.yaml");
    let build = format!(
        "mv a b; mkdir d; echo 'echo ran' > d/x; chmod 700 d/x; chmod 0 d; mkfifo pipe;
         ln -s {} link; echo failing; exit 1",
        outside.display()
    );
    shell(&mut s, "build", &build);
    shell(&mut s, "look", "d/x; cat given.txt; touch looked");
    s.config["tools"]["look"]["read_only"] = true.into();
    s.config["tools"]["look"]["command"]["read"] = json!(["given.txt"]);
    s.config["tools"]["look"]["command"]["workspace"] = true.into();
    std::fs::write(s.folder.path().join("given.txt"), "given").unwrap();
    shell(&mut s, "stall", "touch half; sleep 60");
    s.config["tools"]["stall"]["timeout"] = "500ms".into();
    shell(&mut s, "keyed", "ls");
    s.config["tools"]["keyed"]["command"]["env"] = json!(["TOKEN"]);
    shell(&mut s, "trusted", "ls");
    s.config["tools"]["trusted"]["command"]["read"] = json!(["given.txt"]);
    let names = ["build", "look", "stall", "keyed", "trusted"];
    obedient(&mut s, "lead", json!({ "tools": names }));

    let mut wanted = vec![write("a", "moved")];
    wanted.extend(names.map(run));
    let done = step(&mut s, "s", json!(wanted)).await;
    let results = s.last("lead").results;
    assert!(
        results[1].contains("failing")
            && results[1].contains("link")
            && results[1].contains("pipe")
    );
    assert_eq!([&results[2], &results[4]], ["ran\ngiven", ""]);
    assert_eq!(results[5], "given.txt\n");
    assert_eq!(
        error_codes(&mut s, &done).await,
        json!(["TOOL_FAILED", "TOOL_TIMEOUT"])
    );
    assert_eq!(
        s.workspace(&done).await,
        json!({ "b": "moved", "d/x": "echo ran\n" })
    );
}

async fn a_command_that_another_writer_overtakes_keeps_nothing(mut s: Scenario) {
    let signals = s.folder.path().join("signals");
    std::fs::create_dir(&signals).unwrap();
    let temporary = s.folder.path().join("tmp");
    std::fs::create_dir(&temporary).unwrap();
    s.set_env("TMPDIR", temporary.display());
    shell(
        &mut s,
        "slow",
        "echo x | tee shared other; until [ -e signals/go ]; do sleep 0.05; done",
    );
    s.config["tools"]["slow"]["command"]["read"] = json!(["signals"]);
    s.config["tools"]["slow"]["command"]["workspace"] = true.into();
    obedient(&mut s, "runner", json!({ "tools": ["slow"] }));
    let has_begun = Gate::default();
    let replies = [
        has_begun.then(calls([write("shared", "mine")])),
        say("done"),
    ];
    s.agent("writer", json!({ "workspace": true }), steps(replies));
    obedient(&mut s, "lead", json!({ "subagents": ["runner", "writer"] }));
    let wanted = [
        task("runner", &json!([[run("slow")]]).to_string()),
        task("writer", "go"),
    ];
    let run_id = s.start_run(&json!([wanted]).to_string()).await;
    until("the command to write", async || {
        let copy = std::fs::read_dir(&temporary).unwrap().next()?.unwrap();
        copy.path().join("files/other").exists().then_some(())
    })
    .await;
    has_begun.open();
    s.until_asked("writer", 2).await;
    std::fs::write(signals.join("go"), "").unwrap();

    let done = s.finished(&run_id).await;
    assert_eq!(
        error_codes(&mut s, &done).await,
        json!(["WORKSPACE_CONFLICT"])
    );
    assert_eq!(s.workspace(&done).await, json!({ "shared": "mine" }));
    until("the copy to go", async || {
        std::fs::read_dir(&temporary)
            .unwrap()
            .next()
            .is_none()
            .then_some(())
    })
    .await;
}

async fn a_full_workspace_refuses_more_and_loses_nothing(mut s: Scenario) {
    shell(&mut s, "fill", "seq 9999 | xargs touch");
    shell(&mut s, "large", "rm kept; truncate -s 33M large");
    shell(&mut s, "flood", "rm kept; truncate -s 2G flood; sleep 60");
    obedient(
        &mut s,
        "lead",
        json!({ "tools": ["fill", "large", "flood"] }),
    );
    let wanted = json!([write("kept", "x"), run("large"), run("flood"), run("fill")]);
    let first = step(&mut s, "s", wanted).await;
    assert_eq!(
        error_codes(&mut s, &first).await,
        json!(vec!["QUOTA_EXCEEDED"; 2])
    );

    s.rpc(
        "SessionService/ForkSession",
        json!({ "sessionId": "s", "newSessionId": "copy" }),
    )
    .await;
    for session in ["s", "copy"] {
        let delete = call("delete_file", json!({ "path": "kept" }));
        let wanted = json!([write("more", "x"), read("kept"), delete, write("more", "x")]);
        let later = step(&mut s, session, wanted).await;
        assert_eq!(error_codes(&mut s, &later).await, json!(["QUOTA_EXCEEDED"]));
        assert_contains(&s.last("lead").results[0], "10000 files");
    }
}
