//! Who is calling, and what they may do.

use std::sync::Arc;

use http::{Extensions, HeaderMap, Uri};
use retinue_config::{Auth, Scope};
use retinue_mesh::guard::{self, Credential};
use retinue_proto::{Code, Failure, mesh::Caller};

use crate::oidc::Verifier;

#[derive(Clone)]
pub(crate) struct Identity(Arc<(Caller, Vec<Scope>)>);

impl Identity {
    pub fn new(caller: Caller, scopes: Vec<Scope>) -> Self {
        Self(Arc::new((caller, scopes)))
    }

    /// Without authentication only this machine can call, and whoever is on it may do anything.
    pub fn operator() -> Self {
        let caller = Caller {
            tenant: Auth::DEFAULT_TENANT.to_owned(),
            principal: "local".to_owned(),
            roles: vec!["*".to_owned()],
        };
        Self::new(caller, Scope::ALL.to_vec())
    }
}

/// The caller of a request, if they have `scope`.
pub(crate) fn caller(extensions: &Extensions, scope: Scope) -> Result<Caller, Failure> {
    match extensions.get::<Identity>().map(|identity| &*identity.0) {
        Some((caller, scopes)) if scopes.contains(&scope) => Ok(caller.clone()),
        _ => Err(Code::PermissionDenied.because(format!("this needs a credential with the `{}` scope", scope.word()))),
    }
}

pub struct Authenticator {
    keys: Vec<(Credential, Identity)>,
    issuers: Vec<Verifier>,
    operator: Identity,
}

impl Authenticator {
    /// Reads the keys. The error is one line that names the cause.
    pub fn new(auth: &Auth) -> Result<Self, String> {
        let mut keys: Vec<(Credential, Identity)> = Vec::new();
        for key in &auth.api_keys {
            let secret = key.key.reveal().map_err(|cause| format!("no API key for `{}`: {cause}", key.principal))?;
            let credential = Credential::new(&secret);
            if keys.iter().any(|(other, _)| other.matches(&credential)) {
                return Err(format!(
                    "the API key of `{}` is another principal's too; give each its own",
                    key.principal
                ));
            }
            let caller =
                Caller { tenant: key.tenant.clone(), principal: key.principal.clone(), roles: key.roles.clone() };
            keys.push((credential, Identity::new(caller, key.scopes.clone())));
        }
        Ok(Self {
            keys,
            issuers: auth.issuers.iter().cloned().map(Verifier::new).collect(),
            operator: Identity::operator(),
        })
    }

    pub fn asks_for_credentials(&self) -> bool {
        !self.keys.is_empty() || !self.issuers.is_empty()
    }

    pub(crate) async fn identify(&self, uri: &Uri, headers: &HeaderMap) -> Result<Identity, Failure> {
        if !self.asks_for_credentials() {
            return guard::require_local(uri, headers).map(|()| self.operator.clone());
        }
        if let Some((_, identity)) =
            Credential::presented(headers).and_then(|given| self.keys.iter().find(|(key, _)| key.matches(&given)))
        {
            return Ok(identity.clone());
        }
        let mut refusal = Code::Unauthenticated.because("send a valid API key or token as `Authorization: Bearer …`");
        if let Some(token) = guard::bearer(headers) {
            for issuer in self.issuers.iter().filter(|issuer| issuer.is_named_in(token)) {
                match Box::pin(issuer.verify(token)).await {
                    Ok(identity) => return Ok(identity),
                    Err(failure) => refusal = failure,
                }
            }
        }
        Err(refusal)
    }
}
