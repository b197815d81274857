//! Sub-agents that another deployment runs: what is the same whichever protocol it speaks.

mod a2a;
mod chat;

use std::time::Duration;

use reqwest::{Response, StatusCode, header::HeaderMap};
use retinue_agent::{RemoteAsk, RemoteCall, RemoteEnd, RemoteReply, RemoteRequest};
use retinue_config::{Credentials, Protocol, RemoteAgent};
use retinue_mesh::{Files, NewFile, Permit, web};
use retinue_model::{
    ApprovalKind, Code, Decision, Failure, File, FinishReason, Question, clip, wire,
};
use serde_json::{Value, json};
use tokio::{sync::oneshot, time::timeout};

use crate::{CallContext, MAX_OUTPUT_BYTES};

/// A cancellation waits this long for the remote to hear of it.
const ABANDON_PATIENCE: Duration = Duration::from_secs(3);

/// Makes one request, and waits for the remote run to end or pause. Dropping the future aborts the
/// request.
pub async fn call(call: &RemoteCall, context: &CallContext, files: &Files) -> RemoteReply {
    let starts_a_task = matches!(call.request, RemoteRequest::Message(_))
        && call
            .agent
            .remote()
            .is_some_and(|remote| remote.protocol == Protocol::A2a);
    if !starts_a_task {
        return exchange(call, context, files, Authority::Lease).await;
    }
    // Hanging up would not stop the task, and only the reply tells which one to cancel.
    let call = call.clone();
    let context = context.clone();
    let files = files.clone();
    let (sender, reply) = oneshot::channel();
    tokio::spawn(async move {
        let Some(reply) = context
            .lease
            .run(exchange(&call, &context, &files, Authority::Lease))
            .await
        else {
            return;
        };
        if let Err(RemoteReply {
            handle: Some(handle),
            end: Ok(RemoteEnd::Accepted),
            ..
        }) = sender.send(reply)
        {
            let request = RemoteRequest::Abandon {
                remote_id: wire::or_empty(handle.task_id.clone()),
            };
            let cancel = RemoteCall {
                handle,
                request,
                ..call
            };
            exchange(&cancel, &context, &files, Authority::Undoing).await;
        }
    });
    reply
        .await
        .unwrap_or_else(|_| ended(Err(failed("the request broke off"))))
}

async fn exchange(
    call: &RemoteCall,
    context: &CallContext,
    files: &Files,
    authority: Authority,
) -> RemoteReply {
    let Some(remote) = call.agent.remote() else {
        return ended(Err(failed("the agent is not remote")));
    };
    let exchange = async {
        let credentials = remote.target.credentials();
        let link = Link {
            remote,
            context,
            files,
            authority,
            credentials: credentials.map_err(|cause| Code::RemoteUnauthorized.because(cause))?,
        };
        match remote.protocol {
            Protocol::Chat => chat::exchange(&link, call).await,
            Protocol::A2a => a2a::exchange(&link, call).await,
        }
    };
    let patience = if let RemoteRequest::Abandon { .. } = call.request {
        ABANDON_PATIENCE
    } else {
        remote.timeout
    };
    let exchanged = timeout(patience, exchange)
        .await
        .unwrap_or_else(|_| Err(failed(format!("no answer within {patience:?}"))));
    exchanged.unwrap_or_else(|failure| ended(Err(failure)))
}

fn ended(end: Result<RemoteEnd, Failure>) -> RemoteReply {
    RemoteReply {
        end,
        usage: None,
        handle: None,
    }
}

fn failed(cause: impl AsRef<str>) -> Failure {
    Code::RemoteRequestFailed.because(clip(cause.as_ref(), 1000))
}

fn unauthorized() -> Failure {
    Code::RemoteUnauthorized.because("the remote agent refused the token (HTTP 401)")
}

/// Why requests may be sent.
#[derive(Clone, Copy)]
enum Authority {
    /// This process has the task.
    Lease,
    /// It has lost the task, and only it knows of the remote one that it started.
    Undoing,
}

struct Link<'a> {
    authority: Authority,
    remote: &'a RemoteAgent,
    context: &'a CallContext,
    files: &'a Files,
    credentials: Credentials,
}

