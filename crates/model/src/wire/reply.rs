//! Replies, results and rulings.

use retinue_proto::{
    api,
    mesh::{self, ruling},
};

use super::{CarriesContent, all, rebox};
use crate::{Answer, CallId, CallResult, Failure, Lifetime, Reply, RequestedCall, Ruling, Usage};

impl From<Reply> for mesh::Reply {
    fn from(reply: Reply) -> Self {
        Self {
            model: reply.model,
            text: reply.text,
            calls: all(reply.calls),
            finish_reason: reply.finish_reason.into(),
            usage: reply.usage.map(Into::into),
            provider_json: reply.provider_json,
            withheld: reply.withheld,
            unfinished: reply.unfinished,
            cache_write_tokens: reply.cache_write_tokens,
            used_hosted_tools: reply.used_hosted_tools,
            files: all(reply.files),
        }
    }
}

impl From<mesh::Reply> for Reply {
    fn from(reply: mesh::Reply) -> Self {
        Self {
            finish_reason: reply.finish_reason(),
            model: reply.model,
            text: reply.text,
            calls: all(reply.calls),
            usage: reply.usage.map(Usage::from),
            provider_json: reply.provider_json,
            withheld: reply.withheld,
            unfinished: reply.unfinished,
            cache_write_tokens: reply.cache_write_tokens,
            used_hosted_tools: reply.used_hosted_tools,
            files: all(reply.files),
        }
    }
}

impl From<RequestedCall> for mesh::RequestedCall {
    fn from(call: RequestedCall) -> Self {
        Self {
            id: call.id.into(),
            provider_id: call.provider_id,
            name: call.name,
            arguments: call.arguments,
            provider_json: call.provider_json,
            withheld: call.withheld,
        }
    }
}

impl From<mesh::RequestedCall> for RequestedCall {
    fn from(call: mesh::RequestedCall) -> Self {
        Self {
            id: CallId::new(call.id),
            provider_id: call.provider_id,
            name: call.name,
            arguments: call.arguments,
            provider_json: call.provider_json,
            withheld: call.withheld,
        }
    }
}

impl From<CallResult> for mesh::CallResult {
    fn from(result: CallResult) -> Self {
        Self {
            call_id: result.call_id.into(),
            tool_name: result.tool_name,
            error: result.error.map(Into::into),
            footer_bytes: result.footer_bytes,
            capped: result.capped,
            sighting: result.sighting.map(rebox),
            ..Self::carrying(result.content)
        }
    }
}

impl From<mesh::CallResult> for CallResult {
    fn from(mut result: mesh::CallResult) -> Self {
        Self {
            content: result.take_content(),
            call_id: CallId::new(result.call_id),
            tool_name: result.tool_name,
            error: result.error.map(Failure::from),
            footer_bytes: result.footer_bytes,
            capped: result.capped,
            sighting: result.sighting.map(rebox),
        }
    }
}

impl From<Ruling> for mesh::Ruling {
    fn from(ruling: Ruling) -> Self {
        let answer = match ruling.answer {
            Answer::Proceed => None,
            Answer::Failed(failure) => Some(ruling::Answer::Failure(failure.into())),
            Answer::Refused(reason) => Some(ruling::Answer::Refusal(reason)),
            Answer::Text(text) => Some(ruling::Answer::Text(text)),
            Answer::Result(result) => Some(ruling::Answer::Result(result)),
            Answer::Filtered(messages) => {
                Some(ruling::Answer::Filtered(api::FilterInputResponse {
                    messages,
                }))
            }
            Answer::Listed(agents) => {
                Some(ruling::Answer::Listed(api::ListCatalogResponse { agents }))
            }
            Answer::File(file) => Some(ruling::Answer::File((*file).into())),
        };
        Self {
            key: ruling.key,
            lasting: ruling.lifetime == Lifetime::Turn,
            answer,
        }
    }
}

impl From<mesh::Ruling> for Ruling {
    fn from(ruling: mesh::Ruling) -> Self {
        let answer = match ruling.answer {
            None => Answer::Proceed,
            Some(ruling::Answer::Failure(error)) => Answer::Failed(error.into()),
            Some(ruling::Answer::Refusal(reason)) => Answer::Refused(reason),
            Some(ruling::Answer::Text(text)) => Answer::Text(text),
            Some(ruling::Answer::Result(result)) => Answer::Result(result),
            Some(ruling::Answer::Filtered(kept)) => Answer::Filtered(kept.messages),
            Some(ruling::Answer::Listed(listed)) => Answer::Listed(listed.agents),
            Some(ruling::Answer::File(file)) => Answer::File(Box::new(file.into())),
        };
        let lifetime = if ruling.lasting {
            Lifetime::Turn
        } else {
            Lifetime::Step
        };
        Self {
            key: ruling.key,
            lifetime,
            answer,
        }
    }
}
