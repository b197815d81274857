//! Who may call the API, and the credential between services.

use std::path::Path;

use url::{Host, Url};

use crate::{Secret, fields::Fields, reader::Item};

/// Who may call.
#[derive(Clone, Debug, Default)]
pub struct Auth {
    /// The keys that callers may present.
    pub api_keys: Vec<ApiKey>,
    /// Whose tokens callers may present.
    pub issuers: Vec<Issuer>,
    /// What services present to each other.
    pub mesh_token: Option<Secret>,
    /// Also accepted from other services, so that the token can be changed one process at a time.
    pub second_mesh_token: Option<Secret>,
    /// What `/metrics` and `/demand` ask for.
    pub metrics_token: Option<Secret>,
}

/// An OpenID Connect provider whose tokens are accepted.
#[derive(Clone, Debug)]
pub struct Issuer {
    /// Its principals are `name:subject`, so that none can pass for another issuer's or a key's.
    pub name: String,
    /// Exactly as in a token's `iss`.
    pub issuer: String,
    /// A token's `aud` must include one of these.
    pub audiences: Vec<String>,
    /// `None` finds it by discovery.
    pub jwks_url: Option<Url>,
    /// The tenant of its tokens.
    pub tenant: Tenancy,
    /// The claim that holds the roles.
    pub roles_claim: String,
    /// `None` reads `scope` and `scp`.
    pub scopes_claim: Option<String>,
    /// What comes before a scope's word in a token.
    pub scope_prefix: String,
    /// What every one of its tokens may do, beside what the token itself says.
    pub scopes: Vec<Scope>,
    /// The only agents that its tokens may start; `None` is no limit.
    pub agents: Option<Vec<String>>,
    /// Whether its tokens name the user of a run, as keys do. Otherwise each is its own user.
    pub names_users: bool,
}

/// How a token's tenant is found.
#[derive(Clone, Debug)]
pub enum Tenancy {
    /// It is always this one.
    Fixed(String),
    /// This claim names it.
    Claim(String),
}

/// An API key, and what it allows.
#[derive(Clone, Debug)]
pub struct ApiKey {
    /// Its name in the configuration, which is also its principal unless it names another.
    pub name: String,
    /// Where the key is kept.
    pub key: Secret,
    /// Who its caller is.
    pub principal: String,
    /// The tenant that it belongs to.
    pub tenant: String,
    /// Matched against a tool's `approval_roles`.
    pub roles: Vec<String>,
    /// What it may do.
    pub scopes: Vec<Scope>,
    /// The only agents that may be started; `None` is no limit.
    pub agents: Option<Vec<String>>,
}

/// Something that a credential allows. No scope implies another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// Starting runs, and reading and cancelling one's own.
    Run,
    /// Deciding approvals.
    Approve,
    /// Reading all of a tenant's data, and cancelling any run.
    Inspect,
    /// Registering agents, starting any agent, and deleting the data of others.
    Admin,
}

impl Scope {
    /// Every scope.
    pub const ALL: [Self; 4] = [Self::Run, Self::Approve, Self::Inspect, Self::Admin];

    /// As it is written in a configuration or a token.
    pub fn word(self) -> &'static str {
        match self {
            Self::Run => "run",
            Self::Approve => "approve",
            Self::Inspect => "inspect",
            Self::Admin => "admin",
        }
    }

    fn read(item: &Item<'_>) -> Option<Self> {
        item.choice(&Self::ALL.map(|scope| (scope.word(), scope)))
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
        let auth = Self {
            api_keys: fields
                .safety_key("api_keys", "API keys, by name")
                .named()
                .iter()
                .filter_map(key)
                .collect(),
            issuers: fields
                .safety_key("oidc", "Issuers whose tokens are accepted, by name")
                .named()
                .iter()
                .filter_map(|(name, item)| Issuer::read(name, item))
                .collect(),
            metrics_token: Secret::named(
                &mut fields,
                "metrics_token",
                "the token for /metrics and /demand",
                folder,
            ),
            mesh_token: Secret::named(
                &mut fields,
                "mesh_token",
                "the token between services",
                folder,
            ),
            second_mesh_token: Secret::named(
                &mut fields,
                "second_mesh_token",
                "a token that services accept too, but do not send",
                folder,
            ),
        };
        if auth.second_mesh_token.is_some() && auth.mesh_token.is_none() {
            item.reject(
                "there is a second mesh token, but no first",
                "add `mesh_token_env`",
            );
        }
        auth
    }
}

