//! `SessionService`. Messages and tasks are read by folding the log, exactly as an agent would.

use retinue_agent::{Conversation, Delegation};
use retinue_config::Scope;
use retinue_mesh::{call, history};
use retinue_model::{LogRange, RunId};
use retinue_proto::{
    Code, Failure,
    api::{session_service_server::SessionService, *},
    ids,
    mesh::{self, LoadRunResponse, LoadSessionResponse},
    page, time,
};
use tonic::Request;

use super::{Answer, checks, present};
use crate::{
    Gateway,
    identity::{Identity, Reader},
};

const READING: &[Scope] = &[Scope::Run, Scope::Inspect];

impl Gateway {
    pub(super) async fn conversation(
        &self,
        range: Option<LogRange>,
    ) -> Result<Conversation, Failure> {
        let mut conversation = Conversation::default();
        if let Some(range) = range {
            history::read(&self.0.store, range, |record| conversation.replay(record)).await?;
        }
        Ok(conversation)
    }

    /// The lead's conversation, as far as a run has written it.
    pub(super) async fn conversation_of(
        &self,
        run: &LoadRunResponse,
    ) -> Result<Conversation, Failure> {
        self.conversation(
            run.lead
                .clone()
                .map(|prefix| LogRange::Prefix(prefix.into())),
        )
        .await
    }

    /// A caller who may read anybody's session, and names no principal, gets their own if they have
    /// one.
    async fn load_session(
        &self,
        identity: &Identity,
        principal: String,
        session_id: String,
    ) -> Result<LoadSessionResponse, Failure> {
        let session_id = checks::id("session_id", session_id)?;
        let load = async |owner| {
            let request = mesh::LoadSessionRequest {
                tenant: identity.tenant(),
                session_id: session_id.clone(),
                owner,
            };
            call(self.0.store.client().load_session(request)).await
        };
        let owner = identity.whose(principal, &[Scope::Inspect])?;
        if owner.is_empty() {
            match load(identity.principal()).await {
                Err(failure) if failure.code == Code::SessionNotFound => {}
                own => return own,
            }
        }
        load(owner).await
    }

    /// A session's conversation, and the run that has it or had it last.
    pub(super) async fn open_session(
        &self,
        identity: &Identity,
        principal: String,
        session_id: String,
    ) -> Result<(Conversation, LoadRunResponse), Failure> {
        let session = self.load_session(identity, principal, session_id).await?;
        self.conversation_and_run(identity, &session).await
    }

    async fn conversation_and_run(
        &self,
        identity: &Identity,
        session: &LoadSessionResponse,
    ) -> Result<(Conversation, LoadRunResponse), Failure> {
        // Whoever may read a session may read its conversation, even where format 1 let another
        // start a run in it.
        let reader = Reader {
            tenant: identity.tenant(),
            viewer: None,
        };
        let current = self.load_run(&reader, &session.current_run_id).await?;
        Ok((self.conversation_of(&current).await?, current))
    }
}

#[tonic::async_trait]
impl SessionService for Gateway {
    async fn get_session(&self, request: Request<GetSessionRequest>) -> Answer<GetSessionResponse> {
        let identity = Identity::of(request.extensions(), READING)?;
        let GetSessionRequest {
            session_id,
            principal,
            include_messages,
        } = request.into_inner();
        let loaded = self.load_session(&identity, principal, session_id).await?;
        let mut session = present(loaded.session.clone())?;
        let mut response = GetSessionResponse::default();
        if include_messages {
            let (conversation, current) = self.conversation_and_run(&identity, &loaded).await?;
            let run = present(current.run)?;
            // The run was read later, and the state must agree with its approvals.
            session.state = run.state;
            response.messages = conversation.messages();
            response.pending_approvals = run.pending_approvals;
        }
        response.session = Some(session);
        Ok(response.into())
    }

    async fn list_sessions(
        &self,
        request: Request<ListSessionsRequest>,
    ) -> Answer<ListSessionsResponse> {
        let identity = Identity::of(request.extensions(), READING)?;
        let tenant = identity.tenant();
        let mut filter = request.into_inner();
        checks::key("page_token", &filter.page_token)?;
        checks::user(&filter.user)?;
        checks::filter(&filter.metadata, filter.finish_reason)?;
        filter.principal = identity.whose(filter.principal, &[Scope::Inspect])?;
        let found = call(
            self.0
                .store
                .client()
                .find_sessions(mesh::FindSessionsRequest {
                    tenant,
                    filter: Some(filter),
                }),
        )
        .await?;
        Ok(present(found.page)?.into())
    }

