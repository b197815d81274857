//! Providers' rate limits, and taking turns where there is not enough for all.

use std::{
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use crate::support::*;

scenarios![
    a_429_uses_no_attempt,
    a_429_pauses_the_model_for_every_task,
    a_long_pause_goes_to_the_fallback,
    requests_per_minute_hold_across_processes,
    slots_go_round_tenants,
    a_providers_cap_goes_round_tenants,
    a_call_that_waits_for_its_provider_lets_others_have_its_slot,
    patience_does_not_run_out_while_others_are_served,
    a_call_that_is_always_refused_gives_up_its_slot_and_then_fails,
];

type Times = Arc<Mutex<Vec<Instant>>>;

fn throttled(seconds: &'static str) -> Answer {
    Answer {
        headers: vec![("retry-after", seconds)],
        ..Answer::refusal(429, "slow down")
    }
}

/// An agent whose model notes when it is asked.
fn timed_agent(
    s: &mut Scenario,
    name: &str,
    options: Value,
    model: impl Fn(&Asked) -> Answer + Send + Sync + 'static,
) -> Times {
    let times = Times::default();
    let noted = times.clone();
    s.agent(name, options, move |asked| {
        noted.lock().unwrap().push(Instant::now());
        model(asked)
    });
    times
}

async fn a_429_uses_no_attempt(mut s: Scenario) {
    s.agent(
        "lead",
        json!({}),
        in_turn([throttled("0"), throttled("0"), say("done")]),
    );
    s.config["providers"]["lead"]["max_retries"] = 0.into();
    s.config["providers"]["lead"]["patience"] = "1m".into();
    let reply = s.chat("go").await;
    assert_eq!(reply.assert_answers("done").of("provider.retry").len(), 2);
    assert!(reply.of("wait.start").is_empty());
}

async fn a_429_pauses_the_model_for_every_task(mut s: Scenario) {
    let times = timed_agent(&mut s, "a", json!({}), in_turn([throttled("3"), say("ok")]));
    s.config["agents"]["a"]["entry"] = true.into();
    // The other call is a sub-agent's, which in a mesh another process makes.
    let gate = Gate::default();
    s.agent(
        "b",
        json!({}),
        steps([gate.then(calls([task("a", "x")])), say("ok")]),
    );
    s.config["agents"]["b"]["subagents"] = json!(["a"]);
    s.agent(
        "lead",
        json!({ "subagents": ["b"] }),
        steps([calls([task("b", "x")]), say("done")]),
    );
    s.config["agents"]["lead"]["max_subagent_depth"] = 2.into();
    let id = s.start_run("go").await;
    s.until_asked("b", 1).await;

    s.rpc(
        "RunService/StartRun",
        json!({ "agent": "a", "input": "go" }),
    )
    .await;
    s.until_asked("a", 1).await;
    tokio::time::sleep(Duration::from_millis(1500)).await;
    gate.open();
    assert_eq!(s.finished(&id).await["text"], "done");
    let times = times.lock().unwrap();
    assert!(times[1] - times[0] >= Duration::from_secs(3), "{times:?}");
}

async fn a_long_pause_goes_to_the_fallback(mut s: Scenario) {
    s.agent("spare", json!({}), |_| say("from the spare"));
    s.agent("lead", json!({ "fallback_models": ["spare/m"] }), |_| {
        throttled("300")
    });
    for _ in 0..2 {
        s.chat("go").await.assert_answers("from the spare");
    }
    assert_eq!(s.asked("lead").len(), 1);
}

async fn requests_per_minute_hold_across_processes(mut s: Scenario) {
    let times = timed_agent(&mut s, "a", json!({}), |_| say("ok"));
    s.config["providers"]["a"]["requests_per_minute"] = 600.into();
    s.agent(
        "lead",
        json!({ "subagents": ["a"] }),
        steps([calls(vec![task("a", "x"); 40]), say("done")]),
    );
    s.start().await;
    if s.mesh {
        s.add("worker").await;
        s.add("worker").await;
    }
    s.chat("go").await.assert_answers("done");
    // Ten a second, less the three that the workers may each send at once.
    let times = times.lock().unwrap();
    assert!(
        times[39] - times[0] >= Duration::from_millis(3600),
        "{times:?}"
    );
}

/// One tenant's 30 sub-agents are held at the first, and another tenant's one comes meanwhile.
async fn assert_that_the_small_run_is_served_early(
    mut s: Scenario,
    limit: impl FnOnce(&mut Scenario),
) {
    let gate = Gate::default();
    s.agent("a", json!({}), steps([gate.then(say("ok"))]));
    let lead = |asked: &Asked| match (asked.step, asked.input()) {
        (0, "big") => calls(vec![task("a", "big"); 30]),
        (0, _) => calls([task("a", "small")]),
        _ => say("done"),
    };
    s.agent("lead", json!({ "subagents": ["a"] }), lead);
    for name in ["big", "small"] {
        s.key(name, json!({ "tenant": name }));
    }
    limit(&mut s);
    let big = s.call_as("big").start_run("big").await;
    s.until_asked("a", 1).await;
    let mut response = s.call_as("small").open_chat("small").await;
    let is_waiting = if s.flags.is_empty() {
        "\"agentName\":\"a\""
    } else {
        "tool.start"
    };
    Reply::read_until(&mut response, is_waiting).await;
    gate.open();
    Reply::read(response).await.assert_answers("done");
    s.call_as("big").finished(&big).await;
    let place = s
        .asked("a")
        .iter()
        .position(|asked| asked.input() == "small");
    assert!(place.is_some_and(|place| place <= 2), "{place:?}");
}

async fn slots_go_round_tenants(s: Scenario) {
    assert_that_the_small_run_is_served_early(s, |s| s.flags = vec!["--slots", "1"]).await;
}

async fn a_providers_cap_goes_round_tenants(s: Scenario) {
    let cap = |s: &mut Scenario| s.config["providers"]["a"]["max_concurrent"] = 1.into();
    assert_that_the_small_run_is_served_early(s, cap).await;
}

async fn a_call_that_waits_for_its_provider_lets_others_have_its_slot(mut s: Scenario) {
    s.flags = vec!["--slots", "1"];
    s.agent("lead", json!({}), |_| say("ok"));
    s.config["providers"]["lead"]["requests_per_minute"] = 1.into();
    s.agent("other", json!({}), |_| say("quick"));
    s.run("first", json!({})).await;
    let mut held_back = s.open_chat("second").await;
    Reply::read_until(&mut held_back, "step.start").await;
    assert_eq!(
        s.run("go", json!({ "agent": "other" })).await["text"],
        "quick"
    );
    assert_eq!(s.asked("lead").len(), 1);
}

async fn patience_does_not_run_out_while_others_are_served(mut s: Scenario) {
    // Two requests get through between pauses, and two pauses are longer than the patience.
    let paused_until = Mutex::new((Instant::now(), 0));
    s.agent("a", json!({}), move |_| {
        let (until, served) = &mut *paused_until.lock().unwrap();
        if Instant::now() < *until {
            return throttled("11");
        }
        *served += 1;
        if *served % 2 == 0 {
            *until = Instant::now() + Duration::from_secs(10);
        }
        say("ok")
    });
    s.config["providers"]["a"]["patience"] = "20s".into();
    s.config["providers"]["a"]["max_concurrent"] = 1.into();
    s.agent(
        "lead",
        json!({ "subagents": ["a"] }),
        steps([calls(vec![task("a", "x"); 6]), say("done")]),
    );
    assert_eq!(
        s.run("go", json!({})).await["usage"]["delegated"]["modelCalls"],
        6
    );
}

async fn a_call_that_is_always_refused_gives_up_its_slot_and_then_fails(mut s: Scenario) {
    s.agent("lead", json!({}), |_| throttled("3"));
    s.config["providers"]["lead"]["patience"] = "5s".into();
    let run = s.run("go", json!({})).await;
    assert_eq!(run["error"]["code"], "PROVIDER_FAILED");
    assert!(s.asked("lead").len() < 10, "{}", s.asked("lead").len());
}
