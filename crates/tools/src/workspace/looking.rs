//! `list_files`, `read_file` and `search_files`.

use bytes::Bytes;
use regex::Regex;
use retinue_agent::{ToolCall, ToolOutput};
use retinue_mesh::batches;
use retinue_model::{
    CallResult, Code, Content, Failure, FileKind, WorkspaceFile, WorkspacePath, as_plain_text,
    as_text, clip,
};
use serde::Deserialize;

use super::Workspace;
use crate::{
    blocking,
    reading::{self, Range},
};

const MAX_LISTED: usize = 1000;
const MAX_MATCHES: usize = 200;
/// How much of a matching line is shown, and how much of that before the match.
const LINE_CHARS: usize = 300;
const BYTES_BEFORE_MATCH: usize = 100;

#[derive(Deserialize)]
struct Place {
    #[serde(default)]
    path: String,
}

#[derive(Deserialize)]
struct Search {
    pattern: String,
}

impl Workspace<'_> {
    pub(super) async fn list(self, call: &ToolCall) -> Result<String, Failure> {
        let files = self.files_in_folder(call).await?;
        let line = |file: &WorkspaceFile| format!("{} ({} bytes)", file.path, file.size);
        let mut lines: Vec<_> = files.iter().take(MAX_LISTED).map(line).collect();
        if files.is_empty() {
            lines.push("There are no files.".to_owned());
        } else if files.len() > MAX_LISTED {
            let more = files.len() - MAX_LISTED;
            lines.push(format!("[There are {more} more. Give a folder as `path`.]"));
        }
        Ok(lines.join("\n"))
    }

    pub(super) async fn read(self, call: &ToolCall) -> Result<ToolOutput, Failure> {
        let Place { path } = reading::arguments(call)?;
        let range: Range = reading::arguments(call)?;
        let (version, data) = self.open(&WorkspacePath::parse(&path)?).await?;
        let file = version.file();
        let room = reading::room(call);
        let content = blocking(move || {
            Ok(match as_plain_text(&data) {
                Some(text) => Content::from(range.of(&text, room)),
                None => Content::with_files(String::new(), [file]),
            })
        });
        Ok(ToolOutput::Whole(Box::new(CallResult {
            sighting: Some(Box::new(version.sighting())),
            ..call.succeeded(content.await?)
        })))
    }

    pub(super) async fn search(self, call: &ToolCall) -> Result<String, Failure> {
        let Search { pattern } = reading::arguments(call)?;
        let pattern = Regex::new(&pattern).map_err(|error| {
            Code::InvalidArgument.because(format!("The pattern is not valid: {error}"))
        })?;
        let mut texts = self.files_in_folder(call).await?;
        texts.retain(|file| FileKind::of(&file.media_type) == FileKind::Text);
        let mut lines = Vec::new();
        for batch in batches(&texts, |file| file.size) {
            let files: Vec<_> = batch.iter().map(WorkspaceFile::file).collect();
            let contents = self.files.read(&self.context.run, &files).await?;
            let with_data =
                |file: &WorkspaceFile| Some((file.path.clone(), contents.get(&file.id)?.clone()));
            let batch = batch.iter().filter_map(with_data).collect();
            let pattern = pattern.clone();
            lines.extend(blocking(move || Ok(matches(&pattern, batch))).await?);
            if lines.len() > MAX_MATCHES {
                lines.truncate(MAX_MATCHES);
                lines.push("[More lines match. Narrow the pattern, or give a `path`.]".to_owned());
                break;
            }
        }
        if lines.is_empty() {
            return Ok("No line matches.".to_owned());
        }
        Ok(lines.join("\n"))
    }

    async fn files_in_folder(self, call: &ToolCall) -> Result<Vec<WorkspaceFile>, Failure> {
        let Place { path } = reading::arguments(call)?;
        let folder = match path.as_str() {
            "" | "." | "./" | "/" => None,
            path => Some(WorkspacePath::parse(path)?),
        };
        self.files_at(folder.as_ref()).await
    }
}

/// One more than are shown, at most.
fn matches(pattern: &Regex, files: Vec<(WorkspacePath, Bytes)>) -> Vec<String> {
    let mut found = Vec::new();
    for (path, data) in files {
        let Some(text) = as_text(&data) else { continue };
        for (line, number) in text.lines().zip(1..) {
            let Some(matched) = pattern.find(line) else {
                continue;
            };
            let start =
                line.floor_char_boundary(matched.start().saturating_sub(BYTES_BEFORE_MATCH));
            let gap = if start > 0 { "…" } else { "" };
            found.push(format!(
                "{path}:{number}: {gap}{}",
                clip(&line[start..], LINE_CHARS)
            ));
            if found.len() > MAX_MATCHES {
                return found;
            }
        }
    }
    found
}
