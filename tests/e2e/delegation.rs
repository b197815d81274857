//! Sub-agents in the foreground, resuming and forking them, and delegate tools.

use crate::support::*;

scenarios![
    a_sub_agent_sees_only_its_prompt_and_answers_with_a_footer,
    tasks_run_in_parallel_and_each_result_is_an_event_at_once,
    a_sub_agents_own_output_schema_shapes_its_result,
    failures_name_their_cause_and_refused_calls_use_no_id,
    tasks_are_resumed_and_forked_across_runs_and_restarts,
    a_task_that_is_unknown_foreign_or_busy_is_refused,
    failed_and_cancelled_tasks_can_be_continued,
    the_leads_depth_governs_the_tree,
    one_worker_with_one_slot_finishes_a_tree_three_levels_deep,
    a_wide_fan_out_is_complete_and_in_order,
    a_delegate_tool_passes_a_prompt_or_the_whole_history,
    a_delegate_tools_max_depth_bounds_a_cycle,
];

async fn a_sub_agent_sees_only_its_prompt_and_answers_with_a_footer(mut s: Scenario) {
    s.tool("own", json!({}));
    s.agent("desk", json!({}), |_| say("unused"));
    s.agent(
        "a",
        json!({ "tools": ["own"], "handoffs": ["desk"] }),
        steps([calls([call("own", json!({}))]), say("found it")]),
    );
    let lead = steps([calls([task("a", "look it up")]), say("{}")]);
    s.agent(
        "lead",
        json!({ "subagents": ["a"], "output": { "type": "object" } }),
        lead,
    );
    s.chat("a private request").await.assert_ends("stop");

    let lead = s.last("lead");
    let child = s.last("a");
    for wanted in [
        "Available sub-agents",
        "\n- a: About a\n",
        "only the prompt",
        "resumed or forked",
        "agent_await",
    ] {
        assert_contains(&lead.system, wanted);
    }
    assert_eq!(
        lead.tools,
        ["task", "agent_status", "agent_await", "agent_cancel"]
    );
    let parameters = &lead.hit.body["tools"][0]["function"]["parameters"]["properties"];
    assert_eq!(
        (&parameters["agent"]["enum"], &parameters["mode"]["enum"]),
        (&json!(["a"]), &json!(["new", "resume", "fork"]))
    );
    assert_eq!(
        (child.system.as_str(), child.users, child.tools),
        (
            "You are a.",
            vec!["look it up".to_owned()],
            vec!["own".to_owned()]
        )
    );
    assert_eq!(
        lead.results,
        ["found it\n\n[sub-agent 'a': 2 step(s), finish reason 'stop', taskId 'task_1']"]
    );
}

async fn tasks_run_in_parallel_and_each_result_is_an_event_at_once(mut s: Scenario) {
    let gate = Gate::default();
    let slow = gate.then(say("slow"));
    s.agent("a", json!({}), move |asked| {
        if asked.input() == "1" {
            slow.clone()
        } else {
            say("fast")
        }
    });
    s.agent(
        "lead",
        json!({ "subagents": ["a"] }),
        steps([calls([task("a", "1"), task("a", "2")]), say("done")]),
    );
    let mut response = s.open_chat("go").await;
    assert_contains(
        Reply::read_until(&mut response, "taskId 'task_2'").await,
        "tool.done",
    );
    gate.open();
    Reply::read_until(&mut response, "run.done").await;
    assert_eq!(
        s.last("lead")
            .results
            .iter()
            .map(|result| &result[..4])
            .collect::<Vec<_>>(),
        ["slow", "fast"]
    );
}

async fn a_sub_agents_own_output_schema_shapes_its_result(mut s: Scenario) {
    s.agent("a", json!({ "output": { "required": ["n"] } }), |_| {
        say("```\n{ \"n\": 1 }\n```")
    });
    s.agent(
        "lead",
        json!({ "subagents": ["a"] }),
        steps([calls([task("a", "x")]), say("plain")]),
    );
    s.chat("go").await.assert_answers("plain");
    assert!(s.last("lead").results[0].starts_with("{\"n\":1}\n\n[sub-agent"));
}

async fn failures_name_their_cause_and_refused_calls_use_no_id(mut s: Scenario) {
    s.tool("spin", json!({}));
    s.agent(
        "looper",
        json!({ "tools": ["spin"], "max_steps": 2 }),
        |_| calls([call("spin", json!({}))]),
    );
    s.agent("broken", json!({}), |_| {
        Answer::refusal(400, json!({ "error": { "message": "no such model" } }))
    });
    let wanted = [
        task("nobody", "x"),
        call("task", json!({ "agent": "looper", "prompt": 7 })),
        task("looper", "x"),
        task("broken", "x"),
    ];
    s.agent(
        "lead",
        json!({ "subagents": ["looper", "broken"] }),
        steps([calls(wanted), say("done")]),
    );
    s.chat("go").await.assert_answers("done");
    let last = s.last("lead");
    assert_eq!(
        (&last.result(0)["allowed"], &last.result(1)["property"]),
        (&json!(["looper", "broken"]), &json!("prompt"))
    );
    assert_contains(
        &last.result(2)["error"],
        "(taskId 'task_1') used all 2 of its steps",
    );
    assert_contains(
        &last.result(3)["error"],
        "(taskId 'task_2') failed: PROVIDER_FAILED: broken/m: HTTP 400: no such model",
    );
    assert_eq!(last.result(3)["code"], "SUBAGENT_FAILED");
}

