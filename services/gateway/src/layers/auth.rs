//! Who is calling.

use std::sync::Arc;

use http::request::Parts;
use retinue_config::{Auth, Issuer};
use retinue_mesh::guard::{self, Credential};
use retinue_proto::{Code, Failure, mesh::Caller};

use super::oidc::Verifier;
use crate::identity::{ActsFor, Identity, Reach};

/// Finds out who is calling, from an API key, a token or the request being local.
pub struct Authenticator {
    keys: Vec<(Credential, Arc<Identity>)>,
    issuers: Vec<Verifier>,
    operator: Arc<Identity>,
}

impl Authenticator {
    /// Reads the keys. The error is one line that names the cause.
    pub fn new(auth: &Auth) -> Result<Self, String> {
        let mut keys: Vec<(Credential, Arc<Identity>)> = Vec::new();
        for key in &auth.api_keys {
            let secret = key
                .key
                .reveal()
                .map_err(|cause| format!("no API key for `{}`: {cause}", key.name))?;
            let credential = Credential::new(&secret);
            if keys.iter().any(|(other, _)| other.matches(&credential)) {
                return Err(format!(
                    "the API key of `{}` is another entry's too; give each its own",
                    key.name
                ));
            }
            let caller = Caller {
                tenant: key.tenant.clone(),
                principal: key.principal.clone(),
                roles: key.roles.clone(),
            };
            let identity = Identity {
                caller,
                scopes: key.scopes.clone(),
                agents: key.agents.clone(),
                acts_for: ActsFor::Anybody,
                reach: Reach::OwnTenant,
                expires_at: None,
            };
            keys.push((credential, Arc::new(identity)));
        }
        Ok(Self {
            keys,
            issuers: auth.issuers.iter().cloned().map(Verifier::new).collect(),
            operator: Identity::operator(),
        })
    }

    /// If not, it admits only callers on this machine.
    pub fn asks_for_credentials(&self) -> bool {
        !self.keys.is_empty() || !self.issuers.is_empty()
    }

    pub(crate) fn issuers(&self) -> Vec<Issuer> {
        self.issuers.iter().map(Verifier::issuer).cloned().collect()
    }

    pub(crate) async fn identify(&self, request: &Parts) -> Result<Arc<Identity>, Failure> {
        let headers = &request.headers;
        if !self.asks_for_credentials() {
            return guard::require_local(request.version, &request.uri, headers)
                .map(|()| self.operator.clone());
        }
        if let Some((_, identity)) = Credential::presented(headers)
            .and_then(|given| self.keys.iter().find(|(key, _)| key.matches(&given)))
        {
            return Ok(identity.clone());
        }
        let mut refusal = Code::Unauthenticated
            .because("send a valid API key or token as `Authorization: Bearer …`");
        if let Some(token) = guard::bearer(headers) {
            for issuer in self
                .issuers
                .iter()
                .filter(|issuer| issuer.is_named_in(token))
            {
                match Box::pin(issuer.verify(token)).await {
                    Ok(identity) => return Ok(Arc::new(identity)),
                    Err(failure) => refusal = failure,
                }
            }
        }
        Err(refusal)
    }
}
