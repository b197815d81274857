//! A2A's operations, whatever the binding. A handler serves one request.

use std::sync::Mutex;

use a2a::*;
use a2a_server::{RequestHandler, ServiceParams};
use async_stream::try_stream;
use futures::{StreamExt, TryStreamExt, stream::BoxStream};
use retinue_mesh::{Api, Update, call, lock};
use retinue_model::{ApprovalId, RunId};
use retinue_proto::{
    Code, Failure,
    api::{
        Approval, BusyPolicy, DecideApprovalRequest, GetRunRequest, ListAgentsRequest, Run,
        RunState, StartRunRequest,
    },
    ids,
};

use super::{input, listing, tasks};
use crate::shutting_down;

type Answer<T> = Result<T, A2AError>;
type Updates = BoxStream<'static, Answer<StreamResponse>>;

pub(super) struct Handler {
    api: Api,
    /// The agent that the path names.
    agent: Option<String>,
    refusal: Mutex<Option<Failure>>,
}

impl Handler {
    pub fn new(api: Api, agent: Option<String>) -> Self {
        Self {
            api,
            agent,
            refusal: Mutex::default(),
        }
    }

    /// A failure that A2A has no code for. It leaves with its own HTTP or gRPC status, and not as
    /// an internal error.
    pub fn check_refusal(&self) -> Result<(), Failure> {
        lock(&self.refusal).take().map_or(Ok(()), Err)
    }

    fn translate(&self, failure: Failure) -> A2AError {
        match failure.code {
            Code::RunNotFound => A2AError::new(error_code::TASK_NOT_FOUND, failure.message),
            Code::InvalidArgument => A2AError::invalid_params(failure.message),
            _ => A2AError::internal(lock(&self.refusal).insert(failure).to_string()),
        }
    }

    fn named_agent(
        &self,
        params: &ServiceParams,
        tenant: Option<String>,
    ) -> Answer<Option<String>> {
        match params.get("a2a-version").and_then(|values| values.first()) {
            Some(version) if !version.is_empty() && version.split('.').next() != Some("1") => {
                Err(A2AError::version_not_supported(version))
            }
            _ => Ok(self
                .agent
                .clone()
                .or(tenant.filter(|name| !name.is_empty()))),
        }
    }

    async fn only_agent(&self) -> Answer<String> {
        let listed = call(self.api.agents().list_agents(ListAgentsRequest {})).await;
        let mut agents = listed.map_err(|failure| self.translate(failure))?.agents;
        agents.retain(|agent| agent.startable);
        match agents.as_slice() {
            [only] => Ok(only.name.clone()),
            _ => Err(A2AError::invalid_params(
                "there are several agents; set `tenant` to the name of one, as its card says",
            )),
        }
    }

    async fn read(
        &self,
        agent: Option<String>,
        id: &str,
        history_length: Option<i32>,
    ) -> Answer<Run> {
        let request = GetRunRequest {
            run_id: id.to_owned(),
            include_messages: history(history_length)? > 0,
        };
        if !ids::is_valid(id) {
            return Err(A2AError::task_not_found("of that id"));
        }
        let run = call(self.api.runs().get_run(request))
            .await
            .map_err(|failure| self.translate(failure))?
            .run;
        run.filter(|run| agent.is_none_or(|agent| agent == run.agent))
            .ok_or_else(|| A2AError::task_not_found(id))
    }

