//! What a caller's message means: a new run, or a decision.

use a2a::{A2AError, Message, PartContent};
use prost::Message as _;
use retinue_config::fingerprint;
use retinue_model::{FileKind, as_text, wire::non_empty};
use retinue_proto::{
    api::{Approval, DecideApprovalRequest, File, Image, StartRunRequest, image::Source},
    exact, ids,
};

use crate::edges::chat::Decision;

/// Begins the note on an answer in words, by which a repeat of its message is known.
pub(super) const BY_MESSAGE: &str = "A2A message ";

pub(super) fn start(agent: String, message: Message) -> Result<StartRunRequest, A2AError> {
    let mut texts = Vec::new();
    let mut images = Vec::new();
    let mut files = Vec::new();
    for part in message.parts {
        let media_type = retinue_model::wire::or_empty(part.media_type);
        let is_image = media_type.starts_with("image/");
        let is_text = FileKind::of(media_type.split(';').next().unwrap_or("")) == FileKind::Text;
        match part.content {
            PartContent::Text(text) if media_type.is_empty() || is_text => texts.push(text),
            PartContent::Data(data) => {
                texts.push(exact::restore(&data, &part.metadata).to_string())
            }
            PartContent::Raw(bytes) if is_text => {
                let text = as_text(&bytes)
                    .ok_or_else(|| A2AError::invalid_params("a text file must be UTF-8"))?;
                texts.push(text.into_owned());
            }
            PartContent::Raw(bytes) if is_image || media_type == "application/pdf" => {
                files.push(File {
                    name: part
                        .filename
                        .and_then(non_empty)
                        .unwrap_or_else(|| format!("part-{}", files.len() + 1)),
                    media_type,
                    data: bytes.into(),
                    ..File::default()
                })
            }
            PartContent::Url(url) if is_image => images.push(Image {
                media_type,
                source: Some(Source::Url(url)),
            }),
            _ => return Err(A2AError::content_type_not_supported()),
        }
    }
    let mut start = StartRunRequest {
        agent,
        input: texts.join("\n\n"),
        images,
        files,
        ..Default::default()
    };
    let context = message.context_id.filter(|id| !id.is_empty());
    // Callers choose message ids freely, so only the same content under the same id counts as a
    // repeat.
    let pictures = start
        .images
        .iter()
        .map(|image| fingerprint([image.encode_to_vec()]));
    let files = start.files.iter().map(|file| fingerprint([&file.data]));
    let attachments: Vec<_> = pictures.chain(files).collect();
    let parts = [
        start.agent.as_str(),
        &message.message_id,
        context.as_deref().unwrap_or(""),
        &start.input,
    ];
    let parts = parts
        .into_iter()
        .chain(attachments.iter().map(String::as_str));
    let digest = format!(
        "{:016x}{:016x}",
        ids::digest(0, parts.clone()),
        ids::digest(1, parts)
    );
    start.request_id = format!("a2a:{digest}");
    start.session_id = context.unwrap_or(format!("a2a_{digest}"));
    Ok(start)
}

/// `None` if the message decides nothing. Text can answer a question, but only data can approve a
/// call.
pub(super) fn decision(
    message: Message,
    first_pending: &Approval,
) -> Result<Option<DecideApprovalRequest>, A2AError> {
    let data = message.parts.iter().find_map(|part| match &part.content {
        PartContent::Data(data)
            if ["approved", "answer", "result"]
                .iter()
                .any(|key| data.get(key).is_some()) =>
        {
            Some(exact::restore(data, &part.metadata))
        }
        _ => None,
    });
    if let Some(data) = data {
        let decision: Decision = serde_json::from_value(data.clone()).map_err(|error| {
            A2AError::invalid_params(format!("the decision is not valid: {error}"))
        })?;
        // With a default, a message that is sent again would approve whatever was asked next.
        let id = data["approvalId"]
            .as_str()
            .ok_or_else(|| A2AError::invalid_params("the decision must name its `approvalId`"))?;
        return Ok(Some(decision.on(id)));
    }
    let note = format!(
        "{BY_MESSAGE}{}",
        retinue_model::clip(&message.message_id, 200)
    );
    let answer = first_pending
        .kind()
        .needs_answer()
        .then(|| start(String::new(), message))
        .transpose()?;
    Ok(answer.map(|answer| DecideApprovalRequest {
        approval_id: first_pending.id.clone(),
        answer: Some(answer.input),
        note,
        ..Default::default()
    }))
}
