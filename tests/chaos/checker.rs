//! Holds what the product reported against what the model and the tools recorded.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    time::Duration,
};

use super::{
    plan::{self, Verdict},
    records::{Notes, Request, input_tokens},
};
use crate::support::*;

/// How long after a freeze a request that was under way may arrive.
const THAW: Duration = Duration::from_secs(2);

/// More than any prompt here is taken for.
const MAX_ESTIMATED_TOKENS: u64 = 2000;

/// A run as its client saw it.
pub struct Outcome {
    pub id: String,
    pub path: String,
    pub job: &'static str,
    pub cancelled: bool,
    /// Of its `run_done` event.
    pub result: Value,
    /// A digest of the stored events that each of its watchers saw.
    pub seen: Vec<u64>,
    pub faults_in_events: Vec<String>,
    /// How many outages its tasks waited out.
    pub waits: usize,
    /// The run that it retried.
    pub earlier: Option<Box<Outcome>>,
}

impl Outcome {
    /// Itself, and the run that it retried.
    pub fn runs(&self) -> impl Iterator<Item = &Self> {
        std::iter::once(self).chain(self.earlier.as_deref())
    }

    fn used(&self, figure: &str) -> u64 {
        let of_run = |run: &Self| {
            let figure = &run.result["usage"][figure];
            figure.as_u64().or_else(|| figure.as_str()?.parse().ok())
        };
        self.runs().filter_map(of_run).sum()
    }

    pub fn was_aborted(&self) -> bool {
        self.cancelled && self.result["finishReason"] == "FINISH_REASON_ABORTED"
    }
}

pub fn check_events(events: &[Value]) -> Vec<String> {
    let positions = |kind: &str| {
        (0..events.len())
            .filter(|at| !events[*at][kind].is_null())
            .collect::<Vec<_>>()
    };
    let calls = |kinds: &[&str]| {
        let ids = events.iter().flat_map(|event| {
            kinds
                .iter()
                .filter_map(|kind| event[kind]["toolCallId"].as_str())
        });
        let mut ids: Vec<_> = ids.collect();
        ids.sort_unstable();
        ids
    };
    let checks = [
        (
            events
                .iter()
                .zip(1..)
                .all(|(event, number)| event["number"] == number),
            "its events have a gap",
        ),
        (
            positions("runStart") == [0] && positions("runDone") == [events.len() - 1],
            "it did not start and end once",
        ),
        (
            calls(&["toolStart"]) == calls(&["toolDone", "toolError"]),
            "a call has no result, or two",
        ),
        (
            calls(&["approvalRequested"]) == calls(&["approvalDecided"]),
            "an approval was not settled once",
        ),
        (
            positions("taskStart").len() == positions("taskDone").len(),
            "a task did not end once",
        ),
        (
            positions("waitStart").len() == positions("waitDone").len(),
            "a wait did not end once",
        ),
    ];
    checks
        .into_iter()
        .filter(|(holds, _)| !holds)
        .map(|(_, fault)| fault.to_owned())
        .collect()
}

pub fn violations(notes: &Notes, outcomes: &[Outcome]) -> Vec<String> {
    let mut by_run = HashMap::<_, Vec<_>>::new();
    for (reply, request) in notes.requests.iter().enumerate() {
        by_run
            .entry(request.path.split('.').next().unwrap())
            .or_default()
            .push(reply);
    }
    let of_runs = outcomes.iter().flat_map(|outcome| {
        let faults = check_run(
            notes,
            outcome,
            by_run.get(outcome.path.as_str()).map_or(&[], Vec::as_slice),
        );
        faults.into_iter().map(move |fault| {
            format!(
                "{} ({}, {}): {fault}",
                outcome.path, outcome.job, outcome.id
            )
        })
    });
    of_runs
        .chain(check_steps(notes))
        .chain(check_effects(notes))
        .collect()
}

