//! Tokens of an OpenID Connect provider, checked against the keys that it publishes.

use std::{
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use jsonwebtoken::{
    AlgorithmFamily, DecodingKey, Validation,
    errors::ErrorKind,
    jwk::{Jwk, PublicKeyUse},
};
use retinue_config::{Issuer, Scope, Tenancy};
use retinue_mesh::{Permit, lock, web};
use retinue_model::Tenant;
use retinue_proto::{ALL_ROLES, Code, Failure, mesh::Caller, time::Millis};
use serde_json::Value;
use url::Url;

use crate::identity::{ActsFor, Identity, Reach};

/// How soon a key that the provider has withdrawn stops working.
const KEYS_FRESH_FOR: Duration = Duration::from_secs(300);

/// Anyone can send a token with an unknown key id, and must not be able to flood the provider that
/// way.
const MIN_FETCH_INTERVAL: Duration = Duration::from_secs(2);

const FETCH_TIMEOUT: Duration = Duration::from_secs(5);
/// For clocks that differ.
const LEEWAY_SECONDS: u64 = 60;
const MAX_DOCUMENT_BYTES: usize = 1 << 20;

type Keys = Arc<Vec<(Option<String>, DecodingKey)>>;

pub(crate) struct Verifier {
    issuer: Issuer,
    /// With when they go stale.
    keys: Mutex<Option<(Keys, Instant)>>,
    /// When the provider was last asked, and how that went. It is held while asking.
    last_fetch: tokio::sync::Mutex<Option<(Instant, Result<(), String>)>>,
}

fn refused(cause: &str) -> Failure {
    Code::Unauthenticated.because(format!("the token {cause}"))
}

impl Verifier {
    pub fn new(issuer: Issuer) -> Self {
        Self {
            issuer,
            keys: Mutex::default(),
            last_fetch: tokio::sync::Mutex::default(),
        }
    }

    pub fn issuer(&self) -> &Issuer {
        &self.issuer
    }

    /// Only chooses whose keys to try; nothing is believed yet.
    pub fn is_named_in(&self, token: &str) -> bool {
        jsonwebtoken::dangerous::insecure_decode::<Value>(token)
            .is_ok_and(|token| token.claims["iss"] == self.issuer.issuer)
    }

    pub async fn verify(&self, token: &str) -> Result<Identity, Failure> {
        let header = jsonwebtoken::decode_header(token).map_err(|_| refused("is malformed"))?;
        let mut rules = Validation::new(header.alg);
        rules.set_issuer(&[&self.issuer.issuer]);
        rules.set_audience(&self.issuer.audiences);
        rules.set_required_spec_claims(&["exp", "iss", "aud", "sub"]);
        rules.validate_nbf = true;
        rules.leeway = LEEWAY_SECONDS;

        let mut refusal = refused("is not signed by a key of its issuer");
        let keys = self.keys(header.kid.as_ref()).await?;
        for (_, key) in keys
            .iter()
            .filter(|(id, _)| header.kid.is_none() || *id == header.kid)
        {
            match jsonwebtoken::decode::<Value>(token, key, &rules)
                .map_err(|error| error.into_kind())
            {
                Ok(token) => return self.identity(&token.claims),
                Err(ErrorKind::ExpiredSignature) => refusal = refused("has expired"),
                Err(ErrorKind::ImmatureSignature) => refusal = refused("is not valid yet"),
                Err(ErrorKind::InvalidAudience) => refusal = refused("is for another audience"),
                Err(ErrorKind::MissingRequiredClaim(claim)) => {
                    refusal = refused(&format!("has no `{claim}`"))
                }
                Err(_) => {}
            }
        }
        Err(refusal)
    }

    fn identity(&self, claims: &Value) -> Result<Identity, Failure> {
        // A claim's name may itself hold dots, so it is tried whole before it is taken for a path.
        let claim = |name: &str| {
            claims
                .get(name)
                .unwrap_or_else(|| name.split('.').fold(claims, |value, key| &value[key]))
        };
        let words = |name: &str| -> Vec<&str> {
            match claim(name) {
                Value::Array(items) => items.iter().filter_map(Value::as_str).collect(),
                other => other.as_str().unwrap_or("").split_whitespace().collect(),
            }
        };
        let tenant = match &self.issuer.tenant {
            Tenancy::Fixed(tenant) => tenant,
            Tenancy::Claim(name) => tenant_in(name, claim(name))?,
        };
        // It goes into headers and keys.
        let plain = |subject: &&str| {
            (1..=255).contains(&subject.len())
                && subject.bytes().all(|byte| byte.is_ascii_graphic())
        };
        let subject = claims["sub"]
            .as_str()
            .filter(plain)
            .ok_or_else(|| refused("has no usable `sub`"))?;
        let granted = self
            .issuer
            .scopes_claim
            .as_deref()
            .map_or_else(|| [words("scope"), words("scp")].concat(), words);
        // A directory has a group called `admin` for its own reasons, so only the prefix counts.
        let granted = granted
            .into_iter()
            .filter_map(|word| word.strip_prefix(&self.issuer.scope_prefix))
            .collect::<Vec<_>>();
        let scopes = Scope::ALL
            .into_iter()
            .filter(|scope| granted.contains(&scope.word()) || self.issuer.scopes.contains(scope));
        // `*` stands for every role, which only the operator of an open local server has.
        let roles = words(&self.issuer.roles_claim)
            .into_iter()
            .filter(|role| *role != ALL_ROLES)
            .map(str::to_owned)
            .collect();
        Ok(Identity {
            caller: Caller {
                tenant: tenant.to_owned(),
                principal: format!("{}:{subject}", self.issuer.name),
                roles,
            },
            scopes: scopes.collect(),
            agents: self.issuer.agents.clone(),
            acts_for: if self.issuer.names_users {
                ActsFor::Anybody
            } else {
                ActsFor::Itself
            },
            reach: Reach::OwnTenant,
            expires_at: claims["exp"]
                .as_f64()
                .map(|seconds| ((seconds + LEEWAY_SECONDS as f64) * 1000.0) as Millis),
        })
    }

    /// While the provider is away the keys that were known stand, so that its outage is not also
    /// this one's.
    async fn keys(&self, wanted: Option<&String>) -> Result<Keys, Failure> {
        let known = || lock(&self.keys).clone();
        let has_wanted = |(keys, _): &(Keys, Instant)| {
            wanted.is_none() || keys.iter().any(|(id, _)| id.as_ref() == wanted)
        };
        let mut last_fetch = match (known().filter(has_wanted), self.last_fetch.try_lock()) {
            (Some((keys, stale_at)), _) if Instant::now() < stale_at => return Ok(keys),
            (Some((keys, _)), Err(_)) => return Ok(keys),
            (_, Ok(last_fetch)) => last_fetch,
            (None, Err(_)) => self.last_fetch.lock().await,
        };
        if last_fetch
            .as_ref()
            .is_none_or(|(at, _)| at.elapsed() > MIN_FETCH_INTERVAL)
        {
            let fetched = self
                .fetch()
                .await
                .map(|keys| *lock(&self.keys) = Some((keys, Instant::now() + KEYS_FRESH_FOR)));
            *last_fetch = Some((Instant::now(), fetched));
        }
        known().map(|(keys, _)| keys).ok_or_else(|| {
            let cause = last_fetch
                .as_ref()
                .and_then(|(_, fetched)| fetched.clone().err())
                .unwrap_or_default();
            Code::Unavailable.because(format!(
                "cannot get the keys of `{}`: {cause}",
                self.issuer.name
            ))
        })
    }

    async fn fetch(&self) -> Result<Keys, String> {
        let url = match &self.issuer.jwks_url {
            Some(url) => url.clone(),
            None => {
                let issuer = Url::parse(&self.issuer.issuer).map_err(|error| error.to_string())?;
                let discovered =
                    get(web::join(&issuer, [".well-known", "openid-configuration"])).await?;
                let url = discovered["jwks_uri"]
                    .as_str()
                    .and_then(|url| Url::parse(url).ok())
                    .filter(Issuer::is_secure);
                url.ok_or("its discovery document has no https `jwks_uri`")?
            }
        };
        let published = get(url).await?;
        let keys = published["keys"]
            .as_array()
            .ok_or("its key set has no `keys`")?;
        let signing = keys
            .iter()
            .filter_map(|key| serde_json::from_value::<Jwk>(key.clone()).ok());
        let signing =
            signing.filter(|key| key.common.public_key_use != Some(PublicKeyUse::Encryption));
        // A published symmetric key would let anyone sign.
        let usable = |key: Jwk| {
            Some((
                key.common.key_id.clone(),
                DecodingKey::from_jwk(&key)
                    .ok()
                    .filter(|key| key.family() != AlgorithmFamily::Hmac)?,
            ))
        };
        Ok(Arc::new(signing.filter_map(usable).collect()))
    }
}

/// Issuers write an organization as text, as a list, or as a map by its name.
fn tenant_in<'a>(name: &str, claim: &'a Value) -> Result<&'a str, Failure> {
    let named: Vec<_> = match claim {
        Value::Array(items) => items.iter().map(Value::as_str).collect(),
        Value::Object(members) => members.keys().map(|key| Some(key.as_str())).collect(),
        other => vec![other.as_str()],
    };
    match named[..] {
        [Some(tenant)] if Tenant::is_valid(tenant) => Ok(tenant),
        [_, _, ..] => Err(refused(&format!(
            "names several tenants in `{name}`; ask its issuer for a token with one"
        ))),
        _ => Err(refused(&format!("has no usable `{name}`"))),
    }
}

async fn get(url: Url) -> Result<Value, String> {
    let request = web::get(url.clone())?.timeout(FETCH_TIMEOUT);
    #[expect(clippy::disallowed_methods, reason = "a gateway holds no task")]
    let permit = Permit::without_lease();
    let response = request
        .send(permit)
        .await
        .map_err(|error| web::unanswered(&url, error))?;
    if !response.status().is_success() {
        return Err(format!(
            "HTTP {} from {}",
            response.status().as_u16(),
            url.path()
        ));
    }
    serde_json::from_str(&web::read_text(response, MAX_DOCUMENT_BYTES).await?.0)
        .map_err(|_| format!("{} is not JSON", url.path()))
}
