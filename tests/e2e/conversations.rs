//! Random conversations with strict stand-ins for all three formats.
//!
//! Whatever has happened in a session, every request is valid, and a plain message is answered.
//! `RETINUE_CONVERSATION_SEEDS` sets their number, and `RETINUE_CONVERSATION_SEED` repeats one.

use std::{
    collections::HashSet,
    sync::{Arc, Mutex},
};

use base64::prelude::{BASE64_STANDARD, Engine};
use fastrand::Rng;

use crate::support::{
    formats::{self, Block},
    *,
};

const TURNS: usize = 14;

/// Each has an agent of its name.
const APIS: [&str; 3] = ["openai-chat", "openai-responses", "anthropic"];
const TRANSFERS: [&str; 3] = [
    "transfer_to_openai-chat",
    "transfer_to_openai-responses",
    "transfer_to_anthropic",
];

/// Every stand-in refuses a request with one of these.
const FORBIDDEN_WORD: &str = "forbidden";
const BROKEN_PICTURE: &[u8] = b"\x89PNG\r\n\x1a\nhalf a file";
const PICTURE: &[u8] = b"\x89PNG\r\n\x1a\nall of a file";

#[derive(Default)]
struct Weather {
    /// `None` while every model simply answers.
    rng: Option<Rng>,
    is_stalling: bool,
}

type SharedWeather = Arc<Mutex<Weather>>;

fn check_strict_chat(hit: &Hit) -> Result<(), String> {
    check_chat(hit)?;
    let calls = items(&hit.body["messages"])
        .iter()
        .flat_map(|message| items(&message["tool_calls"]));
    let is_bad = |id: &&str| id.len() != 9 || !id.bytes().all(|byte| byte.is_ascii_alphanumeric());
    match calls.map(|call| text(&call["id"])).find(is_bad) {
        Some(id) => Err(format!("{id} is not nine letters and digits")),
        None => Ok(()),
    }
}

fn in_chat_format(blocks: &[Block]) -> Answer {
    let delta = |(index, block): (usize, &Block)| match block {
        Block::Thinking(thought) => json!({ "reasoning_content": thought }),
        Block::Text(said) => json!({ "content": said }),
        Block::Call(name, arguments) => {
            let id = format!("{:09}", fastrand::u32(..1_000_000_000));
            let function = call(name, arguments.clone());
            json!({ "tool_calls": [{ "index": index, "id": id, "function": function }] })
        }
        Block::Search | Block::Found => unreachable!("only Messages pauses"),
    };
    let chunks = blocks
        .iter()
        .enumerate()
        .map(|block| chunk(delta(block), None));
    Answer::events(chunks.chain([chunk(json!({}), Some("stop"))]))
}