/// A lead that makes the `task` calls that the user spells out as JSON.
fn obedient(asked: &Asked) -> Answer {
    let wanted: Vec<Value> = serde_json::from_str(asked.input()).unwrap();
    if asked.step == 0 {
        calls(wanted)
    } else {
        say("done")
    }
}

async fn order<const N: usize>(s: &mut Scenario, wanted: [Value; N]) -> Asked {
    s.chat(&json!(wanted.to_vec()).to_string())
        .await
        .assert_answers("done");
    s.last("lead")
}

async fn tasks_are_resumed_and_forked_across_runs_and_restarts(mut s: Scenario) {
    s.agent("a", json!({}), |asked| say(asked.users.join("+")));
    s.agent("lead", json!({ "subagents": ["a"] }), obedient);
    order(&mut s, [task("a", "one")]).await;
    s.crash();
    let of = |id: &str, prompt, mode: Value| {
        task_with("a", prompt, json!({ "taskId": id, "mode": mode }))
    };
    let second = order(
        &mut s,
        [
            of("task_1", "branch", json!("fork")),
            of("task_1", "two", Value::Null),
            of("task_1", "fresh", json!("new")),
        ],
    )
    .await;
    let footer =
        |id| format!("\n\n[sub-agent 'a': 1 step(s), finish reason 'stop', taskId '{id}']");
    let expected = [
        ("one+branch", "task_2"),
        ("one+two", "task_1"),
        ("fresh", "task_3"),
    ];
    assert_eq!(
        second.results,
        expected.map(|(text, id)| format!("{text}{}", footer(id)))
    );
    s.crash();
    let third = order(
        &mut s,
        [
            of("task_2", "twig", json!("fork")),
            of("task_2", "more", json!("resume")),
        ],
    )
    .await;
    assert_eq!(
        third.results,
        [
            format!("one+branch+twig{}", footer("task_4")),
            format!("one+branch+more{}", footer("task_2"))
        ]
    );
}

async fn a_task_that_is_unknown_foreign_or_busy_is_refused(mut s: Scenario) {
    s.agent("a", json!({}), |_| say("ok"));
    s.agent("b", json!({}), |_| say("ok"));
    s.agent("lead", json!({ "subagents": ["a", "b"] }), obedient);
    order(&mut s, [task("a", "one")]).await;
    let resume = |agent, id: &str| task_with(agent, "x", json!({ "taskId": id }));
    let last = order(
        &mut s,
        [
            resume("a", "task_9"),
            resume("b", "task_1"),
            resume("a", "task_1"),
            resume("a", "task_1"),
        ],
    )
    .await;
    let codes = [0, 1, 3].map(|index| last.result(index)["code"].take());
    assert_eq!(
        codes,
        [
            "SUBAGENT_TASK_NOT_FOUND",
            "SUBAGENT_TASK_NOT_FOUND",
            "SUBAGENT_TASK_BUSY"
        ]
    );
    assert_contains(&last.results[3], "agent_await");
    s.session = "other".to_owned();
    assert_eq!(
        order(&mut s, [resume("a", "task_1")]).await.result(0)["code"],
        "SUBAGENT_TASK_NOT_FOUND"
    );
}

async fn failed_and_cancelled_tasks_can_be_continued(mut s: Scenario) {
    s.tool_with("stuck", json!({}), |_| {
        Gate::default().then(Answer::plain("never"))
    });
    s.agent("a", json!({ "tools": ["stuck"] }), |asked| {
        match asked.input() {
            "fail" => Answer::refusal(400, "no"),
            "hang" => calls([call("stuck", json!({}))]),
            _ => say(format!(
                "{} after {}",
                asked.users.join("+"),
                asked.results.concat()
            )),
        }
    });
    s.agent("lead", json!({ "subagents": ["a"] }), obedient);
    order(&mut s, [task("a", "fail")]).await;
    let run = s.start_run(&json!([task("a", "hang")]).to_string()).await;
    s.until_hit("stuck", 1).await;
    s.rpc("RunService/CancelRun", json!({ "runId": run })).await;
    s.finished(&run).await;
    let last = order(
        &mut s,
        ["task_1", "task_2"].map(|id| task_with("a", "again", json!({ "taskId": id }))),
    )
    .await;
    assert!(last.results[0].starts_with("fail+again after \n"));
    assert!(
        last.results[1].starts_with("hang+again after {")
            && last.results[1].contains("may have taken effect")
    );
}

