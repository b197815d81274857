//! What a message or a tool's result is made of, how large it is, and how it is cut.

use std::borrow::Cow;

use crate::{CaughtFile, File, FileKind, file::TOKENS_PER_PICTURE};

/// A rough ratio, for as long as no provider has counted.
pub const BYTES_PER_TOKEN: u64 = 4;

/// Room for the notice that announces a cut.
const NOTICE_CHARS: usize = 100;

/// A message or a result. Its text, if it has any, is its first part.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Content {
    parts: Vec<Part>,
}

/// One piece of [`Content`].
#[derive(Clone, Debug, PartialEq)]
pub enum Part {
    /// Text, which is never empty.
    Text(String),
    /// A picture.
    Image(Image),
    /// A file, whose bytes are stored apart.
    File(File),
    /// Only in a model's view: a file of which it is told no more than that it is there.
    UnseenFile(File),
}

/// A picture.
#[derive(Clone, Debug, PartialEq)]
pub enum Image {
    /// One that the provider fetches.
    Url(String),
    /// A file.
    Inline {
        /// Such as `image/png`.
        media_type: String,
        /// The file's bytes.
        data: Vec<u8>,
    },
}

impl Part {
    /// Its size in memory and on disk, roughly.
    pub fn bytes(&self) -> usize {
        match self {
            Self::Text(text) | Self::Image(Image::Url(text)) => text.len(),
            Self::Image(Image::Inline { data, .. }) => data.len(),
            Self::File(file) | Self::UnseenFile(file) => file.name.len(),
        }
    }

    /// The file, if it is one.
    pub fn file(&self) -> Option<&File> {
        match self {
            Self::File(file) | Self::UnseenFile(file) => Some(file),
            Self::Text(_) | Self::Image(_) => None,
        }
    }

    /// Its size in a model's context window, roughly.
    pub fn estimated_tokens(&self) -> u64 {
        match self {
            Self::Text(text) => estimate_tokens(text.len()),
            Self::Image(_) => TOKENS_PER_PICTURE,
            Self::File(file) => file.estimated_tokens(),
            Self::UnseenFile(file) => estimate_tokens(file.name.len()),
        }
    }
}

impl Content {
    /// Text, followed by parts of other kinds.
    pub fn new(text: String, attachments: impl IntoIterator<Item = Part>) -> Self {
        let text = (!text.is_empty()).then_some(Part::Text(text));
        Self {
            parts: text.into_iter().chain(attachments).collect(),
        }
    }

    /// All of it, in order.
    pub fn parts(&self) -> &[Part] {
        &self.parts
    }

    /// Its text, without that of its files.
    pub fn text(&self) -> &str {
        match self.parts.first() {
            Some(Part::Text(text)) => text,
            _ => "",
        }
    }

    /// Every part but the text.
    pub fn attachments(&self) -> &[Part] {
        let start = usize::from(!self.text().is_empty());
        &self.parts[start..]
    }

    /// Text, followed by files.
    pub fn with_files(text: String, files: impl IntoIterator<Item = File>) -> Self {
        Self::new(text, files.into_iter().map(Part::File))
    }

    /// Its files, whether or not a model sees them.
    pub fn files(&self) -> impl DoubleEndedIterator<Item = &File> {
        self.parts.iter().filter_map(Part::file)
    }

    /// From now on, a model is only told that its files of these kinds are there.
    pub fn hide_files(&mut self, kinds: &[FileKind]) {
        for part in &mut self.parts {
            if let Part::File(file) = part
                && kinds.contains(&file.kind())
            {
                *part = Part::UnseenFile(file.clone());
            }
        }
    }

    /// Puts what guardrails made of its files in their place.
    pub fn mask_files(&mut self, caught_files: &[CaughtFile]) {
        for part in &mut self.parts {
            if let Part::File(file) | Part::UnseenFile(file) = part {
                file.mask(caught_files);
            }
        }
    }

    /// Removes the text, and returns it.
    pub fn take_text(&mut self) -> String {
        let Some(Part::Text(text)) = self.parts.first_mut() else {
            return String::new();
        };
        let text = std::mem::take(text);
        self.parts.remove(0);
        text
    }

    /// Replaces the text, and keeps the attachments.
    pub fn set_text(&mut self, text: String) {
        self.take_text();
        if !text.is_empty() {
            self.parts.insert(0, Part::Text(text));
        }
    }

