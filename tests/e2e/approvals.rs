//! Calls that wait for people.

use aws_lc_rs::hmac;
use base64::prelude::*;

use crate::support::*;

scenarios![
    once_is_remembered_and_conditions_fail_closed,
    approvals_at_any_depth_are_decided_alone_in_any_order,
    the_first_decision_wins_and_is_on_record,
    edited_arguments_are_checked_and_then_used,
    a_tool_that_changed_asks_again,
    only_the_named_roles_decide,
    an_approval_expires_into_a_rejection,
    a_question_waits_for_its_answer,
    the_client_supplies_a_caller_tools_result,
    the_leads_rule_decides_what_it_may,
    the_inbox_can_be_watched,
    the_inbox_is_paged_from_either_end,
    webhooks_are_signed_and_retried_across_a_crash,
    once_takes_a_persons_plain_yes_in_the_same_conversation,
    of_decisions_made_at_once_through_two_gateways_one_counts,
];

const DECIDE: &str = "ApprovalService/DecideApproval";

/// A lead that calls `pay` once and then answers with its result.
fn payer(s: &mut Scenario, mut options: Value) {
    options["needs_approval"] = "always".into();
    s.tool("pay", options);
    let lead = |asked: &Asked| {
        if asked.step == 0 {
            calls([call("pay", json!({ "amount": 5 }))])
        } else {
            say(&asked.results[0])
        }
    };
    s.agent("lead", json!({ "tools": ["pay"] }), lead);
}

async fn once_is_remembered_and_conditions_fail_closed(mut s: Scenario) {
    s.tool("login", json!({ "needs_approval": "once" }));
    s.tool("refund", json!({ "needs_approval": "args.amount > 100" }));
    let refunds = [
        json!({ "amount": 100 }),
        json!({ "amount": 100.5 }),
        json!({ "amount": "a lot" }),
        json!({}),
    ];
    let lead = steps([
        calls([call("login", json!({}))]),
        calls([call("login", json!({}))]),
        say("in"),
    ]);
    s.agent(
        "lead",
        json!({ "tools": ["login", "refund"] }),
        move |asked| match asked.input() {
            "refund" => calls(refunds.clone().map(|arguments| call("refund", arguments))),
            _ => lead(asked),
        },
    );
    let paused = s.chat("go").await;
    s.approve(&paused.pending()[0]).await.assert_answers("in");
    s.crash();
    s.chat("in the next run too").await.assert_answers("in");
    assert_eq!(s.hits("login").len(), 4);
    assert_eq!(
        pluck(&s.chat("refund").await.pending(), "args"),
        json!([{ "amount": 100.5 }, { "amount": "a lot" }, {}])
    );
    assert_eq!(s.arguments("refund"), json!([{ "amount": 100 }]));
}

async fn approvals_at_any_depth_are_decided_alone_in_any_order(mut s: Scenario) {
    s.tool("pay", json!({ "needs_approval": "always" }));
    s.tool("look", json!({}));
    let pay = |to: &str| call("pay", json!({ "to": to }));
    let then_report = |first: Answer| {
        move |asked: &Asked| {
            if asked.step == 0 {
                first.clone()
            } else {
                say(asked.results.join("|"))
            }
        }
    };
    s.agent(
        "leaf",
        json!({ "tools": ["pay"] }),
        then_report(calls([pay("deep")])),
    );
    s.agent(
        "middle",
        json!({ "tools": ["pay"], "subagents": ["leaf"] }),
        then_report(calls([task("leaf", "x"), pay("middle")])),
    );
    let options =
        json!({ "tools": ["pay", "look"], "subagents": ["middle"], "max_subagent_depth": 2 });
    s.agent(
        "lead",
        options,
        then_report(calls([
            task("middle", "x"),
            call("look", json!({})),
            pay("top"),
        ])),
    );

    let paused = s.chat("go").await;
    let pending = paused.pending();
    assert_eq!(
        pluck(&pending, "subagentPath"),
        json!([["middle", "leaf"], ["middle"], null])
    );
    s.chat("hello?")
        .await
        .assert_refused(409, "SESSION_AWAITING_APPROVAL");
    assert_eq!(
        s.get("/agents/lead/chat/s1").await.json["pending"],
        json!({ "status": "awaiting-approval", "approvalId": pending[0]["approvalId"] })
    );
    assert_eq!(s.approve(&pending[2]).await.pending().len(), 2);
    s.crash();
    assert_eq!(
        s.decide(
            &pending[0],
            json!({ "approved": false, "note": "not them" })
        )
        .await
        .pending()
        .len(),
        1
    );
    let last = s.approve(&pending[1]).await;

    assert_contains(&last.assert_ends("stop").done()["text"], "Note: not them");
    assert_eq!(
        (last.run_id(), &last.done()["usage"]["modelCalls"]),
        (paused.run_id(), &json!(6))
    );
    assert_eq!(s.last("leaf").result(0)["code"], "TOOL_REJECTED");
    assert_eq!(
        (s.arguments("pay"), s.hits("look").len()),
        (json!([{ "to": "top" }, { "to": "middle" }]), 1)
    );
}

