//! `load_skill`: returns the instructions of a skill, which the system prompt only lists.

use retinue_config::{
    Skill,
    builtin_tools::{LOAD_SKILL, READ_SKILL_FILE, RUN_SKILL_SCRIPT},
};
use retinue_model::{CallResult, Code};
use serde_json::json;

use super::{Abilities, Availability, Builtin, Definition, ResultSource, list_item, schema};
use crate::{
    arguments::CheckedCall,
    context::Context,
    progress::{Progress, done, halt},
    tasks::Tasks,
};

/// Its instructions name those that matter.
const MAX_FILES_LISTED: usize = 100;

pub(super) static TOOL: Builtin = Builtin {
    name: LOAD_SKILL,
    description: "Returns the instructions of a skill.",
    define,
    availability: Availability::Always,
    result_source: ResultSource::Own,
    call,
};

fn define(Abilities { agent, .. }: &Abilities<'_>) -> Option<Definition> {
    if agent.skills.is_empty() {
        return None;
    }
    let names: Vec<_> = agent.skills.iter().map(|skill| &skill.name).collect();
    let list: String = agent
        .skills
        .iter()
        .map(|skill| list_item(&skill.name, &skill.description))
        .collect();
    Some(Definition {
        input: schema(
            json!({ "name": { "type": "string", "enum": names } }),
            &["name"],
        ),
        instructions: Some(format!(
            "## Available skills\n{list}\nWhen one fits the work, read it with `{LOAD_SKILL}` \
             first."
        )),
    })
}

fn call(cx: &mut Context, _: &mut Tasks, checked: &CheckedCall<'_>) -> Progress<CallResult> {
    let name = checked.arguments.required_text("name")?;
    let mut skills = cx.agent().into_iter().flat_map(|agent| &agent.skills);
    match skills.find(|skill| skill.name == name) {
        Some(skill) => done(checked.result(with_files(skill))),
        None => halt(Code::ToolArgumentsInvalid.because(format!("There is no skill '{name}'."))),
    }
}

fn with_files(skill: &Skill) -> String {
    if skill.files.is_empty() {
        return skill.body.clone();
    }
    let mut text = format!("{}\n\n[Read its files with `{READ_SKILL_FILE}`", skill.body);
    if skill.files.iter().any(|file| file.launcher.is_some()) {
        text += &format!(", and run its scripts with `{RUN_SKILL_SCRIPT}`");
    }
    let paths = skill.files.iter().map(|file| file.path.as_str());
    let mut paths: Vec<_> = paths.take(MAX_FILES_LISTED).collect();
    if skill.files.len() > MAX_FILES_LISTED {
        paths.push("and more");
    }
    format!("{text}: {}]", paths.join(", "))
}
