//! Everything outside the product: models, tools, remote agents, webhooks and a trace collector, on
//! one port.

use std::{
    collections::{HashMap, HashSet},
    convert::Infallible,
    sync::{Arc, Mutex},
    time::Duration,
};

use axum::{
    Router,
    body::{Body, Bytes},
    extract::State,
    http::{HeaderMap, Uri},
    response::Response,
    serve::ListenerExt,
};
use futures::{StreamExt, stream};
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use super::{items, pluck, until};

/// What a request has for the assistant where the user speaks again without an answer.
const NO_ANSWER: &str = "[No answer was given here.]";

/// Holds answers back until it is opened.
#[derive(Clone, Default)]
pub struct Gate(CancellationToken);

impl Gate {
    pub fn open(&self) {
        self.0.cancel();
    }

    pub fn then(&self, answer: Answer) -> Answer {
        Answer {
            held_by: Some(self.clone()),
            ..answer
        }
    }
}

/// A response, which may stop part-way until a gate opens.
#[derive(Clone, Default)]
pub struct Answer {
    pub status: Option<u16>,
    pub headers: Vec<(&'static str, &'static str)>,
    pub parts: Vec<String>,
    pub held_by: Option<Gate>,
    /// How many parts go out before the gate holds the rest.
    pub held_after: usize,
    /// Whether the parts repeat without end.
    pub endless: bool,
    /// The wait before each part.
    pub pace: Duration,
}

impl Answer {
    pub fn plain(body: impl ToString) -> Self {
        Self {
            parts: vec![body.to_string()],
            ..Self::default()
        }
    }

    pub fn refusal(status: u16, body: impl ToString) -> Self {
        Self {
            status: Some(status),
            headers: vec![("retry-after", "0")],
            ..Self::plain(body)
        }
    }

    pub fn events(events: impl IntoIterator<Item = Value>) -> Self {
        let frame = |event: Value| {
            format!(
                "data: {}\n\n",
                event
                    .as_str()
                    .map_or_else(|| event.to_string(), str::to_owned)
            )
        };
        let headers = vec![("content-type", "text/event-stream")];
        Self {
            headers,
            parts: events.into_iter().map(frame).collect(),
            ..Self::default()
        }
    }

    fn completion(deltas: impl IntoIterator<Item = Value>, finish: &str) -> Self {
        let usage =
            json!({ "choices": [], "usage": { "prompt_tokens": 10, "completion_tokens": 5 } });
        Self::events(deltas.into_iter().map(|delta| chunk(delta, None)).chain([
            chunk(json!({}), Some(finish)),
            usage,
            json!("[DONE]"),
        ]))
    }
}

pub fn chunk(delta: Value, finish: Option<&str>) -> Value {
    json!({ "choices": [{ "index": 0, "delta": delta, "finish_reason": finish }] })
}

/// A model's answer, in two deltas, for 10 tokens in and 5 out.
pub fn say(text: impl AsRef<str>) -> Answer {
    let text = text.as_ref();
    let (head, tail) = text.split_at(text.floor_char_boundary(text.len() / 2));
    Answer::completion(
        [json!({ "content": head }), json!({ "content": tail })],
        "stop",
    )
}

/// A model's reply that asks for calls.
pub fn calls(wanted: impl IntoIterator<Item = Value>) -> Answer {
    let delta = |(index, function)| {
        json!({
            "tool_calls": [
                { "index": index, "id": format!("p{}", fastrand::u64(..)), "function": function },
            ],
        })
    };
    Answer::completion(wanted.into_iter().enumerate().map(delta), "tool_calls")
}

pub fn call(name: &str, arguments: Value) -> Value {
    json!({ "name": name, "arguments": arguments.to_string() })
}

pub fn task(agent: &str, prompt: &str) -> Value {
    task_with(agent, prompt, json!({}))
}

pub fn task_with(agent: &str, prompt: &str, mut more: Value) -> Value {
    more["agent"] = agent.into();
    more["prompt"] = prompt.into();
    more["description"] = "a small task".into();
    call("task", more)
}

/// A model that gives its nth answer at the nth step of a turn, and repeats the last.
pub fn steps<const N: usize>(answers: [Answer; N]) -> impl Fn(&Asked) -> Answer {
    move |asked| answers[asked.step.min(N - 1)].clone()
}

/// A model that gives its nth answer to its nth request, and repeats the last.
pub fn in_turn<const N: usize>(answers: [Answer; N]) -> impl Fn(&Asked) -> Answer {
    let requests = std::sync::atomic::AtomicUsize::new(0);
    move |_| {
        let request = requests.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
        answers[request.min(N - 1)].clone()
    }
}