    async fn list_messages(
        &self,
        request: Request<ListMessagesRequest>,
    ) -> Answer<ListMessagesResponse> {
        let identity = Identity::of(request.extensions(), READING)?;
        let ListMessagesRequest {
            session_id,
            task_id,
            page_size,
            page_token,
            principal,
        } = request.into_inner();
        checks::optional_ids([("task_id", &task_id)])?;
        let (mut conversation, _) = self.open_session(&identity, principal, session_id).await?;
        if !task_id.is_empty() {
            let unknown = || {
                Code::InvalidArgument.because(format!(
                    "the session has no task {task_id}; ListTasks gives their ids"
                ))
            };
            conversation = self
                .conversation(Some(
                    conversation
                        .task(&task_id)
                        .ok_or_else(unknown)?
                        .conversation(),
                ))
                .await?;
        }
        let (messages, next_page_token) =
            one_page(conversation.messages(), page_size, &page_token)?;
        Ok(ListMessagesResponse {
            messages,
            next_page_token,
        }
        .into())
    }

    async fn list_tasks(&self, request: Request<ListTasksRequest>) -> Answer<ListTasksResponse> {
        let identity = Identity::of(request.extensions(), READING)?;
        let ListTasksRequest {
            session_id,
            page_size,
            page_token,
            principal,
        } = request.into_inner();
        let (conversation, current) = self.open_session(&identity, principal, session_id).await?;
        let live: std::collections::HashMap<_, _> = current
            .children
            .iter()
            .map(|child| (child.call_id.as_str(), child.status))
            .collect();
        let describe = |task: &Delegation| {
            let logged = task.describe(time::now());
            Task {
                status: live
                    .get(task.call_id().as_str())
                    .copied()
                    .unwrap_or(logged.status),
                ..logged
            }
        };
        let (tasks, next_page_token) = one_page(
            conversation.tasks().map(describe).collect(),
            page_size,
            &page_token,
        )?;
        Ok(ListTasksResponse {
            tasks,
            next_page_token,
        }
        .into())
    }

    async fn fork_session(
        &self,
        request: Request<ForkSessionRequest>,
    ) -> Answer<ForkSessionResponse> {
        let identity = Identity::of(request.extensions(), &[Scope::Run])?;
        let mut fork = request.into_inner();
        checks::id("session_id", fork.session_id.clone())?;
        checks::optional_ids([
            ("new_session_id", &fork.new_session_id),
            ("before_run_id", &fork.before_run_id),
        ])?;
        if fork.new_session_id.is_empty() {
            fork.new_session_id = ids::new_session("fork");
        }
        let request = mesh::CopySessionRequest {
            caller: Some(identity.caller.clone()),
            fork: Some(fork),
            run_id: RunId::generate().into(),
        };
        let session = call(self.0.store.client().copy_session(request))
            .await?
            .session;
        Ok(ForkSessionResponse { session }.into())
    }

    async fn delete_session(
        &self,
        request: Request<DeleteSessionRequest>,
    ) -> Answer<DeleteSessionResponse> {
        let identity = Identity::of(request.extensions(), &[Scope::Run, Scope::Admin])?;
        let DeleteSessionRequest {
            session_id,
            principal,
        } = request.into_inner();
        let request = mesh::EraseSessionRequest {
            tenant: identity.tenant(),
            session_id: checks::id("session_id", session_id)?,
            owner: identity.whose_to_delete(principal)?,
        };
        call(self.0.store.client().erase_session(request)).await?;
        Ok(DeleteSessionResponse {}.into())
    }
}

/// The token is the number of items already read.
fn one_page<T: prost::Message>(
    mut items: Vec<T>,
    size: u32,
    token: &str,
) -> Result<(Vec<T>, String), Failure> {
    let skip = if token.is_empty() {
        Ok(0)
    } else {
        token.parse()
    };
    let skip: usize = skip.map_err(|_| {
        checks::invalid("`page_token` must be the previous page's `next_page_token`")
    })?;
    items.drain(..skip.min(items.len()));
    let has_more = page::cut(&mut items, page::size(size));
    let next = if has_more {
        (skip + items.len()).to_string()
    } else {
        String::new()
    };
    Ok((items, next))
}
