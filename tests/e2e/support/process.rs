//! Running the binary.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
};

use rustix::process::{Pid, Signal, kill_process};
use tokio::io::AsyncWriteExt;

use super::{PATIENCE, until};

/// The binary, in `folder`, with none of the settings of whoever runs the tests.
pub fn command(folder: &Path, env: &[(String, String)]) -> Command {
    command_under(&[], folder, env)
}

/// The same, run by the program and arguments in `launcher`. An absolute path in `RETINUE_BIN`
/// names another build.
pub fn command_under(launcher: &[String], folder: &Path, env: &[(String, String)]) -> Command {
    let binary = std::env::var("RETINUE_BIN").unwrap_or(env!("CARGO_BIN_EXE_retinue").to_owned());
    let mut words = launcher.iter().chain([&binary]);
    let mut command = Command::new(words.next().unwrap());
    command.args(words);
    command
        .current_dir(folder)
        .env_clear()
        .env("PATH", std::env::var_os("PATH").unwrap())
        .envs(env.iter().cloned());
    command
}

/// A `retinue serve`, killed when it is dropped.
pub struct Server {
    pub role: String,
    pub address: String,
    url: String,
    child: Child,
    log: PathBuf,
}

impl Server {
    pub async fn start(command: Command, role: &str, log: PathBuf) -> Self {
        Self::try_start(command, role, log)
            .await
            .unwrap_or_else(|log| panic!("the server exited: {log}"))
    }

    /// The error is the log of a server that exited.
    pub async fn try_start(mut command: Command, role: &str, log: PathBuf) -> Result<Self, String> {
        let child = command
            .stdin(Stdio::null())
            .stderr(File::create(&log).unwrap())
            .spawn()
            .unwrap();
        let mut server = Self {
            role: role.to_owned(),
            address: String::new(),
            url: String::new(),
            child,
            log,
        };
        server.url = until("a server to listen", async || {
            match server.child.try_wait().unwrap() {
                Some(_) => Some(Err(server.log())),
                None => Some(Ok(server
                    .log()
                    .split_once("listening on ")?
                    .1
                    .split_once(['\n', '"'])?
                    .0
                    .to_owned())),
            }
        })
        .await?;
        server.address = server.url.split_once("://").unwrap().1.to_owned();
        Ok(server)
    }

    pub fn url(&self) -> String {
        self.url.clone()
    }

    pub fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap_or_default()
    }

    /// The most memory that it has held at once. Linux only.
    pub fn peak_mib(&self) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.child.id())).unwrap();
        status
            .split_once("VmHWM:")
            .unwrap()
            .1
            .split_whitespace()
            .next()
            .unwrap()
            .parse::<u64>()
            .unwrap()
            >> 10
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Waits for it to exit, and says whether it did so cleanly.
    pub async fn exits_cleanly(&mut self) -> bool {
        until("a server to exit", async || self.child.try_wait().unwrap())
            .await
            .success()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
        if std::thread::panicking() {
            eprintln!("--- {} ---\n{}", self.role, self.log());
        } else {
            assert!(!self.log().contains("panicked"), "{}", self.log());
        }
    }
}

/// A command that ran to its end.
#[derive(Debug)]
pub struct Finished {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Finished {
    pub fn spawn(command: Command) -> tokio::process::Child {
        let mut command = tokio::process::Command::from(command);
        command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .unwrap()
    }

    pub async fn wait(mut child: tokio::process::Child, stdin: &str) -> Self {
        child
            .stdin
            .take()
            .unwrap()
            .write_all(stdin.as_bytes())
            .await
            .ok();
        let output = tokio::time::timeout(PATIENCE, child.wait_with_output())
            .await
            .expect("the command ends")
            .unwrap();
        let [stdout, stderr] =
            [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        assert!(!stderr.contains("panicked"), "{stderr}");
        Self {
            code: output.status.code().expect("no signal killed it"),
            stdout,
            stderr,
        }
    }

    /// It failed, and said only this.
    #[track_caller]
    pub fn assert_one_line_error(&self, piece: &str) {
        assert_eq!((self.code, self.stderr.lines().count()), (1, 1), "{self:?}");
        super::assert_contains(&self.stderr, piece);
    }
}
