//! Every message that carries [`Content`], and the fields that it is spread over.

use std::mem;

use retinue_proto::{
    api::{self, image::Source},
    mesh,
};

use crate::{Content, Image, Part};

/// A message with content in its fields.
pub trait CarriesContent: Default {
    /// Moves the content out of its fields.
    fn take_content(&mut self) -> Content;

    /// A message with this content, and nothing else.
    fn carrying(content: Content) -> Self;
}

macro_rules! text_and_images {
    ($($message:ty => $text:ident,)*) => {$(
        impl CarriesContent for $message {
            fn take_content(&mut self) -> Content {
                let images = self.images.drain(..).filter_map(decode_image);
                Content::new(mem::take(&mut self.$text), images.map(Part::Image))
            }

            fn carrying(content: Content) -> Self {
                let mut message = Self::default();
                for part in content.into_parts() {
                    match part {
                        Part::Text(text) => message.$text = text,
                        Part::Image(image) => message.images.push(encode_image(image)),
                    }
                }
                message
            }
        }
    )*};
}

text_and_images! {
    api::StartRunRequest => input,
    api::Message => content,
    mesh::Opening => input,
    mesh::TurnBegan => input,
}

/// A result has a field only for text, and no tool gives anything else.
impl CarriesContent for mesh::CallResult {
    fn take_content(&mut self) -> Content {
        mem::take(&mut self.content).into()
    }

    fn carrying(mut content: Content) -> Self {
        assert!(
            content.attachments().is_empty(),
            "a stored result has no room for attachments"
        );
        Self {
            content: content.take_text(),
            ..Self::default()
        }
    }
}

fn decode_image(image: api::Image) -> Option<Image> {
    Some(match image.source? {
        Source::Url(url) => Image::Url(url),
        Source::Data(data) => Image::Inline {
            media_type: image.media_type,
            data,
        },
    })
}

fn encode_image(image: Image) -> api::Image {
    match image {
        Image::Url(url) => api::Image {
            source: Some(Source::Url(url)),
            media_type: String::new(),
        },
        Image::Inline { media_type, data } => api::Image {
            source: Some(Source::Data(data)),
            media_type,
        },
    }
}
