//! The final answer, and checking it against an output schema.

use retinue_config::Schema;
use retinue_proto::{
    Code,
    api::FinishReason,
    mesh::{Conclusion, RepairAsked, entry::Kind},
};
use serde_json::Value;

use super::{Machine, ending::because};
use crate::clip;

impl Machine {
    pub(super) fn output_schema(&self) -> Option<&Schema> {
        self.owner()?.output.as_ref()
    }

    pub(super) fn output_instructions(&self) -> Option<String> {
        let schema = self.output_schema()?.json();
        Some(format!(
            "Your final answer must be only JSON that matches this JSON Schema:\n{schema}"
        ))
    }

    /// The model replied without calls.
    pub(super) fn take_answer(&mut self, reason: FinishReason) {
        let schema = self.output_schema().filter(|_| reason.answered());
        match schema
            .map(|schema| validate(schema, &self.log.turn.last_text))
            .transpose()
        {
            Ok(object_json) => self.conclude(Conclusion {
                object_json,
                ..because(reason)
            }),
            Err(fault) if self.log.turn.repair_asked || self.steps_are_used_up() => {
                let error = Code::OutputInvalid.because(format!(
                    "the answer does not match the output schema: {fault}"
                ));
                self.conclude(Conclusion {
                    error: Some(error.into()),
                    ..because(FinishReason::OutputInvalid)
                });
            }
            Err(fault) => {
                let text = format!(
                    "That answer does not match the schema: {fault}. Reply with only the corrected JSON."
                );
                self.record(Kind::RepairAsked(RepairAsked { text }));
            }
        }
    }
}

/// The answer as compact JSON, or what is wrong with it.
fn validate(schema: &Schema, answer: &str) -> Result<String, String> {
    let value = parse(answer).map_err(|error| format!("it is not JSON ({error})"))?;
    schema
        .check(&value)
        .map_err(|mismatch| clip(&mismatch.message, 2000).into_owned())?;
    Ok(value.to_string())
}

pub(super) fn parse(answer: &str) -> serde_json::Result<Value> {
    serde_json::from_str(answer).or_else(|error| serde_json::from_str(fenced(answer).ok_or(error)?))
}

/// What stands between the first and the last code fence.
fn fenced(answer: &str) -> Option<&str> {
    let (inside, _) = answer.split_once("```")?.1.rsplit_once("```")?;
    Some(
        inside
            .strip_prefix("json")
            .or_else(|| inside.strip_prefix("JSON"))
            .unwrap_or(inside),
    )
}
