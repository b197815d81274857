//! Callers who bring a token from an OpenID Connect provider.

use std::sync::{Arc, Mutex};

use aws_lc_rs::signature::{Ed25519KeyPair, KeyPair};
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use jsonwebtoken::{Algorithm, EncodingKey, Header, get_current_timestamp};

use crate::support::*;

scenarios![
    a_token_gives_tenant_roles_and_scopes,
    a_token_that_is_wrong_in_any_way_is_refused,
    a_new_key_is_fetched,
    a_token_is_its_own_user_unless_it_may_name_others,
    a_watch_ends_with_its_token
];

struct Key {
    id: &'static str,
    pair: Ed25519KeyPair,
}

impl Key {
    fn new(id: &'static str) -> Self {
        Self {
            id,
            pair: Ed25519KeyPair::generate().unwrap(),
        }
    }

    fn published(&self) -> Value {
        json!({
            "kty": "OKP",
            "crv": "Ed25519",
            "kid": self.id,
            "x": BASE64_URL_SAFE_NO_PAD.encode(self.pair.public_key()),
        })
    }

    /// The header for a good token, but for `changes` to its claims. Null takes a claim out.
    fn bearer(&self, s: &Scenario, changes: Value) -> Vec<(&'static str, String)> {
        let mut claims = json!({
            "iss": s.config["auth"]["oidc"]["corp"]["issuer"], "aud": "retinue", "sub": "u1",
            "exp": get_current_timestamp() + 600, "org": "north", "scope": "openid retinue:run",
        });
        claims
            .as_object_mut()
            .unwrap()
            .extend(changes.as_object().unwrap().clone());
        claims
            .as_object_mut()
            .unwrap()
            .retain(|_, value| !value.is_null());
        let header = Header {
            kid: Some(self.id.to_owned()),
            ..Header::new(Algorithm::EdDSA)
        };
        let key = EncodingKey::from_ed_der(self.pair.to_pkcs8v1().unwrap().as_ref());
        vec![(
            "authorization",
            format!(
                "Bearer {}",
                jsonwebtoken::encode(&header, &claims, &key).unwrap()
            ),
        )]
    }
}

/// Returns the provider's key set, which a test may change.
fn provider(s: &mut Scenario, key: &Key) -> Arc<Mutex<Vec<Value>>> {
    let keys = Arc::new(Mutex::new(vec![key.published()]));
    let published = keys.clone();
    let jwks = s.serve("jwks", move |_| {
        Answer::plain(json!({ "keys": *published.lock().unwrap() }))
    });
    let issuer = s.serve("issuer", move |_| {
        Answer::plain(json!({ "jwks_uri": jwks }))
    });
    s.config["auth"]["oidc"]["corp"] =
        json!({ "issuer": issuer, "audience": "retinue", "tenant_claim": "org" });
    s.tool(
        "pay",
        json!({ "needs_approval": "always", "approval_roles": ["finance"] }),
    );
    s.agent(
        "lead",
        json!({ "tools": ["pay"] }),
        steps([calls([call("pay", json!({}))]), say("done")]),
    );
    keys
}

async fn a_token_gives_tenant_roles_and_scopes(mut s: Scenario) {
    let key = Key::new("k1");
    provider(&mut s, &key);
    s.headers = key.bearer(&s, json!({}));
    let token = s.headers[0].1["Bearer ".len()..].to_owned();
    let run = s
        .rpc("RunService/Run", json!({ "agent": "lead", "input": "go" }))
        .await["run"]
        .take();
    let decision = json!({ "approvalId": run["pendingApprovals"][0]["id"], "approved": true });
    for (claims, status) in [
        (json!({ "roles": ["finance"] }), 403),
        (json!({ "scope": "approve", "roles": ["finance"] }), 403),
        (json!({ "scope": "retinue:approve", "roles": ["*"] }), 403),
        (
            json!({ "scope": "retinue:approve", "roles": ["finance"], "org": "south" }),
            404,
        ),
        (
            json!({ "scope": "retinue:approve", "roles": ["finance"], "sub": "u2" }),
            200,
        ),
    ] {
        s.headers = key.bearer(&s, claims.clone());
        assert_eq!(
            s.try_rpc("ApprovalService/DecideApproval", decision.clone())
                .await
                .status,
            status,
            "{claims}"
        );
    }
    s.headers = key.bearer(&s, json!({}));
    assert_contains(
        json!(s.events(text(&run["id"])).await),
        r#""decidedBy":"corp:u2""#,
    );
    assert_eq!(
        (
            s.hits("jwks").len(),
            s.everything_written().await.contains(&token)
        ),
        (1, false)
    );
}