/// It reports no usage, so that the conversation's size is what is estimated.
fn reply(api: &str, hit: &Hit, blocks: &[Block]) -> Answer {
    let answer = match api {
        "openai-chat" => in_chat_format(blocks),
        "openai-responses" => formats::responses(blocks),
        _ => formats::messages(hit, blocks),
    };
    replacing(answer, &[(r#""usage""#, r#""unused""#.to_owned())])
}

fn replacing(mut answer: Answer, changes: &[(&str, String)]) -> Answer {
    for part in &mut answer.parts {
        for (old, new) in changes {
            *part = part.replace(old, new);
        }
    }
    answer
}

/// The same reply, ended for this reason in whichever format it has.
fn ending_with(answer: Answer, reason: &str) -> Answer {
    let incomplete = format!(r#""incomplete_details":{{"reason":"{reason}"}}"#);
    let changes = [
        (
            r#""finish_reason":"stop""#,
            format!(r#""finish_reason":"{reason}""#),
        ),
        (r#""status":"completed""#, incomplete),
        (
            r#""stop_reason":"#,
            format!(r#""stop_reason":"{reason}","was":"#),
        ),
    ];
    replacing(answer, &changes)
}

fn random_blocks(rng: &mut Rng, api: &str) -> Vec<Block> {
    let is_anthropic = api == "anthropic";
    let mut blocks = Vec::from_iter(is_anthropic.then_some(Block::Found));
    if rng.bool() {
        blocks.push(Block::Thinking("Hm."));
    }
    blocks.extend(
        rng.choice([None, Some(" "), Some("So."), Some("Well.")])
            .unwrap()
            .map(Block::Text),
    );
    for _ in 0..rng.choice([0, 0, 1, 1, 1, 3]).unwrap() {
        let transfer = rng.choice(TRANSFERS).unwrap();
        let name = rng.choice([
            "read", "read", "read", "browse", "made up!", transfer, transfer,
        ]);
        let number = rng.u32(..);
        let arguments = rng.choice([json!({ "n": number }), json!({}), json!("no object")]);
        blocks.push(Block::Call(name.unwrap(), arguments.unwrap()));
    }
    if is_anthropic && rng.u8(..4) == 0 {
        blocks.push(Block::Search);
    }
    blocks
}

fn answer(weather: &mut Weather, api: &str, hit: &Hit) -> Answer {
    let request = hit.body.to_string();
    if request.contains(FORBIDDEN_WORD) {
        return Answer::refusal(400, json!({ "error": { "code": "content_filter" } }));
    }
    if request.contains(&BASE64_STANDARD.encode(BROKEN_PICTURE)) {
        return Answer::refusal(400, "That cannot be read.");
    }
    let Some(rng) = &mut weather.rng else {
        return reply(api, hit, &[Block::Text("Fine.")]);
    };
    let usual = reply(api, hit, &random_blocks(rng, api));
    match rng.u8(..24) {
        0..3 => Answer::refusal(503, "Busy."),
        3 => Answer::refusal(400, "No."),
        4 => Answer::refusal(400, "The prompt is too long."),
        5 => Answer::refusal(413, ""),
        6 => ending_with(usual, "content_filter"),
        7 => ending_with(usual, "max_tokens"),
        8 => ending_with(usual, "out_of_order"),
        9 => {
            weather.is_stalling = true;
            Gate::default().then(usual)
        }
        _ => usual,
    }
}

fn set_up(s: &mut Scenario, weather: &SharedWeather) {
    s.tool_with("read", json!({}), |_| Answer::plain("page ".repeat(400)));
    s.tool_with("browse", json!({}), |_| Answer::plain(FORBIDDEN_WORD));
    s.config["tools"]["browse"]["needs_approval"] = "has(args.n)".into();
    s.set_env("ANTHROPIC_API_KEY", "test-key");
    let checks = [
        check_strict_chat,
        formats::check_responses,
        formats::check_messages,
    ];
    let filters = [
        "remove_tool_calls",
        "last_user_message",
        "remove_tool_calls",
    ];
    for (place, api) in APIS.into_iter().enumerate() {
        let weather = weather.clone();
        let model = move |hit: &Hit| answer(&mut weather.lock().unwrap(), api, hit);
        let url = s.serve_checked(api, checks[place], model);
        s.config["providers"][api] = json!({ "api": api, "base_url": url, "max_retries": 0 });
        let next = APIS[(place + 1) % 3];
        let other = APIS[(place + 2) % 3];
        s.config["agents"][api] = json!({
            "model": format!("{api}/first"),
            "fallback_models": [format!("{next}/first"), format!("{api}/second")],
            "description": "Talks",
            "entry": true,
            "tools": ["read", "browse"],
            "handoffs": [next, { "agent": other, "input_filter": filters[place] }],
            "context_window": 2500,
            "max_steps": 4,
        });
    }
}

fn random_message(rng: &mut Rng) -> Value {
    let picture =
        |data| json!([{ "data": BASE64_STANDARD.encode(data), "mediaType": "image/png" }]);
    match rng.u8(..10) {
        0 => json!({ "input": FORBIDDEN_WORD }),
        1 => json!({ "input": "This?", "images": picture(BROKEN_PICTURE) }),
        2 => json!({ "input": "And this?", "images": picture(PICTURE) }),
        3..6 => json!({ "input": "word ".repeat(500) }),
        _ => json!({ "input": "Go on." }),
    }
}

/// A run that stalls or pauses is cancelled.
async fn take_turn(s: &mut Scenario, weather: &SharedWeather, start: Value) -> Value {
    let run = s.rpc("RunService/StartRun", start).await["run"].take();
    let id = text(&run["id"]);
    until("the run to end", async || {
        let run = s.get_run(id).await;
        let is_stalling = std::mem::take(&mut weather.lock().unwrap().is_stalling);
        if is_stalling || run["state"] == "RUN_STATE_PAUSED" {
            s.rpc("RunService/CancelRun", json!({ "runId": id })).await;
        }
        (run["state"] == "RUN_STATE_DONE").then_some(run)
    })
    .await
}

#[tokio::test]
async fn no_history_makes_a_request_invalid_or_ends_a_session() {
    let mut s = Scenario::embedded().await;
    let weather = SharedWeather::default();
    set_up(&mut s, &weather);
    let seeds = match setting("RETINUE_CONVERSATION_SEED") {
        Some(seed) => seed..seed + 1,
        None => 0..setting("RETINUE_CONVERSATION_SEEDS").unwrap_or(9),
    };
    let mut asked = HashSet::new();
    for seed in seeds {
        let mut rng = Rng::with_seed(seed);
        let agent = APIS[seed as usize % 3];
        for turn in 1..=TURNS {
            let is_calm = turn == TURNS || rng.u8(..5) == 0;
            let mut start = if is_calm {
                json!({ "input": "Hello?" })
            } else {
                random_message(&mut rng)
            };
            start["agent"] = agent.into();
            start["sessionId"] = format!("s{seed}").into();
            weather.lock().unwrap().rng = (!is_calm).then(|| rng.fork());
            let run = take_turn(&mut s, &weather, start).await;
            assert_eq!(s.faults(), [""; 0], "seed {seed}, turn {turn}");
            assert!(
                !is_calm || run["text"] == "Fine.",
                "seed {seed}, turn {turn}: {run}"
            );
        }
        asked.extend(APIS.into_iter().filter(|api| !s.hits(api).is_empty()));
        s.forget_hits();
    }
    assert_eq!(asked.len(), APIS.len());
}