impl ApiKey {
    fn read(key_name: &str, item: &Item<'_>, folder: &Path) -> Option<Self> {
        let mut fields = item.fields();
        let about = "Who its caller is; by default the key's name. \
            Keys of one tenant and principal share their data.";
        let principal = fields.safety_key("principal", about).read(Item::name);
        let tenant = fields
            .safety_key("tenant", "The tenant that it belongs to")
            .read_or(Auth::DEFAULT_TENANT.to_owned(), Item::tenant);
        let roles = fields
            .key("roles", "Matched against a tool's `approval_roles`")
            .list();
        let scopes = fields.safety_key(
            "scopes",
            "What it may do; `run` by default. No scope implies another.",
        );
        Some(Self {
            name: key_name.to_owned(),
            principal: principal.unwrap_or_else(|| key_name.to_owned()),
            agents: read_agents(&mut fields),
            tenant,
            roles: roles.iter().filter_map(Item::name).collect(),
            scopes: match scopes.get() {
                Some(item) => item.list().iter().filter_map(Scope::read).collect(),
                None => vec![Scope::Run],
            },
            key: Secret::required(item, &mut fields, "key", "the key", folder)?,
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
        let issuer = fields
            .key(
                "issuer",
                "Exactly as in a token's `iss`; https, or a loopback address",
            )
            .require("\"https://login.example.com\"", |item| {
                secure_url(item).and(item.text())
            });
        let audience = fields
            .key(
                "audience",
                "What a token's `aud` must include; of a list, any one",
            )
            .require("retinue", |item| {
                let audiences: Vec<_> = item.one_or_more().iter().filter_map(Item::text).collect();
                if audiences.is_empty() {
                    item.reject("no token could match", "name an audience, such as retinue");
                }
                Some(audiences)
            });
        let fixed = fields
            .safety_key(
                "tenant",
                "The tenant of all its tokens; `default` by default",
            )
            .read(Item::tenant);
        let claim = fields
            .safety_key(
                "tenant_claim",
                "In place of `tenant`, the claim that names each token's",
            )
            .read(Item::text);
        if fixed.is_some() && claim.is_some() {
            item.at("tenant_claim")
                .reject("`tenant` is set too", "keep one of the two");
        }
        let tenant = match claim {
            Some(claim) => Tenancy::Claim(claim),
            None => Tenancy::Fixed(fixed.unwrap_or_else(|| Auth::DEFAULT_TENANT.to_owned())),
        };
        Some(Self {
            name: name.to_owned(),
            jwks_url: fields
                .key(
                    "jwks_url",
                    "Where its keys are; found by discovery by default",
                )
                .read(secure_url),
            tenant,
            roles_claim: fields
                .safety_key("roles_claim", "The claim that holds the roles")
                .read_or("roles".to_owned(), Item::text),
            scopes_claim: fields
                .safety_key(
                    "scopes_claim",
                    "The claim that holds the scopes; `scope` and `scp` by default",
                )
                .read(Item::text),
            scope_prefix: fields
                .key(
                    "scope_prefix",
                    "What comes before `run`, `admin` and the rest in a token",
                )
                .read_or("retinue:".to_owned(), Item::text),
            scopes: fields
                .key(
                    "scopes",
                    "What every one of its tokens may do, whatever the token says",
                )
                .list()
                .iter()
                .filter_map(Scope::read)
                .collect(),
            agents: read_agents(&mut fields),
            names_users: fields
                .key(
                    "names_users",
                    "Its tokens are a backend's, and may start runs for any user",
                )
                .flag(),
            issuer: issuer?,
            audiences: audience?,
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
    let names = fields
        .safety_key(
            "agents",
            "The only agents that may be started; no limit by default",
        )
        .get()?
        .list();
    Some(names.iter().filter_map(Item::name).collect())
}
