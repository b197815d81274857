//! The stand-in model, tool and trace collector. A message is the model's orders, as words of
//! `key=number`.
//!
//! | Key | The model |
//! | --- | --- |
//! | `fan` | Delegates to that many sub-agents, in the background with `background=1` |
//! | `steps` | Calls a tool that many times in turn, for `bytes` each; with `gated=1` it needs approval |
//! | `handoff` | Transfers first |
//! | `tokens` | Streams that many, at 50 a second, each the time at which it was sent |
//! | `delay`, `child_delay` | Takes that many milliseconds for each call, or for each of a sub-agent |

use std::{
    borrow::Cow,
    convert::Infallible,
    sync::{
        LazyLock,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, Instant},
};

use anyhow::Result;
use axum::{
    Json, Router,
    body::{Body, Bytes},
    extract::DefaultBodyLimit,
    response::IntoResponse,
    routing::post,
    serve::ListenerExt,
};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::{sleep, sleep_until};

static CALLS: AtomicU64 = AtomicU64::new(0);
static TRACE_BYTES: AtomicU64 = AtomicU64::new(0);
static TOOL_CALLED_AT: AtomicU64 = AtomicU64::new(0);

/// Microseconds on a clock that the stand-ins and the clients share.
pub fn clock() -> u64 {
    static BEGAN: LazyLock<Instant> = LazyLock::new(Instant::now);
    BEGAN.elapsed().as_micros() as u64
}

pub struct Model {
    pub url: String,
}

impl Model {
    /// It gets a thread of its own, so that a busy client does not delay it.
    pub fn start() -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        let listener = {
            let _inside = runtime.enter();
            let socket = tokio::net::TcpSocket::new_v4()?;
            socket.bind(([127, 0, 0, 1], 0).into())?;
            socket.listen(8192)?
        };
        let url = format!("http://{}", listener.local_addr()?);
        let collect = async |spans: Bytes| {
            TRACE_BYTES.fetch_add(spans.len() as u64, Ordering::Relaxed);
        };
        let router = Router::new()
            .route("/chat/completions", post(complete))
            .route("/tool", post(tool))
            .route("/v1/traces", post(collect));
        let serve = axum::serve(
            listener.tap_io(|socket| drop(socket.set_nodelay(true))),
            router.layer(DefaultBodyLimit::disable()),
        );
        std::thread::spawn(move || runtime.block_on(serve.into_future()));
        Ok(Self { url })
    }

    pub fn config(&self) -> Value {
        let tool = |gate| {
            json!({
                "http": { "url": format!("{}/tool", self.url) },
                "needs_approval": gate,
            })
        };
        let agent = |name| {
            json!({
                "model": "standin/m",
                "description": name,
                "context_window": 100_000_000,
            })
        };
        let mut agents =
            json!({ "lead": agent("Leads"), "helper": agent("Helps"), "desk": agent("Answers") });
        for (key, value) in [
            ("subagents", json!(["helper"])),
            ("handoffs", json!(["desk"])),
            ("tools", json!(["fetch", "pay"])),
            ("max_steps", json!(10_000)),
        ] {
            agents["lead"][key] = value;
        }
        let providers = json!({ "standin": { "api": "openai-chat", "base_url": self.url } });
        json!({
            "providers": providers,
            "tools": { "fetch": tool("never"), "pay": tool("always") },
            "agents": agents,
        })
    }

    pub fn calls(&self) -> u64 {
        CALLS.load(Ordering::Relaxed)
    }

    pub fn trace_bytes(&self) -> u64 {
        TRACE_BYTES.load(Ordering::Relaxed)
    }

    pub fn tool_called_at(&self) -> u64 {
        TOOL_CALLED_AT.load(Ordering::Relaxed)
    }
}

fn order(input: &str, key: &str) -> u64 {
    let mut words = input
        .split(' ')
        .take(8)
        .filter_map(|word| word.split_once('='));
    words
        .find(|(name, _)| *name == key)
        .and_then(|(_, number)| number.parse().ok())
        .unwrap_or(0)
}

/// The start of the only answer that shows that all the work was done.
pub fn right_answer(input: &str) -> String {
    format!(
        "{} results.",
        order(input, "fan") + order(input, "steps") + order(input, "handoff")
    )
}

