//! What goes into a model's context: agents' files, skills, memories, and as much history as fits.

use std::fs;

use crate::support::*;

scenarios![
    agents_and_skills_come_from_markdown_files,
    memory_slots_outlive_runs_within_their_scope,
    a_repeated_note_does_not_crowd_out_others,
    old_results_are_pruned_before_the_window_fills,
    a_providers_refusal_teaches_the_window_and_old_turns_are_summarised,
    a_message_that_can_never_fit_fails_clearly,
    one_oversized_message_does_not_shrink_the_window_for_good,
    a_summary_is_screened_and_an_empty_one_drops_nothing,
    a_blocked_summary_does_not_end_the_session,
    a_summary_that_arrives_during_a_shutdown_is_kept,
];

fn write(s: &Scenario, path: &str, text: &str) {
    let path = s.folder.path().join(path);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, text).unwrap();
}

async fn agents_and_skills_come_from_markdown_files(mut s: Scenario) {
    write(
        &s,
        "team/writer.md",
        "\u{feff}---\r\nmodel: lead/m\r\ndescription: Writes\r\nskills: [tone]\r\n---\r\n\r\nYou \
         write.\r\n---\r\nWell.\r\n",
    );
    write(&s, "team/README.md", "Not an agent.");
    write(
        &s,
        "skills/tone/SKILL.md",
        "---\nname: tone\ndescription: The house style\nlicense: CC0\n---\nBe brief.\n",
    );
    s.config["agent_folders"] = json!(["team"]);
    s.config["skill_folders"] = json!(["skills"]);
    s.agent("lead", json!({ "subagents": ["writer"] }), |asked| {
        match (asked.system.starts_with("You write."), asked.step) {
            (false, 0) => calls([task("writer", "x")]),
            (true, 0) => calls([call("load_skill", json!({ "name": "tone" }))]),
            _ => say(asked.results[0].lines().next().unwrap()),
        }
    });
    s.chat("go").await.assert_answers("Be brief.");
    let writer = &s.asked("lead")[1].system;
    assert!(
        writer.starts_with("You write.\n---\nWell.\n\n")
            && writer.contains("\n- tone: The house style\n")
            && !writer.contains("Be brief"),
        "{writer}"
    );

    write(
        &s,
        "team/editor.md",
        "---\nmodel: lead/m\nmax_step: 3\n---\nYou edit.",
    );
    assert_contains(
        s.cli(&["check"], "").await.stderr,
        "CONFIG_INVALID team/editor.md:3: max_step: unknown key",
    );
}

async fn memory_slots_outlive_runs_within_their_scope(mut s: Scenario) {
    let memory =
        json!({ "notes": { "scope": "session" }, "tastes": { "scope": "principal", "items": 1 } });
    s.agent("a", json!({ "memory": memory }), |_| say("ok"));
    s.agent(
        "lead",
        json!({ "memory": memory, "subagents": ["a"] }),
        |asked| match (asked.input().split_once(' '), asked.step) {
            (Some(("recall", query)), 0) => calls([
                call("recall_tastes", json!({ "query": query })),
                task("a", "x"),
            ]),
            (Some((slot, item)), 0) => {
                calls([call(&format!("remember_{slot}"), json!({ "text": item }))])
            }
            _ => say("done"),
        },
    );
    for input in [
        "notes the order is late",
        "tastes likes Tea",
        "tastes likes\njazz",
    ] {
        s.chat(input).await.assert_answers("done");
    }
    s.crash();
    s.chat("recall tea").await;
    let lead = s.last("lead");
    assert!(
        lead.system.contains("\n- the order is late")
            && lead.system.ends_with("\n- likes jazz")
            && !lead.system.contains("Tea"),
        "{}",
        lead.system
    );
    assert_eq!(
        (
            lead.results[0].as_str(),
            s.last("a").tools.len(),
            s.last("a").system
        ),
        ("- likes Tea", 0, "You are a.".to_owned())
    );

    s.rpc("SessionService/DeleteSession", json!({ "sessionId": "s1" }))
        .await;
    s.chat("hello").await;
    assert!(!s.last("lead").system.contains("late") && s.last("lead").system.contains("jazz"));
}