    /// Starts a run or goes on with one, and returns it as it then stands.
    async fn take(
        &self,
        params: &ServiceParams,
        SendMessageRequest {
            message, tenant, ..
        }: SendMessageRequest,
    ) -> Answer<Run> {
        let agent = self.named_agent(params, tenant)?;
        if message.message_id.is_empty() || message.role != Role::User {
            return Err(A2AError::invalid_params(
                "a message needs a `messageId`, and the role ROLE_USER",
            ));
        }
        let Some(task_id) = message.task_id.as_deref().filter(|id| !id.is_empty()) else {
            let agent = match agent {
                Some(agent) => agent,
                None => self.only_agent().await?,
            };
            return self
                .start(input::start(agent, message)?)
                .await
                .map_err(|failure| self.translate(failure));
        };
        let run = self.read(agent, task_id, None).await?;
        if message
            .context_id
            .as_ref()
            .is_some_and(|id| !id.is_empty() && *id != tasks::context_id(&run))
        {
            return Err(A2AError::invalid_params(
                "the task belongs to another context",
            ));
        }
        let waiting = "the task is not waiting for anything; for a new task in its context, \
            leave `taskId` out";
        let first = run
            .pending_approvals
            .first()
            .ok_or_else(|| A2AError::unsupported_operation(waiting))?;
        let Some(decision) = input::decision(message, first)? else {
            return Ok(run);
        };
        if ApprovalId::new(&decision.approval_id).run() != Some(RunId::new(&run.id)) {
            return Err(A2AError::invalid_params("the task has no such approval"));
        }
        self.decide(&run.id, decision)
            .await
            .map_err(|failure| self.translate(failure))?;
        self.read(None, &run.id, None).await
    }

    async fn decide(&self, run_id: &str, decision: DecideApprovalRequest) -> Result<(), Failure> {
        let is_repeat = |earlier: &Approval| {
            earlier.decision.as_ref().is_some_and(|first| {
                first.note == decision.note && (first.withheld || first.result == decision.answer)
            })
        };
        if decision.note.starts_with(input::BY_MESSAGE)
            && self.api.approvals_of(run_id).await?.iter().any(is_repeat)
        {
            return Ok(());
        }
        call(self.api.approvals().decide_approval(decision))
            .await
            .map(drop)
    }

    /// A context's tasks take turns. One is not queued behind a pause, which may never end.
    async fn start(&self, mut start: StartRunRequest) -> Result<Run, Failure> {
        match self.api.start(start.clone()).await {
            Err(failure) if failure.code == Code::SessionBusy => {
                start.set_if_busy(BusyPolicy::Queue);
                self.api.start(start).await
            }
            started => started,
        }
    }

    async fn until_settled(&self, run: Run) -> Result<Run, Failure> {
        if run.is_settled() {
            return Ok(run);
        }
        let mut updates = self.api.follow_from(&run).await?;
        while let Some(update) = updates.try_next().await? {
            if let Update::Settled(run) = update {
                return Ok(*run);
            }
        }
        Err(shutting_down())
    }

    /// The stream stays open while a reviewer is awaited, and ends when the caller's input is.
    fn stream(&self, run: Run) -> Updates {
        let api = self.api.clone();
        let responses = try_stream! {
            yield StreamResponse::Task(tasks::task(&run, 0));
            let mut updates = api.follow_from(&run).await?;
            while let Some(update) = updates.try_next().await? {
                match update {
                    Update::Event(event) => {
                        if let Some(response) = tasks::update(&run, &event) {
                            yield response;
                        }
                    }
                    Update::Settled(run) => {
                        for response in tasks::settled(&run) {
                            yield response;
                        }
                        if ends_a_stream(&run) {
                            break;
                        }
                    }
                }
            }
        };
        responses
            .map_err(|failure: Failure| A2AError::internal(failure.to_string()))
            .boxed()
    }
}

fn ends_a_stream(run: &Run) -> bool {
    run.is_settled() && tasks::state(run) != TaskState::AuthRequired
}

fn history(length: Option<i32>) -> Answer<usize> {
    usize::try_from(length.unwrap_or(0))
        .map_err(|_| A2AError::invalid_params("`historyLength` cannot be negative"))
}

fn configuration(request: &SendMessageRequest) -> Answer<(bool, Option<i32>)> {
    let Some(given) = &request.configuration else {
        return Ok((false, None));
    };
    history(given.history_length)?;
    match given.task_push_notification_config {
        Some(_) => Err(A2AError::push_notification_not_supported()),
        None => Ok((
            given.return_immediately.unwrap_or(false),
            given.history_length,
        )),
    }
}