impl Link<'_> {
    async fn permit(&self) -> Permit {
        match self.authority {
            Authority::Lease => self.context.lease.permit().await,
            #[expect(clippy::disallowed_methods, reason = "it only cancels what it started")]
            Authority::Undoing => Permit::without_lease(),
        }
    }

    /// The files that go with a message, each with its bytes.
    async fn files_of(&self, call: &RemoteCall) -> Result<Vec<NewFile>, Failure> {
        let contents = self.files.read(&self.context.run, &call.files).await?;
        let with_data = |file: &File| {
            Some(NewFile {
                data: contents.get(&file.id)?.clone(),
                file: file.clone(),
            })
        };
        Ok(call.files.iter().filter_map(with_data).collect())
    }

    /// The configured headers, the token and the trace.
    fn headers(&self) -> HeaderMap {
        let mut headers = self.credentials.headers.clone();
        for (name, value) in self.context.trace_headers() {
            if let Ok(value) = value.parse() {
                headers.insert(name, value);
            }
        }
        headers
    }

    /// A POST of `body`, or without one a GET.
    fn request(&self, url: url::Url, body: Option<&Value>) -> Result<web::Request, Failure> {
        let request = match body {
            Some(body) => web::post(url).map(|post| post.body(body.to_string())),
            None => web::get(url),
        };
        Ok(request.map_err(failed)?.headers(self.headers()))
    }

    async fn send(&self, request: web::Request) -> Result<Response, Failure> {
        let permit = self.permit().await;
        let response = timeout(self.remote.idle_timeout, request.send(permit))
            .await
            .map_err(|_| failed(format!("no response within {:?}", self.remote.idle_timeout)))?
            .map_err(|error| failed(web::unanswered(&self.remote.target.url, error)))?;
        match response.status() {
            StatusCode::UNAUTHORIZED => Err(unauthorized()),
            status if status.is_success() => Ok(response),
            status => Err(failed(format!(
                "HTTP {}: {}",
                status.as_u16(),
                web::error_text(response, &self.credentials.secrets).await
            ))),
        }
    }

    fn redact(&self, text: String) -> String {
        web::redact(text, &self.credentials.secrets)
    }

    /// All that a remote says comes in here, so that the token is gone before any of it is kept or
    /// cut.
    fn parse(&self, text: String) -> Result<Value, Failure> {
        serde_json::from_str(&self.redact(text))
            .map_err(|_| failed("it sent something that is not JSON"))
    }
}

fn answered(
    reason: FinishReason,
    text: String,
    object: Option<&Value>,
    files: Vec<File>,
) -> Result<RemoteEnd, Failure> {
    let object_json = object
        .filter(|object| !object.is_null())
        .map(Value::to_string);
    if text.len().max(object_json.as_ref().map_or(0, String::len)) > MAX_OUTPUT_BYTES {
        return Err(failed(format!(
            "the answer is over the limit of {MAX_OUTPUT_BYTES} bytes"
        )));
    }
    Ok(RemoteEnd::Answered {
        reason,
        text,
        object_json,
        files,
    })
}

/// A decision in the chat protocol's JSON, which Retinue also takes over A2A.
fn decision_json(kind: ApprovalKind, decision: &Decision) -> Value {
    let mut body = match (kind, &decision.result) {
        (ApprovalKind::Question, Some(answer)) => json!({ "answer": answer }),
        (_, Some(result)) => json!({ "approved": true, "result": result }),
        (_, None) => json!({ "approved": decision.approved }),
    };
    if !decision.note.is_empty() {
        body["note"] = decision.note.as_str().into();
    }
    body
}

/// An approval in the chat protocol's JSON, likewise.
fn read_ask(event: &Value) -> Option<RemoteAsk> {
    let texts = |list: &Value| {
        list.as_array()
            .into_iter()
            .flatten()
            .filter_map(Value::as_str)
            .map(str::to_owned)
            .collect::<Vec<_>>()
    };
    let kinds = [
        ApprovalKind::Question,
        ApprovalKind::Caller,
        ApprovalKind::OutcomeUnknown,
    ];
    let kind = kinds
        .into_iter()
        .find(|kind| event["kind"] == kind.word())
        .unwrap_or(ApprovalKind::Tool);
    let question = (kind == ApprovalKind::Question).then(|| Question {
        text: event["question"]["text"].as_str().unwrap_or("").to_owned(),
        options: texts(&event["question"]["options"]),
        allow_free_text: event["question"]["allowFreeText"] != false,
    });
    // The id becomes a segment of a URL, where dots alone would climb out of the path.
    let remote_id = event["approvalId"]
        .as_str()
        .filter(|id| !id.trim_matches('.').is_empty() && id.len() <= 512)?;
    (event.to_string().len() <= MAX_OUTPUT_BYTES).then(|| RemoteAsk {
        remote_id: remote_id.to_owned(),
        kind,
        tool_name: event["toolName"].as_str().unwrap_or("").to_owned(),
        arguments_json: if event["args"].is_null() {
            "{}".to_owned()
        } else {
            event["args"].to_string()
        },
        question,
        subagent_path: texts(&event["subagentPath"]),
        roles: texts(&event["roles"]),
    })
}
