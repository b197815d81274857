//! Tools that are a program: arguments as JSON on stdin, the result on stdout, and no shell in
//! between.

use std::{io, path::Path, time::Duration};

use retinue_agent::ToolCall;
use retinue_config::Command;
use retinue_mesh::Permit;
use retinue_model::{Failure, MAX_ERROR_CHARS, WorkspacePath, excerpt, fair_share, wire};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWriteExt, BufReader};
use tokio_util::sync::CancellationToken;

use crate::{
    CallContext, failed,
    given::Given,
    output::Output,
    process::{self, Mounts},
    secrets::Secrets,
    timed_out,
};

/// How long after a program's exit its pipes are still read.
const DRAIN: Duration = Duration::from_secs(1);

/// A command, with what it reads.
pub(crate) struct Program<'a> {
    pub command: &'a Command,
    pub stdin: &'a str,
}

impl Program<'_> {
    /// `workspace` is a folder that it works in, in a sandbox.
    pub async fn run(
        &self,
        workspace: Option<&Path>,
        call: &ToolCall,
        context: &CallContext,
    ) -> Result<Given, Failure> {
        let has_skills = workspace.is_some() || call.tool.action.is_provided();
        let skills: &[_] = match call.agent.local() {
            Some(agent) if has_skills => &agent.skills,
            _ => &[],
        };
        let mounts = Mounts { workspace, skills };
        let permit = context.lease.permit().await;
        let running = run(self, mounts, call, context, permit);
        tokio::time::timeout(call.tool.timeout, running)
            .await
            .map_err(|_| timed_out(call))?
    }

    /// Where in its own folder a sandbox has what the command may read from outside.
    pub fn mounted_paths(&self) -> Vec<WorkspacePath> {
        let paths = self
            .command
            .readable
            .iter()
            .filter_map(|path| path.to_str());
        paths
            .filter_map(|path| WorkspacePath::parse(path).ok())
            .collect()
    }
}

async fn run(
    program: &Program<'_>,
    mounts: Mounts<'_>,
    call: &ToolCall,
    context: &CallContext,
    permit: Permit,
) -> Result<Given, Failure> {
    let command = program.command;
    let of_call = [
        ("RETINUE_IDEMPOTENCY_KEY", call.idempotency_key.clone()),
        ("RETINUE_USER", context.run.user_label().to_owned()),
        ("TRACEPARENT", wire::or_empty(context.traceparent())),
    ];
    let named = of_call
        .into_iter()
        .filter(|(name, _)| command.variables().any(|wanted| wanted == name));
    let sandbox =
        (call.sandboxed || command.sandbox || mounts.workspace.is_some()).then_some(mounts);
    let (mut child, group) = process::start(command, sandbox, named, permit).map_err(failed)?;
    let cannot_run =
        |error: io::Error| failed(format!("Cannot run `{}`: {error}", command.program));
    let stdin = child.stdin.take();
    let stdout = child.stdout.take();
    let stderr = child.stderr.take();

    let feed = async {
        if let Some(mut stdin) = stdin {
            // A program that needs no arguments may exit without reading them.
            stdin.write_all(program.stdin.as_bytes()).await.ok();
        }
    };
    let abandoned = CancellationToken::new();
    let pipes = async {
        let fed = abandoned.run_until_cancelled(feed);
        let stdout = read(stdout, &abandoned);
        let stderr = read(stderr, &abandoned);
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
    let stdout = stdout.map_err(cannot_run)?;
    if status.success() {
        return Ok(stdout.into_given(&secrets));
    }
    let stdout = stdout.into_text(&secrets);
    let stderr = stderr.map_err(cannot_run)?.into_text(&secrets);
    let said = both_streams(stdout.trim(), stderr.trim());
    Err(failed(format!("The command failed ({status}): {said}")))
}

/// Programs differ on which stream tells what went wrong, and on which end of it.
fn both_streams(stdout: &str, stderr: &str) -> String {
    const LABEL_CHARS: usize = 200;
    let sizes = vec![stdout.chars().count(), stderr.chars().count()];
    let share = fair_share(sizes, MAX_ERROR_CHARS - LABEL_CHARS);
    match (&*excerpt(stdout, share), &*excerpt(stderr, share)) {
        (only, "") | ("", only) => only.to_owned(),
        (stdout, stderr) => format!("\n[stdout]\n{stdout}\n[stderr]\n{stderr}"),
    }
}

async fn read(
    pipe: Option<impl AsyncRead + Unpin>,
    abandoned: &CancellationToken,
) -> io::Result<Output> {
    let mut output = Output::default();
    let Some(pipe) = pipe else {
        return Ok(output);
    };
    let mut pipe = BufReader::new(pipe);
    let all = async {
        while let chunk @ [_, ..] = pipe.fill_buf().await? {
            let size = chunk.len();
            output.push(chunk);
            pipe.consume(size);
        }
        io::Result::Ok(())
    };
    abandoned.run_until_cancelled(all).await.transpose()?;
    Ok(output)
}
