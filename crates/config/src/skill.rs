//! Skills, with the files and scripts that come with them.

use std::{
    collections::VecDeque,
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use serde_json::json;

use crate::{
    Action, Tool,
    builtin_tools::{READ_SKILL_FILE, RUN_SKILL_SCRIPT},
    workspace::{text, with_range},
};

/// Far more than any public skill has, unless a package manager has filled its folder.
const MAX_ENTRIES: usize = 5000;
/// The program that runs a script, by the script's extension.
const INTERPRETERS: [(&str, &str); 8] = [
    ("py", "python3"),
    ("sh", "bash"),
    ("bash", "bash"),
    ("js", "node"),
    ("mjs", "node"),
    ("cjs", "node"),
    ("rb", "ruby"),
    ("pl", "perl"),
];

/// Instructions that a model can load when it needs them.
#[derive(Debug)]
pub struct Skill {
    /// Its name.
    pub name: String,
    /// What the model reads to choose it.
    pub description: String,
    /// The instructions.
    pub body: String,
    /// Its folder.
    pub folder: PathBuf,
    /// The other files there, those nearest the top first.
    pub files: Vec<SkillFile>,
}

/// A file that comes with a skill.
#[derive(Debug)]
pub struct SkillFile {
    /// From the skill's folder.
    pub path: String,
    /// How to run it; `None` unless it is a script.
    pub launcher: Option<Launcher>,
}

/// How a script is run.
#[derive(Clone, Copy, Debug)]
pub enum Launcher {
    /// By this program.
    Interpreter(&'static str),
    /// As a program of its own.
    Itself,
}

impl Skill {
    pub(crate) fn new(name: String, description: String, body: String, home: &Path) -> Self {
        let folder = fs::canonicalize(home).unwrap_or_else(|_| home.to_owned());
        Self {
            name,
            description,
            body,
            files: files_in(&folder),
            folder,
        }
    }

    /// The tools that an agent needs for the files of these skills.
    pub fn tools(skills: &[Arc<Self>]) -> Vec<Arc<Tool>> {
        let skill = text("The skill's name");
        let path = text("From the skill's folder, as its instructions have it");
        let mut files = skills.iter().flat_map(|skill| &skill.files).peekable();
        let mut tools = Vec::new();
        if files.peek().is_some() {
            tools.push(Tool::provided(
                READ_SKILL_FILE,
                "Reads a file that comes with a skill.",
                with_range(json!({ "skill": skill, "path": path })),
                &["skill", "path"],
                Action::ReadSkillFile(skills.to_vec()),
            ));
        }
        if files.any(|file| file.launcher.is_some()) {
            tools.push(Tool::provided(
                RUN_SKILL_SCRIPT,
                "Runs a script that comes with a skill, in a sandbox without a network.",
                json!({
                    "skill": skill,
                    "path": path,
                    "args": { "type": "array", "items": { "type": "string" } },
                    "stdin": text("What it reads on its standard input"),
                }),
                &["skill", "path"],
                Action::RunSkillScript(skills.to_vec()),
            ));
        }
        tools
    }
}

/// Leaves out hidden files, and links that lead out of the folder.
fn files_in(top: &Path) -> Vec<SkillFile> {
    let mut files = Vec::new();
    let mut waiting = VecDeque::from([top.to_owned()]);
    for _ in 0..MAX_ENTRIES {
        let Some(path) = waiting.pop_front() else {
            break;
        };
        if !fs::canonicalize(&path).is_ok_and(|target| target.starts_with(top)) {
            continue;
        }
        if let Ok(entries) = fs::read_dir(&path) {
            let entries = entries.flatten();
            let visible =
                entries.filter(|entry| !entry.file_name().to_string_lossy().starts_with('.'));
            let mut paths: Vec<_> = visible.map(|entry| entry.path()).collect();
            paths.sort();
            waiting.extend(paths);
        } else if let Some(name) = path.strip_prefix(top).ok().and_then(Path::to_str)
            && name != "SKILL.md"
            && path.is_file()
        {
            files.push(SkillFile {
                path: name.to_owned(),
                launcher: launcher_of(&path),
            });
        }
    }
    files
}

fn launcher_of(path: &Path) -> Option<Launcher> {
    let Some(extension) = path.extension() else {
        let is_executable = path.metadata().ok()?.permissions().mode() & 0o111 != 0;
        return is_executable.then_some(Launcher::Itself);
    };
    let (_, program) = INTERPRETERS.iter().find(|(known, _)| extension == *known)?;
    Some(Launcher::Interpreter(program))
}