/// A request to a path that a test serves.
#[derive(Clone, Debug, Default)]
pub struct Hit {
    pub path: String,
    pub headers: HeaderMap,
    pub bytes: Bytes,
    pub body: Value,
    /// Cancelled once the response has ended or its client has gone.
    pub over: CancellationToken,
}

impl Hit {
    pub fn header(&self, name: &str) -> &str {
        self.headers
            .get(name)
            .map_or("", |value| value.to_str().unwrap())
    }
}

/// A Chat Completions request.
#[derive(Clone, Debug)]
pub struct Asked {
    pub hit: Hit,
    pub system: String,
    pub messages: Vec<Value>,
    pub tools: Vec<String>,
    pub users: Vec<String>,
    /// Assistant messages since the last user message.
    pub step: usize,
    /// The tool results since the last assistant message.
    pub results: Vec<String>,
}

impl Asked {
    fn read(hit: &Hit) -> Self {
        let (system, messages): (Vec<_>, Vec<_>) = items(&hit.body["messages"])
            .iter()
            .cloned()
            .partition(|message| message["role"] == "system");
        let contents = |messages: &[Value], role: &str| -> Vec<String> {
            let wanted = messages.iter().filter(|message| message["role"] == role);
            wanted
                .map(|message| message["content"].as_str().unwrap_or_default().to_owned())
                .collect()
        };
        let since = |role: &str| {
            &messages[messages
                .iter()
                .rposition(|message| message["role"] == role && message["content"] != NO_ANSWER)
                .unwrap_or_default()..]
        };
        Self {
            system: contents(&system, "system").concat(),
            tools: items(&hit.body["tools"])
                .iter()
                .map(|tool| tool["function"]["name"].as_str().unwrap().to_owned())
                .collect(),
            users: contents(&messages, "user"),
            step: contents(since("user"), "assistant").len(),
            results: contents(since("assistant"), "tool"),
            messages,
            hit: hit.clone(),
        }
    }

    pub fn input(&self) -> &str {
        self.users.last().unwrap()
    }

    #[track_caller]
    pub fn result(&self, index: usize) -> Value {
        serde_json::from_str(&self.results[index])
            .unwrap_or_else(|_| panic!("not JSON: {}", self.results[index]))
    }

    /// What the real API would refuse the request for.
    fn fault(&self) -> Option<String> {
        let mut unanswered = Vec::new();
        let mut ids = HashSet::new();
        for message in &self.messages {
            if message["role"] == "tool" {
                if unanswered.pop() != Some(&message["tool_call_id"]) {
                    return Some(format!("a result without its call: {message}"));
                }
                continue;
            }
            if !unanswered.is_empty()
                || (message["content"].is_null() && message["tool_calls"].is_null())
            {
                return Some(format!("out of place or empty: {message}"));
            }
            for call in items(&message["tool_calls"]).iter().rev() {
                let id = call["id"].as_str().unwrap_or_default();
                let name = call["function"]["name"].as_str().unwrap_or_default();
                let arguments = serde_json::from_str::<Value>(
                    call["function"]["arguments"].as_str().unwrap_or_default(),
                );
                let named = (1..=64).contains(&name.len()) && retinue_proto::ids::is_valid(name);
                if !(1..=40).contains(&id.len())
                    || !ids.insert(id)
                    || !named
                    || !arguments.is_ok_and(|value| value.is_object())
                {
                    return Some(format!("a malformed call: {call}"));
                }
                unanswered.push(&call["id"]);
            }
        }
        if !unanswered.is_empty() {
            return Some("calls without results".to_owned());
        }
        self.fault_in_roles()
    }

    /// The strictest chat templates skip calls and their results, and want the rest in turn.
    fn fault_in_roles(&self) -> Option<String> {
        let is_speech =
            |message: &&Value| message["role"] != "tool" && message["tool_calls"].is_null();
        let roles = pluck(self.messages.iter().filter(is_speech), "role");
        let mut in_turn = items(&roles)
            .iter()
            .zip(["user", "assistant"].iter().cycle());
        if !in_turn.all(|(role, expected)| role == expected) {
            return Some(format!("roles out of turn: {roles}"));
        }
        let last = self.messages.last()?;
        (last["role"] == "assistant").then(|| "a prefill".to_owned())
    }
}

pub fn check_chat(hit: &Hit) -> Result<(), String> {
    Asked::read(hit).fault().map_or(Ok(()), Err)
}

type Handler = Arc<dyn Fn(&Hit) -> Answer + Send + Sync>;

#[derive(Default)]
struct Routes {
    handlers: HashMap<String, Handler>,
    hits: HashMap<String, Vec<Hit>>,
}

