//! Skills, with the files and scripts that come with them.

use std::{
    collections::{HashSet, VecDeque},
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
    /// The fewest files and folders in it that hold all but what is hidden. A sandbox gets these.
    pub parts: Vec<PathBuf>,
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
        let listing = Listing::of(&folder);
        Self {
            name,
            description,
            body,
            files: listing.files(&folder),
            parts: listing.parts(&folder),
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

/// What a skill's folder has, but for hidden files and links that lead out of it.
struct Listing {
    /// Those nearest the top first.
    paths: Vec<PathBuf>,
    /// The folders with something hidden in them, at any depth.
    hiding: HashSet<PathBuf>,
}

impl Listing {
    fn of(top: &Path) -> Self {
        let mut listing = Self {
            paths: Vec::new(),
            // Something may be put at the top later.
            hiding: top.ancestors().map(Path::to_owned).collect(),
        };
        let mut waiting = VecDeque::from([top.to_owned()]);
        for _ in 0..MAX_ENTRIES {
            let Some(path) = waiting.pop_front() else {
                break;
            };
            if !fs::canonicalize(&path).is_ok_and(|target| target.starts_with(top)) {
                continue;
            }
            let entries = fs::read_dir(&path).into_iter().flatten().flatten();
            let (hidden, mut visible): (Vec<_>, Vec<_>) = entries
                .map(|entry| entry.path())
                .partition(|path| is_hidden(path));
            if !hidden.is_empty() {
                listing.hiding.extend(path.ancestors().map(Path::to_owned));
            }
            visible.sort();
            waiting.extend(visible);
            listing.paths.push(path);
        }
        listing
    }

    fn files(&self, top: &Path) -> Vec<SkillFile> {
        let mut files = Vec::new();
        for path in &self.paths {
            if let Some(name) = path.strip_prefix(top).ok().and_then(Path::to_str)
                && name != "SKILL.md"
                && path.is_file()
            {
                files.push(SkillFile {
                    path: name.to_owned(),
                    launcher: launcher_of(path),
                });
            }
        }
        files
    }

    fn parts(&self, top: &Path) -> Vec<PathBuf> {
        let is_part = |path: &&PathBuf| {
            !self.hiding.contains(*path)
                && path
                    .parent()
                    .is_some_and(|folder| self.hiding.contains(folder))
        };
        let parts = self.paths.iter().filter(is_part);
        parts
            .filter_map(|path| path.strip_prefix(top).ok())
            .map(Path::to_owned)
            .collect()
    }
}

fn is_hidden(path: &Path) -> bool {
    path.file_name()
        .is_some_and(|name| name.as_encoded_bytes().starts_with(b"."))
}

fn launcher_of(path: &Path) -> Option<Launcher> {
    let Some(extension) = path.extension() else {
        let is_executable = path.metadata().ok()?.permissions().mode() & 0o111 != 0;
        return is_executable.then_some(Launcher::Itself);
    };
    let (_, program) = INTERPRETERS.iter().find(|(known, _)| extension == *known)?;
    Some(Launcher::Interpreter(program))
}
