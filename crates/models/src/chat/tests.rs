use serde_json::json;

use super::*;

fn assemble(chunks: &[Value]) -> Result<Option<Completion>, Fault> {
    let mut chat = Chat::default();
    let mut received = Received::default();
    for chunk in chunks {
        chat.take(
            &chunk
                .as_str()
                .map_or_else(|| chunk.to_string(), str::to_owned),
            &mut received,
        )?;
    }
    Ok(chat.is_complete().then(|| chat.finish()))
}

fn delta(delta: Value) -> Value {
    json!({ "choices": [{ "index": 0, "delta": delta, "finish_reason": null }] })
}

fn finish(reason: &str) -> Value {
    json!({ "choices": [{ "delta": {}, "finish_reason": reason }] })
}

fn fragment(index: Option<i64>, id: &str, name: &str, arguments: impl Into<Value>) -> Value {
    delta(json!({
        "tool_calls": [
            {
                "index": index,
                "id": id,
                "function": { "name": name, "arguments": arguments.into() },
            },
        ],
    }))
}

#[track_caller]
fn assert_calls(fragments: &[Value], expected: &[&str]) {
    let reply = assemble(&[fragments, &[finish("stop")]].concat())
        .unwrap()
        .unwrap();
    let calls: Vec<_> = reply
        .calls
        .iter()
        .map(|call| format!("{} {}", call.name, call.arguments))
        .collect();
    assert_eq!(calls, expected);
}

#[test]
fn interleaved_calls_are_told_apart_by_index() {
    let first = Some(0);
    let second = Some(1);
    let fragments = [
        fragment(first, "a", "f", "{\"n\""),
        fragment(second, "b", "g", "{"),
        fragment(first, "", "", ":1}"),
        fragment(second, "", "", "}"),
    ];
    assert_calls(&fragments, &["f {\"n\":1}", "g {}"]);
}

#[test]
fn calls_without_an_index_are_told_apart_by_id() {
    let fragments = [
        fragment(None, "a", "f", "{\"n\""),
        fragment(None, "", "", ":1}"),
        fragment(None, "b", "f", "{\"n\":2}"),
    ];
    assert_calls(&fragments, &["f {\"n\":1}", "f {\"n\":2}"]);
}

#[test]
fn a_reused_index_and_id_still_give_separate_calls() {
    for id in ["", "call_0"] {
        let whole = [
            fragment(Some(0), id, "f", "{\"n\":1}"),
            fragment(Some(0), id, "f", "{\"n\":2}"),
            fragment(Some(0), id, "g", ""),
        ];
        assert_calls(&whole, &["f {\"n\":1}", "f {\"n\":2}", "g {}"]);
        let headed = [
            (id, "f", ""),
            ("", "", "{\"n\":1}"),
            (id, "f", ""),
            ("", "", "{\"n\":2}"),
        ];
        assert_calls(
            &headed.map(|(id, name, piece)| fragment(Some(0), id, name, piece)),
            &["f {\"n\":1}", "f {\"n\":2}"],
        );
    }
}

#[test]
fn repeats_within_one_call_do_not_make_another() {
    let pieces = ["{\"n\"", ":1}", ""];
    assert_calls(
        &pieces.map(|piece| fragment(Some(0), "a", "f", piece)),
        &["f {\"n\":1}"],
    );
    assert_calls(
        &[
            fragment(Some(0), "a", "f", "{\"n\""),
            fragment(Some(0), "b", "f", ":1}"),
        ],
        &["f {\"n\":1}"],
    );
    assert_calls(
        &[
            fragment(Some(0), "a", "f", "{\"n\":1}"),
            fragment(Some(0), "a", "f", "{\"n\":1}"),
        ],
        &["f {\"n\":1}"],
    );
    assert_calls(
        &[
            fragment(Some(0), "a", "f", "{}"),
            fragment(Some(0), "", "", "{\"n\":1}"),
        ],
        &["f {\"n\":1}"],
    );
}

