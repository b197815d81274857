//! The tools that a run's caller brings.

use retinue_model::{CallerTool, Code, Failure};
use serde_json::json;

use crate::{Action, Schema, Tool, fingerprint, tool::Settings};

impl Tool {
    /// Fails if a schema cannot be used.
    pub fn all_of_caller(given: &[CallerTool]) -> Result<Vec<Self>, Failure> {
        let tool = |given: &CallerTool| {
            let input = input_of(given).map_err(|cause| {
                Code::InvalidArgument.because(format!(
                    "the `input_schema_json` of the caller tool `{}` is not usable: {cause}",
                    given.name
                ))
            })?;
            Ok(Settings::default().tool(
                given.name.clone(),
                given.description.clone(),
                input,
                Action::Caller,
                fingerprint([&given.name, &given.input_schema_json]),
            ))
        };
        given.iter().map(tool).collect()
    }
}

fn input_of(tool: &CallerTool) -> Result<Schema, String> {
    let schema = match tool.input_schema_json.as_str() {
        "" => json!({}),
        text => serde_json::from_str(text).map_err(|error| format!("not JSON ({error})"))?,
    };
    Schema::compile_input(schema)
}
