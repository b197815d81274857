//! A2A's three bindings, chosen by the remote's card.
//!
//! The official HTTP transports are not used: they hide the status of a refusal, and buffer without
//! bound.

use a2a::{
    AgentCard, AgentInterface, CancelTaskRequest, GetTaskRequest, SendMessageRequest,
    SendMessageResponse, StreamResponse, SubscribeToTaskRequest, Task, TaskStatus, methods,
};
use a2a_pb::{
    proto::a2a_service_client::A2aServiceClient,
    protojson_conv::{ProtoJsonPayload, from_value, to_value},
};
use futures::{StreamExt, TryStreamExt, stream::BoxStream};
use reqwest::Response;
use retinue_mesh::{Channel, Gated, web};
use retinue_model::Failure;
use serde_json::{Value, json};
use tokio::time::timeout;
use tonic::{Status, metadata::MetadataMap};
use url::Url;

use crate::remote::{Link, failed, unauthorized};

const CARD_PATH: &str = ".well-known/agent-card.json";
const MAX_REPLY_BYTES: usize = 16 << 20;

enum Wire {
    JsonRpc(Url),
    Rest(Url),
    Grpc(Gated<Channel>),
}

pub(super) struct Binding<'a> {
    link: &'a Link<'a>,
    wire: Wire,
    tenant: Option<String>,
    streams: bool,
}

fn decode<T: ProtoJsonPayload>(json: Value) -> Result<T, Failure> {
    from_value(json).map_err(|error| failed(format!("its reply is not A2A 1.0: {error}")))
}

fn encode(message: &impl ProtoJsonPayload) -> Result<Value, Failure> {
    to_value(message).map_err(|error| failed(error.to_string()))
}

async fn read(link: &Link<'_>, response: Response) -> Result<Value, Failure> {
    let read = timeout(
        link.remote.idle_timeout,
        web::read_text(response, MAX_REPLY_BYTES),
    )
    .await;
    match read
        .map_err(|_| failed("its reply did not end"))?
        .map_err(failed)?
    {
        (text, true) => link.parse(text),
        (_, false) => Err(failed(format!(
            "its reply is over the limit of {} MiB",
            MAX_REPLY_BYTES >> 20
        ))),
    }
}

/// The token goes only to the host that the operator named, and never in the clear if that URL is
/// https.
fn wire(interface: &AgentInterface, configured: &Url) -> Option<Wire> {
    let has_scheme = interface.url.contains("://");
    let url = Url::parse(&if has_scheme {
        interface.url.clone()
    } else {
        format!("{}://{}", configured.scheme(), interface.url)
    })
    .ok()?;
    let is_usable = url.host() == configured.host()
        && [configured.scheme(), "https"].contains(&url.scheme())
        && interface.protocol_version.split('.').next() == Some("1");
    match interface.protocol_binding.as_str() {
        _ if !is_usable => None,
        a2a::TRANSPORT_PROTOCOL_JSONRPC => Some(Wire::JsonRpc(url)),
        a2a::TRANSPORT_PROTOCOL_HTTP_JSON => Some(Wire::Rest(web::join(
            &url,
            interface.tenant.as_deref().filter(|name| !name.is_empty()),
        ))),
        a2a::TRANSPORT_PROTOCOL_GRPC => {
            let channel =
                retinue_mesh::connect_outside(&url.origin().ascii_serialization()).ok()?;
            Some(Wire::Grpc(channel))
        }
        _ => None,
    }
}

impl<'a> Binding<'a> {
    /// Takes the first interface of the card that can be used.
    pub async fn find(link: &'a Link<'a>) -> Result<Self, Failure> {
        let base = &link.remote.target.url;
        let url = if base.path().ends_with(".json") {
            base.clone()
        } else {
            web::join(base, CARD_PATH.split('/'))
        };
        let card: AgentCard =
            decode(read(link, link.send(link.request(url, None)?).await?).await?)?;
        let streams = card.capabilities.streaming == Some(true);
        let bind = |interface: &AgentInterface| {
            Some(Self {
                link,
                wire: wire(interface, base)?,
                tenant: interface.tenant.clone(),
                streams,
            })
        };
        card.supported_interfaces.iter().find_map(bind).ok_or_else(|| {
            let offered = card
                .supported_interfaces
                .iter()
                .map(|interface| format!("{} at {}", interface.protocol_version, interface.url));
            let offered = offered.collect::<Vec<_>>().join(", ");
            failed(format!(
                "its card has no A2A 1.0 interface at {}; set `url` to the host of one. It has: \
                 {offered}",
                base.origin().ascii_serialization()
            ))
        })
    }

    pub async fn send(&self, request: SendMessageRequest) -> Result<SendMessageResponse, Failure> {
        let request = SendMessageRequest {
            tenant: self.tenant.clone(),
            ..request
        };
        match &self.wire {
            Wire::Grpc(channel) => self.take(
                self.grpc(channel)
                    .await
                    .send_message(self.wrap(&request)?)
                    .await
                    .map(tonic::Response::into_inner),
            ),
            _ => {
                self.unary(methods::SEND_MESSAGE, &["message:send"], &request)
                    .await
            }
        }
    }

    pub async fn get(&self, id: &str) -> Result<Task, Failure> {
        let request = GetTaskRequest {
            id: id.to_owned(),
            history_length: None,
            tenant: self.tenant.clone(),
        };
        match &self.wire {
            Wire::Grpc(channel) => self.take(
                self.grpc(channel)
                    .await
                    .get_task(self.wrap(&request)?)
                    .await
                    .map(tonic::Response::into_inner),
            ),
            _ => {
                self.unary(methods::GET_TASK, &["tasks", id], &request)
                    .await
            }
        }
    }

