//! Files, as messages and results name them. Their bytes are stored apart, once for each owner.

use std::borrow::Cow;

use retinue_proto::api;

use crate::{BYTES_PER_TOKEN, CaughtFile, FileId, Principal, RunContext, Tenant, WorkspacePath};

/// The most files in one message or result.
pub const MAX_FILES: usize = 20;
/// The longest name that file systems take.
pub const MAX_NAME_BYTES: usize = 255;
/// The media type of bytes that are nothing else.
pub const BINARY: &str = "application/octet-stream";

const PDF: &str = "application/pdf";
const PICTURES: [&str; 4] = ["image/png", "image/jpeg", "image/gif", "image/webp"];
const PICTURE_HEADER_BYTES: usize = 16;
/// What follows the last `/` or `+` in the types of text that do not begin with `text/`.
const TEXT_FORMATS: [&str; 11] = [
    "json",
    "jsonl",
    "x-ndjson",
    "xml",
    "yaml",
    "x-yaml",
    "toml",
    "javascript",
    "sql",
    "x-sh",
    "rfc822",
];

pub(crate) const TOKENS_PER_PICTURE: u64 = 1500;
/// A page of a PDF is about 2,000 tokens, and anything from 5 KB to 5 MB. The provider's count
/// soon takes the place of this guess.
const PDF_BYTES_PER_TOKEN: u64 = 40;
const MIN_PDF_TOKENS: u64 = 2000;
const MAX_PDF_TOKENS: u64 = 40_000;
/// A model is shown no more of a text than half its context window, which is usually this.
const MAX_TEXT_TOKENS: u64 = 100_000;

/// A file, without its bytes.
#[derive(Clone, Debug, PartialEq)]
pub struct File {
    /// Names its bytes.
    pub id: FileId,
    /// What people and models call it.
    pub name: String,
    /// Such as `application/pdf`.
    pub media_type: String,
    /// In bytes.
    pub size: u32,
    /// Its place in the workspace, if it comes from there.
    pub path: Option<WorkspacePath>,
}

/// What a file is to a model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileKind {
    /// Text in any format.
    Text,
    /// A PNG, JPEG, GIF or WebP file.
    Picture,
    /// A PDF.
    Pdf,
    /// One that no model reads.
    Other,
}

/// Whose files. Nobody else can reach them, or learn that the same bytes are stored.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct FileOwner {
    /// The tenant.
    pub tenant: Tenant,
    /// The principal.
    pub principal: Principal,
}

impl File {
    /// What it is to a model.
    pub fn kind(&self) -> FileKind {
        FileKind::of(&self.media_type)
    }

    /// Its size in a model's context window, roughly.
    pub fn estimated_tokens(&self) -> u64 {
        let size = u64::from(self.size);
        match self.kind() {
            FileKind::Text => size.div_ceil(BYTES_PER_TOKEN).min(MAX_TEXT_TOKENS),
            FileKind::Picture => TOKENS_PER_PICTURE,
            FileKind::Pdf => (size / PDF_BYTES_PER_TOKEN).clamp(MIN_PDF_TOKENS, MAX_PDF_TOKENS),
            FileKind::Other => 0,
        }
    }

    /// Becomes the copy that guardrails made of it, if they made one.
    pub fn mask(&mut self, caught_files: &[CaughtFile]) {
        for caught in caught_files {
            if let Some(original) = &caught.original
                && let Some(copy) = &caught.copy
                && original.id == self.id.as_str()
            {
                *self = Self {
                    name: self.name.clone(),
                    ..copy.clone().into()
                };
                return;
            }
        }
    }

    /// Where an agent with a workspace finds it.
    pub fn place_in_workspace(&self) -> WorkspacePath {
        match &self.path {
            Some(path) => path.clone(),
            None => WorkspacePath::of_attachment(self),
        }
    }