async fn the_first_decision_wins_and_is_on_record(mut s: Scenario) {
    payer(&mut s, json!({}));
    let run = s
        .rpc(
            "RunService/Run",
            json!({ "agent": "lead", "input": "go", "sessionId": "s1" }),
        )
        .await["run"]
        .take();
    assert_eq!(run["finishReason"], "FINISH_REASON_AWAITING_APPROVAL");
    let id = &run["pendingApprovals"][0]["id"];
    s.try_rpc(DECIDE, json!({ "approvalId": id }))
        .await
        .assert_refused(400, "INVALID_ARGUMENT");
    s.post(
        &format!("/agents/lead/chat/other/approvals/{}", text(id)),
        json!({ "approved": true }),
    )
    .await
    .assert_refused(404, "APPROVAL_NOT_FOUND");

    let decided = s
        .rpc(
            DECIDE,
            json!({ "approvalId": id, "approved": true, "note": "fine" }),
        )
        .await;
    assert_eq!(
        s.rpc(DECIDE, json!({ "approvalId": id, "approved": true }))
            .await,
        decided
    );
    s.try_rpc(DECIDE, json!({ "approvalId": id, "approved": false }))
        .await
        .assert_refused(409, "APPROVAL_ALREADY_DECIDED");
    s.approve(&json!({ "approvalId": id }))
        .await
        .assert_refused(404, "APPROVAL_NOT_FOUND");

    let rest = s
        .try_rpc(
            "RunService/WatchRun",
            json!({ "runId": run["id"], "afterEvent": decided["afterEvent"] }),
        )
        .await
        .events;
    assert_eq!(
        (
            &rest[0]["event"]["approvalDecided"],
            &rest[1]["event"]["runResumed"]
        ),
        (&decided["approval"], &json!({}))
    );
    let record = s
        .rpc(
            "ApprovalService/ListApprovals",
            json!({ "runId": run["id"], "includeSettled": true }),
        )
        .await;
    let decision = &record["approvals"][0]["decision"];
    assert_eq!(
        (
            &decision["decidedBy"],
            &decision["note"],
            decision["decidedAt"].is_string()
        ),
        (&json!("local"), &json!("fine"), true)
    );
    assert_eq!((s.hits("pay").len(), s.inbox().await.len()), (1, 0));
}

async fn edited_arguments_are_checked_and_then_used(mut s: Scenario) {
    payer(
        &mut s,
        json!({ "input": { "properties": { "amount": { "type": "integer" } } } }),
    );
    let pending = s.chat("go").await.pending();
    let refused = s
        .decide(
            &pending[0],
            json!({ "approved": true, "args": { "amount": "three" } }),
        )
        .await;
    assert_contains(
        &refused.assert_refused(400, "INVALID_ARGUMENT").body,
        "`amount`",
    );
    s.decide(&pending[0], json!({ "result": "pretend" }))
        .await
        .assert_refused(400, "INVALID_ARGUMENT");
    s.decide(
        &pending[0],
        json!({ "approved": true, "args": { "amount": 3 } }),
    )
    .await
    .assert_answers("pay ok\n[A reviewer changed the arguments to: {\"amount\":3}]");
    assert_eq!(s.arguments("pay"), json!([{ "amount": 3 }]));
}

