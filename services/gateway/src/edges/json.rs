//! Every RPC as JSON, by its descriptor: a request is re-encoded and handed to the very same gRPC
//! service.

use axum::{
    body::Body,
    middleware::map_request,
    response::{Response, sse},
    routing::post,
};
use bytes::{Buf, BufMut, Bytes};
use futures::StreamExt;
use http::{Uri, uri::PathAndQuery};
use prost::Message;
use prost_reflect::{DynamicMessage, MessageDescriptor, MethodDescriptor};
use retinue_proto::{Code, Failure, json::served};
use serde_json::{Value, json};
use tonic::{
    Status,
    client::Grpc,
    codec::{BufferSettings, Codec, DecodeBuf, Decoder, EncodeBuf, Encoder},
};

use super::{Client, Router, bytes_of, web};
use crate::{
    api::checks::invalid,
    layers::{Guard, Refusal, body},
};

const MAY_CARRY_FILES: [&str; 4] = ["Run", "StreamRun", "StartRun", "UploadFile"];

pub(crate) fn routes(guard: &Guard) -> Router {
    let mut routes = Router::new();
    for service in served() {
        for method in service.methods() {
            let path = format!("/{}/{}", service.full_name(), method.name());
            let carries_files = MAY_CARRY_FILES.contains(&method.name());
            let handler = post(move |client, uri, body| call(method, client, uri, body));
            let handler = match carries_files {
                true => handler.route_layer(map_request(body::json_with_files)),
                false => handler.route_layer(map_request(body::json)),
            };
            routes = routes.route(&path, handler);
        }
    }
    guard.protect(
        routes
            .fallback(not_found)
            .method_not_allowed_fallback(not_found),
        refusal,
    )
}

pub(super) async fn not_found() -> Refusal {
    let cause = "there is no such route; RPCs are POSTs to /retinue.v1.<Service>/<Rpc>";
    Code::RouteNotFound.because(cause).into()
}

async fn call(
    method: MethodDescriptor,
    client: Client,
    uri: Uri,
    body: Body,
) -> Result<Response, Refusal> {
    let request = tonic::Request::new(parse(method.input(), &bytes_of(body).await?)?);
    let path = uri
        .into_parts()
        .path_and_query
        .unwrap_or(PathAndQuery::from_static("/"));
    let mut client = Grpc::new(client.channel).max_decoding_message_size(usize::MAX);
    let codec = Transcoder(method.output());
    if !method.is_server_streaming() {
        let json = retinue_mesh::call(client.unary(request, path, codec)).await?;
        return Ok(web::json_response(json));
    }
    let messages = retinue_mesh::call(client.server_streaming(request, path, codec)).await?;
    Ok(web::event_stream(messages.map(|message| {
        match message {
            Ok(json) => sse::Event::default().data(json),
            Err(status) => sse::Event::default()
                .event("error")
                .data(status_json(&status.into()).to_string()),
        }
    })))
}

fn parse(descriptor: MessageDescriptor, body: &[u8]) -> Result<Bytes, Failure> {
    let mut json = serde_json::Deserializer::from_slice(if body.is_empty() { b"{}" } else { body });
    let message = DynamicMessage::deserialize(descriptor.clone(), &mut json)
        .and_then(|message| json.end().map(|()| message));
    message
        .map(|message| message.encode_to_vec().into())
        .map_err(|error| {
            let fields: Vec<_> = descriptor
                .fields()
                .map(|field| field.json_name().to_owned())
                .collect();
            let error = retinue_model::clip(&error.to_string(), 300).into_owned();
            invalid(format!(
                "not a valid {}: {error}; its fields are: {}",
                descriptor.name(),
                fields.join(", ")
            ))
        })
}

pub(super) fn refusal(failure: &Failure) -> Response {
    web::refusal(failure, &status_json(failure))
}

/// A `google.rpc.Status`.
pub(super) fn status_json(failure: &Failure) -> Value {
    let info = json!({
        "@type": "type.googleapis.com/google.rpc.ErrorInfo",
        "reason": failure.code.name(),
        "domain": "retinue",
    });
    json!({ "code": failure.code.grpc() as i32, "message": failure.message, "details": [info] })
}

/// Sends a message that is already encoded, and reads replies of this type as JSON.
#[derive(Clone)]
struct Transcoder(MessageDescriptor);

impl Codec for Transcoder {
    type Encode = Bytes;
    type Decode = String;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        self.clone()
    }

    fn decoder(&mut self) -> Self {
        self.clone()
    }
}

impl Encoder for Transcoder {
    type Item = Bytes;
    type Error = Status;

    fn encode(&mut self, message: Bytes, buffer: &mut EncodeBuf<'_>) -> Result<(), Status> {
        buffer.put(message);
        Ok(())
    }

    fn buffer_settings(&self) -> BufferSettings {
        BufferSettings::new(1024, 32 * 1024)
    }
}

impl Decoder for Transcoder {
    type Item = String;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<String>, Status> {
        let broken = |cause: String| Status::from(Code::Internal.because(cause));
        let message =
            DynamicMessage::decode(self.0.clone(), buffer.copy_to_bytes(buffer.remaining()));
        serde_json::to_string(&message.map_err(|error| broken(error.to_string()))?)
            .map(Some)
            .map_err(|error| broken(error.to_string()))
    }

    fn buffer_settings(&self) -> BufferSettings {
        BufferSettings::new(1024, 32 * 1024)
    }
}
