//! Asking for decisions at the terminal.

use std::io::{self, Write};

use retinue_proto::api::{Approval, ApprovalKind, DecideApprovalRequest};

use crate::terminal::{self, printable};

/// `None` once there is nothing more to read.
pub async fn decision(approval: &Approval) -> Option<DecideApprovalRequest> {
    let who =
        if approval.subagent_path.is_empty() { approval.agent.clone() } else { approval.subagent_path.join(" > ") };
    // In full: a reviewer must see everything that they approve.
    let call = format!("{} {}", approval.tool_name, approval.arguments_json);
    let decision = DecideApprovalRequest { approval_id: approval.id.clone(), ..DecideApprovalRequest::default() };
    Some(match (approval.kind(), &approval.question) {
        (ApprovalKind::Question, Some(question)) => {
            let options = question.options.iter().map(|option| format!("\n  - {option}")).collect::<String>();
            DecideApprovalRequest {
                answer: Some(line(&format!("{who} asks: {}{options}\nAnswer:", question.text)).await?),
                ..decision
            }
        }
        (ApprovalKind::Caller, _) => {
            DecideApprovalRequest { result: Some(line(&format!("{who} calls {call}\nResult:")).await?), ..decision }
        }
        (kind, _) => {
            let question = match kind {
                ApprovalKind::OutcomeUnknown => {
                    format!("{who} was interrupted in {call}, which may have taken effect.\nCall it again?")
                }
                _ => format!("{who} wants to call {call}\nApprove?"),
            };
            let answer = line(&format!("{question} [y, n, or why not]")).await?;
            let word = answer.to_lowercase();
            let approved = matches!(word.as_str(), "y" | "yes");
            let note = if approved || matches!(word.as_str(), "n" | "no") { String::new() } else { answer };
            DecideApprovalRequest { approved: Some(approved), note, ..decision }
        }
    })
}

async fn line(prompt: &str) -> Option<String> {
    write!(io::stderr(), "\n{} ", printable(prompt)).ok();
    let read = tokio::task::spawn_blocking(|| io::stdin().lines().next()).await;
    terminal::note("");
    Some(read.ok()??.ok()?.trim().to_owned())
}
