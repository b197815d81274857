//! What a provider refuses, withholds or cuts short.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use base64::prelude::{BASE64_STANDARD, Engine};

use crate::support::*;

scenarios![a_refused_picture_leaves_the_view_and_its_text_stays];

fn ending(deltas: impl IntoIterator<Item = Value>, reason: &str) -> Answer {
    let chunks = deltas.into_iter().map(|delta| chunk(delta, None));
    Answer::events(chunks.chain([chunk(json!({}), Some(reason))]))
}

fn call_delta(name: &str, arguments: &str) -> Value {
    let function = json!({ "name": name, "arguments": arguments });
    json!({ "tool_calls": [{ "index": 0, "id": "c1", "function": function }] })
}

fn mentions(asked: &Asked, word: &str) -> bool {
    json!(asked.messages).to_string().contains(word)
}

fn pictures(asked: &Asked) -> usize {
    json!(asked.messages)
        .to_string()
        .matches("data:image")
        .count()
}

async fn show(s: &mut Scenario, input: &str, bytes: usize) -> Value {
    let data = BASE64_STANDARD.encode([b"\x89PNG\r\n\x1a\n", &vec![0; bytes][..]].concat());
    let images = json!([{ "data": data, "mediaType": "image/png" }]);
    s.run(input, json!({ "sessionId": "s1", "images": images }))
        .await
}

async fn a_refused_picture_leaves_the_view_and_its_text_stays(mut s: Scenario) {
    s.agent("lead", json!({}), |asked| match pictures(asked) {
        0 => say("fine"),
        _ => Answer::refusal(400, "That cannot be read."),
    });
    assert_eq!(
        show(&mut s, "what is this?", 9).await["error"]["code"],
        "PROVIDER_FAILED"
    );
    let next = s.chat("never mind").await;
    assert_contains(
        &next.assert_answers("fine").of("context.compacted")[0]["notice"],
        "pictures",
    );

    s.crash();
    assert!(
        s.chat("hello")
            .await
            .assert_answers("fine")
            .of("provider.retry")
            .is_empty()
    );
    let listed = s
        .rpc("SessionService/ListMessages", json!({ "sessionId": "s1" }))
        .await;
    let messages = items(&listed["messages"]);
    assert_eq!(
        pluck(&messages[..3], "role"),
        json!(["ROLE_USER", "ROLE_NOTE", "ROLE_USER"])
    );
    assert_eq!(messages[0]["content"], "what is this?");
}

#[tokio::test]
async fn a_refusal_that_is_about_something_else_costs_the_conversation_nothing() {
    let mut s = Scenario::embedded().await;
    s.agent("lead", json!({}), |asked| {
        match asked.input().ends_with("no credit") {
            true => Answer::refusal(400, "Your balance is too low."),
            false => say("fine"),
        }
    });
    show(&mut s, "first", 9).await;
    for _ in 0..2 {
        assert!(
            s.chat("no credit")
                .await
                .assert_ends("error")
                .of("context.compacted")
                .is_empty()
        );
    }
    s.chat("paid").await.assert_answers("fine");
    assert_eq!(
        (s.last("lead").users.len(), pictures(&s.last("lead"))),
        (4, 1)
    );
}

#[tokio::test]
async fn a_filtered_message_or_result_does_not_fail_later_turns() {
    let refused = Answer::refusal(400, json!({ "error": { "code": "content_filter" } }));
    for (filtered, reason) in [
        (refused, "error"),
        (ending([], "content_filter"), "content-filter"),
    ] {
        let mut s = Scenario::embedded().await;
        s.tool_with("browse", json!({}), |_| Answer::plain("a rude page"));
        s.agent(
            "lead",
            json!({ "tools": ["browse"] }),
            move |asked| match asked.input() {
                _ if mentions(asked, "rude") => filtered.clone(),
                input if input.ends_with("browse") && asked.step == 0 => {
                    calls([call("browse", json!({}))])
                }
                _ => say("fine"),
            },
        );
        s.chat("keep this").await.assert_answers("fine");
        s.chat("something rude").await.assert_ends(reason);
        s.chat("sorry").await.assert_answers("fine");
        s.chat("browse").await;
        s.chat("hello").await.assert_answers("fine");
        let last = s.last("lead");
        assert!(
            ["keep this", "sorry", "was left out"]
                .iter()
                .all(|word| mentions(&last, word))
        );
    }
}

#[tokio::test]
async fn a_refused_reply_of_the_models_own_costs_only_that_reply() {
    let refused = Answer::refusal(400, json!({ "error": { "code": "content_filter" } }));
    for filtered in [refused, ending([], "content_filter")] {
        let mut s = Scenario::embedded().await;
        s.agent("lead", json!({}), move |asked| match asked.input() {
            _ if mentions(asked, "rude") => filtered.clone(),
            "tell me a joke" => say("a rude joke"),
            _ => say("fine"),
        });
        for input in ["keep this", "tell me a joke", "hello?", "anybody?"] {
            s.chat(input).await;
        }
        s.chat("hello").await.assert_answers("fine");
        assert!(mentions(&s.last("lead"), "keep this") && mentions(&s.last("lead"), "joke"));
    }
}