async fn a_tool_that_changed_asks_again(mut s: Scenario) {
    payer(&mut s, json!({}));
    let first = s.chat("go").await.pending();
    s.crash();
    s.config["tools"]["pay"]["description"] = "Now pays in another currency".into();
    let second = s.approve(&first[0]).await.pending();
    assert!(s.hits("pay").is_empty() && second[0]["approvalId"] != first[0]["approvalId"]);
    s.approve(&second[0]).await.assert_answers("pay ok");
}

async fn only_the_named_roles_decide(mut s: Scenario) {
    payer(&mut s, json!({ "approval_roles": ["finance"] }));
    for (principal, role) in [("clerk", "support"), ("controller", "finance")] {
        s.config["auth"]["api_keys"][principal] =
            json!({ "key_env": principal, "scopes": ["run", "approve"], "roles": [role] });
        s.set_env(principal, format!("key-of-{principal}"));
    }
    s.headers = vec![("authorization", "Bearer key-of-clerk".to_owned())];
    let pending = s.chat("go").await.pending();
    s.approve(&pending[0])
        .await
        .assert_refused(403, "PERMISSION_DENIED");
    s.headers = vec![("authorization", "Bearer key-of-controller".to_owned())];
    assert_eq!(
        s.approve(&pending[0])
            .await
            .assert_answers("pay ok")
            .of("approval.decided")[0]["decidedBy"],
        "controller"
    );
    assert_eq!(s.hits("pay")[0].header("retinue-principal"), "clerk");
}

async fn an_approval_expires_into_a_rejection(mut s: Scenario) {
    payer(&mut s, json!({ "approval_expires": "200ms" }));
    let run = s.start_run("go").await;
    assert_contains(&s.finished(&run).await["text"], "TOOL_REJECTED");
    let approval = s
        .rpc(
            "ApprovalService/ListApprovals",
            json!({ "includeSettled": true }),
        )
        .await["approvals"][0]
        .take();
    assert_eq!(approval["state"], "APPROVAL_STATE_EXPIRED");
    s.try_rpc(
        DECIDE,
        json!({ "approvalId": approval["id"], "approved": true }),
    )
    .await
    .assert_refused(409, "APPROVAL_ALREADY_DECIDED");
    assert!(s.hits("pay").is_empty());
}