async fn a_repeated_note_does_not_crowd_out_others(mut s: Scenario) {
    let memory = json!({ "tastes": { "scope": "session", "items": 2 } });
    s.agent("lead", json!({ "memory": memory }), |asked| {
        match asked.step {
            0 => calls([call("remember_tastes", json!({ "text": asked.input() }))]),
            _ => say("noted"),
        }
    });
    for note in [
        "No walnuts.",
        "Likes tea.",
        "likes  tea",
        "Likes tea.",
        "Likes tea.",
    ] {
        s.chat(note).await.assert_answers("noted");
    }
    assert_contains(s.last("lead").system, "- Likes tea.\n- No walnuts.");
}

/// A reply that counts its request as a real provider would, or a refusal if that is over `window`
/// tokens.
pub fn counting(asked: &Asked, window: usize, mut answer: Answer) -> Answer {
    let tokens = json!(asked.messages).to_string().len() / 4;
    if tokens > window {
        return Answer::refusal(
            400,
            json!({ "error": { "code": "context_length_exceeded", "message": "too long" } }),
        );
    }
    answer.parts.iter_mut().for_each(|part| {
        *part = part.replace(
            r#""prompt_tokens":10"#,
            &format!(r#""prompt_tokens":{tokens}"#),
        )
    });
    answer
}

async fn old_results_are_pruned_before_the_window_fills(mut s: Scenario) {
    s.tool_with("dump", json!({}), |_| Answer::plain("x".repeat(8000)));
    let lead = |asked: &Asked| {
        counting(
            asked,
            10_000,
            if asked.step < 12 {
                calls([call("dump", json!({}))])
            } else {
                say("done")
            },
        )
    };
    s.agent(
        "lead",
        json!({ "tools": ["dump"], "context_window": 10_000, "max_steps": 20 }),
        lead,
    );
    let reply = s.chat("go").await;
    assert!(
        reply.assert_answers("done").of("provider.retry").is_empty()
            && !reply.of("context.compacted").is_empty()
    );
    let last = s.last("lead");
    assert_eq!((last.messages.len(), last.results[0].len()), (25, 8000));
    assert_contains(&last.messages[2]["content"], "of its 8000 characters");
    assert!(
        s.events(reply.run_id())
            .await
            .iter()
            .filter_map(|event| event["toolDone"]["result"].as_str())
            .all(|result| result.len() == 8000)
    );
}

async fn a_providers_refusal_teaches_the_window_and_old_turns_are_summarised(mut s: Scenario) {
    s.agent("lead", json!({}), |asked| {
        match asked.system.starts_with("Summarise") {
            true => counting(
                asked,
                3000,
                say(if asked.input().contains("swordfish") {
                    "The word is swordfish."
                } else {
                    "Nothing."
                }),
            ),
            false => counting(asked, 3000, say("y".repeat(1500))),
        }
    });
    let mut replies = vec![s.chat("the word is swordfish").await];
    for turn in 0..25 {
        if turn == 15 {
            s.crash();
        }
        replies.push(s.chat("go on").await);
    }
    let count = |kind: &str| {
        replies
            .iter()
            .map(|reply| reply.assert_ends("stop").of(kind).len())
            .sum::<usize>()
    };
    assert_eq!(count("provider.retry"), 1, "the window is learnt once");
    assert!(count("context.compacted") > 2);
    assert_eq!(
        replies
            .iter()
            .map(|reply| reply.done()["usage"]["modelCalls"].as_u64().unwrap())
            .sum::<u64>(),
        26 + count("context.compacted") as u64
    );
    assert!(s.last("lead").users[0].contains("\nThe word is swordfish."));
}

async fn a_message_that_can_never_fit_fails_clearly(mut s: Scenario) {
    s.agent("lead", json!({}), |asked| {
        counting(asked, 3000, say("fine"))
    });
    let refused = s.chat(&"x".repeat(100_000)).await;
    assert_eq!(
        refused.assert_ends("error").done()["error"]["code"],
        "CONTEXT_OVERFLOW"
    );
    s.chat("something shorter").await.assert_answers("fine");
}

async fn one_oversized_message_does_not_shrink_the_window_for_good(mut s: Scenario) {
    s.agent("lead", json!({ "context_window": 10_000 }), |asked| {
        counting(asked, 10_000, say("fine"))
    });
    s.chat("hi").await.assert_answers("fine");
    s.chat(&"x".repeat(44_000)).await.assert_ends("error");
    s.chat("sorry").await.assert_answers("fine");
    for _ in 0..8 {
        assert!(
            s.chat(&"y".repeat(1600))
                .await
                .assert_answers("fine")
                .of("context.compacted")
                .is_empty()
        );
    }
}

async fn a_summary_is_screened_and_an_empty_one_drops_nothing(mut s: Scenario) {
    let first = std::sync::atomic::AtomicBool::new(true);
    let options = json!({
        "context_window": 2000,
        "max_output_tokens": 20,
        "guardrails": [
            { "on": "output", "regex": "SECRET", "replace": "?" },
            { "on": "output", "max_length": 5 },
        ],
    });
    s.agent("lead", options, move |asked| {
        match asked.system.starts_with("Summarise") {
            true if first.swap(false, std::sync::atomic::Ordering::Relaxed) => say(" "),
            true => say(format!(
                "SECRET, capped at {}",
                asked.hit.body["max_tokens"]
            )),
            false => counting(asked, 2000, say("fine")),
        }
    });
    s.chat(&"x".repeat(4000)).await.assert_answers("fine");
    let unshortened = s.chat(&"y".repeat(3000)).await;
    assert!(
        unshortened
            .assert_answers("fine")
            .of("context.compacted")
            .is_empty()
    );
    assert_contains(unshortened.of("provider.retry")[0], "it is empty");
    assert!(
        !s.chat("again")
            .await
            .assert_answers("fine")
            .body
            .contains("SECRET")
    );
    assert!(
        s.last("lead").users[0].contains("\n?, capped at null"),
        "{:?}",
        s.last("lead").users[0]
    );
}

async fn a_blocked_summary_does_not_end_the_session(mut s: Scenario) {
    let options =
        json!({ "context_window": 2000, "guardrails": [{ "on": "output", "regex": "SECRET" }] });
    s.agent("lead", options, |asked| {
        match asked.system.starts_with("Summarise") {
            true => say("SECRET"),
            false => counting(asked, 2000, say("fine")),
        }
    });
    for input in ["x".repeat(4000), "y".repeat(3000), "hi".to_owned()] {
        assert!(
            !s.chat(&input)
                .await
                .assert_answers("fine")
                .body
                .contains("SECRET")
        );
    }
    assert_contains(&s.last("lead").users[0], "blocked by a guardrail");
}

async fn a_summary_that_arrives_during_a_shutdown_is_kept(mut s: Scenario) {
    s.mesh = true;
    s.lease = "1h";
    let ops = Extension::start(|_, _| Value::Null);
    s.config["extensions"]["ops"] = json!({ "url": ops.url });
    let options = json!({ "context_window": 2000, "hooks": { "after_model": "ops/f" } });
    let gate = Gate::default();
    let summary = gate.then(say("in short"));
    s.agent("lead", options, move |asked| {
        match asked.system.starts_with("Summarise") {
            true => summary.clone(),
            false => counting(asked, 2000, say("fine")),
        }
    });
    let in_session = json!({ "sessionId": "s" });
    s.run(&"x".repeat(4000), in_session).await;
    let start = json!({ "agent": "lead", "input": "y".repeat(3000), "sessionId": "s" });
    let run = s.rpc("RunService/StartRun", start).await["run"].take();
    s.until_asked("lead", 2).await;
    let mut leaving = s.take("orchestrator");
    leaving.signal(rustix::process::Signal::TERM);
    until("the drain", async || {
        leaving.log().contains("shutting down").then_some(())
    })
    .await;
    gate.open();
    assert!(leaving.exits_cleanly().await);
    s.add("orchestrator").await;
    assert_eq!(s.finished(text(&run["id"])).await["text"], "fine");
    assert_eq!(s.asked("lead").len(), 3);
}
