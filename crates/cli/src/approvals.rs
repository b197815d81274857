//! `retinue approvals`.

use std::{io, process::ExitCode};

use retinue_mesh::{Api, call};
use retinue_model::{ApprovalId, wire};
use retinue_proto::{
    Code, Failure,
    api::{Approval, DecideApprovalRequest, ListApprovalsRequest, WatchApprovalsRequest},
};

use crate::{
    args::{ApprovalsAction, Decide, Group},
    connect::{Need, ensure_runnable, with_api},
    follow::{self, Follower, Stance},
    listing::{self, age, word},
    serve::Signals,
    terminal::{self, one_line},
};

pub async fn run(
    Group { action, target }: Group<ApprovalsAction>,
    json: bool,
) -> anyhow::Result<ExitCode> {
    let reads = matches!(
        action,
        ApprovalsAction::List { .. } | ApprovalsAction::Show { .. }
    );
    with_api(
        &target,
        if reads { Need::Reading } else { Need::Resuming },
        async |api| {
            match action {
                ApprovalsAction::List { run, all, limit } => {
                    let filter = ListApprovalsRequest {
                        run_id: run.unwrap_or_default(),
                        include_settled: all,
                        ..Default::default()
                    };
                    let approvals = api.list_approvals(filter, limit.limit.get()).await?;
                    listing::table(
                        approvals,
                        json,
                        ["APPROVAL", "STATE", "ASKED", "FOR", "AGENT", "WHAT"],
                        cells,
                    )?;
                }
                ApprovalsAction::Show { id } => {
                    let unknown =
                        || Code::ApprovalNotFound.because(format!("there is no approval {id}"));
                    let of_run = api
                        .approvals_of(
                            &ApprovalId::new(&id)
                                .run()
                                .map(String::from)
                                .ok_or_else(unknown)?,
                        )
                        .await?;
                    show(
                        of_run
                            .iter()
                            .find(|approval| approval.id == id)
                            .ok_or_else(unknown)?,
                        json,
                    )?;
                }
                ApprovalsAction::Watch => return watch(&api, json).await,
                ApprovalsAction::Decide(decision) => {
                    if let Some(run_id) = ApprovalId::new(&decision.id)
                        .run()
                        .map(String::from)
                        .filter(|_| target.server.is_none())
                    {
                        ensure_runnable(&api, &target, &run_id).await?;
                    }
                    let approval = decide(&api, decision).await?;
                    if target.server.is_some() {
                        show(&approval, json)?;
                    } else {
                        // No other process would take the run further.
                        let run = Follower::new(&api, Stance::Onlooker { json: false })?
                            .join(approval.run_id)
                            .await?;
                        return follow::report(&run, &target, json);
                    }
                }
            }
            Ok(ExitCode::SUCCESS)
        },
    )
    .await
}

async fn decide(
    api: &Api,
    Decide {
        id,
        approve: _,
        reject,
        answer,
        args,
        note,
    }: Decide,
) -> Result<Approval, Failure> {
    let approved = Some(!reject);
    let note = note.unwrap_or_default();
    let request = DecideApprovalRequest {
        pending_in_session: String::new(),
        approval_id: id,
        approved,
        note,
        arguments_json: args,
        answer,
        result: None,
    };
    let decided = call(api.approvals().decide_approval(request)).await?;
    Ok(wire::required(decided.approval, "the approval")?)
}

/// After a server's restart it watches again, which prints what is pending once more.
async fn watch(api: &Api, json: bool) -> anyhow::Result<ExitCode> {
    let mut signals = Signals::listen()?;
    let request = WatchApprovalsRequest {};
    let mut changes = call(api.approvals().watch_approvals(request)).await?;
    let print = async {
        loop {
            match changes
                .message()
                .await
                .map(|change| change?.approval)
                .map_err(Failure::from)
            {
                Ok(Some(approval)) if json => terminal::print_json(&approval)?,
                Ok(Some(approval)) => {
                    terminal::print(&one_line(&cells(&approval).join(" | "), 240))?
                }
                Err(failure) if !failure.is_transient() => return Err(failure.into()),
                _ => {
                    changes = follow::reconnect(async || {
                        call(api.approvals().watch_approvals(request)).await
                    })
                    .await?
                }
            }
        }
    };
    tokio::select! {
        failed = print => failed,
        () = signals.next() => Ok(follow::INTERRUPTED.into()),
    }
}

fn cells(approval: &Approval) -> [String; 6] {
    let what = match &approval.question {
        Some(question) => question.text.clone(),
        None => format!("{} {}", approval.tool_name, approval.arguments_json),
    };
    [
        approval.id.clone(),
        word(approval.state().as_str_name()),
        age(approval.created_at),
        approval.requested_by.clone(),
        approval.asker(),
        what,
    ]
}

fn show(approval: &Approval, json: bool) -> io::Result<()> {
    if json {
        return terminal::print_json(approval);
    }
    let question = approval.question.clone().unwrap_or_default();
    let decision = approval.decision.clone().unwrap_or_default();
    listing::fields([
        ("Approval", approval.id.clone()),
        ("Run", approval.run_id.clone()),
        ("Kind", approval.kind().word().to_owned()),
        ("State", word(approval.state().as_str_name())),
        ("Asked", age(approval.created_at)),
        (
            "Expires",
            approval
                .expires_at
                .map(|at| at.to_string())
                .unwrap_or_default(),
        ),
        ("For", approval.requested_by.clone()),
        ("User", approval.user.clone()),
        ("Roles", approval.roles.join(", ")),
        (
            "Not by",
            if approval.excludes_requester {
                approval.requested_by.clone()
            } else {
                String::new()
            },
        ),
        ("Agent", approval.asker()),
        ("Tool", approval.tool_name.clone()),
        ("Arguments", approval.arguments_json.clone()),
        ("Question", question.text),
        ("Options", question.options.join("\n")),
        ("By", decision.decided_by),
        ("Edited to", decision.arguments_json.unwrap_or_default()),
        ("Answer", decision.result.unwrap_or_default()),
        ("Note", decision.note),
        (
            "Withheld",
            if decision.withheld {
                "its text went to the agent's guardrails".to_owned()
            } else {
                String::new()
            },
        ),
        ("Content", why_content_is_missing(approval).to_owned()),
    ])
}

fn why_content_is_missing(approval: &Approval) -> &'static str {
    if approval.content_erased {
        "deleted with its run"
    } else if approval.content_hidden {
        "shown only to those who may decide it"
    } else {
        ""
    }
}
