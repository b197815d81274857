//! Asking for decisions at the terminal.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, IsTerminal, Write},
};

use retinue_proto::api::{Approval, ApprovalKind, DecideApprovalRequest};
use tokio::{
    sync::Mutex,
    task::{JoinHandle, spawn_blocking},
};

use crate::terminal::{self, printable};

#[derive(Clone, Copy)]
pub enum Keyboard {
    Stdin,
    /// The terminal itself, if somebody is at one: stdin has been read to its end.
    Terminal,
}

impl Keyboard {
    /// `None` once there is nothing more to read.
    pub async fn decision(self, approval: &Approval) -> Option<DecideApprovalRequest> {
        let what = approval.describe();
        let decision = DecideApprovalRequest {
            approval_id: approval.id.clone(),
            ..Default::default()
        };
        if approval.kind().needs_answer() {
            let label = if approval.kind() == ApprovalKind::Question {
                "Answer"
            } else {
                "Result"
            };
            return Some(DecideApprovalRequest {
                answer: Some(self.line(&format!("{what}\n{label}:")).await?),
                ..decision
            });
        }
        let question = if approval.kind() == ApprovalKind::OutcomeUnknown {
            "Call it again?"
        } else {
            "Approve?"
        };
        let mut answer = self
            .line(&format!("{what}\n{question} [y, n, or why not]"))
            .await?;
        // A stray Enter is no verdict.
        while answer.is_empty() {
            answer = self.line(&format!("{question} [y, n, or why not]")).await?;
        }
        let word = answer.to_lowercase();
        let approved = matches!(word.as_str(), "y" | "yes");
        let note = if approved || matches!(word.as_str(), "n" | "no") {
            String::new()
        } else {
            answer
        };
        Some(DecideApprovalRequest {
            approved: Some(approved),
            note,
            ..decision
        })
    }

    pub async fn line(self, prompt: &str) -> Option<String> {
        /// A read cannot be interrupted. So one that was given up is kept for the next prompt, or
        /// it would eat its line.
        static READING: Mutex<Option<JoinHandle<Option<String>>>> = Mutex::const_new(None);
        let read = move || match self {
            Self::Stdin => io::stdin().lines().next()?.ok(),
            Self::Terminal => BufReader::new(File::open("/dev/tty").ok()?)
                .lines()
                .next()?
                .ok(),
        };
        if matches!(self, Self::Terminal) && !io::stderr().is_terminal() {
            return None;
        }
        write!(io::stderr(), "\n{} ", printable(prompt)).ok();
        let mut reading = READING.lock().await;
        let line = reading.get_or_insert_with(|| spawn_blocking(read)).await;
        *reading = None;
        terminal::note("");
        Some(line.ok()??.trim().to_owned())
    }
}
