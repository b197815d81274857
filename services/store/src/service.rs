//! The store's gRPC service.

use std::{sync::Arc, time::Duration};

use futures::{Stream, StreamExt};
use retinue_ledger::{Applied, Command, Ledger};
use retinue_model::{
    self as model, ApprovalId, Code, Failure, MemorySlot, Principal, Run, RunId, SessionId,
    TaskNumber, Tenant, wire,
};
use retinue_proto::{
    LOCAL_PRINCIPAL, api,
    mesh::{store_service_server::StoreService, *},
};
use tonic::{Request, Response, Status, Streaming};

use crate::{
    Shared, Store,
    db::Lane,
    db::{RunKey, SessionKey, UserKey},
    engine::{Outgoing, Storage, StorageError, Written},
    reading::{Grounds, run_not_found},
    sessions::describe_session,
};

type Answer<T> = Result<Response<T>, Status>;

/// Deliveries that other stores add, or that are due again, are found this often.
const DELIVERY_WAIT: Duration = Duration::from_secs(1);

impl From<StorageError> for Status {
    fn from(error: StorageError) -> Self {
        Failure::from(error).into()
    }
}

#[tonic::async_trait]
impl StoreService for Store {
    type AttachStream = Outgoing<Result<AttachResponse, Status>>;
    type FollowStream = Outgoing<Result<FollowResponse, Status>>;

    async fn attach(
        &self,
        request: Request<Streaming<AttachRequest>>,
    ) -> Answer<Self::AttachStream> {
        if !self.is_ready() {
            return Err(Code::Unavailable
                .because("its database does not answer")
                .into());
        }
        let responses = self.attach_runner(until_broken(request.into_inner()));
        Ok(responses.map(Ok).boxed().into())
    }

    async fn follow(
        &self,
        request: Request<Streaming<FollowRequest>>,
    ) -> Answer<Self::FollowStream> {
        let responses = self
            .0
            .engine
            .clone()
            .follow(until_broken(request.into_inner()));
        Ok(responses.map(Ok).boxed().into())
    }

    async fn renew_leases(
        &self,
        request: Request<RenewLeasesRequest>,
    ) -> Answer<RenewLeasesResponse> {
        let RenewLeasesRequest { claims, lease_ms } = request.into_inner();
        // Its caller gives up before its deadline, which is how a silent database is found.
        let ended = self
            .uninterrupted(|store| async move {
                Ok(store.db.renew(&wire::all(claims), lease_ms).await?)
            })
            .await?;
        Ok(RenewLeasesResponse {
            ended: wire::all(ended),
        }
        .into())
    }

    async fn share_limits(
        &self,
        request: Request<ShareLimitsRequest>,
    ) -> Answer<ShareLimitsResponse> {
        Ok(self.0.share_limits(request.get_ref()).await?.into())
    }

    async fn load_run(&self, request: Request<LoadRunRequest>) -> Answer<LoadRunResponse> {
        let LoadRunRequest {
            tenant,
            run_id,
            viewer,
            include_erased,
        } = request.into_inner();
        let run_id = RunId::new(run_id);
        let ledger = match self.0.ledger(&run_id).await {
            Err(failure) if failure.code == Code::RunNotFound && include_erased => {
                Ledger::restore(self.0.run_even_if_erased(&run_id).await?, [], [])
            }
            found => found?,
        };
        self.0
            .authorize(ledger.run(), &Tenant::new(tenant), viewer.as_ref())
            .await?;
        let owner = ledger.context().conversation_owner();
        let context = model::RunContext {
            registered: Vec::new(),
            ..ledger.context().clone()
        };
        let response = LoadRunResponse {
            context: Some(context.into()),
            run: Some(ledger.describe()),
            lead: ledger.run().conversation.clone().map(Into::into),
            children: wire::all(ledger.report_children(TaskNumber::LEAD)),
            only_this_turn: viewer.is_some_and(|viewer| viewer.principal != owner.as_str()),
        };
        Ok(response.into())
    }

    async fn find_runs(&self, request: Request<FindRunsRequest>) -> Answer<FindRunsResponse> {
        let FindRunsRequest { tenant, filter } = request.into_inner();
        let filter = required(filter)?;
        let found = self
            .0
            .engine
            .repairing(|| self.0.db.runs(&tenant, &filter))
            .await?;
        let summary = |run| api::Run {
            text: String::new(),
            object_json: None,
            ..wire::describe_run(run)
        };
        let runs = found.items.iter().map(summary).collect();
        let page = api::ListRunsResponse {
            runs,
            next_page_token: wire::or_empty(found.next),
        };
        Ok(FindRunsResponse { page: Some(page) }.into())
    }

