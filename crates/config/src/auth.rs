//! Who may call the API, and the credential between services.

use std::path::Path;

use crate::{Secret, reader::Item};

#[derive(Clone, Debug, Default)]
pub struct Auth {
    pub api_keys: Vec<ApiKey>,
    pub mesh_token: Option<Secret>,
}

#[derive(Clone, Debug)]
pub struct ApiKey {
    pub key: Secret,
    pub principal: String,
    pub tenant: String,
    pub roles: Vec<String>,
    pub scopes: Vec<Scope>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    Run,
    Approve,
    Admin,
}

impl Scope {
    pub const ALL: [Self; 3] = [Self::Run, Self::Approve, Self::Admin];

    pub fn word(self) -> &'static str {
        match self {
            Self::Run => "run",
            Self::Approve => "approve",
            Self::Admin => "admin",
        }
    }
}

impl Auth {
    /// The tenant of callers whose credential names none.
    pub const DEFAULT_TENANT: &str = "default";

    pub(crate) fn read(item: &Item<'_>, folder: &Path) -> Self {
        let mut fields = item.fields();
        let key = |(principal, item): &(&str, Item<'_>)| ApiKey::read(principal, item, folder);
        Self {
            api_keys: fields.named("api_keys").iter().filter_map(key).collect(),
            mesh_token: Secret::named(&mut fields, "mesh_token", folder),
        }
    }
}

impl ApiKey {
    fn read(principal: &str, item: &Item<'_>, folder: &Path) -> Option<Self> {
        let mut fields = item.fields();
        let name = |item: &Item<'_>| item.text().inspect(|name| item.check_name(name));
        let scope = |item: &Item<'_>| item.choice(&Scope::ALL.map(|scope| (scope.word(), scope)));
        Some(Self {
            principal: principal.to_owned(),
            tenant: fields.read("tenant", name).unwrap_or_else(|| Auth::DEFAULT_TENANT.to_owned()),
            roles: fields.list("roles").iter().filter_map(name).collect(),
            scopes: fields
                .get("scopes")
                .map_or(vec![Scope::Run], |item| item.list().iter().filter_map(scope).collect()),
            key: Secret::required(item, &mut fields, "key", folder)?,
        })
    }
}