async fn a_token_that_is_wrong_in_any_way_is_refused(mut s: Scenario) {
    let key = Key::new("k1");
    provider(&mut s, &key);
    let now = get_current_timestamp();
    let wrong_claims = [
        json!({ "exp": now - 600 }),
        json!({ "exp": null }),
        json!({ "nbf": now + 600 }),
        json!({ "aud": "other" }),
        json!({ "aud": null }),
        json!({ "iss": "https://other.example" }),
        json!({ "sub": null }),
        json!({ "org": null }),
        json!({ "org": "a/b" }),
    ];
    let mut refused = wrong_claims.map(|claims| key.bearer(&s, claims)).to_vec();
    let good = key.bearer(&s, json!({}));
    let unsigned = format!(
        "Bearer {}.{}.",
        BASE64_URL_SAFE_NO_PAD.encode(r#"{"alg":"none"}"#),
        good[0].1.split('.').nth(1).unwrap()
    );
    refused.extend([
        Key::new("k1").bearer(&s, json!({})),
        vec![("authorization", unsigned)],
    ]);
    for headers in refused {
        s.headers = headers;
        s.try_rpc("RunService/ListRuns", json!({}))
            .await
            .assert_refused(401, "UNAUTHENTICATED");
    }
    s.headers = good;
    s.rpc("RunService/ListRuns", json!({})).await;
}

async fn a_new_key_is_fetched(mut s: Scenario) {
    let old = Key::new("k1");
    let new = Key::new("k2");
    let keys = provider(&mut s, &old);
    s.headers = old.bearer(&s, json!({}));
    s.rpc("RunService/ListRuns", json!({})).await;
    *keys.lock().unwrap() = vec![new.published()];
    s.headers = new.bearer(&s, json!({}));
    until("the new key to work", async || {
        (s.try_rpc("RunService/ListRuns", json!({})).await.status == 200).then_some(())
    })
    .await;
    s.headers = old.bearer(&s, json!({}));
    s.try_rpc("RunService/ListRuns", json!({}))
        .await
        .assert_refused(401, "UNAUTHENTICATED");
}

async fn a_watch_ends_with_its_token(mut s: Scenario) {
    let key = Key::new("k1");
    provider(&mut s, &key);
    s.headers = key.bearer(&s, json!({}));
    let run = s.run("go", json!({})).await;
    // Clocks may differ by a minute, so this token has a few seconds left.
    s.headers = key.bearer(&s, json!({ "exp": get_current_timestamp() - 55 }));
    let inbox = s
        .open("/retinue.v1.ApprovalService/WatchApprovals", json!({}))
        .await;
    let events = s
        .open(
            "/retinue.v1.RunService/WatchRun",
            json!({ "runId": run["id"] }),
        )
        .await;
    for mut watch in [inbox, events] {
        let seen = Reply::read_until(&mut watch, "the token has expired").await;
        assert_contains(seen, text(&run["pendingApprovals"][0]["id"]));
    }
}

async fn a_token_is_its_own_user_unless_it_may_name_others(mut s: Scenario) {
    let key = Key::new("k1");
    provider(&mut s, &key);
    s.headers = key.bearer(&s, json!({}));
    assert_eq!(s.run("go", json!({})).await["user"], "corp:u1");
    let forged = json!({ "agent": "lead", "input": "go", "user": "corp:u2" });
    s.try_rpc("RunService/Run", forged)
        .await
        .assert_refused(403, "PERMISSION_DENIED");

    s.crash();
    s.config["auth"]["oidc"]["corp"]["names_users"] = true.into();
    assert_eq!(s.run("go", json!({ "user": "ann" })).await["user"], "ann");
    assert!(s.run("go", json!({})).await["user"].is_null());
}

#[tokio::test]
async fn tokens_are_taken_as_issuers_write_them() {
    let mut s = Scenario::embedded().await;
    let key = Key::new("k1");
    provider(&mut s, &key);
    let corp = &mut s.config["auth"]["oidc"]["corp"];
    corp["audience"] = json!(["https://agents.example.com/mcp", "retinue"]);
    corp["scopes"] = json!(["run"]);
    corp["scopes_claim"] = "groups".into();
    for (claims, tenant, scopes) in [
        (
            json!({ "org": "example.com" }),
            "example.com",
            json!(["run"]),
        ),
        (
            json!({ "org": ["acme"], "groups": ["admin"] }),
            "acme",
            json!(["run"]),
        ),
        (
            json!({ "org": { "acme": {} }, "groups": ["retinue:admin"] }),
            "acme",
            json!(["run", "admin"]),
        ),
    ] {
        s.headers = key.bearer(&s, claims);
        let identity = s.rpc("IdentityService/GetIdentity", json!({})).await;
        assert_eq!(identity["tenant"], tenant);
        assert_eq!(identity["scopes"], scopes);
    }
    s.headers = key.bearer(&s, json!({ "org": ["acme", "other"] }));
    assert_contains(
        s.try_rpc("IdentityService/GetIdentity", json!({}))
            .await
            .body,
        "several tenants",
    );
}

#[tokio::test]
async fn an_mcp_client_is_told_where_to_get_a_token() {
    let mut s = Scenario::embedded().await;
    provider(&mut s, &Key::new("k1"));
    let origin = s.start().await;
    let path = "/.well-known/oauth-protected-resource/mcp";
    let refused = s.open("/mcp", json!({})).await;
    assert_eq!(
        refused.headers()["www-authenticate"],
        format!(r#"Bearer resource_metadata="{origin}{path}""#)
    );
    let metadata = s.get(path).await.json;
    assert_eq!(metadata["resource"], format!("{origin}/mcp"));
    assert_eq!(
        metadata["authorization_servers"],
        json!([s.config["auth"]["oidc"]["corp"]["issuer"]])
    );
    assert_eq!(metadata["scopes_supported"], json!(["retinue:run"]));
}