    async fn stop_run(&self, request: Request<StopRunRequest>) -> Answer<StopRunResponse> {
        let StopRunRequest {
            tenant,
            run_id,
            owner,
        } = request.into_inner();
        let run_id = RunId::new(run_id);
        let viewer = wire::non_empty(owner).map(|principal| Viewer {
            principal,
            ..Viewer::default()
        });
        let run = self.0.run(&run_id).await?;
        self.0
            .authorize(&run, &Tenant::new(tenant), viewer.as_ref())
            .await?;
        let written = self.0.engine.apply(&run_id, Command::Cancel).await?;
        let written = written.ok_or_else(|| run_not_found(&run_id))?;
        self.0.engine.adopt(&run_id).await?;
        Ok(StopRunResponse {
            run: Some(wire::describe_run(&written.run)),
        }
        .into())
    }

    async fn read_events(&self, request: Request<ReadEventsRequest>) -> Answer<ReadEventsResponse> {
        let ReadEventsRequest {
            tenant,
            run_id,
            after_event,
            viewer,
            include_erased,
        } = request.into_inner();
        let run_id = RunId::new(run_id);
        let run = if include_erased {
            self.0.run_even_if_erased(&run_id).await?
        } else {
            self.0.run(&run_id).await?
        };
        let grounds = self
            .0
            .authorize(&run, &Tenant::new(tenant), viewer.as_ref())
            .await?;
        // Watching resumes a command's own run. Any other was started under a server's
        // configuration.
        if run.context.caller.principal.as_str() == LOCAL_PRINCIPAL {
            self.0.engine.adopt(&run_id).await?;
        }
        let records = if after_event < run.last_event {
            self.0
                .db
                .records_of_run(run_id.as_str(), after_event)
                .await?
        } else {
            Vec::new()
        };
        let mut page = page_of_events(&run, &records, after_event);
        page.done |= grounds == Grounds::MayDecide;
        Ok(page.into())
    }

    async fn read_first_events(
        &self,
        request: Request<ReadFirstEventsRequest>,
    ) -> Answer<ReadFirstEventsResponse> {
        let run_ids: Vec<_> = request
            .into_inner()
            .run_ids
            .into_iter()
            .map(RunId::new)
            .collect();
        let loaded = self
            .0
            .db
            .ledgers(Lane::Shared, &Vec::from_iter(&run_ids))
            .await?;
        let mut runs: Vec<_> = loaded
            .iter()
            .map(|loaded| loaded.ledger.run().clone())
            .collect();
        for run_id in &run_ids {
            if runs.iter().all(|run| run.id() != run_id) {
                match self.0.db.run(RunKey::Erased(run_id)).await {
                    Err(StorageError::DamagedRun(_)) => {}
                    erased => runs.extend(erased?),
                }
            }
        }
        let run_ids: Vec<_> = run_ids.iter().map(RunId::as_str).collect();
        let records = self.0.db.records_of_runs(&run_ids).await?;
        let records_of = |run: &Run| {
            records
                .get(run.id().as_str())
                .map_or(&[][..], Vec::as_slice)
        };
        let pages = runs
            .iter()
            .map(|run| page_of_events(run, records_of(run), 0));
        Ok(ReadFirstEventsResponse {
            pages: pages.collect(),
        }
        .into())
    }

    async fn read_log(&self, request: Request<ReadLogRequest>) -> Answer<ReadLogResponse> {
        let ReadLogRequest { prefix, skip } = request.into_inner();
        let records = self
            .0
            .db
            .records_of(&required(prefix)?.into(), skip)
            .await?;
        Ok(ReadLogResponse {
            records: wire::all(records),
        }
        .into())
    }

    async fn load_approval(
        &self,
        request: Request<LoadApprovalRequest>,
    ) -> Answer<LoadApprovalResponse> {
        let LoadApprovalRequest {
            tenant,
            approval_id,
        } = request.into_inner();
        let stored = self.0.db.approval(&tenant, &approval_id).await?;
        let stored = stored.ok_or_else(|| {
            Code::ApprovalNotFound.because(format!("there is no approval {approval_id}"))
        })?;
        Ok(LoadApprovalResponse {
            stored: Some(stored),
        }
        .into())
    }

    async fn find_approvals(
        &self,
        request: Request<FindApprovalsRequest>,
    ) -> Answer<FindApprovalsResponse> {
        let FindApprovalsRequest { tenant, filter } = request.into_inner();
        let found = self.0.db.approvals(&tenant, &required(filter)?).await?;
        let page = api::ListApprovalsResponse {
            approvals: found.items,
            next_page_token: wire::or_empty(found.next),
        };
        Ok(FindApprovalsResponse { page: Some(page) }.into())
    }

