//! Helping a model out of its mistakes.

use crate::support::*;

fn failing_tool(s: &mut Scenario) {
    s.tool_with("fetch", json!({}), |_| Answer::refusal(404, "no such page"));
}

#[tokio::test]
async fn a_model_that_repeats_a_failing_call_is_told_and_then_made_to_answer() {
    let mut s = Scenario::embedded().await;
    failing_tool(&mut s);
    s.agent("lead", json!({ "tools": ["fetch"] }), |asked| {
        match asked.hit.body["tool_choice"] == "none" {
            true => say("I could not."),
            false => calls([call("fetch", json!({}))]),
        }
    });
    s.chat("go").await.assert_answers("I could not.");
    let asked = s.asked("lead");
    assert_contains(&asked[1].result(0)["next"], "try once more");
    assert_contains(&asked[2].result(0)["next"], "Do not make it again");
    assert_eq!(s.hits("fetch").len(), 3);
}

#[tokio::test]
async fn a_loop_ends_even_if_the_server_cannot_forbid_calls() {
    let mut s = Scenario::embedded().await;
    failing_tool(&mut s);
    s.agent(
        "lead",
        json!({ "tools": ["fetch"], "max_steps": 100 }),
        |asked| calls([call("fetch", json!({ "page": asked.step % 2 }))]),
    );
    assert_eq!(s.chat("go").await.done()["error"]["code"], "LIMIT_EXCEEDED");
    assert_eq!(s.hits("fetch").len(), 9);
}

#[tokio::test]
async fn a_success_in_between_makes_it_no_loop() {
    let mut s = Scenario::embedded().await;
    failing_tool(&mut s);
    s.tool("edit", json!({}));
    let options = json!({ "tools": ["fetch", "edit"], "max_steps": 12 });
    s.agent("lead", options, |asked| {
        calls([call(["fetch", "edit"][asked.step % 2], json!({}))])
    });
    s.chat("go").await.assert_ends("max-steps");
    assert!(
        s.asked("lead")
            .iter()
            .all(|asked| asked.hit.body["tool_choice"].is_null())
    );
}

#[tokio::test]
async fn a_conversation_that_has_come_back_is_not_passed_on_the_same_way_again() {
    let mut s = Scenario::embedded().await;
    let passing_on = |asked: &Asked| match asked.tools.first() {
        Some(transfer) => calls([call(transfer, json!({}))]),
        None => say("I will help."),
    };
    s.agent("lead", json!({ "handoffs": ["desk"] }), passing_on);
    s.agent("desk", json!({ "handoffs": ["lead"] }), passing_on);
    for _ in 0..2 {
        assert_eq!(
            s.chat("go")
                .await
                .assert_answers("I will help.")
                .of("handoff")
                .len(),
            2
        );
    }
}

#[tokio::test]
async fn a_made_up_task_id_is_answered_with_the_real_ones_and_how_to_start_a_task() {
    let mut s = Scenario::embedded().await;
    s.agent("clerk", json!({}), |_| say("ok"));
    let made_up = task_with("clerk", "count", json!({ "taskId": "1234" }));
    let model = steps([
        calls([task("clerk", "count")]),
        calls([made_up]),
        say("done"),
    ]);
    s.agent("lead", json!({ "subagents": ["clerk"] }), model);
    s.chat("go").await.assert_answers("done");
    let result = s.last("lead").result(0);
    assert_eq!(result["available"], json!(["task_1"]));
    assert_contains(&result["next"], "only `agent` and `prompt`");
}

#[tokio::test]
async fn a_failing_command_shows_both_ends_of_both_streams() {
    let mut s = Scenario::embedded().await;
    let program = "seq 1000000; echo FAILED; { echo warning; seq 100000; echo fatal; } >&2; exit 1";
    s.config["tools"]["check"] = json!({ "command": ["sh", "-c", program] });
    s.agent(
        "lead",
        json!({ "tools": ["check"] }),
        steps([calls([call("check", json!({}))]), say("done")]),
    );
    s.chat("go").await.assert_answers("done");
    let result = s.last("lead").result(0);
    let error = text(&result["error"]);
    assert_contains(error, "[stdout]\n1\n2\n");
    assert!(error.contains("\n1000000\nFAILED\n[stderr]\nwarning\n") && error.ends_with("\nfatal"));
}
