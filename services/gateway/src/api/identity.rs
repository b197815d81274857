//! `IdentityService`.

use retinue_proto::api::{
    GetIdentityRequest, GetIdentityResponse, identity_service_server::IdentityService,
};
use tonic::Request;

use super::Answer;
use crate::{Gateway, identity::Identity};

#[tonic::async_trait]
impl IdentityService for Gateway {
    async fn get_identity(
        &self,
        request: Request<GetIdentityRequest>,
    ) -> Answer<GetIdentityResponse> {
        let identity = Identity::of_any_scope(request.extensions())?;
        let response = GetIdentityResponse {
            tenant: identity.tenant(),
            principal: identity.principal(),
            scopes: identity
                .scopes
                .iter()
                .map(|scope| scope.word().to_owned())
                .collect(),
            roles: identity.caller.roles.clone(),
        };
        Ok(response.into())
    }
}