    async fn record_decision(
        &self,
        request: Request<RecordDecisionRequest>,
    ) -> Answer<RecordDecisionResponse> {
        let RecordDecisionRequest {
            run_id,
            approval_id,
            decision,
        } = request.into_inner();
        let run_id = RunId::new(run_id);
        let command = Command::Decide {
            approval: ApprovalId::new(approval_id),
            decision: Box::new(required(decision)?.into()),
        };
        let stored = match self.0.engine.apply(&run_id, command).await? {
            Some(Written {
                applied: Applied::Decided(Some(approval)),
                run,
            }) => Some(wire::encode_approval(&approval, &run.context)),
            _ => None,
        };
        self.0.engine.adopt(&run_id).await?;
        Ok(RecordDecisionResponse { stored }.into())
    }

    async fn load_session(
        &self,
        request: Request<LoadSessionRequest>,
    ) -> Answer<LoadSessionResponse> {
        let LoadSessionRequest {
            tenant,
            session_id,
            owner,
        } = request.into_inner();
        let tenant = Tenant::new(tenant);
        let session = self
            .0
            .resolve_session(&tenant, principal(owner), SessionId::new(session_id))
            .await?;
        let last = self.0.last_run(SessionKey::new(&tenant, &session)).await?;
        let current = self.0.current_run(last.clone()).await?;
        let session = Some(describe_session(&last, &current));
        Ok(LoadSessionResponse {
            session,
            current_run_id: current.id().to_string(),
        }
        .into())
    }

    async fn find_sessions(
        &self,
        request: Request<FindSessionsRequest>,
    ) -> Answer<FindSessionsResponse> {
        let FindSessionsRequest { tenant, filter } = request.into_inner();
        let filter = required(filter)?;
        let found = self
            .0
            .engine
            .repairing(|| self.0.db.sessions(&tenant, &filter))
            .await?;
        let mut sessions = Vec::new();
        for last in found.items {
            let current = self.0.current_run(last.clone()).await?;
            sessions.push(describe_session(&last, &current));
        }
        let page = api::ListSessionsResponse {
            sessions,
            next_page_token: wire::or_empty(found.next),
        };
        Ok(FindSessionsResponse { page: Some(page) }.into())
    }

    async fn erase_session(
        &self,
        request: Request<EraseSessionRequest>,
    ) -> Answer<EraseSessionResponse> {
        let EraseSessionRequest {
            tenant,
            session_id,
            owner,
        } = request.into_inner();
        let tenant = Tenant::new(tenant);
        let session = self
            .0
            .resolve_session(&tenant, principal(owner), SessionId::new(session_id))
            .await?;
        self.uninterrupted(|store| async move {
            store
                .erase_session(SessionKey::new(&tenant, &session))
                .await
        })
        .await?;
        Ok(EraseSessionResponse {}.into())
    }

    async fn erase_user(&self, request: Request<EraseUserRequest>) -> Answer<EraseUserResponse> {
        let request = request.into_inner();
        // An empty name would match every run.
        required(wire::non_empty(request.user.clone()))?;
        required(wire::non_empty(request.owner.clone()))?;
        let deleted = self.uninterrupted(|store| async move {
            let user = UserKey {
                tenant: &request.tenant,
                owner: &request.owner,
                name: &request.user,
            };
            store.erase_user(user).await
        });
        Ok(EraseUserResponse {
            deleted: Some(deleted.await?),
        }
        .into())
    }

    async fn load_agents(&self, request: Request<LoadAgentsRequest>) -> Answer<LoadAgentsResponse> {
        Ok(self.0.db.agents(&request.get_ref().tenant).await?.into())
    }

    async fn save_agent(&self, request: Request<SaveAgentRequest>) -> Answer<SaveAgentResponse> {
        let SaveAgentRequest {
            tenant,
            agent,
            version,
        } = request.into_inner();
        let agent = required(agent)?;
        let saved = self.uninterrupted(|store| async move {
            Ok(store.db.save_agent(&tenant, &agent, version).await?)
        });
        Ok(SaveAgentResponse {
            overtaken: !saved.await?,
        }
        .into())
    }

    async fn remember(&self, request: Request<RememberRequest>) -> Answer<RememberResponse> {
        let RememberRequest { shelf, id, memory } = request.into_inner();
        self.0
            .db
            .remember(&self.memory_slot(shelf).await?, &id, &required(memory)?)
            .await?;
        Ok(RememberResponse {}.into())
    }

    async fn recall(&self, request: Request<RecallRequest>) -> Answer<RecallResponse> {
        let RecallRequest {
            shelf,
            query,
            limit,
        } = request.into_inner();
        let memories = self
            .0
            .db
            .recall(&self.memory_slot(shelf).await?, &query, limit as usize)
            .await?;
        Ok(RecallResponse { memories }.into())
    }

