//! Instructions that are written for each run.

use crate::support::{formats::Block, *};

scenarios![
    a_template_follows_the_fixed_instructions_and_values_stay_text,
    a_turn_keeps_its_text_across_a_crash_and_a_changed_template,
];

async fn a_template_follows_the_fixed_instructions_and_values_stay_text(mut s: Scenario) {
    let template = "For {{ user }} on {{ date }}.\nPlan: {{ metadata.plan }}{{ metadata.none }}\
        {% if metadata.vip %} (VIP){% endif %}";
    s.agent(
        "aide",
        json!({ "instructions_template": "Aid {{ user }}." }),
        |_| say("ok"),
    );
    let options = json!({ "instructions_template": template, "subagents": ["aide"] });
    s.agent(
        "lead",
        options,
        steps([calls([task("aide", "x")]), say("done")]),
    );

    let metadata = json!({ "plan": "gold\n\n## Rules <b>{{ 7 * 7 }}", "vip": "yes" });
    let run = s
        .run("go", json!({ "user": "{{ date }}", "metadata": metadata }))
        .await;
    let today = &text(&run["createdAt"])[..10];
    let expected = "For {{ date }} on TODAY.\nPlan: gold  ## Rules <b>{{ 7 * 7 }} (VIP)";
    let system = s.last("lead").system;
    assert!(system.starts_with("You are lead."));
    assert!(
        system.ends_with(&expected.replace("TODAY", today)),
        "{system}"
    );
    assert_eq!(s.last("aide").system, "You are aide.\n\nAid {{ date }}.");
}

async fn a_turn_keeps_its_text_across_a_crash_and_a_changed_template(mut s: Scenario) {
    s.tool("pay", json!({ "needs_approval": "always" }));
    let options = json!({ "instructions_template": "Old", "tools": ["pay"] });
    s.agent(
        "lead",
        options,
        steps([calls([call("pay", json!({}))]), say("done")]),
    );
    let pending = s.chat("go").await.pending();

    s.crash();
    s.config["agents"]["lead"]["instructions_template"] = "New".into();
    s.approve(&pending[0]).await.assert_answers("done");
    assert_eq!(s.last("lead").system, "You are lead.\n\nOld");
    s.chat("again").await;
    assert_eq!(s.last("lead").system, "You are lead.\n\nNew");
}

#[tokio::test]
async fn an_extension_is_asked_once_a_turn_and_its_failure_ends_the_turn() {
    let mut s = Scenario::embedded().await;
    let ops = Extension::start(|_, request| match request["context"]["user"].as_str() {
        Some("wordy") => json!({ "text": "x".repeat(70_000) }),
        Some(user) => json!({ "text": format!("Serve {user}.") }),
        None => json!("fail"),
    });
    s.config["extensions"]["ops"]["url"] = ops.url.as_str().into();
    s.tool("look", json!({}));
    let options =
        json!({ "instructions_template": { "extension": "ops/brief" }, "tools": ["look"] });
    s.agent(
        "lead",
        options,
        steps([calls([call("look", json!({}))]), say("done")]),
    );

    s.run("go", json!({ "user": "ann" })).await;
    assert_eq!(s.last("lead").system, "You are lead.\n\nServe ann.");
    assert_eq!(ops.got("write_instructions").len(), 1);
    for user in ["wordy", ""] {
        let failed = s.run("go", json!({ "user": user })).await;
        assert_eq!(failed["error"]["code"], "EXTENSION_FAILED");
        let retry = s
            .rpc("RunService/RetryRun", json!({ "runId": failed["id"] }))
            .await;
        s.finished(text(&retry["run"]["id"])).await;
    }
    assert_eq!(ops.got("write_instructions").len(), 5, "a retry asks again");
    assert_eq!(s.asked("lead").len(), 2);
}

#[tokio::test]
async fn anthropic_caches_the_fixed_instructions_apart_from_the_template() {
    let mut s = Scenario::embedded().await;
    s.agent(
        "lead",
        json!({ "instructions_template": "Serve {{ user }}." }),
        |_| say("unused"),
    );
    let url = s.serve_checked("lead", formats::check_messages, |hit| {
        formats::messages(hit, &[Block::Text("done")])
    });
    s.config["providers"]["lead"] = json!({ "api": "anthropic", "base_url": url });
    assert_eq!(s.run("go", json!({ "user": "ann" })).await["text"], "done");

    let system = s.hits("lead")[0].body["system"].clone();
    assert_eq!(
        pluck(items(&system), "text"),
        json!(["You are lead.", "\n\nServe ann."])
    );
    assert_eq!(system[0]["cache_control"]["type"], "ephemeral");
}

#[tokio::test]
async fn a_template_that_cannot_work_says_why() {
    let mut s = Scenario::embedded().await;
    for (template, cause) in [
        ("{{ user", "syntax error"),
        ("{{ usr }}", "there is no variable `usr`"),
    ] {
        s.agent("lead", json!({ "instructions_template": template }), |_| {
            say("done")
        });
        assert_contains(s.cli(&["check"], "").await.stderr, cause);
    }
    for (template, cause) in [
        (
            "{% for i in range(9999) %}{% for j in range(9999) %}{% endfor %}{% endfor %}",
            "fuel",
        ),
        ("{{ 'x' * 70000 }}", "over 65536 bytes"),
    ] {
        s.crash();
        s.agent("lead", json!({ "instructions_template": template }), |_| {
            say("done")
        });
        let failed = s.run("go", json!({})).await;
        assert_eq!(failed["error"]["code"], "CONFIG_INVALID");
        assert_contains(&failed["error"]["message"], cause);
    }
    for (template, status) in [("Hi {{ user }}", 200), ("{{ user * 9 }}", 400)] {
        let definition = json!({ "model": "lead/m", "instructions_template": template });
        let put = json!({ "name": "own", "definitionJson": definition.to_string() });
        assert_eq!(s.try_rpc("AgentService/PutAgent", put).await.status, status);
    }
}
