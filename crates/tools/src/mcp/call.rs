//! One call to a server's tool, which may stop for a person's answers and then go on.
//!
//! A server of the stateless revision returns its questions, and is called again with the answers.
//! An older one asks in the middle of the call, which must then stay open in this process.

use std::{collections::VecDeque, mem, sync::Arc, time::Duration};

use retinue_agent::{Inquiry, ToolCall, ToolOutput};
use retinue_mesh::{Files, Permit};
use retinue_model::{Code, Failure};
use rmcp::{
    ServiceError,
    model::{
        CallToolRequestParams, CallToolResponse, CallToolResult, InputRequest, InputRequiredResult,
        MetaObject, RequestMetaObject,
    },
};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{
    connection::{Connection, HeldCall, Ticket},
    form::Form,
    holding::Holding,
    requests::{Asked, News, OpenRequest},
    result,
};
use crate::{CallContext, doubt, failed, fault::Fault, output::within_limit, timed_out};

/// A server that asks for more than this is going round in circles.
const MAX_FORMS: usize = 20;
const MAX_STATE_BYTES: usize = 256 * 1024;
/// Before a call is made again for a server that asks only for that.
const PAUSE: Duration = Duration::from_millis(250);

pub(super) struct Call<'a> {
    pub connection: &'a Arc<Connection>,
    /// The server's name in the configuration.
    pub server: &'a str,
    /// Its own name for the tool.
    pub name: &'a str,
    pub call: &'a ToolCall,
    pub context: &'a CallContext,
    pub holding: &'a Holding,
    pub files: &'a Files,
}

/// How far a call's questions have got. It is in the log while a person is asked.
#[derive(Default, Serialize, Deserialize)]
struct Dialogue {
    /// How often the server has returned without a result.
    rounds: usize,
    /// What it last returned, by its keys for them.
    returned: Vec<(String, Form)>,
    request_state: Option<String>,
    /// What it has asked in the middle of the call.
    asked: Vec<Form>,
    /// Where that call is held.
    ticket: Option<Ticket>,
}

impl Dialogue {
    fn open_form(&mut self) -> Option<&mut Form> {
        let returned = self.returned.iter_mut().map(|(_, form)| form);
        returned.chain(&mut self.asked).find(|form| form.is_open())
    }
}