async fn a_question_waits_for_its_answer(mut s: Scenario) {
    let choice =
        json!({ "question": "Which?", "options": ["red", "blue"], "allowFreeText": false });
    let questions = calls([
        call("ask_question", choice),
        call("ask_question", json!({ "question": "Why?" })),
    ]);
    s.agent(
        "lead",
        json!({ "ask_question": true }),
        steps([questions, say("noted")]),
    );
    let pending = s.chat("go").await.pending();
    assert_eq!(
        (&pending[0]["kind"], &pending[0]["question"]["options"]),
        (&json!("question"), &json!(["red", "blue"]))
    );
    s.decide(&pending[0], json!({ "answer": "green" }))
        .await
        .assert_refused(400, "INVALID_ARGUMENT");
    s.approve(&pending[1])
        .await
        .assert_refused(400, "INVALID_ARGUMENT");
    s.decide(&pending[0], json!({ "answer": "blue" }))
        .await
        .assert_ends("awaiting-approval");
    s.decide(&pending[1], json!({ "approved": true, "note": "لأن" }))
        .await
        .assert_answers("noted");
    assert_eq!(
        s.last("lead").results,
        [r#"{"answer":"blue"}"#, r#"{"answer":"لأن"}"#]
    );
}

async fn the_client_supplies_a_caller_tools_result(mut s: Scenario) {
    s.config["tools"]["locate"] = json!({ "caller": true, "needs_approval": "always" });
    s.agent(
        "lead",
        json!({ "tools": ["locate"] }),
        steps([calls([call("locate", json!({}))]), say("done")]),
    );
    let permission = s.chat("go").await.pending();
    let request = s.approve(&permission[0]).await.pending();
    assert_eq!(
        (&permission[0]["kind"], &request[0]["kind"]),
        (&Value::Null, &json!("caller"))
    );
    s.decide(&request[0], json!({ "result": { "city": "Lisbon" } }))
        .await
        .assert_answers("done");
    assert_eq!(s.last("lead").result(0), json!({ "city": "Lisbon" }));
}

async fn the_leads_rule_decides_what_it_may(mut s: Scenario) {
    s.tool("pay", json!({ "needs_approval": "always" }));
    s.tool(
        "wire",
        json!({ "needs_approval": "always", "approval_roles": ["finance"] }),
    );
    let wanted = [("pay", 5), ("pay", 5000), ("pay", 50), ("wire", 5)]
        .map(|(tool, amount)| call(tool, json!({ "amount": amount })));
    s.agent("a", json!({ "tools": ["pay", "wire"] }), move |_| {
        calls(wanted.clone())
    });
    let rule = "subagent_path == ['a'] && args.amount < 10 ? 'approve' : args.amount > 1000 ? \
        'reject' : 'ask'";
    s.agent(
        "lead",
        json!({ "subagents": ["a"], "approve": rule }),
        |_| calls([task("a", "x")]),
    );
    let paused = s.chat("go").await;
    assert_eq!(pluck(&paused.pending(), "toolName"), json!(["pay", "wire"]));
    assert_eq!(
        pluck(paused.of("approval.decided"), "approved"),
        json!([true, false])
    );
    assert_eq!(
        (
            &paused.of("approval.decided")[0]["decidedBy"],
            s.arguments("pay")
        ),
        (&json!("retinue:rule"), json!([{ "amount": 5 }]))
    );
}

async fn the_inbox_can_be_watched(mut s: Scenario) {
    payer(&mut s, json!({}));
    let earlier = s.chat("go").await.pending();
    let mut watch = s
        .open("/retinue.v1.ApprovalService/WatchApprovals", json!({}))
        .await;
    Reply::read_until(&mut watch, text(&earlier[0]["approvalId"])).await;
    s.approve(&earlier[0]).await;
    Reply::read_until(&mut watch, "APPROVAL_STATE_APPROVED").await;
    let later = s.chat("again").await;
    Reply::read_until(&mut watch, text(&later.pending()[0]["approvalId"])).await;
    s.rpc("RunService/CancelRun", json!({ "runId": later.run_id() }))
        .await;
    Reply::read_until(&mut watch, "APPROVAL_STATE_WITHDRAWN").await;
}

async fn the_inbox_is_paged_from_either_end(mut s: Scenario) {
    payer(&mut s, json!({}));
    let mut expected = Vec::new();
    for _ in 0..3 {
        expected.push(s.run("go", json!({})).await["pendingApprovals"][0]["id"].take());
    }
    for newest_first in [false, true] {
        let mut request = json!({ "newestFirst": newest_first, "pageSize": 2 });
        let first = s
            .rpc("ApprovalService/ListApprovals", request.clone())
            .await;
        request["pageToken"] = first["nextPageToken"].clone();
        let second = s.rpc("ApprovalService/ListApprovals", request).await;
        assert_eq!(
            pluck(items(&first["approvals"]), "id"),
            json!(expected[..2])
        );
        assert_eq!(
            pluck(items(&second["approvals"]), "id"),
            json!(expected[2..])
        );
        expected.reverse();
    }
}

async fn webhooks_are_signed_and_retried_across_a_crash(mut s: Scenario) {
    payer(&mut s, json!({}));
    s.set_env(
        "HOOK_SECRET",
        format!("whsec_{}", BASE64_STANDARD.encode("shared")),
    );
    s.config["webhooks"]["desk"] = json!({
        "url": s.serve("hook", |_| Answer::refusal(503, "later")),
        "secret_env": "HOOK_SECRET",
    });
    let pending = s.chat("go").await.pending();
    s.until_hit("hook", 2).await;
    s.crash();
    let refused = s.hits("hook").len();
    s.serve("hook", |_| Answer::plain("thanks"));
    let run_id = s.approve(&pending[0]).await.run_id().to_owned();

    let hits = s.until_hit("hook", refused + 2).await;
    let delivered = |kind: &str| {
        hits[refused..]
            .iter()
            .find(|hit| hit.body["type"] == kind)
            .unwrap()
    };
    assert_eq!(
        delivered("approval.requested").body["data"]["id"],
        pending[0]["approvalId"]
    );
    assert_eq!(
        delivered("approval.requested").header("webhook-id"),
        hits[0].header("webhook-id")
    );
    assert_eq!(
        (
            &delivered("run.done").body["data"]["id"],
            &delivered("run.done").body["data"]["text"]
        ),
        (&json!(run_id), &json!("pay ok"))
    );
    for hit in &hits {
        let signed = [
            format!(
                "{}.{}.",
                hit.header("webhook-id"),
                hit.header("webhook-timestamp")
            )
            .as_bytes(),
            &hit.bytes,
        ]
        .concat();
        let signature = BASE64_STANDARD
            .decode(hit.header("webhook-signature").strip_prefix("v1,").unwrap())
            .unwrap();
        hmac::verify(
            &hmac::Key::new(hmac::HMAC_SHA256, b"shared"),
            &signed,
            &signature,
        )
        .unwrap();
    }
}

async fn once_takes_a_persons_plain_yes_in_the_same_conversation(mut s: Scenario) {
    s.tool("pay", json!({ "needs_approval": "once" }));
    let pay = |amount: u32| calls([call("pay", json!({ "amount": amount }))]);
    s.agent("a", json!({ "tools": ["pay"] }), steps([pay(5), say("ok")]));
    let options = json!({ "tools": ["pay"], "subagents": ["a"], "approve": "args.amount == 1" });
    s.agent(
        "lead",
        options,
        steps([
            pay(1),
            pay(2),
            pay(3),
            pay(4),
            calls([task("a", "x")]),
            say("done"),
        ]),
    );
    let after_the_rule = s.chat("go").await.pending();
    let after_an_edit = s
        .decide(
            &after_the_rule[0],
            json!({ "approved": true, "args": { "amount": 0 } }),
        )
        .await
        .pending();
    let in_a_sub_agent = s.approve(&after_an_edit[0]).await.pending();
    assert_eq!(
        pluck(
            [after_the_rule, after_an_edit, in_a_sub_agent]
                .iter()
                .flatten(),
            "args"
        ),
        json!([{ "amount": 2 }, { "amount": 3 }, { "amount": 5 }])
    );
}

async fn of_decisions_made_at_once_through_two_gateways_one_counts(mut s: Scenario) {
    s.mesh = true;
    payer(&mut s, json!({}));
    let path = format!(
        "/agents/lead/chat/s1/approvals/{}",
        text(&s.chat("go").await.pending()[0]["approvalId"])
    );
    let mut sends = Vec::new();
    for index in 0..6 {
        if index == 3 {
            s.add("approvals").await;
            s.add("gateway").await;
        }
        let request = s
            .request(reqwest::Method::POST, &path)
            .await
            .header("content-type", "application/json")
            .body(r#"{"approved": true}"#);
        sends.push(async { Reply::read(request.send().await.unwrap()).await.status });
    }
    let mut statuses = futures::future::join_all(sends).await;
    statuses.sort_unstable();
    assert_eq!(
        (statuses, s.hits("pay").len()),
        (vec![200, 404, 404, 404, 404, 404], 1)
    );
}