    pub async fn cancel(&self, id: &str) -> Result<(), Failure> {
        let request = CancelTaskRequest {
            id: id.to_owned(),
            metadata: None,
            tenant: self.tenant.clone(),
        };
        let _: Task = match &self.wire {
            Wire::Grpc(channel) => self.take(
                self.grpc(channel)
                    .await
                    .cancel_task(self.wrap(&request)?)
                    .await
                    .map(tonic::Response::into_inner),
            ),
            _ => {
                self.unary(
                    methods::CANCEL_TASK,
                    &["tasks", &format!("{id}:cancel")],
                    &request,
                )
                .await
            }
        }?;
        Ok(())
    }

    /// Returns when the task's stream shows a status that is wanted, or ends. At once if the remote
    /// cannot stream.
    pub async fn wait(
        &self,
        id: &str,
        is_wanted: impl Fn(&TaskStatus) -> bool,
    ) -> Result<(), Failure> {
        let request = SubscribeToTaskRequest {
            id: id.to_owned(),
            tenant: self.tenant.clone(),
        };
        let mut updates: BoxStream<'_, Result<StreamResponse, Failure>> = match &self.wire {
            _ if !self.streams => return Ok(()),
            Wire::Grpc(channel) => {
                let updates = self
                    .grpc(channel)
                    .await
                    .subscribe_to_task(self.wrap(&request)?)
                    .await
                    .map_err(|status| self.refused(&status))?;
                updates.into_inner().map(|update| self.take(update)).boxed()
            }
            _ => {
                let response = self
                    .http(
                        methods::SUBSCRIBE_TO_TASK,
                        &["tasks", &format!("{id}:subscribe")],
                        &request,
                    )
                    .await?;
                let events = web::events(response, self.link.remote.idle_timeout).map_err(failed);
                let data = events.try_filter_map(|event| std::future::ready(Ok(event.data)));
                data.map(|data| self.unwrap(self.link.parse(data?)?))
                    .boxed()
            }
        };
        while let Some(update) = updates.try_next().await? {
            match update {
                StreamResponse::Task(Task { status, .. })
                | StreamResponse::StatusUpdate(a2a::TaskStatusUpdateEvent { status, .. })
                    if is_wanted(&status) =>
                {
                    break;
                }
                _ => {}
            }
        }
        Ok(())
    }

    async fn grpc(&self, channel: &Gated<Channel>) -> A2aServiceClient<Channel> {
        let channel = channel.open(self.link.permit().await).clone();
        A2aServiceClient::new(channel).max_decoding_message_size(MAX_REPLY_BYTES)
    }

    async fn unary<T: ProtoJsonPayload>(
        &self,
        method: &str,
        path: &[&str],
        request: &impl ProtoJsonPayload,
    ) -> Result<T, Failure> {
        self.unwrap(read(self.link, self.http(method, path, request).await?).await?)
    }

    async fn http(
        &self,
        method: &str,
        path: &[&str],
        request: &impl ProtoJsonPayload,
    ) -> Result<Response, Failure> {
        let (url, body) = match &self.wire {
            Wire::JsonRpc(url) => (
                url.clone(),
                Some(json!({
                    "jsonrpc": "2.0",
                    "id": 1,
                    "method": method,
                    "params": encode(request)?,
                })),
            ),
            Wire::Rest(url) => (
                web::join(url, path.iter().copied()),
                (method != methods::GET_TASK).then_some(encode(request)?),
            ),
            Wire::Grpc(_) => return Err(failed("gRPC has no such route")),
        };
        self.link
            .send(
                self.link
                    .request(url, body.as_ref())?
                    .header(a2a::SVC_PARAM_VERSION, a2a::VERSION),
            )
            .await
    }

    fn unwrap<T: ProtoJsonPayload>(&self, mut reply: Value) -> Result<T, Failure> {
        match reply.get("error").filter(|error| !error.is_null()) {
            Some(error) => Err(failed(format!(
                "error {}: {}",
                error["code"],
                error["message"].as_str().unwrap_or("")
            ))),
            None => decode(reply.get_mut("result").map(Value::take).unwrap_or(reply)),
        }
    }

    fn wrap<T: ProtoJsonPayload>(&self, message: &T) -> Result<tonic::Request<T::Proto>, Failure> {
        let mut headers = self.link.headers();
        headers.insert(
            "a2a-version",
            reqwest::header::HeaderValue::from_static(a2a::VERSION),
        );
        let mut request = tonic::Request::from_parts(
            MetadataMap::from_headers(headers),
            Default::default(),
            T::to_proto(message),
        );
        request.set_timeout(self.link.remote.idle_timeout);
        Ok(request)
    }

    /// By way of JSON, which is where the token is taken out.
    fn take<T: ProtoJsonPayload>(&self, reply: Result<T::Proto, Status>) -> Result<T, Failure> {
        let reply = T::try_from_proto(&reply.map_err(|status| self.refused(&status))?)
            .map_err(|error| failed(error.to_string()))?;
        decode(self.link.parse(encode(&reply)?.to_string())?)
    }

    fn refused(&self, status: &Status) -> Failure {
        match status.code() {
            tonic::Code::Unauthenticated => unauthorized(),
            code => failed(format!(
                "{code:?}: {}",
                self.link.redact(status.message().to_owned())
            )),
        }
    }
}