impl Call<'_> {
    pub async fn run(&self) -> Result<ToolOutput, Fault> {
        let mut dialogue = self.dialogue_so_far()?;

        loop {
            if dialogue.rounds + dialogue.asked.len() > MAX_FORMS {
                return Err(self.failure("it keeps asking for more input").into());
            }
            if let Some(inquiry) = self.inquiry(&mut dialogue)? {
                return Ok(ToolOutput::Inquiry(inquiry));
            }
            let permit = self.context.lease.permit().await;
            let held = dialogue
                .ticket
                .take()
                .map(|ticket| self.connection.take_held(ticket));
            let mut answered = VecDeque::new();
            let request = match held {
                None => self.send(&dialogue, permit),
                Some(Some(held)) => resume(held, &dialogue),
                Some(None) if self.call.may_be_repeated => {
                    answered = mem::take(&mut dialogue.asked).into();
                    self.send(&dialogue, permit)
                }
                Some(None) => return Ok(ToolOutput::Lost),
            };
            if let Some(result) = self.follow(request, &mut dialogue, answered).await? {
                return self.output(&result).await;
            }
        }
    }

    fn dialogue_so_far(&self) -> Result<Dialogue, Failure> {
        let Some(resumption) = &self.call.resumption else {
            return Ok(Dialogue::default());
        };
        let mut dialogue: Dialogue = serde_json::from_str(&resumption.state)
            .map_err(|_| Code::DataDamaged.because("the call's questions cannot be read"))?;
        if let (Some(form), Some(reply)) = (dialogue.open_form(), &resumption.reply) {
            form.take(reply);
        }
        Ok(dialogue)
    }

    fn inquiry(&self, dialogue: &mut Dialogue) -> Result<Option<Inquiry>, Failure> {
        let Some(question) = dialogue
            .open_form()
            .and_then(|form| form.question(self.server))
        else {
            return Ok(None);
        };
        let state = json!(dialogue).to_string();
        if state.len() > MAX_STATE_BYTES {
            return Err(self.failure("its questions are too long to keep"));
        }
        Ok(Some(Inquiry { question, state }))
    }

    /// A form is logged and shown. Only its message can be redacted, since the rest goes back.
    fn without_secrets(&self, mut form: Form) -> Result<Form, Failure> {
        form.message = self.connection.redact(form.message);
        self.check_for_secrets(form.schema.to_string())?;
        Ok(form)
    }

    fn check_for_secrets(&self, text: String) -> Result<(), Failure> {
        if self.connection.redact(text.clone()) == text {
            return Ok(());
        }
        Err(self.failure(
            "its question holds one of its secrets; a value that is none belongs in `plain_env`",
        ))
    }

    fn begin_round(
        &self,
        dialogue: &mut Dialogue,
        wanted: InputRequiredResult,
    ) -> Result<(), Failure> {
        dialogue.returned.clear();
        for (key, request) in wanted.input_requests.into_iter().flatten() {
            let InputRequest::Elicitation(request) = request else {
                return Err(self.failure("it wants a model or roots, and neither is offered"));
            };
            let form = Form::new(request.params).map_err(|cause| self.failure(&cause))?;
            dialogue.returned.push((key, self.without_secrets(form)?));
        }
        if let Some(state) = &wanted.request_state {
            self.check_for_secrets(state.clone())?;
        }
        dialogue.request_state = wanted.request_state;
        dialogue.rounds += dialogue.returned.len().max(1);
        Ok(())
    }

    fn send(&self, dialogue: &Dialogue, permit: Permit) -> OpenRequest {
        let mut request = CallToolRequestParams::new(self.name.to_owned());
        request.meta = Some(meta_of(self.call, self.context));
        request.arguments = serde_json::from_str(&self.call.arguments).ok();
        request.request_state.clone_from(&dialogue.request_state);
        if !dialogue.returned.is_empty() {
            let response = |(key, form): &(String, Form)| (key.clone(), json!(form.response()));
            request.input_responses = Some(dialogue.returned.iter().map(response).collect());
        }
        self.connection.send(request, permit)
    }

    /// `None` if the server wants something first. `answered` has what a person said to an earlier
    /// attempt, so that they are not asked it again.
    async fn follow(
        &self,
        mut request: OpenRequest,
        dialogue: &mut Dialogue,
        mut answered: VecDeque<Form>,
    ) -> Result<Option<CallToolResult>, Fault> {
        let limit = self.call.tool.timeout;
        let response = loop {
            let Asked { form, reply_to } = match request.next(limit, self.connection.queueing).await
            {
                News::Response(response) => break *response,
                News::Asked(asked) => *asked,
                News::TimedOut => {
                    self.connection.replace_if_stuck(limit);
                    return Err(timed_out(self.call).into());
                }
            };
            let form = self.without_secrets(form)?;
            let Some(known) = answered.pop_front_if(|known| known.asks_the_same_as(&form)) else {
                let held = HeldCall { request, reply_to };
                dialogue.ticket = Some(self.connection.hold(
                    held,
                    self.holding.clone().until_over(self.context.run.clone()),
                ));
                dialogue.asked.push(form);
                return Ok(None);
            };
            dialogue.asked.push(known);
            request = resume(HeldCall { request, reply_to }, dialogue);
        };
        match response.map_err(|error| self.fault(&error))? {
            CallToolResponse::Complete(result) => Ok(Some(result)),
            CallToolResponse::InputRequired(wanted) => {
                self.begin_round(dialogue, wanted)?;
                if dialogue.returned.is_empty() {
                    tokio::time::sleep(PAUSE).await;
                }
                Ok(None)
            }
            _ => Err(self
                .failure("it wants to run a task of its own, which is not supported")
                .into()),
        }
    }

    async fn output(&self, result: &CallToolResult) -> Result<ToolOutput, Fault> {
        let mut given = result::read(result);
        let text = self.connection.redact(given.text);
        if result.is_error == Some(true) {
            return Err(failed(text).into());
        }
        given.text = within_limit(text);
        given.withhold_files_with_secrets(|text| self.connection.redact(text));
        Ok(ToolOutput::Result(
            given.store(self.files, &self.context.run).await?,
        ))
    }

    fn fault(&self, error: &ServiceError) -> Fault {
        let fault = self.connection.explain(error);
        let is_certain = matches!(error, ServiceError::McpError(_)) || fault.was_never_sent();
        let doubt = if is_certain { "" } else { doubt(self.call) };
        fault.map(|cause| {
            failed(format!(
                "MCP server `{}` failed: {cause}.{doubt}",
                self.server
            ))
        })
    }

    fn failure(&self, cause: &str) -> Failure {
        failed(format!("MCP server `{}` failed: {cause}.", self.server))
    }
}

/// A server that has stopped waiting for the answer has given the call its result.
fn resume(HeldCall { request, reply_to }: HeldCall, dialogue: &Dialogue) -> OpenRequest {
    request.resume();
    if let Some(form) = dialogue.asked.last() {
        reply_to.send(form.response()).ok();
    }
    request
}

/// Who a call is made for, and where in their run.
fn meta_of(call: &ToolCall, context: &CallContext) -> RequestMetaObject {
    let mut meta = serde_json::Map::new();
    for (name, value) in context.trace_headers() {
        meta.insert(name.to_owned(), value.into());
    }
    let key = call.idempotency_key.clone();
    meta.insert("dev.retinue/idempotency-key".to_owned(), key.into());
    for (name, value) in context.identity() {
        meta.insert(format!("dev.retinue/{name}"), value.into());
    }
    RequestMetaObject(MetaObject(meta))
}
