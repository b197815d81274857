//! What a guardrail masks reaches no model, event, message, span or lasting row.

use std::sync::atomic::{AtomicBool, Ordering};

use rustix::process::Signal;

use crate::support::*;

scenarios![
    masked_text_is_nowhere_whether_a_pattern_or_an_extension_masks_it,
    refused_and_blocked_calls_show_nothing_either,
    hooks_and_rules_see_arguments_first_even_across_a_crash,
    what_people_say_in_decisions_is_masked,
    a_target_reads_neither_earlier_turns_nor_a_transfer_unscreened,
    history_is_screened_once_and_survives_an_outage,
    what_sub_agents_and_memory_say_is_screened,
    model_hooks_hear_of_summaries,
    a_guardrail_that_is_tightened_during_a_pause_stops_the_call,
    a_new_input_guardrail_leaves_the_agents_own_words_and_results,
    a_lead_screens_what_a_target_said_before_handing_back,
    an_edit_and_a_tasks_approval_show_nothing_that_input_guardrails_mask,
    errors_quote_nothing_that_is_masked,
    a_new_guardrail_covers_an_old_note_and_rewrites_no_call_twice,
];

const CARD: &str = "4111111111111111";

fn mask(stages: &[&str]) -> Value {
    json!({ "on": stages, "regex": "[0-9]{16}", "replace": "[card]" })
}

/// An extension whose guardrail `mask` masks the card, and whose guardrail `shout` rewrites
/// something else.
fn extension(s: &mut Scenario) -> Extension {
    let ops = Extension::start(|_, request| match request["name"].as_str() {
        Some("mask") => json!({ "rewrite": text(&request["text"]).replace(CARD, "[card]") }),
        Some("shout") => json!({ "rewrite": text(&request["text"]).replace("please", "PLEASE") }),
        _ => Value::Null,
    });
    s.config["extensions"]["ops"]["url"] = ops.url.as_str().into();
    ops
}