#[test]
fn a_name_may_come_in_pieces_and_one_chunk_may_hold_twins() {
    assert_calls(
        &[
            fragment(Some(0), "a", "get_", ""),
            fragment(Some(0), "", "weather", "{}"),
        ],
        &["get_weather {}"],
    );
    let twin = json!({ "id": "a", "function": { "name": "f", "arguments": "{\"n\":1}" } });
    assert_calls(
        &[delta(json!({ "tool_calls": [twin, twin] }))],
        &["f {\"n\":1}", "f {\"n\":1}"],
    );
}

#[test]
fn parsed_or_absent_arguments_become_json_text() {
    assert_calls(
        &[
            fragment(Some(0), "a", "f", json!({ "n": 1 })),
            fragment(Some(1), "b", "g", Value::Null),
        ],
        &["f {\"n\":1}", "g {}"],
    );
}

#[test]
fn a_call_cut_off_before_its_arguments_is_not_taken_for_one_without_any() {
    let reply = assemble(&[fragment(Some(0), "a", "delete", ""), finish("length")])
        .unwrap()
        .unwrap();
    assert_eq!(reply.calls[0].arguments, "");
}

#[test]
fn a_reply_is_whole_only_once_the_server_says_so() {
    let text = delta(json!({ "content": "hi" }));
    assert!(assemble(std::slice::from_ref(&text)).unwrap().is_none());
    assert!(assemble(&[json!("[DONE]")]).unwrap().is_none());
    assert_eq!(
        assemble(&[text.clone(), json!("[DONE]")])
            .unwrap()
            .unwrap()
            .text,
        "hi"
    );
    let reply = assemble(&[text, finish("tool_calls")]).unwrap().unwrap();
    assert_eq!(reply.finish_reason, FinishReason::Stop);
}

#[test]
fn usage_is_unknown_unless_it_is_reported() {
    let usage = |usage: Value| {
        assemble(&[finish("stop"), json!({ "usage": usage })])
            .unwrap()
            .unwrap()
            .usage
    };
    assert_eq!(usage(Value::Null), None);
    assert_eq!(
        usage(json!({ "prompt_tokens": 0, "completion_tokens": 0 })),
        None
    );
    let reported = usage(json!({
        "prompt_tokens": 9.0,
        "completion_tokens": 2,
        "prompt_tokens_details": { "cached_tokens": 4 },
    }))
    .unwrap();
    assert_eq!(
        (
            reported.total_tokens(),
            reported.cached_tokens,
            reported.reasoning_tokens
        ),
        (Some(11), Some(4), None)
    );
}

#[test]
fn an_error_inside_the_stream_is_retried() {
    let fault = assemble(&[json!({ "error": { "message": "overloaded" } })]).unwrap_err();
    assert!(
        fault.cause.contains("overloaded")
            && fault
                .delay_before_retry(std::time::Duration::ZERO)
                .is_some()
    );
}

#[test]
fn reasoning_blocks_are_kept_whole() {
    let detail = |fields: Value| delta(json!({ "reasoning_details": [fields] }));
    let chunks = [
        detail(json!({ "type": "reasoning.text", "index": 0, "text": "Let me ", "signature": "" })),
        detail(
            json!({ "type": "reasoning.text", "index": 0, "text": "think", "signature": "sig" }),
        ),
        finish("stop"),
    ];
    let attached: Value =
        serde_json::from_str(&assemble(&chunks).unwrap().unwrap().provider_json).unwrap();
    assert_eq!(
        attached["reasoning_details"],
        json!([
            { "type": "reasoning.text", "index": 0, "text": "Let me think", "signature": "sig" },
        ])
    );
}

#[test]
fn tokens_are_counted_wherever_a_server_reports_them() {
    let usage = json!({
        "prompt_tokens": 100,
        "completion_tokens": 10,
        "total_tokens": 410,
        "num_cached_tokens": 60,
        "prompt_tokens_details": { "cache_write_tokens": 30 },
    });
    let reply = assemble(&[finish("stop"), json!({ "usage": usage })])
        .unwrap()
        .unwrap();
    let usage = reply.usage.unwrap();
    assert_eq!(usage.output_tokens, Some(310));
    assert_eq!(usage.cached_tokens, Some(60));
    assert_eq!(reply.cache_write_tokens, 30);
}
