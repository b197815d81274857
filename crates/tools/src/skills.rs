//! The files and scripts that come with skills.

use std::{
    io::{self, Read},
    path::{Path, PathBuf},
    sync::Arc,
};

use retinue_agent::ToolCall;
use retinue_config::{Command, Launcher, Skill, SkillFile};
use retinue_model::{Failure, as_plain_text, clip};
use retinue_proto::{ids, limits::MAX_FILE_BYTES};
use serde::Deserialize;

use crate::{
    blocking, failed,
    given::Given,
    reading::{self, Range, invalid},
};

/// Where a sandbox has each of its agent's skills.
const HOME: &str = "/skills";
const MAX_PATHS_IN_ERROR: usize = 50;

#[derive(Deserialize)]
struct Named {
    skill: String,
    path: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ScriptInput {
    args: Vec<String>,
    stdin: String,
}

pub(crate) fn place_in_sandbox(skill: &Skill) -> PathBuf {
    Path::new(HOME).join(&*ids::tool_name(&skill.name))
}

pub(crate) async fn read(skills: &[Arc<Skill>], call: &ToolCall) -> Result<Given, Failure> {
    let (skill, file) = find(skills, call)?;
    let range: Range = reading::arguments(call)?;
    let room = reading::room(call);
    let name = file.path.clone();
    let path = skill.folder.join(&name);
    blocking(move || {
        let cannot_read = |error: io::Error| failed(format!("Cannot read `{name}`: {error}"));
        let opened = std::fs::File::open(path).map_err(cannot_read)?;
        let mut data = Vec::new();
        let mut start = opened.take(MAX_FILE_BYTES as u64 + 1);
        start.read_to_end(&mut data).map_err(cannot_read)?;
        Ok(match as_plain_text(&data) {
            Some(text) => range.of(&text, room).into(),
            None => Given::file(name, data),
        })
    })
    .await
}

/// The command that runs the script which a call names, and its standard input.
pub(crate) fn script(skills: &[Arc<Skill>], call: &ToolCall) -> Result<(Command, String), Failure> {
    let (skill, file) = find(skills, call)?;
    let input: ScriptInput = reading::arguments(call)?;
    let home = place_in_sandbox(skill).display().to_string();
    // The system's own programs, since the sandbox has no others.
    let mut arguments = vec![
        "PATH=/usr/local/bin:/usr/bin:/bin".to_owned(),
        "HOME=/tmp".to_owned(),
        "LANG=C.UTF-8".to_owned(),
        format!("PYTHONPATH={home}"),
    ];
    match file.launcher {
        Some(Launcher::Interpreter(program)) => arguments.push(program.to_owned()),
        Some(Launcher::Itself) => {}
        None => return Err(invalid(format!("`{}` is not a script.", file.path))),
    }
    arguments.push(format!("{home}/{}", file.path));
    arguments.extend(input.args);
    let command = Command {
        program: "/usr/bin/env".to_owned(),
        arguments,
        folder: skill.folder.clone(),
        env: Vec::new(),
        plain_env: Vec::new(),
        sandbox: true,
        readable: Vec::new(),
        workspace: None,
    };
    Ok((command, input.stdin))
}

/// Only what was found in a skill's folder can be named, so no path leads out of it.
fn find<'a>(
    skills: &'a [Arc<Skill>],
    call: &ToolCall,
) -> Result<(&'a Skill, &'a SkillFile), Failure> {
    let named: Named = reading::arguments(call)?;
    let Some(skill) = skills.iter().find(|skill| skill.name == named.skill) else {
        return Err(invalid(format!(
            "There is no skill '{}'.",
            clip(&named.skill, 200)
        )));
    };
    let path = named.path.trim_start_matches("./");
    let Some(file) = skill.files.iter().find(|file| file.path == path) else {
        let paths = skill.files.iter().map(|file| file.path.as_str());
        let paths: Vec<_> = paths.take(MAX_PATHS_IN_ERROR).collect();
        return Err(invalid(format!(
            "The skill has no file `{}`. It has: {}",
            clip(path, 200),
            paths.join(", ")
        )));
    };
    Ok((skill, file))
}