#[tokio::test]
async fn neither_a_refusal_by_chance_nor_a_fallbacks_removes_anything() {
    let mut s = Scenario::embedded().await;
    let refusal = Answer::refusal(400, "No.");
    let busy = Answer::refusal(503, "Busy.");
    let answers = [
        say("fine"),
        refusal,
        say("fine"),
        busy.clone(),
        busy,
        say("fine"),
    ];
    s.agent("spare", json!({}), |_| {
        Answer::refusal(400, "Your balance is too low.")
    });
    s.agent(
        "lead",
        json!({ "fallback_models": ["spare/m"] }),
        in_turn(answers),
    );
    s.config["providers"]["lead"]["max_retries"] = 0.into();
    show(&mut s, "first", 9).await;
    for _ in 0..3 {
        assert!(
            s.chat("more")
                .await
                .assert_answers("fine")
                .of("context.compacted")
                .is_empty()
        );
    }
    assert_eq!(pictures(&s.last("lead")), 1);
}

#[tokio::test]
async fn a_fallback_that_is_away_does_not_hold_up_the_search_for_what_was_refused() {
    let mut s = Scenario::embedded().await;
    let is_away = Arc::new(AtomicBool::new(false));
    let away = is_away.clone();
    s.agent("spare", json!({}), move |_| {
        Answer::refusal(
            if away.load(Ordering::Relaxed) {
                503
            } else {
                400
            },
            "",
        )
    });
    s.agent(
        "lead",
        json!({ "fallback_models": ["spare/m"] }),
        |asked| match pictures(asked) {
            0 => say("fine"),
            _ => Answer::refusal(400, "That cannot be read."),
        },
    );
    show(&mut s, "first", 9).await;
    is_away.store(true, Ordering::Relaxed);
    assert!(
        s.chat("never mind")
            .await
            .assert_answers("fine")
            .of("wait.start")
            .is_empty()
    );
}

#[tokio::test]
async fn an_empty_reply_from_a_full_window_leads_to_shortening() {
    let mut s = Scenario::embedded().await;
    s.agent("lead", json!({}), |asked| match asked.hit.bytes.len() {
        ..10_000 => say("fine"),
        _ => ending([], "model_context_window_exceeded"),
    });
    for _ in 0..5 {
        s.chat(&"x".repeat(3000)).await.assert_answers("fine");
    }
}

#[tokio::test]
async fn old_pictures_go_first_when_a_request_is_too_large() {
    let mut s = Scenario::embedded().await;
    s.agent("lead", json!({}), |asked| match asked.hit.bytes.len() {
        ..1_500_000 => say(pictures(asked).to_string()),
        _ => Answer::refusal(413, "<html>"),
    });
    let mut seen = Vec::new();
    for _ in 0..4 {
        seen.push(show(&mut s, "look", 300_000).await["text"].take());
    }
    assert_eq!(seen, ["1", "2", "3", "2"]);

    let too_large = show(&mut s, "and this", 2_000_000).await;
    assert_contains(&too_large["error"]["message"], "HTTP 413");
    s.chat("never mind").await.assert_ends("stop");
    assert!(!mentions(&s.last("lead"), "summary"));
}

#[tokio::test]
async fn pictures_leave_before_their_bytes_pass_what_providers_take() {
    let mut s = Scenario::embedded().await;
    s.agent("lead", json!({}), |asked| say(pictures(asked).to_string()));
    let mut seen = Vec::new();
    for _ in 0..5 {
        seen.push(show(&mut s, "look", 2_900_000).await["text"].take());
    }
    assert_eq!(seen, ["1", "2", "3", "4", "2"]);
}

#[tokio::test]
async fn an_unknown_finish_reason_is_tried_again_and_never_taken_for_an_answer() {
    let mut s = Scenario::embedded().await;
    let half = ending([json!({ "content": "The first ha" })], "out_of_order");
    s.agent(
        "lead",
        json!({}),
        in_turn([half.clone(), say("whole"), half]),
    );
    s.config["providers"]["lead"]["max_retries"] = 1.into();
    s.chat("go").await.assert_answers("whole");
    assert_contains(
        s.chat("go").await.assert_ends("error").done(),
        "out_of_order",
    );
}

#[tokio::test]
async fn the_calls_of_a_withheld_reply_do_not_run() {
    let mut s = Scenario::embedded().await;
    s.tool("send", json!({}));
    let withheld = ending([call_delta("send", "{}")], "content_filter: SAFETY");
    s.agent("lead", json!({ "tools": ["send"] }), steps([withheld]));
    s.chat("go").await.assert_ends("content-filter");
    assert!(s.hits("send").is_empty());
}

#[tokio::test]
async fn a_model_learns_that_its_call_was_cut_and_its_report_outlasts_an_empty_reply() {
    let mut s = Scenario::embedded().await;
    s.tool("save", json!({}));
    let cut = ending([call_delta("save", r#"{"page": "Once upon"#)], "length");
    let report = ending(
        [json!({ "content": "Nine jars." }), call_delta("save", "{}")],
        "tool_calls",
    );
    s.agent(
        "lead",
        json!({ "tools": ["save"] }),
        steps([cut, report, say("")]),
    );
    s.chat("go").await.assert_answers("Nine jars.");
    assert_contains(
        &s.asked("lead")[1].result(0)["error"],
        "limit on output tokens",
    );
    assert_eq!(s.hits("save").len(), 1);
}
