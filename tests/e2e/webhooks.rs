//! What a webhook's endpoint can ask of its sender, and when attempts end.

use aws_lc_rs::hmac;
use base64::{Engine, prelude::BASE64_STANDARD};
use prost::Message;
use retinue_proto::mesh::Delivery;

use crate::support::*;

scenarios![a_delivery_is_given_up_visibly_after_three_days];

fn hook(s: &mut Scenario, answer: Answer) {
    s.agent("lead", json!({}), |_| say("done"));
    s.set_env("HOOK_SECRET", "old");
    let url = s.serve("hook", move |_| answer.clone());
    s.config["webhooks"]["desk"] = json!({ "url": url, "secret_env": "HOOK_SECRET" });
}

async fn until_logged(s: &Scenario, piece: &str, times: usize) {
    until(piece, async || {
        let logs: String = s.servers.iter().map(Server::log).collect();
        (logs.matches(piece).count() >= times).then_some(())
    })
    .await;
}

#[tokio::test]
async fn both_secrets_sign_and_one_that_cannot_stops_the_start() {
    let mut s = Scenario::embedded().await;
    hook(&mut s, Answer::plain(""));
    s.config["webhooks"]["desk"]["second_secret_env"] = "NEXT".into();
    let serve = ["serve", "--listen", "127.0.0.1:0"];
    s.cli(&serve, "")
        .await
        .assert_one_line_error("NEXT is not set");
    s.set_env("NEXT", "whsec_not*base64");
    s.cli(&serve, "")
        .await
        .assert_one_line_error("no base64 follows");

    s.set_env("NEXT", "new");
    s.run("go", json!({})).await;
    let hit = &s.until_hit("hook", 1).await[0];
    let head = format!(
        "{}.{}.",
        hit.header("webhook-id"),
        hit.header("webhook-timestamp")
    );
    let signature = |secret: &str| {
        let key = hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes());
        BASE64_STANDARD.encode(hmac::sign(&key, &[head.as_bytes(), &hit.bytes].concat()))
    };
    let expected = format!("v1,{} v1,{}", signature("old"), signature("new"));
    assert_eq!(hit.header("webhook-signature"), expected);
}

#[tokio::test]
async fn an_endpoint_that_is_gone_is_sent_no_more() {
    let mut s = Scenario::embedded().await;
    hook(&mut s, Answer::refusal(410, "gone"));
    for runs in 1..=2 {
        s.run("go", json!({})).await;
        until_logged(&s, "410 Gone", runs).await;
    }
    assert_eq!(s.hits("hook").len(), 1);
    assert_contains(
        s.get("/metrics").await.body,
        r#"retinue_webhook_abandoned_total{webhook="desk"} 2"#,
    );
}

#[tokio::test]
async fn retry_after_puts_off_every_delivery_to_its_endpoint() {
    let mut s = Scenario::embedded().await;
    hook(
        &mut s,
        Answer {
            headers: vec![("retry-after", "3600")],
            ..Answer::refusal(429, "later")
        },
    );
    let put_off = "SELECT count(*) FROM deliveries WHERE due_at > queued_at + 3000000";
    for runs in 1..=2 {
        s.run("go", json!({})).await;
        until("the delivery to be put off", async || {
            (s.read_number(put_off).await == runs).then_some(())
        })
        .await;
    }
    assert_eq!(s.hits("hook").len(), 1);
}

async fn a_delivery_is_given_up_visibly_after_three_days(mut s: Scenario) {
    hook(&mut s, Answer::refusal(500, "broken"));
    let run = s.run("go", json!({})).await;
    s.until_hit("hook", 1).await;
    s.crash();
    let mut delivery =
        Delivery::decode(&s.read_row("SELECT data FROM deliveries").await[..]).unwrap();
    delivery.created_at -= 3 * 24 * 3600 * 1000;
    s.write_row(
        "UPDATE deliveries SET due_at = 0, data = $1",
        &delivery.encode_to_vec(),
    )
    .await;
    s.start().await;
    until_logged(&s, "it has failed for three days", 1).await;
    until_logged(&s, text(&run["id"]), 1).await;
    until("the delivery to go", async || {
        (s.read_number("SELECT count(*) FROM deliveries").await == 0).then_some(())
    })
    .await;
}
