//! `UserService`.

use retinue_config::Scope;
use retinue_mesh::call;
use retinue_proto::{
    api::{DeleteUserRequest, DeleteUserResponse, user_service_server::UserService},
    mesh::EraseUserRequest,
};
use tonic::Request;

use super::{Answer, checks, present};
use crate::{Gateway, identity::Identity};

#[tonic::async_trait]
impl UserService for Gateway {
    async fn delete_user(&self, request: Request<DeleteUserRequest>) -> Answer<DeleteUserResponse> {
        let identity = Identity::of(request.extensions(), &[Scope::Run, Scope::Admin])?;
        let DeleteUserRequest { user, principal } = request.into_inner();
        if user.is_empty() {
            return Err(checks::invalid("`user` is required").into());
        }
        checks::user(&user)?;
        let request = EraseUserRequest {
            tenant: identity.tenant(),
            owner: identity.whose_to_delete(principal)?,
            user,
        };
        let erased = call(self.0.store.client().erase_user(request)).await?;
        Ok(present(erased.deleted)?.into())
    }
}
