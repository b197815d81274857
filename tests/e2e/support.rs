//! What the tests share.

mod chat;
mod extension;
mod files;
pub mod formats;
mod postgres;
mod process;
mod program;
mod relay;
mod scenario;
mod world;

use std::time::Duration;

pub use chat::Reply;
pub use extension::Extension;
pub use files::{base64, inline, pdf, picture};
pub use postgres::{Postgres, PostgresContainer};
pub use process::{Finished, Server, command_under};
pub use program::Program;
pub use relay::{Address, Condition, Line};
pub use scenario::Scenario;
pub use serde_json::{Value, json};
pub use world::{
    Answer, Asked, Gate, Hit, World, call, calls, check_chat, chunk, in_turn, say, steps, task,
    task_with,
};

/// Only a failing test waits this long.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// A number from the environment, by which a test is made longer or repeated.
pub fn setting(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|text| {
        text.parse()
            .unwrap_or_else(|_| panic!("{name} must be a whole number"))
    })
}

/// Polls until there is a value.
pub async fn until<T>(what: &str, mut probe: impl AsyncFnMut() -> Option<T>) -> T {
    let polling = async {
        loop {
            match probe().await {
                Some(value) => return value,
                None => tokio::time::sleep(Duration::from_millis(10)).await,
            }
        }
    };
    tokio::time::timeout(PATIENCE, polling)
        .await
        .unwrap_or_else(|_| panic!("gave up waiting for {what}"))
}

/// One field of each object in a JSON array.
pub fn pluck<'a>(objects: impl IntoIterator<Item = &'a Value>, field: &str) -> Value {
    objects
        .into_iter()
        .map(|object| object[field].clone())
        .collect()
}

/// The items of a JSON array. Proto3 JSON leaves an empty one out.
pub fn items(array: &Value) -> &[Value] {
    array.as_array().map_or(&[], Vec::as_slice)
}

#[track_caller]
pub fn text(value: &Value) -> &str {
    value
        .as_str()
        .unwrap_or_else(|| panic!("not text: {value}"))
}

#[track_caller]
pub fn assert_contains(text: impl ToString, piece: &str) {
    let text = text.to_string();
    assert!(
        text.contains(piece),
        "{piece:?} is not in {:?}",
        &text[..text.floor_char_boundary(3000)]
    );
}

/// An address that refuses connections for as long as the socket is kept.
pub fn refusing_address() -> (tokio::net::TcpSocket, String) {
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let address = socket.local_addr().unwrap().to_string();
    (socket, address)
}
