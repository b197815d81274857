//! Tools that are a program: arguments as JSON on stdin, the result on stdout, and no shell in between.

use std::{env, io, path::PathBuf, process::Stdio};

use retinue_agent::ToolCall;
use retinue_config::Command;
use retinue_proto::Failure;
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};

use crate::{MAX_OUTPUT_BYTES, Site, failed, noting_cut};

const MAX_STDERR_BYTES: usize = 16 * 1024;

/// Ends a program and all that it started.
struct Group(Option<Pid>);

impl Drop for Group {
    fn drop(&mut self) {
        self.0.into_iter().for_each(|group| kill_process_group(group, Signal::KILL).unwrap_or_default());
    }
}

pub(crate) async fn run(command: &Command, call: &ToolCall, site: &Site<'_>) -> Result<String, Failure> {
    let variable = |name: &String| {
        let value = match name.as_str() {
            "RETINUE_IDEMPOTENCY_KEY" => site.idempotency_key(call).into(),
            "TRACEPARENT" => site.traceparent().into(),
            _ => env::var_os(name)?,
        };
        Some((name.clone(), value))
    };
    let cannot_run = |error: io::Error| failed(format!("Cannot run `{}`: {error}", command.program));
    let mut child = tokio::process::Command::new(locate(command))
        .args(&command.arguments)
        .current_dir(&command.folder)
        .env_clear()
        .envs(command.env.iter().filter_map(variable))
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .process_group(0)
        .spawn()
        .map_err(cannot_run)?;
    let group = Group(child.id().and_then(|id| Pid::from_raw(id as i32)));
    let (stdin, stdout, stderr) = (child.stdin.take(), child.stdout.take(), child.stderr.take());

    let feed = async {
        if let Some(mut stdin) = stdin {
            // A program that needs no arguments may exit without reading them.
            stdin.write_all(call.arguments.as_bytes()).await.ok();
        }
    };
    let exit = async {
        let status = child.wait().await;
        // What it left running would hold the pipes open.
        drop(group);
        status
    };
    let ((), status, stdout, stderr) =
        tokio::join!(feed, exit, read(stdout, MAX_OUTPUT_BYTES), read(stderr, MAX_STDERR_BYTES));
    let (status, (output, whole), (complaint, _)) =
        (status.map_err(cannot_run)?, stdout.map_err(cannot_run)?, stderr.map_err(cannot_run)?);
    if !status.success() {
        let said = if complaint.trim().is_empty() { &output } else { &complaint };
        return Err(failed(format!("The command failed ({status}): {}", said.trim())));
    }
    Ok(noting_cut(output, whole))
}

/// The program gets no `PATH` unless its definition names it, so it is looked up in this process's.
fn locate(command: &Command) -> PathBuf {
    if command.program.contains('/') {
        return command.folder.join(&command.program);
    }
    let path = env::var_os("PATH").unwrap_or_default();
    let found = env::split_paths(&path).map(|folder| folder.join(&command.program)).find(|file| file.is_file());
    found.unwrap_or_else(|| command.program.clone().into())
}

/// Keeps up to `limit` bytes, and reads the rest only so that the program is not blocked.
async fn read(pipe: Option<impl AsyncRead + Unpin>, limit: usize) -> io::Result<(String, bool)> {
    let Some(mut pipe) = pipe else { return Ok((String::new(), true)) };
    let mut kept = Vec::new();
    (&mut pipe).take(limit as u64).read_to_end(&mut kept).await?;
    let dropped = tokio::io::copy(&mut pipe, &mut tokio::io::sink()).await?;
    Ok((String::from_utf8_lossy(&kept).into_owned(), dropped == 0))
}