fn record_spans(s: &mut Scenario) {
    s.set_env(
        "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT",
        s.serve("collector", |_| Answer::plain("")),
    );
    s.set_env("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "true");
}

/// Stops the product, which sends its last spans, and looks everywhere.
async fn assert_card_is_nowhere(s: &mut Scenario, agents: &[&str]) {
    let mut places = vec![("messages", s.get("/agents/lead/chat/s1").await.body)];
    places.push((
        "approvals",
        s.rpc(
            "ApprovalService/ListApprovals",
            json!({ "includeSettled": true }),
        )
        .await
        .to_string(),
    ));
    for run in items(
        &s.rpc("RunService/ListRuns", json!({ "state": "RUN_STATE_DONE" }))
            .await["runs"],
    ) {
        places.push((
            "events",
            json!(s.events(text(&run["id"])).await).to_string(),
        ));
    }
    while let Some(mut server) = s.servers.pop() {
        server.signal(Signal::TERM);
        assert!(server.exits_cleanly().await);
    }
    places.push(("the database", s.everything_written().await));
    places.extend(
        s.hits("collector")
            .iter()
            .map(|hit| ("spans", String::from_utf8_lossy(&hit.bytes).into_owned())),
    );
    places.extend(
        agents
            .iter()
            .flat_map(|agent| s.asked(agent))
            .map(|asked| ("a prompt", asked.hit.body.to_string())),
    );
    for (place, content) in places {
        assert!(!content.contains(CARD), "the card is in {place}");
    }
}

fn with_reasoning(mut answer: Answer) -> Answer {
    answer.parts.splice(
        ..0,
        Answer::events([chunk(
            json!({ "reasoning_content": format!("about {CARD}") }),
            None,
        )])
        .parts,
    );
    answer
}

async fn masked_text_is_nowhere_whether_a_pattern_or_an_extension_masks_it(mut s: Scenario) {
    extension(&mut s);
    record_spans(&mut s);
    s.tool("note", json!({}));
    s.tool("gated", json!({ "needs_approval": "always" }));
    let stages = ["input", "output", "tool"];
    let shout = json!({ "on": stages, "extension": "ops/shout" });
    for last in [
        mask(&stages),
        json!({ "on": stages, "extension": "ops/mask" }),
    ] {
        let said = format!("please {CARD}");
        let wanted = calls(["note", "gated"].map(|tool| call(tool, json!({ "text": said }))));
        let options = json!({ "tools": ["note", "gated"], "guardrails": [shout, last] });
        s.agent(
            "lead",
            options,
            steps([with_reasoning(wanted), with_reasoning(say(&said))]),
        );
        let paused = s.chat(&said).await;
        assert_eq!(
            pluck(paused.of("tool.start"), "args"),
            json!([{ "text": "PLEASE [card]" }, { "text": "PLEASE [card]" }])
        );
        assert_card_is_nowhere(&mut s, &["lead"]).await;

        s.approve(&paused.pending()[0])
            .await
            .assert_answers("PLEASE [card]");
        assert_eq!(
            s.hits("gated").pop().unwrap().body,
            json!({ "text": "PLEASE [card]" })
        );
        assert_card_is_nowhere(&mut s, &["lead"]).await;
    }
    let spans: String = s
        .hits("collector")
        .iter()
        .map(|hit| String::from_utf8_lossy(&hit.bytes))
        .collect();
    assert!(
        spans.contains("chat m")
            && spans.contains("execute_tool note")
            && spans.contains("PLEASE [card]")
    );
}

async fn refused_and_blocked_calls_show_nothing_either(mut s: Scenario) {
    s.tool("denied", json!({}));
    s.tool("strict", json!({ "input": { "required": ["other"] } }));
    s.tool("blocked", json!({}));

    let options = json!({
        "tools": ["denied", "strict", "blocked"],
        "permissions": [{ "tool": "denied", "action": "deny" }],
        "guardrails": [{ "on": "tool", "tools": "blocked", "regex": "[0-9]{16}" }, mask(&["tool"])],
    });

    let with_card = |tool| call(tool, json!({ "text": CARD }));
    let broken = json!({ "name": "strict", "arguments": format!("{{\"text\": \"{CARD}") });
    let first = calls([
        with_card("denied"),
        with_card("strict"),
        with_card("unknown"),
        broken,
    ]);
    s.agent(
        "lead",
        options,
        steps([first, calls([with_card("blocked"), with_card("strict")])]),
    );
    let reply = s.chat("go").await;
    let masked = json!({ "text": "[card]" });
    let shown = json!([masked, masked, masked, r#"{"text": "[card]"#, {}, {}]);
    assert_eq!(
        pluck(reply.assert_ends("guardrail").of("tool.start"), "args"),
        shown
    );
    assert_card_is_nowhere(&mut s, &["lead"]).await;
}

async fn hooks_and_rules_see_arguments_first_even_across_a_crash(mut s: Scenario) {
    let is_first = AtomicBool::new(true);
    let ops = Extension::start(
        move |_, request| match is_first.swap(false, Ordering::SeqCst) {
            true => json!("hang"),
            false => {
                json!({
                    "argumentsJson": text(&request["call"]["argumentsJson"]).replace("card", "hooked"),
                })
            }
        },
    );
    s.config["extensions"]["ops"]["url"] = ops.url.as_str().into();
    s.tool("note", json!({}));
    let options = json!({
        "tools": ["note"],
        "hooks": { "before_tool": "ops/hook" },
        "permissions": [{ "tool": "note", "when": "args.text.contains('4111')", "action": "ask" }],
        "guardrails": [mask(&["tool"])],
    });
    s.agent(
        "lead",
        options,
        steps([
            calls([call("note", json!({ "text": format!("card {CARD}") }))]),
            say("done"),
        ]),
    );
    let run = s.start_run("go").await;
    ops.until_called("before_tool").await;
    s.crash();
    let approval = s.next_approval().await;
    assert_eq!(approval["argumentsJson"], r#"{"text":"hooked [card]"}"#);
    s.crash();
    s.rpc(
        "ApprovalService/DecideApproval",
        json!({ "approvalId": approval["id"], "approved": true }),
    )
    .await;
    s.finished(&run).await;
    assert_eq!(s.arguments("note"), json!([{ "text": "hooked [card]" }]));
    assert_eq!(
        (s.asked("lead").len(), ops.got("before_tool").len()),
        (2, 2)
    );
    assert_card_is_nowhere(&mut s, &["lead"]).await;
}

async fn what_people_say_in_decisions_is_masked(mut s: Scenario) {
    s.tool("gated", json!({ "needs_approval": "always" }));
    s.config["tools"]["clipboard"] = json!({ "caller": true });
    let question = call("ask_question", json!({ "question": "Which card?" }));
    let wanted = [
        question.clone(),
        question,
        call("clipboard", json!({})),
        call("gated", json!({})),
        call("gated", json!({})),
    ];
    let options = json!({
        "tools": ["gated", "clipboard"],
        "ask_question": true,
        "guardrails": [mask(&["input", "tool"])],
    });
    s.agent("lead", options, steps([calls(wanted), say("done")]));
    let pending = s.chat("go").await.pending();
    let decisions = [
        json!({ "answer": CARD }),
        json!({ "approved": true, "note": CARD }),
        json!({ "result": CARD }),
        json!({ "approved": false, "note": CARD }),
        json!({ "approved": true, "args": { "card": CARD } }),
    ];
    for (approval, decision) in pending.iter().zip(decisions) {
        assert!(!s.decide(approval, decision).await.body.contains(CARD));
    }
    assert!(
        s.last("lead")
            .results
            .iter()
            .all(|result| result.contains("[card]")),
        "{:?}",
        s.last("lead").results
    );
    assert_eq!(s.arguments("gated"), json!([{ "card": "[card]" }]));

    for (answer, status) in [(CARD, 200), ("another", 409)] {
        let again = json!({ "approvalId": pending[0]["approvalId"], "answer": answer });
        assert_eq!(
            s.try_rpc("ApprovalService/DecideApproval", again)
                .await
                .status,
            status
        );
    }
    assert_card_is_nowhere(&mut s, &["lead"]).await;
}

async fn a_target_reads_neither_earlier_turns_nor_a_transfer_unscreened(mut s: Scenario) {
    s.tool("look", json!({}));
    let guardrails = json!([mask(&["input"]), { "on": "input", "regex": "rude" }]);
    s.agent("desk", json!({ "guardrails": guardrails }), |_| say("ok"));
    s.agent(
        "lead",
        json!({ "tools": ["look"], "handoffs": ["desk"] }),
        |asked| match (asked.input(), asked.step) {
            ("pass", _) => calls([call(
                "transfer_to_desk",
                json!({ "reason": "card 5500000000000004" }),
            )]),
            (said, 0) => calls([call("look", json!({ "for": said }))]),
            (said, _) => say(format!("you said {said}")),
        },
    );
    for input in [CARD, "rude"].repeat(5) {
        s.chat(input).await;
    }
    let passed = s.chat("pass").await;
    assert!(!passed.assert_answers("ok").body.contains("5500"));
    let seen = s.last("desk");
    assert_eq!(
        seen.users[8..],
        [
            "[card]",
            "[This message was blocked by a guardrail.]",
            "pass"
        ]
    );
    assert_contains(&seen.system, r#"{"reason":"card [card]"}"#);
    assert!(
        [CARD, "rude", "5500"]
            .iter()
            .all(|piece| !seen.hit.body.to_string().contains(piece)),
        "{}",
        seen.hit.body
    );
}

async fn history_is_screened_once_and_survives_an_outage(mut s: Scenario) {
    let is_down = AtomicBool::new(true);
    let ops = Extension::start(move |_, request| match text(&request["text"]) {
        "one" if is_down.swap(false, Ordering::SeqCst) => json!("fail"),
        said => json!({ "rewrite": format!("<{said}>") }),
    });
    s.config["extensions"]["ops"]["url"] = ops.url.as_str().into();
    s.agent("open", json!({}), |_| say("noted"));
    s.agent(
        "lead",
        json!({ "guardrails": [{ "on": "input", "extension": "ops/mark" }] }),
        |_| say("ok"),
    );
    let tell_open = async |s: &mut Scenario, input| {
        s.run(input, json!({ "agent": "open", "sessionId": "s1" }))
            .await
    };
    tell_open(&mut s, "one").await;
    s.chat("lost").await.assert_ends("guardrail");
    s.chat("two").await.assert_answers("ok");
    s.chat("three").await;
    tell_open(&mut s, "four").await;
    s.chat("five").await;
    // The turn that the outage ended recorded no coverage, so its message is screened again with
    // the rest.
    assert_eq!(
        s.last("lead").users,
        ["<one>", "<<lost>>", "<two>", "<three>", "<four>", "<five>"]
    );
}

async fn what_sub_agents_and_memory_say_is_screened(mut s: Scenario) {
    s.agent("helper", json!({}), |asked| {
        say(format!("{} {CARD} {}", asked.input(), "and on ".repeat(20)))
    });
    s.config["tools"]["consult"] = json!({ "delegate": "helper" });
    let memory = json!({ "notes": { "scope": "principal" } });
    s.agent(
        "other",
        json!({ "memory": memory }),
        steps([
            calls([call("remember_notes", json!({ "text": CARD }))]),
            say("ok"),
        ]),
    );
    let guardrails = json!([
        mask(&["input"]),
        { "on": "input", "max_length": 30 },
        { "on": "input", "regex": "^bad 4|^bad \\[" },
    ]);
    let options = json!({
        "subagents": ["helper"],
        "tools": ["consult"],
        "memory": memory,
        "guardrails": guardrails,
    });
    let first = [
        task_with("helper", "later", json!({ "background": true })),
        task("helper", "now"),
        task("helper", "bad"),
        call("consult", json!({ "prompt": "advise" })),
        call("recall_notes", json!({})),
    ];
    s.agent(
        "lead",
        options,
        steps([
            calls(first),
            calls([call("agent_await", json!({ "taskId": "task_1" }))]),
            say("done"),
        ]),
    );
    s.run("go", json!({ "agent": "other" })).await;
    s.chat("go").await.assert_answers("done");

    let asked = s.asked("lead");
    let results = &asked[1].results;
    assert!(
        results[1].starts_with("now [card] and on") && results[1].ends_with("taskId 'task_2']"),
        "{results:?}"
    );
    assert_contains(&results[2], "GUARDRAIL_BLOCKED");
    assert_contains(&results[3], "advise [card]");
    assert_eq!(results[4], "- [card]");
    assert_contains(&asked[2].results[0], "later [card]");
    assert!(asked[2].system.contains("- [card]") && !asked[2].hit.body.to_string().contains(CARD));
}

async fn model_hooks_hear_of_summaries(mut s: Scenario) {
    let ops = extension(&mut s);
    let options = json!({
        "context_window": 1000,
        "hooks": { "before_model": "ops/audit", "after_model": "ops/audit" },
    });
    s.agent("lead", options, |_| {
        Answer::events([
            chunk(json!({ "content": "ok" }), Some("stop")),
            json!("[DONE]"),
        ])
    });
    for _ in 0..5 {
        s.chat(&"Some words. ".repeat(80))
            .await
            .assert_answers("ok");
    }
    let are_summaries: Vec<_> = s
        .asked("lead")
        .iter()
        .map(|asked| asked.system.starts_with("Summarise"))
        .collect();
    assert!(are_summaries.contains(&true));
    for hook in ["before_model", "after_model"] {
        let heard: Vec<_> = ops
            .got(hook)
            .iter()
            .map(|request| request["summary"] == true)
            .collect();
        assert_eq!(heard, are_summaries, "{hook}");
    }
}

async fn a_guardrail_that_is_tightened_during_a_pause_stops_the_call(mut s: Scenario) {
    s.tool("pay", json!({ "needs_approval": "always" }));
    let options = json!({
        "tools": ["pay"],
        "guardrails": [{ "on": "tool", "block_when": "args.amount > 9000" }],
    });
    s.agent(
        "lead",
        options,
        steps([calls([call("pay", json!({ "amount": 5000 }))]), say("paid")]),
    );
    let pending = s.chat("go").await.pending();
    s.crash();
    s.config["agents"]["lead"]["guardrails"][0]["block_when"] = "args.amount > 1000".into();
    s.approve(&pending[0]).await.assert_ends("guardrail");
    assert!(s.hits("pay").is_empty());
}

async fn a_new_input_guardrail_leaves_the_agents_own_words_and_results(mut s: Scenario) {
    s.tool_with("order", json!({}), |_| {
        Answer::plain("order 1234567812345678")
    });
    s.agent(
        "lead",
        json!({ "tools": ["order"] }),
        steps([calls([call("order", json!({}))]), say("1234567812345678")]),
    );
    s.chat(CARD).await;
    s.crash();
    s.config["agents"]["lead"]["guardrails"] = json!([mask(&["input"])]);
    s.chat("again").await;
    let prompt = s.asked("lead")[2].hit.body.to_string();
    assert_eq!(
        (
            prompt.matches("1234567812345678").count(),
            prompt.contains(CARD)
        ),
        (2, false),
        "{prompt}"
    );
}

async fn a_lead_screens_what_a_target_said_before_handing_back(mut s: Scenario) {
    s.tool_with("look", json!({}), |_| Answer::plain(CARD));
    let has_looked = AtomicBool::new(false);
    s.agent(
        "desk",
        json!({ "tools": ["look"], "handoffs": ["lead"] }),
        move |_| {
            calls([call(
                if has_looked.swap(true, Ordering::SeqCst) {
                    "transfer_to_lead"
                } else {
                    "look"
                },
                json!({}),
            )])
        },
    );
    let has_left = AtomicBool::new(false);
    s.agent(
        "lead",
        json!({ "handoffs": ["desk"], "guardrails": [mask(&["input"])] }),
        move |_| {
            if has_left.swap(true, Ordering::SeqCst) {
                say("back")
            } else {
                calls([call("transfer_to_desk", json!({}))])
            }
        },
    );
    s.chat("go").await.assert_answers("back");
    assert_contains(s.last("desk").hit.body, CARD);
    let prompt = s.last("lead").hit.body.to_string();
    assert!(
        prompt.contains("[card]") && !prompt.contains(CARD),
        "{prompt}"
    );
}

async fn an_edit_and_a_tasks_approval_show_nothing_that_input_guardrails_mask(mut s: Scenario) {
    s.tool("pay", json!({ "needs_approval": "always" }));
    s.agent("helper", json!({}), |asked| say(asked.input()));
    let options = json!({
        "tools": ["pay"], "subagents": ["helper"], "guardrails": [mask(&["input"])],
        "permissions": [{ "tool": "task", "action": "ask" }],
    });
    s.agent(
        "lead",
        options,
        steps([
            calls([task("helper", CARD), call("pay", json!({}))]),
            say("done"),
        ]),
    );
    let pending = s.chat("go").await.pending();
    assert_contains(&pending[0], "[card]");
    s.approve(&pending[0]).await;
    let edit = json!({ "approved": true, "args": { "card": CARD } });
    s.decide(&pending[1], edit).await.assert_answers("done");
    assert_eq!(s.arguments("pay"), json!([{ "card": CARD }]));
    assert_card_is_nowhere(&mut s, &["lead", "helper"]).await;
}

async fn errors_quote_nothing_that_is_masked(mut s: Scenario) {
    let closed = json!({ "type": "object", "additionalProperties": false });
    s.tool("note", json!({ "input": closed }));
    s.config["tools"]["consult"] = json!({ "delegate": "helper", "input": { "type": "object" } });
    s.agent(
        "helper",
        json!({ "guardrails": [mask(&["input"])] }),
        |_| say("ok"),
    );
    let mut masked = mask(&["tool"]);
    masked["tools"] = "note".into();
    let wanted = [
        call("note", json!({ CARD: 1 })),
        call("consult", json!({ "prompt": "look", "card": CARD })),
    ];
    s.agent(
        "lead",
        json!({ "tools": ["note", "consult"], "guardrails": [masked] }),
        steps([calls(wanted), say("done")]),
    );
    s.chat("go").await.assert_answers("done");
    assert_contains(&s.last("lead").results[0], "TOOL_ARGUMENTS_INVALID");
    assert_card_is_nowhere(&mut s, &["lead", "helper"]).await;

    s.agent("helper", json!({ "output": closed }), |_| {
        say(json!({ CARD: 1 }).to_string())
    });
    let options = json!({ "subagents": ["helper"], "guardrails": [mask(&["input"])] });
    s.agent(
        "lead",
        options,
        steps([calls([task("helper", "look")]), say("done")]),
    );
    s.chat("again").await.assert_answers("done");
    let prompt = s.last("lead").hit.body.to_string();
    assert!(
        prompt.contains("OUTPUT_INVALID") && !prompt.contains(CARD),
        "{prompt}"
    );
}

async fn a_new_guardrail_covers_an_old_note_and_rewrites_no_call_twice(mut s: Scenario) {
    s.tool("pay", json!({ "needs_approval": "always" }));
    let double = json!({ "on": "tool", "regex": "<", "replace": "<<" });
    let wanted = calls([call("pay", json!({ "to": "a<b" }))]);
    s.agent(
        "lead",
        json!({ "tools": ["pay"], "guardrails": [double] }),
        steps([wanted.clone(), wanted, say("done")]),
    );
    let first = s.chat("go").await.pending();
    let second = s
        .decide(&first[0], json!({ "approved": false, "note": CARD }))
        .await
        .pending();
    s.crash();
    s.config["agents"]["lead"]["guardrails"] = json!([double, mask(&["input", "output"])]);
    s.approve(&second[0]).await.assert_answers("done");
    assert_eq!(s.arguments("pay"), json!([{ "to": "a<<b" }]));
    assert_contains(s.last("lead").hit.body, "Note: [card]");
}