#[tonic::async_trait]
impl RequestHandler for Handler {
    async fn send_message(
        &self,
        params: &ServiceParams,
        request: SendMessageRequest,
    ) -> Answer<SendMessageResponse> {
        let (at_once, history_length) = configuration(&request)?;
        let mut run = self.take(params, request).await?;
        if !at_once {
            run = self
                .until_settled(run)
                .await
                .map_err(|failure| self.translate(failure))?;
        }
        if history(history_length)? > 0 {
            run = self.read(None, &run.id, history_length).await?;
        }
        Ok(SendMessageResponse::Task(tasks::task(
            &run,
            history(history_length)?,
        )))
    }

    async fn send_streaming_message(
        &self,
        params: &ServiceParams,
        request: SendMessageRequest,
    ) -> Answer<Updates> {
        configuration(&request)?;
        let run = self.take(params, request).await?;
        if ends_a_stream(&run) {
            let only = Ok(StreamResponse::Task(tasks::task(&run, 0)));
            return Ok(futures::stream::iter([only]).boxed());
        }
        Ok(self.stream(run))
    }

    async fn get_task(&self, params: &ServiceParams, request: GetTaskRequest) -> Answer<Task> {
        let run = self
            .read(
                self.named_agent(params, request.tenant)?,
                &request.id,
                request.history_length,
            )
            .await?;
        Ok(tasks::task(&run, history(request.history_length)?))
    }

    async fn list_tasks(
        &self,
        params: &ServiceParams,
        request: ListTasksRequest,
    ) -> Answer<ListTasksResponse> {
        history(request.history_length)?;
        let agent =
            retinue_model::wire::or_empty(self.named_agent(params, request.tenant.clone())?);
        listing::list(&self.api, agent, request)
            .await
            .map_err(|failure| self.translate(failure))
    }

    async fn cancel_task(
        &self,
        params: &ServiceParams,
        request: CancelTaskRequest,
    ) -> Answer<Task> {
        let run_id = self
            .read(self.named_agent(params, request.tenant)?, &request.id, None)
            .await?
            .id;
        let cancelled = self.api.cancel(&run_id).await;
        let task = tasks::task(&cancelled.map_err(|failure| self.translate(failure))?, 0);
        let ended_otherwise =
            task.status.state.is_terminal() && task.status.state != TaskState::Canceled;
        if ended_otherwise {
            Err(A2AError::task_not_cancelable(&task.id))
        } else {
            Ok(task)
        }
    }

    async fn subscribe_to_task(
        &self,
        params: &ServiceParams,
        request: SubscribeToTaskRequest,
    ) -> Answer<Updates> {
        match self
            .read(self.named_agent(params, request.tenant)?, &request.id, None)
            .await?
        {
            run if run.state() == RunState::Done => Err(A2AError::unsupported_operation(
                "the task has ended; GetTask has its result",
            )),
            run => Ok(self.stream(run)),
        }
    }

    async fn create_push_config(
        &self,
        _: &ServiceParams,
        _: TaskPushNotificationConfig,
    ) -> Answer<TaskPushNotificationConfig> {
        Err(A2AError::push_notification_not_supported())
    }

    async fn get_push_config(
        &self,
        _: &ServiceParams,
        _: GetTaskPushNotificationConfigRequest,
    ) -> Answer<TaskPushNotificationConfig> {
        Err(A2AError::push_notification_not_supported())
    }

    async fn list_push_configs(
        &self,
        _: &ServiceParams,
        _: ListTaskPushNotificationConfigsRequest,
    ) -> Answer<ListTaskPushNotificationConfigsResponse> {
        Err(A2AError::push_notification_not_supported())
    }

    async fn delete_push_config(
        &self,
        _: &ServiceParams,
        _: DeleteTaskPushNotificationConfigRequest,
    ) -> Answer<()> {
        Err(A2AError::push_notification_not_supported())
    }

    async fn get_extended_agent_card(
        &self,
        _: &ServiceParams,
        _: GetExtendedAgentCardRequest,
    ) -> Answer<AgentCard> {
        Err(A2AError::unsupported_operation("there is no extended card"))
    }
}
