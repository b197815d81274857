//! `MemoryService`.

use retinue_config::Scope;
use retinue_mesh::call;
use retinue_proto::{
    Failure,
    api::{memory_service_server::MemoryService, *},
    mesh::{EraseMemoriesRequest, FindMemoriesRequest},
};
use tonic::Request;

use super::{Answer, checks, present};
use crate::{
    Gateway,
    identity::{Identity, needs},
};

#[tonic::async_trait]
impl MemoryService for Gateway {
    async fn list_memories(
        &self,
        request: Request<ListMemoriesRequest>,
    ) -> Answer<ListMemoriesResponse> {
        let identity = Identity::of(request.extensions(), &[Scope::Run, Scope::Inspect])?;
        let mut filter = request.into_inner();
        checks::optional_ids([("slot", &filter.slot), ("session_id", &filter.session_id)])?;
        checks::user(&filter.user)?;
        checks::key("page_token", &filter.page_token)?;
        if scope(filter.scope)? == MemoryScope::Tenant && !identity.has(Scope::Inspect) {
            return Err(needs(&[Scope::Inspect]).into());
        }
        filter.principal = identity.whose(filter.principal, &[Scope::Inspect])?;
        let request = FindMemoriesRequest {
            tenant: identity.tenant(),
            filter: Some(filter),
        };
        let found = call(self.0.store.client().find_memories(request)).await?;
        Ok(present(found.page)?.into())
    }

    async fn delete_memories(
        &self,
        request: Request<DeleteMemoriesRequest>,
    ) -> Answer<DeleteMemoriesResponse> {
        let identity = Identity::of(request.extensions(), &[Scope::Run, Scope::Admin])?;
        let mut filter = request.into_inner();
        checks::optional_ids([("slot", &filter.slot), ("session_id", &filter.session_id)])?;
        checks::user(&filter.user)?;
        checks::key("id", &filter.id)?;
        let scope = scope(filter.scope)?;
        let names_nothing = [&filter.id, &filter.slot, &filter.session_id, &filter.user]
            .iter()
            .all(|field| field.is_empty());
        if names_nothing && scope == MemoryScope::Unspecified && !filter.all {
            return Err(checks::invalid(
                "say which notes: give `id`, `slot`, `scope`, `session_id` or `user`, or set `all`",
            )
            .into());
        }
        if scope == MemoryScope::Tenant && !identity.has(Scope::Admin) {
            return Err(needs(&[Scope::Admin]).into());
        }
        filter.principal = if scope == MemoryScope::Tenant || !filter.id.is_empty() {
            identity.whose(filter.principal, &[Scope::Admin])?
        } else {
            identity.whose_to_delete(filter.principal)?
        };
        let request = EraseMemoriesRequest {
            tenant: identity.tenant(),
            filter: Some(filter),
        };
        Ok(DeleteMemoriesResponse {
            deleted: call(self.0.store.client().erase_memories(request))
                .await?
                .deleted,
        }
        .into())
    }
}

/// An unknown value must not be read as "any scope".
fn scope(value: i32) -> Result<MemoryScope, Failure> {
    MemoryScope::try_from(value).map_err(|_| checks::invalid("`scope` has an unknown value"))
}
