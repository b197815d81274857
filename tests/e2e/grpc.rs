//! What stock gRPC clients expect: compression, deadlines and messages that they can take.

use futures::TryStreamExt;
use retinue_proto::api::{
    RunRequest, WatchRunRequest, event::Kind, run_service_client::RunServiceClient,
};
use tonic::{codec::CompressionEncoding::Gzip, transport::Endpoint};

use crate::support::*;

fn go() -> RunRequest {
    RunRequest {
        agent: "lead".to_owned(),
        input: "go".to_owned(),
        ..RunRequest::default()
    }
}

#[tokio::test]
async fn only_a_caller_that_compresses_gets_a_compressed_response() {
    let mut s = Scenario::embedded().await;
    s.agent("lead", json!({}), |_| say("done"));
    let client = RunServiceClient::connect(s.start().await).await.unwrap();
    let accepting = client.accept_compressed(Gzip);
    let sending = accepting.clone().send_compressed(Gzip);
    for (mut client, is_compressed) in [(accepting, false), (sending, true)] {
        let response = client.run(go()).await.unwrap();
        assert_eq!(
            response.metadata().contains_key("grpc-encoding"),
            is_compressed
        );
        assert_eq!(response.into_inner().run.unwrap().text, "done");
    }
}

#[tokio::test]
async fn a_deadline_that_passes_at_the_server_is_deadline_exceeded() {
    let mut s = Scenario::embedded().await;
    s.agent("lead", json!({}), |_| Gate::default().then(say("never")));
    // Not tonic, which would keep the deadline itself.
    let client = reqwest::Client::builder()
        .no_proxy()
        .tls_certs_only([])
        .http2_prior_knowledge();
    let message = prost::Message::encode_to_vec(&go());
    let request = client
        .build()
        .unwrap()
        .post(s.start().await + "/retinue.v1.RunService/Run")
        .header("content-type", "application/grpc")
        .header("grpc-timeout", "200m")
        .body([&[0, 0, 0, 0, message.len() as u8], &message[..]].concat());
    assert_eq!(request.send().await.unwrap().headers()["grpc-status"], "4");
}

#[tokio::test]
async fn an_event_is_cut_to_four_mebibytes_unless_its_caller_takes_more() {
    let mut s = Scenario::embedded().await;
    // Each of these bytes becomes three in the result.
    let program = r"head -c 1500000 /dev/zero | tr '\0' '\377'";
    s.config["tools"]["download"] = json!({ "command": ["sh", "-c", program] });
    s.agent(
        "lead",
        json!({ "tools": ["download"] }),
        steps([calls([call("download", json!({}))]), say("done")]),
    );
    let run = s.run("go", json!({})).await;
    let channel = Endpoint::from_shared(s.start().await)
        .unwrap()
        .connect()
        .await
        .unwrap();
    let request = WatchRunRequest {
        run_id: text(&run["id"]).to_owned(),
        after_event: 0,
    };
    let stream = RunServiceClient::new(channel)
        .watch_run(request)
        .await
        .unwrap()
        .into_inner();
    let events: Vec<_> = stream
        .map_ok(|next| next.event.unwrap())
        .try_collect()
        .await
        .unwrap();
    let cut: Vec<_> = events.iter().filter(|event| event.cut).collect();
    assert!(matches!(cut[..], [event] if matches!(event.kind, Some(Kind::ToolDone(_)))));

    let whole = s.events(text(&run["id"])).await;
    let result = whole
        .iter()
        .find_map(|event| event["toolDone"]["result"].as_str());
    assert_eq!(result.unwrap().len(), 4_500_000);
}
