//! Files that tools and sub-agents give, and the files that come with skills.

use std::fs;

use crate::support::*;

scenarios![a_file_travels_from_a_sub_agents_tool_to_the_caller];

fn shown(s: &Scenario, agent: &str) -> String {
    s.last(agent).hit.body.to_string()
}

async fn a_file_travels_from_a_sub_agents_tool_to_the_caller(mut s: Scenario) {
    s.tool_with("print", json!({}), |hit| Answer {
        headers: match hit.body["draft"] == true {
            true => Vec::new(),
            false => vec![(
                "content-disposition",
                "attachment; filename=\"../bill.pdf\"",
            )],
        },
        ..Answer::plain(format!("%PDF-{}", hit.body))
    });
    let printing = calls([
        call("print", json!({ "draft": true })),
        call("print", json!({})),
    ]);
    s.agent(
        "clerk",
        json!({ "tools": ["print"] }),
        in_turn([printing, say("See bill.pdf.")]),
    );
    let background = task_with("clerk", "print", json!({ "background": true }));
    let replies = [
        calls([background]),
        calls([call("agent_await", json!({ "taskId": "task_1" }))]),
        say("Here is bill.pdf"),
    ];
    s.agent("lead", json!({ "subagents": ["clerk"] }), in_turn(replies));

    let run = s.run("go", json!({})).await;
    assert_eq!(shown(&s, "clerk").matches("file_data").count(), 2);
    assert_eq!(shown(&s, "lead").matches("file_data").count(), 1);
    assert_eq!(pluck(items(&run["files"]), "name"), json!(["bill.pdf"]));
    let route = format!("/files/{}", text(&run["files"][0]["id"]));
    assert_eq!(s.download(&route).await, (200, b"%PDF-{}".into()));
}

#[tokio::test]
async fn an_extensions_files_reach_the_model_unless_a_hook_or_a_secret_forbids() {
    let mut s = Scenario::embedded().await;
    let ops = Extension::start(|rpc, request| match rpc {
        "call_tool" => {
            let name = request["name"].as_str().unwrap();
            json!({ "result": "made", "files": [inline(name, picture(name))] })
        }
        "after_tool" if request["files"][0]["name"] == "hidden" => json!({ "result": "withheld" }),
        _ => Value::Null,
    });
    s.config["extensions"]["ops"]["url"] = ops.url.as_str().into();
    s.set_env("TOKEN", "hunter2hunter2");
    s.config["tools"] = json!({
        "open": { "extension": "ops/open" },
        "hidden": { "extension": "ops/hidden" },
        "leak": { "command": { "run": ["sh", "-c", "echo %PDF-$TOKEN"], "env": ["TOKEN"] } },
    });
    let names = ["open", "hidden", "leak"];
    let options = json!({ "tools": names, "hooks": { "after_tool": "ops/check" } });
    s.agent(
        "lead",
        options,
        in_turn([calls(names.map(|name| call(name, json!({})))), say("ok")]),
    );

    let run = s.run("go", json!({})).await;
    let shown = shown(&s, "lead");
    assert!(
        shown.contains(&base64(picture("open"))) && !shown.contains(&base64(picture("hidden")))
    );
    assert_contains(shown, "holds one of the tool's secrets");
    assert_eq!(pluck(&s.files_of(&run).await, "name"), json!(["open"]));
}

#[tokio::test]
async fn a_text_file_from_another_agent_is_masked_for_the_model_and_the_reviewer() {
    let mut s = Scenario::embedded().await;
    let ops = Extension::start(|_, request| {
        let contents = format!("card 4111 {}", text(&request["context"]["agent"]));
        json!({ "result": "made", "files": [inline("r.txt", contents)] })
    });
    s.config["extensions"]["ops"]["url"] = ops.url.as_str().into();
    s.config["tools"]["report"] = json!({ "extension": "ops/report" });
    s.tool("pay", json!({ "needs_approval": "always" }));
    let report = || calls([call("report", json!({}))]);
    s.agent(
        "clerk",
        json!({ "tools": ["report"] }),
        in_turn([report(), say("See r.txt")]),
    );
    let transfer = calls([call("transfer_to_guarded", json!({}))]);
    let options = json!({ "tools": ["report"], "handoffs": ["guarded"] });
    s.agent("lead", options, in_turn([report(), transfer]));
    let mask = json!({ "on": "input", "regex": "4111", "replace": "####" });
    let options = json!({ "tools": ["pay"], "subagents": ["clerk"], "guardrails": [mask] });
    let replies = [
        calls([task("clerk", "go")]),
        calls([call("pay", json!({}))]),
    ];
    s.agent("guarded", options, in_turn(replies));
    s.key("shop", json!({}));
    s.key("reviewer", json!({ "scopes": ["approve"] }));

    let run = s.call_as("shop").run("go", json!({})).await;
    let shown = shown(&s, "guarded");
    assert_eq!(shown.matches("card ####").count(), 2);
    let mut readable = Vec::new();
    for file in s.call_as("reviewer").files_of(&run).await {
        let route = format!("/runs/{}/files/{}", text(&run["id"]), text(&file["id"]));
        readable.push(s.download(&route).await.1[..9].to_vec());
    }
    readable.sort();
    // The clerk has no guardrails, so its own result stays as it was.
    assert_eq!(readable, [b"card ####", b"card ####", b"card 4111"]);
}

