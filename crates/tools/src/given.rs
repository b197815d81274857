//! What a tool has given, before its files are stored.

use bytes::Bytes;
use retinue_mesh::{Files, NewFile};
use retinue_model::{Content, Failure, MAX_FILES, MAX_NAME_BYTES, RunContext, name_for};
use retinue_proto::limits::MAX_FILE_BYTES;

/// Shorter runs of text are most of any compressed file, and no secret is that short.
const MIN_SECRET_BYTES: usize = 4;

#[derive(Default)]
pub(crate) struct Given {
    pub text: String,
    pub files: Vec<GivenFile>,
}

/// Its bytes decide what it is, whatever its tool has said.
pub(crate) struct GivenFile {
    /// May be empty.
    pub name: String,
    pub data: Bytes,
}

impl From<String> for Given {
    fn from(text: String) -> Self {
        Self {
            text,
            files: Vec::new(),
        }
    }
}

impl Given {
    pub fn file(name: String, data: impl Into<Bytes>) -> Self {
        let data = data.into();
        Self {
            text: String::new(),
            files: vec![GivenFile { name, data }],
        }
    }

    /// A file cannot be redacted, so one that quotes a secret is left out.
    pub fn withhold_files_with_secrets(&mut self, redact: impl Fn(String) -> String) {
        let is_clean = |file: &GivenFile| {
            let words = file.data.utf8_chunks().map(|chunk| chunk.valid());
            let mut text = file.name.clone();
            text.extend(words.filter(|words| words.len() >= MIN_SECRET_BYTES));
            redact(text.clone()) == text
        };
        let count = self.files.len();
        self.files.retain(is_clean);
        if self.files.len() < count {
            self.text += "\n[A file is left out, because it holds one of the tool's secrets.]";
        }
    }

    /// The call did succeed, so files beyond the limits are left out and not refused.
    pub async fn store(self, files: &Files, run: &RunContext) -> Result<Content, Failure> {
        let Self {
            mut text,
            files: given,
        } = self;
        let mut room = MAX_FILE_BYTES;
        let mut left_out = 0;
        let mut kept = Vec::new();
        for GivenFile { name, data } in given {
            if kept.len() == MAX_FILES || data.len() > room {
                left_out += 1;
                continue;
            }
            room -= data.len();
            let mut new = NewFile::examine(usable_name(&name), data).await?;
            if new.file.name.is_empty() {
                new.file.name = name_for(&new.file.id, &new.file.media_type);
            }
            kept.push(new);
        }
        if left_out > 0 {
            text += &format!(
                "\n[{left_out} file(s) are left out: a result may have {MAX_FILES}, of {} MiB \
                 together.]",
                MAX_FILE_BYTES >> 20
            );
        }
        if !kept.is_empty() {
            Box::pin(files.store(run, &kept)).await?;
        }
        Ok(Content::with_files(
            text,
            kept.into_iter().map(|new| new.file),
        ))
    }
}

/// The last part of what may be a path or a URI.
fn usable_name(given: &str) -> String {
    let name = given.rsplit(['/', '\\']).next().unwrap_or(given);
    let name = name.trim().replace(char::is_control, "");
    name[..name.floor_char_boundary(MAX_NAME_BYTES)].to_owned()
}
