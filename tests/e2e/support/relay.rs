//! The network between a process and its peers, which can be cut or made to lose replies.

use std::{
    io,
    sync::{Arc, Mutex},
};

use futures::FutureExt;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{
        TcpListener, TcpStream,
        tcp::{OwnedReadHalf, OwnedWriteHalf},
    },
    sync::watch,
};

/// Where a process listens now.
pub type Address = Arc<Mutex<String>>;

#[derive(Clone, Copy, PartialEq)]
pub enum Condition {
    Open,
    /// Nothing passes, and nothing says so.
    Cut,
    /// Requests pass, and replies are held back.
    Deaf,
}

/// All of one process's outgoing connections.
#[derive(Clone)]
pub struct Line(watch::Sender<State>);

#[derive(Clone, Copy)]
struct State {
    condition: Condition,
    resets: u64,
    failovers: u64,
}

impl Line {
    pub fn new() -> Self {
        Self(watch::Sender::new(State {
            condition: Condition::Open,
            resets: 0,
            failovers: 0,
        }))
    }

    pub fn set(&self, condition: Condition) {
        self.0.send_modify(|state| state.condition = condition);
    }

    /// The connections that are open stay so and never answer again. New ones work.
    pub fn fail_over(&self) {
        self.0.send_modify(|state| state.failovers += 1);
    }

    /// Delivers the replies that were held back, and holds back any that follow.
    pub async fn release_replies(&self) {
        self.set(Condition::Open);
        tokio::task::yield_now().await;
        self.set(Condition::Deaf);
    }

    /// Closes every connection, and so loses whatever was held back.
    pub fn reset(&self) {
        self.0.send_modify(|state| {
            state.condition = Condition::Open;
            state.resets += 1;
        });
    }

    /// Returns an address that leads to `target` over this line, wherever that moves.
    pub async fn to(&self, target: &Address) -> String {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap().to_string();
        self.serve(listener, target);
        address
    }

    /// The same for the connections that a listener takes.
    pub fn serve(&self, listener: TcpListener, target: &Address) -> tokio::task::JoinHandle<()> {
        let line = self.clone();
        let target = target.clone();
        tokio::spawn(async move {
            while let Ok((near, _)) = listener.accept().await {
                let target = target.lock().unwrap().clone();
                tokio::spawn(line.clone().carry(near, target));
            }
        })
    }

    async fn carry(self, near: TcpStream, target: String) -> io::Result<()> {
        let State {
            resets, failovers, ..
        } = *self.0.borrow();
        let far = TcpStream::connect(target).await?;
        near.set_nodelay(true)?;
        far.set_nodelay(true)?;
        let (requests, to_near) = near.into_split();
        let (replies, to_far) = far.into_split();
        let mut state = self.0.subscribe();
        let passes_requests =
            |state: &State| state.failovers == failovers && state.condition != Condition::Cut;
        let passes_replies =
            |state: &State| state.failovers == failovers && state.condition == Condition::Open;
        tokio::select! {
            biased;
            _ = state.wait_for(|state| state.resets != resets).map(drop) => Ok(()),
            ended = self.pump(requests, to_far, passes_requests) => ended,
            ended = self.pump(replies, to_near, passes_replies) => ended,
        }
    }

    async fn pump(
        &self,
        mut from: OwnedReadHalf,
        mut to: OwnedWriteHalf,
        passes: impl Fn(&State) -> bool,
    ) -> io::Result<()> {
        let mut state = self.0.subscribe();
        let mut buffer = vec![0; 16 << 10];
        loop {
            let size = from.read(&mut buffer).await?;
            state.wait_for(&passes).map(drop).await;
            if size == 0 {
                return Ok(());
            }
            to.write_all(&buffer[..size]).await?;
        }
    }
}
