//! The HTTP client under a session with an MCP server.
//!
//! It sends each request with the credentials of that moment, so that a session outlasts a rotated
//! token. It reads tools' lists and results itself, since the library's client cannot mend them.

use std::{
    collections::HashMap,
    io,
    sync::{Arc, Mutex},
};

use futures::{StreamExt, TryStreamExt, stream::BoxStream};
use reqwest::{
    Response, StatusCode,
    header::{ACCEPT, CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue},
};
use retinue_config::{Credentials, HttpTarget};
use retinue_mesh::{Permit, lock, web};
use retinue_model::clip;
use rmcp::{
    model::{ClientJsonRpcMessage, ClientRequest},
    transport::{
        common::http_header::{EVENT_STREAM_MIME_TYPE, HEADER_SESSION_ID, JSON_MIME_TYPE},
        streamable_http_client::{
            HttpStatusError, SseError, StreamableHttpClient, StreamableHttpError,
            StreamableHttpPostResponse,
        },
    },
};
use rmcp_sse::{Sse, SseStream};
use tokio::io::AsyncReadExt;
use tokio_util::io::StreamReader;

use super::unicode::{self, MAX_MESSAGE_BYTES};
use crate::{fault::Absence, secrets::Secrets};

type Error = StreamableHttpError<reqwest::Error>;
type Headers = HashMap<HeaderName, HeaderValue>;

/// Room for a result, and for the reports of progress before it.
const MAX_STREAM_BYTES: u64 = 4 * MAX_MESSAGE_BYTES as u64;

#[derive(Clone)]
pub(super) struct Client {
    inner: &'static reqwest::Client,
    target: Arc<HttpTarget>,
    /// They stand while a secret's file is being replaced, and cannot be read.
    last_headers: Arc<Mutex<HeaderMap>>,
    secrets: Arc<Mutex<Secrets>>,
}

impl Client {
    /// Each secret that it sends is added to `secrets`.
    pub fn new(
        target: &HttpTarget,
        secrets: Arc<Mutex<Secrets>>,
        permit: Permit,
    ) -> Result<Self, String> {
        let client = Self {
            inner: web::client_for(&target.url, permit)?,
            target: Arc::new(target.clone()),
            last_headers: Arc::default(),
            secrets,
        };
        client.adopt(target.credentials()?);
        Ok(client)
    }

    fn adopt(&self, credentials: Credentials) {
        lock(&self.secrets).add(credentials.secrets);
        *lock(&self.last_headers) = credentials.headers;
    }

    fn with_credentials(&self, mut headers: Headers) -> Headers {
        if let Ok(credentials) = self.target.credentials() {
            self.adopt(credentials);
        }
        for (name, value) in &*lock(&self.last_headers) {
            headers.insert(name.clone(), value.clone());
        }
        headers
    }

    async fn post_for_tools(
        &self,
        message: &ClientJsonRpcMessage,
        session: Option<Arc<str>>,
        headers: Headers,
    ) -> Result<StreamableHttpPostResponse, Error> {
        let mut request = self
            .inner
            .post(self.target.url.clone())
            .header(
                ACCEPT,
                format!("{EVENT_STREAM_MIME_TYPE}, {JSON_MIME_TYPE}"),
            )
            .headers(headers.into_iter().collect());
        if let Some(session) = &session {
            request = request.header(HEADER_SESSION_ID, &**session);
        }
        let response = request.json(message).send().await?;
        let content_type = response.headers().get(CONTENT_TYPE);
        let is_stream = content_type.is_some_and(|kind| {
            kind.as_bytes()
                .starts_with(EVENT_STREAM_MIME_TYPE.as_bytes())
        });
        match response.status() {
            StatusCode::NOT_FOUND if session.is_some() => Err(Error::SessionExpired),
            StatusCode::ACCEPTED => Ok(StreamableHttpPostResponse::Accepted),
            status if status.is_success() && is_stream => Ok(StreamableHttpPostResponse::Sse(
                mended_events(response),
                None,
            )),
            _ => self.read_message(response, session).await,
        }
    }

    async fn read_message(
        &self,
        response: Response,
        session: Option<Arc<str>>,
    ) -> Result<StreamableHttpPostResponse, Error> {
        let status = response.status();
        let wait = web::retry_after(response.headers());
        if Absence::of_status(status.as_u16(), wait).is_some() {
            let seconds = wait.map(|wait| wait.as_secs_f64().to_string());
            return Err(HttpStatusError::new(status.as_u16(), seconds).into());
        }
        let read = web::read_text(response, MAX_MESSAGE_BYTES).await;
        let (body, is_whole) = read.map_err(io::Error::other)?;
        // Many servers say this with a 400 after a restart, where the protocol has a 404.
        let is_about_session = || session.is_some() && body.to_lowercase().contains("session id");
        if status == StatusCode::BAD_REQUEST && is_about_session() {
            return Err(Error::SessionExpired);
        }
        let body = unicode::mend(body);
        if let Ok(message) = serde_json::from_str(&body) {
            return Ok(StreamableHttpPostResponse::Json(message, None));
        }
        let cause = if is_whole {
            format!(
                "HTTP {status}: {}",
                clip(&lock(&self.secrets).redact(body), 1000)
            )
        } else {
            format!(
                "its answer is over the limit of {} MiB",
                MAX_MESSAGE_BYTES >> 20
            )
        };
        Err(Error::UnexpectedServerResponse(cause.into()))
    }
}

fn mended_events(response: Response) -> BoxStream<'static, Result<Sse, SseError>> {
    let body = StreamReader::new(response.bytes_stream().map_err(io::Error::other));
    SseStream::from_bytes_stream(unicode::mended_lines(body.take(MAX_STREAM_BYTES))).boxed()
}

fn is_about_tools(message: &ClientJsonRpcMessage) -> bool {
    let ClientJsonRpcMessage::Request(sent) = message else {
        return false;
    };
    matches!(
        sent.request,
        ClientRequest::CallToolRequest(_) | ClientRequest::ListToolsRequest(_)
    )
}

impl StreamableHttpClient for Client {
    type Error = reqwest::Error;

    async fn post_message(
        &self,
        uri: Arc<str>,
        message: ClientJsonRpcMessage,
        session: Option<Arc<str>>,
        _: Option<String>,
        headers: Headers,
    ) -> Result<StreamableHttpPostResponse, Error> {
        let headers = self.with_credentials(headers);
        if is_about_tools(&message) {
            return self.post_for_tools(&message, session, headers).await;
        }
        self.inner
            .post_message(uri, message, session, None, headers)
            .await
    }

    async fn delete_session(
        &self,
        uri: Arc<str>,
        session: Arc<str>,
        _: Option<String>,
        headers: Headers,
    ) -> Result<(), Error> {
        let headers = self.with_credentials(headers);
        self.inner.delete_session(uri, session, None, headers).await
    }

    async fn get_stream(
        &self,
        uri: Arc<str>,
        session: Option<Arc<str>>,
        last_event: Option<String>,
        _: Option<String>,
        headers: Headers,
    ) -> Result<BoxStream<'static, Result<Sse, SseError>>, Error> {
        let headers = self.with_credentials(headers);
        self.inner
            .get_stream(uri, session, last_event, None, headers)
            .await
    }
}
