//! Being a container's first process, which inherits every orphan and must collect its exit.
//!
//! Waiting for any child in the server itself would take the exits of its own commands from it. So
//! the first process does only this, and the server is its child.

use std::{
    env, io,
    os::unix::process::CommandExt,
    process::{Command, ExitCode},
};

use futures::{StreamExt, stream};
use rustix::process::{
    Pid, Signal, WaitOptions, child_subreaper, getpid, kill_process,
    set_parent_process_death_signal, wait,
};
use tokio::signal::unix::{SignalKind, signal};

/// Set for the server, which thereby knows that its parent is the reaper.
const IS_SERVER: &str = "RETINUE_UNDER_REAPER";

const PASSED_ON: [Signal; 4] = [Signal::TERM, Signal::INT, Signal::HUP, Signal::QUIT];

/// Whether orphans come to this process.
pub fn inherits_orphans() -> bool {
    getpid().is_init() || child_subreaper().is_ok_and(|setting| setting.is_some())
}

/// For the server, which must not outlive a reaper that is killed.
pub fn end_with_reaper() -> io::Result<()> {
    if env::var_os(IS_SERVER).is_some() {
        set_parent_process_death_signal(Some(Signal::KILL))?;
    }
    Ok(())
}

/// Runs this same command as a child, and ends as that does.
pub fn supervise() -> anyhow::Result<ExitCode> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    runtime.block_on(async {
        let mut signals = stream::SelectAll::new();
        for kind in PASSED_ON.into_iter().chain([Signal::CHILD]) {
            let mut listener = signal(SignalKind::from_raw(kind.as_raw()))?;
            signals.push(
                stream::poll_fn(move |cx| listener.poll_recv(cx))
                    .map(move |()| kind)
                    .boxed(),
            );
        }
        // In a group of its own, or a Ctrl-C would reach it twice and end it at once.
        let server = Command::new(env::current_exe()?)
            .args(env::args_os().skip(1))
            .env(IS_SERVER, "1")
            .process_group(0)
            .spawn()?;
        let server = Pid::from_child(&server);
        while let Some(received) = signals.next().await {
            if received != Signal::CHILD {
                kill_process(server, received)?;
            } else if let Some(code) = reap(server)? {
                return Ok(code);
            }
        }
        anyhow::bail!("signals can no longer be received")
    })
}

/// Collects every child that has ended. Returns the server's status, if it is one of them.
fn reap(server: Pid) -> io::Result<Option<ExitCode>> {
    while let Some((child, status)) = wait(WaitOptions::NOHANG)? {
        if child == server {
            let by_signal = status.terminating_signal().map(|number| 128 + number);
            let code = status.exit_status().or(by_signal).unwrap_or(1);
            return Ok(Some(ExitCode::from(code as u8)));
        }
    }
    Ok(None)
}
