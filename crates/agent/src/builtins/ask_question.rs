//! `ask_question`: asks the user something, as an approval whose decision is the answer.

use std::sync::LazyLock;

use retinue_config::{Schema, builtin_tools};
use retinue_model::{ApprovalKind, CallResult, Question};
use serde_json::{Value, json};

use super::{Availability, Builtin, ResultSource, schema};
use crate::{
    approvals::NewApproval, arguments::CheckedCall, context::Context, progress::Progress,
    tasks::Tasks,
};

pub(super) static TOOL: Builtin = Builtin {
    name: builtin_tools::ASK_QUESTION,
    description: "Asks the user a question and waits for the answer.",
    define: |abilities| abilities.agent.ask_question.then(|| INPUT.clone().into()),
    availability: Availability::Always,
    result_source: ResultSource::Relayed,
    call,
};

static INPUT: LazyLock<Schema> = LazyLock::new(|| {
    let properties = json!({
        "question": { "type": "string" },
        "options": {
            "type": "array",
            "items": { "type": "string" },
            "description": "Answers to choose from",
        },
        "allowFreeText": {
            "type": "boolean",
            "description": "False if the answer must be one of the options",
        },
    });
    schema(properties, &["question"])
});

fn call(cx: &mut Context, _: &mut Tasks, checked: &CheckedCall<'_>) -> Progress<CallResult> {
    let CheckedCall {
        call, arguments, ..
    } = checked;
    let options = arguments.value["options"].as_array().into_iter().flatten();
    let options: Vec<_> = options
        .filter_map(Value::as_str)
        .map(str::to_owned)
        .collect();
    let mut approval = NewApproval::new(
        cx,
        ApprovalKind::Question,
        &call.id,
        &call.name,
        &arguments.json,
    );
    approval.request.question = Some(Question {
        text: arguments.required_text("question")?.to_owned(),
        allow_free_text: options.is_empty() || arguments.value["allowFreeText"] != false,
        options,
    });
    approval.raise_and_wait(cx)
}
