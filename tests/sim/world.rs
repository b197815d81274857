//! Models, tools, extensions and remote agents, as one runner meets them.

use std::{sync::Arc, time::Duration};

use retinue_agent::{
    Completion, Consult, Discovery, Prompt, RemoteCall, RemoteReply, RemoteRequest, ToolCall,
};
use retinue_config::Tool;
use retinue_model::{CallResult, Code, Failure, ProviderRetry, Ruling};
use retinue_models::{Listener, Update};
use retinue_runner::World;
use retinue_tools::{CallContext, Reservation};
use tokio::time::sleep;

use super::{
    chance,
    checks::{self, Witness},
    database::Database,
    network::Host,
};

pub struct Outside {
    pub host: Arc<Host>,
    pub database: Arc<Database>,
    pub witness: Arc<Witness>,
}

impl Outside {
    /// Returns at the moment when a call leaves the runner.
    async fn send(&self, context: &CallContext) {
        context.lease.permit().await;
        self.host.be_alive().await;
        let process = *self.host.process.get().unwrap();
        let is_alone = checks::has_no_rival(&self.database.rows(), context, process);
        self.witness.require(
            is_alone,
            "no call starts while another process has the task",
        );
    }

    /// Most calls are quick. Some take long enough for news to come meanwhile.
    async fn work(&self) {
        let dice = &self.host.dice;
        let longest_ms = if dice.one_in(15) { 1500 } else { 20 };
        sleep(dice.up_to(Duration::from_millis(longest_ms))).await;
    }

    fn outcome(&self, code: Code) -> Result<(), Failure> {
        if self.host.dice.one_in(20) {
            Err(code.because("down"))
        } else {
            Ok(())
        }
    }
}

#[tonic::async_trait]
impl World for Outside {
    async fn ask_model(
        &self,
        prompt: &Prompt,
        context: &CallContext,
        listener: &dyn Listener,
    ) -> Result<Completion, Failure> {
        self.send(context).await;
        let is_whole = checks::answers_every_call(prompt);
        self.witness
            .require(is_whole, "a model is shown a result for each call");
        if self.host.dice.one_in(20) {
            listener.tell(Update::Text("void".to_owned())).await;
            listener.tell(Update::Retry(ProviderRetry::default())).await;
        }
        self.work().await;
        self.outcome(Code::ProviderFailed)?;
        let completion = chance::completion(&mut self.host.dice.rng(), prompt);
        listener.tell(Update::Text(completion.text.clone())).await;
        Ok(completion)
    }

    async fn reserve(&self, _: &ToolCall, _: &CallContext) -> Result<Reservation, Failure> {
        self.work().await;
        self.outcome(Code::ToolFailed)?;
        Ok(Reservation::NONE)
    }

    async fn call_tool(
        &self,
        call: &ToolCall,
        _: Reservation,
        context: &CallContext,
    ) -> CallResult {
        self.send(context).await;
        if call.tool.name == "gated" {
            let is_approved = checks::is_approved(&self.database.rows(), context, &call.id);
            self.witness
                .require(is_approved, "a gated call runs only once it is approved");
        }
        if !call.tool.repeatable {
            self.witness.count_sending(&context.run.id, &call.id);
        }
        self.work().await;
        call.result(self.outcome(Code::ToolFailed).map(|()| "ok".into()))
    }

    async fn call_remote(&self, call: &RemoteCall, context: &CallContext) -> RemoteReply {
        if !matches!(call.request, RemoteRequest::Abandon { .. }) {
            self.send(context).await;
            let started_by = &context.subagent.as_ref().unwrap().call_id;
            self.witness.count_sending(&context.run.id, started_by);
        }
        self.work().await;
        match self.outcome(Code::RemoteRequestFailed) {
            Ok(()) => chance::remote_reply(&mut self.host.dice.rng()),
            Err(failure) => RemoteReply {
                end: Err(failure),
                usage: None,
                handle: None,
            },
        }
    }

    async fn consult(&self, consult: &Consult, context: &CallContext) -> Ruling {
        self.send(context).await;
        sleep(self.host.dice.up_to(Duration::from_millis(5))).await;
        consult.ruling(chance::answer(&mut self.host.dice.rng(), consult))
    }

    async fn discover(&self, _: &Discovery, _: &CallContext) -> Result<Vec<Arc<Tool>>, Failure> {
        Ok(Vec::new())
    }
}