fn check_run(notes: &Notes, outcome: &Outcome, replies: &[usize]) -> Vec<String> {
    let expected = plan::expect(&outcome.path, outcome.job);
    let result = &outcome.result;
    let mut faults = Vec::new();
    for run in outcome.runs() {
        faults.extend_from_slice(&run.faults_in_events);
        if run.seen.iter().any(|digest| *digest != run.seen[0]) {
            faults.push("its watchers saw different events".to_owned());
        }
    }
    let stored: Vec<_> = replies
        .iter()
        .copied()
        .filter(|reply| notes.requests[*reply].stored_by.is_some())
        .collect();
    let sum = |replies: &[usize]| {
        (
            replies.len() as u64,
            replies.iter().copied().map(input_tokens).sum::<u64>(),
        )
    };
    let reported = (outcome.used("modelCalls"), outcome.used("inputTokens"));
    let least = sum(&stored);
    // A cancelled run may have stored replies that it never got to quote.
    let most = if outcome.was_aborted() {
        sum(replies)
    } else {
        least
    };
    let estimated = outcome.used("estimatedCalls") * MAX_ESTIMATED_TOKENS;
    let adds_up = (least.0..=most.0).contains(&reported.0)
        && (least.1..=most.1 + estimated).contains(&reported.1)
        && (outcome.was_aborted() || stored.len() == expected.model_calls);
    if !adds_up {
        faults.push(format!(
            "it reports {reported:?} calls and tokens, and used {least:?}"
        ));
    }
    if !outcome.was_aborted() {
        let answer = result["text"]
            .as_str()
            .and_then(|text| text.split(' ').next());
        if result["finishReason"] != "FINISH_REASON_STOP" || answer != Some(&expected.answer) {
            faults.push(format!(
                "it ended with {answer:?} {}, not {}",
                result["error"], expected.answer
            ));
        }
        let missing = expected.effects.into_iter().filter(|(tool, path)| {
            !notes
                .effects
                .contains_key(&(tool.to_string(), path.clone()))
        });
        faults.extend(missing.map(|(tool, path)| format!("{tool} never ran for {path}")));
    }
    faults
}

fn check_steps(notes: &Notes) -> Vec<String> {
    let mut attempts = BTreeMap::<_, Vec<&Request>>::new();
    notes.requests.iter().for_each(|request| {
        attempts
            .entry((&request.path, request.step))
            .or_default()
            .push(request)
    });
    // A process can be frozen between deciding on a request and sending it, but only if the step
    // was due by then.
    let was_under_way = |request: &Request| {
        let due = request.follows.map_or_else(
            || notes.starts[&request.path],
            |reply| notes.requests[reply].at,
        );
        notes.freezes.iter().any(|(process, frozen)| {
            *process == request.process
                && due < frozen.start
                && (frozen.start..frozen.end + THAW).contains(&request.at)
        })
    };
    let check = |((path, step), attempts): ((&String, usize), Vec<&Request>)| {
        let stored: Vec<_> = attempts
            .iter()
            .filter_map(|request| request.stored_by)
            .collect();
        let late = attempts
            .iter()
            .find(|request| stored.iter().any(|by| request.at > *by) && !was_under_way(request));
        match (stored.len(), late) {
            (2.., _) => Some(format!("{path}: two replies to step {step} were acted on")),
            (_, late) => late.map(|Request { process, at, .. }| {
                let late_by = *at - stored[0];
                let faults = notes.faults_before(*at);
                format!(
                    "{path}: {process} asked for stored step {step} again, {late_by:.0?} \
                    late, after: {faults}"
                )
            }),
        }
    };
    attempts.into_iter().filter_map(check).collect()
}

