//! Models, tools, extensions and remote agents, as one runner meets them.

use std::{sync::Arc, time::Duration};

use retinue_agent::{
    CallError, Completion, Consult, Discovery, Ground, Inquiry, ModelFailure, ModelProgress,
    Objection, Outage, Prompt, Reach, RemoteCall, RemoteReply, RemoteRequest, ToolCall, ToolOutput,
};
use retinue_config::Tool;
use retinue_model::{Answer, Code, Dependency, Failure, ProviderRetry, Question, WaitKind};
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

    fn objection(&self) -> Result<(), CallError<ModelFailure>> {
        let dice = &self.host.dice;
        if !dice.one_in(25) {
            return Ok(());
        }
        let grounds = [
            Ground::Overflow,
            Ground::TooLarge,
            Ground::Filter,
            Ground::Invalid,
        ];
        let objection = Objection {
            model: "ollama/m".to_owned(),
            ground: dice.rng().choice(grounds).unwrap(),
        };
        let failure = ModelFailure {
            failure: Code::ProviderFailed.because("refused"),
            objection: Some(objection),
        };
        Err(CallError {
            failure,
            outage: None,
        })
    }

    /// Some outages outlast the patience for them.
    fn presence<F: From<Failure>>(
        &self,
        dependency: Option<Dependency>,
    ) -> Result<(), CallError<F>> {
        let dice = &self.host.dice;
        let Some(dependency) = dependency.filter(|_| dice.one_in(12)) else {
            return Ok(());
        };
        let mut rng = dice.rng();
        let outage = Outage {
            dependency,
            reason: "away".to_owned(),
            reach: rng.choice([Reach::Unreachable, Reach::Failing]).unwrap(),
            patience: Duration::from_millis(rng.choice([0, 900, 60_000, 60_000]).unwrap()),
            retry_after: None,
            last_served: None,
        };
        Err(CallError {
            failure: Code::ProviderFailed.because("away").into(),
            outage: Some(Box::new(outage)),
        })
    }
}

#[tonic::async_trait]
impl World for Outside {
    async fn ask_model(
        &self,
        prompt: &Prompt,
        context: &CallContext,
        listener: &dyn Listener,
    ) -> Result<Completion, CallError<ModelFailure>> {
        let model = || "ollama/m".to_owned();
        if self.host.dice.one_in(10) {
            listener.tell(Update::Progress(ModelProgress::Unsent)).await;
            self.work().await;
        }
        listener
            .tell(Update::Progress(ModelProgress::Sent { model: model() }))
            .await;
        self.send(context).await;
        let is_whole = checks::answers_every_call(prompt);
        self.witness
            .require(is_whole, "a model is shown a result for each call");
        if self.host.dice.one_in(20) {
            listener.tell(Update::Text("void".to_owned())).await;
            let broken = ModelProgress::Broken {
                model: model(),
                output_bytes: 4,
            };
            listener.tell(Update::Progress(broken)).await;
            listener.tell(Update::Retry(ProviderRetry::default())).await;
            listener
                .tell(Update::Progress(ModelProgress::Sent { model: model() }))
                .await;
        }
        self.work().await;
        self.presence(Some(Dependency::new(WaitKind::Provider, "ollama/m")))?;
        self.outcome(Code::ProviderFailed)?;
        self.objection()?;
        let completion = chance::completion(&mut self.host.dice.rng(), prompt);
        listener.tell(Update::Text(completion.text.clone())).await;
        Ok(completion)
    }

    async fn reserve(&self, call: &ToolCall, _: &CallContext) -> Result<Reservation, CallError> {
        self.work().await;
        self.presence(Some(call.dependency()))?;
        self.outcome(Code::ToolFailed)?;
        Ok(Reservation::NONE)
    }

    async fn call_tool(
        &self,
        call: &ToolCall,
        _: Reservation,
        context: &CallContext,
    ) -> Result<ToolOutput, CallError> {
        self.send(context).await;
        self.presence(Some(call.dependency()))?;
        if call.tool.name == "gated" {
            let is_approved = checks::is_approved(&self.database.rows(), context, &call.id);
            self.witness
                .require(is_approved, "a gated call runs only once it is approved");
        }
        if self.host.dice.one_in(15) {
            self.work().await;
            let inquiry = Inquiry {
                question: Question {
                    allow_free_text: true,
                    ..Question::default()
                },
                state: String::new(),
            };
            return Ok(ToolOutput::Inquiry(inquiry));
        }
        if !call.tool.repeatable {
            self.witness.count_sending(&call.id);
        }
        self.work().await;
        self.outcome(Code::ToolFailed)?;
        Ok(ToolOutput::Result("ok".into()))
    }

    async fn call_remote(&self, call: &RemoteCall, context: &CallContext) -> RemoteReply {
        if !matches!(call.request, RemoteRequest::Abandon { .. }) {
            self.send(context).await;
            let started_by = &context.subagent.as_ref().unwrap().call_id;
            self.witness.count_sending(started_by);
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

    async fn consult(&self, consult: &Consult, context: &CallContext) -> Result<Answer, CallError> {
        self.send(context).await;
        sleep(self.host.dice.up_to(Duration::from_millis(5))).await;
        self.presence(consult.request.dependency())?;
        Ok(chance::answer(&mut self.host.dice.rng(), consult))
    }

    async fn discover(&self, _: &Discovery, _: &CallContext) -> Result<Vec<Arc<Tool>>, CallError> {
        Ok(Vec::new())
    }
}
