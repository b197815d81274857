//! Agents as MCP tools, on top of the public API.
//!
//! The caller is a model, so no tool here can decide a gated call, whatever the credential allows.

pub(crate) mod http;
mod resource;

use futures::TryStreamExt;
use retinue_mesh::{Api, Update, call};
use retinue_proto::{
    Code, Failure,
    api::{
        Agent, ApprovalKind, DecideApprovalRequest, ListAgentsRequest, Run, RunState,
        StartRunRequest,
    },
};
use rmcp::{
    ErrorData, RoleServer, ServerHandler, ServiceExt,
    model::{
        CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, Implementation,
        ListToolsResult, PaginatedRequestParams, ProgressNotificationParam, ServerCapabilities,
        ServerConfig, Tool,
    },
    service::RequestContext,
};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::progress_line;
use crate::api::checks::invalid;

/// It hides an agent of the same name. A name that no agent can have would be refused by model
/// providers.
const CONTINUE: &str = "retinue_continue";

#[derive(Clone)]
struct Server {
    api: Api,
    /// For the run that it starts, if it serves only one request.
    request_id: String,
    /// Names that request among those of all callers.
    label: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Start {
    prompt: String,
    session: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Continue {
    run_id: String,
    question_id: Option<String>,
    answer: Option<String>,
}

/// Serves until stdin ends.
pub async fn serve_stdio(api: Api) -> Result<(), Failure> {
    // A server that cannot be used is reported at once, and not at the first call.
    call(api.agents().list_agents(ListAgentsRequest {})).await?;
    let served = Server {
        api,
        request_id: String::new(),
        label: String::new(),
    }
    .serve(rmcp::transport::stdio())
    .await;
    let served =
        served.map_err(|error| invalid(format!("stdin must come from an MCP client: {error}")))?;
    served
        .waiting()
        .await
        .map(drop)
        .map_err(|error| Code::Internal.because(error.to_string()))
}

fn tool(name: String, description: String, properties: Value, required: &str) -> Tool {
    let schema = json!({
        "type": "object",
        "properties": properties,
        "required": [required],
        "additionalProperties": false,
    });
    Tool::new(
        name,
        description,
        schema.as_object().cloned().unwrap_or_default(),
    )
}

fn agent_tool(agent: Agent) -> Tool {
    let properties = json!({
        "prompt": {
            "type": "string",
            "description": "The whole task. The agent sees nothing else of your conversation.",
        },
        "session": {
            "type": "string",
            "description": "A name of your choice, of letters, digits, _ and -. Calls that give \
             the same name are one conversation.",
        },
    });
    let description = if agent.description.is_empty() {
        format!("Runs the agent {}.", agent.name)
    } else {
        agent.description
    };
    tool(agent.name, description, properties, "prompt")
}

fn continue_tool() -> Tool {
    let properties = json!({
        "run_id": { "type": "string", "description": "The run that was reported as paused." },
        "question_id": {
            "type": "string",
            "description": "The question to answer, if it asked one.",
        },
        "answer": { "type": "string" },
    });
    let description = "Goes on with a paused run: answers its question, or gets its result after \
        a person has decided.";
    tool(
        CONTINUE.to_owned(),
        description.to_owned(),
        properties,
        "run_id",
    )
}

impl ServerHandler for Server {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("retinue", env!("CARGO_PKG_VERSION")))
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        let listed = call(self.api.agents().list_agents(ListAgentsRequest {})).await;
        let agents = listed
            .map_err(|failure| ErrorData::internal_error(failure.to_string(), None))?
            .agents;
        let tools = agents
            .into_iter()
            .filter(|agent| agent.startable && agent.name != CONTINUE)
            .map(agent_tool)
            .chain([continue_tool()]);
        Ok(ListToolsResult::with_all_items(tools.collect()))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let arguments = Value::Object(request.arguments.unwrap_or_default());
        let outcome = async {
            let run = match request.name.as_ref() {
                CONTINUE => self.resume(parse(arguments)?).await?,
                agent => self.start(agent, parse(arguments)?).await?,
            };
            self.settle(run, &context).await
        };
        match outcome.await {
            Ok(run) => Ok(result(&run).into()),
            Err(failure) if failure.code == Code::AgentNotFound => {
                Err(ErrorData::invalid_params(failure.message, None))
            }
            Err(failure) => {
                Ok(CallToolResult::error(vec![ContentBlock::text(failure.to_string())]).into())
            }
        }
    }
}