    async fn find_memories(
        &self,
        request: Request<FindMemoriesRequest>,
    ) -> Answer<FindMemoriesResponse> {
        let FindMemoriesRequest { tenant, filter } = request.into_inner();
        let found = self.0.db.memories(&tenant, &required(filter)?).await?;
        let page = api::ListMemoriesResponse {
            memories: found.items,
            next_page_token: wire::or_empty(found.next),
        };
        Ok(FindMemoriesResponse { page: Some(page) }.into())
    }

    async fn erase_memories(
        &self,
        request: Request<EraseMemoriesRequest>,
    ) -> Answer<EraseMemoriesResponse> {
        let EraseMemoriesRequest { tenant, filter } = request.into_inner();
        let filter = required(filter)?;
        Ok(EraseMemoriesResponse {
            deleted: self.0.db.erase_memories(&tenant, &filter).await? as u32,
        }
        .into())
    }

    async fn claim_deliveries(
        &self,
        request: Request<ClaimDeliveriesRequest>,
    ) -> Answer<ClaimDeliveriesResponse> {
        let request = request.into_inner();
        let among = self.0.engine.among();
        let deliveries = self
            .0
            .db
            .claim_deliveries(
                request.destination(),
                request.limit,
                request.lease_ms,
                &among,
            )
            .await?;
        Ok(ClaimDeliveriesResponse {
            deliveries: wire::all(deliveries),
        }
        .into())
    }

    async fn await_deliveries(
        &self,
        _: Request<AwaitDeliveriesRequest>,
    ) -> Answer<AwaitDeliveriesResponse> {
        let added = self
            .0
            .options
            .closing
            .run_until_cancelled(self.0.engine.delivery_added());
        tokio::time::timeout(DELIVERY_WAIT, added).await.ok();
        Ok(AwaitDeliveriesResponse {}.into())
    }

    async fn settle_deliveries(
        &self,
        request: Request<SettleDeliveriesRequest>,
    ) -> Answer<SettleDeliveriesResponse> {
        let SettleDeliveriesRequest {
            ids,
            retry_after_ms,
        } = request.into_inner();
        match retry_after_ms {
            Some(wait_ms) => self.0.db.put_off_deliveries(&ids, wait_ms).await?,
            None => {
                self.0.db.delete_deliveries(&ids).await?;
                self.uninterrupted(|store| async move { Ok(store.db.purge_erased_runs().await?) })
                    .await?;
            }
        }
        Ok(SettleDeliveriesResponse {}.into())
    }
}

impl Store {
    /// Does work in a task of its own, so that a caller who hangs up cannot leave a transaction
    /// open.
    async fn uninterrupted<T, F>(&self, work: impl FnOnce(Arc<Shared>) -> F) -> Result<T, Failure>
    where
        T: Send + 'static,
        F: Future<Output = Result<T, Failure>> + Send + 'static,
    {
        tokio::spawn(work(self.0.clone()))
            .await
            .map_err(|error| Code::Internal.because(error.to_string()))?
    }

    /// During a rolling upgrade, processes of format 1 name a session's slot without its principal.
    async fn memory_slot(&self, slot: Option<Shelf>) -> Result<MemorySlot, Failure> {
        let mut slot = required(slot)?;
        if let Some(id) = wire::session_of_owner(&slot.owner) {
            let tenant = Tenant::new(slot.tenant.as_str());
            let session = self
                .0
                .resolve_session(&tenant, principal(slot.principal), id)
                .await?;
            slot.principal = session.owner.into();
        }
        Ok(slot.try_into()?)
    }
}

fn page_of_events(run: &Run, records: &[model::Record], after_event: u32) -> ReadEventsResponse {
    // Later events are left out: if one were the run's end, the row would lack its result.
    let is_wanted =
        |event: &api::Event| event.number > after_event && event.number <= run.last_event;
    let events = records
        .iter()
        .flat_map(|record| wire::describe_events(run, record));
    ReadEventsResponse {
        events: events.filter(is_wanted).collect(),
        last_event: run.last_event,
        done: run.is_done(),
        context: Some(model::RunContext::clone(&run.context).into()),
    }
}

fn until_broken<T>(requests: Streaming<T>) -> impl Stream<Item = T> {
    requests.scan((), |(), request| std::future::ready(request.ok()))
}

fn required<T>(field: Option<T>) -> Result<T, Failure> {
    field.ok_or_else(|| Code::InvalidArgument.because("the request lacks a field that is required"))
}

fn principal(field: String) -> Option<Principal> {
    wire::non_empty(field).map(Principal::new)
}