/// Text that no database can shrink much.
pub fn filler(bytes: u64) -> String {
    (0..bytes).map(|_| fastrand::alphanumeric()).collect()
}

async fn tool(Json(arguments): Json<Value>) -> String {
    TOOL_CALLED_AT.store(clock(), Ordering::Relaxed);
    format!(
        "fetched {}",
        filler(arguments["bytes"].as_u64().unwrap_or(0))
    )
}

#[derive(Deserialize)]
struct Request<'a> {
    #[serde(borrow)]
    messages: Vec<Message<'a>>,
}

#[derive(Deserialize)]
struct Message<'a> {
    role: &'a str,
    #[serde(borrow)]
    content: Option<Cow<'a, str>>,
}

async fn complete(body: Bytes) -> impl IntoResponse {
    CALLS.fetch_add(1, Ordering::Relaxed);
    let messages = serde_json::from_slice::<Request<'_>>(&body)
        .map(|request| request.messages)
        .unwrap_or_default();
    let turn = &messages[messages
        .iter()
        .rposition(|message| message.role == "user")
        .unwrap_or(0)..];
    let input = turn
        .first()
        .and_then(|message| message.content.as_deref())
        .unwrap_or_default();
    let delay = order(input, "delay");
    let tokens = order(input, "tokens");
    let event = |delta: Value| {
        format!(
            "data: {}\n\n",
            json!({ "choices": [{ "index": 0, "delta": delta }] })
        )
    };
    let end = json!({
        "choices": [{ "delta": {}, "finish_reason": "stop" }],
        "usage": { "prompt_tokens": 50, "completion_tokens": 50 },
    });
    let reply = event(decide(input, turn));
    let end = format!("data: {end}\n\ndata: [DONE]\n\n");
    if delay > 0 {
        sleep(Duration::from_millis(delay)).await;
    }
    let paced = |reply, end| {
        async_stream::stream! {
            yield Ok::<_, Infallible>(reply);
            let first = tokio::time::Instant::now() + Duration::from_micros(fastrand::u64(1_000_000..2_000_000));
            for number in 0..tokens {
                sleep_until(first + Duration::from_millis(20 * number)).await;
                yield Ok(event(json!({ "content": format!(" {}", clock()) })));
            }
            sleep(Duration::from_secs(1)).await;
            yield Ok(end);
        }
    };
    let body = if tokens == 0 {
        Body::from(reply + &end)
    } else {
        Body::from_stream(paced(reply, end))
    };
    ([("content-type", "text/event-stream")], body)
}

fn decide(input: &str, turn: &[Message<'_>]) -> Value {
    let order = |key| order(input, key);
    let step = turn
        .iter()
        .filter(|message| message.role == "assistant")
        .count() as u64;
    let calls = |name: &str, count: u64, arguments: Value| {
        let function = json!({ "name": name, "arguments": arguments.to_string() });
        let call = |index| {
            json!({
                "index": index,
                "id": format!("p{}", fastrand::u64(..)),
                "function": function,
            })
        };
        json!({ "tool_calls": (0..count).map(call).collect::<Value>() })
    };
    if step == 0 && order("handoff") > 0 {
        calls("transfer_to_desk", 1, json!({}))
    } else if step == 0 && order("fan") > 0 {
        let prompt = format!("delay={}", order("delay") + order("child_delay"));
        let task = json!({
            "agent": "helper",
            "description": "A part",
            "prompt": prompt,
            "background": order("background") > 0,
        });
        calls("task", order("fan"), task)
    } else if step == 1 && order("background") > 0 {
        calls(
            "agent_await",
            1,
            json!({
                "taskIds": (1..=order("fan")).map(|number| format!("task_{number}")).collect::<Value>(),
            }),
        )
    } else if step < order("steps") {
        calls(
            if order("gated") > 0 { "pay" } else { "fetch" },
            1,
            json!({ "bytes": order("bytes") }),
        )
    } else {
        let results = turn
            .iter()
            .filter(|message| message.role == "tool")
            .filter_map(|message| message.content.as_deref());
        let count = |result: &str| {
            ["0 results.", "fetched ", "transferred_to"]
                .iter()
                .map(|sign| result.matches(sign).count())
                .sum::<usize>()
        };
        json!({
            "content": format!("{} results. {}", results.map(count).sum::<usize>(), "So it stands. ".repeat(14)),
        })
    }
}
