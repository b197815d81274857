//! The final answer, and checking it against an output schema.

use retinue_config::Schema;
use retinue_model::{Code, Conclusion, EntryKind, FinishReason, clip};
use serde_json::Value;

use crate::{context::Context, steps};

const MAX_FAULT_CHARS: usize = 2000;

pub(crate) fn schema(cx: &Context) -> Option<&Schema> {
    cx.scope.first_agent()?.output.as_ref()
}

pub(crate) fn instructions(cx: &Context) -> Option<String> {
    let schema = schema(cx)?.json();
    Some(format!(
        "Your final answer must be only JSON that matches this JSON Schema:\n{schema}"
    ))
}

/// The model has replied without calls. `None` if it is asked to correct its answer.
pub(crate) fn take_answer(cx: &mut Context, reason: FinishReason) -> Option<Conclusion> {
    let Some(schema) = schema(cx).filter(|_| reason.answered()) else {
        return Some(Conclusion::because(reason));
    };
    let fault = match validate(schema, cx.log().turn.text(reason)) {
        Ok(json) => {
            return Some(Conclusion {
                object_json: Some(json),
                ..Conclusion::because(reason)
            });
        }
        Err(fault) => fault,
    };
    if cx.log().turn.repair_asked || steps::are_used_up(cx) {
        let cause = format!("the answer does not match the output schema: {fault}");
        let error = Code::OutputInvalid.because(cause);
        return Some(Conclusion::with_error(FinishReason::OutputInvalid, error));
    }
    cx.record(EntryKind::RepairAsked(format!(
        "That answer does not match the schema: {fault}. Reply with only the corrected JSON."
    )));
    None
}

/// The answer as compact JSON, or what is wrong with it.
fn validate(schema: &Schema, answer: &str) -> Result<String, String> {
    let value = parse(answer).map_err(|error| format!("it is not JSON ({error})"))?;
    schema
        .check(&value)
        .map_err(|mismatch| clip(&mismatch.message, MAX_FAULT_CHARS).into_owned())?;
    Ok(value.to_string())
}

pub(crate) fn parse(answer: &str) -> serde_json::Result<Value> {
    serde_json::from_str(answer).or_else(|error| serde_json::from_str(fenced(answer).ok_or(error)?))
}

/// What stands between the first and the last code fence.
fn fenced(answer: &str) -> Option<&str> {
    let (_, rest) = answer.split_once("```")?;
    let (inside, _) = rest.rsplit_once("```")?;
    Some(
        inside
            .strip_prefix("json")
            .or_else(|| inside.strip_prefix("JSON"))
            .unwrap_or(inside),
    )
}
