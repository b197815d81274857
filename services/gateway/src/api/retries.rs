//! `RunService.RetryRun`.

use retinue_config::Scope;
use retinue_model::{Code, Failure, FinishReason, RunId};
use retinue_proto::{
    api::{Run, StartRunRequest},
    mesh::{LaunchRequest, Viewer},
};

use super::present;
use crate::{
    Gateway,
    identity::{Identity, Reader},
};

impl Gateway {
    /// `launch` has what any start takes from its request and its caller.
    pub(super) async fn retry(
        &self,
        identity: &Identity,
        run_id: String,
        mut launch: LaunchRequest,
    ) -> Result<Run, Failure> {
        let viewer = Viewer {
            principal: identity.principal(),
            ..Viewer::default()
        };
        // The reply shows the run, and `admin` alone reads none.
        let may_retry_any = identity.has(Scope::Admin) && identity.has(Scope::Inspect);
        if !may_retry_any {
            identity.require_any(&[Scope::Run])?;
        }
        let reader = Reader {
            tenant: identity.tenant(),
            viewer: (!may_retry_any).then_some(viewer),
        };
        let loaded = self.load_run(&reader, &run_id).await?;
        check_ending(present(loaded.run.as_ref())?)?;
        if !self
            .conversation_of(&loaded)
            .await?
            .can_be_retried(&RunId::new(run_id.as_str()))
        {
            let cause =
                format!("run {run_id} ended before its message was stored; send that again");
            return Err(Code::RunNotRetryable.because(cause));
        }
        let context = present(loaded.context)?;
        let owner = present(context.caller)?;
        // An owner's roles are those that they have now. An administrator lends none of theirs.
        if owner.principal != identity.principal() {
            launch.caller = Some(owner);
        }
        launch.retry_of = run_id;
        launch.own_user = context.own_user;
        launch.start = Some(StartRunRequest {
            agent: context.agent,
            session_id: context.session_id,
            permission_mode: context.permission_mode,
            caller_tools: context.caller_tools,
            ..StartRunRequest::default()
        });
        self.start(launch).await
    }
}

fn check_ending(run: &Run) -> Result<(), Failure> {
    let how = match run.finish_reason() {
        reason if reason.is_retryable() => return Ok(()),
        FinishReason::Unspecified | FinishReason::AwaitingApproval => "has not ended".to_owned(),
        reason => format!("ended as `{}`", reason.word()),
    };
    Err(Code::RunNotRetryable.because(format!(
        "run {} {how}; only one that failed, was cancelled or reached its budget can be retried",
        run.id
    )))
}
