//! How the provider and the tool server misbehave.

use std::{
    net::SocketAddr,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use tokio::{net::TcpSocket, task::JoinHandle, time::sleep};

use crate::support::{Address, Answer, Line, chunk, json};

/// What a rate limit lets through.
const REQUESTS_A_SECOND: u32 = 30;

#[derive(Clone, Default)]
pub struct Provider(Arc<Mutex<ProviderState>>);

#[derive(Default)]
struct ProviderState {
    down_until: Option<Instant>,
    limited_until: Option<Instant>,
    /// When the limit's current second began, and the requests since.
    window: Option<(Instant, u32)>,
}

/// Leads to the stand-in tools, and refuses connections while it is down.
pub struct ToolServer {
    pub address: SocketAddr,
    /// Keeps the port.
    _socket: TcpSocket,
    target: Address,
    line: Line,
    accepting: tokio::sync::Mutex<JoinHandle<()>>,
}

impl Provider {
    pub async fn be_down(&self, time: Duration) {
        let until = Some(Instant::now() + time).max(self.0.lock().unwrap().down_until);
        self.0.lock().unwrap().down_until = until;
        sleep(time).await;
    }

    pub async fn limit_rate(&self, time: Duration) {
        self.0.lock().unwrap().limited_until = Some(Instant::now() + time);
        sleep(time).await;
    }

    /// What a request gets in place of a reply, if anything.
    pub fn refusal(&self) -> Option<Answer> {
        let now = Instant::now();
        let mut state = self.0.lock().unwrap();
        if state.down_until > Some(now) {
            let cut_short = Answer::events([chunk(json!({ "content": "void" }), None)]);
            let unavailable = Answer {
                headers: Vec::new(),
                ..Answer::refusal(503, "down")
            };
            return Some(if fastrand::u8(..4) == 0 {
                cut_short
            } else {
                unavailable
            });
        }
        if state.limited_until <= Some(now) {
            return None;
        }
        state
            .window
            .take_if(|(began, _)| now - *began > Duration::from_secs(1));
        let (_, requests) = state.window.get_or_insert((now, 0));
        *requests += 1;
        let throttled = Answer {
            headers: vec![("retry-after", "1")],
            ..Answer::refusal(429, "slow down")
        };
        (*requests > REQUESTS_A_SECOND).then_some(throttled)
    }
}

impl ToolServer {
    pub fn start(target: Address) -> Self {
        let socket = bind(([127, 0, 0, 1], 0).into());
        let address = socket.local_addr().unwrap();
        let line = Line::new();
        let accepting = line
            .serve(bind(address).listen(1024).unwrap(), &target)
            .into();
        Self {
            address,
            _socket: socket,
            target,
            line,
            accepting,
        }
    }

    /// Breaks the calls that are under way.
    pub async fn restart(&self, downtime: Duration) {
        let mut accepting = self.accepting.lock().await;
        accepting.abort();
        self.line.reset();
        sleep(downtime).await;
        *accepting = self
            .line
            .serve(bind(self.address).listen(1024).unwrap(), &self.target);
    }
}

fn bind(address: SocketAddr) -> TcpSocket {
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_reuseport(true).unwrap();
    socket.bind(address).unwrap();
    socket
}

/// Both, for faults to act on.
pub struct Outside {
    pub provider: Provider,
    pub tool_server: ToolServer,
}
