//! Tools that are a program: arguments as JSON on stdin, the result on stdout, and no shell in
//! between.

use std::{io, time::Duration};

use retinue_agent::ToolCall;
use retinue_config::Command;
use retinue_mesh::Permit;
use retinue_model::{Failure, wire};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio_util::sync::CancellationToken;

use crate::{CallContext, MAX_OUTPUT_BYTES, failed, noting_cut, process, secrets::Secrets};

const MAX_STDERR_BYTES: usize = 16 * 1024;

/// How long after a program's exit its pipes are still read.
const DRAIN: Duration = Duration::from_secs(1);

pub(crate) async fn run(
    command: &Command,
    call: &ToolCall,
    context: &CallContext,
    permit: Permit,
) -> Result<String, Failure> {
    let of_call = [
        ("RETINUE_IDEMPOTENCY_KEY", call.idempotency_key.clone()),
        ("TRACEPARENT", wire::or_empty(context.traceparent())),
    ];
    let named = of_call
        .into_iter()
        .filter(|(name, _)| command.variables().any(|wanted| wanted == name));
    let (mut child, group) =
        process::start(command, call.sandboxed, named, permit).map_err(failed)?;
    let cannot_run =
        |error: io::Error| failed(format!("Cannot run `{}`: {error}", command.program));
    let stdin = child.stdin.take();
    let stdout = child.stdout.take();
    let stderr = child.stderr.take();

    let feed = async {
        if let Some(mut stdin) = stdin {
            // A program that needs no arguments may exit without reading them.
            stdin.write_all(call.arguments.as_bytes()).await.ok();
        }
    };
    let abandoned = CancellationToken::new();
    let pipes = async {
        let fed = abandoned.run_until_cancelled(feed);
        let stdout = read(stdout, MAX_OUTPUT_BYTES, &abandoned);
        let stderr = read(stderr, MAX_STDERR_BYTES, &abandoned);
        let (_, stdout, stderr) = tokio::join!(fed, stdout, stderr);
        abandoned.cancel();
        (stdout, stderr)
    };
    let exit = async {
        let status = child.wait().await;
        // What it left running would hold the pipes open, and what has left its group still may.
        drop(group);
        tokio::time::timeout(DRAIN, abandoned.cancelled())
            .await
            .ok();
        abandoned.cancel();
        status
    };
    let ((stdout, stderr), status) = tokio::join!(biased; pipes, exit);
    let status = status.map_err(cannot_run)?;
    let secrets = Secrets::of_command(command);
    let redact = |text, whole| {
        if whole {
            secrets.redact(text)
        } else {
            secrets.redact_cut(text)
        }
    };
    let (output, whole) = stdout.map_err(cannot_run)?;
    let output = redact(output, whole);
    let (complaint, complaint_is_whole) = stderr.map_err(cannot_run)?;
    let complaint = redact(complaint, complaint_is_whole);
    if !status.success() {
        let said = if complaint.trim().is_empty() {
            &output
        } else {
            &complaint
        };
        return Err(failed(format!(
            "The command failed ({status}): {}",
            said.trim()
        )));
    }
    Ok(noting_cut(output, whole))
}

/// Keeps up to `limit` bytes, and reads the rest only so that the program is not blocked.
async fn read(
    pipe: Option<impl AsyncRead + Unpin>,
    limit: usize,
    abandoned: &CancellationToken,
) -> io::Result<(String, bool)> {
    let Some(mut pipe) = pipe else {
        return Ok((String::new(), true));
    };
    let mut kept = Vec::new();
    let all = async {
        (&mut pipe)
            .take(limit as u64 + 1)
            .read_to_end(&mut kept)
            .await?;
        tokio::io::copy(&mut pipe, &mut tokio::io::sink()).await
    };
    abandoned.run_until_cancelled(all).await.transpose()?;
    Ok((
        String::from_utf8_lossy(&kept[..kept.len().min(limit)]).into_owned(),
        kept.len() <= limit,
    ))
}
