//! Other people's servers, which a test starts on loopback.

use std::{
    net::TcpListener,
    process::{Child, Command, Stdio},
};

use super::until;

/// Killed when it is dropped.
pub struct Program {
    child: Child,
    pub port: u16,
}

impl Program {
    /// `command` is given a free port to listen on.
    pub async fn start(command: impl FnOnce(u16) -> Command) -> Self {
        let port = TcpListener::bind("127.0.0.1:0")
            .unwrap()
            .local_addr()
            .unwrap()
            .port();
        let mut command = command(port);
        let name = command.get_program().display().to_string();
        let child = command.stdin(Stdio::null()).stderr(Stdio::null()).spawn();
        let program = Self {
            child: child.unwrap_or_else(|error| panic!("cannot start {name}: {error}")),
            port,
        };
        until(&name, async || {
            tokio::net::TcpStream::connect(("127.0.0.1", port))
                .await
                .ok()
        })
        .await;
        program
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
    }
}
