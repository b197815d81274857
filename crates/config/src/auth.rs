//! Who may call the API, and the credential between services.

use std::path::Path;

use url::{Host, Url};

use crate::{
    Secret,
    reader::{Fields, Item},
};

#[derive(Clone, Debug, Default)]
pub struct Auth {
    pub api_keys: Vec<ApiKey>,
    pub issuers: Vec<Issuer>,
    pub mesh_token: Option<Secret>,
    pub metrics_token: Option<Secret>,
}

/// An OpenID Connect provider whose tokens are accepted.
#[derive(Clone, Debug)]
pub struct Issuer {
    /// Its principals are `name:subject`, so that none can pass for another issuer's or a key's.
    pub name: String,
    /// Exactly as in a token's `iss`.
    pub issuer: String,
    pub audience: String,
    /// `None` finds it by discovery.
    pub jwks_url: Option<Url>,
    pub tenant: Tenancy,
    pub roles_claim: String,
    pub scopes_claim: Option<String>,
    /// The only agents that its tokens may start; `None` is no limit.
    pub agents: Option<Vec<String>>,
}

#[derive(Clone, Debug)]
pub enum Tenancy {
    Fixed(String),
    Claim(String),
}

#[derive(Clone, Debug)]
pub struct ApiKey {
    /// Its name in the configuration, which is also its principal unless it names another.
    pub name: String,
    pub key: Secret,
    pub principal: String,
    pub tenant: String,
    pub roles: Vec<String>,
    pub scopes: Vec<Scope>,
    /// The only agents that it may start; `None` is no limit.
    pub agents: Option<Vec<String>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    Run,
    Approve,
    Inspect,
    Admin,
}

impl Scope {
    pub const ALL: [Self; 4] = [Self::Run, Self::Approve, Self::Inspect, Self::Admin];

    pub fn word(self) -> &'static str {
        match self {
            Self::Run => "run",
            Self::Approve => "approve",
            Self::Inspect => "inspect",
            Self::Admin => "admin",
        }
    }
}

impl Auth {
    /// Whether callers must show a key or a token.
    pub fn is_on(&self) -> bool {
        !self.api_keys.is_empty() || !self.issuers.is_empty()
    }

    /// The tenant of callers whose credential names none.
    pub const DEFAULT_TENANT: &str = "default";

    pub(crate) fn read(item: &Item<'_>, folder: &Path) -> Self {
        let mut fields = item.fields();
        let key = |(name, item): &(&str, Item<'_>)| ApiKey::read(name, item, folder);
        Self {
            api_keys: fields.named("api_keys").iter().filter_map(key).collect(),
            issuers: fields
                .named("oidc")
                .iter()
                .filter_map(|(name, item)| Issuer::read(name, item))
                .collect(),
            metrics_token: Secret::named(&mut fields, "metrics_token", folder),
            mesh_token: Secret::named(&mut fields, "mesh_token", folder),
        }
    }
}

impl ApiKey {
    fn read(key_name: &str, item: &Item<'_>, folder: &Path) -> Option<Self> {
        let mut fields = item.fields();
        let name = |item: &Item<'_>| item.text().inspect(|name| item.check_name(name));
        let scope = |item: &Item<'_>| item.choice(&Scope::ALL.map(|scope| (scope.word(), scope)));
        Some(Self {
            name: key_name.to_owned(),
            principal: fields
                .read("principal", name)
                .unwrap_or_else(|| key_name.to_owned()),
            agents: read_agents(&mut fields),
            tenant: fields
                .read("tenant", name)
                .unwrap_or_else(|| Auth::DEFAULT_TENANT.to_owned()),
            roles: fields.list("roles").iter().filter_map(name).collect(),
            scopes: fields.get("scopes").map_or(vec![Scope::Run], |item| {
                item.list().iter().filter_map(scope).collect()
            }),
            key: Secret::required(item, &mut fields, "key", folder)?,
        })
    }
}

impl Issuer {
    fn read(name: &str, item: &Item<'_>) -> Option<Self> {
        let mut fields = item.fields();
        if name == "retinue" {
            item.reject(
                "`retinue:` marks the decisions that no person made",
                "choose another name",
            );
        }
        let secure_url = |item: &Item<'_>| {
            let url = item.url()?;
            if !Self::is_secure(&url) {
                item.reject("anyone on the way could swap the keys", "use an https URL");
            }
            Some(url)
        };
        let issuer = fields.require("issuer", "\"https://login.example.com\"", |item| {
            secure_url(item).and(item.text())
        });
        let audience = fields.require("audience", "retinue", Item::text);
        let fixed = fields.read("tenant", |item| {
            item.text().inspect(|name| item.check_name(name))
        });
        let tenant = match (fixed, fields.read("tenant_claim", Item::text)) {
            (None, Some(claim)) => Tenancy::Claim(claim),
            (fixed, claim) => {
                claim.inspect(|_| {
                    item.at("tenant_claim")
                        .reject("`tenant` is set too", "keep one of the two")
                });
                Tenancy::Fixed(fixed.unwrap_or_else(|| Auth::DEFAULT_TENANT.to_owned()))
            }
        };
        Some(Self {
            name: name.to_owned(),
            jwks_url: fields.read("jwks_url", secure_url),
            tenant,
            roles_claim: fields
                .read("roles_claim", Item::text)
                .unwrap_or_else(|| "roles".to_owned()),
            scopes_claim: fields.read("scopes_claim", Item::text),
            agents: read_agents(&mut fields),
            issuer: issuer?,
            audience: audience?,
        })
    }

    /// Whether keys can be trusted that come from this URL.
    pub fn is_secure(url: &Url) -> bool {
        let is_local = match url.host() {
            Some(Host::Ipv4(address)) => address.is_loopback(),
            Some(Host::Ipv6(address)) => address.is_loopback(),
            host => host == Some(Host::Domain("localhost")),
        };
        url.scheme() == "https" || is_local
    }
}

/// They may be registered later, so only the form of their names is checked.
fn read_agents(fields: &mut Fields<'_>) -> Option<Vec<String>> {
    let names = fields.get_with_value("agents")?.list();
    Some(
        names
            .iter()
            .filter_map(|item| item.text().inspect(|name| item.check_name(name)))
            .collect(),
    )
}
