//! An agent's card.

use a2a::{
    AgentCapabilities, AgentCard, AgentInterface, AgentSkill, HttpAuthSecurityScheme,
    SecurityScheme,
};
use axum::{
    extract::{Path, State},
    response::Response,
};
use http::request::Parts;
use retinue_mesh::call;
use retinue_proto::{Code, api::GetAgentRequest};
use std::sync::Arc;

use crate::{
    edges::{Client, Edges, web},
    layers::Refusal,
};

const INPUTS: [&str; 7] = [
    "text/plain",
    "application/json",
    "image/png",
    "image/jpeg",
    "image/gif",
    "image/webp",
    "application/pdf",
];

pub(super) async fn respond(
    State(edges): State<Arc<Edges>>,
    Path(name): Path<String>,
    client: Client,
    request: Parts,
) -> Result<Response, Refusal> {
    let unknown = Code::AgentNotFound.because(format!("there is no agent `{name}`"));
    let agent = call(client.api().agents().get_agent(GetAgentRequest { name }))
        .await?
        .agent;
    let agent = agent.filter(|agent| agent.startable).ok_or(unknown)?;
    let origin = web::origin(&request);
    let name = agent.name;
    let description = if agent.description.is_empty() {
        format!("The agent {name}")
    } else {
        agent.description
    };
    let over_http = |binding| AgentInterface::new(format!("{origin}/agents/{name}/a2a"), binding);
    // gRPC clients take a host and port, with no scheme.
    let address = url::Url::parse(&origin).ok().and_then(|url| {
        Some(format!(
            "{}:{}",
            url.host_str()?,
            url.port_or_known_default()?
        ))
    });
    let grpc = address.map(|address| AgentInterface {
        tenant: Some(name.clone()),
        ..AgentInterface::new(address, a2a::TRANSPORT_PROTOCOL_GRPC)
    });
    let bearer = SecurityScheme::HttpAuth(HttpAuthSecurityScheme {
        scheme: "Bearer".to_owned(),
        description: None,
        bearer_format: None,
    });
    let card = AgentCard {
        version: env!("CARGO_PKG_VERSION").to_owned(),
        supported_interfaces: [
            a2a::TRANSPORT_PROTOCOL_JSONRPC,
            a2a::TRANSPORT_PROTOCOL_HTTP_JSON,
        ]
        .map(over_http)
        .into_iter()
        .chain(grpc)
        .collect(),
        capabilities: AgentCapabilities {
            streaming: Some(true),
            push_notifications: Some(false),
            ..AgentCapabilities::default()
        },
        default_input_modes: INPUTS.map(str::to_owned).into(),
        default_output_modes: INPUTS[..2].iter().map(|kind| (*kind).to_owned()).collect(),
        skills: vec![AgentSkill {
            id: name.clone(),
            name: name.clone(),
            description: description.clone(),
            tags: vec![name.clone()],
            examples: None,
            input_modes: None,
            output_modes: None,
            security_requirements: None,
        }],
        security_schemes: edges
            .asks_for_credentials
            .then(|| [("bearer".to_owned(), bearer)].into()),
        security_requirements: edges
            .asks_for_credentials
            .then(|| vec![[("bearer".to_owned(), Vec::new())].into()]),
        provider: None,
        documentation_url: None,
        icon_url: None,
        signatures: None,
        name,
        description,
    };
    Ok(web::json_response(serde_json::to_string(&card).map_err(
        |error| Code::Internal.because(error.to_string()),
    )?))
}