fn check_effects(notes: &Notes) -> Vec<String> {
    let mut faults = Vec::new();
    let mut keys = HashSet::new();
    for (call @ (tool, path), effects) in &notes.effects {
        let allowed = 1 + notes.repeats_allowed.get(call).unwrap_or(&0);
        let verdict = plan::verdict(path);
        let approved_at = notes.approved_at.get(call);
        let approved = verdict != Verdict::Reject
            && effects.iter().all(|effect| {
                approved_at.is_some_and(|at| *at < effect.at)
                    && effect.amount == plan::amount(verdict)
            });
        let checks = [
            (
                tool == "read" || effects.len() <= allowed,
                "ran twice unasked",
            ),
            (tool != "pay" || approved, "ran unapproved"),
            (
                effects.iter().all(|effect| effect.key == effects[0].key)
                    && keys.insert(&effects[0].key),
                "had a wrong idempotency key",
            ),
        ];
        faults.extend(
            checks
                .iter()
                .filter(|(holds, _)| !holds)
                .map(|(_, fault)| format!("{path}: {tool} {fault}")),
        );
    }
    faults
}

/// Shows that the faults did interrupt work.
pub fn summary(notes: &Notes, outcomes: &[Outcome]) -> String {
    let steps: HashSet<_> = notes
        .requests
        .iter()
        .map(|request| (&request.path, request.step))
        .collect();
    let tool_calls: usize = notes.effects.values().map(Vec::len).sum();
    format!(
        "{} cancelled for good, {} retried, {} waits; \
         {} model calls, {} of them repeats; {tool_calls} tool calls, {} of them \
         repeats; {} unknown outcomes",
        outcomes
            .iter()
            .filter(|outcome| outcome.was_aborted())
            .count(),
        outcomes
            .iter()
            .filter(|outcome| outcome.earlier.is_some())
            .count(),
        outcomes
            .iter()
            .flat_map(Outcome::runs)
            .map(|run| run.waits)
            .sum::<usize>(),
        notes.requests.len(),
        notes.requests.len() - steps.len(),
        tool_calls - notes.effects.len(),
        notes.unknown_outcomes,
    )
}

#[test]
fn each_kind_of_violation_is_found() {
    use std::time::Instant;

    use super::records::Effect;

    let began = Instant::now();
    let at = |ms| began + Duration::from_millis(ms);
    let request = |step, ms, stored_by| Request {
        path: "r".to_owned(),
        step,
        process: "w".to_owned(),
        at: at(ms),
        follows: None,
        stored_by,
    };
    let effect = |key: &str| Effect {
        key: key.to_owned(),
        amount: 1,
        at: at(1),
    };
    let call = |tool: &str| (tool.to_owned(), "r".to_owned());
    let notes = Notes {
        requests: vec![
            request(0, 0, Some(at(1))),
            request(0, 2, None),
            request(1, 3, Some(at(5))),
            request(1, 4, Some(at(6))),
        ],
        effects: [
            (call("write"), vec![effect("a"), effect("b")]),
            (call("pay"), vec![effect("c")]),
        ]
        .into(),
        starts: [("r".to_owned(), at(1))].into(),
        freezes: vec![("w".to_owned(), at(0)..at(1))],
        ..Notes::default()
    };
    let events = [
        json!({ "number": 1, "toolStart": { "toolCallId": "c" } }),
        json!({ "number": 3, "taskStart": {} }),
        json!({ "number": 4, "waitStart": {} }),
    ];
    let outcome = Outcome {
        id: "run".to_owned(),
        path: "r".to_owned(),
        job: "work",
        cancelled: false,
        result: json!({ "finishReason": "FINISH_REASON_STOP", "text": "wrong" }),
        seen: vec![1, 2],
        waits: 0,
        earlier: None,
        faults_in_events: check_events(&events),
    };
    let found = violations(&notes, &[outcome]).join("\n");
    for fault in [
        "have a gap",
        "start and end once",
        "no result",
        "task did not end",
        "wait did not end",
        "saw different events",
        "it reports",
        "it ended with",
        "read never ran",
        "stored step 0 again",
        "two replies to step 1",
        "write ran twice",
        "pay ran unapproved",
        "wrong idempotency key",
    ] {
        assert_contains(&found, fault);
    }
}
