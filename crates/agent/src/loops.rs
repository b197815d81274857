//! Breaking a loop in which a model makes the same failing calls again and again.
//!
//! It is told at the second time, made to answer after the third, and stopped after the fifth.

use retinue_model::{CallResult, Code, Failure};
use serde_json::{Map, Value};

use crate::{context::Context, results::ADVICE_KEY};

const MUST_ANSWER_AFTER: u32 = 3;
const STOPPED_AFTER: u32 = 5;

const ADVICE: &str = "This same call has failed in the same way before. Do not make it again. \
    Do something else, or answer with what you have.";

/// Changes the advice in the result of a call that has failed like this before.
pub(crate) fn advise(cx: &Context, mut result: CallResult) -> CallResult {
    let log = cx.log();
    if let (Some(call), Some(failure)) = (log.call(&result.call_id), &result.error)
        && log.turn.repeats.has_failed_before(call, failure)
        && let Ok(mut fields) = serde_json::from_str::<Map<_, _>>(result.content.text())
    {
        fields.insert(ADVICE_KEY.to_owned(), ADVICE.into());
        result.content.set_text(Value::Object(fields).to_string());
    }
    result
}

pub(crate) fn must_answer(cx: &Context) -> bool {
    cx.log().turn.repeats.of_last_step() >= MUST_ANSWER_AFTER
}

/// Not every server can keep its model from calling tools.
pub(crate) fn check(cx: &Context) -> Result<(), Failure> {
    if cx.log().turn.repeats.of_last_step() < STOPPED_AFTER {
        return Ok(());
    }
    Err(Code::LimitExceeded.because(format!(
        "the model made the same failing calls in {STOPPED_AFTER} steps; \
         see their errors, and mend the tool or the agent's instructions"
    )))
}
