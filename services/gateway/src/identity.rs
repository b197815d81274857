//! What a caller may do, and whose data they may see.

use std::{future, sync::Arc, time::Duration};

use futures::{
    Stream, StreamExt,
    stream::{self, BoxStream},
};

use http::Extensions;
use retinue_config::{Auth, Scope};
use retinue_proto::{
    ALL_ROLES, Code, Failure, LOCAL_PRINCIPAL,
    mesh::{Caller, StartRights, Viewer},
    time::{self, Millis},
};

use crate::api::checks;

/// What a credential gives whoever presents it.
pub(crate) struct Identity {
    pub caller: Caller,
    pub scopes: Vec<Scope>,
    /// The only agents that they may start; `None` is no limit.
    pub agents: Option<Vec<String>>,
    pub acts_for: ActsFor,
    pub reach: Reach,
    /// When their token runs out.
    pub expires_at: Option<Millis>,
}

/// Which users a caller starts runs for.
#[derive(Clone, Copy)]
pub(crate) enum ActsFor {
    /// A person, who is their own user.
    Itself,
    /// A backend, which names its users.
    Anybody,
}

/// Whose usage a caller may add up.
#[derive(Clone, Copy)]
pub(crate) enum Reach {
    OwnTenant,
    /// Only the operator, who has the database itself within reach.
    EveryTenant,
}

/// Who reads a run.
#[derive(Clone)]
pub(crate) struct Reader {
    pub tenant: String,
    /// `None` may read every run of the tenant.
    pub viewer: Option<Viewer>,
}

impl Identity {
    /// Without authentication only this machine can call, and whoever is on it may do anything.
    pub fn operator() -> Arc<Self> {
        let caller = Caller {
            tenant: Auth::DEFAULT_TENANT.to_owned(),
            principal: LOCAL_PRINCIPAL.to_owned(),
            roles: vec![ALL_ROLES.to_owned()],
        };
        Arc::new(Self {
            caller,
            scopes: Scope::ALL.to_vec(),
            agents: None,
            acts_for: ActsFor::Anybody,
            reach: Reach::EveryTenant,
            expires_at: None,
        })
    }

    /// The caller of a request, if they have any of `scopes`.
    pub fn of(extensions: &Extensions, scopes: &[Scope]) -> Result<Arc<Self>, Failure> {
        let identity = Self::of_any_scope(extensions)?;
        identity.require_any(scopes)?;
        Ok(identity)
    }

    pub fn of_any_scope(extensions: &Extensions) -> Result<Arc<Self>, Failure> {
        let identity = extensions.get::<Arc<Self>>().cloned();
        identity.ok_or_else(|| Code::Unauthenticated.because("this needs a credential"))
    }

    pub fn require_any(&self, scopes: &[Scope]) -> Result<(), Failure> {
        if scopes.iter().any(|scope| self.has(*scope)) {
            Ok(())
        } else {
            Err(needs(scopes))
        }
    }

    pub fn has(&self, scope: Scope) -> bool {
        self.scopes.contains(&scope)
    }

    pub fn tenant(&self) -> String {
        self.caller.tenant.clone()
    }

    pub fn principal(&self) -> String {
        self.caller.principal.clone()
    }

    /// The user of a run that this caller starts, given the one that it names.
    pub fn user(&self, named: String) -> Result<String, Failure> {
        match self.acts_for {
            ActsFor::Anybody => Ok(named),
            ActsFor::Itself if named.is_empty() || named == self.caller.principal => {
                Ok(self.principal())
            }
            ActsFor::Itself => Err(Code::PermissionDenied.because(
                "this token is its own user; leave `user` out, or set `names_users` on its issuer",
            )),
        }
    }

    pub fn reader(&self) -> Reader {
        let viewer = (!self.has(Scope::Inspect)).then(|| Viewer {
            principal: self.principal(),
            reviewer: self.has(Scope::Approve),
            roles: self.caller.roles.clone(),
        });
        Reader {
            tenant: self.tenant(),
            viewer,
        }
    }

    /// A watch can last for ever, and must not outlast the token that it began under.
    pub fn until_expiry<T: Send + 'static>(
        &self,
        items: impl Stream<Item = Result<T, Failure>> + Send + 'static,
    ) -> BoxStream<'static, Result<T, Failure>> {
        let Some(expires_at) = self.expires_at else {
            return items.boxed();
        };
        let left = Duration::from_millis(expires_at.saturating_sub(time::now()).max(0) as u64);
        let expiry = stream::once(async move {
            tokio::time::sleep(left).await;
            Some(Err(Code::Unauthenticated.because(
                "the token has expired; watch again with a new one",
            )))
        });
        let until_their_end = items.map(Some).chain(stream::iter([None]));
        stream::select(until_their_end, expiry)
            .scan((), |(), item| future::ready(item))
            .boxed()
    }

    pub fn start_rights(&self) -> StartRights {
        StartRights {
            entries_only: !self.has(Scope::Admin),
            limited: self.agents.is_some(),
            agents: self.agents.iter().flatten().cloned().collect(),
        }
    }

    /// The principal whose data a request is about, given the one that it names. With any of
    /// `wider`, that may be anybody, and empty stands for all. Otherwise it is the caller.
    pub fn whose(&self, named: String, wider: &[Scope]) -> Result<String, Failure> {
        checks::principal(&named)?;
        if wider.iter().any(|scope| self.has(*scope)) {
            Ok(named)
        } else if named.is_empty() || named == self.caller.principal {
            Ok(self.principal())
        } else {
            Err(needs(wider))
        }
    }

    /// The tenant whose usage a request is about, given the one that it names. Empty is all.
    pub fn which_tenant(&self, named: String) -> Result<String, Failure> {
        match self.reach {
            Reach::EveryTenant => Ok(named),
            Reach::OwnTenant if named.is_empty() || named == self.caller.tenant => {
                Ok(self.tenant())
            }
            Reach::OwnTenant => Err(Code::PermissionDenied
                .because("a credential reaches only its own tenant; leave `tenant` out")),
        }
    }

    /// The same as [`Identity::whose`] for a deletion, which is only about somebody else if it
    /// names them.
    pub fn whose_to_delete(&self, named: String) -> Result<String, Failure> {
        if named.is_empty() {
            Ok(self.principal())
        } else {
            self.whose(named, &[Scope::Admin])
        }
    }
}

pub(crate) fn needs(scopes: &[Scope]) -> Failure {
    let words: Vec<_> = scopes.iter().map(|scope| scope.word()).collect();
    Code::PermissionDenied.because(format!(
        "this needs a credential with the `{}` scope",
        words.join("` or `")
    ))
}