async fn the_leads_depth_governs_the_tree(mut s: Scenario) {
    s.agent("leaf", json!({}), |_| say("leaf"));
    let middle = |asked: &Asked| {
        if asked.step == 0 {
            calls([task("leaf", "x")])
        } else {
            say(&asked.results[0])
        }
    };
    s.agent(
        "middle",
        json!({ "subagents": ["leaf"], "max_subagent_depth": 5 }),
        middle,
    );
    s.agent(
        "lead",
        json!({ "subagents": ["middle"] }),
        steps([calls([task("middle", "x")]), say("done")]),
    );
    s.chat("go").await;
    let middle = s.last("middle");
    assert_eq!(
        (
            middle.system.as_str(),
            middle.tools.len(),
            &middle.result(0)["code"]
        ),
        ("You are middle.", 0, &json!("TOOL_NOT_FOUND"))
    );
    assert!(s.asked("leaf").is_empty());
}

async fn one_worker_with_one_slot_finishes_a_tree_three_levels_deep(mut s: Scenario) {
    s.mesh = true;
    s.flags = vec!["--slots", "1"];
    let node = |asked: &Asked| match (asked.step, asked.tools.is_empty()) {
        (0, false) => calls([task("node", "left"), task("node", "right")]),
        _ => say(format!(
            "({})",
            asked
                .results
                .iter()
                .map(|result| result.lines().next().unwrap())
                .collect::<String>()
        )),
    };
    s.agent("node", json!({ "subagents": ["node"] }), node);
    s.agent(
        "lead",
        json!({ "subagents": ["node"], "max_subagent_depth": 3 }),
        node,
    );
    let reply = s.chat("go").await;
    reply.assert_answers("(((()())(()()))((()())(()())))");
    let deepest = reply
        .events
        .iter()
        .find(|event| event["subagent"]["depth"] == 3)
        .unwrap();
    assert_eq!(deepest["subagent"]["parent"]["parent"]["depth"], 1);
}

async fn a_wide_fan_out_is_complete_and_in_order(mut s: Scenario) {
    s.flags = vec!["--slots", "40"];
    s.agent("a", json!({}), |asked| say(asked.input()));
    s.agent(
        "lead",
        json!({ "subagents": ["a"] }),
        steps([
            calls((1..=300).map(|n| task("a", &n.to_string()))),
            say("done"),
        ]),
    );
    assert_eq!(
        s.chat("go").await.assert_answers("done").done()["usage"]["modelCalls"],
        302
    );
    let expected = (1..=300).map(|n| {
        format!("{n}\n\n[sub-agent 'a': 1 step(s), finish reason 'stop', taskId 'task_{n}']")
    });
    assert_eq!(s.last("lead").results, expected.collect::<Vec<_>>());
}

async fn a_delegate_tool_passes_a_prompt_or_the_whole_history(mut s: Scenario) {
    s.tool("spin", json!({}));
    let helper = |asked: &Asked| {
        if asked.input() == "loop" {
            calls([call("spin", json!({}))])
        } else {
            say(asked.users.join("+"))
        }
    };
    s.agent("helper", json!({ "tools": ["spin"] }), helper);
    s.config["tools"]["ask"] = json!({ "delegate": { "agent": "helper", "max_steps": 2 } });
    s.config["tools"]["brief"] =
        json!({ "delegate": { "agent": "helper", "context": "full-history" } });
    let wanted = [("ask", "alone"), ("brief", "informed"), ("ask", "loop")]
        .map(|(tool, prompt)| call(tool, json!({ "prompt": prompt })));
    s.agent(
        "lead",
        json!({ "tools": ["ask", "brief"], "max_subagent_depth": 0 }),
        steps([calls(wanted), say("done")]),
    );
    s.chat("history").await.assert_answers("done");
    let last = s.last("lead");
    let usage = json!({ "inputTokens": 10, "outputTokens": 5, "totalTokens": 15, "modelCalls": 1 });
    assert_eq!(
        (last.result(0), &last.result(1)["text"]),
        (
            json!({ "text": "alone", "usage": usage }),
            &json!("history+informed")
        )
    );
    assert_contains(&last.results[2], "used all 2 of its steps");
}

async fn a_delegate_tools_max_depth_bounds_a_cycle(mut s: Scenario) {
    for (agent, other) in [("lead", "b"), ("b", "lead")] {
        s.config["tools"][other] = json!({ "delegate": other });
        s.agent(
            agent,
            json!({ "tools": [other] }),
            move |asked| match asked.step {
                0 => calls([call(other, json!({ "prompt": "your turn" }))]),
                _ => say(&asked.results[0]),
            },
        );
    }
    let reply = s.chat("go").await;
    assert_contains(
        &reply.assert_ends("stop").done()["text"],
        "SUBAGENT_DEPTH_EXCEEDED",
    );
    assert_eq!(reply.done()["usage"]["modelCalls"], 8);
}
