//! What a model is sent of the pictures and files in its conversation, whatever the format.

use std::collections::HashMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use retinue_agent::Prompt;
use retinue_config::{Action, Api, LocalAgent};
use retinue_mesh::Files;
use retinue_model::{
    BYTES_PER_TOKEN, Failure, File, FileId, FileKind, Image, Part, RunContext, as_text, excerpt,
    fair_share,
};

use crate::{body, wire::Request};

/// The files that a prompt's models are to see.
#[derive(Default)]
pub(crate) struct Contents {
    /// As much of each as is shown.
    texts: HashMap<FileId, String>,
    pub media: HashMap<FileId, Bytes>,
}

/// Something beside the text of a message or a result.
pub(crate) enum Attachment<'a> {
    Text(String),
    /// A picture that the provider fetches.
    PictureAt(&'a str),
    Picture(Encoded<'a>),
    Pdf {
        name: &'a str,
        data: Encoded<'a>,
    },
}

pub(crate) struct Encoded<'a> {
    pub media_type: &'a str,
    /// Or what [`body`] replaces with that.
    pub base64: String,
}

/// What has a file.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Carrier {
    Message,
    Result,
}

impl Encoded<'_> {
    pub fn data_url(&self) -> String {
        format!("data:{};base64,{}", self.media_type, self.base64)
    }
}

impl Contents {
    pub async fn load(files: &Files, run: &RunContext, prompt: &Prompt) -> Result<Self, Failure> {
        let mut contents = Self::default();
        let Some(agent) = prompt.agent.local() else {
            return Ok(contents);
        };
        let is_accepted = |file: &&File| {
            agent.models.iter().any(|model| {
                matches!(&model.provider.api, Api::Http(api) if api.accepts.contains(&file.kind()))
            })
        };
        let shown = prompt.items.iter().flat_map(|item| item.shown_files());
        let wanted: Vec<_> = shown.filter(is_accepted).cloned().collect();
        let mut stored = files.read(run, &wanted).await?;
        let room = (agent.room_for_text_files() * BYTES_PER_TOKEN) as usize;
        for item in &prompt.items {
            let share = fair_share(
                item.shown_texts().map(|file| file.size as usize).collect(),
                room,
            );
            for file in item.shown_texts() {
                if let Some(data) = stored.remove(&file.id)
                    && let Some(text) = as_text(&data)
                {
                    // Tokens go by bytes more than by characters.
                    let chars = text[..text.floor_char_boundary(share)].chars().count();
                    contents
                        .texts
                        .insert(file.id.clone(), excerpt(&text, chars).into_owned());
                }
            }
        }
        contents.media = stored;
        Ok(contents)
    }
}

pub(crate) fn of<'a>(
    parts: &'a [Part],
    carrier: Carrier,
    request: &Request<'_>,
) -> Vec<Attachment<'a>> {
    let mut attachments = Vec::new();
    for part in parts {
        match part {
            Part::Text(text) => attachments.push(Attachment::Text(text.clone())),
            Part::Image(Image::Url(url)) => attachments.push(Attachment::PictureAt(url)),
            Part::Image(Image::Inline { media_type, data }) => {
                let base64 = BASE64_STANDARD.encode(data);
                attachments.push(Attachment::Picture(Encoded { media_type, base64 }));
            }
            Part::File(file) => attachments.extend(of_file(file, carrier, request)),
            Part::UnseenFile(file) => {
                let why = "the model's provider refused it or there was no room for it";
                attachments.push(unseen(&label(file, carrier, request), why));
            }
        }
    }
    attachments
}

fn of_file<'a>(file: &'a File, carrier: Carrier, request: &Request<'_>) -> Vec<Attachment<'a>> {
    let label = label(file, carrier, request);
    if !request.api.accepts.contains(&file.kind()) {
        return vec![unseen(&label, "this model cannot take files of its kind")];
    }
    if let Some(text) = request.contents.texts.get(&file.id) {
        let name = &file.name;
        return vec![Attachment::Text(format!(
            "[{label}]\n{text}\n[End of {name}]"
        ))];
    }
    if !request.contents.media.contains_key(&file.id) {
        return vec![unseen(&label, "it is no longer stored")];
    }
    let data = Encoded {
        media_type: &file.media_type,
        base64: body::stand_in_for(&file.id),
    };
    let content = match file.kind() {
        FileKind::Pdf => Attachment::Pdf {
            name: &file.name,
            data,
        },
        _ => Attachment::Picture(data),
    };
    vec![Attachment::Text(format!("[{label}]")), content]
}

fn unseen(label: &str, why: &str) -> Attachment<'static> {
    Attachment::Text(format!(
        "[{label} You cannot see its contents, because {why}. Do not guess at them.]"
    ))
}

/// It depends only on the file and the agent, so that a request's prefix never changes.
fn label(file: &File, carrier: Carrier, request: &Request<'_>) -> String {
    let mut label = format!(
        "File: {} ({}, {} bytes).",
        file.name, file.media_type, file.size
    );
    let Some(agent) = request.prompt.agent.local() else {
        return label;
    };
    if agent.workspace {
        label += &format!(
            " The workspace has it at {}, unless that was full.",
            file.place_in_workspace()
        );
    }
    if has_subagents(agent) {
        label += " A sub-agent gets it if your prompt has its name.";
    }
    if carrier == Carrier::Result {
        label += " It goes with your answer if that has its name.";
    }
    label
}

fn has_subagents(agent: &LocalAgent) -> bool {
    let mut actions = agent.tools.iter().map(|tool| &tool.action);
    agent.can_delegate() || actions.any(|action| matches!(action, Action::Delegate(_)))
}
