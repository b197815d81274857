//! What a message or a tool's result is made of, how large it is, and how it is cut.

use std::borrow::Cow;

/// A rough ratio, for as long as no provider has counted.
pub const BYTES_PER_TOKEN: u64 = 4;

const TOKENS_PER_IMAGE: u64 = 1500;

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
    fn bytes(&self) -> usize {
        match self {
            Self::Text(text) | Self::Image(Image::Url(text)) => text.len(),
            Self::Image(Image::Inline { data, .. }) => data.len(),
        }
    }

    fn estimated_tokens(&self) -> u64 {
        match self {
            Self::Text(text) => estimate_tokens(text.len()),
            Self::Image(_) => TOKENS_PER_IMAGE,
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

    /// Its text, which is all that guardrails, hooks and events see.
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

    /// Cuts the text to about `limit` characters, says so, and keeps its last `footer_bytes`.
    pub fn cut(&mut self, limit: usize, footer_bytes: usize) {
        let text = self.text();
        let footer_start = text.len().saturating_sub(footer_bytes);
        let (body, footer) = text.split_at_checked(footer_start).unwrap_or((text, ""));
        let total = body.chars().count();
        let room = limit.saturating_sub(footer.chars().count());
        if total <= room.max(NOTICE_CHARS) {
            return;
        }
        let kept = room.saturating_sub(NOTICE_CHARS);
        let head: String = body.chars().take(kept).collect();
        let notice = format!("[Result cut: this is the first {kept} of its {total} characters.]");
        self.set_text(format!("{head}\n{notice}{footer}"));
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
    fn a_cut_counts_characters_and_keeps_the_footer() {
        let whole = Content::from(format!("{}\n\n[footer]", "é".repeat(1000)));
        let mut content = whole.clone();
        content.cut(1010, 10);
        assert_eq!(content, whole);

        content.cut(300, 10);
        assert!(content.text().chars().count() <= 300);
        assert!(
            content
                .text()
                .ends_with("the first 190 of its 1000 characters.]\n\n[footer]")
        );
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
        assert_eq!(content.estimated_tokens(), 2 + TOKENS_PER_IMAGE);
    }
}