/// Serves `/<name>/…` for each name that a test gives a handler.
#[derive(Clone)]
pub struct World {
    pub url: String,
    routes: Arc<Mutex<Routes>>,
    faults: Arc<Mutex<Vec<String>>>,
}

impl World {
    pub async fn start() -> Self {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let world = Self {
            url: format!("http://{}", listener.local_addr().unwrap()),
            routes: Arc::default(),
            faults: Arc::default(),
        };
        let router = Router::new()
            .fallback(respond)
            .layer(axum::extract::DefaultBodyLimit::disable())
            .with_state(world.clone());
        tokio::spawn(
            axum::serve(
                listener.tap_io(|socket| socket.set_nodelay(true).unwrap()),
                router,
            )
            .into_future(),
        );
        world
    }

    pub fn address(&self) -> super::Address {
        super::Address::new(self.url.replace("http://", "").into())
    }

    /// Returns the URL.
    pub fn serve(
        &self,
        name: &str,
        handler: impl Fn(&Hit) -> Answer + Send + Sync + 'static,
    ) -> String {
        self.routes
            .lock()
            .unwrap()
            .handlers
            .insert(name.to_owned(), Arc::new(handler));
        format!("{}/{name}", self.url)
    }

    /// Returns the provider's base URL.
    pub fn serve_model(
        &self,
        name: &str,
        model: impl Fn(&Asked) -> Answer + Send + Sync + 'static,
    ) -> String {
        self.serve_checked(&format!("model-{name}"), check_chat, move |hit| {
            model(&Asked::read(hit))
        })
    }

    /// Refuses a request that fails `check`, which also fails the test.
    pub fn serve_checked(
        &self,
        name: &str,
        check: fn(&Hit) -> Result<(), String>,
        handler: impl Fn(&Hit) -> Answer + Send + Sync + 'static,
    ) -> String {
        let faults = self.faults.clone();
        self.serve(name, move |hit| match check(hit) {
            Ok(()) => handler(hit),
            Err(fault) => {
                faults.lock().unwrap().push(fault.clone());
                Answer::refusal(400, fault)
            }
        })
    }

    pub fn hits(&self, name: &str) -> Vec<Hit> {
        self.routes
            .lock()
            .unwrap()
            .hits
            .get(name)
            .cloned()
            .unwrap_or_default()
    }

    /// Keeps a long test's memory flat.
    pub fn forget_hits(&self) {
        self.routes.lock().unwrap().hits.clear();
    }

    pub fn asked(&self, agent: &str) -> Vec<Asked> {
        self.hits(&format!("model-{agent}"))
            .iter()
            .map(Asked::read)
            .collect()
    }

    pub async fn until_hit(&self, name: &str, times: usize) -> Vec<Hit> {
        until(&format!("{times} request(s) to {name}"), async || {
            Some(self.hits(name)).filter(|hits| hits.len() >= times)
        })
        .await
    }

    pub async fn until_asked(&self, agent: &str, times: usize) -> Vec<Hit> {
        self.until_hit(&format!("model-{agent}"), times).await
    }

    pub fn faults(&self) -> Vec<String> {
        self.faults.lock().unwrap().clone()
    }
}

async fn respond(
    State(world): State<World>,
    uri: Uri,
    headers: HeaderMap,
    bytes: Bytes,
) -> Response {
    let (name, path) = uri.path()[1..]
        .split_once('/')
        .unwrap_or((&uri.path()[1..], ""));
    let body = serde_json::from_slice(&bytes).unwrap_or_default();
    let hit = Hit {
        path: format!("/{path}"),
        headers,
        bytes,
        body,
        over: CancellationToken::new(),
    };
    let handler = {
        let mut routes = world.routes.lock().unwrap();
        routes
            .hits
            .entry(name.to_owned())
            .or_default()
            .push(hit.clone());
        routes.handlers[name].clone()
    };
    let Answer {
        status,
        headers,
        parts,
        held_by,
        held_after,
        endless,
        pace,
    } = handler(&hit);
    let open = Arc::new(hit.over.drop_guard());
    let count = if endless { usize::MAX } else { parts.len() };
    let body = stream::iter(parts.into_iter().cycle().take(count).enumerate()).then(
        move |(index, part)| {
            let gate = held_by.clone().filter(|_| index == held_after);
            let _open = open.clone();
            async move {
                futures::future::OptionFuture::from(gate.map(|gate| gate.0.cancelled_owned()))
                    .await;
                if !pace.is_zero() {
                    tokio::time::sleep(pace).await;
                }
                Ok::<_, Infallible>(part)
            }
        },
    );
    let response = headers
        .into_iter()
        .fold(Response::builder(), |response, (name, value)| {
            response.header(name, value)
        });
    response
        .status(status.unwrap_or(200))
        .body(Body::from_stream(body))
        .unwrap()
}
