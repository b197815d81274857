//! Following a run at the terminal: its live tree, its decisions, and how it ended.

use std::{process::ExitCode, time::Duration};

use anyhow::bail;
use backon::Retryable;
use futures::StreamExt;
use retinue_mesh::{Api, Backoff, Update, Updates, call};
use retinue_proto::{
    Code, Failure,
    api::{Event, FinishReason, Run, RunState, StreamRunRequest},
};

use crate::{
    args::Target,
    ask::Keyboard,
    serve::Signals,
    terminal::{self, note, one_line, printable},
    tree::Tree,
};

const PAUSED: u8 = 3;
pub const INTERRUPTED: u8 = 130;

const REDRAW: Duration = Duration::from_millis(80);

/// How long a server may be away before the run is left to go on unwatched.
const RECONNECT_PATIENCE: Duration = Duration::from_secs(30);

pub enum Stance {
    /// Asks for decisions at this keyboard, and cancels the run on Ctrl-C.
    Owner(Keyboard),
    /// Changes nothing. With `json`, prints each event in place of the tree.
    Onlooker { json: bool },
}

pub struct Follower<'a> {
    api: &'a Api,
    stance: Stance,
    signals: Signals,
    tree: Tree,
    run_id: String,
    last_event: u32,
    cancelled: bool,
}

impl<'a> Follower<'a> {
    pub fn new(api: &'a Api, stance: Stance) -> std::io::Result<Self> {
        Ok(Self {
            api,
            stance,
            signals: Signals::listen()?,
            tree: Tree::new(),
            run_id: String::new(),
            last_event: 0,
            cancelled: false,
        })
    }

    pub async fn start(mut self, request: StreamRunRequest) -> anyhow::Result<Run> {
        let updates = self.api.start_and_follow(request).await?;
        self.follow(updates).await
    }

    pub async fn join(mut self, run_id: String) -> anyhow::Result<Run> {
        let updates = self.api.follow(&run_id, 0).await?;
        self.run_id = run_id;
        self.follow(updates).await
    }

    /// Returns the run once it is done, or paused with nobody here to decide.
    async fn follow(&mut self, mut updates: Updates) -> anyhow::Result<Run> {
        let mut redraw = tokio::time::interval(REDRAW);
        loop {
            let next = tokio::select! {
                biased;
                () = self.signals.next(), if !self.run_id.is_empty() => {
                    match self.stance {
                        Stance::Owner(_) => self.cancel().await?,
                        Stance::Onlooker { .. } => return Ok(self.api.run(&self.run_id).await?),
                    }
                    continue;
                }
                _ = redraw.tick() => {
                    self.tree.draw();
                    continue;
                }
                next = updates.next() => next,
            };
            match next {
                Some(Ok(Update::Event(event))) => self.show(*event)?,
                Some(Ok(Update::Settled(run))) if run.state() == RunState::Done => {
                    self.tree.leave();
                    return Ok(*run);
                }
                Some(Ok(Update::Settled(run))) => {
                    if !self.cancelled && !self.ask_for_decisions(&run).await? {
                        return Ok(*run);
                    }
                }
                Some(Err(failure)) if !failure.is_transient() || self.run_id.is_empty() => {
                    return Err(failure.into());
                }
                // A reviewer who has yet to decide gets only the events so far.
                None if matches!(self.stance, Stance::Onlooker { .. }) => {
                    self.tree.leave();
                    return Ok(self.api.run(&self.run_id).await?);
                }
                Some(Err(_)) | None => updates = self.follow_again().await?,
            }
        }
    }

    fn show(&mut self, event: Event) -> anyhow::Result<()> {
        match self.stance {
            Stance::Onlooker { json: true } => terminal::print_json(&event)?,
            _ => self.tree.take(&event),
        }
        self.run_id = event.run_id;
        self.last_event = self.last_event.max(event.number);
        Ok(())
    }

