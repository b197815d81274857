//! `AgentService`, which the orchestrator answers.

use retinue_config::Scope;
use retinue_mesh::call;
use retinue_proto::{
    Code, Failure,
    api::{agent_service_server::AgentService, *},
    mesh::{DescribeAgentsRequest, RegisterAgentRequest},
};
use tonic::Request;

use super::{Answer, checks};
use crate::{Gateway, identity::Identity};

impl Gateway {
    async fn agents<T>(&self, request: &Request<T>) -> Result<Vec<Agent>, Failure> {
        let identity = Identity::of(
            request.extensions(),
            &[Scope::Run, Scope::Inspect, Scope::Admin],
        )?;
        let request = DescribeAgentsRequest {
            tenant: identity.tenant(),
            rights: Some(identity.start_rights()),
            only_reachable: !identity.has(Scope::Inspect) && !identity.has(Scope::Admin),
        };
        let mut agents = call(self.0.orchestrator.client().describe_agents(request))
            .await?
            .agents;
        for agent in &mut agents {
            agent.startable &= identity.has(Scope::Run);
        }
        Ok(agents)
    }

    async fn register(
        &self,
        tenant: String,
        name: String,
        definition_json: Option<String>,
    ) -> Result<Option<Agent>, Failure> {
        let request = RegisterAgentRequest {
            tenant,
            name: checks::id("name", name)?,
            definition_json,
        };
        Ok(call(self.0.orchestrator.client().register_agent(request))
            .await?
            .agent)
    }
}

#[tonic::async_trait]
impl AgentService for Gateway {
    async fn list_agents(&self, request: Request<ListAgentsRequest>) -> Answer<ListAgentsResponse> {
        Ok(ListAgentsResponse {
            agents: self.agents(&request).await?,
        }
        .into())
    }

    async fn get_agent(&self, request: Request<GetAgentRequest>) -> Answer<GetAgentResponse> {
        let agents = self.agents(&request).await?;
        let name = checks::id("name", request.into_inner().name)?;
        let agent = agents.into_iter().find(|agent| agent.name == name);
        let agent = agent
            .ok_or_else(|| Code::AgentNotFound.because(format!("there is no agent `{name}`")))?;
        Ok(GetAgentResponse { agent: Some(agent) }.into())
    }

    async fn put_agent(&self, request: Request<PutAgentRequest>) -> Answer<PutAgentResponse> {
        let tenant = Identity::of(request.extensions(), &[Scope::Admin])?.tenant();
        let PutAgentRequest {
            name,
            definition_json,
        } = request.into_inner();
        Ok(PutAgentResponse {
            agent: self.register(tenant, name, Some(definition_json)).await?,
        }
        .into())
    }

    async fn delete_agent(
        &self,
        request: Request<DeleteAgentRequest>,
    ) -> Answer<DeleteAgentResponse> {
        let tenant = Identity::of(request.extensions(), &[Scope::Admin])?.tenant();
        self.register(tenant, request.into_inner().name, None)
            .await?;
        Ok(DeleteAgentResponse {}.into())
    }
}