    /// All of it, in order.
    pub fn into_parts(self) -> Vec<Part> {
        self.parts
    }

    /// Whether it would tell a model nothing.
    pub fn is_blank(&self) -> bool {
        self.text().trim().is_empty() && self.attachments().is_empty()
    }

    /// Its size in memory and on disk, roughly.
    pub fn bytes(&self) -> usize {
        self.parts.iter().map(Part::bytes).sum()
    }

    /// Its size in a model's context window, roughly.
    pub fn estimated_tokens(&self) -> u64 {
        self.parts.iter().map(Part::estimated_tokens).sum()
    }

    /// Cuts the middle out of the text so that about `limit` characters are left. Its last
    /// `footer_bytes` stay whole.
    pub fn cut(&mut self, limit: usize, footer_bytes: usize) {
        let text = self.text();
        let footer_start = text.len().saturating_sub(footer_bytes);
        let (body, footer) = text.split_at_checked(footer_start).unwrap_or((text, ""));
        let room = limit.saturating_sub(footer.chars().count());
        if let Cow::Owned(shorter) = excerpt(body, room) {
            self.set_text(shorter + footer);
        }
    }
}

impl From<String> for Content {
    fn from(text: String) -> Self {
        Self::new(text, [])
    }
}

impl From<&str> for Content {
    fn from(text: &str) -> Self {
        Self::from(text.to_owned())
    }
}

/// Roughly how many tokens a text of this length has.
pub fn estimate_tokens(bytes: usize) -> u64 {
    (bytes as u64).div_ceil(BYTES_PER_TOKEN)
}

/// The start and the end of `text` in about `chars` characters, with a notice of what is between.
pub fn excerpt(text: &str, chars: usize) -> Cow<'_, str> {
    let total = text.chars().count();
    if total <= chars.max(NOTICE_CHARS) {
        return text.into();
    }
    let kept = chars.saturating_sub(NOTICE_CHARS);
    let left_out = total - kept;
    let head_chars = kept - kept / 3;
    let mut letters = text.chars();
    let head: String = letters.by_ref().take(head_chars).collect();
    letters.nth(left_out - 1);
    let notice = format!("[Result cut: {left_out} of its {total} characters are left out here.]");
    format!("{head}\n{notice}\n{}", letters.as_str()).into()
}

/// The largest share that keeps `sizes` within `total`, so that short texts stay whole.
pub fn fair_share(mut sizes: Vec<usize>, mut total: usize) -> usize {
    sizes.sort_unstable();
    for (taken, size) in sizes.iter().enumerate() {
        let share = total / (sizes.len() - taken);
        if *size > share {
            return share;
        }
        total -= size;
    }
    usize::MAX
}

/// At most `chars` characters of `text`, with an ellipsis if there were more.
pub fn clip(text: &str, chars: usize) -> Cow<'_, str> {
    match text.char_indices().nth(chars) {
        Some((end, _)) => format!("{}…", &text[..end]).into(),
        None => text.into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn picture() -> Part {
        Part::Image(Image::Url("https://example.com/a.png".to_owned()))
    }

    #[test]
    fn a_cut_counts_characters_and_keeps_the_end_and_the_footer() {
        let whole = Content::from(format!("{}end\n\n[footer]", "é".repeat(997)));
        let mut content = whole.clone();
        content.cut(1010, 10);
        assert_eq!(content, whole);

        content.cut(300, 10);
        assert!(content.text().chars().count() <= 300);
        let notice = "[Result cut: 810 of its 1000 characters are left out here.]";
        let expected = format!(
            "{}\n{notice}\n{}end\n\n[footer]",
            "é".repeat(127),
            "é".repeat(60)
        );
        assert_eq!(content.text(), expected);
    }

    #[test]
    fn attachments_outlast_changes_to_the_text() {
        let mut content = Content::new("secret".to_owned(), [picture()]);
        assert_eq!(content.take_text(), "secret");
        assert_eq!(content.parts(), [picture()]);
        assert!(!content.is_blank());

        content.set_text("masked".to_owned());
        assert_eq!(content.text(), "masked");
        assert_eq!(content.attachments(), [picture()]);
        assert_eq!(content.estimated_tokens(), 2 + TOKENS_PER_PICTURE);
    }
}
