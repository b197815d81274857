//! What survives when a conversation is shortened.

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicUsize, Ordering},
};

use crate::{context::counting, support::*};

scenarios![answers_skills_findings_and_task_ids_outlast_summaries];

fn is_summary(asked: &Asked) -> bool {
    asked.system.starts_with("Summarise")
}

fn summaries(s: &Scenario) -> Vec<Asked> {
    s.asked("lead").into_iter().filter(is_summary).collect()
}

/// A long text whose telling word is neither at its start nor at its end.
fn hiding(word: &str, padding: usize) -> String {
    format!("{0} {word} {0}", "x".repeat(padding))
}

async fn answers_skills_findings_and_task_ids_outlast_summaries(mut s: Scenario) {
    let skill = s.folder.path().join("skills/tone");
    std::fs::create_dir_all(&skill).unwrap();
    let body = hiding("be-brief", 300);
    std::fs::write(
        skill.join("SKILL.md"),
        format!("---\ndescription: Style\n---\n{body}"),
    )
    .unwrap();
    s.config["skill_folders"] = json!(["skills"]);
    s.tool_with("read", json!({}), |_| {
        Answer::plain(hiding("in-the-page", 1000))
    });
    s.agent("clerk", json!({}), |_| say(hiding("nine-jars", 300)));
    let first_calls = [
        call("ask_question", json!({ "question": "Any rules?" })),
        call("load_skill", json!({ "name": "tone" })),
        task("clerk", "count"),
    ];
    let options = json!({
        "tools": ["read"],
        "skills": ["tone"],
        "subagents": ["clerk"],
        "ask_question": true,
        "context_window": 6000,
        "max_steps": 50,
        "model_options": { "parallel_tool_calls": false, "stop": "END", "top_p": 0.5 },
    });
    let step = AtomicUsize::new(0);
    s.agent("lead", options, move |asked| {
        if is_summary(asked) {
            return say("Some work was done.");
        }
        let answer = match step.fetch_add(1, Ordering::Relaxed) {
            step @ ..3 => calls([first_calls[step].clone()]),
            ..30 => calls([call("read", json!({ "why": "y".repeat(1000) }))]),
            _ => say("done"),
        };
        counting(asked, 6000, answer)
    });
    let question = s.chat("go").await.pending().remove(0);
    s.decide(&question, json!({ "answer": hiding("blue-shelf", 300) }))
        .await
        .assert_answers("done");

    let summaries = summaries(&s);
    assert!(summaries.len() > 2);
    let sent = ["parallel_tool_calls", "stop", "top_p"].map(|key| &summaries[0].hit.body[key]);
    assert_eq!(json!(sent), json!([null, null, 0.5]));
    assert_contains(summaries[0].input(), "nine-jars");
    assert_contains(summaries[0].input(), "in-the-page");
    s.crash();
    s.chat("and now?").await.assert_answers("done");
    for kept in ["blue-shelf", "be-brief", "task_1 (clerk)"] {
        assert_contains(json!(s.last("lead").messages), kept);
    }
}

#[tokio::test]
async fn a_cut_summary_replaces_nothing_until_the_provider_takes_no_more() {
    let mut s = Scenario::embedded().await;
    let cut = Answer::events([chunk(
        json!({ "content": "The user began by say" }),
        Some("length"),
    )]);
    s.agent(
        "lead",
        json!({ "context_window": 2000 }),
        move |asked| match is_summary(asked) {
            true => cut.clone(),
            false => counting(asked, 2500, say("fine")),
        },
    );
    for word in ["gate-code", "second", "third"] {
        s.chat(&hiding(word, 1500)).await.assert_answers("fine");
    }
    assert_eq!(summaries(&s).len(), 1);
    assert_contains(&s.last("lead").users[0], "gate-code");

    let overflowing = s.chat(&hiding("fourth", 1500)).await;
    let notice = &overflowing.assert_answers("fine").of("context.compacted")[0]["notice"];
    assert_contains(notice, "the oldest messages");
    assert!(s.last("lead").users[0].starts_with("[Earlier messages were left out"));
}

#[tokio::test]
async fn a_fallbacks_window_is_its_own() {
    let mut s = Scenario::embedded().await;
    let is_down = Arc::new(AtomicBool::new(false));
    let down = is_down.clone();
    s.agent("spare", json!({}), |asked| {
        counting(asked, 2000, say("spare"))
    });
    s.agent(
        "lead",
        json!({ "fallback_models": ["spare/m"] }),
        move |asked| match down.load(Ordering::Relaxed) {
            true => Answer::refusal(503, "Busy."),
            false => counting(asked, 200_000, say("fine")),
        },
    );
    s.config["providers"]["lead"]["max_retries"] = 0.into();
    let long = "x".repeat(3000);
    for _ in 0..4 {
        s.chat(&long).await.assert_answers("fine");
    }
    is_down.store(true, Ordering::Relaxed);
    s.chat("still there?").await.assert_answers("spare");
    is_down.store(false, Ordering::Relaxed);
    for _ in 0..6 {
        assert!(
            s.chat(&long)
                .await
                .assert_answers("fine")
                .of("context.compacted")
                .is_empty()
        );
    }
}

#[tokio::test]
async fn a_summary_does_not_read_what_a_later_guardrail_never_saw() {
    let mut s = Scenario::embedded().await;
    s.tool_with("read", json!({}), |_| Answer::plain(hiding("SECRET", 3000)));
    let guardrails = json!([{ "on": "input", "regex": "SECRET", "replace": "?" }]);
    s.agent(
        "desk",
        json!({ "guardrails": guardrails, "context_window": 2000 }),
        |asked| counting(asked, 200_000, say("fine")),
    );
    let read = calls([call("read", json!({}))]);
    let transfer = calls([call("transfer_to_desk", json!({}))]);
    let model = steps([read.clone(), read, transfer]);
    let options = json!({ "tools": ["read"], "handoffs": ["desk"], "context_window": 3000 });
    s.agent("lead", options, move |asked| {
        counting(asked, 200_000, model(asked))
    });
    assert!(
        !s.chat("go")
            .await
            .assert_answers("fine")
            .of("context.compacted")
            .is_empty()
    );
    for _ in 0..3 {
        s.chat(&"y".repeat(3000)).await.assert_answers("fine");
    }
    let asked = s.asked("desk");
    assert!(asked.iter().any(is_summary));
    assert!(
        asked
            .iter()
            .all(|asked| !asked.hit.body.to_string().contains("SECRET"))
    );
}