    /// Whether a text has its name, and not only as a part of a longer one.
    pub fn is_named_in(&self, text: &str) -> bool {
        let is_in_word = |letter: char| letter.is_ascii_alphanumeric() || "_-".contains(letter);
        text.match_indices(&self.name).any(|(start, name)| {
            let after = &text[start + name.len()..];
            let after = after.strip_prefix('.').unwrap_or(after);
            !text[..start].ends_with(is_in_word) && !after.starts_with(is_in_word)
        })
    }
}

impl FileKind {
    /// By a media type in lower case, without parameters.
    pub fn of(media_type: &str) -> Self {
        let format = media_type.rsplit(['/', '+']).next().unwrap_or(media_type);
        if media_type == PDF {
            Self::Pdf
        } else if PICTURES.contains(&media_type) {
            Self::Picture
        } else if media_type.starts_with("text/") || TEXT_FORMATS.contains(&format) {
            Self::Text
        } else {
            Self::Other
        }
    }
}

impl FileOwner {
    /// The owner of a run's files.
    pub fn of(run: &RunContext) -> Self {
        Self {
            tenant: run.caller.tenant.clone(),
            principal: run.conversation_owner().clone(),
        }
    }
}

/// The media type of a PDF or a picture, by its first bytes.
pub fn media_signature(data: &[u8]) -> Option<&'static str> {
    if data.trim_ascii_start().starts_with(b"%PDF-") {
        return Some(PDF);
    }
    // A text can begin with a GIF's signature, but no picture's header is all letters.
    let is_letter = |byte: &u8| byte.is_ascii_graphic() || byte.is_ascii_whitespace();
    if data.iter().take(PICTURE_HEADER_BYTES).all(is_letter) {
        return None;
    }
    api::Image::media_type_of(data)
}

/// What a file's bytes show it to be.
pub fn media_type_of(data: &[u8]) -> &'static str {
    match media_signature(data) {
        Some(media_type) => media_type,
        None if as_text(data).is_some() => "text/plain",
        None => BINARY,
    }
}

/// A file's text, unless it is neither UTF-8 nor marked as UTF-16.
pub fn as_text(data: &[u8]) -> Option<Cow<'_, str>> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(data);
    (!is_malformed && !text.contains('\0')).then_some(text)
}

/// The same, unless it is a PDF, which can be valid UTF-8.
pub fn as_plain_text(data: &[u8]) -> Option<Cow<'_, str>> {
    match media_signature(data) {
        Some(_) => None,
        None => as_text(data),
    }
}

/// A name for a file that came without one.
pub fn name_for(id: &FileId, media_type: &str) -> String {
    let extension = match FileKind::of(media_type) {
        FileKind::Text => "txt",
        FileKind::Picture | FileKind::Pdf => media_type.rsplit('/').next().unwrap_or(""),
        FileKind::Other => "bin",
    };
    format!("file-{}.{extension}", id.short())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_counts_only_where_it_stands_whole() {
        let file = File {
            id: FileId::new("file_0"),
            name: "a.pdf".to_owned(),
            media_type: PDF.to_owned(),
            size: 1,
            path: None,
        };
        for text in [
            "a.pdf",
            "Read `a.pdf`.",
            "See a.pdf. Then",
            "in/a.pdf,",
            "请看a.pdf文件",
        ] {
            assert!(file.is_named_in(text), "{text}");
        }
        for text in ["data.pdf", "a.pdfs", "old-a.pdf", "a.pdf.bak"] {
            assert!(!file.is_named_in(text), "{text}");
        }
    }

    #[test]
    fn text_is_read_as_editors_save_it() {
        assert_eq!(as_text(b"\xef\xbb\xbfhi").unwrap(), "hi");
        assert_eq!(as_text(b"\xff\xfeh\0i\0").unwrap(), "hi");
        assert_eq!(as_text(b"caf\xe9"), None);
        assert_eq!(media_type_of(b"GIF89a is a format"), "text/plain");
        assert_eq!(media_type_of(b"GIF89a\x01\0\x01\0"), "image/gif");
        assert_eq!(media_type_of(b"PK\x03\x04\0\0"), BINARY);
    }
}
