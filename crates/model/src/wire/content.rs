//! Every message that carries [`Content`], and the fields that it is spread over.

use std::mem;

use retinue_proto::{
    api::{self, RunRequest, StartRunRequest, StreamRunRequest, image::Source},
    mesh,
};

use crate::{Code, Content, Failure, File, Image, Part};

const MAX_IMAGES: usize = 20;

/// A message with content in its fields.
pub trait CarriesContent: Default {
    /// Moves the content out of its fields.
    fn take_content(&mut self) -> Content;

    /// A message with this content, and nothing else.
    fn carrying(content: Content) -> Self;
}

macro_rules! text_and_attachments {
    ($($message:ty => $text:ident,)*) => {$(
        impl CarriesContent for $message {
            fn take_content(&mut self) -> Content {
                let images = self.images.drain(..).filter_map(decode_image);
                let files = self.files.drain(..).map(|file| Part::File(file.into()));
                Content::new(mem::take(&mut self.$text), images.map(Part::Image).chain(files))
            }

            fn carrying(content: Content) -> Self {
                let mut message = Self::default();
                for part in content.into_parts() {
                    match part {
                        Part::Text(text) => message.$text = text,
                        Part::Image(image) => message.images.push(encode_image(image)),
                        Part::File(file) | Part::UnseenFile(file) => {
                            message.files.push(file.into())
                        }
                    }
                }
                message
            }
        }
    )*};
}

text_and_attachments! {
    StartRunRequest => input,
    api::Message => content,
    mesh::Opening => input,
    mesh::TurnBegan => input,
}

/// A tool gives its pictures as files.
impl CarriesContent for mesh::CallResult {
    fn take_content(&mut self) -> Content {
        let files = self.files.drain(..).map(File::from);
        Content::with_files(mem::take(&mut self.content), files)
    }

    fn carrying(mut content: Content) -> Self {
        Self {
            content: content.take_text(),
            files: content.files().cloned().map(Into::into).collect(),
            ..Self::default()
        }
    }
}

/// The three ways to start a run have a request type each, with the same fields.
pub trait StartsRun {
    /// The one that the rest of the mesh knows.
    fn into_start(self) -> StartRunRequest;
}

macro_rules! starts_run {
    ($($request:ty),*) => {
        $(impl StartsRun for $request {
            fn into_start(self) -> StartRunRequest {
                StartRunRequest {
                    agent: self.agent,
                    input: self.input,
                    session_id: self.session_id,
                    request_id: self.request_id,
                    if_busy: self.if_busy,
                    metadata: self.metadata,
                    images: self.images,
                    permission_mode: self.permission_mode,
user: self.user,
                    files: self.files,
                    history: self.history,
                    caller_tools: self.caller_tools,
                }
            }
        })*
    };
}

starts_run!(RunRequest, StreamRunRequest, StartRunRequest);

/// Checks the pictures of a caller's message. One that a provider refuses would fail every later
/// run of its session too.
pub fn check_images(images: &[api::Image]) -> Result<(), Failure> {
    if images.len() > MAX_IMAGES {
        return Err(
            Code::InvalidArgument.because(format!("a message may have {MAX_IMAGES} images"))
        );
    }
    for image in images {
        check_image(image).map_err(|cause| Code::InvalidArgument.because(cause))?;
    }
    Ok(())
}

fn check_image(image: &api::Image) -> Result<(), String> {
    match &image.source {
        Some(Source::Url(url)) if url.starts_with("https://") => Ok(()),
        Some(Source::Data(data)) => match api::Image::media_type_of(data) {
            Some(actual) if actual == image.media_type => Ok(()),
            Some(actual) => Err(format!(
                "an image's `media_type` must be that of its data, which is {actual}"
            )),
            None => Err("an image's `data` must be a PNG, JPEG, GIF or WebP file".to_owned()),
        },
        _ => Err("an image needs an https `url`, or `data` with its `media_type`".to_owned()),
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