#[tokio::test]
async fn an_mcp_servers_picture_reaches_the_model() {
    let mut s = Scenario::embedded().await;
    crate::mcp_servers::lead_with_program(&mut s, json!({}));
    let replies = in_turn([calls([call("draw", json!({}))]), say("ok")]);
    s.agent("lead", json!({ "tools": ["local/*"] }), replies);
    s.run("go", json!({})).await;
    assert_contains(shown(&s, "lead"), "data:image/png;base64,iVBORw0KGgo=");
}

#[tokio::test]
async fn a_remote_agent_gets_the_files_that_its_prompt_names() {
    for protocol in ["chat", "a2a"] {
        let mut remote = Scenario::embedded().await;
        remote.agent("lead", json!({}), |_| say("read"));
        let url = remote.start().await + "/agents/lead";
        let mut s = Scenario::embedded().await;
        s.config["agents"]["far"] =
            json!({ "description": "Far", "remote": { "url": url, "protocol": protocol } });
        let replies = steps([calls([task("far", "Read a.pdf")]), say("done")]);
        s.agent("lead", json!({ "subagents": ["far"] }), replies);
        let files = [inline("a.pdf", pdf("a")), inline("b.pdf", pdf("b"))];
        s.run("go", json!({ "files": files })).await;
        let shown = shown(&remote, "lead");
        assert!(
            shown.contains(&base64(pdf("a"))) && !shown.contains("b.pdf"),
            "{protocol}"
        );
    }
}

fn lead_with_skill(s: &mut Scenario, mut options: Value, wanted: Vec<Value>) {
    let home = s.folder.path().join("skills/packing");
    fs::create_dir_all(home.join("scripts")).unwrap();
    for (path, text) in [
        (
            "SKILL.md",
            "---\ndescription: How to pack\n---\nRead sizes.md.",
        ),
        ("sizes.md", "\u{feff}A crate takes 48 jars."),
        (".env", "KEY=1"),
        ("scripts/.env", "KEY=2"),
        (
            "scripts/count.sh",
            "echo \"$1 $(cat)\" | tee count.txt; ! touch \"$0.new\" && ! grep -r KEY[=] /skills",
        ),
    ] {
        fs::write(home.join(path), text).unwrap();
    }
    std::os::unix::fs::symlink("../../retinue.yaml", home.join("outside")).unwrap();
    s.config["skill_folders"] = json!(["skills"]);
    options["skills"] = json!(["packing"]);
    s.agent("lead", options, steps([calls(wanted), say("done")]));
}

#[tokio::test]
async fn a_skills_own_files_can_be_read_and_no_others() {
    let mut s = Scenario::embedded().await;
    let read = |path| {
        call(
            "read_skill_file",
            json!({ "skill": "packing", "path": path }),
        )
    };
    let mut wanted = vec![call("load_skill", json!({ "name": "packing" }))];
    wanted.extend(["./sizes.md", ".env", "outside", "../../retinue.yaml"].map(read));
    lead_with_skill(&mut s, json!({}), wanted);
    s.run("go", json!({})).await;
    let asked = s.last("lead");
    assert!(asked.results[0].ends_with(": sizes.md, scripts/count.sh]"));
    assert_eq!(asked.results[1], "A crate takes 48 jars.");
    for refused in 2..5 {
        assert_eq!(asked.result(refused)["code"], "TOOL_ARGUMENTS_INVALID");
    }
}

#[tokio::test]
#[ignore = "needs bubblewrap"]
async fn a_skills_script_runs_in_the_sandbox_with_or_without_a_workspace() {
    for (workspace, kept) in [
        (false, json!({})),
        (true, json!({ "count.txt": "$(id) jars\n" })),
    ] {
        let mut s = Scenario::embedded().await;
        let arguments = json!({
            "skill": "packing",
            "path": "scripts/count.sh",
            "args": ["$(id)"],
            "stdin": "jars",
        });
        let wanted = vec![call("run_skill_script", arguments)];
        lead_with_skill(&mut s, json!({ "workspace": workspace }), wanted);
        let run = s.run("go", json!({})).await;
        assert_eq!(s.last("lead").results, ["$(id) jars\n"]);
        assert_eq!(s.workspace(&run).await, kept);
    }
}
