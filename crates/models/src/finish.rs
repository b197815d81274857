//! The words in which providers say why a reply has ended.

use retinue_model::{FinishReason, clip};

use crate::{Fault, wire::Received};

/// Whether there are calls to run is read from the reply itself, which servers get right more
/// often.
const WHOLE: [&str; 12] = [
    "stop",
    "stop_sequence",
    "end_turn",
    "pause_turn",
    "eos",
    "eos_token",
    "complete",
    "completed",
    "tool_call",
    "tool_calls",
    "tool_use",
    "function_call",
];
const CUT: [&str; 5] = [
    "length",
    "max_tokens",
    "max_output_tokens",
    "model_length",
    WINDOW_EXCEEDED,
];
const WINDOW_EXCEEDED: &str = "model_context_window_exceeded";
const FILTERED: [&str; 7] = [
    "content_filter",
    "refusal",
    "safety",
    "sensitive",
    "recitation",
    "prohibited_content",
    "guardrail_intervened",
];
const BROKEN: [&str; 3] = ["error", "insufficient_system_resource", "network_error"];

/// A word that is not known may stand for any failure, so its reply is never taken for an answer.
pub(crate) fn reason(said: &str, received: &Received) -> Result<FinishReason, Fault> {
    if said == WINDOW_EXCEEDED && received.is_empty() {
        return Err(Fault::overflow(
            "the conversation fills the model's context window",
        ));
    }
    // Gemini adds its own reason after a colon.
    let word = said.split_once(':').map_or(said, |(word, _)| word);
    let is_in = |words: &[&str]| words.iter().any(|known| known.eq_ignore_ascii_case(word));
    if is_in(&WHOLE) {
        return Ok(FinishReason::Stop);
    }
    if is_in(&CUT) {
        return Ok(FinishReason::Length);
    }
    if is_in(&FILTERED) {
        return Ok(FinishReason::ContentFilter);
    }
    let cause = format!("the provider ended the reply with `{}`", clip(said, 100));
    let fault = if is_in(&BROKEN) {
        Fault::failing(cause)
    } else {
        Fault::garbled(cause)
    };
    Err(fault.after_output(0))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fault::FaultKind;

    #[test]
    fn only_a_known_word_ends_a_reply_well() {
        for (said, expected) in [
            ("STOP", Ok(FinishReason::Stop)),
            ("model_length", Ok(FinishReason::Length)),
            (WINDOW_EXCEEDED, Err(FaultKind::Permanent)),
            (
                "content_filter: RECITATION",
                Ok(FinishReason::ContentFilter),
            ),
            ("insufficient_system_resource", Err(FaultKind::Failing)),
            (
                "function_call_filter: MALFORMED_FUNCTION_CALL",
                Err(FaultKind::Garbled),
            ),
            ("gave_up", Err(FaultKind::Garbled)),
        ] {
            assert_eq!(
                reason(said, &Received::default()).map_err(|fault| fault.kind),
                expected,
                "{said}"
            );
        }
    }
}