fn parse<T: DeserializeOwned>(arguments: Value) -> Result<T, Failure> {
    serde_json::from_value(arguments)
        .map_err(|error| invalid(format!("the arguments are not valid: {error}")))
}

impl Server {
    async fn start(&self, agent: &str, Start { prompt, session }: Start) -> Result<Run, Failure> {
        let request = StartRunRequest {
            agent: agent.to_owned(),
            input: prompt,
            session_id: retinue_model::wire::or_empty(session),
            request_id: self.request_id.clone(),
            ..Default::default()
        };
        self.api.start(request).await
    }

    async fn resume(
        &self,
        Continue {
            run_id,
            question_id,
            answer,
        }: Continue,
    ) -> Result<Run, Failure> {
        let run = self.api.run(&run_id).await?;
        let Some(answer) = answer.filter(|answer| !answer.is_empty()) else {
            return Ok(run);
        };
        let approvals = self.api.approvals_of(&run.id).await?;
        let question = approvals.iter().find(|approval| {
            approval.kind() == ApprovalKind::Question && Some(&approval.id) == question_id.as_ref()
        });
        let question = question.ok_or_else(|| {
            invalid(
                "`question_id` must name a question of the run; only a person can approve a call",
            )
        })?;
        let decision = DecideApprovalRequest {
            approval_id: question.id.clone(),
            answer: Some(answer),
            ..Default::default()
        };
        call(self.api.approvals().decide_approval(decision)).await?;
        self.api.run(&run_id).await
    }

    /// Reports progress until the run is done or paused. If the caller cancels or hangs up, so does
    /// the run.
    async fn settle(&self, run: Run, context: &RequestContext<RoleServer>) -> Result<Run, Failure> {
        if run.is_settled() {
            return Ok(run);
        }
        let _waiting = http::Waiting::new(&self.label, &context.ct);
        let Some(outcome) = context
            .ct
            .run_until_cancelled(self.report(&run, context))
            .await
        else {
            return self.api.cancel(&run.id).await;
        };
        outcome.map_err(|Failure { code, message }| {
            code.because(format!("{message}; call {CONTINUE} with run_id {}", run.id))
        })
    }

    async fn report(
        &self,
        run: &Run,
        context: &RequestContext<RoleServer>,
    ) -> Result<Run, Failure> {
        let mut updates = self.api.follow_from(run).await?;
        loop {
            let event = match updates.try_next().await?.ok_or_else(crate::shutting_down)? {
                Update::Settled(run) => return Ok(*run),
                Update::Event(event) => event,
            };
            if let Some(token) = context.meta.get_progress_token()
                && let Some(line) = progress_line(&event, &run.agent)
            {
                let report = ProgressNotificationParam::new(token, event.number.into());
                context
                    .peer
                    .notify_progress(report.with_message(line))
                    .await
                    .ok();
            }
        }
    }
}

fn result(run: &Run) -> CallToolResult {
    if run.state() == RunState::Paused {
        let reasons = run
            .pending_approvals
            .iter()
            .map(|approval| match approval.kind() {
                ApprovalKind::Question => {
                    format!(
                        "{}\nGive your `answer`, with question_id {}.",
                        approval.describe(),
                        approval.id
                    )
                }
                _ => format!(
                    "{}\nOnly a person can decide this, in Retinue's console or with `retinue \
                 approvals decide {}`.",
                    approval.describe(),
                    approval.id
                ),
            });
        let text = format!(
            "The run is paused. To go on, call {CONTINUE} with run_id {}.\n\n{}",
            run.id,
            reasons.collect::<Vec<_>>().join("\n\n")
        );
        return CallToolResult::success(vec![ContentBlock::text(text)]);
    }
    if !run.finish_reason().answered() {
        return CallToolResult::error(vec![ContentBlock::text(run.describe_failure())]);
    }
    match run
        .object_json
        .as_deref()
        .and_then(|json| serde_json::from_str(json).ok())
        .filter(Value::is_object)
    {
        Some(object) => CallToolResult::structured(object),
        None => CallToolResult::success(vec![ContentBlock::text(run.answer())]),
    }
}
