//! Budgets under a fan-out, and the usage of calls that never end.

use crate::support::*;

scenarios![
    a_fan_out_sends_no_more_than_its_budget_covers,
    broken_and_cancelled_calls_are_estimated,
    a_remotes_reported_cost_counts,
];

fn estimated_input(run: &Value) -> u64 {
    text(&run["usage"]["inputTokens"]).parse().unwrap()
}

async fn a_fan_out_sends_no_more_than_its_budget_covers(mut s: Scenario) {
    let usage =
        json!({ "choices": [], "usage": { "prompt_tokens": 1000, "completion_tokens": 1 } });
    let answer = Answer::events([chunk(json!({ "content": "ok" }), Some("stop")), usage]);
    s.agent("a", json!({ "max_output_tokens": 1 }), steps([answer]));
    let options = json!({ "subagents": ["a"], "limits": { "max_cost_usd": 0.005 } });
    s.agent(
        "lead",
        options,
        steps([calls(vec![task("a", &"x".repeat(4000)); 50])]),
    );
    s.config["prices"] =
        json!({ "a/m": { "input": 1, "output": 0 }, "lead/m": { "input": 0, "output": 0 } });
    let run = s.run("go", json!({})).await;
    assert_eq!(run["finishReason"], "FINISH_REASON_BUDGET_EXCEEDED");
    assert_eq!(s.asked("a").len(), 5);
    assert_eq!(run["usage"]["delegated"]["inputTokens"], "5000");
}

async fn broken_and_cancelled_calls_are_estimated(mut s: Scenario) {
    let cut = Answer::events([chunk(json!({ "content": "x".repeat(400) }), None)]);
    let attempts = [
        Answer::refusal(503, "free"),
        cut,
        Answer {
            held_after: 1,
            ..Gate::default().then(say("y".repeat(16_000)))
        },
    ];
    s.agent("lead", json!({}), in_turn(attempts));
    s.config["prices"] = json!({ "lead/m": { "input": 1, "output": 0 } });
    let id = s.start_run(&"x".repeat(4000)).await;
    s.until_asked("lead", 3).await;
    // A request is noted with the next commit, which nothing outside can wait for.
    tokio::time::sleep(std::time::Duration::from_secs(1)).await;
    let run = &s.rpc("RunService/CancelRun", json!({ "runId": id })).await["run"];
    assert_eq!(run["usage"]["estimatedCalls"], 2);
    assert!(run["usage"]["modelCalls"].is_null());
    assert!((2000..2020).contains(&estimated_input(run)), "{run}");
    assert_eq!(run["usage"]["outputTokens"], "2100");
    assert!(run["usage"]["costUsd"].as_f64().unwrap() >= 0.002);
}

async fn a_remotes_reported_cost_counts(mut s: Scenario) {
    let usage = json!({ "inputTokens": 1, "outputTokens": 1, "modelCalls": 1, "costUsd": 2.5 });
    let done = json!({ "type": "run.done", "finishReason": "stop", "text": "far", "usage": usage });
    let url = s.serve("far", move |_| Answer::events([done.clone()]));
    s.config["agents"]["far"] = json!({ "description": "Far", "remote": { "url": url } });
    let options = json!({ "subagents": ["far"], "limits": { "max_cost_usd": 2 } });
    s.agent(
        "lead",
        options,
        steps([calls([task("far", "x")]), say("done")]),
    );
    s.config["prices"] = json!({ "lead/m": { "input": 0, "output": 0 } });
    let run = s.run("go", json!({})).await;
    assert_eq!(run["finishReason"], "FINISH_REASON_BUDGET_EXCEEDED");
    assert_eq!(run["usage"]["costUsd"], 2.5);
}
