//! Files as plain HTTP bodies, for browsers and `curl`.

use axum::{
    body::Body,
    extract::Path,
    middleware::map_request,
    response::{IntoResponse, Response},
    routing::{get, put},
};
use futures::{StreamExt, TryStreamExt, stream};
use http::{
    HeaderMap,
    header::{
        CACHE_CONTROL, CONTENT_DISPOSITION, CONTENT_LENGTH, CONTENT_SECURITY_POLICY, CONTENT_TYPE,
        X_CONTENT_TYPE_OPTIONS,
    },
};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode, utf8_percent_encode};
use retinue_mesh::call;
use retinue_model::{BINARY, FileKind, wire};
use retinue_proto::{
    Failure,
    api::{DownloadFileRequest, File, UploadFileRequest},
};

use super::{Client, Router, bytes_of, json, web};
use crate::{
    api::checks::invalid,
    layers::{Guard, Refusal, body, require_run_scope},
};

const ESCAPED_IN_NAME: &AsciiSet = &NON_ALPHANUMERIC.remove(b'.').remove(b'-').remove(b'_');
/// What `curl` sends unless it is told a type.
const FORM: &str = "application/x-www-form-urlencoded";

/// An upload is a PUT, which a web page cannot send to another site without that site's consent.
pub(crate) fn routes(guard: &Guard) -> Router {
    let upload = put(upload).route_layer((map_request(require_run_scope), map_request(body::file)));
    let routes = Router::new()
        .route("/files/{file}", upload.get(own_file))
        .route("/runs/{run}/files/{id}", get(file_of_run))
        .route("/runs/{run}/workspace/{*path}", get(file_of_workspace))
        .method_not_allowed_fallback(json::not_found);
    guard.protect(routes, json::refusal)
}

async fn upload(
    Path(name): Path<String>,
    headers: HeaderMap,
    client: Client,
    body: Body,
) -> Result<Response, Refusal> {
    let user = headers
        .get("retinue-user")
        .map_or(&[][..], |value| value.as_bytes());
    let user = percent_decode(user).decode_utf8();
    let user = user.map_err(|_| invalid("`Retinue-User` must be UTF-8, percent-encoded"))?;
    let media_type = Some(web::content_type(&headers)).filter(|given| *given != FORM);
    let request = UploadFileRequest {
        file: Some(File {
            name,
            media_type: wire::or_empty(media_type),
            data: bytes_of(body).await?,
            ..File::default()
        }),
        user: user.into_owned(),
    };
    let uploaded = call(client.api().files().upload_file(request)).await?;
    Ok(web::json_response(
        retinue_proto::json::to_value(&uploaded).to_string(),
    ))
}

async fn own_file(Path(id): Path<String>, client: Client) -> Result<Response, Refusal> {
    let wanted = DownloadFileRequest {
        id,
        ..Default::default()
    };
    Ok(download(&client, wanted).await?)
}

async fn file_of_run(
    Path((run_id, id)): Path<(String, String)>,
    client: Client,
) -> Result<Response, Refusal> {
    let wanted = DownloadFileRequest {
        id,
        run_id,
        ..Default::default()
    };
    Ok(download(&client, wanted).await?)
}

async fn file_of_workspace(
    Path((run_id, path)): Path<(String, String)>,
    client: Client,
) -> Result<Response, Refusal> {
    let wanted = DownloadFileRequest {
        run_id,
        path,
        ..Default::default()
    };
    Ok(download(&client, wanted).await?)
}

/// A file is anybody's work, and must never run as a page of ours. So it is an attachment, of a
/// type that has no scripts, under a policy that would allow none.
async fn download(client: &Client, wanted: DownloadFileRequest) -> Result<Response, Failure> {
    let mut pieces = call(client.api().files().download_file(wanted)).await?;
    let first = pieces.message().await?;
    let first: retinue_proto::api::DownloadFileResponse = wire::required(first, "the file")?;
    let file: File = wire::required(first.file, "the file")?;
    let media_type = match FileKind::of(&file.media_type) {
        FileKind::Text => "text/plain; charset=utf-8",
        FileKind::Picture | FileKind::Pdf => &file.media_type,
        FileKind::Other => BINARY,
    };
    let name = utf8_percent_encode(&file.name, ESCAPED_IN_NAME);
    let disposition = format!("attachment; filename=\"{name}\"; filename*=UTF-8''{name}");
    let headers = [
        (CONTENT_TYPE, media_type),
        (CONTENT_LENGTH, &file.size.to_string()),
        (CONTENT_DISPOSITION, &disposition),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (CONTENT_SECURITY_POLICY, "default-src 'none'; sandbox"),
        (CACHE_CONTROL, "no-store"),
    ];
    let bytes = stream::iter([Ok(first.data)]).chain(pieces.map_ok(|piece| piece.data));
    Ok((headers, Body::from_stream(bytes)).into_response())
}