    /// Returns whether the run can go on.
    async fn ask_for_decisions(&mut self, run: &Run) -> anyhow::Result<bool> {
        self.tree.leave();
        let Stance::Owner(keyboard) = self.stance else {
            return Ok(false);
        };
        for approval in &run.pending_approvals {
            if approval.excludes_requester {
                return Ok(false);
            }
            loop {
                let decision = tokio::select! {
                    decision = keyboard.decision(approval) => decision,
                    () = self.signals.next() => {
                        note("");
                        return self.cancel().await.map(|()| true);
                    }
                };
                let Some(decision) = decision else {
                    return Ok(false);
                };
                let Err(failure) = call(self.api.approvals().decide_approval(decision)).await
                else {
                    break;
                };
                note(&printable(&failure.message));
                match failure.code {
                    Code::InvalidArgument => {}
                    Code::ApprovalAlreadyDecided => break,
                    _ => return Ok(false),
                }
            }
        }
        Ok(true)
    }

    async fn cancel(&mut self) -> anyhow::Result<()> {
        if std::mem::replace(&mut self.cancelled, true) {
            bail!(
                "interrupted again; run {} is cancelled and ends by itself",
                self.run_id
            );
        }
        self.api.cancel(&self.run_id).await?;
        Ok(())
    }

    async fn follow_again(&self) -> anyhow::Result<Updates> {
        let mut signals = Signals::listen()?;
        let follow = async || self.api.follow(&self.run_id, self.last_event).await;
        let cause = tokio::select! {
            followed = reconnect(follow) => match followed {
                Ok(updates) => return Ok(updates),
                Err(failure) => failure.message,
            },
            () = signals.next() => "interrupted".to_owned(),
        };
        bail!(
            "lost the server ({cause}); run {} goes on there",
            self.run_id
        )
    }
}

/// Tries for as long as a restart may take.
pub async fn reconnect<T>(attempt: impl AsyncFn() -> Result<T, Failure>) -> Result<T, Failure> {
    let attempts = (|| attempt())
        .retry(Backoff::QUICK)
        .when(Failure::is_transient);
    let outcome = tokio::time::timeout(RECONNECT_PATIENCE, attempts).await;
    outcome.unwrap_or_else(|_| {
        Err(Code::Unavailable.because(format!(
            "it did not come back within {RECONNECT_PATIENCE:?}"
        )))
    })
}

/// Prints the answer, or with `json` the whole run, and returns the exit status.
pub fn report(run: &Run, target: &Target, json: bool) -> anyhow::Result<ExitCode> {
    if json {
        terminal::print_json(run)?;
    } else if run.finish_reason().answered() {
        terminal::print(run.answer())?;
        for file in &run.files {
            terminal::note(&format!(
                "To save {}: retinue files get {} {} -o FILE{}",
                terminal::one_line(&file.name, 80),
                run.id,
                file.id,
                target.flags()
            ));
        }
    }
    Ok(explain(run, target))
}

/// Says why a run has no answer, if it has none.
pub fn explain(run: &Run, target: &Target) -> ExitCode {
    let (code, cause) = match run.finish_reason() {
        FinishReason::Stop => return ExitCode::SUCCESS,
        FinishReason::Length => (
            0,
            "warning: the answer was cut at the model's output limit".to_owned(),
        ),
        FinishReason::AwaitingApproval => {
            let commands = run.pending_approvals.iter().map(|approval| {
                if approval.excludes_requester {
                    return format!(
                        "\n  # somebody other than `{}` must decide {}, with their own key and \
                         --server",
                        approval.requested_by, approval.id
                    );
                }
                let verdict = if approval.kind().needs_answer() {
                    "--answer TEXT"
                } else {
                    "--approve"
                };
                format!(
                    "\n  retinue approvals decide {} {verdict}{}  # {}",
                    approval.id,
                    target.flags(),
                    one_line(&approval.tool_name, 64)
                )
            });
            (
                PAUSED,
                format!(
                    "run {} is paused. To go on:{}",
                    run.id,
                    commands.collect::<String>()
                ),
            )
        }
        FinishReason::Aborted => (INTERRUPTED, format!("run {} was cancelled", run.id)),
        FinishReason::Unspecified => (
            INTERRUPTED,
            format!("run {} is not cancelled, and goes on", run.id),
        ),
        _ => (1, format!("error: {}", run.describe_failure())),
    };
    note(&printable(&cause));
    code.into()
}
