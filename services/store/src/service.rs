//! The store's gRPC service.

use std::{sync::Arc, time::Duration};

use futures::{Stream, StreamExt};
use retinue_ledger::{Applied, Command};
use retinue_model::{
    ApprovalId, Code, Failure, FileId, MemorySlot, Principal, RunId, SessionId, Tenant, wire,
};
use retinue_proto::{
    api,
    mesh::{store_service_server::StoreService, *},
};
use tonic::{Request, Response, Status, Streaming};

use crate::{
    Shared, Store,
    db::{SessionKey, Turns, UserKey},
    engine::{Outgoing, Storage, StorageError, Written},
    reading::run_not_found,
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
        Ok(self.0.load_run(request.into_inner()).await?.into())
    }

    async fn find_runs(&self, request: Request<FindRunsRequest>) -> Answer<FindRunsResponse> {
        let FindRunsRequest { tenant, filter } = request.into_inner();
        let filter = required(filter)?;
        let found = self
            .0
            .engine
            .repairing(|| self.0.db.runs(&tenant, &filter, Turns::All))
            .await?;
        let runs = found.items.iter().map(wire::summarize_run).collect();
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
        let stopping = self.0.cancel(&run_id).await?;
        let stopping = stopping.ok_or_else(|| run_not_found(&run_id))?;
        Ok(StopRunResponse {
            run: Some(wire::describe_run(&stopping)),
        }
        .into())
    }

    async fn read_events(&self, request: Request<ReadEventsRequest>) -> Answer<ReadEventsResponse> {
        Ok(self.0.read_events(request.into_inner()).await?.into())
    }

    async fn read_first_events(
        &self,
        request: Request<ReadFirstEventsRequest>,
    ) -> Answer<ReadFirstEventsResponse> {
        Ok(self.0.read_first_events(request.into_inner()).await?.into())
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
        let page = self.0.list_sessions(&tenant, required(filter)?).await?;
        Ok(FindSessionsResponse { page: Some(page) }.into())
    }

    async fn copy_session(
        &self,
        request: Request<CopySessionRequest>,
    ) -> Answer<CopySessionResponse> {
        let CopySessionRequest {
            caller,
            fork,
            run_id,
        } = request.into_inner();
        let copy = self.uninterrupted(|store| async move {
            store
                .fork(
                    required(caller)?.into(),
                    required(fork)?,
                    RunId::new(run_id),
                )
                .await
        });
        Ok(CopySessionResponse {
            session: Some(copy.await?),
        }
        .into())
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

    async fn hold_files(&self, request: Request<HoldFilesRequest>) -> Answer<HoldFilesResponse> {
        let HoldFilesRequest { holder, given, ids } = request.into_inner();
        let found = self.uninterrupted(|store| async move {
            store
                .hold_files(&required(holder)?.try_into()?, given, file_ids(ids))
                .await
        });
        Ok(HoldFilesResponse {
            found: wire::all(found.await?),
        }
        .into())
    }

    async fn release_files(
        &self,
        request: Request<ReleaseFilesRequest>,
    ) -> Answer<ReleaseFilesResponse> {
        let ReleaseFilesRequest { holder, ids } = request.into_inner();
        self.uninterrupted(|store| async move {
            store
                .release_files(&required(holder)?.try_into()?, &file_ids(ids))
                .await
        })
        .await?;
        Ok(ReleaseFilesResponse {}.into())
    }

    async fn read_files(&self, request: Request<ReadFilesRequest>) -> Answer<ReadFilesResponse> {
        let ReadFilesRequest {
            owner,
            ids,
            offset,
            length,
        } = request.into_inner();
        let bytes = length.map(|length| offset..offset.saturating_add(length));
        let owner = required(owner)?.into();
        let files = self
            .0
            .db
            .file_contents(&owner, &file_ids(ids), bytes)
            .await?;
        Ok(ReadFilesResponse { files }.into())
    }

    async fn locate_file(&self, request: Request<LocateFileRequest>) -> Answer<LocateFileResponse> {
        let LocateFileRequest {
            caller,
            viewer,
            wanted,
        } = request.into_inner();
        let caller = required(caller)?.into();
        let (file, owner) = self
            .0
            .locate_file(caller, viewer, required(wanted)?)
            .await?;
        Ok(LocateFileResponse {
            file: Some(file.into()),
            owner: Some(owner.into()),
        }
        .into())
    }

    async fn find_files(&self, request: Request<FindFilesRequest>) -> Answer<FindFilesResponse> {
        let FindFilesRequest {
            tenant,
            viewer,
            filter,
        } = request.into_inner();
        let page = self
            .0
            .list_files(&Tenant::new(tenant), viewer, required(filter)?)
            .await?;
        Ok(FindFilesResponse { page: Some(page) }.into())
    }

    async fn read_workspace(
        &self,
        request: Request<ReadWorkspaceRequest>,
    ) -> Answer<ReadWorkspaceResponse> {
        let ReadWorkspaceRequest { run_id, path } = request.into_inner();
        let files = self.0.read_workspace(&RunId::new(run_id), &path).await?;
        Ok(ReadWorkspaceResponse {
            files: wire::all(files),
        }
        .into())
    }

    async fn change_workspace(
        &self,
        request: Request<ChangeWorkspaceRequest>,
    ) -> Answer<ChangeWorkspaceResponse> {
        let outcome = self.uninterrupted(|store| async move {
            store
                .change_workspace(request.into_inner().try_into()?)
                .await
        });
        Ok(ChangeWorkspaceResponse::from(outcome.await?).into())
    }

    async fn sum_usage(&self, request: Request<SumUsageRequest>) -> Answer<SumUsageResponse> {
        let page = self
            .0
            .sum_usage(required(request.into_inner().filter)?)
            .await?;
        Ok(SumUsageResponse { page: Some(page) }.into())
    }

    async fn read_changes(
        &self,
        request: Request<ReadChangesRequest>,
    ) -> Answer<ReadChangesResponse> {
        Ok(self.0.read_changes(request.into_inner()).await?.into())
    }

    async fn claim_deliveries(
        &self,
        request: Request<ClaimDeliveriesRequest>,
    ) -> Answer<ClaimDeliveriesResponse> {
        let request = request.into_inner();
        if request.destination() == Destination::Collector && !request.follows_cursors {
            return Ok(ClaimDeliveriesResponse::default().into());
        }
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
        request: Request<AwaitDeliveriesRequest>,
    ) -> Answer<AwaitDeliveriesResponse> {
        let added = self.0.options.closing.run_until_cancelled(
            self.0
                .engine
                .delivery_added(request.get_ref().destination()),
        );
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
            traces,
        } = request.into_inner();
        if !traces.is_empty() {
            self.0.db.note_trace_progress(&traces).await?;
        }
        match retry_after_ms {
            _ if ids.is_empty() => {}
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

fn until_broken<T>(requests: Streaming<T>) -> impl Stream<Item = T> {
    requests.scan((), |(), request| std::future::ready(request.ok()))
}

fn required<T>(field: Option<T>) -> Result<T, Failure> {
    field.ok_or_else(|| Code::InvalidArgument.because("the request lacks a field that is required"))
}

fn principal(field: String) -> Option<Principal> {
    wire::non_empty(field).map(Principal::new)
}

fn file_ids(field: Vec<String>) -> Vec<FileId> {
    field.into_iter().map(FileId::new).collect()
}
