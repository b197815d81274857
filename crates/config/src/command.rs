//! Programs that Retinue starts: `command` tools and MCP servers.

use std::path::{Component, Path, PathBuf};

use crate::{reader::Item, secret::variable_name, survey::Note};

const ABOUT_WORKSPACE: &str = "Whether a tool's command works in the session's workspace, in a \
    sandbox; by default, if its agent has one and it has `sandbox` and no `env`";

/// A program to start. No shell is used.
#[derive(Debug)]
pub struct Command {
    /// Its name or path.
    pub program: String,
    /// Its arguments.
    pub arguments: Vec<String>,
    /// Its working folder, which is the configuration's.
    pub folder: PathBuf,
    /// The variables that it is given from this process's environment.
    pub env: Vec<String>,
    /// More such variables, which are not secrets and so are not redacted from its output.
    pub plain_env: Vec<String>,
    /// Whether it runs under bubblewrap.
    pub sandbox: bool,
    /// Files and folders that it may read from inside a sandbox.
    pub readable: Vec<PathBuf>,
    /// Whether it works in the session's workspace; `None`
    /// leaves that to [`crate::Tool::uses_workspace`].
    pub workspace: Option<bool>,
}

impl Command {
    /// The names of all the variables that it is given.
    pub fn variables(&self) -> impl Iterator<Item = &String> {
        self.env.iter().chain(&self.plain_env)
    }

    pub(crate) fn read(item: &Item<'_>, folder: &Path) -> Option<Self> {
        if !item.takes_map() {
            return Self::read_words(item, folder);
        }
        let mut fields = item.fields();
        let about =
            "Environment variables that it is given; their values are redacted from its output";
        let env = fields.key("env", about).list();
        let about =
            "More variables that it is given, whose values are not secret and are not redacted";
        let plain_env = fields.safety_key("plain_env", about).list();
        let readable = fields
            .key("read", "Paths that it may read inside the sandbox")
            .list();
        let run = fields.key("run", "The program and its arguments");
        let workspace = fields
            .safety_key("workspace", ABOUT_WORKSPACE)
            .read(Item::flag);
        if workspace == Some(true) {
            readable.iter().for_each(check_leaves_workspace);
        }
        Some(Self {
            env: env.iter().filter_map(variable_name).collect(),
            plain_env: plain_env.iter().filter_map(variable_name).collect(),
            sandbox: fields
                .safety_key("sandbox", "Runs it under bubblewrap")
                .flag(),
            readable: readable
                .iter()
                .filter_map(Item::str)
                .map(PathBuf::from)
                .collect(),
            workspace,
            ..run.require("[program, argument]", |item| Self::read_words(item, folder))?
        })
    }

    fn read_words(item: &Item<'_>, folder: &Path) -> Option<Self> {
        item.note(|| Note::List);
        item.note(|| Note::Keyword("minItems", 1.into()));
        if item.json().as_array().is_none_or(Vec::is_empty) {
            item.reject(
                "expected a program and its arguments",
                "write a list, such as [python3, tool.py]; no shell is used",
            );
            return None;
        }
        let mut words = item.texts().into_iter();
        let program = words.next()?;
        let arguments = words.collect();
        Some(Self {
            program,
            arguments,
            folder: folder.to_owned(),
            env: Vec::new(),
            plain_env: Vec::new(),
            sandbox: false,
            readable: Vec::new(),
            workspace: None,
        })
    }
}

fn check_leaves_workspace(readable: &Item<'_>) {
    let is_own_folder = |path: &str| {
        Path::new(path)
            .components()
            .all(|part| part == Component::CurDir)
    };
    if readable.json().as_str().is_some_and(is_own_folder) {
        readable.reject(
            "this would cover the workspace, which is the command's folder",
            "name the files or folders that it needs",
        );
    }
}
