//! An `ExtensionService` whose every RPC is one function from JSON to JSON.

use std::sync::{Arc, Mutex};

use prost_reflect::{DescriptorPool, DynamicMessage};
use retinue_proto::{
    PUBLIC_DESCRIPTORS,
    api::{
        extension_service_server::{ExtensionService, ExtensionServiceServer},
        *,
    },
};
use serde_json::Value;
use tokio_util::sync::CancellationToken;
use tonic::{
    Request, Response, Status,
    transport::{Server, server::TcpIncoming},
};

use super::until;

#[derive(Clone, Debug)]
pub struct Called {
    pub rpc: &'static str,
    pub request: Value,
    pub headers: http::HeaderMap,
    /// Cancelled once the call has ended or its caller has gone.
    pub over: CancellationToken,
}

type Handler = dyn Fn(&str, &Value) -> Value + Send + Sync;

/// A handler's `"fail"` and `"unavailable"` are gRPC errors, `"hang"` is no answer, and null is an
/// empty response.
#[derive(Clone)]
pub struct Extension {
    pub url: String,
    handler: Arc<Handler>,
    calls: Arc<Mutex<Vec<Called>>>,
}

impl Extension {
    pub fn start(handler: impl Fn(&str, &Value) -> Value + Send + Sync + 'static) -> Self {
        let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into())
            .unwrap()
            .with_nodelay(Some(true));
        let extension = Self {
            url: format!("http://{}", incoming.local_addr().unwrap()),
            handler: Arc::new(handler),
            calls: Arc::default(),
        };
        tokio::spawn(
            Server::builder()
                .serve_with_incoming(ExtensionServiceServer::new(extension.clone()), incoming),
        );
        extension
    }

    pub fn all(&self) -> Vec<Called> {
        self.calls.lock().unwrap().clone()
    }

    /// The requests to one RPC.
    pub fn got(&self, rpc: &str) -> Vec<Value> {
        self.all()
            .into_iter()
            .filter(|called| called.rpc == rpc)
            .map(|called| called.request)
            .collect()
    }

    pub async fn until_called(&self, rpc: &str) -> Called {
        until(rpc, async || {
            self.all().into_iter().find(|called| called.rpc == rpc)
        })
        .await
    }

    async fn answer<R: prost::Name + Default>(
        &self,
        rpc: &'static str,
        request: Request<impl prost::Name>,
    ) -> Result<Response<R>, Status> {
        let (metadata, _, message) = request.into_parts();
        let called = Called {
            rpc,
            request: retinue_proto::json::to_value(&message),
            headers: metadata.into_headers(),
            over: CancellationToken::new(),
        };
        let _open = called.over.clone().drop_guard();
        self.calls.lock().unwrap().push(called.clone());
        match (self.handler)(rpc, &called.request) {
            Value::Null => Ok(R::default().into()),
            answer if answer == "fail" => Err(Status::internal("out of order")),
            answer if answer == "unavailable" => Err(Status::unavailable("restarting")),
            answer if answer == "hang" => std::future::pending().await,
            answer => {
                let descriptor = DescriptorPool::decode(PUBLIC_DESCRIPTORS)
                    .unwrap()
                    .get_message_by_name(&R::full_name())
                    .unwrap();
                Ok(DynamicMessage::deserialize(descriptor, answer)
                    .unwrap()
                    .transcode_to::<R>()
                    .unwrap()
                    .into())
            }
        }
    }
}

macro_rules! rpcs {
    ($($rpc:ident $request:ident $response:ident,)*) => {
        #[tonic::async_trait]
        impl ExtensionService for Extension {
            $(async fn $rpc(&self, request: Request<$request>) -> Result<Response<$response>, Status> {
                self.answer(stringify!($rpc), request).await
            })*
        }
    };
}

rpcs! {
    list_tools ListToolsRequest ListToolsResponse,
    call_tool CallToolRequest CallToolResponse,
    before_model BeforeModelRequest BeforeModelResponse,
    after_model AfterModelRequest AfterModelResponse,
    before_tool BeforeToolRequest BeforeToolResponse,
    after_tool AfterToolRequest AfterToolResponse,
    on_handoff OnHandoffRequest OnHandoffResponse,
    on_run_end OnRunEndRequest OnRunEndResponse,
    filter_input FilterInputRequest FilterInputResponse,
    check_guardrail CheckGuardrailRequest CheckGuardrailResponse,
    evaluate_condition EvaluateConditionRequest EvaluateConditionResponse,
    list_catalog ListCatalogRequest ListCatalogResponse,
    resolve_agent ResolveAgentRequest ResolveAgentResponse,
    write_instructions WriteInstructionsRequest WriteInstructionsResponse,
}
