//! Programs that Retinue starts: `command` tools and MCP servers.

use std::path::{Path, PathBuf};

use crate::{reader::Item, secret::variable_name};

#[derive(Debug)]
pub struct Command {
    pub program: String,
    pub arguments: Vec<String>,
    pub folder: PathBuf,
    /// The variables that it is given from this process's environment.
    pub env: Vec<String>,
    /// More such variables, which are not secrets and so are not redacted from its output.
    pub plain_env: Vec<String>,
    pub sandbox: bool,
    /// Files and folders that it may read from inside a sandbox.
    pub readable: Vec<PathBuf>,
}

impl Command {
    /// The names of all the variables that it is given.
    pub fn variables(&self) -> impl Iterator<Item = &String> {
        self.env.iter().chain(&self.plain_env)
    }

    pub(crate) fn read(item: &Item<'_>, folder: &Path) -> Option<Self> {
        if !item.is_map() {
            return Self::read_words(item, folder);
        }
        let mut fields = item.fields();
        Some(Self {
            env: fields
                .list("env")
                .iter()
                .filter_map(variable_name)
                .collect(),
            plain_env: fields
                .list("plain_env")
                .iter()
                .filter_map(variable_name)
                .collect(),
            sandbox: fields.flag("sandbox"),
            readable: fields
                .texts("read")
                .into_iter()
                .map(PathBuf::from)
                .collect(),
            ..fields.require("run", "[program, argument]", |item| {
                Self::read_words(item, folder)
            })?
        })
    }

    fn read_words(item: &Item<'_>, folder: &Path) -> Option<Self> {
        if item.json().as_array().is_none_or(Vec::is_empty) {
            item.reject(
                "expected a program and its arguments",
                "write a list, such as [python3, tool.py]; no shell is used",
            );
            return None;
        }
        let mut words = item.texts().into_iter();
        let (program, arguments) = (words.next()?, words.collect());
        Some(Self {
            program,
            arguments,
            folder: folder.to_owned(),
            env: Vec::new(),
            plain_env: Vec::new(),
            sandbox: false,
            readable: Vec::new(),
        })
    }
}
